//! `health`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use oxeye::Shard;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::logs;
use crate::options::Connection;
use crate::output::Output;

/// A probe must not outlast its own period.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Any key will do: that it is missing is an answer too.
const KEY: &str = "/oxeye/health";

pub(crate) async fn run(connection: &Connection, out: &mut Output) -> Result<()> {
    logs::hush();
    let time_limit = connection.request_timeout.unwrap_or(TIMEOUT);
    let deadline = Instant::now() + time_limit;
    let client = connection.builder()?.request_timeout(time_limit).connect().await?;
    let shards = client.shards();
    let ask = async |shard: &Shard| {
        let answer = timeout_at(deadline, client.get(KEY).shard(shard.id).without_value()).await;
        let silent = |_| match &shard.leader {
            Some(leader) => {
                anyhow!("no answer within {time_limit:?} (shard {}, at {leader})", shard.id)
            }
            None => anyhow!("shard {} has no leader", shard.id),
        };
        Ok::<_, anyhow::Error>(answer.map_err(silent)??)
    };
    let mut failures: Vec<_> =
        join_all(shards.iter().map(ask)).await.into_iter().filter(Result::is_err).collect();
    client.close().await;

    let hashes = |shard: &Shard| u64::from(shard.hashes.end() - shard.hashes.start()) + 1;
    let is_whole = shards.iter().map(hashes).sum::<u64>() == 1 << 32;
    let (all, failed) = (shards.len(), failures.len());
    if out.wants_json {
        out.json(&json!({"healthy": is_whole && failed == 0, "shards": all, "failed": failed}))?;
    }
    failures
        .pop()
        .transpose()
        .with_context(|| format!("{failed} of {all} shards did not answer"))?;
    ensure!(is_whole, "some keys have no shard");
    if out.wants_json {
        Ok(())
    } else {
        out.line(format_args!("healthy: {all} of {all} shards answer"))
    }
}
