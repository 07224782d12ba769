//! The two networks: loopback TCP, and pipes inside the process.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::either::Either;

use crate::lock;
use crate::tasks::Tasks;

/// What an in-process connection buffers in each direction.
const PIPE_BYTES: usize = 256 << 10;

/// Where servers, proxies and clients meet. Clones are the same network.
#[derive(Clone, Default)]
pub struct Network {
    hosts: Option<Arc<Mutex<Hosts>>>,
}

/// The in-process addresses that were handed out, each with its listener if it has one.
type Hosts = BTreeMap<String, Option<Handler>>;
type Handler = Arc<dyn Fn(Connection) + Send + Sync>;

/// The future of a [`Network::connector`].
pub type Connecting = Pin<Box<dyn Future<Output = io::Result<Connection>> + Send>>;

impl Network {
    /// TCP on 127.0.0.1, which any client and any process can reach. This is the default.
    pub fn loopback() -> Self {
        Self::default()
    }

    /// A new network of pipes, with addresses such as `server-1:6648`. It uses no socket and no
    /// thread, so it works under tokio's paused clock. Clients reach it through
    /// [`connector`](Self::connector).
    pub fn in_process() -> Self {
        Self { hosts: Some(Arc::default()) }
    }

    /// Whether this is a network of pipes.
    pub fn is_in_process(&self) -> bool {
        self.hosts.is_some()
    }

    /// Opens a connection to `address`.
    pub async fn connect(&self, address: &str) -> io::Result<Connection> {
        let Some(hosts) = &self.hosts else {
            return Connection::tcp(TcpStream::connect(address).await?);
        };
        let handler = lock(hosts).get(address).cloned().flatten().ok_or_else(|| {
            io::Error::new(
                io::ErrorKind::ConnectionRefused,
                format!("nothing listens on {address}"),
            )
        })?;
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        handler(Connection(Either::Right(far)));
        Ok(Connection(Either::Right(near)))
    }

    /// [`connect`](Self::connect) in the form that the client's builder takes:
    /// `.connector(network.connector())`.
    pub fn connector(&self) -> impl Fn(String) -> Connecting + Clone + Send + Sync + use<> {
        let network = self.clone();
        move |address| {
            let network = network.clone();
            Box::pin(async move { network.connect(&address).await })
        }
    }

    /// Reserves an address. In the process, its host is named after `kind`.
    pub(crate) fn port(&self, kind: &str) -> io::Result<Port> {
        let network = self.clone();
        if let Some(hosts) = &self.hosts {
            let mut hosts = lock(hosts);
            let number = hosts.keys().filter(|address| address.starts_with(kind)).count() + 1;
            let address = format!("{kind}-{number}:6648");
            hosts.insert(address.clone(), None);
            return Ok(Port { network, address, _reservation: None });
        }
        let socket = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?.to_string();
        Ok(Port { network, address, _reservation: cfg!(target_os = "linux").then_some(socket) })
    }

    /// Waits for `future`, and panics with `describe()` if it takes so long that it never will.
    pub(crate) async fn wait_or_panic<T>(
        &self,
        future: impl Future<Output = T>,
        describe: impl FnOnce() -> String,
    ) -> T {
        let limit = Duration::from_secs(if self.is_in_process() { 3600 } else { 90 });
        match tokio::time::timeout(limit, future).await {
            Ok(value) => value,
            Err(_) => panic!("waited {limit:?} for {}", describe()),
        }
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_in_process() { "Network::InProcess" } else { "Network::Loopback" })
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// An address that stays ours while nothing listens on it, so that a server can come back.
#[derive(Debug)]
pub(crate) struct Port {
    network: Network,
    address: String,
    /// Linux gives nobody else a port that is bound, yet lets a listener share it.
    _reservation: Option<TcpSocket>,
}

impl Port {
    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn network(&self) -> &Network {
        &self.network
    }

    /// Hands each new connection to `handler`, until the listener is dropped.
    pub(crate) fn listen(
        &self,
        handler: impl Fn(Connection) + Send + Sync + 'static,
    ) -> io::Result<Listener> {
        if let Some(hosts) = &self.network.hosts {
            lock(hosts).insert(self.address.clone(), Some(Arc::new(handler)));
            return Ok(Listener::Host(hosts.clone(), self.address.clone()));
        }
        let socket = bind(self.address.parse().map_err(io::Error::other)?)?.listen(1024)?;
        let socket = Arc::new(socket);
        let (weak, tasks) = (Arc::downgrade(&socket), Tasks::default());
        tasks.spawn(async move {
            // The task holds the socket only while it polls, so a drop closes the port at once.
            let accept = |cx: &mut Context<'_>| match weak.upgrade() {
                Some(socket) => socket.poll_accept(cx).map(Some),
                None => Poll::Ready(None),
            };
            while let Some(accepted) = poll_fn(accept).await {
                match accepted.and_then(|(stream, _)| Connection::tcp(stream)) {
                    Ok(connection) => handler(connection),
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        });
        Ok(Listener::Socket { _socket: socket, _tasks: tasks })
    }
}

/// Accepts connections until it is dropped.
pub(crate) enum Listener {
    Host(Arc<Mutex<Hosts>>, String),
    Socket { _socket: Arc<TcpListener>, _tasks: Tasks },
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Host(hosts, address) = self {
            let _handler = lock(hosts).insert(address.clone(), None);
        }
    }
}

/// One end of a connection on a [`Network`].
#[derive(Debug)]
pub struct Connection(Either<TcpStream, DuplexStream>);

impl Connection {
    fn tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(Either::Left(stream)))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
