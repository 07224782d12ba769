//! A queue on sequence keys: producers, perhaps a consumer that drains it, and subscribers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::future::{join, join_all, join4};
use oxeye::{Client, Key, Result, SequenceUpdate};
use oxeye_testkit::Method;
use oxeye_testkit::internal::proto::sequence;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{Change, World};

const QUEUE: &str = "/queue";
/// A number that the sequence never reaches.
const NEVER_STORED: u64 = 1 << 40;

#[test]
fn sequence_keys_rise_and_no_put_is_applied_twice() {
    explore(50, Fault::ALL, workload);
}

struct Queue<'a> {
    world: &'a World,
    /// Each put, whose value is its place here.
    puts: RefCell<Vec<Sent>>,
    /// When each drain that may have applied can have done so.
    drains: RefCell<Vec<RangeInclusive<Duration>>>,
    updates: [RefCell<Vec<(Duration, SequenceUpdate)>>; 2],
    progress: Notify,
}

struct Sent {
    /// When it can have taken effect.
    applied: RangeInclusive<Duration>,
    reply: Option<Result<Key>>,
}

pub(crate) async fn workload(world: &World) {
    let (puts, drains, updates, progress) = Default::default();
    let (queue, done) =
        (Queue { world, puts, drains, updates, progress }, CancellationToken::new());
    let clients = [world.client().await, world.client().await];
    let producing = async {
        let producers = join_all(clients.iter().map(|client| queue.produce(client)));
        let catching_up = async {
            world.calm().await;
            world.recover_delivery(queue.catch_up(&world.inspector().await)).await;
        };
        join4(producers, queue.drain(&clients[0]), replay_keys(world), catching_up).await;
        done.cancel();
    };
    let watch = |number: usize| done.run_until_cancelled(queue.watch(number, &clients[number]));
    join(producing, join(watch(0), watch(1))).await;
    queue.check().await;
}

/// Sends what Oxia may: old keys, empty ones, and keys that are never stored.
async fn replay_keys(world: &World) {
    let mut rng = world.rng();
    while world.pause(&mut rng, 30_000).await {
        let key = |number| sequence::key(QUEUE.as_bytes(), number);
        let key = rng.choice([Vec::new(), key(1), key(5), key(NEVER_STORED)]).unwrap();
        world.note(format_args!("! announcing {:?}", String::from_utf8_lossy(&key)));
        for node in world.cluster().await.nodes() {
            node.open_calls(Method::GetSequenceUpdates).inject_sequence_keys([&key]);
        }
    }
}

