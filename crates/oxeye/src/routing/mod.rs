//! Which shard owns a key, and which node leads that shard.

mod leadership;
mod map;
mod pursuit;
mod router;
mod succession;

pub(crate) use leadership::Rank;
pub(crate) use map::{Place, ShardKey, ShardMap};
pub(crate) use pursuit::{Pursuit, read, retry};
pub(crate) use router::{Router, Routing};
