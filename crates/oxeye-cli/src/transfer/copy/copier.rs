//! The two ways to bring the target up to date: all records, or those of some keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::future::try_join_all;
use oxeye::{ErrorKind, Key};
use tokio::time::{Instant, sleep};

use super::target::{Change, Target};
use super::{CHUNK_BYTES, CHUNK_KEYS, ROUND_KEYS};
use crate::exit::describe;
use crate::output::{records, tell};
use crate::transfer::item::Item;
use crate::transfer::placement::Rehearsal;
use crate::transfer::source::Source;
use crate::transfer::staging::Staging;

/// How many keys are read at once. It is fewer after large values, and the least at first.
const READ_KEYS: (usize, usize) = (8, 128);
/// How often a copy that does not follow tries one step.
const ATTEMPTS: u32 = 5;

/// Keys that have changed, each with the source's shards that have said so.
pub(super) type Dirty = BTreeMap<Bytes, BTreeSet<i64>>;

/// A range that one of the source's shards has deleted. An empty end is open.
pub(super) struct Range {
    pub(super) shard: i64,
    pub(super) start: Key,
    pub(super) end: Key,
}

pub(super) struct Copier<'a> {
    pub(super) source: Source,
    pub(super) target: Target<'a>,
    pub(super) prunes: bool,
    pub(super) retry: Retry,
}

