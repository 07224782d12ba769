//! Clients that add to one counter.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{join, join_all};
use oxeye::{Client, ErrorKind, Record};
use tokio::time::Instant;

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{REQUEST_TIMEOUTS, World};

#[test]
fn a_counter_ends_at_its_successes_plus_at_most_its_unknown_outcomes() {
    // No client can tell what a server that loses its data has had.
    explore(50, &Fault::all_but(&[Fault::Wipe, Fault::Restore]), workload);
}

struct Tally<'a> {
    world: &'a World,
    sums: RefCell<BTreeSet<i64>>,
    unknown: Cell<i64>,
}

#[derive(Clone)]
struct Adder {
    client: Client,
    request_timeout: Duration,
    /// Otherwise it calls `update`, which shows the version that it has read.
    uses_counter: bool,
}

async fn workload(world: &World) {
    let tally = Tally { world, sums: RefCell::default(), unknown: Cell::default() };
    let (mut adders, is_crowd) = (Vec::new(), world.rng().u8(..50) == 0);
    for _ in 0..if is_crowd { 50 } else { 3 } {
        let request_timeout = Duration::from_secs(world.rng().choice(REQUEST_TIMEOUTS).unwrap());
        let client = world.connect(world.builder().request_timeout(request_timeout)).await;
        adders.push(Adder { client, request_timeout, uses_counter: false });
    }
    adders.push(Adder { uses_counter: true, ..adders[0].clone() });
    if is_crowd {
        world.count("runs with 50 clients");
    }
    join_all(adders.iter().map(|adder| tally.add_through_the_storm(adder))).await;

    let last = world.inspector().await.counter("/n").add(0).await.unwrap();
    let (successes, unknown) = (tally.sums.borrow().len() as i64, tally.unknown.get());
    assert!((successes..=successes + unknown).contains(&last), "{last} of {successes} + {unknown}");
    assert!(tally.sums.borrow().last() <= Some(&last));
}

impl Tally<'_> {
    async fn add_through_the_storm(&self, adder: &Adder) {
        let (world, mut rng) = (self.world, self.world.rng());
        let (done, is_done) = tokio::sync::oneshot::channel();
        let run = async {
            // All start in one moment now and then, so that they race.
            while world.pause(&mut rng, 8000).await {
                tokio::time::sleep(Duration::from_millis(
                    1000 - u64::from(world.now().subsec_millis()),
                ))
                .await;
                self.add(adder).await;
            }
            while !self.add(adder).await {}
            done.send(()).unwrap();
        };
        join(run, world.recover_requests("an add", is_done)).await.1.unwrap();
    }

    /// An update may leave its outcome open before the request timeout only if two writes have
    /// followed the version that it read, or if it read none.
    async fn update(&self, adder: &Adder) -> oxeye::Result<i64> {
        let (world, last_read) = (self.world, std::sync::Mutex::new(None));
        let sum = |record: &Record| record.value.to_string().parse::<i64>().unwrap();
        let add = |old: Option<&Record>| {
            *last_read.lock().unwrap() = old.map(|old| (old.version.modifications, Instant::now()));
            (old.map_or(0, sum) + 1).to_string()
        };
        let outcome = adder.client.update("/n", add).await;
        let is_open = outcome.as_ref().is_err_and(|error| error.may_have_applied());
        let last_read = last_read.into_inner().unwrap();
        if let Some((read, _)) =
            last_read.filter(|(_, at)| is_open && at.elapsed() < adder.request_timeout)
        {
            let now = world.inspector().await.get("/n").await.unwrap().unwrap().version;
            assert!(
                now.modifications >= read + 2,
                "{now:?} shows what followed {read}: {outcome:?}"
            );
            world.count("unknown outcomes that later writes have hidden");
        }
        outcome.map(|record| sum(&record))
    }

    async fn add(&self, adder: &Adder) -> bool {
        let (world, highest) = (self.world, self.sums.borrow().last().copied());
        let outcome = match adder.uses_counter {
            true => adder.client.counter("/n").add(1).await,
            false => self.update(adder).await,
        };
        world.note(format_args!("add: {outcome:?}"));
        match &outcome {
            &Ok(sum) => {
                world.count("adds");
                assert!(Some(sum) > highest, "{sum} comes after {highest:?}");
                assert!(self.sums.borrow_mut().insert(sum), "two adds have made {sum}");
            }
            Err(error) if error.kind() == ErrorKind::Conflict => {
                world.count("adds that lost every race")
            }
            Err(error) => {
                world.check_failure(error);
                self.unknown.set(self.unknown.get() + i64::from(error.may_have_applied()));
                world.count(if error.may_have_applied() {
                    "unknown outcomes"
                } else {
                    "failed adds"
                });
            }
        }
        outcome.is_ok()
    }
}
