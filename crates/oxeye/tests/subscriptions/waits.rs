//! Waiting for events, in simulated and in real time.

use std::time::Duration;

use oxeye::{Client, Event, GapReason, Notifications, State, StatusWatch};
use oxeye_testkit::{Cut, Method, Network, Proxy};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{key_on, millis, seconds};

const PATIENCE: Duration = seconds(120);

/// What a bound allows for round trips, and in real time for a loaded machine.
pub(crate) fn slack(network: &Network) -> Duration {
    if network.is_in_process() { millis(20) } else { seconds(2) }
}

/// How long to watch for something that must not happen.
pub(crate) fn a_while(network: &Network) -> Duration {
    if network.is_in_process() { seconds(11) } else { seconds(1) }
}

/// Awaits `future`, which must end within `limit`, and prints how long it took.
pub(crate) async fn within<F: IntoFuture>(limit: Duration, what: &str, future: F) -> F::Output {
    let start = Instant::now();
    let output = timeout(limit, future).await.unwrap_or_else(|_| panic!("{what}: over {limit:?}"));
    println!("{what}: {:.2?} of {limit:?}", start.elapsed());
    output
}

/// Waits for a condition that nothing announces.
pub(crate) async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        sleep(millis(10)).await;
    }
}

pub(crate) async fn until_state(status: &mut StatusWatch, state: State) {
    let reached = status.wait_for(|status| status.shards.values().all(|s| s.state == state));
    let reached = timeout(PATIENCE, reached).await;
    assert!(matches!(reached, Ok(Some(_))), "not {state:?}: {:?}", status.current());
}

pub(crate) async fn next(events: &mut Notifications) -> Event {
    let event = timeout(PATIENCE, events.try_next()).await;
    event.unwrap_or_else(|_| panic!("no event: {events:?}")).unwrap().expect("it is open")
}

/// The next event must be about `key`.
pub(crate) async fn expect_key(events: &mut Notifications, key: &str) {
    let event = next(events).await;
    assert!(event.key().is_some_and(|own| own == key), "{event:?} instead of {key}");
}

/// The next event must be a gap for `reason`. Gives its shard.
pub(crate) async fn expect_gap(events: &mut Notifications, reason: GapReason) -> i64 {
    match next(events).await {
        Event::Gap { shard, reason: own, .. } if own == reason => shard,
        event => panic!("{event:?} instead of a gap for the reason {reason}"),
    }
}

pub(crate) async fn expect_nothing(events: &mut Notifications, wait: Duration) {
    let event = timeout(wait, events.try_next()).await;
    assert!(event.is_err(), "unexpected: {event:?}");
}

/// The keys, and the reasons of the gaps, that come before there is a quiet minute.
pub(crate) async fn told(events: &mut Notifications) -> Vec<String> {
    let mut told = Vec::new();
    while let Ok(event) = timeout(seconds(60), events.try_next()).await {
        told.push(match event.unwrap().unwrap() {
            Event::Gap { reason, .. } => reason.to_string(),
            event => event.key().unwrap().to_string(),
        });
        assert!(told.len() < 1000, "{told:?}");
    }
    told
}

/// Writes `key`, whose event must be the next.
pub(crate) async fn round_trip(writer: &Client, events: &mut Notifications, key: &str) {
    writer.put(key, "").await.unwrap();
    expect_key(events, key).await;
}

pub(crate) async fn round_trip_on_each_shard(writer: &Client, events: &mut Notifications) {
    for shard in writer.shards() {
        round_trip(writer, events, &key_on(writer, shard.id, "/each/")).await;
    }
}

/// Ends the open calls of `method`, and refuses new ones until the proxy's faults are lifted.
pub(crate) fn shut_out(proxy: &Proxy, method: impl AsRef<[Method]>) -> oxeye_testkit::Fault {
    let refusals = proxy.new_calls(&method).refuse(oxeye_testkit::Code::Unavailable);
    proxy.open_calls(&method).cut(Cut::Reset);
    refusals
}

/// Waits until the server has dropped all notifications, as it does after the retention time.
pub(crate) async fn until_trimmed(client: &Client) {
    let (start, end) = ("__oxia/notifications/0", "__oxia/notifications/g");
    while !client
        .list()
        .include_internal_keys()
        .range(start, end)
        .collect()
        .await
        .unwrap()
        .is_empty()
    {
        sleep(millis(200)).await;
    }
}

/// Whether the tests of scale run at the size that the docs quote, which takes minutes.
pub(crate) fn full_size() -> bool {
    std::env::var_os("OXEYE_FULL_SIZE").is_some()
}
