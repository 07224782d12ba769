//! The real client and server under simulated time and network, with faults mixed at random.
//! `docs/testing.md` describes the method.
//!
//! A workload is a module with a test that gives [`runner::explore`] an async function of the
//! [`world::World`]. The function runs clients while the storm lasts, and panics if a check fails.

mod faults;
mod leaders;
mod linearizability;
mod locks;
mod mirrors;
mod notifications;
mod queues;
mod ranges;
mod regressions;
mod runner;
mod sequences;
mod updates;
mod world;

use faults::Fault;
use world::World;

#[test]
fn a_seed_replays_exactly() {
    // A stable build cannot seed tokio's generator, so it must not matter where that stands.
    let run = |seed, draws| {
        let workload = async |world: &World| {
            for _ in 0..draws {
                tokio::select! { () = async {} => {} () = async {} => {} }
            }
            futures_util::future::join(notifications::workload(world), sequences::workload(world))
                .await;
        };
        World::run(seed, Fault::ALL, true, &workload)
    };
    for seed in 0..3 {
        assert!(run(seed, 0) == run(seed, 1), "seed {seed} ran differently the second time");
    }
}
