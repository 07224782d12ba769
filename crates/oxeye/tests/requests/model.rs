//! Reads over several shards give what one sorted list of the records would.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use oxeye::{Client, Get, Key, KeyOrder, Scan};
use oxeye_testkit::internal::proto::internal::index_entry;
use oxeye_testkit::internal::proto::order::KeyOrder::Hierarchical;
use oxeye_testkit::internal::proto::order::level;
use oxeye_testkit::run;

use crate::common::{ORDERS, stage_in};

const PATHS: &[&[u8]] = &[b"a", b"b", b"/", b"/", b"//", b"0", b".", b"-", b"\xc3\xa9", b"\xfe"];
const NAMES: &[&[u8]] = &[b"a", b"b", b"0", b"\xc3\xa9"];
/// Oxia stores a key that goes on with a zero byte before the key itself.
const PAIRS: &[&[u8]] = &[b"a", b"b", b"\0", b"\0", b"/"];
/// Neighbours, so that a read that runs off the end of one index would meet another.
const INDEXES: [(&str, &[&[u8]]); 4] =
    [("i", NAMES), ("i0", NAMES), ("pairs", PAIRS), ("paths", PATHS)];

fn word(rng: &mut fastrand::Rng, pieces: &[&[u8]], most: usize) -> Vec<u8> {
    (0..rng.usize(..=most)).flat_map(|_| pieces[rng.usize(..pieces.len())]).copied().collect()
}

/// A key or a secondary key, with the primary key that it leads to.
type Entry = (Key, Key);

struct Model {
    order: KeyOrder,
    /// The sorted entries of each index, and under `None` the records themselves.
    entries: BTreeMap<Option<&'static str>, Vec<Entry>>,
}

impl Model {
    /// Stores random records, each with its own key as its value.
    async fn fill(client: &Client, order: KeyOrder, rng: &mut fastrand::Rng) -> Self {
        let mut keys: Vec<Key> = (0..250).map(|_| word(rng, PATHS, 6).into()).collect();
        keys.push("a/".repeat(40).into());
        keys.sort_by(|a, b| order.compare(a, b));
        keys.dedup();
        let mut entries = BTreeMap::<_, Vec<Entry>>::new();
        let puts = keys.iter().map(|key| {
            entries.entry(None).or_default().push((key.clone(), key.clone()));
            let mut put = client.put(key, key);
            for (name, pieces) in INDEXES {
                let secondary = Key::from(word(rng, pieces, 3));
                if !key.is_empty() && !secondary.is_empty() && rng.bool() {
                    put = put.index(name, &secondary);
                    entries.entry(Some(name)).or_default().push((secondary, key.clone()));
                }
            }
            put.into_future()
        });
        try_join_all(puts).await.unwrap();
        for (name, _) in INDEXES {
            let place = |(secondary, key): &Entry| index_entry(name.as_bytes(), secondary, key);
            entries.get_mut(&Some(name)).unwrap().sort_by(|a, b| order.compare(place(a), place(b)));
        }
        Self { order, entries }
    }

    async fn check_gets(&self, client: &Client, index: Option<&'static str>, key: &[u8]) {
        let place = |key: &[u8]| place(key, index);
        let mut entries = self.entries[&index].clone();
        entries.sort_by(|a, b| self.order.compare(place(&a.0), place(&b.0)));
        let compare = |own: &Key| self.order.compare(place(own), place(key));
        let below = entries.partition_point(|(own, _)| compare(own).is_lt());
        let through = entries.partition_point(|(own, _)| compare(own).is_le());
        let (equal, lower) = (entries[below..through].first(), entries[..below].last());
        type Compare = fn(Get) -> Get;
        let cases: [(_, Compare, _); 5] = [
            ("equal", |get| get, equal),
            ("floor", Get::floor, equal.or(lower)),
            ("ceiling", Get::ceiling, entries.get(below)),
            ("lower", Get::lower, lower),
            ("higher", Get::higher, entries.get(through)),
        ];
        for (name, compare, expected) in cases {
            let get = index.into_iter().fold(compare(client.get(key)), Get::index);
            let found = get.await.unwrap().map(entry);
            let key = Key::from(key);
            assert_eq!(
                found.as_ref(),
                expected,
                "{name} of {key:?} in {index:?}, {:?}",
                self.order
            );
        }
    }

    async fn check_scans(&self, client: &Client, index: Option<&'static str>, wish: &Wish) {
        let selected =
            self.entries[&index].iter().filter(|(key, _)| wish.keeps(key, index, self.order));
        let expected: Vec<_> = selected.cloned().collect();
        let records = wish.on(client.range_scan(), index).collect().await.unwrap();
        let found: Vec<_> = records.into_iter().map(entry).collect();
        assert_eq!(found, expected, "{wish:?} in {index:?}, {:?}", self.order);
        let keys = wish.on(client.list(), index).collect().await.unwrap();
        assert!(keys.iter().eq(expected.iter().map(|(_, key)| key)), "{wish:?}: {keys:?}");
    }
}

/// A key that sorts where `key` does. In a secondary key, every slash counts.
fn place(key: &[u8], index: Option<&str>) -> Vec<u8> {
    [key, if index.is_some() { b"\0" } else { b"" }].concat()
}

