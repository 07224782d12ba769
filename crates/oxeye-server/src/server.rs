//! The handle on a running server.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Handle;

use crate::node::{expire_sessions, trim_notifications, watch_disk};
use crate::rpc::Acceptor;
use crate::store::catalog::Catalog;
use crate::store::{self, Transaction, Unusable};
use crate::{Error, ErrorKind, Metrics};

/// A running server. Dropping it stops it; [`Server::shutdown`] also waits until it has stopped.
pub struct Server {
    pub(crate) acceptor: Arc<Acceptor>,
    local_addr: Option<SocketAddr>,
    runtime: Handle,
}

impl Server {
    /// A server that answers calls and does nothing by itself.
    pub(crate) fn passive(acceptor: Acceptor) -> Self {
        Self { acceptor: Arc::new(acceptor), local_addr: None, runtime: Handle::current() }
    }

    pub(crate) fn run(acceptor: Acceptor, listener: Option<TcpListener>) -> Self {
        let mut server = Self::passive(acceptor);
        server.local_addr = listener.as_ref().and_then(|listener| listener.local_addr().ok());
        server.spawn(expire_sessions(server.acceptor.node.clone()));
        server.spawn(trim_notifications(server.acceptor.node.clone()));
        server.spawn(watch_disk(server.acceptor.node.clone()));
        let budget = server.acceptor.node.budget.clone();
        server.spawn(async move { budget.evict_slow_readers().await });
        #[cfg(feature = "tls")]
        if let Some(tls) = &server.acceptor.tls {
            server.spawn(tls.clone().follow_files());
        }
        if let Some(listener) = listener {
            server.spawn(server.acceptor.clone().listen(listener));
        }
        server
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let node = &self.acceptor.node;
        node.tasks.spawn(node.stopping.clone().run_until_cancelled_owned(task));
    }

    /// The `host:port` to give a client. Without a listener it is `127.0.0.1:0`.
    pub fn address(&self) -> String {
        self.local_addr.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()).to_string()
    }

    /// The address that the server listens on, if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// Serves a connection that did not come through the listener, such as one end of a
    /// [`tokio::io::duplex`]. It returns at once, and the server owns the connection.
    pub fn serve_connection(&self, io: impl AsyncRead + AsyncWrite + Send + 'static) {
        self.acceptor.node.tasks.spawn_on(self.acceptor.clone().serve(Box::pin(io)), &self.runtime);
    }

    /// The server's metrics. `metrics().to_string()` is the text for Prometheus.
    pub fn metrics(&self) -> Metrics {
        Metrics(self.acceptor.node.clone())
    }

    /// Waits until the server cannot store writes, and says why. Health checks then say
    /// NOT_SERVING, and reads go on as far as they can.
    ///
    /// [`ErrorKind::Storage`] is a disk that refuses writes or hangs, which ends by itself once it
    /// takes them again, or damage, which does not. [`ErrorKind::Crashed`] ends with a new start.
    pub async fn failure(&self) -> Error {
        self.acceptor.node.health.until(false).await.expect("bad health has a cause").to_error()
    }

    /// Writes the current state of all shards to the new data directory `to`, while the server
    /// goes on. It works for a server in memory too.
    ///
    /// # Errors
    ///
    /// If `to` is not empty or cannot be written, or the server's own data is damaged. No server
    /// starts on a copy that was not finished.
    pub async fn backup(&self, to: impl Into<PathBuf>) -> Result<(), Error> {
        let (node, to) = (self.acceptor.node.clone(), to.into());
        let failed = format!("cannot copy the data to {}", to.display());
        let mut transaction = Transaction::new((*node.snapshot()).clone());
        let copying = self.runtime.spawn_blocking(move || {
            let mut catalog = Catalog::read(transaction.state())?;
            catalog.add(&node.settings.namespaces)?;
            catalog.write(&mut transaction);
            store::write_copy(transaction.state(), node.settings.order, &to)
        });
        let copied =
            copying.await.unwrap_or_else(|it| Err(Unusable(ErrorKind::Crashed, it.to_string())));
        copied.map_err(|Unusable(kind, reason)| Error::new(kind, format!("{failed}: {reason}")))
    }

    /// Stops the server. When this returns, its calls have ended with the statuses that Oxia uses,
    /// its tasks are gone, and its port and data directory are free.
    ///
    /// A peer that does not take its statuses is cut off after half a second.
    pub async fn shutdown(self) {
        let node = &self.acceptor.node;
        node.stop();
        node.tasks.close();
        node.tasks.wait().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.acceptor.node.stop();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}
