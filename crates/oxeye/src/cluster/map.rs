//! One snapshot of a namespace's shards.

use oxeye_proto::hash::HashRange;
use oxeye_proto::messages::{KeySorting, NamespaceShardsAssignment, ShardKeyRouter};

use crate::transport::Address;
use crate::types::{Error, ErrorKind, Key, KeyOrder, Result, Shard};

/// A shard's identity. The hashes are part of it, because a server that is set up anew with
/// another number of shards uses the same ids for other keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ShardKey {
    pub(crate) hashes: HashRange,
    pub(crate) id: i64,
}

impl ShardKey {
    /// Stands for hashes that no shard is known to own.
    pub(crate) const fn vacant(hashes: HashRange) -> Self {
        Self { hashes, id: -1 }
    }
}

/// Which shard a request goes to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// That of its key, or every shard for an operation on many keys.
    #[default]
    Auto,
    /// That of this partition key.
    PartitionKey(Key),
    /// The one with this id.
    Shard(i64),
}

/// Where a shard is to be found.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    Leader(Address),
    /// An election is running, or the assignments have not come yet.
    Unknown,
    /// Other shards have taken over its hashes.
    Replaced,
    /// The namespace cannot be used.
    Failed(Error),
}

impl Place {
    pub(crate) fn leader(&self) -> Option<&Address> {
        if let Self::Leader(address) = self { Some(address) } else { None }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
            && self.leader() == other.leader()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ShardMap {
    /// By rising hash, with no overlap. There can be holes.
    shards: Vec<(ShardKey, Option<Address>)>,
    /// The same shards by rising id.
    ids: Vec<ShardKey>,
    /// The key order, if the server names it.
    pub(crate) order: Option<KeyOrder>,
}

impl ShardMap {
    pub(crate) fn new(
        message: &NamespaceShardsAssignment,
        reach: impl Fn(&str) -> Result<Address>,
    ) -> Result<Self> {
        if ShardKeyRouter::try_from(message.shard_key_router).is_err() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the server hashes keys in an unknown way",
            ));
        }
        let mut shards = Vec::with_capacity(message.assignments.len());
        for assignment in &message.assignments {
            let hashes = (assignment.int32_hash_range.as_ref())
                .map(|range| HashRange {
                    min: range.min_hash_inclusive,
                    max: range.max_hash_inclusive,
                })
                .filter(|hashes| hashes.min <= hashes.max && assignment.shard >= 0)
                .ok_or_else(|| Error::protocol("a shard without an id or a range of hashes"))?;
            let leader = Some(&*assignment.leader).filter(|leader| !leader.is_empty());
            shards
                .push((ShardKey { hashes, id: assignment.shard }, leader.map(&reach).transpose()?));
        }
        shards.sort();
        if shards.windows(2).any(|pair| pair[0].0.hashes.max >= pair[1].0.hashes.min) {
            return Err(Error::protocol("shards that overlap"));
        }
        let order = match KeySorting::try_from(message.key_sorting) {
            Ok(KeySorting::Natural) => Some(KeyOrder::Natural),
            Ok(KeySorting::Hierarchical) => Some(KeyOrder::Hierarchical),
            Ok(KeySorting::Unknown) | Err(_) => None,
        };
        let mut ids: Vec<_> = shards.iter().map(|(key, _)| *key).collect();
        ids.sort_by_key(|key| key.id);
        Ok(Self { shards, ids, order })
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = ShardKey> {
        self.shards.iter().map(|(key, _)| *key)
    }

    pub(crate) fn leaders(&self) -> impl Iterator<Item = &Address> {
        self.shards.iter().filter_map(|(_, leader)| leader.as_ref())
    }

    pub(crate) fn leader(&self, shard: ShardKey) -> Option<&Address> {
        self.shards[self.index(shard)?].1.as_ref()
    }

    pub(super) fn set_leader(&mut self, shard: ShardKey, leader: Address) {
        if let Some(index) = self.index(shard) {
            self.shards[index].1 = Some(leader);
        }
    }

    fn index(&self, shard: ShardKey) -> Option<usize> {
        self.shards.binary_search_by_key(&shard, |(key, _)| *key).ok()
    }

    pub(crate) fn lacks_a_leader(&self) -> bool {
        self.shards.iter().any(|(_, leader)| leader.is_none())
    }

