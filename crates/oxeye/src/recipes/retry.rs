//! Which failures a recipe's task waits out.

use std::sync::Mutex;

use tokio::time::timeout;

use crate::cluster::Cluster;
use crate::runtime::{Severity, lock};
use crate::types::{Error, ErrorKind, Result};

/// Whether the trouble may be gone at the next attempt.
pub(super) fn may_pass(error: &Error) -> bool {
    use ErrorKind::{OutcomeUnknown, SessionLost, ShardNotFound};
    error.is_transient() || matches!(error.kind(), OutcomeUnknown | SessionLost | ShardNotFound)
}

/// Neither a lost race nor a failing server is a refusal of the request itself.
pub(super) fn severity(error: &Error) -> Severity {
    match error.kind() {
        ErrorKind::Closed => Severity::Permanent,
        ErrorKind::Conflict | ErrorKind::Server => Severity::Transient,
        _ if may_pass(error) => Severity::Transient,
        _ => Severity::Refusal,
    }
}

/// Repeats a holder's read of what it holds, for up to the session timeout. The error at that
/// point names the last failure.
pub(super) async fn read_held<T, F: Future<Output = Result<T>>>(
    cluster: &Cluster,
    read: impl Fn() -> F,
) -> Result<T> {
    let (limit, trouble) = (cluster.config.session_timeout, Mutex::new(None));
    let read = cluster.retry_policy().run(severity, || async {
        read().await.inspect_err(|error| *lock(&trouble) = Some(error.clone()))
    });
    timeout(limit, read).await.unwrap_or_else(|_| Err(Error::timeout(limit, lock(&trouble).take())))
}
