//! Resumes the tasks of one event loop whose operations have news, all in one wake-up.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use slab::Slab;

use super::awaited::Awaited;
use super::lock;

/// How many tasks are resumed before the loop's other work has its turn.
const TURN: usize = 1024;
/// While at least this many are resumed, the requests that they make start together afterwards. One
/// by one, each would wake the client's thread and travel almost alone.
const CORK_FROM: usize = 16;

#[pyclass(frozen, module = "oxeye._native", name = "_Bell")]
pub(crate) struct Bell {
    /// Only the loop's thread uses it, and runs no Python code meanwhile.
    state: Mutex<State>,
    wire: Arc<Wire>,
}

#[derive(Default)]
struct State {
    /// By ticket.
    operations: Slab<Py<Awaited>>,
    is_corked: bool,
    unstarted: Vec<Py<Awaited>>,
}

/// The part that other threads use.
struct Wire {
    /// The tickets that were woken, and whether the socket has its byte.
    woken: Mutex<(VecDeque<usize>, bool)>,
    reader: UnixStream,
    writer: UnixStream,
}

impl Bell {
    /// Gives an operation its ticket, and the waker that rings for it.
    pub(super) fn enter(&self, operation: Py<Awaited>) -> (usize, Waker) {
        let ticket = lock(&self.state).operations.insert(operation);
        (ticket, Arc::new(Ticket(ticket, self.wire.clone())).into())
    }

    pub(super) fn leave(&self, ticket: usize) -> Option<Py<Awaited>> {
        lock(&self.state).operations.try_remove(ticket)
    }

    /// Says whether it will start the operation later.
    pub(super) fn holds_back(&self, operation: &Bound<'_, Awaited>) -> bool {
        let State { is_corked, unstarted, .. } = &mut *lock(&self.state);
        unstarted.extend(is_corked.then(|| operation.clone().unbind()));
        *is_corked
    }

    fn resume_next(&self, py: Python<'_>) -> PyResult<()> {
        let Some(ticket) = lock(&self.wire.woken).0.pop_front() else { return Ok(()) };
        // A late ticket may be another operation's by now, which then merely polls once more.
        let operation = lock(&self.state).operations.get(ticket).map(|it| it.clone_ref(py));
        operation.map_or(Ok(()), |operation| Awaited::resume(operation.bind(py)))
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let wire = Arc::new(Wire { woken: Mutex::default(), reader, writer });
        Ok(Self { state: Mutex::default(), wire })
    }

    /// The socket that is readable for as long as `answer` has work.
    fn fileno(&self) -> RawFd {
        self.wire.reader.as_raw_fd()
    }

    /// Resumes tasks. A loop that one of them runs meanwhile calls this again, and so misses nothing.
    fn answer(&self, py: Python<'_>) -> PyResult<()> {
        let turn = lock(&self.wire.woken).0.len().min(TURN);
        lock(&self.state).is_corked |= turn >= CORK_FROM;
        let resumed = (0..turn).try_for_each(|_| self.resume_next(py));

        let mut state = lock(&self.state);
        state.is_corked = false;
        let unstarted = std::mem::take(&mut state.unstarted);
        drop(state);
        unstarted.iter().for_each(|operation| operation.borrow_mut(py).start());

        let (tickets, is_rung) = &mut *lock(&self.wire.woken);
        if tickets.is_empty() && (&self.wire.reader).read_exact(&mut [0]).is_ok() {
            *is_rung = false;
        }
        resumed
    }

    /// Lets go of the tasks that a closed loop has left waiting.
    fn close(&self, py: Python<'_>) {
        let State { operations, .. } = std::mem::take(&mut *lock(&self.state));
        for (_, operation) in operations {
            Awaited::abandon(operation.bind(py));
        }
    }
}

struct Ticket(usize, Arc<Wire>);

impl Wake for Ticket {
    fn wake(self: Arc<Self>) {
        let Self(ticket, wire) = &*self;
        let mut woken = lock(&wire.woken);
        woken.0.push_back(*ticket);
        let was_rung = std::mem::replace(&mut woken.1, true);
        drop(woken);
        if !was_rung {
            // It neither blocks nor fails: the socket is empty, and both ends are open.
            let _ = (&wire.writer).write_all(&[0]);
        }
    }
}
