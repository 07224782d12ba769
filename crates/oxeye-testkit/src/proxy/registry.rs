//! The proxy's state: connections, calls and the rules that wait for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use tokio::sync::futures::Notified;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::Call;
use super::calls::{Scope, Selector};
use super::connection::Farewell;
use super::rule::Rule;
use crate::End;
use crate::{Method, lock};

/// How many ended calls are remembered.
const LOG_CALLS: usize = 10_000;

#[derive(Default)]
pub(super) struct Registry {
    state: Mutex<RegistryState>,
    changed: Notify,
}

#[derive(Default)]
struct RegistryState {
    accepted: usize,
    connections: BTreeMap<usize, mpsc::Sender<Farewell>>,
    now: Mark,
    open: BTreeMap<u64, Open>,
    ended: VecDeque<(u64, Call)>,
    /// Those that apply to calls yet to come.
    rules: Vec<Arc<Rule>>,
}

/// The calls that had started at some moment.
#[derive(Clone, Default)]
pub(super) struct Mark {
    pub(super) next_call: u64,
    started: BTreeMap<Kind, usize>,
}

/// What calls are counted by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Kind {
    pub(super) method: Method,
    pub(super) shard: Option<i64>,
    pub(super) internal_keys: bool,
}

struct Open {
    call: Call,
    rules: Vec<Arc<Rule>>,
    /// How many of the last `rules` the call's task has yet to see.
    unseen: usize,
    waker: Waker,
}

impl Kind {
    pub(super) fn of(call: &Call) -> Self {
        Self { method: call.method, shard: call.shard, internal_keys: call.internal_keys }
    }
}

impl Mark {
    fn count(&self, selector: &Selector) -> usize {
        self.started.iter().filter(|(kind, _)| selector.has_kind(**kind)).map(|(_, n)| n).sum()
    }
}

impl Open {
    fn offer(&mut self, id: u64, rule: &Arc<Rule>) {
        if rule.selector.has(id, &self.call) && (!rule.action.fires_at_once() || rule.fire()) {
            self.rules.push(rule.clone());
            self.unseen += 1;
            self.waker.wake_by_ref();
        }
    }
}

impl RegistryState {
    fn selected<'a>(&'a self, selector: &'a Selector) -> impl Iterator<Item = (u64, &'a Call)> {
        let remembered = if matches!(selector.scope, Scope::Open) { 0 } else { self.ended.len() };
        let ended = self.ended.iter().take(remembered).map(|(id, call)| (*id, call));
        let open = self.open.iter().map(|(id, open)| (*id, &open.call));
        ended.chain(open).filter(|(id, call)| selector.has(*id, call))
    }
}

impl Registry {
    /// Completes at the next change after it is made.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    fn change<T>(&self, change: impl FnOnce(&mut RegistryState) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.notify_waiters();
        outcome
    }

    pub(super) fn add_connection(&self, farewells: mpsc::Sender<Farewell>) -> usize {
        self.change(|state| {
            state.connections.insert(state.accepted, farewells);
            state.accepted += 1;
            state.accepted - 1
        })
    }

    pub(super) fn remove_connection(&self, number: usize) {
        self.change(|state| state.connections.remove(&number));
    }

    pub(super) fn open_connections(&self) -> usize {
        lock(&self.state).connections.len()
    }

    pub(super) fn accepted_connections(&self) -> usize {
        lock(&self.state).accepted
    }

    pub(super) fn dismiss(&self, farewell: Farewell) {
        for connection in lock(&self.state).connections.values() {
            // A connection with a full queue is on its way out already.
            let _ = connection.try_send(farewell);
        }
    }

    pub(super) fn start_call(&self, call: Call) -> u64 {
        self.change(|state| {
            let id = state.now.next_call;
            state.now.next_call += 1;
            *state.now.started.entry(Kind::of(&call)).or_default() += 1;
            let mut open =
                Open { call, rules: Vec::new(), unseen: 0, waker: Waker::noop().clone() };
            state.rules.retain(|rule| rule.can_fire());
            state.rules.iter().for_each(|rule| open.offer(id, rule));
            state.open.insert(id, open);
            id
        })
    }

    /// The rules that a call has been given since it last asked. Later ones wake `waker`.
    pub(super) fn new_rules(&self, id: u64, waker: &Waker) -> Vec<Arc<Rule>> {
        let mut state = lock(&self.state);
        let Some(open) = state.open.get_mut(&id) else { return Vec::new() };
        open.waker.clone_from(waker);
        let unseen = open.rules[open.rules.len() - std::mem::take(&mut open.unseen)..].to_vec();
        open.rules.retain(|rule| !rule.is_lifted() && !rule.permanent);
        unseen
    }

    pub(super) fn count_messages(&self, id: u64, requests: usize, responses: usize) {
        self.change(|state| {
            if let Some(open) = state.open.get_mut(&id) {
                (open.call.requests, open.call.responses) = (requests, responses);
            }
        });
    }

    pub(super) fn end_call(&self, id: u64, end: End) {
        self.change(|state| {
            let Some(Open { call, .. }) = state.open.remove(&id) else { return };
            if state.ended.len() == LOG_CALLS {
                state.ended.pop_front();
            }
            let call = Call { ended: Some(Instant::now()), end: Some(end), ..call };
            state.ended.push_back((id, call));
        });
    }

    pub(super) fn add_rule(&self, rule: &Arc<Rule>) {
        self.change(|state| {
            state.open.iter_mut().for_each(|(id, open)| open.offer(*id, rule));
            if !matches!(rule.selector.scope, Scope::Open) {
                state.rules.push(rule.clone());
            }
        });
    }

    pub(super) fn lift_all(&self) {
        let state = lock(&self.state);
        let rules = state.rules.iter().chain(state.open.values().flat_map(|open| &open.rules));
        rules.filter(|rule| !rule.permanent).for_each(|rule| rule.lift());
        drop(state);
        self.wake_calls();
    }

    pub(super) fn wake_calls(&self) {
        lock(&self.state).open.values().for_each(|open| open.waker.wake_by_ref());
    }

    pub(super) fn mark(&self) -> Mark {
        lock(&self.state).now.clone()
    }

    pub(super) fn count(&self, selector: &Selector) -> usize {
        let state = lock(&self.state);
        match &selector.scope {
            Scope::All if !selector.is_filtered() => state.now.count(selector),
            Scope::New(mark) if !selector.is_filtered() => {
                state.now.count(selector) - mark.count(selector)
            }
            _ => state.selected(selector).count(),
        }
    }

    pub(super) fn log(&self, selector: &Selector) -> Vec<Call> {
        let state = lock(&self.state);
        let calls: BTreeMap<_, _> = state.selected(selector).collect();
        calls.into_values().cloned().collect()
    }
}
