//! What clients can share: connections, and one assignment subscription per namespace.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;

use crate::config::Config;
use crate::routing::Router;
use crate::sync::{Task, Tasks, lock};
use crate::transport::{Options, Pool};
use crate::{ClientBuilder, Error, Result, subscription};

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
        lock(&resources.users).shared = true;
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
        let mut users = lock(&self.0.users);
        users.shared = false;
        let last = users.is_empty();
        drop(users);
        if last {
            self.0.pool.stop();
        }
    }
}

impl fmt::Debug for SharedResources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedResources").finish_non_exhaustive()
    }
}

/// The resources of one client or of many.
pub(crate) struct Resources {
    pub(crate) pool: Arc<Pool>,
    /// One task per client, which closes it.
    pub(crate) clients: Tasks,
    subscriptions: Tasks,
    defaults: Config,
    users: Mutex<Users>,
}

#[derive(Default)]
struct Users {
    shared: bool,
    /// Counts a client until it has cancelled its last call, a little longer than `namespaces`.
    clients: usize,
    namespaces: BTreeMap<String, Namespace>,
}

impl Users {
    fn is_empty(&self) -> bool {
        !self.shared && self.clients == 0
    }
}

struct Namespace {
    router: Arc<Router>,
    assignments: Task,
    clients: usize,
}

impl Resources {
    pub(crate) fn new(options: Options, defaults: Config) -> Result<Arc<Self>> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::config("a client must be made inside a tokio runtime"))?;
        let clients = Tasks::new(runtime);
        let pool = Arc::new(Pool::new(options, clients.sibling())?);
        let subscriptions = clients.sibling();
        Ok(Arc::new(Self { pool, clients, subscriptions, defaults, users: Mutex::default() }))
    }

    /// Adds a client. The namespace's first one starts its assignment subscription.
    pub(crate) fn join(&self, name: &str) -> Result<Arc<Router>> {
        let mut users = lock(&self.users);
        if self.clients.stop.is_cancelled() || self.clients.has_failed() {
            return Err(self.clients.closed_error());
        }
        users.clients += 1;
        let namespace = users.namespaces.entry(name.into()).or_insert_with(|| {
            let router = Arc::new(Router::new(name, self.pool.clone()));
            let follow = subscription::follow_assignments(router.clone(), self.defaults.clone());
            Namespace {
                router,
                assignments: self.subscriptions.spawn_abortable(follow),
                clients: 0,
            }
        });
        namespace.clients += 1;
        Ok(namespace.router.clone())
    }

    /// Removes a client, and ends what only it was using.
    pub(crate) async fn leave(&self, name: &str) {
        let unused = {
            let namespaces = &mut lock(&self.users).namespaces;
            let namespace = namespaces.get_mut(name).expect("the client joined this namespace");
            namespace.clients -= 1;
            if namespace.clients == 0 { namespaces.remove(name) } else { None }
        };
        if let Some(Namespace { assignments, .. }) = unused {
            assignments.stop.cancel();
            assignments.ended.cancelled().await;
        }
        let last = {
            let mut users = lock(&self.users);
            users.clients -= 1;
            users.is_empty()
        };
        if last {
            self.pool.shut_down().await;
        }
    }
}
