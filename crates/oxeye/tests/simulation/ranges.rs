//! Batches that mix puts, deletes and range deletes in any order, and a consumer that applies events.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join;
use oxeye::{Client, Event, Key};
use oxeye_testkit::internal::RawClient;
use oxeye_testkit::internal::proto::messages::{
    DeleteRangeRequest, DeleteRequest, PutRequest, WriteRequest,
};
use oxeye_testkit::{KeyOrder, Protocol};
use tokio::time::sleep;

use crate::faults::Fault;
use crate::runner::explore;
use crate::world::{Change, Upheaval, World};

const PARTITION: &str = "ranges";

/// A split gives a range delete to one child only, so its replay does not add up to any state.
#[test]
fn applying_events_in_order_gives_the_state_of_the_store() {
    explore(50, &Fault::all_but(&[Fault::BusySplit, Fault::IdleSplit]), workload);
}

async fn workload(world: &World) {
    let (client, held) = (world.client().await, RefCell::new(None));
    let converge = async {
        let inspector = world.inspector().await;
        // The last write tells a consumer that is equal by chance from one that has caught up.
        inspector.put("~", "").partition_key(PARTITION).await.unwrap();
        let stored = Some(list(&inspector).await);
        world.note(format_args!("stored: {stored:?}"));
        while *held.borrow() != stored {
            sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::select! {
        biased;
        () = consume(world, &client, &held) => {}
        _ = join(write(world), world.recover("the store's state", converge)) => {}
    }
}

async fn list(inspector: &Client) -> BTreeSet<Key> {
    inspector.list().partition_key(PARTITION).collect().await.unwrap().into_iter().collect()
}

/// Keys are letters and ranges start between them, since Oxia keeps one entry for each key or start.
async fn write(world: &World) {
    let mut rng = world.rng();
    // Under the natural order v0.17.1 rejects an empty end, and under the other it deletes nothing.
    let may_be_open = world.protocol == Protocol::Newer || world.key_order != KeyOrder::Natural;
    while world.pause(&mut rng, 3000).await {
        let cluster = world.cluster().await;
        let mut batch = WriteRequest { shard: cluster.shard_of(PARTITION), ..Default::default() };
        for op_index in 0..rng.u32(1..6) {
            let key = rng.char('a'..='f').to_string();
            match rng.u8(..5) {
                0 => batch.deletes.push(DeleteRequest {
                    key: key.into(),
                    op_index,
                    ..Default::default()
                }),
                1 => {
                    let is_open = may_be_open && rng.u8(..4) == 0;
                    let end = if is_open { String::new() } else { rng.char('a'..='g').to_string() };
                    let (start_inclusive, end_exclusive) =
                        (format!("{key}{op_index}").into(), end.into());
                    batch.delete_ranges.push(DeleteRangeRequest {
                        start_inclusive,
                        end_exclusive,
                        op_index,
                    })
                }
                _ => {
                    batch.puts.push(PutRequest { key: key.into(), op_index, ..Default::default() })
                }
            }
        }
        let raw = RawClient::connect(cluster.network(), cluster.store_address()).await.unwrap();
        raw.write(&batch).await.unwrap();
        world.count("batches");
    }
}

async fn consume(world: &World, client: &Client, held: &RefCell<Option<BTreeSet<Key>>>) {
    let read_at = Cell::new(Duration::ZERO);
    let read_again = async || {
        read_at.set(world.now());
        let inspector = world.inspector().await;
        let keys = list(&inspector).await;
        inspector.close().await;
        held.replace(Some(keys));
    };
    let mut rng = world.rng();
    let slowness = rng.choice([0, 10_000]).unwrap();
    let mut events = loop {
        match client.notifications().partition_key(PARTITION).await {
            Ok(events) => break events,
            Err(_) => sleep(Duration::from_millis(500)).await,
        }
    };
    read_again().await;
    loop {
        let batch = events.next_batch().await.unwrap().expect("the subscription stays open");
        // A read can have seen writes that are then erased before the subscription reaches them.
        let erases_read = |it: &Upheaval| matches!(it.kind, Change::Erase { since } if (since..=it.at).contains(&read_at.get()));
        let is_erased = world.upheavals().iter().any(erases_read);
        if is_erased && !batch.iter().any(|event| matches!(event, Event::Gap { .. })) {
            read_again().await;
        }
        for event in batch {
            world.note(format_args!("{event:?}"));
            world.count("events");
            if let Event::Gap { .. } = event {
                world.count("gaps");
                read_again().await;
            }
            let mut held = held.borrow_mut();
            let keys = held.as_mut().unwrap();
            match event {
                Event::Created { key, .. } | Event::Modified { key, .. } => drop(keys.insert(key)),
                Event::Deleted { key, .. } => drop(keys.remove(&key)),
                Event::RangeDeleted { start, end, .. } => {
                    keys.retain(|key| *key < start || (!end.is_empty() && *key >= end))
                }
                _ => {}
            }
        }
        world.pause(&mut rng, slowness).await;
    }
}
