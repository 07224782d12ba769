//! What the rules on one call do to it. Nothing here does I/O.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use oxeye_proto::frame;
use oxeye_proto::messages::ListResponse;

use super::Cut;
use super::rule::{Action, Request, Rule};
use crate::wire::decode;
use crate::{Method, Status};

#[derive(Default)]
pub(super) struct Effects(Vec<Effect>);

struct Effect {
    rule: Arc<Rule>,
    /// The messages or rows passed under a rule that cuts after some.
    passed: usize,
    holding: bool,
}

/// What becomes of a reply.
pub(super) struct Verdict {
    pub(super) pass: Option<Bytes>,
    pub(super) then: Option<Cut>,
}

impl Effects {
    pub(super) fn add(&mut self, rule: Arc<Rule>) {
        self.0.push(Effect { rule, passed: 0, holding: false });
    }

    pub(super) fn forget_lifted(&mut self) {
        self.0.retain(|effect| !effect.rule.is_lifted());
    }

    fn actions(&self) -> impl Iterator<Item = (&Rule, &Action)> {
        self.0.iter().map(|effect| (&*effect.rule, &effect.rule.action))
    }

    pub(super) fn is_muted(&self) -> bool {
        self.actions().any(|(_, action)| matches!(action, Action::Mute))
    }

    /// The delay of requests, and that of replies.
    pub(super) fn delays(&self) -> (Duration, Duration) {
        self.actions().fold(Default::default(), |(requests, replies), (_, action)| match action {
            Action::DelayRequests(delay) => (requests + *delay, replies),
            Action::DelayReplies(delay) => (requests, replies + *delay),
            _ => (requests, replies),
        })
    }

    /// Whether the reply that waits is held back.
    pub(super) fn holds_reply(&mut self) -> bool {
        self.0.iter_mut().any(|effect| {
            let can_hold = matches!(effect.rule.action, Action::HoldReplies);
            effect.holding = effect.holding || (can_hold && effect.rule.fire());
            effect.holding
        })
    }

    /// The status that refuses `request`. A test's faults come before a cluster's script.
    pub(super) fn screen(&self, request: &Request<'_>) -> Option<Status> {
        let ask = |permanent: bool| {
            self.actions().find_map(|(rule, action)| match action {
                Action::Screen(screen) if rule.permanent == permanent && rule.can_fire() => {
                    screen(request).filter(|_| rule.fire())
                }
                _ => None,
            })
        };
        ask(false).or_else(|| ask(true))
    }

    /// The request that stands for one from the client.
    pub(super) fn rewrite_request(&self, method: Method, request: Bytes) -> Bytes {
        self.actions().fold(request, |request, (rule, action)| match action {
            Action::RewriteRequest(rewrite) => {
                rewrite(method, &request).filter(|_| rule.fire()).unwrap_or(request)
            }
            _ => request,
        })
    }

    /// The replies that stand for one from the server.
    pub(super) fn rewrite(&self, reply: Bytes) -> Vec<Bytes> {
        self.actions().fold(vec![reply], |replies, (rule, action)| match action {
            Action::Rewrite(rewrite) if rule.fire() => replies.iter().flat_map(rewrite).collect(),
            _ => replies,
        })
    }

    /// The cut of a rule whose count of messages or rows has been reached.
    pub(super) fn due_cut(&self) -> Option<Cut> {
        self.0.iter().find_map(|effect| match &effect.rule.action {
            Action::CutAfterMessages(count, cut) | Action::CutAfterRows(count, cut) => {
                (effect.passed >= *count && effect.rule.fire()).then(|| cut.clone())
            }
            _ => None,
        })
    }

    pub(super) fn judge(&mut self, reply: Bytes) -> Verdict {
        for Effect { rule, passed, .. } in &mut self.0 {
            match &rule.action {
                Action::DropReply if rule.fire() => {
                    return Verdict { pass: None, then: Some(Cut::Reset) };
                }
                Action::CutAfterMessages(..) => *passed += 1,
                Action::CutAfterRows(count, cut) if rule.can_fire() => {
                    // Reads, lists and scans all keep their rows in the repeated field 1.
                    let mut rows = decode::<ListResponse>(&reply).unwrap_or_default();
                    let room = count.saturating_sub(*passed);
                    if rows.keys.len() > room && rule.fire() {
                        rows.keys.truncate(room);
                        let pass = Some(frame::encode(&rows));
                        return Verdict { pass, then: Some(cut.clone()) };
                    }
                    *passed += rows.keys.len();
                }
                _ => {}
            }
        }
        Verdict { pass: Some(reply), then: self.due_cut() }
    }
}
