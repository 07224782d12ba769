//! Bloom filters over the keys of a layer or a table. They spare most lookups a search there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_64;

/// A finished filter has between half this many keys in a word and this many.
const KEYS_PER_WORD: usize = 6;
const MOST_GROWING_WORDS: usize = 1 << 20;
const MOST_PENDING: usize = 256;

/// A key's word, before it is brought into range, and its bits there. Tables depend on both.
#[derive(Clone, Copy)]
pub(super) struct Fingerprint {
    word: usize,
    bits: u64,
}

impl Fingerprint {
    pub(super) fn of(key: &[u8]) -> Self {
        let hash = xxh3_64(key);
        let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
        Self { word: (hash >> 32) as usize, bits }
    }
}

/// The default one is that of no keys.
#[derive(Clone, Default)]
pub(super) struct BloomFilter(pub(super) Arc<Vec<u64>>);

impl BloomFilter {
    /// One that lets every key through.
    pub(super) fn open() -> Self {
        Self(Arc::new(vec![u64::MAX]))
    }

    pub(super) fn may_hold(&self, Fingerprint { word, bits }: Fingerprint) -> bool {
        !self.0.is_empty() && self.0[word % self.0.len()] & bits == bits
    }
}

/// A filter that takes keys while it is read. The snapshots of a layer share it: a key that came
/// after a snapshot, or was rolled back, costs that a search and no more.
#[derive(Clone)]
pub(super) struct GrowingFilter(Arc<[AtomicU64]>);

impl GrowingFilter {
    pub(super) fn new(most_keys: usize) -> Self {
        Self::of_words((most_keys / KEYS_PER_WORD).clamp(1, MOST_GROWING_WORDS))
    }

    fn of_words(count: usize) -> Self {
        Self((0..count).map(|_| AtomicU64::new(0)).collect())
    }

    /// An empty one of the same size.
    pub(super) fn renewed(&self) -> Self {
        Self::of_words(self.0.len())
    }

    /// Whatever hands a snapshot to its readers orders this before their reads.
    pub(super) fn add(&self, Fingerprint { word, bits }: Fingerprint) {
        self.0[word % self.0.len()].fetch_or(bits, Relaxed);
    }

    pub(super) fn may_hold(&self, Fingerprint { word, bits }: Fingerprint) -> bool {
        self.0[word % self.0.len()].load(Relaxed) & bits == bits
    }
}

pub(super) struct BloomFilterBuilder {
    words: Vec<u64>,
    keys: usize,
    /// Those that are not in the words yet. Entered together, their cache misses overlap.
    pending: Vec<Fingerprint>,
}

impl BloomFilterBuilder {
    pub(super) fn new(most_keys: usize) -> Self {
        let words = most_keys / (KEYS_PER_WORD - 2) + 1;
        // A number that can be halved many times.
        let words = words.next_multiple_of(words.next_power_of_two().div_ceil(16));
        Self { words: vec![0; words], keys: 0, pending: Vec::new() }
    }

    pub(super) fn add(&mut self, print: Fingerprint) {
        self.pending.push(print);
        if self.pending.len() == MOST_PENDING {
            self.enter_pending();
        }
    }

    fn enter_pending(&mut self) {
        let count = self.words.len();
        self.keys += self.pending.len();
        for Fingerprint { word, bits } in self.pending.drain(..) {
            self.words[word % count] |= bits;
        }
    }

    /// Folds the words in half for as long as fewer keys came than there was room for.
    pub(super) fn finish(mut self) -> BloomFilter {
        self.enter_pending();
        let Self { mut words, keys, .. } = self;
        while words.len().is_multiple_of(2) && words.len() / 2 * KEYS_PER_WORD >= keys {
            let half = words.len() / 2;
            (0..half).for_each(|index| words[index] |= words[half + index]);
            words.truncate(half);
        }
        words.shrink_to_fit();
        BloomFilter(Arc::new(words))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_its_keys_and_few_others_in_a_size_that_fits_them() {
        let prints: Vec<_> = (0..2000_u32).map(|key| Fingerprint::of(&key.to_be_bytes())).collect();
        for room in [1000, 1_000_000] {
            let mut filter = BloomFilterBuilder::new(room);
            prints[..1000].iter().for_each(|&print| filter.add(print));
            let filter = filter.finish();
            assert!(filter.0.len() <= 333);
            assert!(prints[..1000].iter().all(|&print| filter.may_hold(print)));
            assert!(prints[1000..].iter().filter(|&&print| filter.may_hold(print)).count() < 30);
        }
        assert!(!BloomFilter::default().may_hold(prints[0]));
    }
}
