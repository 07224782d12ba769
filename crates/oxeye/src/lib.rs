//! A client for [Oxia](https://github.com/oxia-db/oxia), the sharded metadata store.
//!
//! Its subscriptions are never silent, never lossy without saying so, and never left open.
//!
//! ```
//! use oxeye::{Client, Event};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let server = oxeye_server::Server::in_memory().await?;
//! # let address = server.address().to_string();
//! let client = Client::connect(address).await?;
//! let mut events = client.notifications().prefix("/config/").await?;
//!
//! let version = client.put("/config/limit", "10").if_absent().await?.version;
//! client.put("/config/limit", "20").if_version(version.id).await?;
//! assert_eq!(client.get("/config/limit").await?.unwrap().value, "20");
//!
//! assert!(matches!(events.try_next().await?, Some(Event::Created { .. })));
//! assert!(matches!(events.try_next().await?, Some(Event::Modified { .. })));
//! client.close().await;
//! # Ok(()) }
//! ```
//!
//! [`Client`] has the operations and [`ClientBuilder`] the options. Every future of this crate is
//! safe to drop. Programs that are not async use [`blocking`].
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `tls` | on | TLS, with rustls |
//! | `json` | off | Typed values, with serde |
//! | `otel` | off | Metrics, with OpenTelemetry |

mod backoff;
pub mod blocking;
mod builder;
mod client;
mod config;
mod context;
mod error;
#[cfg(feature = "json")]
mod json;
mod key;
mod lane;
mod metrics;
mod prefetch;
mod read;
mod recipes;
mod record;
mod reply;
mod routing;
mod session;
mod shared;
mod subscription;
mod sync;
mod throttle;
mod transport;
mod write;

pub use builder::ClientBuilder;
pub use client::Client;
pub use error::{Error, ErrorKind, Result};
pub use key::{Key, Value};
pub use read::{Get, Row, Rows, Scan};
pub use recipes::{
    Change, Changes, Election, Leader, Leaders, Leadership, Lock, LockGuard, Mirror, MirrorBuilder,
    Records, Registration, RegistrationEvent, Snapshot,
};
pub use record::{KeyOrder, PutResult, Record, Shard, Version};
pub use reply::Reply;
pub use session::{Lease, Session, SessionLoss, SessionLosses};
pub use shared::SharedResources;
pub use subscription::{
    Cursor, Event, GapReason, Health, Listener, Notifications, NotificationsBuilder,
    SequenceUpdate, SequenceUpdates, SequenceUpdatesBuilder, ShardUpdates, State, Status,
    StatusWatch, Updates,
};
#[cfg(feature = "tls")]
pub use transport::Tls;
pub use transport::Token;
pub use write::{Delete, DeleteRange, MAX_KEY_BYTES, MAX_WRITE_BYTES, Put};

#[cfg(all(doctest, feature = "tls"))]
#[doc = include_str!("../../../docs/client.md")]
struct RequestsManual;
