//! Deleting the records under a prefix.
//!
//! Under the hierarchical order a prefix is a range for each depth, and no bounds fit those exactly.
//! So the keys are listed, and each is deleted on the shard that has it.

use std::pin::pin;

use futures_util::TryStreamExt;

use super::Recipes;
use crate::cluster::Target;
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::types::{Error, ErrorKind, Key, Result};

/// How many deletes are on their way at once.
const WINDOW: usize = 2000;

impl Recipes {
    pub(crate) async fn delete_prefix(&self, prefix: Key) -> Result<u64> {
        if prefix.is_empty() {
            return Err(Error::invalid("the prefix is empty, which would delete every record"));
        }
        let mut progress = Progress::default();
        match self.delete_everywhere(&prefix, &mut progress).await {
            Ok(()) => Ok(progress.deleted),
            Err(error) if progress.has_sent && !error.may_have_applied() => {
                let why =
                    format_args!("only some records may be deleted, {} for sure", progress.deleted);
                Err(Error::new(ErrorKind::OutcomeUnknown, why).because(error))
            }
            Err(error) => Err(error),
        }
    }

    async fn delete_everywhere(&self, prefix: &Key, progress: &mut Progress) -> Result<()> {
        'split: loop {
            for shard in self.cluster.shard_map().await?.to_public() {
                match self.delete_on(shard.id, prefix, progress).await {
                    Err(error) if error.kind() == ErrorKind::ShardNotFound => continue 'split,
                    result => result?,
                }
            }
            return Ok(());
        }
    }

    async fn delete_on(&self, shard: i64, prefix: &Key, progress: &mut Progress) -> Result<()> {
        let target = Target::Shard(shard);
        let list = request::Scan { prefix: prefix.clone(), target, ..Default::default() };
        let keys = self.requests.scan::<Key>(list, KeepAlive::default()).await?;
        let delete = |key| {
            progress.has_sent = true;
            let target = Target::Shard(shard);
            self.requests.write(request::Delete {
                key,
                target,
                if_version: None,
                repeatable: false,
            })
        };
        let mut deletes = pin!(keys.map_ok(delete).try_buffered(WINDOW));
        while let Some(was_there) = deletes.try_next().await? {
            progress.deleted += u64::from(was_there);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Progress {
    has_sent: bool,
    deleted: u64,
}
