//! Consuming a subscription through a callback.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::sync::watch;

use super::health::Board;
use super::{Cursor, Notifications, Status, StatusWatch};
use crate::sync::{BoxFuture, Tasks, lock};
use crate::{Client, Error, ErrorKind, Result};

tokio::task_local! {
    /// The phase of the callback that is running in this task.
    static CURRENT: watch::Sender<Phase>;
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The callback is inside a `close`, which may be waiting for other callbacks.
    Closing,
    Ended,
}

/// A subscription as others than its consumer see it.
pub(super) trait Control: Send + Sync + 'static {
    fn board(&self) -> &Board;

    /// Ends delivery now. The future, which may be dropped, returns once the calls are cancelled.
    fn stop(&self) -> BoxFuture<()>;

    fn cursor(&self) -> Option<Cursor> {
        None
    }
}

/// A subscription that can feed a callback.
pub(super) trait Deliver: Send + 'static {
    type Item: Send;

    fn client(&self) -> &Client;

    fn control(&self) -> Arc<dyn Control>;

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Self::Item>>>;

    /// The callback has returned from the last item.
    fn handled(&mut self) {}
}

/// A subscription that feeds a callback. Clones share it, and dropping the last one closes it.
///
/// The callback runs in a task of its own, one call at a time. Until it returns, nothing more is
/// delivered to it; nothing else waits for it.
#[must_use = "dropping a listener closes its subscription"]
pub struct Listener<S> {
    shared: Arc<Shared>,
    stream: PhantomData<fn() -> S>,
}

struct Shared {
    control: Arc<dyn Control>,
    phase: watch::Receiver<Phase>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        drop(self.control.stop());
    }
}

impl<S> Listener<S> {
    /// The subscription's health now.
    pub fn status(&self) -> Status {
        self.shared.control.board().current()
    }

    /// A handle that awaits changes of the subscription's health.
    pub fn watch_status(&self) -> StatusWatch {
        self.shared.control.board().watch()
    }

    /// Cancels the subscription's calls, and waits for the callback if it is running. It may be
    /// called from inside the callback, which is then not called again.
    pub async fn close(&self) {
        self.shared.control.stop().await;
        wait_for(vec![self.shared.phase.clone()]).await;
    }

    /// Waits until the subscription has ended. The error is the permanent failure that ended it, or
    /// says that the callback panicked.
    pub async fn closed(&self) -> Result<()> {
        let _ = self.shared.phase.clone().wait_for(|phase| *phase == Phase::Ended).await;
        self.status().failure.map_or(Ok(()), Err)
    }
}

impl Listener<Notifications> {
    /// The position after the last batch from which the callback has returned. It is final once
    /// [`close`](Self::close) has returned to a caller outside the callback.
    pub fn cursor(&self) -> Cursor {
        self.shared.control.cursor().expect("notifications have a cursor")
    }
}

impl<S> Clone for Listener<S> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), stream: PhantomData }
    }
}

impl<S> fmt::Debug for Listener<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("status", &self.status()).finish()
    }
}

pub(super) fn listen<S, F, Fut>(mut stream: S, mut callback: F) -> Listener<S>
where
    S: Deliver,
    F: FnMut(S::Item) -> Fut + Send + 'static,
    Fut: Future<Output = ()> + Send,
{
    let (context, control) = (stream.client().context().clone(), stream.control());
    let (sender, phase) = watch::channel(Phase::Running);
    let mut phases = lock(&context.callbacks.phases);
    phases.retain(|phase| *phase.borrow() != Phase::Ended);
    phases.push(phase.clone());
    drop(phases);
    let tasks = context.callbacks.tasks.clone();
    let ended = Ended { phase: sender.clone(), control: control.clone(), tasks };
    context.callbacks.tasks.spawn(CURRENT.scope(sender, async move {
        let _ended = ended;
        let deliver = async {
            while let Some(Ok(item)) = std::future::poll_fn(|cx| stream.poll_item(cx)).await {
                callback(item).await;
                stream.handled();
            }
        };
        let outcome =
            futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(deliver)).await;
        let panic = outcome.err().map(|_| Error::new(ErrorKind::Closed, "the callback panicked"));
        stream.control().board().close(panic);
        drop((stream, callback));
    }));
    Listener { shared: Arc::new(Shared { control, phase }), stream: PhantomData }
}

/// Lets `work` count as the running callback although another thread does it.
pub(crate) fn as_callback(work: impl FnOnce()) -> impl FnOnce() {
    let phase = CURRENT.get();
    move || CURRENT.sync_scope(phase, work)
}

/// Held by a callback's task, which the runtime may drop.
struct Ended {
    phase: watch::Sender<Phase>,
    control: Arc<dyn Control>,
    tasks: Tasks,
}

impl Drop for Ended {
    fn drop(&mut self) {
        self.control.board().close(self.tasks.failure());
        self.phase.send_replace(Phase::Ended);
    }
}

/// A client's callbacks. They end when their subscriptions do.
pub(crate) struct Callbacks {
    tasks: Tasks,
    phases: Mutex<Vec<watch::Receiver<Phase>>>,
}

impl Callbacks {
    pub(crate) fn new(tasks: Tasks) -> Self {
        Self { tasks, phases: Mutex::default() }
    }

    pub(crate) async fn wait_for_all(&self) {
        let phases = lock(&self.phases).clone();
        wait_for(phases).await;
    }
}

/// Waits for callbacks to end. A caller that is itself a callback does not wait for one that is
/// closing too, since that may be waiting for it. Nor does it wait for itself.
async fn wait_for(phases: Vec<watch::Receiver<Phase>>) {
    let inside = CURRENT.try_with(|phase| Closing::new(phase.clone())).ok();
    let own = inside.as_ref().map(|closing| closing.0.subscribe());
    let is_own =
        |phase: &watch::Receiver<Phase>| own.as_ref().is_some_and(|own| own.same_channel(phase));
    for mut phase in phases.into_iter().filter(|phase| !is_own(phase)) {
        let is_over = |phase: &Phase| {
            *phase == Phase::Ended || (*phase == Phase::Closing && inside.is_some())
        };
        let _ = phase.wait_for(is_over).await;
    }
}

struct Closing(watch::Sender<Phase>);

impl Closing {
    fn new(phase: watch::Sender<Phase>) -> Self {
        phase.send_replace(Phase::Closing);
        Self(phase)
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.send_replace(Phase::Running);
    }
}
