//! One future, which a thread waits for or an event loop polls.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pyo3::prelude::*;

use super::Runtime;
use crate::convert::{Failure, Result, ToPython, caught};

/// How often a waiting thread looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

pub(crate) struct Operation {
    runtime: &'static Runtime,
    /// `None` once it has ended. The mutex is never locked: it only makes this `Sync`.
    work: Mutex<Option<BoxFuture<'static, PyResult<Py<PyAny>>>>>,
}

impl Operation {
    pub(crate) fn new<T: ToPython>(
        runtime: &'static Runtime,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let work = work.map(|result| Python::attach(|py| result?.to_python(py).map(Bound::unbind)));
        Self { runtime, work: Mutex::new(Some(work.boxed())) }
    }

    fn work(&mut self) -> &mut Option<BoxFuture<'static, PyResult<Py<PyAny>>>> {
        self.work.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn step(&mut self, waker: &Waker) -> Poll<PyResult<Py<PyAny>>> {
        let runtime = self.runtime;
        if runtime.is_forked() {
            return Poll::Ready(Err(Failure::forked().into()));
        }
        let _inside = runtime.handle().enter();
        let polled = caught(|| {
            let work = self.work().as_mut().expect("it is not polled after its end");
            work.poll_unpin(&mut Context::from_waker(waker))
        });
        let polled = polled.unwrap_or_else(|panic| Poll::Ready(Err(panic.into())));
        if polled.is_ready() {
            self.cancel();
        }
        polled
    }

    /// Blocks until there is a result, or a signal's handler raises. Other threads run meanwhile.
    pub(crate) fn wait(mut self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        thread_local! {
            static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
        }
        loop {
            if let Poll::Ready(result) = UNPARK.with(|waker| self.step(waker)) {
                return result.map(|result| result.into_bound(py));
            }
            py.detach(|| thread::park_timeout(SIGNAL_CHECK));
            py.check_signals()?;
        }
    }

    /// Drops the future.
    pub(super) fn cancel(&mut self) {
        match (self.work().take(), self.runtime.is_forked()) {
            (None, _) => {}
            // Its locks may be held by threads that the child does not have.
            (work, true) => std::mem::forget(work),
            (work, false) => drop(caught(|| drop(work))),
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.cancel();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
