//! What a watcher has learnt about its open call, and about its cluster. It is told the time.

use tokio::time::Instant;

use crate::transport::Address;
use crate::watch::notifications::continuity::{CallRecord, Head};

/// What a server can send without waiting for its peer: half of HTTP/2's smallest default window.
const UNHINDERED_BYTES: usize = 32 << 10;

/// What is known about the open call.
#[derive(Default)]
pub(super) struct CallState {
    /// Whether it has had a message. Until then it may be held up on its way to the server.
    attached: bool,
    /// Whether it was attached when the running check began.
    checked_attached: bool,
    proved: bool,
    bound: bool,
    checked: bool,
    /// The bytes that have come since its server last had nothing left to send.
    since_caught_up: Option<usize>,
}

impl CallState {
    /// The server has answered without a batch. `is_level` is whether the answer shows that it has
    /// nothing to send.
    pub(super) fn answered(&mut self, is_level: bool) {
        (self.attached, self.since_caught_up) = (true, is_level.then_some(0));
    }

    pub(super) fn is_attached(&self) -> bool {
        self.attached
    }

    pub(super) fn checking(&mut self) {
        self.checked_attached = self.attached;
    }

    /// The check has found the shard to be where we are.
    pub(super) fn caught_up(&mut self) {
        self.checked = true;
        self.bound |= self.checked_attached;
        if self.checked_attached || !self.attached {
            self.since_caught_up = Some(0);
        }
    }

    pub(super) fn delivered(&mut self, bytes: usize, proves: bool) {
        self.attached = true;
        self.proved |= proves;
        self.since_caught_up = self.since_caught_up.map(|sum| sum.saturating_add(bytes));
    }

    pub(super) fn record(&self) -> CallRecord {
        let unhindered = self.since_caught_up.is_some_and(|bytes| bytes < UNHINDERED_BYTES);
        let Self { proved, bound, checked, .. } = *self;
        CallRecord {
            proved,
            bound,
            checked,
            caught_up: self.attached && unhindered,
            ..Default::default()
        }
    }
}

/// The last time that a leader was shown to have our history.
pub(super) struct Confirmation {
    pub(super) head: Head,
    pub(super) node: Address,
    pub(super) at: Instant,
    /// How often the assignments had failed by then.
    pub(super) assignment_failures: u64,
    /// Whether one of our own calls or checks has failed since.
    pub(super) has_failed: bool,
}

impl Confirmation {
    /// Whether some server has been up ever since. Wiping or restoring a cluster stops them all,
    /// which ends every call, and the connections too unless a proxy holds them.
    pub(super) fn has_lasted(
        &self,
        node: &Address,
        connected_at: Instant,
        assignment_failures: u64,
    ) -> bool {
        let outlives = assignment_failures == self.assignment_failures || connected_at < self.at;
        self.has_stayed(node, assignment_failures) || (*node != self.node && outlives)
    }

    /// Whether we have been with `node` ever since, without any failure.
    pub(super) fn has_stayed(&self, node: &Address, assignment_failures: u64) -> bool {
        *node == self.node && !self.has_failed && assignment_failures == self.assignment_failures
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn confirmed(mut call_state: CallState) -> CallState {
        call_state.checking();
        call_state.caught_up();
        call_state
    }

    #[test]
    fn a_call_vouches_for_a_jump_until_its_server_may_have_had_to_wait() {
        let mut call_state = CallState::default();
        call_state.delivered(100, true);
        assert!(!call_state.record().caught_up);
        call_state = confirmed(call_state);
        call_state.delivered(UNHINDERED_BYTES - 1, true);
        assert!(call_state.record().caught_up);
        call_state.delivered(1, true);
        assert!(!call_state.record().caught_up);
    }

    #[test]
    fn a_check_says_nothing_of_a_call_that_may_not_have_reached_the_server() {
        let mut call_state = confirmed(CallState::default());
        assert!(!call_state.record().caught_up && !call_state.record().bound);
        call_state.checking();
        call_state.answered(false);
        call_state.caught_up();
        assert!(!call_state.record().caught_up && !call_state.record().bound);
        let call_state = confirmed(call_state);
        assert!(call_state.record().caught_up && call_state.record().bound);
    }
}
