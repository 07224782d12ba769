//! One future, which a thread waits for or an event loop polls.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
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

#[pyclass(module = "oxeye._native", name = "_Operation")]
pub(crate) struct Operation {
    runtime: &'static Runtime,
    /// `None` once it has ended. The mutex is never locked: it makes the class `Sync`.
    work: Mutex<Option<BoxFuture<'static, PyResult<Py<PyAny>>>>>,
    waker: Option<Waker>,
}

impl Operation {
    pub(crate) fn new<T: ToPython>(
        runtime: &'static Runtime,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let work = work.map(|result| Python::attach(|py| result?.to_python(py).map(Bound::unbind)));
        Self { runtime, work: Mutex::new(Some(work.boxed())), waker: None }
    }

    fn work(&mut self) -> &mut Option<BoxFuture<'static, PyResult<Py<PyAny>>>> {
        self.work.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn step(&mut self, waker: &Waker) -> Poll<PyResult<Py<PyAny>>> {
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
}

#[pymethods]
impl Operation {
    /// The result, or else the operation itself. `bell` then rings with its `id` when there is news.
    fn poll(slf: &Bound<'_, Self>, bell: &Bell) -> PyResult<Py<PyAny>> {
        let mut this = slf.try_borrow_mut()?;
        let ticket = || Arc::new(Ticket(slf.as_ptr().addr(), bell.0.clone())).into();
        let waker = this.waker.take().unwrap_or_else(ticket);
        let Poll::Ready(result) = this.step(&waker) else {
            this.waker = Some(waker);
            return Ok(slf.clone().into_any().unbind());
        };
        result
    }

    /// Drops the future.
    fn cancel(&mut self) {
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

/// Wakes an event loop once for all the operations that have news.
#[pyclass(frozen, module = "oxeye._native", name = "_Bell")]
pub(crate) struct Bell(Arc<Rung>);

struct Rung {
    /// While there are any, the socket holds one byte.
    tickets: Mutex<Vec<usize>>,
    reader: UnixStream,
    writer: UnixStream,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Rung { tickets: Mutex::default(), reader, writer })))
    }

    /// The socket that becomes readable.
    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The `id` of each operation that was woken since the last call.
    fn take(&self) -> Vec<usize> {
        if (&self.0.reader).read_exact(&mut [0]).is_err() {
            return Vec::new();
        }
        std::mem::take(&mut self.0.tickets.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Ticket(usize, Arc<Rung>);

impl Wake for Ticket {
    fn wake(self: Arc<Self>) {
        let Self(id, bell) = &*self;
        let mut tickets = bell.tickets.lock().unwrap_or_else(PoisonError::into_inner);
        tickets.push(*id);
        let is_first = tickets.len() == 1;
        drop(tickets);
        if is_first {
            // It neither blocks nor fails: the socket is empty, and both ends are open.
            let _ = (&bell.writer).write_all(&[0]);
        }
    }
}
