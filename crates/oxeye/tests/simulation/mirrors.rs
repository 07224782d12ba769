//! Writers of every kind, and mirrors that show only what was written, never go back unless the
//! store does, and equal it once the storm is over.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join, join_all};
use oxeye::{Change, Changes, Client, Key, Mirror, Record};
use tokio::time::{sleep, timeout};

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{self, World};

const PREFIX: &str = "/m/";
const KEYS: [&str; 8] = ["/m/", "/m/a", "/m/b", "/m/c", "/m/a/x", "/m/b/y/z", "/l/a", "/n/a"];

#[test]
fn a_mirror_and_its_changes_equal_the_store_once_faults_stop() {
    explore(50, Fault::ALL, workload);
}

/// What a reader of the changes has made of them.
type View = RefCell<BTreeMap<Key, Record>>;

/// Every put, by its value, which is its place here: its key, and when it was sent.
type Puts = RefCell<Vec<(&'static str, Duration)>>;

pub(crate) async fn workload(world: &World) {
    let puts = &Puts::default();
    let clients = [world.client().await, world.client().await];
    let writers = join_all(clients.iter().map(|client| write(world, client, puts)));
    // One mirror shares a writer's client, and opens at any time during the storm.
    let readers = [clients[0].clone(), world.client().await];
    let mirrors = join_all(readers.iter().zip([20_000, 0]).map(async |(client, delay)| {
        world.pause(&mut world.rng(), delay).await;
        follow(world, client, puts).await;
    }));
    join(writers, mirrors).await;
}

async fn write(world: &World, client: &Client, puts: &Puts) {
    let mut rng = world.rng();
    let pace = rng.choice([2000, 10_000]).unwrap();
    while world.pause(&mut rng, pace).await {
        let (key, end) = (rng.choice(KEYS).unwrap(), rng.choice(KEYS).unwrap());
        let partition = rng.choice([key, key, "p", "q"]).unwrap();
        let (value, kind) = (puts.borrow().len(), rng.u8(..10));
        if kind >= 3 {
            puts.borrow_mut().push((key, world.now()));
        }
        let put = client.put(key, value.to_string()).partition_key(partition);
        let outcome = match kind {
            0 => client.delete_range(key, end).await.map(|()| "range delete"),
            1..3 => client.delete(key).partition_key(partition).await.map(|_| "delete"),
            3 => put.ephemeral().await.map(|_| "ephemeral put"),
            _ => put.await.map(|_| "put"),
        };
        world.note(format_args!("{key} ({partition}, {end}, {value}): {outcome:?}"));
        world.count("writes");
    }
}

async fn follow(world: &World, client: &Client, puts: &Puts) {
    let mirror = loop {
        match client.mirror(PREFIX).await {
            Ok(mirror) => break mirror,
            Err(_) => sleep(Duration::from_millis(500)).await,
        }
    };
    let (first, changes) = mirror.changes().unwrap();
    let view = View::new(first.iter().map(|record| (record.key.clone(), record.clone())).collect());
    let mut audit = Audit { world, puts, seen: BTreeMap::new() };
    first.iter().for_each(|record| audit.put(record));
    let converges = async {
        world
            .recover_requests("a mirror to equal the store", converge(world, &mirror, &view, 1))
            .await;
        let stays = timeout(Duration::from_secs(60), converge(world, &mirror, &view, 3));
        stays.await.expect("a mirror follows late writes");
    };
    tokio::select! {
        biased;
        () = read(world, changes, &view, audit) => {}
        () = converges => {}
    }
}

async fn read(world: &World, mut changes: Changes, view: &View, mut audit: Audit<'_>) {
    let mut rng = world.rng();
    let slowness = rng.choice([0, 5000]).unwrap();
    loop {
        let change = changes.try_next().await.unwrap().expect("the mirror stays open");
        world.note(format_args!("{change:?}"));
        world.count("changes");
        let record = change.record().clone();
        match &change {
            Change::Put(record) => audit.put(record),
            _ => audit.delete(&record.key),
        }
        match change {
            Change::Put(_) => drop(view.borrow_mut().insert(record.key.clone(), record)),
            _ => assert!(view.borrow_mut().remove(&record.key).is_some(), "{record:?} is unknown"),
        }
        world.pause(&mut rng, slowness).await;
    }
}

/// Checks each record that a mirror shows.
struct Audit<'a> {
    world: &'a World,
    puts: &'a Puts,
    /// By key and shard, the last record that was shown, and whether the key has gone since.
    seen: BTreeMap<(Key, i64), (Record, bool)>,
}

impl Audit<'_> {
    fn put(&mut self, record: &Record) {
        let put = record.value.to_string().parse().ok();
        let put = put.and_then(|place: usize| self.puts.borrow().get(place).copied());
        let (key, sent) = put.unwrap_or_else(|| panic!("nobody has put {record:?}"));
        assert!(record.key == key && key.starts_with(PREFIX), "{record:?} was put to {key}");
        let place = (record.key.clone(), record.shard);
        let Some((last, was_gone)) = self.seen.insert(place, (record.clone(), false)) else {
            return;
        };
        let age = |record: &Record| (record.version.modified_ms, record.version.id);
        let goes_back = age(record) < age(&last) || (was_gone && record.value == last.value);
        let is_rewound =
            |it: &world::Upheaval| it.at >= sent && matches!(it.kind, world::Change::Erase { .. });
        let has_cause = self.world.upheavals().iter().any(is_rewound);
        assert!(!goes_back || has_cause, "{record:?} follows {last:?}; deleted: {was_gone}");
    }

    fn delete(&mut self, key: &Key) {
        self.seen.iter_mut().filter(|((of, _), _)| of == key).for_each(|(_, seen)| seen.1 = true);
    }
}

/// Waits until the mirror and the view equal the store so many `times` in a row.
async fn converge(world: &World, mirror: &Mirror, view: &View, times: u32) {
    let (inspector, mut equal) = (world.inspector().await, 0);
    while equal < times {
        sleep(Duration::from_millis(if equal == 0 { 500 } else { 2000 })).await;
        let mut records = inspector.range_scan().prefix(PREFIX).collect().await.unwrap();
        records.sort_by_key(|record| (record.version.modified_ms, record.shard));
        let stored: BTreeMap<_, _> = records.iter().map(|record| (&record.key, record)).collect();
        let (held, view) = (mirror.snapshot().unwrap(), view.borrow());
        let is_same =
            |seen: &Record, it: &Record| seen.version == it.version && seen.value == it.value;
        let is_equal = [held.len(), view.len()] == [stored.len(); 2]
            && stored.iter().all(|(&key, &record)| {
                held.get(key) == Some(record)
                    && view.get(key).is_some_and(|seen| is_same(seen, record))
            });
        if !is_equal {
            world.note(format_args!("held {:?}, stored {stored:?}", Vec::from_iter(&held)));
        }
        equal = if is_equal && mirror.status().is_live() { equal + 1 } else { 0 };
    }
}
