//! The test kit's proxy.

use std::time::Duration;

use oxeye::ErrorKind;
use oxeye_testkit::{Cut, Method, Network};
use pyo3::prelude::*;

use super::Running;
use crate::bridge::{Close, Face, Outcome, Owned, within};
use crate::convert::arguments::{self, Argument, choice, duration, integer, items, text};
use crate::convert::{Failure, Result};

/// The test kit gives up a wait after 90 s.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

const KINDS: [(&str, &[Method]); 7] = [
    ("reads", Method::READS),
    ("writes", Method::WRITES),
    ("sessions", Method::SESSIONS),
    ("notifications", &[Method::GetNotifications]),
    ("sequence_updates", &[Method::GetSequenceUpdates]),
    ("assignments", &[Method::GetShardAssignments]),
    ("health", Method::HEALTH),
];

/// A proxy that counts calls and injects faults, in front of one server without TLS. Give a client
/// its `address`, and pick calls with `open_calls`, `new_calls` or `calls`.
///
/// Each takes any of the kinds "reads", "writes", "sessions", "notifications", "sequence_updates",
/// "assignments" and "health". With none it picks them all.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Proxy(Owned<Running<oxeye_testkit::Proxy>>);

impl Close for Running<oxeye_testkit::Proxy> {
    async fn close(&self) -> Result<()> {
        if let Some(proxy) = self.take() {
            proxy.shutdown().await;
        }
        Ok(())
    }
}

impl Proxy {
    fn with<R>(&self, action: impl FnOnce(&oxeye_testkit::Proxy) -> R) -> Result<R> {
        self.0.with(|it| it.with(action))
    }

    fn pick(
        &self,
        kinds: &Argument<'_>,
        pick: impl FnOnce(&oxeye_testkit::Proxy, Vec<Method>) -> oxeye_testkit::Calls,
    ) -> Result<Calls> {
        let methods = items(kinds, "kinds", |it| choice(it, "a kind of call", &KINDS))?.concat();
        let methods = if methods.is_empty() { Method::ALL.into() } else { methods };
        Ok(Calls(self.0.face().own(self.with(|proxy| pick(proxy, methods))?)))
    }
}

#[pymethods]
impl Proxy {
    #[new]
    fn new(address: &Argument<'_>) -> Result<Self> {
        let (face, server) = (Face::new(address.py(), false)?, text(address, "address")?);
        let _inside = face.runtime().servers()?.enter();
        let proxy = oxeye_testkit::Proxy::start_for(&Network::loopback(), &server)
            .map_err(|error| Failure::new(ErrorKind::Server, error))?;
        Ok(Self(face.own(Running::new(proxy.address().into(), proxy))))
    }

    /// The `host:port` to give a client.
    #[getter]
    fn address(&self) -> &str {
        &self.0.plain().address
    }

    /// The calls that are open when they are counted or given a fault.
    #[pyo3(signature = (*kinds))]
    fn open_calls(&self, kinds: &Argument<'_>) -> Result<Calls> {
        self.pick(kinds, |proxy, methods| proxy.open_calls(methods))
    }

    /// The calls that start from now on.
    #[pyo3(signature = (*kinds))]
    fn new_calls(&self, kinds: &Argument<'_>) -> Result<Calls> {
        self.pick(kinds, |proxy, methods| proxy.new_calls(methods))
    }

    /// Past, open and future calls.
    #[pyo3(signature = (*kinds))]
    fn calls(&self, kinds: &Argument<'_>) -> Result<Calls> {
        self.pick(kinds, |proxy, methods| proxy.calls(methods))
    }

    /// Closes the open connections without a word.
    fn close_connections(&self) -> Result<()> {
        self.with(oxeye_testkit::Proxy::close_connections)
    }

    /// Lifts every fault.
    fn lift_all(&self) -> Result<()> {
        self.with(oxeye_testkit::Proxy::lift_all)
    }

