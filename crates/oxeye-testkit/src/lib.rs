//! Tools for testing code that talks to Oxia.
//!
//! | Type | Gives |
//! |---|---|
//! | [`TestServer`] | A server in one line: oxeye's own, or real Oxia when `OXIA_BIN` names it |
//! | [`Proxy`] | Counts and logs calls, and mutes, cuts, delays or refuses them |
//! | [`Cluster`] | Several nodes whose shards a test moves, splits or cuts off |
//! | [`Network`] | Loopback TCP, or pipes inside the process on which a paused clock works |
//! | [`run`], [`simulate`] | A runtime on which minutes of waiting take milliseconds |
//!
//! ```
//! use oxeye_testkit::{Method, Proxy, TestServer};
//!
//! oxeye_testkit::run(async |network| {
//!     let server = TestServer::builder().network(&network).shards(3).start().await?;
//!     let proxy = Proxy::start(&server)?;
//!     // Connect the code under test to `proxy.address()` through `network.connector()`. Then:
//!     proxy.open_calls(Method::GetNotifications).mute();
//!     std::io::Result::Ok(())
//! })
//! .unwrap();
//! ```

mod cluster;
mod harness;
#[doc(hidden)]
pub mod internal;
mod link;
mod method;
mod network;
mod process;
mod proxy;
mod raw;
mod server;
mod status;
mod tasks;
mod wire;

pub use cluster::Cluster;
pub use harness::{run, simulate};
pub use method::Method;
pub use network::{Connecting, Connection, Network};
pub use proxy::{Call, Calls, Cut, Fault, Proxy};
pub use server::{Backup, KeyOrder, Protocol, Split, Store, TestServer, TestServerBuilder};
pub use status::{Code, End, Reason, Status};

/// Locks `mutex`, also after a panic, so that a failing test reports its own cause.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
