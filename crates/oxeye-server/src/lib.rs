//! A single-node server that speaks [Oxia]'s protocol, to embed in tests and small deployments.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), oxeye_server::Error> {
//! let server = oxeye_server::Server::in_memory().await?;
//! println!("any Oxia client can connect to {}", server.address());
//! server.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! [`Server::builder`] sets the namespaces and their shards, the key order, the address and the
//! data directory. [`backup`], [`verify`] and [`salvage`] look after such a directory.
//!
//! [Oxia]: https://github.com/oxia-db/oxia

mod budget;
mod builder;

mod clock;
#[cfg(feature = "control")]
#[doc(hidden)]
pub mod control;
mod counters;
mod error;
mod features;
mod health;
mod limits;
mod machine;
mod maintenance;
mod metrics;
mod node;
mod rpc;
mod server;
mod store;
#[cfg(feature = "tls")]
mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use builder::{Builder, KeyOrder};
pub use error::{Error, ErrorKind};
pub use maintenance::{Report, backup, salvage, verify};
pub use metrics::Metrics;
#[doc(hidden)]
pub use rpc::listen;
pub use server::Server;

/// Locks a mutex whose contents are whole between any two statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