    /// A child's parent has a lower id and is gone, so this is false if no lower id is missing.
    pub(crate) fn may_be_a_child(&self, id: i64) -> bool {
        self.ids.partition_point(|key| key.id <= id) as i64 <= id
    }

    pub(crate) fn by_id(&self, id: i64) -> Result<ShardKey> {
        let found = self.ids.get(self.ids.partition_point(|key| key.id < id));
        found.copied().filter(|key| key.id == id).ok_or_else(|| Error::shard_not_found(id))
    }

    pub(crate) fn place(&self, shard: ShardKey) -> Place {
        match self.index(shard) {
            Some(index) => self.shards[index].1.clone().map_or(Place::Unknown, Place::Leader),
            None if self.overlapping(shard.hashes).next().is_some() => Place::Replaced,
            None => Place::Unknown,
        }
    }

    /// The shards that own any of `hashes`, with a vacant key for each hole between them.
    pub(crate) fn owners(&self, hashes: HashRange) -> Vec<ShardKey> {
        let mut owners = Vec::new();
        let mut next = Some(hashes.min);
        for shard in self.overlapping(hashes) {
            if let Some(min) = next.filter(|&min| min < shard.hashes.min) {
                owners.push(ShardKey::vacant(HashRange { min, max: shard.hashes.min - 1 }));
            }
            owners.push(shard);
            next = shard.hashes.max.checked_add(1);
        }
        if let Some(min) = next.filter(|&min| min <= hashes.max) {
            owners.push(ShardKey::vacant(HashRange { min, max: hashes.max }));
        }
        owners
    }

    pub(crate) fn to_public(&self) -> Vec<Shard> {
        let public = |(key, leader): &(ShardKey, Option<Address>)| Shard {
            id: key.id,
            hashes: key.hashes.min..=key.hashes.max,
            leader: leader.as_ref().map(Address::to_string),
        };
        self.shards.iter().map(public).collect()
    }

    fn overlapping(&self, hashes: HashRange) -> impl Iterator<Item = ShardKey> {
        let first = self.shards.partition_point(|(key, _)| key.hashes.max < hashes.min);
        let keys = self.shards[first..].iter().map(|(key, _)| *key);
        keys.take_while(move |key| key.hashes.min <= hashes.max)
    }
}

#[cfg(test)]
mod tests {
    use oxeye_proto::messages::{Int32HashRange, ShardAssignment};

    use super::*;

    fn map(shards: &[(i64, u32, u32, &str)]) -> Result<ShardMap> {
        let assignment = |&(shard, min, max, leader): &(i64, u32, u32, &str)| ShardAssignment {
            shard,
            leader: leader.into(),
            int32_hash_range: Some(Int32HashRange {
                min_hash_inclusive: min,
                max_hash_inclusive: max,
            }),
        };
        let assignments = shards.iter().map(assignment).collect();
        let message =
            NamespaceShardsAssignment { assignments, shard_key_router: 1, key_sorting: 77 };
        ShardMap::new(&message, Address::parse)
    }

    fn key(id: i64, min: u32, max: u32) -> ShardKey {
        ShardKey { id, hashes: HashRange { min, max } }
    }

    #[test]
    fn holes_are_vacant_and_overlaps_are_refused() {
        let holed = map(&[(7, 20, 29, "a"), (5, 0, 9, "")]).unwrap();
        let expected = [key(5, 0, 9), key(-1, 10, 19), key(7, 20, 29), key(-1, 30, u32::MAX)];
        assert_eq!(holed.owners(HashRange::ALL), expected);
        assert_eq!(holed.owners(HashRange::point(25)), [key(7, 20, 29)]);
        assert_eq!(holed.order, None);
        assert!(map(&[(0, 0, 10, "a"), (1, 10, 20, "a")]).is_err());
    }

    #[test]
    fn a_shard_is_replaced_only_when_another_owns_its_hashes() {
        let map = map(&[(7, 20, 29, "a"), (5, 0, 9, "")]).unwrap();
        assert_eq!(map.place(key(7, 20, 29)).leader(), Address::parse("a").ok().as_ref());
        assert!(matches!(map.place(key(5, 0, 9)), Place::Unknown));
        assert!(matches!(map.place(key(6, 10, 19)), Place::Unknown));
        assert!(matches!(map.place(key(7, 20, 39)), Place::Replaced));
    }
}
