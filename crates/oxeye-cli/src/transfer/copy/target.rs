//! Making some keys on the target what they are on the source.
//!
//! Each write names the version that was read just before. One whose outcome is unknown can
//! therefore be tried again, and cannot land after a newer one.

use anyhow::Result;
use bytes::Bytes;
use futures_util::TryStreamExt;
use oxeye::{Client, Key, Record, request};
use prost::Message;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::ledger::{Copied, Ledger};
use super::progress::Progress;
use crate::transfer::item::{Hashes, Item};
use crate::transfer::placement::{Place, Placer, collision};

/// A key, with all records that the source has under it.
pub(super) type Change = (Bytes, Vec<Item>);

pub(super) struct Target<'a> {
    pub(super) client: &'a Client,
    pub(super) placer: Placer,
    pub(super) ledger: Ledger,
    pub(super) progress: &'a Progress,
    /// It holds from a gap on the target until everything has been compared. Deleted records may
    /// then be back, and index entries missing although their records are there.
    pub(super) may_have_lost_writes: bool,
}

/// One key on one shard of the target.
struct Slot<'a> {
    shard: i64,
    wanted: Option<(&'a Item, Place)>,
    noted: Option<Copied>,
}

/// A record on the target.
#[derive(Clone, Copy)]
struct Found {
    version: i64,
    modified_ms: u64,
    /// There is none for an ephemeral record, which is never a copy.
    content: Option<u64>,
}

impl Found {
    /// Whether it is that `copy`, or older and so back only because the target has lost writes.
    fn is(self, copy: &Copied) -> bool {
        let (is_same, is_as_old) =
            (self.content == Some(copy.content), self.modified_ms == copy.written_ms);
        let matches = if copy.is_pending { is_same || is_as_old } else { is_same && is_as_old };
        self.content.is_some() && (matches || self.modified_ms < copy.written_ms)
    }
}

/// What is to be done in one [`Slot`], and what the ledger says meanwhile.
enum Step<'a> {
    Keep(Copied),
    Put(Copied, &'a Item, &'a Place, Option<Found>),
    Delete(Copied, i64, Found),
}

impl Step<'_> {
    fn copy(&self) -> Copied {
        let (Self::Keep(copy) | Self::Put(copy, ..) | Self::Delete(copy, ..)) = self;
        copy.clone()
    }
}

fn content(value: &[u8], modifications: i64) -> u64 {
    xxh3_64_with_seed(value, modifications as u64)
}

