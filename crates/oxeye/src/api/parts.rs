//! The layers of one client, and the order in which they close.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, Resources};
use crate::recipes::Recipes;
use crate::requests::Requests;
use crate::runtime::{Callbacks, Config, Owner};
use crate::session::Sessions;
use crate::types::Result;
use crate::watch::Watches;

#[derive(Clone)]
pub(super) struct Parts {
    pub(super) cluster: Arc<Cluster>,
    pub(super) sessions: Arc<Sessions>,
    pub(super) watches: Arc<Watches>,
    pub(super) requests: Requests,
    pub(super) recipes: Arc<Recipes>,
    callbacks: Arc<Callbacks>,
    closed: CancellationToken,
}

/// Tasks hold only parts, and not this, so they do not keep the client open.
pub(super) struct CloseOnDrop(pub(super) Parts);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.begin_close();
    }
}

impl Parts {
    pub(super) fn start(resources: Arc<Resources>, config: Config) -> Result<Owner> {
        let cluster = Cluster::join(&resources, config)?;
        let sessions = Arc::new(Sessions::new(cluster.clone()));
        let watches = Arc::new(Watches::new(cluster.clone()));
        let requests = Requests::new(&cluster, sessions.clone());
        let recipes = Recipes::new(&cluster, &sessions, &watches, &requests);
        let callbacks = Arc::new(Callbacks::new(cluster.tasks.sibling()));
        let closed = CancellationToken::new();
        let parts = Self { cluster, sessions, watches, requests, recipes, callbacks, closed };
        // If the runtime drops the task, this refuses further work and lets `close` return.
        let ended = (CloseOnDrop(parts.clone()), parts.closed.clone().drop_guard());
        let closing = parts.clone().close_when_asked(resources.clone());
        resources.clients.spawn(async move {
            closing.await;
            drop(ended);
        });
        let (tasks, callbacks) = (parts.cluster.tasks.clone(), parts.callbacks.clone());
        Ok(Owner { tasks, callbacks, client: Box::new(CloseOnDrop(parts)) })
    }

    /// Closing runs in a task, so that it also follows a drop, and ends if its caller is dropped.
    async fn close_when_asked(self, resources: Arc<Resources>) {
        let tasks = &self.cluster.tasks;
        tokio::select! {
            biased;
            () = tasks.stop.cancelled() => {}
            () = resources.clients.stop.cancelled() => {}
            () = tasks.failed() => {}
        }
        self.begin_close();
        // Sessions outlive the last writes, and calls are cancelled before connections end.
        tasks.shut_down().await;
        self.sessions.shut_down().await;
        resources.leave(&self.cluster.config.namespace).await;
    }

    /// From here on nothing is accepted, delivered or retried. The child of a fork leaves all as it
    /// is, and gets false.
    fn begin_close(&self) -> bool {
        let is_ours = self.cluster.tasks.check_process().is_ok();
        if is_ours {
            self.cluster.tasks.stop.cancel();
            self.requests.close();
            self.watches.close();
        }
        is_ours
    }

    pub(super) async fn close(&self) {
        if self.begin_close() {
            self.closed.cancelled().await;
            self.callbacks.wait_for_all().await;
        }
    }
}
