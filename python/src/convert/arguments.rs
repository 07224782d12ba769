//! Reads arguments. Each function is given the argument's name, for its errors.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use oxeye::{Key, PutResult, Value};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDelta, PyList, PyMapping, PyMemoryView, PyString, PyTuple,
};

use super::{Failure, Result};
use crate::bridge::interpreter::{call, package};

pub(crate) type Argument<'py> = Bound<'py, PyAny>;

/// Longer times count as this, which no clock overflows on.
pub(crate) const FOR_EVER: Duration = Duration::from_hours(100 * 365 * 24);

pub(crate) fn wrong_type(it: &Argument<'_>, name: &str, wanted: impl Display) -> Failure {
    let given = it.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{name} must be {wanted}, not {given}")).into()
}

pub(crate) fn bytes<T: for<'a> From<&'a [u8]>>(it: &Argument<'_>, name: &str) -> Result<T> {
    if let Ok(text) = it.cast::<PyString>() {
        return match text.to_str() {
            Ok(text) => Ok(text.as_bytes().into()),
            Err(_) => match it.call_method1("encode", ("utf-8", "surrogateescape")) {
                Ok(encoded) => bytes(&encoded, name),
                Err(error) => Err(Failure::invalid(format_args!("{name} is not text: {error}"))),
            },
        };
    }
    if let Ok(bytes) = it.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    if it.is_instance_of::<PyByteArray>() || it.is_instance_of::<PyMemoryView>() {
        return bytes(&it.py().get_type::<PyBytes>().call1((it,))?, name);
    }
    Err(wrong_type(it, name, "str or bytes"))
}

pub(crate) fn key(it: &Argument<'_>, name: &str) -> Result<Key> {
    bytes(it, name)
}

pub(crate) fn value(it: &Argument<'_>, name: &str) -> Result<Value> {
    bytes(it, name)
}

pub(crate) fn put_result(it: &Argument<'_>, name: &str) -> Result<PutResult> {
    if !it.is_instance(package!(it.py(), "PutResult"))? {
        return Err(wrong_type(it, name, "a PutResult"));
    }
    let (mut put, version) = (PutResult::default(), it.getattr("version")?);
    put.key = key(&it.getattr("key")?, "its key")?;
    put.shard = it.getattr("shard")?.extract()?;
    put.version.id = version.getattr("id")?.extract()?;
    put.version.modifications = version.getattr("modifications")?.extract()?;
    put.version.created_ms = version.getattr("created_ms")?.extract()?;
    put.version.modified_ms = version.getattr("modified_ms")?.extract()?;
    put.version.session_id = version.getattr("session_id")?.extract()?;
    let identity: Option<String> = version.getattr("client_identity")?.extract()?;
    put.version.client_identity = identity.map(Into::into);
    Ok(put)
}

pub(crate) fn text(it: &Argument<'_>, name: &str) -> Result<String> {
    let text = it.cast::<PyString>().map_err(|_| wrong_type(it, name, "str"))?;
    let text = text.to_str().map_err(|_| Failure::invalid(format_args!("{name} is not UTF-8")));
    Ok(text?.into())
}

pub(crate) fn path(it: &Argument<'_>, name: &str) -> Result<PathBuf> {
    it.extract().map_err(|_| wrong_type(it, name, "a path"))
}

pub(crate) fn flag(it: &Argument<'_>, name: &str) -> Result<bool> {
    it.extract().map_err(|_| wrong_type(it, name, "bool"))
}

pub(crate) fn integer<T: TryFrom<i128>>(it: &Argument<'_>, name: &str) -> Result<T> {
    if it.is_instance_of::<PyBool>() || !it.hasattr(pyo3::intern!(it.py(), "__index__"))? {
        return Err(wrong_type(it, name, "int"));
    }
    let number = it.extract::<i128>().ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| Failure::invalid(format_args!("{name} is out of range: {it}")))
}

/// Seconds, or a `timedelta`.
pub(crate) fn duration(it: &Argument<'_>, name: &str) -> Result<Duration> {
    let seconds = match it.is_instance_of::<PyDelta>() {
        true => it.call_method0("total_seconds")?.extract().ok(),
        false => it.extract::<f64>().ok().filter(|_| !it.is_instance_of::<PyBool>()),
    };
    match seconds.ok_or_else(|| wrong_type(it, name, "seconds or a timedelta"))? {
        seconds @ 0.0.. => Ok(Duration::from_secs_f64(seconds.min(FOR_EVER.as_secs_f64()))),
        seconds => Err(Failure::invalid(format_args!("{name} must be 0 or more, not {seconds}"))),
    }
}

/// A call's `timeout`.
pub(crate) fn timeout(it: Option<&Argument<'_>>) -> Result<Option<Duration>> {
    it.map(|it| duration(it, "timeout")).transpose()
}

/// One of some words.
pub(crate) fn choice<T: Copy>(it: &Argument<'_>, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let given = text(it, name)?;
    let found = choices.iter().find(|(word, _)| *word == given).map(|(_, choice)| *choice);
    found.ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| word).collect();
        Failure::invalid(format_args!("{name} must be one of {words:?}, not {given:?}"))
    })
}

pub(crate) fn callable(it: &Argument<'_>, name: &str) -> Result<Py<PyAny>> {
    let is_async = call(&it.py().import("inspect")?.getattr("iscoroutinefunction")?, (it,))?;
    match it.is_callable() && !is_async.is_truthy()? {
        true => Ok(it.clone().unbind()),
        false => Err(wrong_type(it, name, "a plain function, which is not async")),
    }
}

/// Any iterable but text and bytes, whose letters nobody means.
pub(crate) fn items<'py, T>(
    it: &Argument<'py>,
    name: &str,
    item: impl Fn(&Argument<'py>) -> Result<T>,
) -> Result<Vec<T>> {
    let is_text = it.is_instance_of::<PyString>() || it.is_instance_of::<PyBytes>();
    let iterator = it.try_iter().ok().filter(|_| !is_text);
    let iterator = iterator.ok_or_else(|| wrong_type(it, name, "a list or another iterable"))?;
    call(&it.py().get_type::<PyList>(), (iterator,))?.try_iter()?.map(|it| item(&it?)).collect()
}

/// Like [`items`], but a mapping gives its pairs.
pub(crate) fn entries<'py, T>(
    it: &Argument<'py>,
    name: &str,
    entry: impl Fn(&Argument<'py>) -> Result<T>,
) -> Result<Vec<T>> {
    match it.cast::<PyMapping>() {
        Ok(mapping) => items(&call(&mapping.getattr("items")?, ())?, name, entry),
        Err(_) => items(it, name, entry),
    }
}

pub(crate) fn pair<T>(
    it: &Argument<'_>,
    name: &str,
    part: impl Fn(&Argument<'_>, &str) -> Result<T>,
) -> Result<(T, T)> {
    let (first, second) = halves(it, name)?;
    Ok((part(&first, name)?, part(&second, name)?))
}

pub(crate) fn halves<'py>(
    it: &Argument<'py>,
    name: &str,
) -> Result<(Argument<'py>, Argument<'py>)> {
    if !it.is_instance_of::<PyTuple>() && !it.is_instance_of::<PyList>() {
        return Err(wrong_type(it, name, "a pair"));
    }
    match it.len()? {
        2 => Ok((it.get_item(0)?, it.get_item(1)?)),
        length => Err(Failure::invalid(format_args!("{name} must be a pair, not {length} items"))),
    }
}
