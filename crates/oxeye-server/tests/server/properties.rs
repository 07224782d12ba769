//! Seeded random requests get the model's answers. `OXEYE_SEEDS` sets how many seeds are run.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use fastrand::Rng;
use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_proto::order;
use oxeye_server::{KeyOrder, Server};
use tonic::Code;

use crate::files::tables;
use crate::model::Model;
use crate::support::*;
use crate::wire::Wire;

const STEPS: usize = 600;
const PIECES: [&[u8]; 9] = [b"a", b"b", b"/", b"//", b"-", b"%", b"\0", b"\xFE", "é".as_bytes()];

struct Run {
    random: Rng,
    keys: Vec<Bytes>,
    model: Model,
    place: String,
}

impl Run {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.random.choice(choices).unwrap().clone()
    }

    fn key(&mut self) -> Bytes {
        if self.keys.len() < 10 || self.one_in(40) {
            let pieces: Vec<_> = (0..self.random.usize(1..5)).map(|_| self.pick(&PIECES)).collect();
            self.keys.push(pieces.concat().into());
        }
        self.random.choice(&self.keys).unwrap().clone()
    }

    fn bound(&mut self) -> Bytes {
        [&self.key()[..], self.pick(&[&b""[..], b"", b"/", b"//", b"\xFF"])].concat().into()
    }

    fn index(&mut self) -> &'static str {
        self.pick(&["i", "i2", "j"])
    }

    fn secondary(&mut self) -> &'static str {
        self.pick(&["", "k", "k!", "kk", "m", "é"])
    }

    fn session(&mut self) -> i64 {
        let live = self.random.choice(self.model.sessions.iter().copied());
        live.filter(|_| !self.one_in(6)).unwrap_or(3)
    }

    fn condition(&mut self, key: &[u8]) -> Option<i64> {
        let id = self.model.records.get(key).map_or(0, |(version, _)| version.version_id);
        self.pick(&[None, None, None, None, Some(-1), Some(id), Some(id + 1)])
    }

    fn put(&mut self) -> PutRequest {
        let mut put = put(
            self.key(),
            vec![self.random.u8(..); self.pick(&[0, 1, 1, 20, 20, 900, 900, 5000])],
        );
        put.expected_version_id = self.condition(&put.key);
        if self.one_in(7) {
            put = sequential(self.pick(&["q", "/q/"]), self.random.u64(..12));
        }
        put.session_id = self.one_in(4).then(|| self.session());
        while self.one_in(3) {
            put = indexed(put, self.index(), self.secondary());
        }
        put
    }

    async fn write(&mut self, wire: &Wire) {
        let mut request = puts((0..self.random.usize(..5)).map(|_| self.put()));
        while self.one_in(4) {
            let key = self.key();
            request
                .deletes
                .push(DeleteRequest { expected_version_id: self.condition(&key), ..delete(key) });
        }
        request
            .delete_ranges
            .extend(self.one_in(12).then(|| delete_range(self.bound(), self.bound())));
        let mut response = wire.write(&request).await.map_err(|status| status.code());
        response.iter_mut().flat_map(|it| &mut it.puts).for_each(|put| timeless(&mut put.version));
        assert_eq!(response, self.model.write(&request).ok_or(Code::Unknown), "{}", self.place);
    }

    async fn get(&mut self, wire: &Wire) {
        let comparison = self.random.i32(0..5).try_into().unwrap();
        let mut request = get(
            if comparison == KeyComparisonType::Equal { self.key() } else { self.bound() },
            comparison,
        );
        if self.one_in(3) {
            (request.key, request.secondary_index_name) =
                (bytes(self.secondary()), Some(bytes(self.index())));
        }
        let mut response = wire.read(0, vec![request.clone()]).await.unwrap().remove(0);
        timeless(&mut response.version);
        assert_eq!(response, self.model.get(&request), "{}: {request:?}", self.place);
    }

    async fn scan(&mut self, wire: &Wire, request: RangeRequest) {
        let (mut records, expected) = (wire.scan(request.clone()).await, self.model.scan(&request));
        records.iter_mut().for_each(|record| timeless(&mut record.version));
        assert_eq!(records, expected, "{}: {request:?}", self.place);
        let keys: Vec<_> = expected.into_iter().filter_map(|record| record.key).collect();
        assert_eq!(wire.list(request).await, keys, "{}", self.place);
    }

    async fn step(&mut self, wire: &Wire) {
        let (session, records) = (self.session(), range(self.bound(), self.bound()));
        let entries = index_range(self.index(), self.secondary(), self.secondary());
        match self.random.u32(..100) {
            0..50 => self.write(wire).await,
            50..75 => self.get(wire).await,
            75..83 => self.scan(wire, records).await,
            83..90 => self.scan(wire, entries).await,
            90..94 => {
                let id = wire.create_session(0, 300_000).await.unwrap();
                assert_eq!(id, self.model.create_session(), "{}", self.place);
            }
            94..97 => {
                let is_alive = wire.session(Method::KeepAlive, 0, session).await;
                assert_eq!(is_alive, self.model.sessions.contains(&session), "{}", self.place);
            }
            _ => {
                let closed = wire.session(Method::CloseSession, 0, session).await;
                assert_eq!(closed, self.model.close_session(session), "{}", self.place);
            }
        }
    }
}

