//! A fault as the proxy keeps it: which calls, what happens to them, and how often.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;

use super::calls::Selector;
use super::{Call, Cut};
use crate::{Method, Status};

pub(super) struct Rule {
    pub(super) selector: Selector,
    pub(super) action: Action,
    /// A cluster's script, which lifting all faults leaves in place.
    pub(super) permanent: bool,
    times: usize,
    fired: AtomicUsize,
    lifted: AtomicBool,
}

pub(crate) enum Action {
    Mute,
    HoldReplies,
    DelayRequests(Duration),
    DelayReplies(Duration),
    Cut(Cut),
    CutAfterMessages(usize, Cut),
    CutAfterRows(usize, Cut),
    DropReply,
    /// Puts these messages, with their frame headers, among the replies.
    Inject(Vec<Bytes>),
    /// Sees each request before the server does, and may refuse it.
    Screen(Box<Screen>),
    /// Replaces each request for which it gives another.
    RewriteRequest(fn(Method, &Bytes) -> Option<Bytes>),
    /// Replaces each reply.
    Rewrite(Box<Rewrite>),
}

type Screen = dyn Fn(&Request<'_>) -> Option<Status> + Send + Sync;
type Rewrite = dyn Fn(&Bytes) -> Vec<Bytes> + Send + Sync;

/// A request on its way to the server.
pub(crate) struct Request<'a> {
    pub(crate) call: &'a Call,
    /// With its frame header. A write stream opens without one.
    pub(crate) message: Option<&'a Bytes>,
    /// Whether the server has yet to hear of the call.
    pub(crate) opens_call: bool,
}

impl Action {
    /// Whether it fires as soon as it meets a call. The others wait for a message.
    pub(super) fn fires_at_once(&self) -> bool {
        use Action::{Cut, DelayReplies, DelayRequests, Inject, Mute};
        matches!(self, Mute | DelayRequests(_) | DelayReplies(_) | Cut(_) | Inject(_))
    }
}

impl Rule {
    pub(super) fn new(
        selector: Selector,
        action: Action,
        times: Option<usize>,
        permanent: bool,
    ) -> Arc<Self> {
        let times = times.unwrap_or(usize::MAX);
        Arc::new(Self { selector, action, permanent, times, fired: 0.into(), lifted: false.into() })
    }

    /// Uses the rule once, if it may still be used.
    pub(super) fn fire(&self) -> bool {
        let next = |fired| (fired < self.times).then_some(fired + 1);
        !self.is_lifted() && self.fired.fetch_update(SeqCst, SeqCst, next).is_ok()
    }

    pub(super) fn fired(&self) -> usize {
        self.fired.load(SeqCst)
    }

    pub(super) fn can_fire(&self) -> bool {
        !self.is_lifted() && self.fired() < self.times
    }

    pub(super) fn lift(&self) {
        self.lifted.store(true, SeqCst);
    }

    pub(super) fn is_lifted(&self) -> bool {
        self.lifted.load(SeqCst)
    }
}
