//! The native module of oxeye's Python package: the Rust client's public API, and no protocol logic.
//!
//! Each class has one base with its methods, and a blocking and an asyncio subclass. `bridge` is
//! what makes one method serve both.

mod bridge;
mod client;
mod convert;
mod recipes;
mod streams;
mod testing;

use pyo3::prelude::*;

// Futures are polled under the interpreter's lock, so none of them is halfway through at a fork.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::bridge::{Awaited, Bell, Logs};
    #[pymodule_export]
    use super::client::{
        AsyncClient, AsyncLease, AsyncSession, Client, Delete, Lease, Put, Session,
        SharedResources, Tls, TokenRequests,
    };
    #[pymodule_export]
    use super::recipes::{
        AsyncCounter, AsyncElection, AsyncJob, AsyncLeadership, AsyncLockGuard, AsyncMirror,
        AsyncQueue, AsyncRegistration, AsyncWatch, Counter, DeadLetter, Election, Job, Leadership,
        LockGuard, Mirror, Queue, Records, Registration, Watch,
    };
    #[pymodule_export]
    use super::streams::{
        AsyncNotifications, AsyncStream, AsyncSubscription, Notifications, Stream, Subscription,
    };
    #[pymodule_export]
    use super::testing::{Calls, Fault, Proxy, Server};
    use super::*;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_KEY_BYTES: usize = oxeye::MAX_KEY_BYTES;
    #[pymodule_export]
    const MAX_WRITE_BYTES: usize = oxeye::MAX_WRITE_BYTES;
    #[pymodule_export]
    const MAX_JOB_BYTES: usize = oxeye::MAX_JOB_BYTES;

    /// Panics inside an operation, for the test that no panic reaches a user.
    #[pyfunction]
    fn _panic(py: Python<'_>, is_async: bool) -> bridge::Outcome<'_> {
        let face = bridge::Face::new(py, is_async)?;
        face.own(()).run::<(), _>(py, |_, _| async { panic!("on purpose") })
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        bridge::install(module.py())
    }
}
