//! What the tests of several recipes need.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::try_join_all;
use oxeye::{Change, Changes, Client, Key, LockGuard, Mirror, Record, Result, Snapshot};
use oxeye_proto::messages::WriteRequest;
use oxeye_testkit::internal::{CallsExt, RawClient};
use oxeye_testkit::{Code, Method};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::support::{Stage, millis, seconds};

/// Longer than any wait of a test that passes.
const PATIENCE: Duration = seconds(90);

pub(crate) async fn soon<F: IntoFuture>(future: F) -> F::Output {
    timeout(PATIENCE, future).await.expect("it did not happen in time")
}

/// Puts `count` records that start with `prefix`.
pub(crate) async fn fill(client: &Client, prefix: &str, count: usize, value: &[u8]) {
    let put = |n| client.put(format!("{prefix}{n:04}"), value).into_future();
    try_join_all((0..count).map(put)).await.unwrap();
}

pub(crate) fn keys(snapshot: &Snapshot) -> Vec<Key> {
    snapshot.iter().map(|record| record.key.clone()).collect()
}

/// Waits until the mirror has the store's records, with their versions and shards.
pub(crate) async fn assert_converges(mirror: &Mirror, client: &Client, prefix: &str) {
    let stored = client.range_scan().prefix(prefix).collect().await.unwrap();
    let _ = timeout(PATIENCE, mirror.wait_until(|now| now.iter().eq(&stored))).await;
    assert_eq!(mirror.snapshot().unwrap().iter().cloned().collect::<Vec<_>>(), stored);
}

/// The next change, as `key=value` or `-key`.
pub(crate) async fn next_change(changes: &mut Changes) -> String {
    match soon(changes.try_next()).await.unwrap().unwrap() {
        Change::Put(record) => format!("{}={}", record.key, record.value),
        other => format!("-{}", other.record().key),
    }
}

/// The partition key of a lock's records, and what their keys start with.
pub(crate) fn queue_of(name: &str) -> String {
    format!("/oxeye/lock/v1/{name}/entry")
}

/// The claims on every lock and election.
pub(crate) async fn claims(client: &Client) -> Vec<Record> {
    let mut records = client.range_scan().prefix("/oxeye/").collect().await.unwrap();
    records.retain(|record| record.version.is_ephemeral() && !record.value.is_empty());
    records
}

pub(crate) async fn await_claims(client: &Client, count: usize) {
    soon(async {
        let mut pause = millis(10);
        while claims(client).await.len() != count {
            sleep(pause).await;
            pause = pause * 5 / 4;
        }
    })
    .await;
}

/// Starts waiting for a lock, and returns once the store has `count` claims.
pub(crate) async fn wait_in_line(
    client: &Client,
    name: &str,
    count: usize,
) -> JoinHandle<Result<LockGuard>> {
    let waiter = tokio::spawn(client.lock(name).into_future());
    await_claims(client, count).await;
    waiter
}

pub(crate) async fn acquired(waiter: JoinHandle<Result<LockGuard>>) -> LockGuard {
    soon(waiter).await.unwrap().unwrap()
}

/// Fails the next write that has a value which starts with `start`, so that its sender cannot know
/// the outcome. The server does not see it until the test delivers it.
pub(crate) struct Intercepted(mpsc::UnboundedReceiver<WriteRequest>);

impl Intercepted {
    pub(crate) fn next(stage: &Stage, start: &'static str) -> Self {
        let (keep, kept) = mpsc::unbounded_channel();
        let keep = Mutex::new(Some(keep));
        stage.proxy.calls(Method::WriteStream).screen(move |request: WriteRequest| {
            request.puts.iter().find(|put| put.value.starts_with(start.as_bytes()))?;
            keep.lock().unwrap().take()?.send(request).unwrap();
            Some(Code::Unavailable.into())
        });
        Self(kept)
    }

    pub(crate) async fn deliver(&mut self, stage: &Stage) {
        let late = WriteRequest { shard: Some(0), ..soon(self.0.recv()).await.unwrap() };
        let raw = RawClient::connect(&stage.network, stage.server.address()).await.unwrap();
        raw.write(&late).await.unwrap();
    }
}
