//! The load that servers are compared under. Every reply is checked, and a wrong one ends the benchmark.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::stream;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::messages::{GetRequest, PutRequest, ReadRequest, ReadResponse};
use oxeye_proto::messages::{WriteRequest, WriteResponse};
use oxeye_proto::method::Method;
use tokio::sync::mpsc;
use tonic::transport::{Channel, Endpoint};

use super::tonic::call;
use super::{BATCH, SHARDS, key};
use crate::Result;

const VALUE_BYTES: usize = 64;
/// Batches in flight on each shard.
const WINDOW: usize = 4;
const LONE_SAMPLES: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Write,
    Read,
}

pub(crate) struct Load {
    channel: Channel,
    /// Each shard's id and keys.
    shards: Vec<(i64, Vec<Bytes>)>,
}

pub(crate) async fn first_put(address: &str) -> Result<Channel> {
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    write((&channel, 0), 1, [puts([Bytes::from("first")].iter())].into_iter()).await?;
    Ok(channel)
}

impl Load {
    pub(crate) fn new(channel: Channel, keys: u32) -> Self {
        let shards = (0..SHARDS).map(|shard| {
            let all = (0..keys).map(|number| Bytes::from(key(number)));
            let range = HashRange::of_shard(shard, SHARDS);
            (shard.into(), all.filter(|key| range.contains(key_hash(key))).collect())
        });
        Self { channel, shards: shards.collect() }
    }

    /// Writes every key once.
    pub(crate) async fn fill(&self) -> Result<()> {
        let fills = self.shards.iter().map(|(shard, keys)| {
            write((&self.channel, *shard), WINDOW, keys.chunks(BATCH).map(|keys| puts(keys.iter())))
        });
        try_join_all(fills).await.map(drop)
    }

    /// Keeps every shard's window full for `time`. Returns the operations done and the time taken.
    pub(crate) async fn saturate(&self, kind: Kind, time: Duration) -> Result<(usize, Duration)> {
        let start = Instant::now();
        let turns = || std::iter::repeat(()).take_while(move |()| start.elapsed() < time);
        let loads = self.shards.iter().map(async |(shard, keys)| {
            if kind == Kind::Write {
                let requests = turns().map(|()| puts(sample(keys, BATCH)));
                return write((&self.channel, *shard), WINDOW, requests).await;
            }
            let readers = (0..WINDOW).map(async |_| -> Result<usize> {
                let mut done = 0;
                for () in turns() {
                    done += self.gets(*shard, sample(keys, BATCH)).await?;
                }
                Ok(done)
            });
            Ok(try_join_all(readers).await?.into_iter().sum())
        });
        Ok((try_join_all(loads).await?.into_iter().sum(), start.elapsed()))
    }

    /// The median time of an operation with nothing else in flight.
    pub(crate) async fn lone(&self, kind: Kind) -> Result<Duration> {
        let (shard, keys) = &self.shards[0];
        let mut starts = Vec::new();
        let turns = std::iter::repeat_with(|| starts.push(Instant::now())).take(LONE_SAMPLES + 1);
        if kind == Kind::Write {
            write((&self.channel, *shard), 1, turns.map(|()| puts(sample(keys, 1)))).await?;
        } else {
            for () in turns {
                self.gets(*shard, sample(keys, 1)).await?;
            }
        }
        let mut times: Vec<_> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
        times.sort();
        Ok(times[LONE_SAMPLES / 2])
    }

    async fn gets(&self, shard: i64, keys: impl Iterator<Item = &Bytes>) -> Result<usize> {
        let get = |key: &Bytes| GetRequest {
            key: key.clone(),
            include_value: true,
            ..Default::default()
        };
        let request =
            stream::iter([ReadRequest { shard: Some(shard), gets: keys.map(get).collect() }]);
        let mut replies =
            call::<ReadResponse>((&self.channel, shard), Method::Read, request).await?;
        let mut found = Vec::new();
        while let Some(mut reply) = replies.message().await? {
            found.append(&mut reply.gets);
        }
        let is_whole = found.iter().all(|get| get.value().len() == VALUE_BYTES);
        if is_whole { Ok(found.len()) } else { Err("a get missed".into()) }
    }
}

fn sample(keys: &[Bytes], count: usize) -> impl Iterator<Item = &Bytes> {
    (0..count).map(|_| &keys[fastrand::usize(..keys.len())])
}

fn puts<'a>(keys: impl Iterator<Item = &'a Bytes>) -> WriteRequest {
    let put = |key: &Bytes| {
        let mut value = vec![0; VALUE_BYTES];
        fastrand::fill(&mut value);
        PutRequest { key: key.clone(), value: value.into(), ..Default::default() }
    };
    WriteRequest { puts: keys.map(put).collect(), ..Default::default() }
}

/// Sends `requests` on one stream, with up to `window` of them unanswered, and counts the puts.
async fn write(
    shard: (&Channel, i64),
    window: usize,
    mut requests: impl Iterator<Item = WriteRequest>,
) -> Result<usize> {
    let (sender, mut receiver) = mpsc::channel(window);
    let mut send =
        |count| requests.by_ref().take(count).filter_map(|it| sender.try_send(it).ok()).count();
    let (mut in_flight, mut done) = (send(window), 0);
    let requests = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    let mut replies = call::<WriteResponse>(shard, Method::WriteStream, requests).await?;
    while in_flight > 0 {
        let reply = replies.message().await?.ok_or("the write stream ended")?;
        if reply.puts.iter().any(|put| put.version.is_none()) {
            return Err("a put failed".into());
        }
        done += reply.puts.len();
        in_flight = in_flight - 1 + send(1);
    }
    Ok(done)
}
