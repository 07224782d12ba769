//! The state that a client's handles and tasks have in common, and the order in which it closes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::backoff::Backoff;
use crate::config::Config;
use crate::lane::Dispatch;
use crate::metrics::Metrics;
use crate::read::Run;
use crate::recipes::Recipes;
use crate::routing::{Router, ShardMap};
use crate::session::Sessions;
use crate::shared::Resources;
use crate::subscription::{Beat, Callbacks, Hub};
use crate::sync::Tasks;
use crate::transport::Pool;
use crate::write::{OwnWrites, WriteJob};
use crate::{KeyOrder, Result};

/// The longest that closing waits for unanswered writes, and then for sessions to end.
const CLOSE_GRACE: Duration = Duration::from_secs(5);

pub(crate) struct Context {
    pub(crate) config: Config,
    pub(crate) identity: Bytes,
    pub(crate) metrics: Metrics,
    pub(crate) pool: Arc<Pool>,
    pub(crate) router: Arc<Router>,
    /// Lanes, scans and subscriptions. Its `stop` is what "the client is closing" means.
    pub(crate) tasks: Tasks,
    pub(crate) writes: Dispatch<WriteJob>,
    pub(crate) gets: Dispatch<Run>,
    pub(crate) own_writes: OwnWrites,
    pub(crate) sessions: Sessions,
    pub(crate) hub: Hub,
    /// Whether a stated key order has been found impossible to check.
    pub(crate) hides_key_order: AtomicBool,
    /// There is none if liveness checks are off.
    pub(crate) beat: Option<Beat>,
    pub(crate) callbacks: Callbacks,
    pub(crate) recipes: Recipes,
    closed: CancellationToken,
}

/// Held by the task that closes a client. If the runtime drops that task, this refuses further
/// work and lets `close` return.
struct CloseOnDrop(Arc<Context>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.begin_close();
        self.0.closed.cancel();
    }
}

impl Context {
    pub(crate) fn start(resources: Arc<Resources>, config: Config) -> Result<Arc<Self>> {
        let router = resources.join(&config.namespace)?;
        let random = || format!("oxeye-{:032x}", resources.pool.randomness.fork().u128(..));
        let beat = |every| Beat::new(every, Instant::now(), &mut resources.pool.randomness.fork());
        let context = Arc::new(Self {
            identity: config.identity.clone().unwrap_or_else(random).into(),
            metrics: Metrics::new(&config.meter, &config.namespace),
            pool: resources.pool.clone(),
            router,
            tasks: resources.clients.sibling(),
            writes: Dispatch::new(config.pending_bytes),
            gets: Dispatch::new(config.pending_bytes),
            own_writes: OwnWrites::default(),
            sessions: Sessions::new(resources.clients.sibling()),
            hub: Hub::default(),
            hides_key_order: AtomicBool::new(false),
            beat: config.liveness.map(beat),
            callbacks: Callbacks::new(resources.clients.sibling()),
            recipes: Recipes::default(),
            closed: CancellationToken::new(),
            config,
        });
        let closed = CloseOnDrop(context.clone());
        let closing = context.clone().close_when_asked(resources.clone());
        resources.clients.spawn(async move {
            closing.await;
            drop(closed);
        });
        Ok(context)
    }

    /// Closing runs in a task, so that it also follows a drop, and ends if its caller is dropped.
    async fn close_when_asked(self: Arc<Self>, resources: Arc<Resources>) {
        tokio::select! {
            biased;
            () = self.tasks.stop.cancelled() => {}
            () = resources.clients.stop.cancelled() => self.begin_close(),
            () = self.tasks.failed() => self.begin_close(),
        }
        // Sessions outlive the last writes, and calls are cancelled before connections end.
        self.tasks.shut_down().await;
        self.sessions.shut_down().await;
        resources.leave(&self.config.namespace).await;
    }

    /// From here on nothing is accepted, delivered or retried.
    pub(crate) fn begin_close(&self) {
        self.tasks.stop.cancel();
        self.writes.close();
        self.gets.close();
        self.hub.close();
    }

    pub(crate) async fn close(&self) {
        self.begin_close();
        self.closed.cancelled().await;
        self.callbacks.wait_for_all().await;
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.tasks.stop.is_cancelled()
    }

    pub(crate) fn close_grace(&self) -> Duration {
        CLOSE_GRACE.min(self.config.request_timeout)
    }

    pub(crate) fn backoff(&self) -> Backoff {
        self.backoff_within(self.config.request_timeout)
    }

    /// The waits between attempts. None takes more than a tenth of the time that they all have.
    pub(crate) fn backoff_within(&self, patience: Duration) -> Backoff {
        let (min, max) = self.config.retry_backoff;
        Backoff::new((min.min(patience / 10), max.min(patience / 10)), self.pool.randomness.fork())
    }

    /// Runs `work` unless the client closes first.
    pub(crate) async fn while_open<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.tasks.stop.cancelled() => Err(self.tasks.closed_error()),
            result = work => result,
        }
    }

    /// The shards, once they are known.
    pub(crate) async fn shard_map(&self) -> Result<Arc<ShardMap>> {
        self.while_open(self.router.map(self.config.request_timeout)).await
    }

    pub(crate) async fn key_order(&self) -> Result<KeyOrder> {
        self.while_open(crate::read::find_order(self)).await
    }
}
