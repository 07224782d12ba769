//! One round of reads from one shard.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::try_join3;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::backlog::Backlog;
use super::fence::Fence;
use super::replica::weight;
use crate::cluster::Target;
use crate::recipes::Recipes;
use crate::requests::{Row, Rows, request};
use crate::runtime::{KeepAlive, Severity};
use crate::stream::StatusWatch;
use crate::types::{Error, ErrorKind, Key, Record, Result};

/// How many gets of a round are under way at a time. The client batches them.
const GETS_IN_FLIGHT: usize = 512;

/// What a mirror copies, and how much of it there may be.
pub(super) struct Source {
    pub(super) recipes: Arc<Recipes>,
    pub(super) prefix: Key,
    pub(super) subscription: StatusWatch,
    pub(super) max_bytes: usize,
    /// The weight of the records that rounds have read and the copy has not taken yet.
    pub(super) staged: AtomicUsize,
}

impl Source {
    /// The rows of `shard` from `start` on.
    async fn scan<T: Row>(&self, shard: i64, start: Key) -> Result<Rows<T>> {
        let (prefix, target) = (self.prefix.clone(), Target::Shard(shard));
        let scan = request::Scan { prefix, start, target, ..Default::default() };
        self.recipes.requests.scan(scan, KeepAlive::default()).await
    }

    pub(super) fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes <= self.max_bytes {
            return Ok(());
        }
        let why = format_args!(
            "the records under the prefix take more than the mirror's limit of {} bytes; \
             raise it with `max_bytes`",
            self.max_bytes
        );
        Err(Error::new(ErrorKind::TooLarge, why.to_string()).for_key(&self.prefix))
    }
}

/// What a round has found.
pub(super) struct Findings {
    /// In key order, if they are the whole shard.
    pub(super) records: Vec<Record>,
    pub(super) absent: Vec<Key>,
    /// Every key from the backlog's `thinned_from` on, in key order.
    pub(super) listed: Vec<Key>,
    /// The shard's offset, if all of it was read and that stayed the same.
    pub(super) offset: Option<i64>,
    source: Arc<Source>,
    staged: usize,
}

impl Findings {
    fn add(&mut self, record: Record) -> Result<()> {
        let weight = weight(&record);
        self.records.push(record);
        self.staged += weight;
        self.source.check_size(self.source.staged.fetch_add(weight, Relaxed) + weight)
    }
}

impl Drop for Findings {
    fn drop(&mut self) {
        self.source.staged.fetch_sub(self.staged, Relaxed);
    }
}

/// Reads what `backlog` asks for. A result is whole: a read that is cut short is an error.
pub(super) async fn read(source: Arc<Source>, shard: i64, backlog: &Backlog) -> Result<Findings> {
    let cluster = &source.recipes.cluster;
    let give_up = Instant::now() + cluster.config.request_timeout;
    // If the shard itself has gone back, the subscription's offset soon follows.
    let severity = |error: &Error| match error.kind() {
        ErrorKind::Unavailable if Instant::now() < give_up => Severity::Transient,
        _ => Severity::Permanent,
    };
    cluster.retry_policy().run(severity, || attempt(&source, shard, backlog)).await
}

/// A deposed leader that is cut off answers from its old state, and reads can turn to it while the
/// subscription follows its successor. So they are enclosed by two reads of the shard's offset,
/// which must have reached the subscription's.
async fn attempt(source: &Arc<Source>, shard: i64, backlog: &Backlog) -> Result<Findings> {
    let subscription = source.subscription.health(shard).unwrap_or_default();
    let (records, absent, listed, offset) = Default::default();
    let mut found = Findings { records, absent, listed, offset, source: source.clone(), staged: 0 };
    let fence = Fence::new(&source.recipes, shard, &subscription);
    if backlog.everything && subscription.unchecked {
        fence.await_applied().await?;
    }
    if backlog.everything || backlog.thinned_from.is_some() {
        let before = fence.by_scan().await?;
        match &backlog.thinned_from {
            Some(start) => list(source, shard, start, &mut found).await?,
            None => scan(source, shard, &mut found).await?,
        }
        found.offset =
            fence.by_scan().await?.filter(|&after| backlog.everything && before == Some(after));
    }
    if backlog.keys.len() > GETS_IN_FLIGHT {
        fence.by_get().await?;
        get(source, shard, backlog, &mut found).await?;
        fence.by_get().await?;
    } else if !backlog.keys.is_empty() {
        // These leave in this order, and mostly in one batch.
        try_join3(fence.by_get(), get(source, shard, backlog, &mut found), fence.by_get()).await?;
    }
    Ok(found)
}

async fn scan(source: &Source, shard: i64, found: &mut Findings) -> Result<()> {
    let mut records = source.scan(shard, Key::default()).await?;
    while let Some(record) = records.try_next().await? {
        found.add(record)?;
    }
    Ok(())
}

async fn list(source: &Source, shard: i64, start: &Key, found: &mut Findings) -> Result<()> {
    let (mut keys, mut bytes) = (source.scan::<Key>(shard, start.clone()).await?, 0);
    while let Some(key) = keys.try_next().await? {
        bytes += size_of::<Key>() + key.len();
        source.check_size(bytes)?;
        found.listed.push(key);
    }
    Ok(())
}

async fn get(source: &Source, shard: i64, backlog: &Backlog, found: &mut Findings) -> Result<()> {
    let get = |key: Key| async move {
        let get = request::Get { target: Target::Shard(shard), ..request::Get::new(&key) };
        (source.recipes.requests.get(get).await, key)
    };
    let mut gets = stream::iter(backlog.keys.clone()).map(get).buffered(GETS_IN_FLIGHT);
    while let Some((record, key)) = gets.next().await {
        match record? {
            Some(record) => found.add(record)?,
            None => found.absent.push(key),
        }
    }
    Ok(())
}
