//! Writers, and subscribers that are quick or slow and that stop and resume from cursors.

mod audit;
mod ledger;

use std::cell::RefCell;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use oxeye::{Client, Cursor, Event, Notifications};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::audit::Seen;
use self::ledger::{Kind, Ledger, PREFIX};
use crate::faults::Fault;
use crate::runner::explore;
use crate::world::World;

#[test]
fn every_acknowledged_write_is_delivered_once_or_a_gap_covers_it() {
    explore(200, Fault::ALL, workload);
}

pub(crate) async fn workload(world: &World) {
    let mut rng = world.rng();
    let clients = [world.client().await, world.client().await];
    let (ledger, progress, done) = (Ledger::new(world), Notify::new(), CancellationToken::new());
    let subscribers: Vec<_> = (0..3)
        .map(|number| Subscriber { world, number, seen: RefCell::default(), progress: &progress })
        .collect();

    let pace = rng.choice([2000, 8000, 8000, 20_000, 20_000]).unwrap();
    let writing = async {
        let writers = (0..2).map(|writer| write(world, &ledger, writer, &clients[writer], pace));
        let writers = join_all(writers).map(|_| world.now());
        let catching_up = async {
            world.calm().await;
            let inspector = world.inspector().await;
            let caught_up = catch_up(world, &ledger, &inspector, &subscribers);
            (world.recover_delivery(caught_up).await, inspector)
        };
        let (written, (caught_up, inspector)) = join(writers, catching_up).await;
        if written >= caught_up {
            let again = catch_up(world, &ledger, &inspector, &subscribers);
            timeout(Duration::from_secs(30), again).await.expect("late writes are delivered");
        }
        done.cancel();
    };
    let reading: FuturesUnordered<_> = (subscribers.iter())
        .map(|subscriber| done.run_until_cancelled(subscriber.run(&clients[rng.usize(..4) / 3])))
        .collect();
    join(writing, reading.count()).await;

    ledger.check_order();
    for subscriber in &subscribers {
        if let Err(violation) = audit::check(world, &ledger, &subscriber.seen.borrow()) {
            panic!("subscriber {}: {violation}", subscriber.number);
        }
    }
}

/// Creates, overwrites and deletes keys, several at a time, until the calm.
async fn write(world: &World, ledger: &Ledger<'_>, writer: usize, client: &Client, pace: u64) {
    let (mut rng, mut replies) = (world.rng(), FuturesUnordered::new());
    let mut number = 0;
    loop {
        let mut pause = std::pin::pin!(world.pause(&mut rng, pace));
        let goes_on = loop {
            tokio::select! {
                biased;
                Some(_) = replies.next() => {}
                goes_on = &mut pause => break goes_on,
            }
        };
        if !goes_on {
            return replies.collect().await;
        }
        let mut rng = world.rng();
        for _ in 0..rng.choice([1, 1, 1, 5]).unwrap() {
            number += 1;
            let key = format!("{PREFIX}{writer}-{number}");
            match (rng.u8(..12), ledger.oldest_untouched(writer)) {
                (0, Some((key, id))) => {
                    replies.push(ledger.send(writer, client, key, Kind::Overwrite(id)).await)
                }
                (1, Some((key, _))) => {
                    replies.push(ledger.send(writer, client, key, Kind::Delete).await)
                }
                (2, _) => {
                    replies.push(ledger.send(writer, client, key.clone(), Kind::Create).await);
                    replies.push(ledger.send(writer, client, key, Kind::Delete).await);
                }
                // Sessions add batches that the subscribers filter out, and tasks for `close`.
                (3, _) => drop(client.put(format!("/other/{number}"), "").ephemeral().send().await),
                _ => replies.push(ledger.send(writer, client, key, Kind::Create).await),
            }
        }
    }
}

