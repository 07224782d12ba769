//! Which shard of the target a record goes to.
//!
//! Readers look for a record by the hash of its partition key, or of its key if it has none. Oxia
//! cannot say which, only that this hash lies in the range of the record's shard.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use clap::Args;
use oxeye::{Client, Key, Put, Shard};

use super::item::{Hashes, Item};
use super::source::is_oxeye;
use crate::options::values::{Maybe, key, non_empty};
use crate::output::{records, tell};

/// Where the records go whose place cannot be known.
#[derive(Args)]
pub(super) struct Choice {
    /// Where a record's partition key is unknown, take it to have none
    #[arg(long, conflicts_with = "partition_key")]
    by_key: bool,
    /// Where a record's partition key is unknown or not given, take it to be this one
    #[arg(short, long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    partition_key: Option<Key>,
}

/// Where a record is put.
pub(super) struct Place {
    pub(super) shard: i64,
    /// The hashes among which it stays, whatever splits come.
    pub(super) hashes: Hashes,
    pub(super) partition_key: Option<Bytes>,
    /// Whether nothing but the shard's id leads there.
    is_pinned: bool,
    /// Whether it goes by its key on the user's word, although it had a partition key.
    is_displaced: bool,
}

pub(super) struct Placer {
    client: Client,
    is_oxeye: bool,
    by_key: bool,
    given: Option<Bytes>,
    /// In the order of their hashes.
    shards: Vec<Shard>,
    stand_ins: HashMap<(Hashes, i64), Bytes>,
}

impl Placer {
    pub(super) async fn new(client: &Client, choice: &Choice) -> Result<Self> {
        let mut placer = Self {
            client: client.clone(),
            is_oxeye: is_oxeye(client).await?,
            by_key: choice.by_key,
            given: non_empty(&choice.partition_key).map(Bytes::from),
            shards: Vec::new(),
            stand_ins: HashMap::new(),
        };
        placer.refresh();
        Ok(placer)
    }

    /// Takes in the target's shards as they are now.
    pub(super) fn refresh(&mut self) {
        self.shards = self.client.shards();
        self.shards.sort_by_key(|shard| *shard.hashes.start());
    }

    /// The shards that have any of `hashes`.
    pub(super) fn shards(&self, hashes: Hashes) -> &[Shard] {
        let from = self.shards.partition_point(|shard| *shard.hashes.end() < hashes.min);
        &self.shards[from..self.shards.partition_point(|shard| *shard.hashes.start() <= hashes.max)]
    }

    /// Fails for a record whose place cannot be known.
    pub(super) fn place(&mut self, item: &Item) -> Result<Place> {
        if let Some(known) = item.partition_key.clone().or_else(|| queue_of(&item.key)) {
            return self.by(item, Some(known));
        }
        let Some(origin) = item.hashes.filter(|_| !item.is_placed) else {
            return self.by(item, self.given.clone().filter(|_| !item.is_placed));
        };
        if let Some(given) = self.given.clone() {
            ensure!(
                origin.contains(Hashes::of_key(&given)),
                "the key {:?} was not written with the partition key {:?}, whose hash is outside \
                 its shard; select the records of one partition key with --prefix",
                item.name(),
                Key::from(given)
            );
            return self.by(item, Some(given));
        }
        let had_one = !origin.contains(Hashes::of_key(&item.key)) || is_in_sequence(&item.key);
        match self.shards(origin) {
            [heir] => self.on(heir.clone(), item, origin),
            _ if self.by_key => Ok(Place { is_displaced: had_one, ..self.by(item, None)? }),
            _ => bail!(
                "cannot know on which shard the readers of {:?} look: its source tells no partition \
                 keys{}, and the target has other shards. Give --by-key for records that were \
                 written without one, or --partition-key KEY for those that had that one, or use \
                 a target with the source's shards",
                item.name(),
                if had_one { ", although it had one" } else { "" }
            ),
        }
    }

    fn by(&self, item: &Item, partition_key: Option<Bytes>) -> Result<Place> {
        let hashes = Hashes::of_key(partition_key.as_ref().unwrap_or(&item.key));
        let shard = self.shards(hashes).first().context("the target lacks a shard; try again")?.id;
        Ok(Place { shard, hashes, partition_key, is_pinned: false, is_displaced: false })
    }

