//! The task that sends one shard's gets, with a call for each batch.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use oxeye_proto::fields::{self, Field, Malformed};
use oxeye_proto::frame;
use oxeye_proto::method::Method;
use prost::encoding::int64;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::group::GetGroup;
use crate::cluster::{Cluster, Place};
use crate::requests::batching::{Job, Queue};
use crate::requests::reply::Delivery;
use crate::runtime::lock;
use crate::transport::Address;
use crate::types::{Error, ErrorKind, Result};

/// How often a slow call is looked at, to see whether anybody still waits for it.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// How a batch's call ended.
struct BatchOutcome {
    address: Address,
    unanswered: VecDeque<GetGroup>,
    /// There is none if it succeeded, or if the shard moved, a deadline passed or its callers left.
    error: Option<Error>,
}

pub(super) async fn run(mut queue: Queue<GetGroup>) {
    let cluster = queue.cluster.clone();
    let mut closing = std::pin::pin!(cluster.tasks.stop.cancelled());
    let mut in_flight = FuturesUnordered::new();
    loop {
        queue.collect();
        match queue.resolver.place() {
            _ if queue.is_empty() => {}
            Place::Leader(leader) => {
                while in_flight.len() < cluster.config.read_window
                    && !queue.is_resting()
                    && let Some(jobs) = cut(&mut queue)
                {
                    let moved = queue.resolver.moved();
                    in_flight.push(send(&cluster, leader.clone(), queue.shard(), jobs, moved));
                }
            }
            Place::Failed(error) => queue.fail_all(&error),
            Place::Replaced if in_flight.is_empty() => return queue.hand_over(),
            Place::Replaced | Place::Unknown => {}
        }
        let busy = !in_flight.is_empty();
        tokio::select! {
            biased;
            () = &mut closing => return queue.close(),
            Some(outcome) = in_flight.next() => settle(&mut queue, outcome),
            _ = queue.wait(busy) => {}
        }
    }
}

fn cut(queue: &mut Queue<GetGroup>) -> Option<VecDeque<GetGroup>> {
    let config = &queue.cluster.config;
    let (most, max_bytes) = (config.batch_operations, config.batch_bytes);
    let is_shared = !queue.front()?.alone;
    let first = queue.pop_if(|_| true)?;
    let internal = first.internal;
    let (mut gets, mut bytes, mut groups) =
        (first.gets.len(), first.gets.encoded.len(), VecDeque::from([first]));
    while is_shared
        && queue.front().is_some()
        && let Some(group) = queue.pop_if(|group| {
            !group.alone
                && group.internal == internal
                && gets + group.gets.len() <= most
                && bytes + group.gets.encoded.len() <= max_bytes
        })
    {
        (gets, bytes) = (gets + group.gets.len(), bytes + group.gets.encoded.len());
        groups.push_back(group);
    }
    Some(groups)
}

fn encode(shard: i64, groups: &VecDeque<GetGroup>) -> Bytes {
    frame::build(
        groups.iter().map(|group| group.gets.encoded.len()).sum::<usize>() + 12,
        |buffer| {
            int64::encode(1, &shard, buffer);
            groups.iter().for_each(|group| buffer.extend_from_slice(&group.gets.encoded));
        },
    )
}

async fn send(
    cluster: &Cluster,
    address: Address,
    shard: i64,
    groups: VecDeque<GetGroup>,
    moved: impl Future<Output = ()>,
) -> BatchOutcome {
    let deadline =
        groups.front().and_then(|group| group.ticket().deadline()).unwrap_or_else(Instant::now);
    let (request, gets) = (encode(shard, &groups), groups.iter().map(|it| it.gets.len()).sum());
    let flight = cluster.metrics.batch("read", shard, gets, request.len());
    let unanswered = Mutex::new(groups);
    let read = async {
        let mut call = cluster.pool.call(&address, Method::Read, request).await?;
        while let Some(message) = call.message().await? {
            let mut delivery = Delivery::new(message, shard);
            answer(&mut delivery, &mut lock(&unanswered)).map_err(Error::protocol)?;
        }
        let whole = lock(&unanswered).is_empty();
        if whole { Ok(()) } else { Err(Error::unavailable("a read ended early")) }
    };
    let unwanted = async {
        loop {
            sleep_until(deadline.min(Instant::now() + LOOK_EVERY)).await;
            let abandoned = lock(&unanswered).iter().all(Job::is_abandoned);
            if abandoned || Instant::now() >= deadline {
                return;
            }
        }
    };
    let error = tokio::select! {
        biased;
        result = read.instrument(flight.span.clone()) => {
            flight.finish(result.as_ref().err());
            result.err()
        }
        () = moved => None,
        () = unwanted => None,
    };
    BatchOutcome { address, unanswered: std::mem::take(&mut lock(&unanswered)), error }
}

/// Gives each item of a `ReadResponse` to the next get.
fn answer(delivery: &mut Delivery, groups: &mut VecDeque<GetGroup>) -> Result<(), Malformed> {
    let (whole, gets) = (delivery.answer.clone(), groups.iter().map(|it| it.gets.len()).sum());
    let mut items = Vec::with_capacity(gets);
    fields::each(&whole.message, |number, field| {
        if let (1, Field::Bytes(item)) = (number, field) {
            items.push(item);
        }
        if items.len() > gets { Err(Malformed) } else { Ok(()) }
    })?;
    let mut rest = &items[..];
    while let Some(group) = groups.front_mut().filter(|_| !rest.is_empty()) {
        let (own, later) = rest.split_at(group.gets.len().min(rest.len()));
        group.replies.answer(delivery, own);
        if groups.pop_front_if(|group| group.replies.len() == 0).is_none() {
            groups[0].gets.remove_first(own.len());
        }
        rest = later;
    }
    Ok(())
}

/// A gateway can deny a batch for one of its keys, so that alone says nothing about the others.
fn is_about_all(error: &Error) -> bool {
    error.was_turned_away() && error.kind() != ErrorKind::PermissionDenied
}

fn settle(queue: &mut Queue<GetGroup>, BatchOutcome { address, unanswered, error }: BatchOutcome) {
    if unanswered.is_empty() {
        return queue.succeeded();
    }
    let mut jobs = Vec::from(unanswered);
    match error.map(|error| error.on_shard(queue.shard()).at(&address.target)) {
        None => {}
        // The batches of one window fail together, and that counts once.
        Some(error) if error.is_transient() && queue.is_resting() => {}
        Some(error) if error.is_transient() => queue.failed(address, error),
        Some(error)
            if jobs.iter().map(|it| it.gets.len()).sum::<usize>() == 1 || is_about_all(&error) =>
        {
            return jobs.iter_mut().for_each(|job| job.fail(error.clone()));
        }
        Some(_) => {
            for mut group in std::mem::take(&mut jobs) {
                group.alone = true;
                group.take_apart(|get| jobs.push(get));
            }
        }
    }
    let (now, timeout) = (Instant::now(), queue.timeout());
    jobs.extract_if(.., |job| job.ticket().is_due(now))
        .for_each(|mut job| job.fail(timeout.clone()));
    queue.requeue_by_deadline(jobs.into_iter());
}
