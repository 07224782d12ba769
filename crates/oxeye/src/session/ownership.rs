//! Proving that a session's id is still this client's.
//!
//! An id is an offset in the shard's log, so a wiped, restored or rewound shard gives it out again.
//! Heartbeats, puts and closes name only the id, and would then act on another client's session.

use std::collections::BTreeMap;

use bytes::Bytes;
use oxeye_proto::hash::key_hash;
use oxeye_proto::internal;
use oxeye_proto::messages::{GetRequest, GetResponse, PutRequest, Status, Version, WriteRequest};

use prost::Message;

use super::Session;
use super::stored::Metadata;
use crate::cluster::{Cluster, ShardKey, direct};
use crate::runtime::lock;
use crate::transport::{Address, exact};
use crate::types::{Error, ErrorKind, Result};

/// What the keys of markers start with.
const MARKERS: &str = "/oxeye/session/v1/";

#[derive(Default)]
pub(super) struct Ownership {
    proof: Proof,
    /// By shard, the path on which the id was last found to be ours. A failed heartbeat removes it.
    confirmed: BTreeMap<i64, Path>,
}

/// What in the store tells this session from a later one with its id.
#[derive(Clone, Default)]
enum Proof {
    /// Its own record, which was created at this time.
    Record { created_ms: u64 },
    /// An ephemeral record with this unique key, where internal keys cannot be read.
    Marker(Bytes),
    /// The token allows neither, which leaves the session's own records. Without any, it lasts
    /// only while its path is undisturbed.
    #[default]
    OwnRecords,
}

/// A server that starts again ends the assignments call, so the path is then another.
#[derive(PartialEq)]
struct Path {
    leader: Address,
    assignment_failures: u64,
}

impl Path {
    fn now(cluster: &Cluster, leader: &Address) -> Self {
        Self { leader: leader.clone(), assignment_failures: cluster.router.health().failures }
    }
}

/// One session at one shard's leader.
#[derive(Clone, Copy)]
pub(super) struct SessionAt<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) address: &'a Address,
    pub(super) shard: ShardKey,
    pub(super) session: &'a Session,
}

