//! A local copy of the records under a prefix.

use oxeye::{Key, Snapshot};
use pyo3::prelude::*;

use crate::bridge::interpreter::{call, package};
use crate::bridge::{Close, Face, Outcome, Owned, faces, within};
use crate::convert::arguments::{self, Argument};
use crate::convert::{Result, ToPython, shown};
use crate::streams::{BaseStream, summary};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Mirror")]
pub(crate) struct BaseMirror(Owned<(oxeye::Mirror, Key)>);

faces! {
    /// A local copy of the records under a prefix, whose reads never wait. In an outage they give
    /// what it last knew, and its `status` says so. They raise once it has ended.
    BaseMirror => Mirror, AsyncMirror, with: leave
}

impl Close for (oxeye::Mirror, Key) {
    async fn close(&self) -> Result<()> {
        self.0.close().await;
        Ok(())
    }
}

impl BaseMirror {
    pub(crate) fn new(face: &Face, mirror: oxeye::Mirror, prefix: Key) -> Self {
        Self(face.own((mirror, prefix)))
    }
}

#[pymethods]
impl BaseMirror {
    /// The record with this key, or None. A key outside the prefix is an error.
    fn get<'py>(&self, key: &Argument<'py>) -> Outcome<'py> {
        self.0.read(key.py(), |it| Ok(it.0.get(arguments::key(key, "key")?)?))
    }

    /// All records as they are now, as a mapping that never changes. It copies nothing.
    fn snapshot<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.0.snapshot()?))
    }

    /// A snapshot, and the stream of changes from exactly there on. A slow reader skips versions
    /// but misses no key.
    fn changes<'py>(&self, py: Python<'py>) -> PyResult<(Argument<'py>, Argument<'py>)> {
        let (now, changes) = self.0.with(|it| Ok(it.0.changes()?))?;
        Ok((now.to_python(py)?, BaseStream::new(self.0.face(), changes).to_python(py)?))
    }

    /// Waits for a snapshot that meets `condition`, which is tried now and after each change.
    #[pyo3(signature = (condition, *, timeout=None))]
    fn wait_until<'py>(
        &self,
        condition: &Argument<'py>,
        timeout: Option<&Argument<'py>>,
    ) -> Outcome<'py> {
        let (py, condition) = (condition.py(), arguments::callable(condition, "condition")?);
        let limit = arguments::timeout(timeout)?;
        self.0.start(py, true, |it, _| async move {
            let mut verdict = Ok(false);
            let waiting = it.0.wait_until(|now| {
                verdict = Python::attach(|py| {
                    call(condition.bind(py), (now.clone().to_python(py)?,))?.is_truthy()
                });
                !matches!(verdict, Ok(false))
            });
            let now = within(limit, "the condition was not met", waiting).await??;
            Ok(verdict.map(|_| now)?)
        })
    }

    /// Waits until the mirror holds this put, or what has become of its key since.
    fn wait_for<'py>(&self, put: &Argument<'py>) -> Outcome<'py> {
        let (py, put) = (put.py(), arguments::put_result(put, "put")?);
        self.0.run(py, |it, _| async move { Ok(it.0.wait_for(&put).await?) })
    }

    /// Reads one key again. The mirror then holds each write to it that was answered before.
    fn refresh<'py>(&self, key: &Argument<'py>) -> Outcome<'py> {
        let (py, key) = (key.py(), arguments::key(key, "key")?);
        self.0.run(py, |it, _| async move { Ok(it.0.refresh(key).await?) })
    }

    /// Reads everything again. The mirror then holds every write that was answered before.
    fn reload<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, _| async move { Ok(it.0.reload().await?) })
    }

    /// The copy's health on each shard.
    fn status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.0.status()))
    }

    /// A stream of the status: the present one, then one for each change of a shard's state.
    fn watch_status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseStream::statuses(self.0.face(), it.0.watch_status())))
    }

    /// Seconds since the whole copy was last known to be current, or None while a shard is new.
    fn confirmed_ago<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.0.confirmed_at().map(|at| at.elapsed())))
    }

    /// Ends the mirror, and the streams of its changes.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Mirror", |it| format!("{} {}", shown(it.1.clone()), summary(&it.0.status())))
    }
}

/// What a `Snapshot` holds.
#[pyclass(frozen, module = "oxeye._native", name = "_Records")]
pub(crate) struct Records(Snapshot);

impl ToPython for Snapshot {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        call(package!(py, "Snapshot"), (Records(self),))
    }
}

#[pymethods]
impl Records {
    fn get<'py>(&self, key: &Argument<'py>) -> Outcome<'py> {
        self.0.get(arguments::key(key, "key")?).cloned().to_python(key.py())
    }

    fn keys<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.iter().map(|record| record.key.clone()).collect::<Vec<_>>().to_python(py)
    }

    fn range<'py>(&self, start: &Argument<'py>, end: &Argument<'py>) -> Outcome<'py> {
        let records = self.0.range(arguments::key(start, "start")?, arguments::key(end, "end")?);
        records.cloned().collect::<Vec<_>>().to_python(start.py())
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }
}
