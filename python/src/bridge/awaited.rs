//! An operation that an asyncio task waits for.
//!
//! To the task it is a future, in the sense of `asyncio.isfuture`. A real one would cost a handle
//! and a turn of the loop each time, which is more than all the rest of a get.

use std::task::{Poll, Waker};

use pyo3::prelude::*;

use super::interpreter::{call, package};
use super::{Bell, Operation};

#[pyclass(module = "oxeye._native", name = "_Awaited")]
pub(crate) struct Awaited {
    operation: Operation,
    /// Whether it is polled only by its task, so that a cancellation cannot lose its result.
    is_read: bool,
    stage: Stage,
    result: Option<PyResult<Py<PyAny>>>,
    place: Option<Place>,
    /// What resumes the task, and the context in which it runs.
    task: Option<(Py<PyAny>, Py<PyAny>)>,
    #[pyo3(get, set)]
    _asyncio_future_blocking: bool,
}

#[derive(PartialEq)]
enum Stage {
    New,
    /// The bell starts it, in its turn.
    HeldBack,
    Started,
}

struct Place {
    event_loop: Py<PyAny>,
    bell: Py<Bell>,
    ticket: usize,
    waker: Waker,
}

impl Awaited {
    pub(super) fn new(operation: Operation, is_read: bool) -> Self {
        Self {
            operation,
            is_read,
            stage: Stage::New,
            result: None,
            place: None,
            task: None,
            _asyncio_future_blocking: false,
        }
    }

    /// Says whether there is a result.
    fn poll(&mut self) -> bool {
        if let (None, Some(Place { waker, .. })) = (&self.result, &self.place)
            && let Poll::Ready(result) = self.operation.step(waker)
        {
            self.result = Some(result);
        }
        self.result.is_some()
    }

    /// The first poll of one that was held back.
    pub(super) fn start(&mut self) {
        self.stage = Stage::Started;
        if self.poll() {
            self.wake();
        }
    }

    fn wake(&self) {
        self.place.iter().for_each(|place| place.waker.wake_by_ref());
    }

    /// Runs the task up to its next wait.
    pub(super) fn resume(this: &Bound<'_, Self>) -> PyResult<()> {
        let task = this.try_borrow_mut().ok().and_then(|mut this| this.task.take());
        let Some((resume, context)) = task else { return Ok(()) };
        call(package!(this.py(), "_asyncio.run_in"), (context, resume, this)).map(drop)
    }
}

#[pymethods]
impl Awaited {
    /// Ties it to the running loop's bell.
    fn on<'py>(
        slf: Bound<'py, Self>,
        event_loop: Py<PyAny>,
        bell: Bound<'py, Bell>,
    ) -> Bound<'py, Self> {
        let (ticket, waker) = bell.get().enter(slf.clone().unbind());
        slf.borrow_mut().place = Some(Place { event_loop, bell: bell.unbind(), ticket, waker });
        slf
    }

    /// The result, once the wait is over.
    fn take(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        drop(self.place.take().map(|place| place.bell.get().leave(place.ticket)));
        self.result.take().unwrap_or_else(|| Ok(py.None()))
    }

    /// Drops the future and its result, and lets go of the task.
    pub(super) fn abandon(slf: &Bound<'_, Self>) {
        let mut this = slf.borrow_mut();
        this.operation.cancel();
        let held = (this.take(slf.py()), this.task.take());
        drop(this);
        drop(held);
    }

    fn __await__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __next__(slf: Bound<'_, Self>) -> Option<Bound<'_, Self>> {
        let mut this = slf.borrow_mut();
        if this.stage == Stage::New {
            let bell = this.place.as_ref().filter(|_| !this.is_read).map(|place| place.bell.get());
            let is_held_back = bell.is_some_and(|bell| bell.holds_back(&slf));
            this.stage = if is_held_back { Stage::HeldBack } else { Stage::Started };
        }
        if this.stage == Stage::Started && this.poll() {
            return None;
        }
        this._asyncio_future_blocking = true;
        drop(this);
        Some(slf)
    }

    fn get_loop(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.place.as_ref().map(|place| place.event_loop.clone_ref(py))
    }

    #[pyo3(signature = (callback, *, context))]
    fn add_done_callback(&mut self, callback: Py<PyAny>, context: Py<PyAny>) {
        self.task = Some((callback, context));
    }

    /// The task asks this before it goes on, to learn of an exception.
    fn result(&self) {}

    /// It refuses, and wakes the task. That then throws the cancellation into its coroutine itself.
    #[pyo3(signature = (msg=None))]
    fn cancel(&self, msg: Option<Py<PyAny>>) -> bool {
        drop(msg);
        self.wake();
        false
    }
}
