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
//! | `serde` | off | `Serialize` and `Deserialize` for events, records and cursors |
//! | `otel` | off | Metrics, with OpenTelemetry |

// The layers. `docs/architecture.md` has their order, in which none imports a higher one.
mod api;
mod cluster;
mod recipes;
mod requests;
mod runtime;
mod session;
mod stream;
mod transport;
mod types;
mod watch;

pub use api::{
    Bulk, Client, ClientBuilder, Delete, DeleteRange, Get, Lock, MirrorBuilder,
    NotificationsBuilder, Operation, Put, Scan, SequenceUpdatesBuilder, SharedResources, Update,
    blocking, request,
};
pub use cluster::ShardUpdates;
pub use recipes::{
    Change, Changes, Counter, DeadLetter, Election, Fence, Job, JobId, Leader, Leaders, Leadership,
    LiveEvent, LiveMap, LiveValue, LockGuard, MAX_JOB_BYTES, Mirror, Queue, QueueCounts, Records,
    Registration, RegistrationEvent, Snapshot,
};
pub use requests::{MAX_KEY_BYTES, MAX_WRITE_BYTES, Reply, Row, Rows};
pub use runtime::Metric;
pub use session::{Lease, Session, SessionLoss, SessionLosses};
pub use stream::{Control, Listener, StatusWatch, Updates};
#[cfg(feature = "tls")]
pub use transport::Tls;
pub use transport::Token;
pub use types::{
    Error, ErrorKind, ErrorReason, Event, GapReason, Health, Key, KeyOrder, PutResult, Record,
    Result, Shard, State, Status, Value, Version,
};
pub use watch::{Cursor, Notifications, SequenceUpdate, SequenceUpdates};
