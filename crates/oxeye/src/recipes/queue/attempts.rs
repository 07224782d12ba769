//! A client's attempts that are under way.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::layout::AttemptId;
use super::sweep;
use crate::recipes::Recipes;
use crate::runtime::lock;
use crate::session::Session;

#[derive(Default)]
pub(in crate::recipes) struct Attempts(Mutex<State>);

#[derive(Default)]
struct State {
    /// The ids of one client count up from a random start. These are the first and the next.
    issued: Option<(AttemptId, AttemptId)>,
    /// With whether the attempt is only withdrawing its entry.
    under_way: BTreeMap<AttemptId, bool>,
    /// The sessions that have a sweeper, with what tells it of an unanswered put.
    swept: Vec<(Session, Arc<Notify>)>,
}

impl Attempts {
    pub(super) fn begin(recipes: &Arc<Recipes>, session: &Session) -> AttemptId {
        let mut state = lock(&recipes.attempts.0);
        let (_, next) = state.issued.get_or_insert_with(|| {
            let first = AttemptId(recipes.cluster.pool.randomness.fork().u128(..1 << 127));
            (first, first)
        });
        let id = std::mem::replace(next, AttemptId(next.0 + 1));
        state.under_way.insert(id, false);
        state.swept.retain(|(swept, _)| !swept.is_known_lost());
        if state.swept.iter().all(|(swept, _)| !swept.is(session)) {
            let unanswered = Arc::<Notify>::default();
            state.swept.push((session.clone(), unanswered.clone()));
            drop(state);
            let sweeper = sweep::run(recipes.clone(), session.clone(), unanswered);
            recipes.cluster.tasks.spawn_abortable(sweeper);
        }
        id
    }

    /// Notes that a claim's put in `session` was not answered, and may yet be applied.
    pub(super) fn expect_stray(&self, session: &Session) {
        let sweeper = lock(&self.0).swept.iter().find(|(swept, _)| swept.is(session)).cloned();
        sweeper.inspect(|(_, unanswered)| unanswered.notify_one());
    }

    pub(super) fn leave(&self, id: AttemptId) {
        lock(&self.0).under_way.entry(id).and_modify(|is_leaving| *is_leaving = true);
    }

    pub(super) fn end(&self, id: AttemptId) {
        lock(&self.0).under_way.remove(&id);
    }

    pub(super) fn is_leaving(&self, id: AttemptId) -> bool {
        lock(&self.0).under_way.get(&id) == Some(&true)
    }

    /// Whether it was this client's, and is over.
    pub(super) fn has_ended(&self, id: AttemptId) -> bool {
        let State { issued, under_way, .. } = &*lock(&self.0);
        issued.is_some_and(|(first, next)| (first..next).contains(&id))
            && !under_way.contains_key(&id)
    }
}
