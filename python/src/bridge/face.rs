//! Runs an operation that is written once, for either face.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use oxeye::ErrorKind;
use pyo3::exceptions::{PyException, PyStopAsyncIteration, PyStopIteration};
use pyo3::prelude::*;
use pyo3::types::PyType;
use tokio_util::sync::CancellationToken;

use super::interpreter::{call, package};
use super::{Awaited, Operation, Runtime};
use crate::convert::{Failure, Result, ToPython, caught};

/// What a method returns: its result on the blocking face, and a coroutine on the other.
pub(crate) type Outcome<'py> = PyResult<Bound<'py, PyAny>>;

/// What a client shares with everything that comes from it.
#[derive(Clone)]
pub(crate) struct Face(Arc<Shared>);

struct Shared {
    is_async: bool,
    runtime: &'static Runtime,
    unused: CancellationToken,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.runtime.is_forked() {
            self.unused.cancel();
        }
    }
}

impl Face {
    pub(crate) fn new(py: Python<'_>, is_async: bool) -> PyResult<Self> {
        let (runtime, unused) = (Runtime::start(py)?, CancellationToken::new());
        Ok(Self(Arc::new(Shared { is_async, runtime, unused })))
    }

    pub(crate) fn is_async(&self) -> bool {
        self.0.is_async
    }

    pub(crate) fn runtime(&self) -> &'static Runtime {
        self.0.runtime
    }

    /// Cancelled when the last clone is dropped.
    pub(crate) fn unused(&self) -> &CancellationToken {
        &self.0.unused
    }

    pub(crate) fn own<T>(&self, value: T) -> Owned<T> {
        Owned { value: Some(Arc::new(value)), face: self.clone() }
    }

    /// What ends an iteration.
    pub(crate) fn stop(&self) -> Failure {
        match self.is_async() {
            true => PyStopAsyncIteration::new_err(()).into(),
            false => PyStopIteration::new_err(()).into(),
        }
    }

    /// A result that needs no waiting.
    pub(crate) fn ready<'py>(&self, result: Bound<'py, PyAny>) -> Outcome<'py> {
        let py = result.py();
        if self.is_async() { package!(py, "_asyncio.ready").call1((result,)) } else { Ok(result) }
    }
}

/// A value of the Rust client that a Python object holds. The child of a fork never touches it.
pub(crate) struct Owned<T> {
    /// `None` only while it is dropped.
    value: Option<Arc<T>>,
    face: Face,
}

impl<T> Owned<T> {
    pub(crate) fn face(&self) -> &Face {
        &self.face
    }

    pub(crate) fn get(&self) -> Result<&Arc<T>> {
        self.value.as_ref().filter(|_| !self.face.runtime().is_forked()).ok_or_else(Failure::forked)
    }

    /// For what involves no lock and no thread, and so holds in the child of a fork too.
    pub(crate) fn plain(&self) -> &T {
        self.value.as_ref().expect("it is not being dropped")
    }

    /// The value, if no operation or stream holds it too.
    pub(crate) fn unshared(&self) -> Option<&T> {
        self.value.as_ref().filter(|value| Arc::strong_count(value) == 1).map(Arc::as_ref)
    }

    /// Does something that needs no waiting.
    pub(crate) fn with<R>(&self, action: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        let value = self.get()?;
        let _inside = self.face.runtime().handle().enter();
        caught(|| action(value))?
    }

    /// Like [`with`](Self::with), for a method's result.
    pub(crate) fn read<'py, R: ToPython>(
        &self,
        py: Python<'py>,
        read: impl FnOnce(&T) -> Result<R>,
    ) -> Outcome<'py> {
        self.with(read)?.to_python(py)
    }

    /// `<Class details>`
    pub(crate) fn repr(&self, class: &str, details: impl FnOnce(&T) -> String) -> String {
        let face = if self.face.is_async() { "Async" } else { "" };
        let details = self.with(|value| Ok(details(value)));
        format!("<oxeye.{face}{class} {}>", details.as_deref().unwrap_or("of another process"))
    }

    /// Waits for `work`, or gives a coroutine that does.
    pub(crate) fn run<'py, R, F>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(Arc<T>, Face) -> F,
    ) -> Outcome<'py>
    where
        R: ToPython,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        self.start(py, false, work)
    }

    /// Like [`run`](Self::run). If it `is_read` of a stream or a mirror, only its own task polls it.
    pub(crate) fn start<'py, R, F>(
        &self,
        py: Python<'py>,
        is_read: bool,
        work: impl FnOnce(Arc<T>, Face) -> F,
    ) -> Outcome<'py>
    where
        R: ToPython,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let face = self.face.clone();
        // The operation keeps the client open.
        let work = work(self.get()?.clone(), face.clone()).inspect(move |_| drop(face));
        let operation = Operation::new(self.face.runtime(), work);
        match self.face.is_async() {
            true => package!(py, "_asyncio.call").call1((Awaited::new(operation, is_read),)),
            false => operation.wait(py),
        }
    }

    /// Like [`run`](Self::run), for a result that `async with` can take at once.
    pub(crate) fn open<'py, R, F>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(Arc<T>, Face) -> F,
    ) -> Outcome<'py>
    where
        R: ToPython,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let outcome = self.run(py, work)?;
        if self.face.is_async() { call(package!(py, "Opening"), (outcome,)) } else { Ok(outcome) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        match (self.value.take(), self.face.runtime().is_forked()) {
            (value, true) => std::mem::forget(value),
            (value, false) => drop(caught(|| drop(value))),
        }
    }
}

/// What `close` and the end of a `with` block do. Both may be repeated.
pub(crate) trait Close: Send + Sync + 'static {
    fn close(&self) -> impl Future<Output = Result<()>> + Send;

    /// The end of a block, which `has_failed` if an exception leaves it.
    fn leave(&self, _has_failed: bool) -> impl Future<Output = Result<()>> + Send {
        self.close()
    }
}

impl<T: Close> Owned<T> {
    pub(crate) fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        if self.get().is_err() {
            return self.face.ready(py.None().into_bound(py));
        }
        self.run(py, |it, _| async move { it.close().await })
    }

    /// Ctrl-C, `sys.exit` and a task's cancellation neither wait for a server nor give way to
    /// another exception, so after them closing goes on in the background.
    pub(crate) fn leave<'py>(&self, py: Python<'py>, raised: &Bound<'py, PyAny>) -> Outcome<'py> {
        let raised = raised.cast::<PyType>().ok();
        let has_failed = raised.is_some();
        if let Ok(value) = self.get().cloned() {
            if raised.map_or(Ok(true), PyTypeMethods::is_subclass_of::<PyException>)? {
                return self.run(py, |it, _| async move { it.leave(has_failed).await });
            }
            let mut leaving = Box::pin(async move {
                if let Err(Failure::Client(error) | Failure::Lost(error)) =
                    value.leave(has_failed).await
                {
                    tracing::warn!(target: "oxeye", %error, "trouble in a block that was interrupted");
                }
            });
            if self.with(|_| Ok((&mut leaving).now_or_never()))?.is_none() {
                self.face.runtime().handle().spawn(leaving);
            }
        }
        self.face.ready(py.None().into_bound(py))
    }
}

/// Waits for `work`, which is safe to drop, for up to a call's `timeout`.
pub(crate) async fn within<T>(
    limit: Option<Duration>,
    what: &str,
    work: impl Future<Output = T>,
) -> Result<T> {
    let Some(limit) = limit else { return Ok(work.await) };
    let late = |_| Failure::new(ErrorKind::Timeout, format_args!("{what} within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)
}
