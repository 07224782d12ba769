//! Which shards a get asks, and the choice among several shards' answers.

use futures_util::future::try_join_all;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::internal;
use oxeye_proto::messages::KeyComparisonType as Comparison;

use super::entries;
use super::garbled::Levels;
use super::group::{self, Gets, Query};
use super::index_get::{IndexGet, secondary};
use crate::cluster::{Target, direct};
use crate::requests::batching::Ticket;
use crate::requests::{MAX_WRITE_BYTES, Reply, Requests, request};
use crate::runtime::Timer;
use crate::types::{Error, ErrorKind, Record, Result};

impl Query {
    #[inline]
    fn validate(&self) -> Result<()> {
        let Query { key, comparison, index, .. } = self;
        if key.len() > MAX_WRITE_BYTES {
            return Err(Error::new(ErrorKind::TooLarge, "the key is larger than any write"));
        }
        match index {
            Some(name) => super::check_index_name(name),
            // The server would fail every get of the batch.
            None if *comparison == Comparison::Equal
                && key.starts_with(internal::NOTIFICATIONS.as_bytes()) =>
            {
                Err(Error::invalid("stored notifications can be listed, but not read by key"))
            }
            None => Ok(()),
        }
    }
}

impl Requests {
    #[inline]
    pub(crate) fn get(&self, get: request::Get) -> Reply<Option<Record>> {
        let (gets, (query, target)) = (&self.gets, Query::of(get));
        let timer = gets.cluster.metrics.operation("get");
        if let Err(error) = gets.cluster.tasks.check_process().and_then(|()| query.validate()) {
            timer.finish(Some(&error));
            return Reply::failed(error.for_key(&query.key));
        }
        let is_exact = query.comparison == Comparison::Equal && query.index.is_none();
        if is_exact && !internal::is_internal(&query.key) {
            return ask(gets, query, &target, timer);
        }
        let gets = gets.clone();
        Reply::boxed(async move {
            let key = query.key.clone();
            let result = search(&gets, query, target).await;
            timer.finish(result.as_ref().err());
            result.map_err(|error| error.for_key(&key))
        })
    }

    /// Asks one shard, and takes the key in its answer as the server spells it.
    pub(crate) fn get_unchecked(&self, get: request::Get) -> Reply<Option<Record>> {
        let (query, target) = Query::of(get);
        ask(&self.gets, query, &target, Timer::default())
    }
}

/// Answers a get that can take several.
async fn search(gets: &Gets, mut query: Query, target: Target) -> Result<Option<Record>> {
    match query.comparison {
        _ if query.index.is_some() => return ask_index(gets, &query, &target).await,
        Comparison::Equal => return ask_internal(gets, query, target).await,
        // Nothing is below the empty key. Under the natural order v0.17.1 finds its last key there.
        Comparison::Lower if query.key.is_empty() => return Ok(None),
        Comparison::Floor if query.key.is_empty() => query.comparison = Comparison::Equal,
        _ => {}
    }
    match target {
        Target::Auto => ask_every_shard(gets, &query).await,
        target => ask_nearest(gets, &query, &target).await,
    }
}

/// Queues a get for one shard.
#[inline]
pub(super) fn ask(
    gets: &Gets,
    query: Query,
    target: &Target,
    timer: Timer,
) -> Reply<Option<Record>> {
    let mut ticket = Ticket::new(target, || HashRange::point(key_hash(&query.key)));
    let joined = match gets.try_admit(&mut ticket, query.size()) {
        Some(room) => group::join(gets, &ticket, room, &query, timer),
        None => return Reply::boxed(wait_and_ask(gets.clone(), query, ticket, timer)),
    };
    match joined {
        Ok(slot) => Reply::queued(query.key, slot),
        Err(error) => Reply::failed(error.for_key(&query.key)),
    }
}

