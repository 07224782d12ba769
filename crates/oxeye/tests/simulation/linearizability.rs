//! Concurrent gets, puts, deletes and conditional writes look as if they happened one at a time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join, join_all};
use oxeye::{Client, ErrorKind, Version};
use porcupine_rs::{Model, Operation, check_operations};
use tokio::time::sleep;

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::World;

/// A key is left after this many operations, which bounds the checker's search.
const OPERATIONS_PER_KEY: u32 = 24;

/// Under these the server itself is not linearizable: it loses acknowledged writes, gives them new
/// version ids, or answers gets from an old state.
const SERVER_BREAKS_IT: &[Fault] = &[Fault::Wipe, Fault::Restore, Fault::BusySplit, Fault::CutOff];

#[test]
fn histories_are_linearizable() {
    explore(50, &Fault::all_but(SERVER_BREAKS_IT), async |world| {
        if let Some(history) = violation(world, false).await {
            panic!("this history is not linearizable: {history:#?}");
        }
    });
}

#[test]
fn the_checker_catches_blind_resending() {
    let (faults, caught) = (Fault::all_but(SERVER_BREAKS_IT), Cell::new(false));
    let workload = async |world: &World| caught.set(violation(world, true).await.is_some());
    let found = (0..200).any(|seed| {
        World::run(seed, &faults, false, &workload);
        caught.get()
    });
    assert!(found, "resending every write went unnoticed");
}

/// One key. Each put has a value of its own, so a value stands for a version.
#[derive(Clone, Debug)]
struct Register;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Content {
    value: u32,
    /// The server's count, which shows a put that was applied twice.
    modifications: i64,
}

#[derive(Clone, Copy, Debug)]
enum Condition {
    Always,
    Absent,
    Value(u32),
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Get(Option<Content>),
    Put(Condition, u32, Outcome<i64>),
    Delete(Outcome<bool>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome<T> {
    Done(T),
    Conflict,
    Unknown,
}

impl Model for Register {
    type State = Option<Content>;
    type Op = Step;
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(state: &Self::State, step: &Step) -> (bool, Self::State) {
        match *step {
            Step::Get(found) => (found == *state, *state),
            Step::Delete(outcome) => {
                ([Outcome::Done(state.is_some()), Outcome::Unknown].contains(&outcome), None)
            }
            Step::Put(condition, value, outcome) => {
                let holds = match condition {
                    Condition::Always => true,
                    Condition::Absent => state.is_none(),
                    Condition::Value(value) => state.is_some_and(|old| old.value == value),
                };
                let modifications = state.map_or(0, |old| old.modifications + 1);
                let (expected, next) = match holds {
                    true => (Outcome::Done(modifications), Some(Content { value, modifications })),
                    false => (Outcome::Conflict, *state),
                };
                ([expected, Outcome::Unknown].contains(&outcome), next)
            }
        }
    }
}

#[derive(Default)]
struct History {
    started: Cell<u32>,
    /// Counts starts and ends, since many share one instant of the paused clock.
    ticks: Cell<i64>,
    by_key: RefCell<BTreeMap<String, Vec<Operation<Register>>>>,
}

/// Runs four callers on two clients, and gives the history of a key that has no linearization.
/// With `resend`, every write is marked as safe to repeat, which these are not.
async fn violation(world: &World, resend: bool) -> Option<Vec<Operation<Register>>> {
    let (history, clients) = (History::default(), [world.client().await, world.client().await]);
    let callers = (0..4).map(|caller| history.call(world, &clients[caller % 2], resend));
    let (history, clients) = (&history, &clients);
    let after_the_storm = clients.iter().map(|client| history.succeed(world, client));
    join(join_all(callers), world.recover_requests("requests", join_all(after_the_storm))).await;
    history.by_key.take().into_values().find(|history| !check_operations(history))
}

impl History {
    fn tick(&self) -> i64 {
        self.ticks.replace(self.ticks.get() + 1)
    }

    async fn call(&self, world: &World, client: &Client, resend: bool) {
        let (mut rng, mut last_seen) = (world.rng(), None);
        while world.pause(&mut rng, 2000).await {
            self.operate(world, client, rng.u8(..8), resend, &mut last_seen).await;
        }
    }

    /// Tries a get, and then a put, until each has succeeded.
    async fn succeed(&self, world: &World, client: &Client) {
        for kind in [0, 4] {
            while !self.operate(world, client, kind, false, &mut None).await {
                sleep(Duration::from_millis(200)).await;
            }
        }
    }

    /// Makes one operation, and says whether its outcome is known. `last_seen` is the caller's last
    /// key, value and version id.
    async fn operate(
        &self,
        world: &World,
        client: &Client,
        kind: u8,
        resend: bool,
        last_seen: &mut Option<(String, u32, i64)>,
    ) -> bool {
        let number = self.started.replace(self.started.get() + 1);
        let key = format!("/register/{}", number / OPERATIONS_PER_KEY);
        let known = last_seen.take().filter(|(seen, ..)| *seen == key);
        let mut see = |value, version: &Version| {
            *last_seen = Some((key.clone(), value, version.id));
            version.modifications
        };
        let call_time = self.tick();
        let step = match kind {
            0..3 => client.get(&key).await.ok().map(|record| {
                Step::Get(record.map(|record| {
                    let value = str::from_utf8(&record.value).unwrap().parse().unwrap();
                    Content { value, modifications: see(value, &record.version) }
                }))
            }),
            3 => {
                let delete = client.delete(&key);
                outcome(if resend { delete.repeatable() } else { delete }.await).map(Step::Delete)
            }
            kind => {
                let put = client.put(&key, number.to_string());
                let (condition, put) = match (kind, known) {
                    (4, _) => (Condition::Always, put),
                    (_, Some((_, value, id))) => (Condition::Value(value), put.if_version(id)),
                    (_, None) => (Condition::Absent, put.if_absent()),
                };
                let reply = if resend { put.repeatable() } else { put }.await;
                outcome(reply.map(|put| see(number, &put.version)))
                    .map(|outcome| Step::Put(condition, number, outcome))
            }
        };
        world.note(format_args!("{key} #{number}: {step:?}"));
        let Some(op) = step else { return false };
        // A write of unknown outcome may take effect at any later time, or after all others.
        let is_open =
            matches!(op, Step::Put(.., Outcome::Unknown) | Step::Delete(Outcome::Unknown));
        world.count(if is_open { "unknown outcomes" } else { "known outcomes" });
        let return_time = if is_open { i64::MAX } else { self.tick() };
        let operation = Operation { client_id: None, call_time, return_time, op, metadata: None };
        self.by_key.borrow_mut().entry(key).or_default().push(operation);
        !is_open
    }
}

/// What a write's reply says. `None` is the claim that it was not applied.
fn outcome<T>(reply: oxeye::Result<T>) -> Option<Outcome<T>> {
    match reply {
        Ok(value) => Some(Outcome::Done(value)),
        Err(error) if error.kind() == ErrorKind::Conflict => Some(Outcome::Conflict),
        Err(error) => error.may_have_applied().then_some(Outcome::Unknown),
    }
}
