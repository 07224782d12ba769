//! Which tables to merge, and when to merge them all.

use std::io;
use std::ops::Range;

use super::entry::Kind;
use super::snapshot::{Snapshot, find_in_tables};

/// A merge joins at least this many tables, unless it joins all.
const LEAST_MERGED: usize = 4;
/// With this many tables, they are merged however their sizes differ.
pub(super) const CROWDED: usize = 10;
/// How many places in the tables are looked at to tell how much of them is dead.
const SAMPLES: u64 = 128;

/// The next merge, given the tables' sizes from the newest on: neighbours of which none is much
/// larger than the newer ones together. An entry is thus rewritten about once for each doubling.
pub(super) fn next_merge(sizes: &[u64], tables: usize) -> Option<Range<usize>> {
    let from = |start: usize| {
        let mut sum = sizes[start];
        let is_alike = |&&size: &&u64| {
            let newer = sum;
            sum += size;
            size <= newer + newer / 4
        };
        start..start + 1 + sizes[start + 1..].iter().take_while(is_alike).count()
    };
    let alike = (0..sizes.len()).map(from).find(|merge| merge.len() >= LEAST_MERGED);
    alike.or_else(|| {
        (tables >= CROWDED && sizes.len() > 1).then(|| 0..sizes.len().min(LEAST_MERGED))
    })
}

/// What merging everything would clear away.
#[derive(Debug, Default)]
pub(super) struct Waste {
    bytes: u64,
    /// An estimate of the bytes that were overwritten or deleted.
    dead_bytes: u64,
    entries: u64,
    deletions: u64,
}

impl Waste {
    pub(super) fn of(state: &Snapshot) -> io::Result<Self> {
        let (tables, mut waste) = (state.tables(), Self::default());
        for layer in state.layers() {
            waste.entries += layer.entries.len() as u64;
            waste.deletions +=
                layer.entries.iter().filter(|it| it.value().is_none()).count() as u64;
        }
        let stride = tables.iter().map(|table| table.bytes).sum::<u64>() / SAMPLES + 1;
        for (newer, table) in tables.iter().enumerate() {
            let first = waste.bytes.next_multiple_of(stride) - waste.bytes;
            for offset in (first..table.bytes).step_by(stride as usize) {
                let Some(block) = table.block_near(offset)? else { continue };
                // Each entry is as likely to be picked as it is long.
                let sizes = || block.entries().map(|it| (it.key.len() + table.value(it).len(), it));
                let mut left = offset as usize % (sizes().map(|it| it.0).sum::<usize>() + 1);
                let picked = sizes().find(|&(size, _)| {
                    left = left.saturating_sub(size);
                    left == 0
                });
                let Some((_, entry)) = picked else { continue };
                if entry.kind == Kind::Deletion
                    || state.find_in_layers(entry.key).is_some()
                    || find_in_tables(&tables[..newer], entry.key, |_| Ok(()))?.is_some()
                {
                    waste.dead_bytes += stride;
                }
            }
            waste.bytes += table.bytes;
            waste.entries += table.entries();
            waste.deletions += table.deletions();
        }
        Ok(waste)
    }

    /// Whether merging everything pays, for `least_bytes` or more. Each threshold is a share of
    /// the whole, so the work stays in proportion to the writes and scans that led to it. A server
    /// that is `busy` with writes puts up with more.
    pub(super) fn is_worth_clearing(&self, busy: bool, least_bytes: u64, skipped: u64) -> bool {
        let dead_share = if busy { 0.6 } else { 0.25 };
        self.dead_bytes >= least_bytes.max((self.bytes as f64 * dead_share) as u64)
            || !busy && self.deletions >= (self.entries / 16).max(1024)
            || self.deletions >= 256 && skipped >= (2 * self.entries).max(1 << 17)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_stay_few_and_each_byte_is_rewritten_a_few_times() {
        let mut random = fastrand::Rng::with_seed(1);
        for most in [1000, 1_000_000] {
            let (mut sizes, mut added, mut rewritten) = (Vec::new(), 0, 0);
            for _ in 0..1000 {
                sizes.insert(0, random.u64(900..most));
                added += sizes[0];
                while let Some(merge) = next_merge(&sizes, sizes.len()) {
                    let sum = sizes.drain(merge.clone()).sum();
                    sizes.insert(merge.start, sum);
                    rewritten += sum;
                }
                assert!(sizes.len() < CROWDED);
            }
            assert!(rewritten < 10 * added, "{}", rewritten / added);
        }
    }
}