async fn wait_and_ask(
    gets: Gets,
    query: Query,
    mut ticket: Ticket,
    timer: Timer,
) -> Result<Option<Record>> {
    let joined = match gets.admit(&mut ticket, query.size()).await {
        Ok(room) => group::join(&gets, &ticket, room, &query, timer),
        Err(error) => {
            timer.finish(Some(&error));
            Err(error)
        }
    };
    let slot = joined.map_err(|error| error.for_key(&query.key))?;
    Reply::queued(query.key, slot).await
}

/// Fails if the key that one shard finds is one that Oxia has [garbled](super::garbled).
async fn ask_nearest(gets: &Gets, query: &Query, target: &Target) -> Result<Option<Record>> {
    let get = |query| ask(gets, query, target, Timer::default());
    let Some(found) = get(query.clone()).await? else { return Ok(None) };
    let is_upwards = matches!(query.comparison, Comparison::Ceiling | Comparison::Higher);
    let mut levels = Levels::from(if is_upwards { &query.key } else { b"" });
    if levels.doubts(&found.key) {
        let key = found.key.clone();
        let same = Query { key, comparison: Comparison::Equal, value: false, index: None };
        if get(same).await?.is_none_or(|it| it.version != found.version) {
            let (cluster, key) = (&*gets.cluster, found.key.clone().into());
            let shard = cluster.shard_map().await?.by_id(found.shard)?;
            levels.check(cluster, shard, &key).await?.map_or(Ok(()), Err)?;
        }
    }
    Ok(Some(found))
}

async fn ask_every_shard(gets: &Gets, query: &Query) -> Result<Option<Record>> {
    super::on_shards(&gets.cluster, &Target::Auto, |shards| async move {
        let asks = (shards.iter())
            .map(|shard| async move { ask_nearest(gets, query, &Target::Shard(shard.id)).await });
        choose(gets, try_join_all(asks).await?, query).await
    })
    .await
}

async fn ask_index(gets: &Gets, query: &Query, target: &Target) -> Result<Option<Record>> {
    let name = query.index.as_deref().expect("the caller has looked");
    let search = super::on_shards(&gets.cluster, target, |shards| async move {
        let searches = shards.into_iter().map(|shard| IndexGet { gets, shard, name, query }.run());
        choose(gets, try_join_all(searches).await?, query).await
    });
    gets.cluster.while_open(search).await
}

/// An internal key counts as missing only if one that every shard has is found beside it.
async fn ask_internal(gets: &Gets, query: Query, target: Target) -> Result<Option<Record>> {
    let target =
        if target == Target::Auto { Target::PartitionKey(query.key.clone()) } else { target };
    let term = Query { key: internal::TERM.into(), value: false, ..query.clone() };
    let [wanted, term] = [query, term].map(|it| ask(gets, it, &target, Timer::default()));
    match wanted.await? {
        None => term.await?.map(|_| None).ok_or_else(direct::hidden),
        found => Ok(found),
    }
}

/// The record that one shard would have answered if it held them all.
async fn choose(
    gets: &Gets,
    answers: Vec<Option<Record>>,
    query: &Query,
) -> Result<Option<Record>> {
    let mut found: Vec<_> = answers.into_iter().flatten().collect();
    if found.len() < 2 {
        return Ok(found.pop());
    }
    let order = gets.cluster.key_order().await?;
    let by_place = |a: &Record, b: &Record| match query.index {
        Some(_) => entries::compare(order, secondary(a), secondary(b))
            .then_with(|| internal::escape(&a.key).cmp(internal::escape(&b.key))),
        None => order.compare(&a.key, &b.key),
    };
    // Among records that share a secondary key, an exact match is the first of them.
    let is_exact = |record: &Record| record.index_key.as_ref() == Some(&query.key);
    Ok(match query.comparison {
        Comparison::Floor if found.iter().any(is_exact) => {
            found.into_iter().filter(is_exact).min_by(by_place)
        }
        Comparison::Floor | Comparison::Lower => found.into_iter().max_by(by_place),
        Comparison::Equal | Comparison::Ceiling | Comparison::Higher => {
            found.into_iter().min_by(by_place)
        }
    })
}
