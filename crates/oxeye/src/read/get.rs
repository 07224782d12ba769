//! The builder of a get, and the choice among several shards' answers.

use futures_util::future::try_join_all;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::internal;
use oxeye_proto::messages::KeyComparisonType as Comparison;

use super::garbled::Levels;
use super::index_get::{IndexGet, secondary};
use super::run::{self, Query};
use super::{direct, entries};
use crate::lane::{Target, Ticket};
use crate::metrics::Timer;
use crate::{Client, Error, ErrorKind, Key, MAX_WRITE_BYTES, Record, Reply, Result};

/// A get, from [`Client::get`]. Await it.
///
/// A get of the nearest key, or through an index, asks every shard unless it names a partition key
/// or a shard.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// client.put("/users/7", "Ada").index("email", "ada@example.com").await?;
///
/// assert_eq!(client.get("/users/9").await?, None);
/// assert_eq!(client.get("/users/9").floor().await?.unwrap().key, "/users/7");
/// assert_eq!(client.get("ada@example.com").index("email").await?.unwrap().value, "Ada");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a get does nothing until it is awaited"]
pub struct Get {
    client: Client,
    query: Query,
    /// Boxed because it is rarely set, and builders are moved about.
    target: Option<Box<Target>>,
}

impl Get {
    #[inline]
    pub(crate) fn new(client: Client, key: Key) -> Self {
        let query = Query { key, comparison: Comparison::Equal, value: true, index: None };
        Self { client, query, target: None }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    fn compare(mut self, comparison: Comparison) -> Self {
        self.query.comparison = comparison;
        self
    }

    /// Reads the greatest key at or below the given one.
    pub fn floor(self) -> Self {
        self.compare(Comparison::Floor)
    }

    /// Reads the least key at or above the given one.
    pub fn ceiling(self) -> Self {
        self.compare(Comparison::Ceiling)
    }

    /// Reads the greatest key below the given one.
    pub fn lower(self) -> Self {
        self.compare(Comparison::Lower)
    }

    /// Reads the least key above the given one.
    pub fn higher(self) -> Self {
        self.compare(Comparison::Higher)
    }

    /// Takes the key as a secondary key of this index. Of several records with one secondary key it
    /// reads the first, but the last if that key is below the given one.
    pub fn index(mut self, name: impl Into<Key>) -> Self {
        self.query.index = Some(Box::new(name.into()));
        self
    }

    /// Leaves the value out.
    pub fn without_value(mut self) -> Self {
        self.query.value = false;
        self
    }

    /// Asks only the shard of this partition key.
    pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
        self.target = Some(Box::new(Target::Partition(key.into())));
        self
    }

    /// Asks only this shard. It fails if the shard has been split.
    pub fn shard(mut self, id: i64) -> Self {
        self.target = Some(Box::new(Target::Shard(id)));
        self
    }

    /// Asks one shard, and takes the key in its answer as the server spells it.
    #[inline]
    pub(crate) fn ask_as_it_is(self, timer: Timer) -> Reply<Option<Record>> {
        match self.target {
            Some(target) => ask(self.client, self.query, &target, timer),
            None => ask(self.client, self.query, &Target::Implied, timer),
        }
    }

    #[inline]
    fn validate(&self) -> Result<()> {
        let Query { key, comparison, index, .. } = &self.query;
        if key.len() > MAX_WRITE_BYTES {
            return Err(Error::new(ErrorKind::TooLarge, "the key is larger than any write"));
        }
        match index {
            Some(name) => super::check_index_name(name),
            // The server would fail every get of the batch.
            None if *comparison == Comparison::Equal
                && key.starts_with(internal::NOTIFICATIONS.as_bytes()) =>
            {
                Err(Error::invalid("stored notifications can be scanned, but not read by key"))
            }
            None => Ok(()),
        }
    }
}

impl IntoFuture for Get {
    type Output = Result<Option<Record>>;
    type IntoFuture = Reply<Option<Record>>;

    #[inline]
    fn into_future(mut self) -> Self::IntoFuture {
        let timer = self.client.context().metrics.operation("get");
        if let Err(error) = self.validate() {
            timer.finish(Some(&error));
            return Reply::failed(error.for_key(&self.query.key));
        }
        if self.query.index.is_some() {
            return Reply::boxed(ask_index(self, timer));
        }
        if self.query.comparison == Comparison::Equal && internal::is_internal(&self.query.key) {
            return Reply::boxed(ask_internal(self, timer));
        }
        // Nothing is below the empty key. Under the natural order v0.17.1 finds its last key there.
        match self.query.comparison {
            Comparison::Lower if self.query.key.is_empty() => {
                timer.finish(None);
                return Reply::boxed(async { Ok(None) });
            }
            Comparison::Floor if self.query.key.is_empty() => {
                self.query.comparison = Comparison::Equal;
                if self.target.is_none() {
                    return Reply::boxed(ask_every_shard(self.client, self.query, timer));
                }
            }
            _ => {}
        }
        if self.query.comparison == Comparison::Equal {
            return self.ask_as_it_is(timer);
        }
        match self.target {
            None => Reply::boxed(ask_every_shard(self.client, self.query, timer)),
            Some(target) => Reply::boxed(async move {
                let result = ask_nearest(&self.client, &self.query, &target).await;
                timer.finish(result.as_ref().err());
                result
            }),
        }
    }
}

