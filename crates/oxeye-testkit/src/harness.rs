//! Runtimes for tests.

use std::cell::Cell;
use std::sync::Once;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::{Network, process};

const SIMULATED_LIMIT: Duration = Duration::from_secs(24 * 3600);
const REAL_LIMIT: Duration = Duration::from_secs(600);

/// Runs `test` as [`simulate`] does, or, when `OXIA_BIN` is set, in real time on loopback, where
/// [`TestServer`](crate::TestServer) starts the real Oxia. One test thus serves for both.
///
/// # Panics
/// In real time, if the test takes more than 10 minutes.
pub fn run<T>(test: impl AsyncFnOnce(Network) -> T) -> T {
    if process::oxia().is_none() {
        return simulate(0, test);
    }
    finish(Builder::new_current_thread().enable_io(), REAL_LIMIT, Network::loopback(), test)
}

/// Runs `test` on one thread, on an in-process network and a paused clock. Whenever all tasks
/// wait, the clock jumps to the next timer.
///
/// A run replays exactly: oxeye's crates draw on no randomness but what `seed` gives the thread's
/// `fastrand` generator, and what the client's `random_seed` gives it. In your own code, write
/// `biased;` in each `tokio::select!`, or build with `--cfg tokio_unstable`, which seeds tokio too.
///
/// # Panics
/// As soon as any task panics, even if nobody awaits it or something catches the panic. One that a
/// test means to cause is raised with [`std::panic::resume_unwind`].
///
/// If the test takes more than 24 simulated hours, as one that hangs does.
pub fn simulate<T>(seed: u64, test: impl AsyncFnOnce(Network) -> T) -> T {
    fastrand::seed(seed);
    let mut builder = Builder::new_current_thread();
    #[cfg(tokio_unstable)]
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    let panicked = next_panic_in_a_task();
    finish(builder.start_paused(true), SIMULATED_LIMIT, Network::in_process(), async |network| {
        let mut panicked = panicked;
        let panic = tokio::select! {
            biased;
            Ok(panic) = &mut panicked => panic,
            result = test(network) => match panicked.try_recv() {
                Ok(panic) => panic,
                Err(_) => return result,
            },
        };
        panic!("a task of the simulation {panic}")
    })
}

/// Tells of the next panic in a task on this thread. tokio keeps it for whoever awaits the task.
fn next_panic_in_a_task() -> oneshot::Receiver<String> {
    thread_local!(static LISTENER: Cell<Option<oneshot::Sender<String>>> = const { Cell::new(None) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            earlier(panic);
            let listener =
                tokio::task::try_id().and_then(|_| LISTENER.try_with(Cell::take).ok()?);
            listener.map(|listener| listener.send(panic.to_string()));
        }));
    });
    let (listener, panicked) = oneshot::channel();
    LISTENER.set(Some(listener));
    panicked
}

fn finish<T>(
    builder: &mut Builder,
    limit: Duration,
    network: Network,
    test: impl AsyncFnOnce(Network) -> T,
) -> T {
    let runtime = builder.enable_time().build().expect("the runtime starts");
    let outcome = runtime.block_on(async { tokio::time::timeout(limit, test(network)).await });
    outcome.unwrap_or_else(|_| panic!("the test did not end within {limit:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "nobody awaits this"]
    fn a_panic_in_a_detached_task_fails_the_simulation() {
        simulate(0, async |_| {
            tokio::spawn(async { panic!("nobody awaits this") });
            tokio::time::sleep(Duration::from_secs(1)).await;
        });
    }
}
