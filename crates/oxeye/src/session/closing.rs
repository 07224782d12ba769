//! Ending a session on the server, and deleting the records that the server would leave behind.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use oxeye_proto::messages::{DeleteRequest, ListResponse, WriteRequest};
use oxeye_proto::method::Method;

use super::ownership::SessionAt;
use super::stored::Links;
use super::{Session, Sessions};
use crate::cluster::{Cluster, ShardKey, on_leader};
use crate::transport::{Address, decode, exact};
use crate::types::{ErrorKind, Result};

/// How many leftover records are read and deleted at a time.
const BATCH: usize = 500;

pub(super) async fn close(sessions: &Sessions, session: &Session, lost: bool) {
    let cluster = &*sessions.cluster;
    let Some(map) = cluster.router.current() else { return };
    let shards: &Vec<_> = &map.keys().filter(|&shard| session.covers(shard)).collect();
    let closes = shards.iter().map(|&shard| {
        on_leader(cluster, shard, time_limit(cluster), move |address| async move {
            let site = SessionAt { cluster, address: &address, shard, session };
            match close_at(sessions, site, shards, lost).await {
                // A closing client does not wait for a server that is down. The session expires.
                Err(error) if error.refusal().is_none() && cluster.is_closing() => Ok(()),
                result => result,
            }
        })
    });
    join_all(closes).await;
}

fn time_limit(cluster: &Cluster) -> Duration {
    cluster.config.session_timeout.max(Duration::from_secs(30))
}

/// It fails with `SessionLost`, and does nothing, unless the id is still this session's.
async fn close_at(
    sessions: &Sessions,
    site: SessionAt<'_>,
    shards: &[ShardKey],
    lost: bool,
) -> Result<()> {
    let SessionAt { cluster, shard, session, .. } = site;
    let (was_split, has_links) = (shard != session.0.shard, session.shows_internal_keys());
    // A rewound child gives the id to another as soon as it expires, which can be between a check
    // and the close. So only the records go, each by its owner's name and its version.
    if lost && was_split {
        if has_links {
            site.confirm().await?;
            delete_linked(site, shards).await?;
        }
        return Ok(());
    }
    site.confirm().await?;
    if lost {
        let _turn = sessions.turn(shard).await;
        if sessions.find(shard).is_some_and(|new| new.id() == session.id()) {
            return Ok(());
        }
    }
    // v0.17.1 can put a record with a partition key on one child, and its link on the other.
    if was_split && has_links {
        let others: Vec<_> = shards.iter().copied().filter(|&other| other != shard).collect();
        let deleted = cluster.in_time(delete_linked(site, &others)).await;
        deleted.unwrap_or_else(|error| tracing::debug!(%error, "cannot delete leftover records"));
    }
    match site.call(Method::CloseSession).await {
        // The session is stored, yet denied. That is an election, or a server that has forgotten it
        // in a restart, as v0.17.1 does under the natural order. Nothing would expire there.
        Err(denial) if denial.kind() == ErrorKind::SessionLost && has_links => {
            delete_linked(site, &[shard]).await
        }
        Err(denial) if denial.kind() == ErrorKind::SessionLost => Err(super::passing(&denial)),
        result => result,
    }
}

/// Deletes from `shards` the session's records to which it has links at `site`.
async fn delete_linked(site: SessionAt<'_>, shards: &[ShardKey]) -> Result<()> {
    let SessionAt { cluster, address, shard, session } = site;
    let links = Links::of(session.id());
    let mut list =
        cluster.pool.internal_range(address, shard.id, Method::List, links.range(b"")).await?;
    while let Some(message) = cluster.in_time(list.message()).await? {
        let listed = decode::<ListResponse>(message)?.keys;
        let keys: Vec<_> =
            listed.iter().filter_map(|link| links.target(link)).map(Bytes::from).collect();
        for keys in keys.chunks(BATCH) {
            let deletes = shards.iter().map(|&shard| {
                let attempt = move |at: Address| async move {
                    cluster.in_time(delete(SessionAt { address: &at, shard, ..site }, keys)).await
                };
                on_leader(cluster, shard, time_limit(cluster), attempt)
            });
            join_all(deletes).await.into_iter().collect::<Result<()>>()?;
        }
    }
    Ok(())
}

/// Deletes those of `keys` whose records are the session's.
async fn delete(site: SessionAt<'_>, keys: &[Bytes]) -> Result<()> {
    let SessionAt { cluster, address, shard, session } = site;
    let gets = keys.iter().map(|key| exact(key.clone(), false));
    let records = cluster.pool.read(address, shard.id, gets.collect()).await?;
    let deletes = keys.iter().zip(records).filter_map(|(key, record)| {
        let version = record.version?;
        let is_own = version.session_id == Some(session.id())
            && version.client_identity.as_ref() == Some(&cluster.identity);
        is_own.then(|| DeleteRequest {
            key: key.clone(),
            expected_version_id: Some(version.version_id),
            ..DeleteRequest::default()
        })
    });
    let write =
        WriteRequest { shard: Some(shard.id), deletes: deletes.collect(), ..Default::default() };
    if !write.deletes.is_empty() {
        cluster.pool.write(address, &write).await?;
    }
    Ok(())
}
