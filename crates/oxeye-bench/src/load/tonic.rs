//! Bare tonic calls on a `Channel`: whole batches, and no routing, futures, timeouts or retries.

use std::fmt::Debug;
use std::time::Instant;

use bytes::Bytes;
use futures_util::Stream;
use http::uri::PathAndQuery;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::method::{Method, NAMESPACE_HEADER, SHARD_HEADER};
use prost::Message;
use tokio::sync::mpsc;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use super::{BATCH, KEYS, Options, SHARDS, VALUE, Workload, count, measure, or_exit};
use crate::Result;

/// A read or a write request. The two have the same numbers for the fields that are used here, and
/// no others are declared, so that they cost nothing.
#[derive(Message)]
struct Batch<T: Message + Default + Debug> {
    #[prost(int64, optional, tag = 1)]
    shard: Option<i64>,
    #[prost(message, repeated, tag = 2)]
    operations: Vec<T>,
}

#[derive(Message)]
struct Get {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bool, tag = 2)]
    include_value: bool,
}

#[derive(Message)]
struct Put {
    #[prost(bytes = "bytes", tag = 1)]
    key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

#[derive(Message)]
struct Replies {
    #[prost(message, repeated, tag = 1)]
    replies: Vec<oxeye_proto::messages::GetResponse>,
}

#[derive(Clone)]
struct Shard {
    id: i64,
    keys: Vec<Bytes>,
    channel: Channel,
}

pub(crate) async fn run(
    Options { address, workload, outstanding, seconds }: Options,
) -> Result<()> {
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    let mut shards = Vec::new();
    for index in 0..SHARDS {
        let hashes = HashRange::of_shard(index, SHARDS);
        let keys = KEYS.iter().filter(|key| hashes.contains(key_hash(key.as_bytes())));
        let keys = keys.map(|key| Bytes::from_static(key.as_bytes())).collect();
        let shard = Shard { id: index.into(), keys, channel: channel.clone() };
        shard.write(std::iter::once(shard.keys.clone())).await?;
        shards.push(shard);
    }
    let size = outstanding.clamp(1, BATCH);
    for shard in shards.into_iter().cycle().take(outstanding / size) {
        tokio::spawn(async move {
            let batches = std::iter::repeat_with(|| {
                (0..size).map(|_| shard.keys[fastrand::usize(..shard.keys.len())].clone()).collect()
            });
            or_exit(match workload {
                Workload::Read => shard.read(batches).await,
                Workload::Write => shard.write(batches).await,
                _ => Err("bare tonic only reads or writes".into()),
            });
        });
    }
    measure(seconds).await
}

/// Returns when the response's headers come, which can be only with its first message.
pub(super) async fn call<R: Message + Default + 'static>(
    (channel, shard): (&Channel, i64),
    method: Method,
    requests: impl Stream<Item: Message + 'static> + Send + 'static,
) -> Result<Streaming<R>> {
    let mut request = Request::new(requests);
    if method == Method::WriteStream {
        request.metadata_mut().insert(SHARD_HEADER, shard.into());
        request.metadata_mut().insert(NAMESPACE_HEADER, "default".parse()?);
    }
    let mut grpc = Grpc::new(channel.clone());
    grpc.ready().await?;
    let path = PathAndQuery::from_static(method.path());
    Ok(grpc.streaming(request, path, ProstCodec::default()).await?.into_inner())
}

impl Shard {
    async fn read(&self, batches: impl Iterator<Item = Vec<Bytes>>) -> Result<()> {
        for keys in batches {
            let start = Instant::now();
            let operations = keys.into_iter().map(|key| Get { key, include_value: true }).collect();
            let batch = futures_util::stream::iter([Batch { shard: Some(self.id), operations }]);
            let mut replies = call((&self.channel, self.id), Method::Read, batch).await?;
            while let Some(replies) = replies.message().await? {
                count_replies(&replies, start)?;
            }
        }
        Ok(())
    }

    /// All batches go on one stream, each after the reply to the last.
    async fn write(&self, mut batches: impl Iterator<Item = Vec<Bytes>>) -> Result<()> {
        let (sender, mut receiver) = mpsc::channel(1);
        let mut send_next = || {
            let start = Instant::now();
            let operations =
                batches.next()?.into_iter().map(|key| Put { key, value: VALUE }).collect();
            sender.try_send(Batch { shard: Some(self.id), operations }).ok().map(|()| start)
        };
        // The call has no headers before its first reply.
        let mut sent = send_next();
        let requests = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
        let mut replies = call((&self.channel, self.id), Method::WriteStream, requests).await?;
        while let Some(start) = sent {
            count_replies(&replies.message().await?.ok_or("the write stream ended")?, start)?;
            sent = send_next();
        }
        Ok(())
    }
}

fn count_replies(Replies { replies }: &Replies, start: Instant) -> Result<()> {
    if replies.iter().any(|reply| reply.status != 0) {
        return Err("an operation failed".into());
    }
    count(replies.len() as u64, Some(start.elapsed()));
    Ok(())
}