impl Target<'_> {
    /// After an error it can be called again.
    pub(super) async fn apply(&mut self, changes: &[Change]) -> Result<()> {
        self.placer.refresh();
        let (ledger, mut keys) = (self.ledger.view()?, Vec::new());
        for (key, items) in changes {
            let noted = ledger.get(key)?;
            keys.push((key, self.slots(items, &noted)?, noted));
        }
        let places =
            keys.iter().flat_map(|(key, slots, _)| slots.iter().map(|it| (*key, it.shard)));
        let mut found = self.read(places).await?.into_iter();

        let mut plans = Vec::new();
        for (key, slots, noted) in &keys {
            let steps: Vec<_> = slots
                .iter()
                .zip(&mut found)
                .filter_map(|(slot, found)| self.step(slot, found))
                .collect();
            let copies: Vec<_> = steps.iter().map(Step::copy).collect();
            if copies != *noted || !steps.iter().all(|step| matches!(step, Step::Keep(_))) {
                plans.push((*key, steps, copies));
            }
        }
        self.ledger.set(plans.iter().map(|(key, _, copies)| (*key, copies.clone())), &[])?;

        let (mut puts, mut deletes, mut deleted) = (Vec::new(), Vec::new(), Vec::new());
        for (key, steps, _) in &plans {
            for step in steps {
                match step {
                    Step::Keep(_) => {}
                    Step::Put(_, item, place, found) => {
                        let version = found.map_or(request::Put::ABSENT, |it| it.version);
                        puts.push(self.placer.put(item, place).if_version(version));
                    }
                    Step::Delete(copy, shard, found) => {
                        deletes.push((*key, *shard, *found));
                        deleted.push((*key, copy.written_ms.max(found.modified_ms)));
                    }
                }
            }
        }
        let written = self.client.bulk(puts).await?;
        self.progress.copied.update(|count| count + written.len() as u64);
        self.delete(deletes).await?;

        let mut times = written.into_iter().map(|put| put.version.modified_ms);
        let mut after = |step: &Step<'_>| match step {
            Step::Keep(copy) => Some(copy.clone()),
            Step::Put(copy, ..) => {
                Some(Copied { written_ms: times.next()?, is_pending: false, ..copy.clone() })
            }
            Step::Delete(..) => None,
        };
        let outcomes = plans
            .iter()
            .map(|(key, steps, _)| (*key, steps.iter().filter_map(&mut after).collect()));
        self.ledger.set(outcomes, &deleted)
    }

    /// The shards on which a key is wanted, or may have been put before.
    fn slots<'a>(&mut self, items: &'a [Item], noted: &[Copied]) -> Result<Vec<Slot<'a>>> {
        let mut slots = Vec::<Slot<'_>>::new();
        for item in items.iter().filter(|item| !item.is_ephemeral) {
            let place = self.placer.place(item)?;
            if slots.iter().any(|slot| slot.shard == place.shard) {
                return Err(collision(item));
            }
            slots.push(Slot { shard: place.shard, wanted: Some((item, place)), noted: None });
        }
        for copy in noted {
            for shard in self.placer.shards(copy.hashes).iter().map(|shard| shard.id) {
                match slots.iter_mut().find(|slot| slot.shard == shard) {
                    Some(slot) => _ = slot.noted.get_or_insert_with(|| copy.clone()),
                    None => slots.push(Slot { shard, wanted: None, noted: Some(copy.clone()) }),
                }
            }
        }
        Ok(slots)
    }

    fn step<'a>(&self, slot: &'a Slot<'_>, found: Option<Found>) -> Option<Step<'a>> {
        let own = slot.noted.as_ref().zip(found).filter(|(copy, found)| found.is(copy));
        let Some((item, place)) = &slot.wanted else {
            return own.map(|(copy, found)| Step::Delete(copy.clone(), slot.shard, found));
        };
        let (indexes, partition_key) = (item.indexes.clone(), place.partition_key.clone());
        let copy = Copied {
            source_shard: item.shard,
            source_version: item.history.version_id,
            hashes: place.hashes,
            hidden: xxh3_64(&Item { indexes, partition_key, ..Item::default() }.encode_to_vec()),
            content: content(&item.value, item.modifications.unwrap_or_default()),
            written_ms: own.map_or(0, |(copy, found)| copy.written_ms.max(found.modified_ms)),
            is_pending: false,
        };
        let is_current = own.is_some_and(|(old, found)| {
            (old.hidden, old.is_pending) == (copy.hidden, false)
                && (found.content, found.modified_ms) == (Some(copy.content), old.written_ms)
        });
        Some(match is_current && (item.indexes.is_empty() || !self.may_have_lost_writes) {
            true => Step::Keep(copy),
            false => Step::Put(Copied { is_pending: true, ..copy }, item, place, found),
        })
    }

    /// What is under each key on its shard.
    async fn read(
        &self,
        places: impl Iterator<Item = (&Bytes, i64)>,
    ) -> oxeye::Result<Vec<Option<Found>>> {
        let gets = places.map(|(key, shard)| self.client.get(key.clone()).shard(shard));
        let found = |Record { value, version, .. }| Found {
            version: version.id,
            modified_ms: version.modified_ms,
            content: (!version.is_ephemeral()).then(|| content(&value, version.modifications)),
        };
        self.client.bulk(Vec::from_iter(gets)).map_ok(|it| it.map(found)).try_collect().await
    }

    async fn delete(&self, records: Vec<(&Bytes, i64, Found)>) -> oxeye::Result<()> {
        let deletes = records.into_iter().map(|(key, shard, found)| {
            self.client.delete(key.clone()).shard(shard).if_version(found.version)
        });
        let deleted = self.client.bulk(Vec::from_iter(deletes)).await?;
        self.progress.deleted.update(|count| count + deleted.len() as u64);
        Ok(())
    }

    /// Goes through the permanent records under `prefix` that are no present copies. It deletes
    /// those that had been deleted before, or all if it `prunes`, and counts the others.
    pub(super) async fn sweep(&mut self, prefix: &Key, prunes: bool) -> Result<u64> {
        self.placer.refresh();
        let (ledger, mut count) = (self.ledger.view()?, 0);
        for shard in self.placer.shards(Hashes::ALL) {
            let mut keys = self.client.list().shard(shard.id).prefix(prefix).await?;
            let (mut others, hashes) = (Vec::new(), Hashes::from(&shard.hashes));
            loop {
                let key = keys.try_next().await?;
                if key.is_none() || others.len() == super::CHUNK_KEYS {
                    let found = self.read(others.iter().map(|key| (key, shard.id))).await?;
                    let mut doomed = Vec::new();
                    for (key, found) in others.iter().zip(found) {
                        let Some(found) = found.filter(|it| it.content.is_some()) else { continue };
                        match prunes || Some(found.modified_ms) <= ledger.deleted(key)? {
                            true => doomed.push((key, shard.id, found)),
                            false => count += 1,
                        }
                    }
                    self.delete(doomed).await?;
                    others.clear();
                }
                let Some(key) = key else { break };
                let is_here =
                    |it: &Copied| hashes.contains(it.hashes) || it.hashes.contains(hashes);
                if !ledger.get(&key)?.iter().any(is_here) {
                    others.push(key.into());
                }
            }
        }
        Ok(count)
    }
}