    /// On a shard with all hashes of the `origin`, where every reader finds it.
    fn on(&mut self, heir: Shard, item: &Item, origin: Hashes) -> Result<Place> {
        if self.is_oxeye {
            let stand_in =
                self.stand_ins.entry((origin, heir.id)).or_insert_with(|| origin.stand_in(&heir));
            let stand_in = stand_in.clone();
            return self.by(item, Some(stand_in));
        }
        let (is_pinned, hashes) = (!heir.owns(&item.key), (&heir.hashes).into());
        Ok(Place { shard: heir.id, hashes, partition_key: None, is_pinned, is_displaced: false })
    }

    /// The put that makes `item` again.
    pub(super) fn put(&self, item: &Item, place: &Place) -> Put {
        let put = (self.client.put(item.key.clone(), item.value.clone()))
            .maybe(item.modifications, Put::override_modifications)
            .maybe(place.partition_key.clone(), Put::partition_key)
            .maybe(place.is_pinned.then_some(place.shard), Put::shard);
        item.indexes.iter().fold(put, |put, it| put.index(it.name.clone(), it.key.clone()))
    }
}

/// The partition key of a work queue's record, or of an entry of a lock or an election. Fencing
/// tokens would start anew if the last entry went to another shard.
fn queue_of(key: &Bytes) -> Option<Bytes> {
    if let Some(rest) = key.strip_prefix(b"/oxeye/queue/v1/") {
        let name = &rest[..rest.iter().position(|&byte| byte == b'/')?];
        return Some([b"/oxeye/holder/v1/", name, b"/entry"].concat().into());
    }
    let dash = key.iter().rposition(|&byte| byte == b'-')?;
    (key.starts_with(b"/oxeye/") && is_in_sequence(key)).then(|| key.slice(..dash))
}

/// The keys of a sequence end in a dash and 20 digits, and always have a partition key.
fn is_in_sequence(key: &[u8]) -> bool {
    matches!(key.last_chunk::<21>(), Some([b'-', digits @ ..]) if digits.iter().all(u8::is_ascii_digit))
}

/// Places every record before any is written, and counts what is worth a note.
#[derive(Default)]
pub(super) struct Rehearsal {
    /// The latest key. Records that share one follow each other.
    key: Bytes,
    /// For each shard that the key came from, where it goes.
    destinations: Vec<((i64, Option<Hashes>), i64)>,
    pub(super) records: u64,
    ephemeral: u64,
    pinned: u64,
    displaced: u64,
}

impl Rehearsal {
    pub(super) fn add(&mut self, placer: &mut Placer, item: &Item) -> Result<()> {
        if item.is_ephemeral {
            self.ephemeral += 1;
            return Ok(());
        }
        let (place, origin) = (placer.place(item)?, (item.shard, item.hashes));
        placer.put(item, &place).check()?;
        if self.key != item.key {
            self.begin_anew();
            self.key = item.key.clone();
        }
        match self.destinations.iter().find(|(_, shard)| *shard == place.shard) {
            None => self.destinations.push((origin, place.shard)),
            Some((other, _)) if *other == origin || other.1.and(origin.1).is_none() => {}
            Some(_) => return Err(collision(item)),
        }
        self.records += 1;
        self.pinned += u64::from(place.is_pinned);
        self.displaced += u64::from(place.is_displaced);
        Ok(())
    }

    /// What follows is of another export, and may overwrite what came before.
    pub(super) fn begin_anew(&mut self) {
        self.destinations.clear();
    }

    pub(super) fn tell(&self) {
        if self.displaced > 0 {
            let count = records(self.displaced);
            tell(
                "warning",
                format_args!("{count} had a partition key, and went by key as --by-key says"),
            );
        }
        if self.pinned > 0 {
            let (count, cost) =
                (records(self.pinned), "a later split would go by the record's own key");
            tell(
                "note",
                format_args!("kept the shard of {count} with an unknown partition key; {cost}"),
            );
        }
        if self.ephemeral > 0 {
            tell("note", format_args!("skipped {} marked as ephemeral", records(self.ephemeral)));
        }
    }
}

pub(super) fn collision(item: &Item) -> anyhow::Error {
    anyhow::anyhow!(
        "the key {:?} is on two shards, and both records would go to one shard of the target; \
         remove one, or use a target with more shards",
        item.name()
    )
}
