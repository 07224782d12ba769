//! Which failures a recipe's task waits out.

use crate::runtime::Severity;
use crate::types::{Error, ErrorKind};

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
