//! Listening, and taking in as many connections as the process can afford.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep};

use crate::limits;

/// Accepting fails for lack of file descriptors or memory, which takes a while to pass.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const WARNING_PAUSE: Duration = Duration::from_secs(10);
const BACKLOG: i32 = 1024;

/// An empty host means every interface, of IPv4 and of IPv6 where the system has that.
pub async fn listen(address: &str) -> io::Result<TcpListener> {
    let Some(port) = address.strip_prefix(':').and_then(|port| port.parse().ok()) else {
        return TcpListener::bind(address).await;
    };
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
    };
    socket.set_only_v6(false)?;
    // On Windows this would let the port be taken from its owner.
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub(super) struct Listener {
    listener: TcpListener,
    warned: Option<Instant>,
}

impl Listener {
    pub(super) fn new(listener: TcpListener) -> Self {
        Self { listener, warned: None }
    }

    pub(super) async fn next(&mut self) -> TcpStream {
        loop {
            match self.listener.accept().await {
                Ok((socket, _)) if is_surplus(&socket) => {
                    self.warn("the limit on open files is near; raise it with `ulimit -n`");
                }
                Ok((socket, _)) => return configured(socket),
                Err(error) => {
                    self.warn(&error.to_string());
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    fn warn(&mut self, reason: &str) {
        if self.warned.is_none_or(|at| at.elapsed() >= WARNING_PAUSE) {
            tracing::warn!("turning connections away: {reason}");
            self.warned = Some(Instant::now());
        }
    }
}

/// A new descriptor has the lowest free number. So if no connection keeps one of the highest, that
/// many are always there for the data directory.
#[cfg(unix)]
fn is_surplus(socket: &TcpStream) -> bool {
    use rustix::process::{Resource, getrlimit};
    let number = std::os::fd::AsRawFd::as_raw_fd(socket) as u64;
    let limit = getrlimit(Resource::Nofile).current;
    limit.is_some_and(|limit| number >= limit - limits::RESERVED_DESCRIPTORS.min(limit / 2))
}

#[cfg(not(unix))]
fn is_surplus(_: &TcpStream) -> bool {
    false
}

fn configured(socket: TcpStream) -> TcpStream {
    // These fail only on a socket that is already closed.
    let _ = socket.set_nodelay(true);
    let probes = TcpKeepalive::new().with_time(limits::KEEPALIVE).with_interval(limits::KEEPALIVE);
    let _ = SockRef::from(&socket).set_tcp_keepalive(&probes);
    socket
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn accepted_sockets_send_small_replies_without_delay() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        assert!(Listener::new(listener).next().await.nodelay().unwrap());
    }

    #[cfg(unix)]
    #[tokio::test]
    async fn accepted_sockets_probe_a_silent_peer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let socket = Listener::new(listener).next().await;
        let socket = SockRef::from(&socket);
        assert!(socket.keepalive().unwrap());
        assert_eq!(socket.tcp_keepalive_time().unwrap(), Duration::from_secs(15));
        assert_eq!(socket.tcp_keepalive_interval().unwrap(), Duration::from_secs(15));
    }
}
