//! Ownership of tasks, and the locks and randomness that they share.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{Error, ErrorKind, Result};

/// A future that is kept in a field or handed to users.
pub(crate) type BoxFuture<T> = futures_util::future::BoxFuture<'static, T>;

/// Tasks that one owner stops together and can wait for.
///
/// A task that panics, or that its runtime drops, leaves work that nobody will finish. That is a
/// [`failure`](Self::failure) of the group and all its siblings, and their clients close.
#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    fate: Arc<Fate>,
    pub(crate) stop: CancellationToken,
}

impl Tasks {
    pub(crate) fn new(runtime: Handle) -> Self {
        let (tracker, stop) = (TaskTracker::new(), CancellationToken::new());
        Self { runtime, tracker, fate: Arc::default(), stop }
    }

    /// Another group on the same runtime, stopped and awaited by itself.
    pub(crate) fn sibling(&self) -> Self {
        Self { fate: self.fate.clone(), ..Self::new(self.runtime.clone()) }
    }

    /// Why the tasks have died, if they have. It is known before a dying task drops what it holds,
    /// so a guard in the task can pass it on.
    pub(crate) fn failure(&self) -> Option<Error> {
        let unwinding = || std::thread::panicking().then(|| died("one of its tasks panicked"));
        self.fate.cause.get().cloned().or_else(unwinding)
    }

    /// Whether there is a [`failure`](Self::failure), judged from outside the tasks.
    pub(crate) fn has_failed(&self) -> bool {
        self.fate.cause.get().is_some()
    }

    /// Waits until there is a [`failure`](Self::failure).
    pub(crate) async fn failed(&self) {
        self.fate.sealed.cancelled().await;
    }

    /// The error for work that these tasks will not do: their failure, or else a plain "closed".
    pub(crate) fn closed_error(&self) -> Error {
        self.failure().unwrap_or_else(Error::closed)
    }

    /// Runs the user's code, called `what`. A panic in it is a failure, on whichever task it runs.
    pub(crate) async fn foreign<T>(&self, what: &str, code: impl Future<Output = T>) -> Result<T> {
        let outcome = AssertUnwindSafe(code).catch_unwind().await;
        outcome.map_err(|panic| self.fate.panicked(what, &*panic))
    }

    /// Runs a task that watches `stop` itself, because it has something to finish.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = Supervised { fate: Some(self.fate.clone()), task: Box::pin(task) };
        self.tracker.spawn_on(task, &self.runtime);
    }

    /// Runs a task that is dropped wherever it is when it, or the group, is stopped.
    pub(crate) fn spawn_abortable(&self, task: impl Future<Output = ()> + Send + 'static) -> Task {
        let handle = Task { stop: self.stop.child_token(), ended: CancellationToken::new() };
        let (stop, ended) = (handle.stop.clone(), handle.ended.clone().drop_guard());
        self.spawn(async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                () = task => {}
            }
            drop(ended);
        });
        handle
    }

    /// Stops the tasks and waits for them.
    pub(crate) async fn shut_down(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// The first failure among sibling groups.
#[derive(Debug, Default)]
struct Fate {
    cause: OnceLock<Error>,
    sealed: CancellationToken,
}

impl Fate {
    fn seal(&self, why: &str) -> Error {
        let cause = self.cause.get_or_init(|| died(why)).clone();
        self.sealed.cancel();
        cause
    }

    fn panicked(&self, who: &str, panic: &(dyn Any + Send)) -> Error {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        self.seal(&format!("{who} panicked: {message}"))
    }
}

fn died(why: &str) -> Error {
    Error::new(ErrorKind::Closed, format_args!("the client is closed, because {why}"))
}

/// A task that reports any end but its own.
struct Supervised<F> {
    /// `None` once the task has ended.
    fate: Option<Arc<Fate>>,
    task: Pin<Box<F>>,
}

impl<F: Future<Output = ()>> Future for Supervised<F> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.task.as_mut().poll(cx)));
        if let Ok(Poll::Pending) = outcome {
            return Poll::Pending;
        }
        if let (Some(fate), Err(panic)) = (self.fate.take(), outcome) {
            fate.panicked("one of its tasks", &*panic);
            resume_unwind(panic);
        }
        Poll::Ready(())
    }
}

impl<F> Drop for Supervised<F> {
    fn drop(&mut self) {
        if let Some(fate) = &self.fate {
            fate.seal("the tokio runtime in which it was made has shut down");
        }
    }
}

/// One task of a group.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) stop: CancellationToken,
    /// Cancelled once the task has dropped all that it held.
    pub(crate) ended: CancellationToken,
}

/// Locks `mutex`. No user code runs under our locks, so a poisoned one guards whole data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Awaits `future`, or waits for ever if there is none.
pub(crate) async fn or_pending<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

/// The source of all jitter, so that one seed replays a run.
#[derive(Debug)]
pub(crate) struct Randomness(Mutex<fastrand::Rng>);

impl Randomness {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        // `RandomState` is keyed by the operating system, so processes that start together differ.
        let random = || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
        Self(Mutex::new(fastrand::Rng::with_seed(seed.unwrap_or_else(random))))
    }

    pub(crate) fn fork(&self) -> fastrand::Rng {
        lock(&self.0).fork()
    }
}
