//! Errors, and the exceptions that they become.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use oxeye::{Error, ErrorKind};
use pyo3::prelude::*;

use super::ToPython;
use super::results::snake_case;
use crate::bridge::Outcome;
use crate::bridge::interpreter::package;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) enum Failure {
    Client(Error),
    /// A `LockLostError`, whatever kind the cause of the loss is.
    Lost(Error),
    Panic(String),
    Python(PyErr),
}

impl Failure {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::Client(Error::new(kind, message))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn forked() -> Self {
        let why = "this was made before the process was forked; make a new client here";
        Self::new(ErrorKind::Closed, why)
    }
}

/// Keeps a panic from Python, where it would be a `BaseException` that no handler expects.
pub(crate) fn caught<T>(action: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(action)).map_err(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Failure::Panic(format!("a bug in oxeye: {message}"))
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Client(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| failure.to_python(py).map_or_else(|error| error, Self::from_value))
    }
}

impl ToPython for Failure {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        match self {
            Self::Client(error) => error.to_python(py),
            Self::Lost(cause) if cause.kind() == ErrorKind::LockLost => cause.to_python(py),
            Self::Lost(cause) => {
                let lost = exception(py, "lock_lost", format!("it was lost while held: {cause}"))?;
                lost.setattr("__cause__", cause.to_python(py)?)?;
                Ok(lost)
            }
            Self::Panic(message) => exception(py, "internal", message),
            Self::Python(error) => Ok(error.into_value(py).into_bound(py).into_any()),
        }
    }
}

impl ToPython for Error {
    fn to_python(self, py: Python<'_>) -> Outcome<'_> {
        let error = exception(py, self.kind().name(), self.to_string())?;
        error.setattr("key", self.key().cloned().to_python(py)?)?;
        error.setattr("shard", self.shard())?;
        error.setattr("address", self.address())?;
        error.setattr("reason", self.reason().map(snake_case))?;
        if let Some(cause) = self.cause() {
            error.setattr("__cause__", cause.clone().to_python(py)?)?;
        }
        Ok(error)
    }
}

fn exception<'py>(py: Python<'py>, kind: &str, message: String) -> Outcome<'py> {
    let base = package!(py, "Error");
    base.getattr("_by_kind")?.call_method1("get", (kind, base))?.call1((message,))
}
