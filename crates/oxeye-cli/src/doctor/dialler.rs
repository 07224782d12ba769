//! Opens the client's connections, and remembers how far each got.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use futures_util::future::select_ok;
use tokio::net::{TcpStream, lookup_host};

#[derive(Clone, Debug)]
pub(super) enum Dial {
    Resolving,
    Unresolved,
    Connecting(Vec<SocketAddr>),
    Unreachable(Vec<SocketAddr>, io::ErrorKind),
    Connected { addresses: Vec<SocketAddr>, peer: SocketAddr, time: Duration },
}

/// Each `host:port` that was dialled, in order, with the furthest state of its last attempt.
#[derive(Clone, Default)]
pub(super) struct Dialler(Arc<Mutex<Vec<(String, Dial)>>>);

impl Dialler {
    pub(super) async fn dial(self, target: String) -> io::Result<TcpStream> {
        self.note(&target, Dial::Resolving);
        let found =
            lookup_host(&target).await.inspect_err(|_| self.note(&target, Dial::Unresolved));
        let addresses: Vec<_> = found?.collect();
        self.note(&target, Dial::Connecting(addresses.clone()));
        let start = Instant::now();
        let stream = (first_to_connect(&addresses).await).inspect_err(|error| {
            self.note(&target, Dial::Unreachable(addresses.clone(), error.kind()))
        })?;
        stream.set_nodelay(true)?;
        self.note(
            &target,
            Dial::Connected { addresses, peer: stream.peer_addr()?, time: start.elapsed() },
        );
        Ok(stream)
    }

    pub(super) fn first_target(&self) -> Option<String> {
        self.dials().first().map(|(target, _)| target.clone())
    }

    pub(super) fn last(&self, target: &str) -> Option<Dial> {
        self.dials().iter().find(|(other, _)| other == target).map(|(_, dial)| dial.clone())
    }

    /// A retry that has only begun does not hide how the attempt before it went.
    fn note(&self, target: &str, dial: Dial) {
        let mut dials = self.dials();
        let Some((_, known)) = dials.iter_mut().find(|(other, _)| other == target) else {
            return dials.push((target.into(), dial));
        };
        if matches!(known, Dial::Resolving)
            || !matches!(dial, Dial::Resolving | Dial::Connecting(_))
        {
            *known = dial;
        }
    }

    fn dials(&self) -> MutexGuard<'_, Vec<(String, Dial)>> {
        self.0.lock().expect("nothing panics while it holds the list")
    }
}

/// Tries all addresses at once, since one that drops packets does not stop a client either.
async fn first_to_connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    Ok(select_ok(addresses.iter().map(TcpStream::connect).map(Box::pin)).await?.0)
}
