//! Read, change, write, and the counter that is made of it.

use oxeye::{Error, ErrorKind, Key, Record, Value};
use pyo3::prelude::*;

use super::guard::fence;
use crate::bridge::interpreter::call;
use crate::bridge::{Face, Outcome, Owned, faces};
use crate::client::indexes;
use crate::convert::arguments::{self, Argument, callable, integer};
use crate::convert::{Keywords, Options, Result, ToPython, shown};

/// Reads the arguments now. If it `may_decline`, a `change` that returns None writes nothing.
pub(crate) fn update(
    client: oxeye::Client,
    (key, change): (&Argument<'_>, &Argument<'_>),
    options: Option<&Keywords<'_>>,
    may_decline: bool,
) -> Result<impl Future<Output = Result<Option<Record>>> + Send + use<>> {
    let (key, change) = (arguments::key(key, "key")?, callable(change, "change")?);
    let (partition, indexes, fence) = Options::read("update", options, |options| {
        let partition = options.take("partition_key", arguments::key)?;
        Ok((partition, indexes(options)?, options.take("fence", fence)?))
    })?;
    let change = move |old: Option<&Record>| -> Result<Option<Value>> {
        Python::attach(|py| {
            let new = call(change.bind(py), (old.cloned().to_python(py)?,))?;
            let has_declined = may_decline && new.is_none();
            (!has_declined).then(|| arguments::value(&new, "the result of change")).transpose()
        })
    };
    Ok(async move {
        let mut raised = None;
        let mut update = client.try_update(key, |old| {
            change(old).map_err(|failure| {
                raised = Some(failure);
                Error::new(ErrorKind::InvalidValue, "the function raised an exception")
            })
        });
        update = partition.into_iter().fold(update, oxeye::Update::partition_key);
        update = indexes.into_iter().fold(update, |update, (name, key)| update.index(name, key));
        let result = fence.into_iter().fold(update, oxeye::Update::fenced).await;
        result.map_err(|error| raised.filter(|_| !error.may_have_applied()).unwrap_or(error.into()))
    })
}

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Counter")]
pub(crate) struct BaseCounter(Owned<(oxeye::Counter, Key)>);

faces! {
    /// A number of 64 bits that many clients add to. It is stored as decimal text, and starts at 0.
    BaseCounter => Counter, AsyncCounter
}

impl BaseCounter {
    pub(crate) fn new(face: &Face, client: &oxeye::Client, key: Key) -> Self {
        Self(face.own((client.counter(key.clone()), key)))
    }
}

#[pymethods]
impl BaseCounter {
    /// Adds `delta`, which may be negative, and returns the sum. After any error but
    /// `OutcomeUnknownError`, nothing was added.
    fn add<'py>(&self, delta: &Argument<'py>) -> Outcome<'py> {
        let (py, delta) = (delta.py(), integer(delta, "delta")?);
        self.0.run(py, |it, _| async move { Ok(it.0.add(delta).await?) })
    }

    /// Reads the number.
    fn get<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, _| async move { Ok(it.0.get().await?) })
    }

    fn __repr__(&self) -> String {
        self.0.repr("Counter", |(_, key)| shown(key.clone()))
    }
}
