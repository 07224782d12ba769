//! Elections.

use oxeye::Key;
use pyo3::prelude::*;

use super::guard::BaseLeadership;
use crate::bridge::interpreter::{call, package};
use crate::bridge::{Face, Outcome, Owned, faces, within};
use crate::convert::arguments::{self, Argument, wrong_type};
use crate::convert::shown;
use crate::streams::BaseSubscription;

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Election")]
pub(crate) struct BaseElection(Owned<(oxeye::Election, Key)>);

faces! {
    /// An election, in which candidates lead in the order in which they came.
    BaseElection => Election, AsyncElection
}

impl BaseElection {
    pub(crate) fn new(face: &Face, client: &oxeye::Client, name: Key) -> Self {
        Self(face.own((client.election(name.clone()), name)))
    }
}

#[pymethods]
impl BaseElection {
    /// Waits until this candidate leads, through outages too, and returns its `Leadership`. Others
    /// see `value`. After `timeout` it withdraws and raises `TimeoutError`.
    #[pyo3(signature = (value, *, timeout=None))]
    fn campaign<'py>(
        &self,
        value: &Argument<'py>,
        timeout: Option<&Argument<'py>>,
    ) -> Outcome<'py> {
        let (py, value) = (value.py(), arguments::value(value, "value")?);
        let limit = arguments::timeout(timeout)?;
        self.0.open(py, |it, face| async move {
            let lead = within(limit, "it did not lead", it.0.campaign(value)).await??;
            Ok(BaseLeadership::new(&face, lead))
        })
    }

    /// Runs `job(leadership)` while this candidate leads, and again after each loss and new win.
    /// When the job ends with the lead still held, it resigns and returns the job's result.
    ///
    /// An async job is cancelled at a loss. A blocking one must look at `is_lost`, and return.
    fn lead<'py>(
        slf: &Bound<'py, Self>,
        value: &Argument<'py>,
        job: &Argument<'py>,
    ) -> Outcome<'py> {
        let py = slf.py();
        arguments::value(value, "value")?;
        match slf.get().0.face().is_async() {
            true if job.is_callable() => {
                call(package!(py, "_leading.lead_async"), (slf, value, job))
            }
            true => Err(wrong_type(job, "job", "an async function").into()),
            false => {
                let job = arguments::callable(job, "job")?;
                call(package!(py, "_leading.lead"), (slf, value, job))
            }
        }
    }

    /// Reads who leads now: a `Leader`, or None.
    fn leader<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.run(py, |it, _| async move { Ok(it.0.leader().await?) })
    }

    /// Subscribes to who leads: the present state first, then each new one.
    fn observe<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.open(py, |it, face| async move {
            Ok(BaseSubscription::new(&face, it.0.observe().await?))
        })
    }

    fn __repr__(&self) -> String {
        self.0.repr("Election", |(_, name)| shown(name.clone()))
    }
}
