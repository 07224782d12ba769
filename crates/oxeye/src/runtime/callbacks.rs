//! The tasks in which users' callbacks run. A close waits for them, also one from inside a callback.

use std::sync::{Arc, Mutex};

use oxeye_proto::latest;

use crate::runtime::{Tasks, lock};

tokio::task_local! {
    static CURRENT: RunningCallback;
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The callback is inside a `close`, which may be waiting for other callbacks.
    Closing,
    Ended,
}

/// The task of one callback.
#[derive(Clone)]
pub(crate) struct RunningCallback(Arc<latest::Sender<Phase>>);

/// Sets a phase when it is dropped.
struct Then(RunningCallback, Phase);

impl Drop for Then {
    fn drop(&mut self) {
        self.0.0.send_replace(self.1);
    }
}

impl RunningCallback {
    pub(crate) async fn ended(&self) {
        self.0.subscribe().wait_for(|phase| *phase == Phase::Ended).await;
    }

    /// Waits for callbacks to end. A caller that is itself a callback does not wait for one that is
    /// closing too, since that may be waiting for it. Nor does it wait for itself.
    pub(crate) async fn wait_for(all: &[Self]) {
        let inside = CURRENT.try_with(|own| Then(own.clone(), Phase::Running)).ok();
        inside.iter().for_each(|own| own.0.0.send_replace(Phase::Closing));
        let is_own = |it: &Self| inside.as_ref().is_some_and(|own| Arc::ptr_eq(&own.0.0, &it.0));
        for callback in all.iter().filter(|it| !is_own(it)) {
            let is_over = |phase: &Phase| {
                *phase == Phase::Ended || (*phase == Phase::Closing && inside.is_some())
            };
            callback.0.subscribe().wait_for(is_over).await;
        }
    }
}

/// Lets `work` count as the running callback although another thread does it.
pub(crate) fn as_callback<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let callback = CURRENT.get();
    move || CURRENT.sync_scope(callback, work)
}

/// A client's callbacks. They end when their subscriptions do.
pub(crate) struct Callbacks {
    tasks: Tasks,
    running: Mutex<Vec<RunningCallback>>,
}

impl Callbacks {
    pub(crate) fn new(tasks: Tasks) -> Self {
        Self { tasks, running: Mutex::default() }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> RunningCallback {
        let callback = RunningCallback(Arc::new(latest::Sender::new(Phase::Running)));
        let mut running = lock(&self.running);
        running.retain(|it| *it.0.borrow() != Phase::Ended);
        running.push(callback.clone());
        drop(running);
        // A runtime that drops this unpolled drops the task first, and then tells of its end.
        let mut held = (Box::pin(task), Then(callback.clone(), Phase::Ended));
        self.tasks.spawn(CURRENT.scope(callback.clone(), async move {
            let (task, _) = &mut held;
            task.await;
            drop(held);
        }));
        callback
    }

    pub(crate) async fn wait_for_all(&self) {
        let running = lock(&self.running).clone();
        RunningCallback::wait_for(&running).await;
    }
}
