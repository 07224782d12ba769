//! Work queues.

use std::sync::OnceLock;
use std::time::Duration;

use oxeye::{ErrorKind, JobId, Key, QueueCounts};
use pyo3::prelude::*;

use crate::bridge::{Close, Face, Outcome, Owned, faces, within};
use crate::convert::arguments::{self, Argument, duration, integer, wrong_type};
use crate::convert::{Failure, Result, ToPython, object, shown};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Queue")]
pub(crate) struct BaseQueue(Owned<(oxeye::Queue, Key)>);

faces! {
    /// A work queue. Each job is done at least once, by one holder at a time. It stays in the queue
    /// until it is acknowledged, and is taken again if its worker dies.
    BaseQueue => Queue, AsyncQueue
}

impl BaseQueue {
    pub(crate) fn new(face: &Face, queue: oxeye::Queue, name: Key) -> Self {
        Self(face.own((queue, name)))
    }
}

#[pymethods]
impl BaseQueue {
    /// Adds a job at the end, and returns its id. It is stored once, also if replies are lost.
    fn push<'py>(&self, value: &Argument<'py>) -> Outcome<'py> {
        let (py, value) = (value.py(), arguments::value(value, "value")?);
        self.0.run(py, |it, _| async move { Ok(it.0.push(value).await?) })
    }

    /// Waits for the oldest job that can be taken, through outages too, and holds it. After
    /// `timeout` it raises `TimeoutError`.
    #[pyo3(signature = (timeout=None))]
    fn take<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        let limit = arguments::timeout(timeout)?;
        self.0.open(py, |it, face| async move {
            Ok(BaseJob::new(&face, within(limit, "no job came", it.0.take()).await??))
        })
    }

    /// Like `take`, but it returns None once no job is waiting, delayed or held.
    fn take_unless_empty<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, face| async move {
            Ok(it.0.take_unless_empty().await?.map(|job| BaseJob::new(&face, job)))
        })
    }

    /// Whether no job is waiting, delayed or held.
    fn is_empty<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, _| async move { Ok(it.0.is_empty().await?) })
    }

    /// How many jobs there are in each state. It reads them all.
    fn counts<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, _| async move { Ok(it.0.counts().await?) })
    }

    /// The oldest `limit` of the jobs that have used up their attempts.
    fn dead_letters<'py>(&self, limit: &Argument<'py>) -> Outcome<'py> {
        let (py, limit) = (limit.py(), integer(limit, "limit")?);
        self.0.run(py, |it, _| async move { Ok(it.0.dead_letters(limit).await?) })
    }

    /// Pushes a dead letter again, with its id and no attempts, and then discards it.
    fn requeue<'py>(&self, letter: &Argument<'py>) -> Outcome<'py> {
        let (py, letter) = (letter.py(), DeadLetter::read(letter)?);
        self.0.run(py, |it, _| async move { Ok(it.0.requeue(&letter).await?) })
    }

    /// Deletes a dead letter, and says whether it was still there.
    fn discard<'py>(&self, letter: &Argument<'py>) -> Outcome<'py> {
        let (py, letter) = (letter.py(), DeadLetter::read(letter)?);
        self.0.run(py, |it, _| async move { Ok(it.0.discard(&letter).await?) })
    }

    fn __repr__(&self) -> String {
        self.0.repr("Queue", |(_, name)| shown(name.clone()))
    }
}

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Job")]
pub(crate) struct BaseJob(Owned<Taken>);

faces! {
    /// A job that this worker holds. The end of its block acknowledges it, or gives it back if an
    /// exception leaves the block. Dropping it gives it back.
    BaseJob => Job, AsyncJob, with: leave
}

struct Taken {
    job: oxeye::Job,
    /// Set once the program has acknowledged the job or given it back.
    is_ended: OnceLock<()>,
}

