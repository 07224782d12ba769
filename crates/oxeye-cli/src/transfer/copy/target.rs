//! Making some keys on the target what they are on the source.
//!
//! Each write names the version that was read just before. One whose outcome is unknown can
//! therefore be tried again, and cannot land after a newer one.

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use oxeye::{Client, Key};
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
    /// Whether index entries may be missing although their records are there, as after a split.
    pub(super) doubts_indexes: bool,
}

/// One key on one shard of the target.
struct Slot<'a> {
    shard: i64,
    wanted: Option<(&'a Item, Place)>,
    noted: Option<Copied>,
}

/// The version id and the content of a record on the target.
type Found = Option<(i64, u64)>;

enum Write<'a> {
    Put(&'a Item, &'a Place, Option<i64>),
    Delete(&'a Bytes, i64, i64),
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
        let reads =
            keys.iter().flat_map(|(key, slots, _)| slots.iter().map(|it| self.read(key, it.shard)));
        let mut found = try_join_all(reads).await?.into_iter();

        let (mut writes, mut before, mut after) = (Vec::new(), Vec::new(), Vec::new());
        for (key, slots, noted) in &keys {
            let (mut copies, mut leaving) = (Vec::new(), Vec::new());
            for (slot, found) in slots.iter().zip(&mut found) {
                let own = found
                    .filter(|it| slot.noted.iter().any(|noted| noted.contents.contains(&it.1)));
                if let Some((item, place)) = &slot.wanted {
                    let (copy, is_current) =
                        self.copy_of(item, place, slot.noted.as_ref(), found, own);
                    writes.extend((!is_current).then(|| Write::Put(item, place, copy.replaces)));
                    copies.push(copy);
                } else if let Some((version, _)) = own {
                    writes.push(Write::Delete(key, slot.shard, version));
                    leaving.extend(slot.noted.clone());
                }
            }
            if !leaving.is_empty() {
                after.push((*key, copies.clone()));
            }
            copies.append(&mut leaving);
            before.extend((copies != *noted).then_some((*key, copies)));
        }
        self.ledger.set(before)?;
        join_all(writes.into_iter().map(|it| self.write(it)))
            .await
            .into_iter()
            .collect::<oxeye::Result<()>>()?;
        self.ledger.set(after)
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

    /// What the ledger is to say of `item`, and whether the target has it already. `own` is what
    /// was `found`, if that is an earlier copy.
    fn copy_of(
        &self,
        item: &Item,
        place: &Place,
        noted: Option<&Copied>,
        found: Found,
        own: Found,
    ) -> (Copied, bool) {
        let (indexes, partition_key) = (item.indexes.clone(), place.partition_key.clone());
        let hidden = xxh3_64(&Item { indexes, partition_key, ..Item::default() }.encode_to_vec());
        let wanted = content(&item.value, item.modifications.unwrap_or_default());
        let (source_shard, hashes) = (item.shard, place.hashes);
        let is_current = |noted: &&Copied| {
            (noted.hidden, noted.contents.first()) == (hidden, Some(&wanted))
                && found
                    .is_some_and(|(id, content)| content == wanted && Some(id) != noted.replaces)
                && !(self.doubts_indexes && !item.indexes.is_empty())
        };
        if let Some(noted) = noted.filter(is_current) {
            return (Copied { source_shard, hashes, ..noted.clone() }, true);
        }
        let contents = [wanted].into_iter().chain(own.map(|(_, content)| content)).collect();
        (
            Copied { source_shard, hashes, hidden, contents, replaces: found.map(|(id, _)| id) },
            false,
        )
    }

    async fn read(&self, key: &Bytes, shard: i64) -> oxeye::Result<Found> {
        let record = self.client.get(key.clone()).shard(shard).await?;
        // An ephemeral record is never a copy.
        let count = |it: &oxeye::Version| if it.is_ephemeral() { -1 } else { it.modifications };
        Ok(record.map(|it| (it.version.id, content(&it.value, count(&it.version)))))
    }

    async fn write(&self, write: Write<'_>) -> oxeye::Result<()> {
        match write {
            Write::Put(item, place, replaces) => {
                let put = self.placer.put(item, place);
                match replaces {
                    Some(version) => put.if_version(version).await?,
                    None => put.if_absent().await?,
                };
                self.progress.copied.update(|count| count + 1);
            }
            Write::Delete(key, shard, version) => {
                self.client.delete(key.clone()).shard(shard).if_version(version).await?;
                self.progress.deleted.update(|count| count + 1);
            }
        }
        Ok(())
    }

    /// Counts the records under `prefix` that are no copies, and deletes them if it `prunes`.
    /// Ephemeral ones belong to their sessions, and are left out.
    pub(super) async fn sweep(&mut self, prefix: &Key, prunes: bool) -> Result<u64> {
        self.placer.refresh();
        let (ledger, mut count) = (self.ledger.view()?, 0);
        for shard in self.placer.shards(Hashes::ALL) {
            let mut keys = self.client.list().shard(shard.id).prefix(prefix).await?;
            let (mut others, hashes) = (Vec::new(), Hashes::from(&shard.hashes));
            loop {
                let key = keys.try_next().await?;
                if key.is_none() || others.len() == super::CHUNK_KEYS {
                    let looks = others.drain(..).map(|key| self.sweep_one(key, shard.id, prunes));
                    count += try_join_all(looks).await?.into_iter().filter(|it| *it).count() as u64;
                }
                let Some(key) = key else { break };
                let is_here =
                    |it: &Copied| hashes.contains(it.hashes) || it.hashes.contains(hashes);
                if !ledger.get(&key)?.iter().any(is_here) {
                    others.push(key);
                }
            }
        }
        Ok(count)
    }

    async fn sweep_one(&self, key: Key, shard: i64, prunes: bool) -> oxeye::Result<bool> {
        let record = self.client.get(&key).shard(shard).without_value().await?;
        let Some(record) = record.filter(|it| !it.version.is_ephemeral()) else { return Ok(false) };
        if prunes {
            self.write(Write::Delete(&key.into(), shard, record.version.id)).await?;
        }
        Ok(true)
    }
}