impl SessionAt<'_> {
    /// Finds the proof of a session that has just been created.
    pub(super) async fn establish(self) -> Result<()> {
        let path = Path::now(self.cluster, self.address);
        let proof = match self.read_record().await {
            // In the child of an idle split, a new session can overwrite an inherited one. Closing
            // either would end both, so this one is left to expire.
            Ok(Some((version, true))) if version.modifications_count == 0 => {
                Proof::Record { created_ms: version.created_timestamp }
            }
            Ok(Some(_)) => return Err(Error::unavailable("the new session's id is in use")),
            Err(error) if error.is_transient() => return Err(error),
            Ok(None) | Err(_) => self.put_marker().await?.unwrap_or_default(),
        };
        *lock(&self.session.0.ownership) =
            Ownership { proof, confirmed: [(self.shard.id, path)].into() };
        Ok(())
    }

    /// Whether anything has happened, since the last check, that a restart would cause.
    pub(super) fn is_disturbed(self) -> bool {
        let path = Path::now(self.cluster, self.address);
        lock(&self.session.0.ownership).confirmed.get(&self.shard.id) != Some(&path)
    }

    pub(super) fn disturb(self) {
        lock(&self.session.0.ownership).confirmed.remove(&self.shard.id);
    }

    /// Checks that the id is ours. If it is not, the error is `SessionLost`.
    pub(super) async fn confirm(self) -> Result<()> {
        use ErrorKind::{SessionLost, Tls, Unauthenticated};
        let (path, was_disturbed) = (Path::now(self.cluster, self.address), self.is_disturbed());
        let proof = lock(&self.session.0.ownership).proof.clone();
        match self.check(&proof).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(error) if matches!(error.kind(), SessionLost | Unauthenticated | Tls) => {
                return Err(error);
            }
            Err(error) if self.is_disturbed() => {
                let why = "cannot tell whether the session's id is still this client's";
                return Err(match proof {
                    Proof::OwnRecords => Error::new(SessionLost, why).because(error),
                    _ => Error::unavailable(why).because(error),
                });
            }
            // Internal keys were withdrawn, and nothing else has happened.
            Err(_) if matches!(proof, Proof::Record { .. }) && !self.session.is_lost() => {
                if let Some(marker) = self.put_marker().await? {
                    lock(&self.session.0.ownership).proof = marker;
                }
            }
            _ => {}
        }
        lock(&self.session.0.ownership).confirmed.insert(self.shard.id, path);
        if was_disturbed {
            self.session.0.recoveries.send_replace(());
        }
        Ok(())
    }

    async fn check(self, proof: &Proof) -> Result<()> {
        let why = match proof {
            Proof::Record { created_ms } => match self.read_record().await? {
                Some((version, true))
                    if (version.created_timestamp, version.modifications_count)
                        == (*created_ms, 0) =>
                {
                    return Ok(());
                }
                Some(_) => "the server has given the session's id to another",
                None => "the server no longer has the session",
            },
            Proof::Marker(key) => match self.read_marker(key).await? {
                Some(version) if version.session_id == Some(self.session.id()) => return Ok(()),
                _ => "the server no longer has the session's marker",
            },
            Proof::OwnRecords => match self.has_own_record().await? {
                Some(true) => return Ok(()),
                Some(false) => "the server no longer has the session's records",
                None => {
                    let why = "it has no record, and the client may neither read under `__oxia/` \
                               nor write under `/oxeye/`";
                    return Err(Error::new(ErrorKind::PermissionDenied, why));
                }
            },
        };
        Err(Error::new(ErrorKind::SessionLost, why))
    }

    /// The version of the session's record, and whether it bears this client's identity.
    async fn read_record(self) -> Result<Option<(Version, bool)>> {
        let Self { cluster, shard, session, .. } = self;
        let gets =
            vec![exact(internal::session_key(session.id()), true), exact(internal::TERM, true)];
        let mut replies = self.read_on(shard, gets).await?;
        let record = replies.swap_remove(0);
        let Some(version) = record.version else {
            // Every shard has a term, so a path that misses that one hides them all.
            let hidden = || Error::new(ErrorKind::Unsupported, "internal keys read as missing");
            return replies[0].version.as_ref().map(|_| None).ok_or_else(hidden);
        };
        let metadata =
            Metadata::decode(record.value.unwrap_or_default()).map_err(Error::protocol)?;
        Ok(Some((version, metadata.identity == cluster.identity)))
    }

    async fn read_marker(self, key: &Bytes) -> Result<Option<Version>> {
        // After a split it is on one child, and speaks for both.
        let place = match self.shard.hashes.contains(key_hash(key)) {
            true => self.shard,
            false => self.cluster.in_time(self.cluster.owner(key)).await?,
        };
        Ok(self.read_on(place, vec![exact(key.clone(), true)]).await?.swap_remove(0).version)
    }

    /// Reads from this very leader, or from that of `place` if it is another child.
    pub(super) async fn read_on(
        self,
        place: ShardKey,
        gets: Vec<GetRequest>,
    ) -> Result<Vec<GetResponse>> {
        let Self { cluster, address, shard, .. } = self;
        let replies = match place == shard {
            true => cluster.in_time(cluster.pool.read(address, shard.id, gets)).await,
            false => cluster.in_time(direct::read(cluster, place, gets)).await,
        };
        replies.map_err(|error| match error.kind() {
            ErrorKind::ShardNotFound => Error::unavailable("the session's shard was split"),
            _ => error,
        })
    }

    /// There is none if the write is refused.
    async fn put_marker(self) -> Result<Option<Proof>> {
        let Self { cluster, address, shard, session } = self;
        let mut rng = cluster.pool.randomness.fork();
        // A split divides records by their hash, so the key must be one of the shard's own.
        let keys = std::iter::repeat_with(|| format!("{MARKERS}{:032x}", rng.u128(..)));
        let owned = keys.take(1 << 20).find(|key| shard.hashes.contains(key_hash(key.as_bytes())));
        let Some(key) = owned.map(Bytes::from) else { return Ok(None) };
        let put = PutRequest {
            key: key.clone(),
            session_id: Some(session.id()),
            client_identity: Some(cluster.identity.clone()),
            ..PutRequest::default()
        };
        let write = WriteRequest { shard: Some(shard.id), puts: vec![put], ..Default::default() };
        let put = || cluster.in_time(cluster.pool.write(address, &write));
        let mut result = put().await;
        // Some gateways refuse with a server's error, but one such error is no refusal.
        for _ in 0..2 {
            if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Server) {
                result = put().await;
            }
        }
        match result {
            Ok(reply) => match reply.puts.first().map(|put| Status::try_from(put.status)) {
                Some(Ok(Status::Ok)) => Ok(Some(Proof::Marker(key))),
                Some(Ok(Status::SessionDoesNotExist)) => {
                    Err(Error::unavailable("the session has ended"))
                }
                _ => Ok(None),
            },
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(None),
        }
    }
}

impl Session {
    /// Checks that the id is still its own at `address`, and announces the loss if not.
    pub(crate) async fn confirm(
        &self,
        cluster: &Cluster,
        shard: ShardKey,
        address: &Address,
    ) -> Result<()> {
        let result = SessionAt { cluster, address, shard, session: self }.confirm().await;
        result.inspect_err(|error| {
            if error.kind() == ErrorKind::SessionLost {
                self.lose(error.clone());
            }
        })
    }

    /// Whether the session's record could be read, and so perhaps its links can be listed.
    pub(crate) fn shows_internal_keys(&self) -> bool {
        matches!(lock(&self.0.ownership).proof, Proof::Record { .. })
    }

    /// Whether it has to be told [what the client writes](Self::note_record).
    pub(crate) fn needs_own_records(&self) -> bool {
        matches!(lock(&self.0.ownership).proof, Proof::OwnRecords)
    }
}