impl Taken {
    /// Acknowledges the job, or gives it back with a delay.
    async fn end(&self, delay: Option<Duration>) -> Result<()> {
        let was_lost = self.is_ended.set(()).is_ok() && self.job.is_lost();
        let ended = match delay {
            None => self.job.ack().await,
            Some(delay) => self.job.give_back(delay).await,
        };
        ended.map_err(|error| match was_lost || error.kind() == ErrorKind::SessionLost {
            true => Failure::Lost(error),
            false => Failure::Client(error),
        })
    }
}

impl Close for Taken {
    async fn close(&self) -> Result<()> {
        self.end(None).await
    }

    async fn leave(&self, has_failed: bool) -> Result<()> {
        match self.is_ended.get() {
            Some(()) => Ok(()),
            None => self.end(has_failed.then_some(Duration::ZERO)).await,
        }
    }
}

impl BaseJob {
    fn new(face: &Face, job: oxeye::Job) -> Self {
        Self(face.own(Taken { job, is_ended: OnceLock::new() }))
    }
}

#[pymethods]
impl BaseJob {
    /// The id that its push returned. A job can be done twice, and this tells when it is.
    #[getter]
    fn id(&self) -> String {
        self.0.plain().job.id().to_string()
    }

    /// What was pushed.
    #[getter]
    fn value(&self) -> &[u8] {
        self.0.plain().job.value()
    }

    /// How often it has been taken, counting this time.
    #[getter]
    fn attempt(&self) -> u32 {
        self.0.plain().job.attempt()
    }

    /// Whether the job is lost, or may be. It is also true once the hold has been ended.
    fn is_lost(&self) -> bool {
        self.0.with(|it| Ok(it.job.is_lost())).unwrap_or(true)
    }

    /// How many seconds the hold lasts if it is not renewed again.
    fn time_left<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.job.time_left()))
    }

    /// Waits until the job is lost, or may be, and returns the cause.
    #[pyo3(signature = (timeout=None))]
    fn lost<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        let limit = arguments::timeout(timeout)?;
        self.0.run(py, |it, _| async move { within(limit, "it was not lost", it.job.lost()).await })
    }

    /// Removes the job from the queue. If it had been lost, this raises `LockLostError`, and the job
    /// is taken again.
    fn ack<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, _| async move { it.end(None).await })
    }

    /// Lets the job be taken again after `delay`. After its last attempt it becomes a dead letter.
    #[pyo3(signature = (delay=None))]
    fn give_back<'py>(&self, py: Python<'py>, delay: Option<&Argument<'py>>) -> Outcome<'py> {
        let delay = delay.map(|it| duration(it, "delay")).transpose()?.unwrap_or_default();
        self.0.run(py, |it, _| async move { it.end(Some(delay)).await })
    }

    fn __repr__(&self) -> String {
        self.0.repr("Job", |it| format!("{} attempt={}", it.job.id(), it.job.attempt()))
    }
}

/// A job that has used up its attempts.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct DeadLetter(oxeye::DeadLetter);

impl DeadLetter {
    fn read(it: &Argument<'_>) -> Result<oxeye::DeadLetter> {
        let letter = it.cast::<Self>().map_err(|_| wrong_type(it, "letter", "a DeadLetter"))?;
        Ok(letter.get().0.clone())
    }
}

#[pymethods]
impl DeadLetter {
    /// The id that its push returned.
    #[getter]
    fn id(&self) -> String {
        self.0.id.to_string()
    }

    /// What was pushed.
    #[getter]
    fn value(&self) -> &[u8] {
        &self.0.value
    }

    /// How often it was taken.
    #[getter]
    fn attempts(&self) -> u32 {
        self.0.attempts
    }

    fn __repr__(&self) -> String {
        format!("<oxeye.DeadLetter {} attempts={}>", self.0.id, self.0.attempts)
    }
}

impl ToPython for oxeye::DeadLetter {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        Bound::new(py, DeadLetter(self)).map(Bound::into_any)
    }
}

impl ToPython for JobId {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        self.to_string().to_python(py)
    }
}

impl ToPython for QueueCounts {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        let Self { waiting, delayed, held, dead, .. } = self;
        object!(py, QueueCounts { waiting: waiting, delayed: delayed, held: held, dead: dead })
    }
}
