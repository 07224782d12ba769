//! The settings of connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

use super::Token;
use crate::runtime::{BoxFuture, Worker, in_range, positive};
use crate::types::{Result, impl_debug};

/// The most connections to one node.
pub(super) const MAX_CONNECTIONS: usize = 64;

/// A byte stream to a node.
pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Io for S {}

type Connector = Arc<dyn Fn(String) -> BoxFuture<io::Result<Box<dyn Io>>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) addresses: Vec<String>,
    pub(crate) authority: Option<String>,
    /// Advertised addresses, each with the one at which it is reachable.
    pub(crate) leaders: Vec<(String, String)>,
    pub(crate) connector: Option<Connector>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::Tls>,
    pub(crate) token: Option<Token>,
    pub(crate) connect_timeout: Duration,
    /// The interval and the timeout of pings.
    pub(crate) keepalive: (Duration, Duration),
    pub(crate) health_interval: Duration,
    pub(crate) per_node: usize,
    pub(crate) seed: Option<u64>,
    /// Where the tasks run, unless that is where the client is made.
    pub(crate) runtime: Option<tokio::runtime::Handle>,
    /// The thread that runs the connections of blocking clients.
    pub(crate) worker: Option<Arc<Worker>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            addresses: Vec::new(),
            authority: None,
            leaders: Vec::new(),
            connector: None,
            #[cfg(feature = "tls")]
            tls: None,
            token: None,
            connect_timeout: Duration::from_secs(5),
            keepalive: (Duration::from_secs(10), Duration::from_secs(5)),
            health_interval: Duration::from_secs(5),
            per_node: 1,
            seed: None,
            runtime: None,
            worker: None,
        }
    }
}

impl Options {
    /// The namespace that the addresses name.
    pub(crate) fn namespace(&self) -> Result<Option<String>> {
        Ok(super::address::parse_seeds(&self.addresses)?.1)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let seconds = Duration::from_secs;
        positive("the connect timeout", self.connect_timeout)?;
        in_range("the keepalive interval", self.keepalive.0, seconds(5), seconds(24 * 3600))?;
        positive("the keepalive timeout", self.keepalive.1)?;
        positive("the health check interval", self.health_interval)?;
        in_range("the number of connections per node", self.per_node, 1, MAX_CONNECTIONS)?;
        self.token.as_ref().map_or(Ok(()), Token::validate)
    }
}

impl_debug!(Options, it => addresses: it.addresses);
