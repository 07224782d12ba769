//! Connections for many clients.

use std::sync::Arc;

use crate::api::ClientBuilder;
use crate::cluster::Resources;
use crate::types::impl_debug;

/// Connections and shard assignments for many clients, made by [`ClientBuilder::share`].
///
/// Each client has its own sessions, subscriptions and batches, and closing it leaves the others
/// running. The connections end with [`close`](Self::close), or when the last client and the last
/// clone of this handle are gone.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let address = server.address().to_string();
/// let shared = oxeye::Client::builder(address).share()?;
/// let a = shared.client().identity("a").connect().await?;
/// let b = shared.client().identity("b").connect().await?;
/// a.close().await;
/// b.put("/still", "running").await?;
/// shared.close().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SharedResources(Arc<Share>);

struct Share(Arc<Resources>);

impl SharedResources {
    pub(crate) fn new(resources: Arc<Resources>) -> Self {
        resources.set_shared(true);
        Self(Arc::new(Share(resources)))
    }

    /// Starts building a client on these resources.
    pub fn client(&self) -> ClientBuilder {
        ClientBuilder::on(self.clone(), self.resources().defaults.clone())
    }

    /// Closes every client on these resources, then the connections. It does not wait for
    /// callbacks that are running; each client's own `close` does.
    pub async fn close(&self) {
        self.resources().clients.shut_down().await;
        self.resources().pool.shut_down().await;
    }

    pub(crate) fn resources(&self) -> &Arc<Resources> {
        &self.0.0
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.set_shared(false);
    }
}

impl_debug!(SharedResources);
