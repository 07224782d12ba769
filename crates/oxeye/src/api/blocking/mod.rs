//! The client for programs that are not async.
//!
//! A blocking [`Client`] runs on a thread of its own. It has the builders of the async client, and
//! [`wait`](Wait::wait) takes the place of `.await`. Scans and subscriptions become iterators, and
//! queues, counters and live values come as a [`Handle`] whose methods block.
//!
//! ```
//! use oxeye::blocking::{Client, Wait};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let runtime = tokio::runtime::Runtime::new()?;
//! # let server = runtime.block_on(oxeye_server::Server::in_memory())?;
//! # let address = server.address().to_string();
//! let client = Client::connect(address)?;
//! let mut events = client.notifications().prefix("/config/").wait()?;
//!
//! client.put("/config/limit", "10").if_absent().wait()?;
//! for record in client.range_scan().prefix("/config/").wait()? {
//!     println!("{}", record?.value);
//! }
//! println!("{:?}", events.next().unwrap()?);
//! client.close()?;
//! # Ok(()) }
//! ```
//!
//! It also works inside an async runtime, where it holds up the calling thread as any blocking call
//! does. Dropping never blocks. The one thread that cannot wait is the client's own, on which token
//! providers and connectors may run: there every call fails with
//! [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).

mod iter;
mod recipes;
mod wait;

use std::ops::Deref;
use std::time::Duration;

use crate::api::{ClientBuilder, SharedResources};
use crate::cluster::ShardUpdates;
use crate::session::{Session, SessionLosses};
use crate::types::{KeyOrder, Result};

pub use iter::{Iter, Listener};
pub use recipes::Handle;
pub use wait::{Pending, SendBlocking, Wait};

/// A client whose calls block. It dereferences to the async [`Client`](crate::Client), which has
/// the operations. Clones are cheap and share everything.
///
/// When it is dropped it closes in the background. Call [`close`](Self::close) before the process
/// exits, so that queued writes leave and ephemeral records go at once.
#[derive(Clone, Debug)]
pub struct Client(super::Client);

impl Client {
    /// Connects with the default options. For others, end a [`ClientBuilder`] with
    /// [`connect_blocking`](ClientBuilder::connect_blocking).
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        super::Client::builder(address).connect_blocking()
    }

    /// Waits for any future of this client that has no blocking form of its own.
    ///
    /// ```
    /// # fn example(client: oxeye::blocking::Client) -> oxeye::Result<()> {
    /// let session = client.session("/workers/1")?;
    /// println!("gone: {}", client.block_on(session.lost())?);
    /// # Ok(()) }
    /// ```
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        block_on(&self.0, future)
    }

    /// Waits for `future` for up to `limit`. After `None` it has lost nothing, and the wait can be
    /// taken up again, as after a look for Ctrl-C.
    ///
    /// ```
    /// # fn example(client: oxeye::blocking::Client) -> oxeye::Result<()> {
    /// let (mut lock, slice) = (client.lock("compactor").into_future(),
    /// std::time::Duration::from_millis(100)); let guard = loop {
    ///     match client.block_on_timeout(&mut lock, slice)? {
    ///         Some(guard) => break guard?,
    ///         None => println!("still waiting"),
    ///     }
    /// };
    /// # Ok(()) }
    /// ```
    pub fn block_on_timeout<F: Future + Unpin>(
        &self,
        future: &mut F,
        limit: Duration,
    ) -> Result<Option<F::Output>> {
        self.block_on(async { tokio::time::timeout(limit, future).await.ok() })
    }

    /// Makes an iterator of any stream of this client, such as a mirror's changes.
    pub fn iter<S>(&self, stream: S) -> Iter<S> {
        Iter::new(self.0.clone(), stream)
    }

    /// See [`Client::key_order`](crate::Client::key_order).
    pub fn key_order(&self) -> Result<KeyOrder> {
        self.block_on(self.0.key_order())?
    }

    /// See [`Client::session`](crate::Client::session).
    pub fn session(&self, key: impl AsRef<[u8]>) -> Result<Session> {
        self.block_on(self.0.session(key))?
    }

    /// See [`Client::session_losses`](crate::Client::session_losses).
    pub fn session_losses(&self) -> Iter<SessionLosses> {
        self.iter(self.0.session_losses())
    }

    /// See [`Client::shard_updates`](crate::Client::shard_updates).
    pub fn shard_updates(&self) -> Iter<ShardUpdates> {
        self.iter(self.0.shard_updates())
    }

    /// See [`Client::close`](crate::Client::close). It fails only on the client's own thread.
    pub fn close(&self) -> Result<()> {
        self.block_on(self.0.close())
    }
}

impl Deref for Client {
    type Target = super::Client;

    fn deref(&self) -> &super::Client {
        &self.0
    }
}

impl ClientBuilder {
    /// Like [`connect`](Self::connect), for a [blocking client](crate::blocking). Shared resources
    /// must come from [`share_blocking`](Self::share_blocking).
    pub fn connect_blocking(self) -> Result<Client> {
        let (builder, worker) = self.with_worker()?;
        worker.block_on(builder.connect())?.map(Client)
    }

    /// Like [`share`](Self::share), for [blocking clients](crate::blocking). They share one thread
    /// too.
    pub fn share_blocking(self) -> Result<SharedResources> {
        let (builder, worker) = self.with_worker()?;
        worker.block_on(async { builder.share() })?
    }
}

impl SharedResources {
    /// Like [`close`](Self::close), for resources from
    /// [`share_blocking`](ClientBuilder::share_blocking).
    pub fn close_blocking(&self) -> Result<()> {
        self.resources().pool.worker()?.block_on(self.close())
    }
}

fn block_on<F: IntoFuture>(client: &super::Client, future: F) -> Result<F::Output> {
    client.cluster().pool.worker()?.block_on(future)
}