impl Queue<'_> {
    async fn put(&self, client: &Client) -> Option<Key> {
        let (number, sent) = (self.puts.borrow().len(), self.world.now());
        self.puts.borrow_mut().push(Sent { applied: sent..=Duration::MAX, reply: None });
        let put = client.put(QUEUE, number.to_string()).partition_key(QUEUE).sequence([1]);
        let reply = put.await.map(|put| put.key);
        self.world.note(format_args!("put {number}: {reply:?}"));
        self.world.count("sequence puts");
        let booked = &mut self.puts.borrow_mut()[number];
        if reply.is_ok() {
            booked.applied = sent..=self.world.now();
        }
        booked.reply.insert(reply).clone().ok()
    }

    async fn produce(&self, client: &Client) {
        let mut rng = self.world.rng();
        let pace = rng.choice([4000, 20_000]).unwrap();
        while self.world.pause(&mut rng, pace).await {
            join_all((0..rng.choice([1, 1, 4]).unwrap()).map(|_| self.put(client))).await;
        }
    }

    async fn drain(&self, client: &Client) {
        let mut rng = self.world.rng();
        let drains = rng.u8(..3) == 0;
        while drains && self.world.pause(&mut rng, 30_000).await {
            let sent = self.world.now();
            let range = client.delete_range(format!("{QUEUE}-"), format!("{QUEUE}."));
            let reply = range.partition_key(QUEUE).await;
            self.world.note(format_args!("drained: {reply:?}"));
            match reply {
                Ok(()) => self.drains.borrow_mut().push(sent..=self.world.now()),
                Err(error) if error.may_have_applied() => {
                    self.drains.borrow_mut().push(sent..=Duration::MAX)
                }
                Err(_) => {}
            }
        }
    }

    async fn watch(&self, number: usize, client: &Client) {
        let mut rng = self.world.rng();
        let slowness = rng.choice([0, 10_000]).unwrap();
        let mut updates = loop {
            match client.sequence_updates(QUEUE, QUEUE).await {
                Ok(updates) => break updates,
                Err(_) => sleep(Duration::from_millis(500)).await,
            }
        };
        loop {
            let update = updates.try_next().await.unwrap().expect("the subscription stays open");
            self.world.note(format_args!("watcher {number}: {update:?}"));
            self.updates[number].borrow_mut().push((self.world.now(), update));
            self.progress.notify_waiters();
            self.world.pause(&mut rng, slowness).await;
        }
    }

    /// Puts keys until every subscriber has been told of the newest. A late put or drain can come
    /// between, so one may not do.
    async fn catch_up(&self, client: &Client) {
        loop {
            sleep(Duration::from_millis(200)).await;
            let sent = self.world.now();
            let Some(key) = self.put(client).await.map(SequenceUpdate::Key) else { continue };
            let has_it = |updates: &RefCell<Vec<(Duration, SequenceUpdate)>>| {
                updates.borrow().iter().any(|(at, update)| *at >= sent && *update == key)
            };
            let told = async {
                while !self.updates.iter().all(has_it) {
                    self.progress.notified().await;
                }
            };
            if timeout(Duration::from_secs(3), told).await.is_ok() {
                return;
            }
        }
    }

    /// The drains and erasures by their start: when the puts that each removes were applied.
    fn removals(&self) -> Vec<(Duration, RangeInclusive<Duration>)> {
        let drains = self.drains.borrow();
        let drains = drains.iter().map(|drain| (*drain.start(), Duration::ZERO..=*drain.end()));
        let upheavals = self.world.upheavals();
        let erasures = upheavals.iter().filter_map(|it| match it.kind {
            Change::Erase { since } => Some((it.at, since..=it.at)),
            _ => None,
        });
        let mut removals: Vec<_> = drains.chain(erasures).collect();
        removals.sort_by_key(|(start, _)| *start);
        removals
    }

    async fn check(&self) {
        let scan = self.world.inspector().await.range_scan().prefix(QUEUE).partition_key(QUEUE);
        let mut stored = BTreeMap::new();
        for record in scan.collect().await.unwrap() {
            let number: usize = str::from_utf8(&record.value).unwrap().parse().unwrap();
            assert_eq!(stored.insert(number, record.key), None, "put {number} was applied twice");
        }
        let (puts, removals) = (self.puts.borrow(), self.removals());
        let may_be_removed = |put: &Sent| {
            let (first, last) = (put.applied.start(), put.applied.end());
            removals.iter().any(|(_, span)| span.start() <= last && first <= span.end())
        };
        // The keys that are known to have been stored, and the puts that may have made others.
        let (mut known, mut untraced) = (Vec::new(), Vec::new());
        for (number, put) in puts.iter().enumerate() {
            let sent = *put.applied.start();
            match (put.reply.as_ref().expect("every put is answered"), stored.get(&number)) {
                (Ok(key), found) => {
                    assert!(found.is_none_or(|it| it == key), "put {number} was told another key");
                    assert!(found.is_some() || may_be_removed(put), "put {number} is not at {key}");
                    known.push((sent, key));
                }
                (Err(error), Some(key)) => {
                    assert!(error.may_have_applied(), "put {number} applied: {error}");
                    known.push((sent, key));
                }
                (Err(error), None) if error.may_have_applied() && may_be_removed(put) => {
                    untraced.push(sent)
                }
                (Err(_), None) => {}
            }
        }
        for updates in &self.updates {
            let updates = updates.borrow();
            let (mut last, mut causes, mut untraced) = (None, removals.iter(), untraced.iter());
            for (at, update) in updates.iter() {
                let SequenceUpdate::Key(key) = update else {
                    let has_cause = causes.next().is_some_and(|(start, _)| start <= at);
                    assert!(has_cause, "no removal of its own came before the restart at {at:?}");
                    last = None;
                    self.world.count("restarts");
                    continue;
                };
                assert!(last < Some(key), "{key} came after {last:?}");
                let was_stored = known.iter().any(|(sent, it)| sent <= at && *it == key)
                    || untraced.next().is_some_and(|sent| sent <= at);
                assert!(was_stored, "{key} was never stored");
                last = Some(key);
                self.world.count("sequence keys");
            }
        }
    }
}
