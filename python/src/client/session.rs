//! Sessions, which own ephemeral records.

use pyo3::prelude::*;

use crate::bridge::{Close, Outcome, Owned, faces, within};
use crate::convert::arguments::{self, Argument};
use crate::convert::{Result, shown};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Session")]
pub(crate) struct BaseSession(pub(super) Owned<oxeye::Session>);

faces! {
    /// A client's session on one shard. `put(..., ephemeral=session)` ties a record to this very one.
    BaseSession => Session, AsyncSession
}

#[pymethods]
impl BaseSession {
    /// The id, as in `Version.session_id`. Ids repeat across shards.
    #[getter]
    fn id(&self) -> Result<i64> {
        self.0.with(|it| Ok(it.id()))
    }

    /// The shard on which it was started.
    #[getter]
    fn shard(&self) -> Result<i64> {
        self.0.with(|it| Ok(it.shard()))
    }

    /// Whether the session has ended, or may have. Once true, it stays true.
    fn is_lost(&self) -> Result<bool> {
        self.0.with(|it| Ok(it.is_lost()))
    }

    /// Waits until the session has ended, or may have, and returns the cause.
    #[pyo3(signature = (timeout=None))]
    fn lost<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        let limit = arguments::timeout(timeout)?;
        self.0.run(py, |it, _| async move { within(limit, "it was not lost", it.lost()).await })
    }

    /// Takes a lease, under which a heartbeat counts only together with a committed write. Then a
    /// leader that is cut off from its peers cannot hide the session's loss.
    fn lease<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.open(py, |it, face| async move { Ok(BaseLease(face.own(it.lease().await?))) })
    }

    fn __repr__(&self) -> String {
        self.0.repr("Session", |it| {
            format!("id={} shard={} lost={}", it.id(), it.shard(), shown(it.is_lost()))
        })
    }
}

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Lease")]
pub(crate) struct BaseLease(Owned<oxeye::Lease>);

faces! {
    /// A lease on a session. It ends when it is closed or dropped.
    BaseLease => Lease, AsyncLease, with: leave
}

impl Close for oxeye::Lease {
    async fn close(&self) -> Result<()> {
        self.close();
        Ok(())
    }
}

#[pymethods]
impl BaseLease {
    /// Ends the lease.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }
}