    /// Stops the proxy.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (*_details))]
    fn __exit__<'py>(&self, _details: &Argument<'py>) -> Outcome<'py> {
        self.0.close(_details.py())
    }

    fn __repr__(&self) -> String {
        self.0.repr("Proxy", Running::describe)
    }
}

/// Some of a proxy's calls, to count or to give a fault.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Calls(Owned<oxeye_testkit::Calls>);

impl Calls {
    fn own<T>(&self, make: impl FnOnce(&oxeye_testkit::Calls) -> T) -> Result<Owned<T>> {
        Ok(self.0.face().own(self.0.with(|calls| Ok(make(calls)))?))
    }
}

#[pymethods]
impl Calls {
    /// Only the calls to this shard.
    fn shard(&self, id: &Argument<'_>) -> Result<Self> {
        let id = integer(id, "id")?;
        self.own(|calls| calls.clone().shard(id)).map(Self)
    }

    /// Lets the fault that follows fire this often and no more.
    fn times(&self, count: &Argument<'_>) -> Result<Self> {
        let count = integer(count, "count")?;
        self.own(|calls| calls.clone().times(count)).map(Self)
    }

    /// How many there are.
    fn count(&self) -> Result<usize> {
        self.0.with(|calls| Ok(calls.count()))
    }

    /// Blocks until exactly `count` open calls, or at least `count` of the others, are picked. After
    /// `timeout`, which is 60 s at most and by default, it raises `TimeoutError`.
    #[pyo3(signature = (count, *, timeout=None))]
    fn wait_for<'py>(
        &self,
        count: &Argument<'py>,
        timeout: Option<&Argument<'py>>,
    ) -> Outcome<'py> {
        let (py, count) = (count.py(), integer(count, "count")?);
        let limit = arguments::timeout(timeout)?.unwrap_or(LONGEST_WAIT);
        if limit > LONGEST_WAIT {
            return Err(Failure::invalid("timeout must be at most 60 s").into());
        }
        self.0.run(py, |calls, _| async move {
            let what = format!("there were not {count} such calls");
            within(Some(limit), &what, calls.wait_for(count)).await
        })
    }

    /// Passes nothing on these calls and leaves them open, as a proxy does that has lost its
    /// upstream. Pings are still answered.
    fn mute(&self) -> Result<Fault> {
        self.own(oxeye_testkit::Calls::mute).map(Fault)
    }

    /// Resets these calls.
    fn cut(&self) -> Result<Fault> {
        self.own(|calls| calls.cut(Cut::Reset)).map(Fault)
    }

    /// Resets a call in place of its next reply, once, so a write is applied and its sender cannot
    /// know.
    fn drop_reply(&self) -> Result<Fault> {
        self.own(oxeye_testkit::Calls::drop_reply).map(Fault)
    }

    /// Lets requests take effect, and holds their replies until the fault is lifted.
    fn hold_replies(&self) -> Result<Fault> {
        self.own(oxeye_testkit::Calls::hold_replies).map(Fault)
    }

    /// Passes each reply on this much later.
    fn delay(&self, delay: &Argument<'_>) -> Result<Fault> {
        let delay = duration(delay, "delay")?;
        self.own(|calls| calls.delay(delay)).map(Fault)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Calls", |calls| format!("count={}", calls.count()))
    }
}

/// A fault, which is in force until it is lifted or its `with` block ends.
#[pyclass(frozen, module = "oxeye")]
pub(crate) struct Fault(Owned<oxeye_testkit::Fault>);

#[pymethods]
impl Fault {
    /// How many calls it has met.
    fn count(&self) -> Result<usize> {
        self.0.with(|fault| Ok(fault.count()))
    }

    /// Ends the fault, and releases what it held back.
    fn lift(&self) -> Result<()> {
        self.0.with(|fault| {
            fault.lift();
            Ok(())
        })
    }

    fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Argument<'_>) -> Result<()> {
        self.lift()
    }

    fn __repr__(&self) -> String {
        self.0.repr("Fault", |fault| format!("count={}", fault.count()))
    }
}
