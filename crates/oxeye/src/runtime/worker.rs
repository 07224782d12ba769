//! The thread that runs a blocking client's tasks, and how other threads wait for them.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::types::{Error, ErrorKind, Result};

/// The connections own this, and every task and handle of a client owns them. So the thread ends
/// once the last client has closed and nothing is left that could wait for it.
pub(crate) struct Worker {
    runtime: Handle,
    thread: ThreadId,
    _stop: oneshot::Sender<()>,
}

impl Worker {
    pub(crate) fn start() -> Result<Arc<Self>> {
        let failed = |error| Error::unavailable(format_args!("cannot start a thread: {error}"));
        let (_stop, stopped) = oneshot::channel();
        let (ready, started) = std::sync::mpsc::sync_channel(1);
        // The runtime stays on its thread, since dropping one inside another panics.
        let run = move || {
            let runtime = Builder::new_current_thread().enable_all().build();
            let (handle, runtime) = match runtime {
                Ok(runtime) => (Ok(runtime.handle().clone()), Some(runtime)),
                Err(error) => (Err(error), None),
            };
            let _ = ready.send(handle);
            let _ = runtime.map(|runtime| runtime.block_on(stopped));
        };
        let thread = thread::Builder::new().name("oxeye".into()).spawn(run).map_err(failed)?;
        let runtime = started.recv().expect("the thread reports first").map_err(failed)?;
        Ok(Arc::new(Self { runtime, thread: thread.thread().id(), _stop }))
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Polls `future` on the calling thread, with the worker's timers and sockets.
    pub(crate) fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        if thread::current().id() == self.thread {
            let why = "a blocking call was made on the client's own thread";
            return Err(Error::new(ErrorKind::WouldDeadlock, why));
        }
        let _inside = self.runtime.enter();
        // In a task whose budget is spent, tokio would put off our wake-up until the task yields.
        Ok(pollster::block_on(tokio::task::unconstrained(future.into_future())))
    }
}
