//! The key hash, and the ranges of it that shards own.

/// The hash that picks a key's shard: the low 32 bits of XXH3-64.
#[inline]
pub fn key_hash(key: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(key) as u32
}

/// A range of key hashes. Both ends are inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HashRange {
    /// The lowest hash.
    pub min: u32,
    /// The highest hash.
    pub max: u32,
}

impl HashRange {
    /// Every hash.
    pub const ALL: Self = Self { min: 0, max: u32::MAX };

    /// The range of one hash.
    pub const fn point(hash: u32) -> Self {
        Self { min: hash, max: hash }
    }

    /// The range of shard `index` in a new namespace of `count` shards.
    pub fn of_shard(index: u32, count: u32) -> Self {
        let width = u64::from(u32::MAX / count) + 1;
        let min = u64::from(index) * width;
        let max = if index + 1 == count { u32::MAX } else { (min + width - 1) as u32 };
        Self { min: min as u32, max }
    }

    /// Whether `hash` is in the range.
    pub fn contains(self, hash: u32) -> bool {
        self.min <= hash && hash <= self.max
    }

    /// The hashes that are in both ranges.
    pub fn intersection(self, other: Self) -> Option<Self> {
        let (min, max) = (self.min.max(other.min), self.max.min(other.max));
        (min <= max).then_some(Self { min, max })
    }

    /// The two children of a split at the default point.
    pub fn halves(self) -> (Self, Self) {
        let middle = self.min + (self.max - self.min) / 2;
        (Self { max: middle, ..self }, Self { min: middle + 1, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_match_oxia() {
        let hashes = [&b"foo"[..], b"bar", b"baz", b""].map(key_hash);
        assert_eq!(hashes, [125_730_186, 2_687_685_474, 862_947_621, 953_390_274]);
    }

    #[test]
    fn shards_divide_the_hashes_like_oxia() {
        let ranges = [0, 1, 2].map(|index| HashRange::of_shard(index, 3)).map(|r| (r.min, r.max));
        assert_eq!(
            ranges,
            [(0, 1_431_655_765), (1_431_655_766, 2_863_311_531), (2_863_311_532, u32::MAX)]
        );
        assert_eq!(HashRange::of_shard(0, 1), HashRange::ALL);
    }
}
