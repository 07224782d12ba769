//! Gets, lists and scans.

mod direct;
mod entries;
mod garbled;
mod get;
mod index_get;
mod lane;
mod merge;
mod order;
mod plan;
mod reader;
mod run;
mod scan;
mod shard_scan;

use oxeye_proto::hash::{HashRange, key_hash};

pub(crate) use direct::{is_oxeye, read as read_directly};
pub use get::Get;
pub(crate) use order::find_order;
pub(crate) use run::Run;
pub use scan::{Rows, Scan};
pub use shard_scan::Row;

use crate::context::Context;
use crate::lane::Target;
use crate::routing::ShardKey;
use crate::{Error, ErrorKind, Result};

/// How often a read of several shards starts again because one of them was split.
const RESTARTS: usize = 8;

/// Runs `read` on the shards that `target` means, and on their children if they are split first.
async fn on_shards<T, Fut: Future<Output = Result<T>>>(
    context: &Context,
    target: &Target,
    mut read: impl FnMut(Vec<ShardKey>) -> Fut,
) -> Result<T> {
    let hashes = match target {
        Target::Shard(id) => return read(vec![context.shard_map().await?.by_id(*id)?]).await,
        Target::Partition(key) => HashRange::point(key_hash(key)),
        Target::Implied => HashRange::ALL,
    };
    let mut restarts = 0..RESTARTS;
    loop {
        let owners = context.router.owners(hashes, context.config.request_timeout);
        match read(context.while_open(owners).await?).await {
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
