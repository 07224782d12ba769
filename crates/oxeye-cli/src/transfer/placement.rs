//! Which shard an imported record goes to.
//!
//! Readers look for a record by the hash of its partition key, or of its key if it has none. An
//! export from Oxia cannot say which, only that this hash lies in the range of the record's shard.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use oxeye::{Key, Shard};

use super::format::Entry;
use super::records;
use crate::output::tell;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Placement {
    /// By the line's partition key, or else by its key. All readers will find it.
    Routed,
    /// By `--partition-key`. Only readers who give that key will find it.
    Flagged,
    /// On this shard, which has all the hashes of the old one. All readers will find it.
    Pinned(i64),
    /// By its key. If it had a partition key, which nothing shows, its readers may not find it.
    Unsure,
    /// By its key, although it had a partition key. Its readers may not find it.
    Displaced,
}

/// Gives the entry its partition key, if one is known, and says how it is placed.
pub(super) fn place(entry: &mut Entry, flag: Option<&Key>, shards: &[Shard]) -> Result<Placement> {
    entry.partition_key = entry.partition_key.take().or_else(|| queue_of(&entry.key));
    if entry.partition_key.is_some() {
        return Ok(Placement::Routed);
    }
    let Some(flag) = flag else { return Ok(place_without_partition_key(entry, shards)) };
    ensure!(
        entry.origin.as_ref().is_none_or(|origin| origin.contains(&Shard::hash(flag))),
        "the key {:?} was not written with the partition key {flag:?}, whose hash is outside its \
         \"shard_hashes\"; import it without --partition-key, or give the line its own \
         \"partition_key\"",
        entry.key
    );
    entry.partition_key = Some(flag.clone());
    Ok(if shards.len() > 1 { Placement::Flagged } else { Placement::Routed })
}

/// The partition key of an entry of a lock or an election. Fencing tokens would start anew if the
/// last entry went to another shard.
fn queue_of(key: &[u8]) -> Option<Key> {
    let dash = key.iter().rposition(|&byte| byte == b'-')?;
    (key.starts_with(b"/oxeye/") && is_in_sequence(key)).then(|| key[..dash].into())
}

fn place_without_partition_key(entry: &Entry, shards: &[Shard]) -> Placement {
    let unproven = if entry.has_no_partition_key { Placement::Routed } else { Placement::Unsure };
    let Some(origin) = &entry.origin else {
        return match shards.len() {
            2.. if is_in_sequence(&entry.key) => Placement::Displaced,
            2.. if entry.from_store => unproven,
            _ => Placement::Routed,
        };
    };
    let covers = |shard: &&Shard| {
        shard.hashes.contains(origin.start()) && shard.hashes.contains(origin.end())
    };
    match shards.iter().find(covers) {
        Some(heir) if heir.owns(&entry.key) => Placement::Routed,
        Some(heir) => Placement::Pinned(heir.id),
        None if origin.contains(&Shard::hash(&entry.key)) && !is_in_sequence(&entry.key) => {
            unproven
        }
        None => Placement::Displaced,
    }
}

/// The shard on which the record ends up.
pub(super) fn destination(entry: &Entry, placement: Placement, shards: &[Shard]) -> Option<i64> {
    if let Placement::Pinned(shard) = placement {
        return Some(shard);
    }
    let key = entry.partition_key.as_ref().unwrap_or(&entry.key);
    shards.iter().find(|shard| shard.owns(key)).map(|shard| shard.id)
}

/// The keys of a sequence end in a dash and 20 digits, and always have a partition key.
fn is_in_sequence(key: &[u8]) -> bool {
    matches!(key.last_chunk::<21>(), Some([b'-', digits @ ..]) if digits.iter().all(u8::is_ascii_digit))
}

/// Keeps apart records that have one key but come from different shards, under different partition
/// keys. In an export they follow one another.
#[derive(Default)]
pub(super) struct Twins {
    key: Key,
    /// For each shard that the key came from: where it went, and from which line.
    seen: Vec<(RangeInclusive<u32>, Option<i64>, u64)>,
}

impl Twins {
    pub(super) fn check(&mut self, entry: &Entry, shard: Option<i64>, line: u64) -> Result<()> {
        let Some(origin) = &entry.origin else { return Ok(()) };
        if self.key != entry.key || entry.first {
            self.key = entry.key.clone();
            self.seen.clear();
        }
        match self.seen.iter().find(|(_, other, _)| *other == shard) {
            None => self.seen.push((origin.clone(), shard, line)),
            Some((from, ..)) if from == origin => {}
            Some((.., earlier)) => bail!(
                "it would overwrite line {earlier}: the key {:?} was on two shards, and both \
                 records would now go to one; give each line its \"partition_key\", or remove one",
                entry.key
            ),
        }
        Ok(())
    }
}

/// What an import could not keep.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) ephemeral: u64,
    flagged: u64,
    pinned: u64,
    unsure: u64,
    displaced: u64,
    first_displaced: Option<(Key, u64)>,
}

impl Tally {
    pub(super) fn count(&mut self, placement: Placement, key: &Key, line: u64) {
        match placement {
            Placement::Routed => {}
            Placement::Flagged => self.flagged += 1,
            Placement::Pinned(_) => self.pinned += 1,
            Placement::Unsure => self.unsure += 1,
            Placement::Displaced => {
                self.displaced += 1;
                self.first_displaced.get_or_insert_with(|| (key.clone(), line));
            }
        }
    }

    pub(super) fn tell(&self) {
        const CAUSE: &str = "the shards differ from the export's or \"shard_hashes\" is missing";
        const REMEDY: &str =
            "import such records with --partition-key, or with \"partition_key\" in their lines";
        if let Some((key, line)) = &self.first_displaced {
            tell(
                "warning",
                format_args!(
                    "{CAUSE}, so {} that a partition key had placed went by \
                 key, where readers who give the partition key may not look (the first is {key:?} \
                 on line {line}); {REMEDY}",
                    records(self.displaced)
                ),
            );
        }
        if self.unsure > 0 {
            tell(
                "note",
                format_args!(
                    "{CAUSE}, so {} went by key; that is wrong for any \
                 that was written with a partition key, which the export cannot tell; {REMEDY}",
                    records(self.unsure)
                ),
            );
        }
        if self.flagged > 0 {
            tell(
                "note",
                format_args!(
                    "{} went by --partition-key; readers who do not give that key may not find them",
                    records(self.flagged)
                ),
            );
        }
        if self.pinned > 0 {
            tell(
                "note",
                format_args!(
                    "kept the shard of {} that a partition key had placed; that key itself is unknown, \
                 so a later split would go by the record's own key",
                    records(self.pinned)
                ),
            );
        }
        if self.ephemeral > 0 {
            tell("note", format_args!("skipped {} marked as ephemeral", records(self.ephemeral)));
        }
    }
}