#[inline]
pub(super) fn ask(
    client: Client,
    query: Query,
    target: &Target,
    timer: Timer,
) -> Reply<Option<Record>> {
    let mut ticket = Ticket::new(target, || HashRange::point(key_hash(&query.key)));
    let context = client.context();
    let joined = match context.gets.try_admit(context, &mut ticket, query.size()) {
        Some(room) => run::join(context, &ticket, room, &query, timer),
        None => return Reply::boxed(wait_and_ask(client.clone(), query, ticket, timer)),
    };
    match joined {
        Ok(line) => Reply::asked(client, query.key, line),
        Err(error) => Reply::failed(error.for_key(&query.key)),
    }
}

async fn wait_and_ask(
    client: Client,
    query: Query,
    mut ticket: Ticket,
    timer: Timer,
) -> Result<Option<Record>> {
    let context = client.context();
    let joined = match context.gets.admit(context, &mut ticket, query.size()).await {
        Ok(room) => run::join(context, &ticket, room, &query, timer),
        Err(error) => {
            timer.finish(Some(&error));
            Err(error)
        }
    };
    let line = joined.map_err(|error| error.for_key(&query.key))?;
    Reply::asked(client, query.key, line).await
}

/// Fails if the key that one shard finds is one that Oxia has [garbled](super::garbled).
async fn ask_nearest(client: &Client, query: &Query, target: &Target) -> Result<Option<Record>> {
    let get = |query| ask(client.clone(), query, target, Timer::default());
    let Some(found) = get(query.clone()).await? else { return Ok(None) };
    let is_upwards = matches!(query.comparison, Comparison::Ceiling | Comparison::Higher);
    let mut levels = Levels::from(if is_upwards { &query.key } else { b"" });
    if levels.doubts(&found.key) {
        let key = found.key.clone();
        let same = Query { key, comparison: Comparison::Equal, value: false, index: None };
        if get(same).await?.is_none_or(|it| it.version != found.version) {
            let (context, key) = (client.context(), found.key.clone().into());
            let shard = context.shard_map().await?.by_id(found.shard)?;
            levels.check(context, shard, &key).await?.map_or(Ok(()), Err)?;
        }
    }
    Ok(Some(found))
}

async fn ask_every_shard(client: Client, query: Query, timer: Timer) -> Result<Option<Record>> {
    let (client, query) = (&client, &query);
    let result = super::on_shards(client.context(), &Target::Implied, |shards| async move {
        let asks = (shards.iter())
            .map(|shard| async move { ask_nearest(client, query, &Target::Shard(shard.id)).await });
        choose(client, try_join_all(asks).await?, query).await
    })
    .await;
    timer.finish(result.as_ref().err());
    result.map_err(|error| error.for_key(&query.key))
}

async fn ask_index(Get { client, query, target }: Get, timer: Timer) -> Result<Option<Record>> {
    let (client, query, target) = (&client, &query, target.unwrap_or_default());
    let name = query.index.as_deref().expect("the caller has looked");
    let search = super::on_shards(client.context(), &target, |shards| async move {
        let gets = shards.into_iter().map(|shard| IndexGet { client, shard, name, query }.run());
        choose(client, try_join_all(gets).await?, query).await
    });
    let result = client.context().while_open(search).await;
    timer.finish(result.as_ref().err());
    result.map_err(|error| error.for_key(&query.key))
}

/// An internal key counts as missing only if one that every shard has is found beside it.
async fn ask_internal(Get { client, query, target }: Get, timer: Timer) -> Result<Option<Record>> {
    let key = query.key.clone();
    let target = target.map_or_else(|| Target::Partition(key.clone()), |target| *target);
    let term = Query { key: internal::TERM.into(), value: false, ..query.clone() };
    let [wanted, term] = [query, term].map(|it| ask(client.clone(), it, &target, Timer::default()));
    let result = match wanted.await {
        Ok(None) => term.await.and_then(|term| term.map(|_| None).ok_or_else(direct::hidden)),
        result => result,
    };
    timer.finish(result.as_ref().err());
    result.map_err(|error| error.for_key(&key))
}

/// The record that one shard would have answered if it held them all.
async fn choose(
    client: &Client,
    answers: Vec<Option<Record>>,
    query: &Query,
) -> Result<Option<Record>> {
    let mut found: Vec<_> = answers.into_iter().flatten().collect();
    if found.len() < 2 {
        return Ok(found.pop());
    }
    let order = client.key_order().await?;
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
