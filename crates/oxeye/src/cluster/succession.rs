//! Which leader the client follows on each shard, given what it has been told. No clock and no I/O.
//!
//! Assignments have no version, and a node that is cut off serves old ones, which may name that very
//! node. So only a change that one call reports is known to be a step forward. Any other leader that
//! they name is a [`Dispute`], and the client stays where it is until that is settled.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{ShardKey, ShardMap};
use crate::transport::Address;

#[derive(Default)]
pub(super) struct Succession {
    /// The last snapshot, as it came.
    pub(super) announced: Option<Arc<ShardMap>>,
    followed: BTreeMap<ShardKey, Address>,
}

/// A shard for which the assignments name another leader than the client follows.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Dispute {
    pub(super) shard: ShardKey,
    pub(super) followed: Address,
    pub(super) named: Address,
}

impl Succession {
    /// Takes in a snapshot. `continues` says that the last one came on the same call.
    pub(super) fn announce(&mut self, map: ShardMap, continues: bool) {
        let before = self.announced.take().filter(|_| continues);
        let mut followed = std::mem::take(&mut self.followed);
        for shard in map.keys() {
            let named = map.leader(shard);
            let is_news = before.as_ref().is_some_and(|before| before.leader(shard) != named);
            let kept = followed.remove(&shard).filter(|_| !is_news || named.is_none());
            self.followed.extend(kept.or(named.cloned()).map(|leader| (shard, leader)));
        }
        self.announced = Some(Arc::new(map));
    }

    /// Follows `successor`, unless the client has left `deposed` meanwhile.
    pub(super) fn hand_on(&mut self, shard: ShardKey, deposed: &Address, successor: &Address) {
        if let Some(followed) = self.followed.get_mut(&shard).filter(|it| *it == deposed) {
            *followed = successor.clone();
        }
    }

    pub(super) fn disputes(&self) -> Vec<Dispute> {
        let dispute = |(&shard, followed): (&ShardKey, &Address)| {
            let named =
                self.announced.as_ref()?.leader(shard).filter(|named| *named != followed)?;
            Some(Dispute { shard, followed: followed.clone(), named: named.clone() })
        };
        self.followed.iter().filter_map(dispute).collect()
    }

    /// The map to route by.
    pub(super) fn map(&self) -> Option<Arc<ShardMap>> {
        let mut map = self.announced.clone()?;
        for Dispute { shard, followed, .. } in self.disputes() {
            Arc::make_mut(&mut map).set_leader(shard, followed);
        }
        Some(map)
    }
}
