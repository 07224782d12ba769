//! From a node's address to a connection: its name, its IP addresses, and the handshakes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::pool::{Node, Pool};
use super::traffic::Traffic;
use super::{Io, failure};
use crate::types::{Error, ErrorReason, Result};

/// How long a name's lookup may take. A resolver waits 5 s for each name server that is down, so
/// this is not part of the connect timeout.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long one IP address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

/// Why an attempt failed. What a peer has said explains more than an address without one.
enum Failure {
    Unreached(Error),
    Handshake(Error),
}

pub(super) async fn dial(pool: &Arc<Pool>, node: &Arc<Node>) -> Result<Connection> {
    let (target, limit) = (&*node.address.target, pool.options.connect_timeout);
    let start = async |io: io::Result<Box<dyn Io>>| {
        let io = io.map_err(|error| Failure::Unreached(unreachable(&error)))?;
        handshake(pool, node, io).await.map_err(Failure::Handshake)
    };
    let Some(connector) = &pool.options.connector else {
        return resolve_and_race(lookup_host(target), limit, |ip| async move {
            start(tcp(ip).await).await
        })
        .await;
    };
    let attempt = |()| async {
        let io = pool.tasks.foreign("the connector", async { connector(target.into()).await });
        start(io.await.map_err(Failure::Unreached)?).await
    };
    race(vec![()], limit, attempt).await
}

async fn tcp(address: SocketAddr) -> io::Result<Box<dyn Io>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

async fn handshake(pool: &Arc<Pool>, node: &Arc<Node>, io: Box<dyn Io>) -> Result<Connection> {
    let (mut io, traffic) = Traffic::meter(io);
    if node.address.tls {
        io = pool.handshaker()?.secure(io, &node.address).await?;
    }
    Connection::start(pool, node, io, traffic).await
}

fn unreachable(error: &io::Error) -> Error {
    failure::from_io("cannot connect", error)
}

async fn resolve_and_race<T, Fut: Future<Output = Result<T, Failure>>>(
    lookup: impl Future<Output = io::Result<impl Iterator<Item = SocketAddr>>>,
    limit: Duration,
    attempt: impl Fn(SocketAddr) -> Fut,
) -> Result<T> {
    let time_limit = RESOLVE_TIMEOUT.max(limit);
    let late = |_| {
        Error::unavailable(format_args!(
            "cannot connect: its name was not resolved in {time_limit:?}"
        ))
    };
    let found = timeout(time_limit, lookup).await.map_err(late)?;
    let addresses = alternate_families(found.map_err(|error| unreachable(&error))?);
    race(addresses, limit, attempt).await
}

/// Keeps the resolver's order within IPv4 and within IPv6, since either may be broken as a whole.
fn alternate_families(addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let (mut seen, mut placed) = ([0; 2], Vec::new());
    for address in addresses {
        let place = &mut seen[usize::from(address.is_ipv6())];
        *place += 1;
        placed.push((*place, address));
    }
    placed.sort_by_key(|(place, _)| *place);
    placed.into_iter().map(|(_, address)| address).collect()
}

/// The first attempt to succeed. Each starts when the one before has failed or had its head start.
async fn race<A, T, Fut: Future<Output = Result<T, Failure>>>(
    addresses: Vec<A>,
    limit: Duration,
    attempt: impl Fn(A) -> Fut,
) -> Result<T> {
    let (mut waiting, mut running) = (addresses.into_iter(), FuturesUnordered::new());
    let (mut unreached, mut refused) = (None, None);
    let mut deadline = std::pin::pin!(sleep(limit));
    loop {
        running.extend(waiting.next().map(&attempt));
        tokio::select! {
            biased;
            ended = running.next() => match ended {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(Failure::Unreached(error))) => unreached = Some(error),
                Some(Err(Failure::Handshake(error))) => refused = Some(error),
                None => {
                    let nowhere = || Error::unavailable("cannot connect: its name has no address");
                    return Err(refused.or(unreached).unwrap_or_else(nowhere));
                }
            },
            () = &mut deadline => {
                let silent = format!("cannot connect: no answer within {limit:?}");
                let silent = Error::unavailable(silent).with_reason(ErrorReason::ConnectTimeout);
                return Err(refused.unwrap_or(silent));
            }
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::Instant;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(5);

    /// Port 1 drops packets, 2 refuses them, 3 fails the handshake and the others work.
    async fn connect(lookup_time: Duration, addresses: &[&str]) -> (Result<u16>, Duration) {
        let lookup = async {
            sleep(lookup_time).await;
            Ok(addresses.iter().map(|address| address.parse().unwrap()))
        };
        let attempt = |address: SocketAddr| async move {
            match address.port() {
                1 => pending().await,
                2 => Err(Failure::Unreached(Error::unavailable("refused"))),
                3 => Err(Failure::Handshake(Error::unavailable("untrusted"))),
                port => Ok(port),
            }
        };
        let start = Instant::now();
        (resolve_and_race(lookup, LIMIT, attempt).await, start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_that_drops_packets_costs_a_moment_and_one_that_refuses_nothing() {
        for (addresses, head_starts) in [
            (&["127.0.0.1:1", "127.0.0.1:9"][..], 1),
            (&["127.0.0.1:2", "127.0.0.1:3", "127.0.0.1:9"], 0),
            (&["[::1]:1", "[::1]:1", "[::1]:1", "127.0.0.1:9"], 1),
        ] {
            let (port, took) = connect(Duration::ZERO, addresses).await;
            assert_eq!((port.unwrap(), took), (9, HEAD_START * head_starts), "{addresses:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_resolver_has_a_limit_of_its_own() {
        assert_eq!(connect(LIMIT * 2, &["127.0.0.1:1", "127.0.0.1:9"]).await.0.unwrap(), 9);
        let (outcome, took) = connect(RESOLVE_TIMEOUT * 2, &["127.0.0.1:9"]).await;
        assert!(outcome.unwrap_err().to_string().contains("not resolved"));
        assert_eq!(took, RESOLVE_TIMEOUT);
    }

    #[tokio::test(start_paused = true)]
    async fn the_failure_that_says_most_is_reported() {
        for (addresses, cause) in [
            (&["127.0.0.1:3", "127.0.0.1:2"][..], "untrusted"),
            (&["127.0.0.1:1", "127.0.0.1:3"], "untrusted"),
            (&["127.0.0.1:2", "127.0.0.1:1"], "no answer within 5s"),
            (&["127.0.0.1:2"], "refused"),
            (&[], "no address"),
        ] {
            let error = connect(Duration::ZERO, addresses).await.0.unwrap_err();
            assert!(error.to_string().contains(cause), "{addresses:?}: {error}");
        }
    }
}