impl Copier<'_> {
    /// Compares and copies everything.
    pub(super) async fn copy_all(&mut self) -> Result<()> {
        let (started, progress) = (Instant::now(), self.target.progress);
        let is_first = progress.as_of.get().is_none();
        let count = || progress.read.update(|count| count + 1);
        let staging = self.retry.run(async || Staging::read(&self.source, count).await).await?;

        let mut rehearsal = Rehearsal::default();
        self.target.placer.refresh();
        for item in staging.items()? {
            let placed = rehearsal.add(&mut self.target.placer, &item?);
            placed.context(if is_first { "nothing was written" } else { "cannot go on" })?;
            tokio::task::consume_budget().await;
        }

        let (mut chunk, mut bytes) = (Vec::<Change>::new(), 0);
        for item in staging.items()? {
            let item = item?;
            if chunk.last().is_none_or(|(key, _)| *key != item.key) {
                if chunk.len() == CHUNK_KEYS || bytes >= CHUNK_BYTES {
                    bytes = 0;
                    self.apply(&mut chunk).await?;
                }
                chunk.push((item.key.clone(), Vec::new()));
            }
            bytes += item.bytes();
            chunk.last_mut().expect("it has just been made").1.push(item);
        }
        self.apply(&mut chunk).await?;

        for key in self.target.ledger.view()?.keys()? {
            let key = key?;
            if !staging.contains(&key)? {
                chunk.push((key, Vec::new()));
            }
            if chunk.len() == CHUNK_KEYS {
                self.apply(&mut chunk).await?;
            }
            tokio::task::consume_budget().await;
        }
        self.apply(&mut chunk).await?;

        if is_first {
            rehearsal.tell();
        }
        if std::mem::take(&mut self.target.may_have_lost_writes) || is_first {
            let (prefix, prunes) = (&self.source.prefix, self.prunes && is_first);
            let others = self.retry.run(async || self.target.sweep(prefix, prunes).await).await?;
            if others > 0 {
                let (others, remedy) = (records(others), "--prune deletes those");
                tell(
                    "note",
                    format_args!(
                        "the target also has {others} that this copy did not write; {remedy}"
                    ),
                );
            }
        }
        progress.as_of.set(Some(started));
        Ok(())
    }

    /// Copies what the source has under these keys, and in these ranges, now.
    pub(super) async fn copy_changes(&mut self, mut dirty: Dirty, ranges: &[Range]) -> Result<()> {
        let is_done = async {
            if !ranges.is_empty() && !self.add_ranges(&mut dirty, ranges).await? {
                return Ok(false);
            }
            // A record may have moved, so the shards of earlier copies are asked too.
            let ledger = self.target.ledger.view()?;
            for (key, shards) in &mut dirty {
                shards.extend(ledger.get(key)?.iter().map(|copy| copy.source_shard));
            }
            drop(ledger);
            self.copy_from_shards(&dirty).await
        };
        match is_done.await {
            Ok(true) => Ok(()),
            Err(error) if kind(&error) != Some(ErrorKind::ShardNotFound) => Err(error),
            _ => self.copy_all().await,
        }
    }

    /// Adds the copied keys in `ranges`. Returns false if they are too many, or may not be all:
    /// Oxia can hide a wider range behind one with the same start, which then takes the next key.
    async fn add_ranges(&self, dirty: &mut Dirty, ranges: &[Range]) -> Result<bool> {
        let Ok(order) = self.source.client.key_order().await else { return Ok(false) };
        let (ledger, mut next) =
            (self.target.ledger.view()?, vec![None::<(Bytes, i64)>; ranges.len()]);
        for key in ledger.keys()? {
            let key = key?;
            for (Range { shard, start, end }, next) in ranges.iter().zip(&mut next) {
                let is_inside = end.is_empty() || order.compare(&key, end).is_lt();
                let is_nearer =
                    || next.as_ref().is_none_or(|(other, _)| order.compare(&key, other).is_lt());
                if order.compare(&key, start).is_lt() || !(is_inside || is_nearer()) {
                    continue;
                }
                match ledger.get(&key)?.iter().find(|copy| copy.source_shard == *shard) {
                    Some(_) if is_inside => _ = dirty.entry(key.clone()).or_default(),
                    Some(copy) => *next = Some((key.clone(), copy.source_version)),
                    None => {}
                }
            }
            if dirty.len() > 2 * ROUND_KEYS {
                return Ok(false);
            }
            tokio::task::consume_budget().await;
        }
        for (range, (key, version)) in
            ranges.iter().zip(next).filter_map(|(range, next)| Some((range, next?)))
        {
            let get = async || {
                Ok(self.source.client.get(key.clone()).shard(range.shard).without_value().await?)
            };
            if self.retry.on_one_shard(get).await?.is_none_or(|now| now.version.id != version) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns false if one of the shards is gone.
    async fn copy_from_shards(&mut self, dirty: &Dirty) -> Result<bool> {
        let ids: BTreeSet<_> = dirty.values().flatten().collect();
        let mut shards = self.source.client.shards();
        shards.retain(|shard| ids.contains(&shard.id));
        if shards.len() < ids.len() {
            return Ok(false);
        }
        let (retry, mut entries) = (self.retry, BTreeMap::new());
        for shard in &shards {
            let read = async || self.source.entries(shard, |key| dirty.contains_key(key)).await;
            entries.insert(shard.id, (shard, retry.on_one_shard(read).await?));
        }
        let (mut keys, mut count) = (dirty.iter().peekable(), READ_KEYS.0);
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while keys.peek().is_some() {
            let (some, source, entries) =
                (Vec::from_iter(keys.by_ref().take(count)), &self.source, &entries);
            let read_key = async |&(key, ids): &(&Bytes, &BTreeSet<i64>)| {
                let gets = ids.iter().map(|id| source.get(entries[id].0, key, &entries[id].1));
                Ok((key.clone(), try_join_all(gets).await?.into_iter().flatten().collect()))
            };
            let read = async || try_join_all(some.iter().map(read_key)).await;
            let mut read: Vec<Change> = retry.on_one_shard(read).await?;
            let sizes = || read.iter().flat_map(|(_, items)| items).map(Item::bytes);
            self.target.progress.read.update(|read| read + sizes().count() as u64);
            count = (CHUNK_BYTES / sizes().max().unwrap_or(1)).clamp(1, READ_KEYS.1);
            bytes += sizes().sum::<usize>();
            chunk.append(&mut read);
            if bytes >= CHUNK_BYTES || chunk.len() >= CHUNK_KEYS || keys.peek().is_none() {
                bytes = 0;
                self.apply(&mut chunk).await?;
            }
        }
        Ok(true)
    }

    async fn apply(&mut self, chunk: &mut Vec<Change>) -> Result<()> {
        let applied = self.retry.run(async || self.target.apply(chunk).await).await;
        chunk.clear();
        applied.context("cannot write to the target")
    }
}

/// Tries a step again while its failures may pass.
#[derive(Clone, Copy)]
pub(super) struct Retry {
    pub(super) for_ever: bool,
}

impl Retry {
    async fn run<T>(self, step: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.unless(|_| false, step).await
    }

    /// The same for a step that cannot follow a split.
    async fn on_one_shard<T>(self, step: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.unless(|kind| kind == ErrorKind::ShardNotFound, step).await
    }

    async fn unless<T>(
        self,
        is_final: fn(ErrorKind) -> bool,
        mut step: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let error = match step().await {
                Err(error) if kind(&error).is_some_and(|it| self.outlasts(it) && !is_final(it)) => {
                    error
                }
                result => return result,
            };
            failures += 1;
            if failures == ATTEMPTS && !self.for_ever {
                return Err(error);
            }
            if failures == 2 {
                tracing::warn!(error = describe(&error), "the copy is held up; trying again");
            }
            sleep(Duration::from_millis(100) * failures.min(10)).await;
        }
    }

    pub(super) fn outlasts(self, kind: ErrorKind) -> bool {
        use ErrorKind::{Conflict, OutcomeUnknown, ShardNotFound, Timeout, Unavailable};
        matches!(kind, Unavailable | OutcomeUnknown | Conflict | ShardNotFound)
            || (kind == Timeout && self.for_ever)
    }
}

fn kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref().map(oxeye::Error::kind)
}
