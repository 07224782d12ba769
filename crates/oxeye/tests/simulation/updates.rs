//! Clients that add to one counter.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use futures_util::future::{join, join_all};
use oxeye::{Counter, ErrorKind};

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::World;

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

async fn workload(world: &World) {
    let tally = Tally { world, sums: RefCell::default(), unknown: Cell::default() };
    let (mut counters, is_crowd) = (Vec::new(), world.rng().u8(..50) == 0);
    for _ in 0..if is_crowd { 50 } else { 3 } {
        counters.push(world.client().await.counter("/n"));
    }
    counters.push(counters[0].clone());
    if is_crowd {
        world.count("runs with 50 clients");
    }
    join_all(counters.iter().map(|counter| tally.add_through_the_storm(counter))).await;

    let last = world.inspector().await.counter("/n").add(0).await.unwrap();
    let (successes, unknown) = (tally.sums.borrow().len() as i64, tally.unknown.get());
    assert!((successes..=successes + unknown).contains(&last), "{last} of {successes} + {unknown}");
    assert!(tally.sums.borrow().last() <= Some(&last));
}

impl Tally<'_> {
    async fn add_through_the_storm(&self, counter: &Counter) {
        let (world, mut rng) = (self.world, self.world.rng());
        let (done, is_done) = tokio::sync::oneshot::channel();
        let run = async {
            // All start in one moment now and then, so that they race.
            while world.pause(&mut rng, 8000).await {
                tokio::time::sleep(std::time::Duration::from_millis(
                    1000 - u64::from(world.now().subsec_millis()),
                ))
                .await;
                self.add(counter).await;
            }
            while !self.add(counter).await {}
            done.send(()).unwrap();
        };
        join(run, world.recover_requests("an add", is_done)).await.1.unwrap();
    }

    async fn add(&self, counter: &Counter) -> bool {
        let (world, highest) = (self.world, self.sums.borrow().last().copied());
        let outcome = counter.add(1).await;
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
