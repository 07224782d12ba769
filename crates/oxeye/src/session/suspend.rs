//! A clock that goes on while the machine is suspended.
//!
//! The monotonic clock stops then, but the server's does not. This one is tokio's, so it obeys
//! paused time, plus the time that the machine has slept.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::lock;

/// A smaller step between the two clocks is left to add up. It is noise, or drift.
const SHORTEST_SLEEP_MS: i64 = 20;

/// The time, for comparison with other results of this function only.
pub(crate) fn now() -> Instant {
    static SLEEP: LazyLock<Sleep> = LazyLock::new(|| Sleep::new(lead_ms()));
    let slept = SLEEP.total(lead_ms());
    #[cfg(test)]
    let slept = slept + tests::SLEPT.get();
    Instant::now() + slept
}

/// Adds up the steps by which a clock that runs through suspend gains on one that does not.
struct Sleep {
    lead_ms: AtomicI64,
    total_ms: AtomicU64,
}

impl Sleep {
    fn new(lead_ms: i64) -> Self {
        Self { lead_ms: lead_ms.into(), total_ms: 0.into() }
    }

    fn total(&self, lead_ms: i64) -> Duration {
        static STEPPING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let step = || lead_ms - self.lead_ms.load(SeqCst);
        if step().abs() >= SHORTEST_SLEEP_MS {
            let _alone = lock(&STEPPING);
            // The total comes first, so that no thread sees the new lead with the old total.
            self.total_ms.fetch_add(step().try_into().unwrap_or(0), SeqCst);
            self.lead_ms.store(lead_ms, SeqCst);
        }
        Duration::from_millis(self.total_ms.load(SeqCst))
    }
}

/// How far the clock that runs through suspend is ahead of the monotonic one.
fn lead_ms() -> i64 {
    static ORIGIN: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    loop {
        let (before, unbroken, after) = (ORIGIN.elapsed(), unbroken_time(), ORIGIN.elapsed());
        // A thread that is descheduled between the readings would see a step that is none.
        if after - before < Duration::from_millis(2) {
            return unbroken.as_millis() as i64 - after.as_millis() as i64;
        }
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn unbroken_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A wall clock that is set forward counts as sleep, which errs on the safe side.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn unbroken_time() -> Duration {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use oxeye_testkit::{Method, Proxy, TestServer, simulate};

    use super::*;
    use crate::{Client, ErrorKind};

    thread_local! {
        pub(super) static SLEPT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    }

    #[test]
    fn sleep_adds_up_and_neither_noise_nor_a_clock_set_back_hides_it() {
        let sleep = Sleep::new(500);
        let totals = [501, 499, 60_500, 60_501, 100, 1100].map(|ms| sleep.total(ms).as_millis());
        assert_eq!(totals, [0, 0, 60_000, 60_000, 60_000, 61_000]);
    }

    #[test]
    fn whatever_rests_on_a_session_is_lost_as_the_machine_wakes() {
        simulate(0, async |network| {
            let server = TestServer::builder().network(&network).start().await.unwrap();
            let proxy = Proxy::start(&server).unwrap();
            let builder = || Client::builder(proxy.address()).connector(network.connector());
            let connect = async || builder().connect().await.unwrap();
            let guard = connect().await.lock("l").await.unwrap();
            let registration = connect().await.register("/r", "").await.unwrap();
            let awaited = connect().await.election("e").campaign("").await.unwrap();

            SLEPT.set(Duration::from_secs(5));
            tokio::time::sleep(Duration::from_secs(60)).await;
            assert!(!guard.is_lost() && registration.is_registered() && !awaited.is_lost());

            let beats = proxy.new_calls(Method::KeepAlive);
            SLEPT.set(Duration::from_secs(20));
            assert!(guard.is_lost() && !registration.is_registered());
            let woke = Instant::now();
            assert_eq!(awaited.lost().await.kind(), ErrorKind::SessionLost);
            assert!(woke.elapsed() <= Duration::from_millis(500) && beats.count() == 0);
        });
    }
}
