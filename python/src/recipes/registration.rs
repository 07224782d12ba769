//! An ephemeral record that puts itself back.

use oxeye::Key;
use pyo3::prelude::*;

use crate::bridge::{Close, Face, Outcome, Owned, faces};
use crate::convert::arguments::{self, Argument};
use crate::convert::{Result, shown};
use crate::streams::BaseStream;

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Registration")]
pub(crate) struct BaseRegistration(Owned<(oxeye::Registration, Key)>);

faces! {
    /// A record that stays until its block ends, it is deregistered or it is dropped. It is put back
    /// after a lost session or a delete.
    BaseRegistration => Registration, AsyncRegistration, with: leave
}

impl Close for (oxeye::Registration, Key) {
    async fn close(&self) -> Result<()> {
        Ok(self.0.close().await?)
    }
}

impl BaseRegistration {
    pub(crate) fn new(face: &Face, registration: oxeye::Registration, key: Key) -> Self {
        Self(face.own((registration, key)))
    }
}

#[pymethods]
impl BaseRegistration {
    /// Whether the record is there, as far as this client knows.
    fn is_registered(&self) -> Result<bool> {
        self.0.with(|it| Ok(it.0.is_registered()))
    }

    /// Changes the value, with no moment in which the record is missing.
    fn update<'py>(&self, value: &Argument<'py>) -> Outcome<'py> {
        let (py, value) = (value.py(), arguments::value(value, "value")?);
        self.0.run(py, |it, _| async move { Ok(it.0.update(value).await?) })
    }

    /// A stream of the record's losses and returns, which alternate.
    fn events<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        BaseStream::repeat(&self.0, py, |it| async move { Ok(it.0.try_next().await?) })
    }

    /// The health of the subscription and of the requests that keep the record there.
    fn status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.0.status()))
    }

    /// A stream of the status: the present one, then one for each change of a shard's state.
    fn watch_status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseStream::statuses(self.0.face(), it.0.watch_status())))
    }

    /// Deletes the record. After 2 s it raises `TimeoutError`, and goes on trying.
    fn deregister<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Registration", |(it, key)| {
            format!("{} registered={}", shown(key.clone()), shown(it.is_registered()))
        })
    }
}
