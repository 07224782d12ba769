//! What lets Python wait for Rust futures.
//!
//! A future is polled and dropped by the Python thread that wants its result, with the
//! interpreter's lock held. The threads of the `runtime` only wake it. They never take that lock, so
//! nothing that Python does can hold up a heartbeat.

mod awaited;
mod bell;
mod face;
mod faces;
pub(crate) mod interpreter;
mod logs;
mod operation;
mod runtime;

pub(crate) use awaited::Awaited;
pub(crate) use bell::Bell;
pub(crate) use face::{Close, Face, Outcome, Owned, within};
pub(crate) use faces::faces;
pub(crate) use logs::Logs;
pub(crate) use operation::Operation;
pub(crate) use runtime::Runtime;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// Sets up what a process has once.
pub(crate) fn install(py: Python<'_>) -> PyResult<()> {
    logs::install();
    interpreter::install(py, runtime::close_clients)
}

/// Locks `mutex`, also after a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
