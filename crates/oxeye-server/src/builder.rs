//! A server's options.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use oxeye_proto::order;
use tokio::net::TcpListener;

use crate::clock::Clock;
use crate::features::Features;
use crate::node::{Node, Settings};
use crate::rpc::{self, Acceptor};
use crate::store::catalog::{DEFAULT_NAMESPACE, Namespace};
use crate::store::{DiskOptions, Interceptor, Snapshot};
#[cfg(feature = "tls")]
use crate::tls::Source;
use crate::{Error, ErrorKind, Server, limits};

/// The order in which a server keeps and returns its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyOrder {
    /// Keys with fewer slashes come first, so the children of a path are next to each other.
    /// This is Oxia's default.
    #[default]
    Hierarchical,
    /// By bytes.
    Natural,
}

#[derive(Debug)]
enum Listen {
    Address(String),
    Bound(std::net::TcpListener),
    Nowhere,
}

/// The options of a [`Server`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), oxeye_server::Error> {
/// use oxeye_server::{KeyOrder, Server};
///
/// let server = Server::builder().shards(3).key_order(KeyOrder::Natural).start().await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    pub(crate) settings: Settings,
    shards: u32,
    namespaces: Vec<String>,
    listen: Listen,
    token: Option<String>,
    data_dir: Option<PathBuf>,
    cache_bytes: usize,
    pub(crate) interceptor: Option<Interceptor>,
    #[cfg(feature = "tls")]
    pub(crate) tls: crate::tls::TlsOptions,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            settings: Settings {
                namespaces: Vec::new(),
                request_memory: 320 << 20,
                order: order::KeyOrder::default(),
                notifications: true,
                retention: Duration::from_hours(1),
                clock: Clock::default(),
                features: Features::default(),
            },
            shards: 1,
            namespaces: vec![DEFAULT_NAMESPACE.into()],
            listen: Listen::Address("127.0.0.1:0".into()),
            token: None,
            data_dir: None,
            cache_bytes: 32 << 20,
            interceptor: None,
            #[cfg(feature = "tls")]
            tls: Default::default(),
        }
    }
}

impl Builder {
    /// The number of shards of each namespace that names none, from 1 to 1,024. The default is 1.
    pub fn shards(mut self, count: u32) -> Self {
        self.shards = count;
        self
    }

    /// The namespaces to serve, each as `NAME` or `NAME:SHARDS`. The default is `["default"]`.
    ///
    /// New ones get the next free shard ids, in this order. A data directory keeps the data of a
    /// namespace that is left out, and serves it again when it is named again.
    pub fn namespaces(mut self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.namespaces = namespaces.into_iter().map(Into::into).collect();
        self
    }

    /// The order of the keys. The default is [`KeyOrder::Hierarchical`].
    pub fn key_order(mut self, order: KeyOrder) -> Self {
        self.settings.order = match order {
            KeyOrder::Hierarchical => order::KeyOrder::Hierarchical,
            KeyOrder::Natural => order::KeyOrder::Natural,
        };
        self
    }

    /// How long a subscriber can resume from a notification. The default is an hour.
    pub fn notifications_retention(mut self, retention: Duration) -> Self {
        self.settings.retention = retention;
        self
    }

    /// Whether notifications are stored and served. By default they are.
    pub fn notifications_enabled(mut self, enabled: bool) -> Self {
        self.settings.notifications = enabled;
        self
    }

