//! The real client and server under simulated time and network, with faults mixed at random.
//! `docs/testing.md` describes the method.
//!
//! A workload is a module with a test that gives [`runner::explore`] an async function of the
//! [`world::World`]. The function runs clients while the storm lasts, and panics if a check fails.

mod faults;
mod linearizability;
mod locks;
mod mirrors;
mod notifications;
mod ranges;
mod regressions;
mod runner;
mod sequences;
mod world;

use faults::Fault;
use world::World;

#[test]
fn a_seed_replays_exactly() {
    let workload = async |world: &World| {
        futures_util::future::join(notifications::workload(world), sequences::workload(world))
            .await;
    };
    let run = |seed| World::run(seed, Fault::ALL, true, &workload);
    for seed in 0..3 {
        assert!(run(seed) == run(seed), "seed {seed} ran differently the second time");
    }
}
