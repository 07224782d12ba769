//! Hands `tracing` events, and panics, to a Python thread that logs them.

use std::fmt::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

use pyo3::prelude::*;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, span};

use super::Runtime;
use super::operation::Operation;

/// How many records wait for Python. Further ones are counted and dropped.
const CAPACITY: usize = 1024;
/// How soon a change of the logger's level takes effect.
const LEVEL_REFRESH: Duration = Duration::from_secs(1);

/// A level of `logging`, and a message.
type Record = (i32, String);

pub(super) struct LogQueue {
    sender: mpsc::Sender<Record>,
    receiver: Mutex<mpsc::Receiver<Record>>,
    level: AtomicI32,
    dropped: AtomicUsize,
    ended: CancellationToken,
}

impl LogQueue {
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        Self {
            sender,
            receiver: Mutex::new(receiver),
            level: AtomicI32::new(number(Level::INFO)),
            dropped: AtomicUsize::new(0),
            ended: CancellationToken::new(),
        }
    }

    async fn take(&self) -> Option<Vec<Record>> {
        let (mut receiver, mut records) = (self.receiver.lock().await, Vec::new());
        tokio::select! {
            biased;
            _ = receiver.recv_many(&mut records, CAPACITY) => {}
            () = self.ended.cancelled() => return None,
            () = tokio::time::sleep(LEVEL_REFRESH) => {}
        }
        if let dropped @ 1.. = self.dropped.swap(0, Relaxed) {
            let message = format!("dropped {dropped} log records, since logging fell behind");
            records.push((number(Level::WARN), message));
        }
        Some(records)
    }
}

/// Python's end of the queue.
#[pyclass(frozen, module = "oxeye._native", name = "_Logs")]
pub(crate) struct Logs(&'static Runtime);

impl Logs {
    pub(super) fn new(runtime: &'static Runtime) -> Self {
        Self(runtime)
    }
}

#[pymethods]
impl Logs {
    /// Keeps records from `level` up, and waits a moment for some. `None` is the end.
    fn take<'py>(&self, py: Python<'py>, level: i32) -> PyResult<Bound<'py, PyAny>> {
        let queue = &self.0.logs;
        queue.level.store(level, Relaxed);
        Operation::new(self.0, async { Ok(queue.take().await) }).wait(py)
    }

    /// Makes `take` end after the records that wait.
    fn end(&self) {
        self.0.logs.ended.cancel();
    }
}

/// This module has its own copies of `tracing` and `std`, so other extensions see neither setting.
pub(super) fn install() {
    let _ = tracing::subscriber::set_global_default(Subscriber);
    std::panic::set_hook(Box::new(|panic| tracing::error!(target: "oxeye", "{panic}")));
}

fn number(level: Level) -> i32 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

/// Takes oxeye's events, and no spans.
struct Subscriber;

impl tracing::Subscriber for Subscriber {
    fn register_callsite(&self, site: &'static Metadata<'static>) -> Interest {
        let is_ours = site.is_event() && site.target().starts_with("oxeye");
        if is_ours { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, site: &Metadata<'_>) -> bool {
        Runtime::running().is_some_and(|it| number(*site.level()) >= it.logs.level.load(Relaxed))
    }

    fn event(&self, event: &Event<'_>) {
        let Some(Runtime { logs, .. }) = Runtime::running() else { return };
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        if logs.sender.try_send((number(*event.metadata().level()), message + &fields)).is_err() {
            logs.dropped.fetch_add(1, Relaxed);
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