    /// Keeps the data in this directory, which is created if need be. Without one, the data is in
    /// memory and ends with the server.
    ///
    /// A write is answered and announced only once it is synced. The directory keeps its key
    /// order, and each namespace's number of shards, for life.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.data_dir = Some(path.into());
        self
    }

    /// How many bytes of a data directory's contents are held in memory. The default is 32 MiB,
    /// and the range is 64 KiB to 64 GiB.
    pub fn cache_size(mut self, bytes: usize) -> Self {
        self.cache_bytes = bytes;
        self
    }

    /// How many bytes the requests and replies in progress may take together. Past that, large
    /// ones wait. The default is 320 MiB, and the range is 1 MiB to 64 GiB.
    pub fn request_memory(mut self, bytes: usize) -> Self {
        self.settings.request_memory = bytes;
        self
    }

    /// The `host:port` to listen on. Port 0 picks a free one, and an empty host means every
    /// interface, of IPv4 and IPv6. The default is `127.0.0.1:0`.
    pub fn bind(mut self, address: impl ToString) -> Self {
        self.listen = Listen::Address(address.to_string());
        self
    }

    /// Listens on a socket that is already bound.
    pub fn listener(mut self, listener: std::net::TcpListener) -> Self {
        self.listen = Listen::Bound(listener);
        self
    }

    /// Opens no socket. Connections then come only through [`Server::serve_connection`].
    pub fn without_listener(mut self) -> Self {
        self.listen = Listen::Nowhere;
        self
    }

    /// Refuses every call, health checks included, that lacks `authorization: Bearer <token>`.
    /// Without TLS, the token crosses the network in the clear.
    pub fn auth_token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Starts the server on the current tokio runtime. It takes calls as soon as this returns.
    ///
    /// # Errors
    ///
    /// If an option is invalid, the address cannot be bound, or the data directory cannot be used.
    pub async fn start(mut self) -> Result<Server, Error> {
        self.check()?;
        self.settings.namespaces = Namespace::parse_all(&self.namespaces, self.shards)
            .map_err(|reason| Error::new(ErrorKind::InvalidOption, reason))?;
        #[cfg(feature = "tls")]
        let tls = self.tls.load()?;
        let listener = self.listen.open().await?;
        let Self { settings, cache_bytes, interceptor, token, .. } = self;
        let node = match self.data_dir {
            Some(path) => {
                Node::on_disk(settings, DiskOptions { path, cache_bytes, interceptor }).await?
            }
            None => Node::in_memory(settings.clone(), Snapshot::default(), &settings.layout()),
        };
        Ok(Server::run(
            Acceptor {
                node,
                token,
                #[cfg(feature = "tls")]
                tls,
            },
            listener,
        ))
    }

    fn check(&self) -> Result<(), Error> {
        let invalid = |message: String| Err(Error::new(ErrorKind::InvalidOption, message));
        for (what, size, range) in [
            ("cache size", self.cache_bytes, limits::CACHE_BYTES),
            ("memory for requests", self.settings.request_memory, limits::REQUEST_MEMORY),
        ] {
            if !range.contains(&(size as u64)) {
                let (least, most) = range.into_inner();
                return invalid(format!("the {what} must be {least} to {most} bytes, not {size}"));
            }
        }
        if self.data_dir.as_ref().is_some_and(|path| path.as_os_str().is_empty()) {
            return invalid("the data directory's path is empty".into());
        }
        if self.settings.retention.is_zero() {
            return invalid("the retention time of notifications must be above zero".into());
        }
        let is_sendable =
            |token: &String| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
        if !self.token.as_ref().is_none_or(is_sendable) {
            return invalid(
                "the token must be printable ASCII without spaces, and not empty".into(),
            );
        }
        Ok(())
    }
}

impl Listen {
    async fn open(self) -> Result<Option<TcpListener>, Error> {
        let (listener, place) = match self {
            Self::Nowhere => return Ok(None),
            Self::Address(address) => (rpc::listen(&address).await, address),
            Self::Bound(socket) => {
                let listener =
                    socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket));
                (listener, "the given socket".into())
            }
        };
        let failed =
            |error| Error::new(ErrorKind::Listen, format!("cannot listen on {place}: {error}"));
        listener.map(Some).map_err(failed)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Builder");
        fields
            .field("settings", &self.settings)
            .field("shards", &self.shards)
            .field("namespaces", &self.namespaces)
            .field("listen", &self.listen)
            .field("data_dir", &self.data_dir)
            .finish_non_exhaustive()
    }
}

#[cfg(feature = "tls")]
impl Builder {
    /// Serves only TLS, with this certificate chain (the server's own first) and private key, both
    /// in PEM. Needs the feature `tls`.
    pub fn tls(mut self, certificates: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        self.tls.identity =
            Some((Source::Text(certificates.as_ref().into()), Source::Text(key.as_ref().into())));
        self
    }

    /// Accepts only clients with a certificate from one of these authorities, in PEM. Needs
    /// [`Builder::tls`].
    pub fn tls_client_ca(mut self, certificates: impl AsRef<[u8]>) -> Self {
        self.tls.client_ca = Some(Source::Text(certificates.as_ref().into()));
        self
    }

    /// Like [`Builder::tls`], from files. New connections use replaced files within 5 s. While the
    /// files are half written or do not match, the old contents stay in use.
    pub fn tls_files(mut self, certificates: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.tls.identity = Some((Source::File(certificates.into()), Source::File(key.into())));
        self
    }

    /// Like [`Builder::tls_client_ca`], from a file that is followed as those of
    /// [`Builder::tls_files`] are.
    pub fn tls_client_ca_file(mut self, certificates: impl Into<PathBuf>) -> Self {
        self.tls.client_ca = Some(Source::File(certificates.into()));
        self
    }
}

impl Server {
    /// Starts a server with one shard in memory, on a free loopback port.
    ///
    /// # Errors
    ///
    /// If no port can be bound.
    pub async fn in_memory() -> Result<Self, Error> {
        Self::builder().start().await
    }

    /// The options of [`Server::in_memory`], to be changed.
    pub fn builder() -> Builder {
        Builder::default()
    }
}
