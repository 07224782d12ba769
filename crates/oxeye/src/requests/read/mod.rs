//! Gets, lists and scans.

mod batcher;
mod entries;
mod garbled;
mod get;
mod group;
mod index_get;
mod merge;
mod plan;
mod reader;
mod scan;
mod shard_scan;

use oxeye_proto::hash::{HashRange, key_hash};

use crate::cluster::{Cluster, ShardKey, Target};
use crate::types::{Error, ErrorKind, Result};

pub(super) use group::GetGroup;
pub use scan::Rows;
pub use shard_scan::Row;

/// How often a read of several shards starts again because one of them was split.
const RESTARTS: usize = 8;

/// Runs `read` on the shards that `target` means, and on their children if they are split first.
async fn on_shards<T, Fut: Future<Output = Result<T>>>(
    cluster: &Cluster,
    target: &Target,
    mut read: impl FnMut(Vec<ShardKey>) -> Fut,
) -> Result<T> {
    let hashes = match target {
        Target::Shard(id) => return read(vec![cluster.shard_map().await?.by_id(*id)?]).await,
        Target::PartitionKey(key) => HashRange::point(key_hash(key)),
        Target::Auto => HashRange::ALL,
    };
    let mut restarts = 0..RESTARTS;
    loop {
        match read(cluster.while_open(cluster.owners(hashes)).await?).await {
            Err(error) if error.kind() == ErrorKind::ShardNotFound && restarts.next().is_some() => {
            }
            result => return result,
        }
    }
}

fn check_index_name(name: &[u8]) -> Result<()> {
    if name.is_empty() || name.contains(&b'/') {
        return Err(Error::invalid("an index name is not empty and has no `/`"));
    }
    Ok(())
}
