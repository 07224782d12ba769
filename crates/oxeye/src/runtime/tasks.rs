//! Groups of tasks, which one owner stops and waits for.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::types::{Error, ErrorKind, Result};

/// Tasks that one owner stops together and can wait for.
///
/// A task that panics, that its runtime drops or that a fork leaves behind has work that nobody
/// will finish. That is a [`failure`](Self::failure) of the group and all its siblings, and
/// their clients close.
#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    failure: Arc<Failure>,
    pub(crate) stop: CancellationToken,
}

impl Tasks {
    pub(crate) fn new(runtime: Handle) -> Self {
        let (tracker, stop) = (TaskTracker::new(), CancellationToken::new());
        Self { runtime, tracker, failure: Arc::default(), stop }
    }

    /// Another group on the same runtime, stopped and awaited by itself.
    pub(crate) fn sibling(&self) -> Self {
        Self { failure: self.failure.clone(), ..Self::new(self.runtime.clone()) }
    }

    /// Why the tasks have died, if they have. It is known before a dying task drops what it holds,
    /// so a guard in the task can pass it on.
    pub(crate) fn failure(&self) -> Option<Error> {
        let unwinding = || std::thread::panicking().then(|| died("one of its tasks panicked"));
        self.check_process().err().or_else(|| self.failure.cause.get().cloned()).or_else(unwinding)
    }

    /// Whether there is a [`failure`](Self::failure), judged from outside the tasks.
    pub(crate) fn has_failed(&self) -> bool {
        self.failure.cause.get().is_some() || self.failure.is_forked()
    }

    /// Fails in the child of a fork. It has none of the tasks, and their locks may be held for ever.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.failure.is_forked() { Err(Error::forked()) } else { Ok(()) }
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Runs `work` with the group's timers, so that it needs no runtime around it.
    pub(crate) fn enter<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        let mut work = Box::pin(work);
        std::future::poll_fn(move |cx| {
            self.check_process()?;
            let _inside = self.runtime.enter();
            work.as_mut().poll(cx)
        })
    }

    /// Waits until there is a [`failure`](Self::failure).
    pub(crate) async fn failed(&self) {
        self.failure.known.cancelled().await;
    }

    /// The error for work that these tasks will not do: their failure, or else a plain "closed".
    pub(crate) fn closed_error(&self) -> Error {
        self.failure().unwrap_or_else(Error::closed)
    }

    /// Runs the user's code, called `what`. A panic in it is a failure, on whichever task it runs.
    pub(crate) async fn foreign<T>(&self, what: &str, code: impl Future<Output = T>) -> Result<T> {
        let outcome = AssertUnwindSafe(code).catch_unwind().await;
        outcome.map_err(|panic| self.failure.panicked(what, &*panic))
    }

    /// Runs a task that watches `stop` itself, because it has something to finish.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if self.failure.is_forked() {
            return std::mem::forget(task);
        }
        let task = Supervised { failure: Some(self.failure.clone()), task: Box::pin(task) };
        self.tracker.spawn_on(task, &self.runtime);
    }

    /// Runs a task that is dropped wherever it is when it, or the group, is stopped.
    pub(crate) fn spawn_abortable(&self, task: impl Future<Output = ()> + Send + 'static) -> Task {
        let (stop, ended) = (self.stop.child_token(), CancellationToken::new());
        let handle = Task { stop, ended, failure: self.failure.clone() };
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
        if !self.failure.is_forked() {
            self.stop.cancel();
            self.tracker.close();
            self.tracker.wait().await;
        }
    }
}

/// The first failure among sibling groups.
#[derive(Debug, Default)]
struct Failure {
    cause: OnceLock<Error>,
    known: CancellationToken,
    fork: forkguard::Guard,
}

impl Failure {
    #[inline]
    fn is_forked(&self) -> bool {
        self.fork.clone().detected_fork()
    }

    fn set(&self, why: &str) -> Error {
        let cause = self.cause.get_or_init(|| died(why)).clone();
        self.known.cancel();
        cause
    }

    fn panicked(&self, who: &str, panic: &(dyn Any + Send)) -> Error {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        self.set(&format!("{who} panicked: {message}"))
    }
}

fn died(why: &str) -> Error {
    Error::new(ErrorKind::Closed, format_args!("the client is closed, because {why}"))
}

/// A task that reports any end but its own.
struct Supervised<F> {
    /// `None` once the task has ended.
    failure: Option<Arc<Failure>>,
    task: Pin<Box<F>>,
}

impl<F: Future<Output = ()>> Future for Supervised<F> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.task.as_mut().poll(cx)));
        if let Ok(Poll::Pending) = outcome {
            return Poll::Pending;
        }
        if let (Some(failure), Err(panic)) = (self.failure.take(), outcome) {
            failure.panicked("one of its tasks", &*panic);
            resume_unwind(panic);
        }
        Poll::Ready(())
    }
}

impl<F> Drop for Supervised<F> {
    fn drop(&mut self) {
        if let Some(failure) = &self.failure {
            failure.set("the tokio runtime in which it was made has shut down");
        }
    }
}

/// One task of a group.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) stop: CancellationToken,
    /// Cancelled once the task has dropped all that it held.
    ended: CancellationToken,
    failure: Arc<Failure>,
}

impl Task {
    /// Stops the task and waits for it.
    pub(crate) async fn shut_down(&self) {
        if !self.failure.is_forked() {
            self.stop.cancel();
            self.ended.cancelled().await;
        }
    }
}