/// Writes to every shard until one whole round has reached every subscriber as events, and
/// gives the time at which that round began.
async fn catch_up(
    world: &World,
    ledger: &Ledger<'_>,
    client: &Client,
    subscribers: &[Subscriber<'_>],
) -> Duration {
    for subscriber in subscribers {
        subscriber.until(|seen| seen.live_from.is_some()).await;
    }
    let mut keys = (ledger.writes().len() * 1000..).map(|number| format!("{PREFIX}last-{number}"));
    loop {
        sleep(Duration::from_millis(200)).await;
        let (start, mut round) = (world.now(), Vec::new());
        let cluster = world.cluster().await;
        for shard in cluster.shards() {
            round.extend(keys.find(|key| cluster.shard_of(key) == Some(shard)));
        }
        drop(cluster);
        join_all(
            round
                .iter()
                .map(async |key| ledger.send(2, client, key.clone(), Kind::Create).await.await),
        )
        .await;
        if !round.iter().all(|key| ledger.is_acknowledged(key)) {
            continue;
        }
        let has_round = |seen: &Seen| round.iter().all(|key| seen.has(key));
        for subscriber in subscribers {
            subscriber.until(|seen| has_round(seen) || seen.has_gap_since(start)).await;
        }
        if subscribers.iter().all(|subscriber| has_round(&subscriber.seen.borrow())) {
            return start;
        }
    }
}

struct Subscriber<'a> {
    world: &'a World,
    number: usize,
    seen: RefCell<Seen>,
    progress: &'a Notify,
}

impl Subscriber<'_> {
    async fn until(&self, holds: impl Fn(&Seen) -> bool) {
        while !holds(&self.seen.borrow()) {
            self.progress.notified().await;
        }
    }

    async fn run(&self, client: &Client) {
        let (world, mut rng) = (self.world, self.world.rng());
        let (mut client, mut cursor) = (client.clone(), None);
        let (slowness, is_restless) = (rng.choice([0, 0, 300, 10_000]).unwrap(), rng.u8(..3) == 0);
        let mut has_own_client = false;
        let delay = rng.choice([0, 0, 20_000]).unwrap();
        world.pause(&mut rng, delay).await;
        loop {
            let mut events = self.open(&client, cursor.as_deref()).await;
            let mut reader = world.rng();
            let lifetime = async {
                if !(is_restless && world.pause(&mut rng, 30_000).await) {
                    std::future::pending().await
                }
            };
            tokio::select! {
                biased;
                () = self.read(&mut events, &mut reader, slowness) => {}
                () = lifetime => {}
            }
            let saved = events.cursor();
            world.note(format_args!("subscriber {} stops at {saved}", self.number));
            self.seen.borrow_mut().forget_unfinished_batch(&saved);
            cursor = Some(saved.to_string());
            drop(events);
            if rng.bool() {
                if std::mem::replace(&mut has_own_client, true) {
                    client.close().await;
                }
                client = world.client().await;
            }
            world.count("resumes");
            world.pause(&mut rng, 10_000).await;
        }
    }

    async fn open(&self, client: &Client, cursor: Option<&str>) -> Notifications {
        loop {
            let builder = client.notifications().prefix(PREFIX);
            let opened = match cursor {
                Some(cursor) => builder.resume(cursor.parse::<Cursor>().unwrap()).await,
                None => builder.await,
            };
            self.world.note(format_args!(
                "subscriber {} opens: {:?}",
                self.number,
                opened.as_ref().map(drop)
            ));
            if let Ok(events) = opened {
                self.seen.borrow_mut().live_from.get_or_insert(self.world.now());
                self.progress.notify_waiters();
                return events;
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn read(&self, events: &mut Notifications, rng: &mut Rng, slowness: u64) {
        loop {
            let batch: Option<Vec<Event>> = match rng.bool() {
                true => events.next_batch().await.unwrap(),
                false => events.try_next().await.unwrap().map(|event| vec![event]),
            };
            // Other workloads' range deletes pass every filter.
            let batch = batch.expect("the subscription stays open").into_iter();
            for event in batch.filter(|event| !matches!(event, Event::RangeDeleted { .. })) {
                self.world.note(format_args!("subscriber {}: {event:?}", self.number));
                self.seen.borrow_mut().events.push((self.world.now(), event));
            }
            self.progress.notify_waiters();
            if slowness > 0 {
                self.world.pause(rng, slowness).await;
            }
        }
    }
}