fn timeless(version: &mut Option<Version>) {
    if let Some(version) = version {
        assert!(
            0 < version.created_timestamp
                && version.created_timestamp <= version.modified_timestamp
        );
        (version.created_timestamp, version.modified_timestamp) = (0, 0);
    }
}

async fn run(seed: u64, directory: Option<&Path>) {
    let key_order = ORDERS[seed as usize % 2];
    let builder = || {
        let builder = Server::builder()
            .features(V0_17_1)
            .shards(2)
            .key_order(key_order)
            .cache_size(TINY_CACHE);
        directory.into_iter().fold(builder, |builder, path| builder.data_dir(path))
    };
    let (keys, model) = (vec![Bytes::new()], Model::default());
    let mut run = Run { random: Rng::with_seed(seed), keys, model, place: String::new() };
    if key_order == KeyOrder::Natural {
        run.model.order = order::KeyOrder::Natural;
    }
    let (mut server, mut wire) = start(builder()).await;
    // No read of shard 0 may stray into its neighbour.
    let neighbour = WriteRequest { shard: Some(1), ..puts([indexed(put("a", ""), "i", "k")]) };
    wire.write(&neighbour).await.unwrap();
    for step in 0..STEPS {
        run.place = format!("seed {seed}, step {step}");
        run.step(&wire).await;
        if run.one_in(80) {
            if directory.is_some() {
                server.shutdown().await;
                server = builder().without_listener().start().await.unwrap();
            } else {
                server.control().restart();
            }
            wire = connect(&server).await;
            run.scan(&wire, range("", "")).await;
        }
    }
    run.scan(&wire, range("", "")).await;
    let mut events = wire.subscribe(0, Some(-1)).await;
    for expected in &run.model.batches {
        assert_eq!(
            &NotificationBatch { timestamp: 0, ..events.batch().await },
            expected,
            "seed {seed}"
        );
    }
    server.shutdown().await;
}

#[tokio::test]
async fn in_memory_the_server_answers_like_the_model_across_restarts() {
    for seed in 0..setting("OXEYE_SEEDS", 4) {
        run(seed, None).await;
    }
}

#[tokio::test]
async fn on_disk_the_server_answers_like_the_model_across_checkpoints_and_restarts() {
    for seed in 0..setting("OXEYE_SEEDS", 4) {
        let directory = tempfile::tempdir().unwrap();
        run(1000 + seed, Some(directory.path())).await;
        assert!(!tables(directory.path()).is_empty());
    }
}

/// Ranges of many keys are erased as a whole, which checkpoints, merges and the cache must follow.
#[tokio::test]
async fn large_range_deletes_hide_exactly_what_was_written_before_them() {
    for seed in 0..setting("OXEYE_SEEDS", 4) / 2 {
        let (directory, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
        let builder = || Server::builder().data_dir(directory.path()).cache_size(4 * TINY_CACHE);
        let (mut server, mut wire) = start(builder()).await;
        let (mut model, key) = (BTreeMap::new(), |number: u32| bytes(format!("{number:04}")));
        for step in 0..60_u8 {
            let keys: Vec<_> = (0..random.usize(1..700)).map(|_| key(random.u32(..1500))).collect();
            let mut request = puts(keys.iter().map(|key| put(key, [step])));
            model.extend(keys.into_iter().map(|key| (key, bytes([step]))));
            if random.bool() {
                let start = random.u32(..1500);
                let span = key(start)..key(start + random.u32(..900));
                model.retain(|key, _| !span.contains(key));
                request.delete_ranges.push(delete_range(span.start, span.end));
            }
            wire.write(&request).await.unwrap();
            if random.u8(..15) == 0 {
                server.shutdown().await;
                (server, wire) = start(builder()).await;
            }
            let records = wire.scan(range("", "")).await.into_iter();
            let found: BTreeMap<_, _> =
                records.map(|it| (it.key.unwrap(), it.value.unwrap())).collect();
            assert!(found == model, "seed {seed}, step {step}");
            for key in (0..20).map(|_| key(random.u32(..1500))) {
                let gets =
                    [KeyComparisonType::Equal, KeyComparisonType::Floor].map(|it| get(&key, it));
                let found = wire.read(0, gets.into()).await.unwrap();
                assert_eq!(found[0].value.as_ref(), model.get(&key), "seed {seed}, step {step}");
                assert_eq!(found[1].key.as_ref(), model.range(..=key).next_back().map(|it| it.0));
            }
        }
    }
}
