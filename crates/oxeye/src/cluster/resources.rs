//! What clients can share: connections, and one assignment subscription per namespace.

use std::collections::BTreeMap;

use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;

use crate::cluster::Router;
use crate::runtime::{Config, Task, Tasks, lock};
use crate::transport::{Options, Pool};
use crate::types::{Error, Result};

/// The resources of one client or of many.
pub(crate) struct Resources {
    pub(crate) pool: Arc<Pool>,
    /// One task per client, which closes it.
    pub(crate) clients: Tasks,
    subscriptions: Tasks,
    pub(crate) defaults: Config,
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
        let none =
            |_| Error::config("a client must be made inside a tokio runtime, or be given one");
        let runtime = options.runtime.clone().map_or_else(Handle::try_current, Ok).map_err(none)?;
        let clients = Tasks::new(runtime);
        let pool = Arc::new(Pool::new(options, clients.sibling())?);
        let subscriptions = clients.sibling();
        Ok(Arc::new(Self { pool, clients, subscriptions, defaults, users: Mutex::default() }))
    }

    /// Notes whether a user holds the resources. They end with their last holder or client.
    pub(crate) fn set_shared(&self, shared: bool) {
        let mut users = lock(&self.users);
        users.shared = shared;
        let last = users.is_empty();
        drop(users);
        if last {
            self.pool.stop();
        }
    }

    /// Adds a client. The namespace's first one starts its assignment subscription.
    pub(super) fn join(&self, name: &str) -> Result<Arc<Router>> {
        self.clients.check_process()?;
        let mut users = lock(&self.users);
        if self.clients.stop.is_cancelled() || self.clients.has_failed() {
            return Err(self.clients.closed_error());
        }
        users.clients += 1;
        let namespace = users.namespaces.entry(name.into()).or_insert_with(|| {
            let router = Arc::new(Router::new(name, self.pool.clone()));
            let follow =
                super::assignments::follow_assignments(router.clone(), self.defaults.clone());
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
            assignments.shut_down().await;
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