fn entry(record: oxeye::Record) -> Entry {
    assert_eq!(record.value, record.key);
    (record.index_key.unwrap_or(record.key.clone()), record.key)
}

#[derive(Debug, Default)]
struct Wish {
    start: Key,
    end: Key,
    prefix: Key,
    children: bool,
    only: Option<Key>,
}

impl Wish {
    fn random(rng: &mut fastrand::Rng, pieces: &[&[u8]]) -> Self {
        let (ranged, children) = (rng.bool(), rng.u8(..4) == 0);
        let mut bound = || Key::from(word(rng, pieces, if ranged { 4 } else { 0 }));
        let (start, end) = (bound(), bound());
        let slash = if children { &b"/"[..] } else { b"" };
        Self {
            start,
            end,
            prefix: [&word(rng, pieces, 2), slash].concat().into(),
            children,
            only: None,
        }
    }

    fn keeps(&self, key: &[u8], index: Option<&str>, order: KeyOrder) -> bool {
        let own_level = level(&place(key, index));
        let raised = |key: &[u8]| Hierarchical.encode(key).split_off(2);
        let compare = |bound: &Key| match order {
            KeyOrder::Natural => key.cmp(bound),
            _ => (own_level, raised(key)).cmp(&(level(bound), raised(bound))),
        };
        let is_child = |rest: &[u8]| !rest.is_empty() && !rest.contains(&b'/');
        key.strip_prefix(&*self.prefix).is_some_and(|rest| !self.children || is_child(rest))
            && self.only.as_ref().is_none_or(|only| only == key)
            && compare(&self.start).is_ge()
            && (self.end.is_empty() || compare(&self.end).is_lt())
    }

    fn on<T: oxeye::Row>(&self, scan: Scan<T>, index: Option<&str>) -> Scan<T> {
        let scan = index.into_iter().fold(scan.range(&self.start, &self.end), Scan::index);
        let scan = self.only.iter().fold(scan, Scan::secondary_key);
        if self.children { scan.children(&self.prefix) } else { scan.prefix(&self.prefix) }
    }
}

fn with_model(check: impl AsyncFn(&Client, &mut Model, &mut fastrand::Rng)) {
    run(async |network| {
        for (order, shards) in ORDERS.into_iter().flat_map(|order| [(order, 1), (order, 4)]) {
            let stage = stage_in(&network, shards, order).await;
            let (client, rng) =
                (stage.direct().await, &mut fastrand::Rng::with_seed(shards.into()));
            assert_eq!(client.key_order().await.unwrap(), order);
            check(&client, &mut Model::fill(&client, order, rng).await, rng).await;
        }
    });
}

#[test]
fn the_five_comparisons_find_the_nearest_key_of_all_shards() {
    with_model(async |client, model, rng| {
        model.check_gets(client, None, b"").await;
        for _ in 0..25 {
            model.check_gets(client, None, &word(rng, PATHS, 4)).await;
        }
    });
}

#[test]
fn index_gets_find_the_nearest_entry_of_all_shards_and_stay_in_their_index() {
    with_model(async |client, model, rng| {
        for (name, pieces) in INDEXES {
            for key in ["", "!", "b", "ab", "ééé", "/", "//", "a/", "a\0", "a\x01", "z/z/z/z/z/z/z"]
            {
                model.check_gets(client, Some(name), key.as_bytes()).await;
            }
            for _ in 0..16 {
                model.check_gets(client, Some(name), &word(rng, pieces, 4)).await;
            }
        }
    });
}

#[test]
fn ranges_prefixes_and_children_come_whole_and_in_order() {
    with_model(async |client, model, rng| {
        model.check_scans(client, None, &Wish::default()).await;
        model.check_scans(client, None, &Wish { prefix: "a/a/".into(), ..Wish::default() }).await;
        for _ in 0..16 {
            model.check_scans(client, None, &Wish::random(rng, PATHS)).await;
        }
    });
}

#[test]
fn index_scans_come_whole_and_in_the_order_of_their_secondary_keys() {
    with_model(async |client, model, rng| {
        for (name, pieces) in INDEXES {
            model.check_scans(client, Some(name), &Wish::default()).await;
            for _ in 0..8 {
                model.check_scans(client, Some(name), &Wish::random(rng, pieces)).await;
                let [start, end] = [(); 2].map(|()| Key::from(word(rng, pieces, 3)));
                let just_past = [&start[..], b"\0"].concat().into();
                for wish in [
                    Wish { only: Some(start.clone()), ..Wish::default() },
                    Wish { start: start.clone(), end: just_past, ..Wish::default() },
                    Wish { start, end, ..Wish::default() },
                ] {
                    model.check_scans(client, Some(name), &wish).await;
                }
            }
        }
    });
}

#[test]
fn a_range_delete_removes_its_range_from_every_shard_and_index() {
    with_model(async |client, model, _| {
        for (start, end) in [("b", "a"), ("a/", "a//"), ("", "0"), ("b", "/a")] {
            client.delete_range(start, end).await.unwrap();
            let range = Wish { start: start.into(), end: end.into(), ..Wish::default() };
            for entries in model.entries.values_mut() {
                entries.retain(|(_, key)| !range.keeps(key, None, model.order));
            }
            model.check_scans(client, None, &Wish::default()).await;
        }
        model.check_scans(client, Some("i"), &Wish::default()).await;
    });
}
