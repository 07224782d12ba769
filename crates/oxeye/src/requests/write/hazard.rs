//! Writes that only some servers get right, and finding out whether a shard's leader is one.
//!
//! No server names its version. Each question is asked once for a write stream, and only when a
//! write raises it: a server that is replaced ends the stream. Where the answer cannot be had, the
//! write is refused.

use std::time::Duration;

use futures_util::future::join_all;
use oxeye_proto::internal;
use oxeye_proto::messages::{Empty, PutRequest, SessionRequest, Status, WriteRequest};
use oxeye_proto::method::Method;
use oxeye_proto::refusal::Reason;
use tokio::time::{Instant, timeout};

use super::job::{Operation, PutOptions, WriteJob};
use crate::cluster::{Cluster, ShardKey, direct, on_leader};
use crate::types::{Error, ErrorKind, KeyOrder, Result};

/// How long writes are refused before the server is asked again.
const REFUSAL_KEPT: Duration = Duration::from_secs(5);
/// How long a node that does not lead the shard has to show its version.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hazard {
    /// v0.16 logs such a write, fails to encode its event, and exits whenever it replays the log.
    NotUtf8,
    /// Oxia's hierarchical order stores `/` as 0xFF, and turns every 0xFF back into `/`.
    SlashTwin,
    /// Under the natural order, Oxia finds a session's records only if their escaped keys sort
    /// below `/`.
    LateFirstByte,
    /// Oxia leaves a record's index entries behind when its session ends.
    IndexedEphemeral,
    /// The same, where the entries cannot be [stamped](super::stamp) since the key is not
    /// known in advance.
    IndexedEphemeralSequence,
}

const ALL: [Hazard; 5] = [
    Hazard::NotUtf8,
    Hazard::SlashTwin,
    Hazard::LateFirstByte,
    Hazard::IndexedEphemeral,
    Hazard::IndexedEphemeralSequence,
];

/// The hazards of one write.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hazards(u8);

impl Hazards {
    /// Whether this key or partition key raises none by itself.
    #[inline]
    pub(super) fn spare(key: &[u8]) -> bool {
        key.is_ascii() || str::from_utf8(key).is_ok()
    }

    #[inline]
    pub(super) fn of(key: &[u8], operation: &Operation) -> Self {
        let mut hazards = Self::default();
        if !Self::spare(key) {
            hazards.text(key);
            let is_put = matches!(operation, Operation::Put { .. });
            hazards.set(Hazard::SlashTwin, is_put && key.contains(&0xFF) && key.contains(&b'/'));
        }
        match operation {
            Operation::Put { options: Some(options), .. } => hazards.options(key, options),
            Operation::Delete { partition_key: Some(key), .. } => hazards.text(key),
            Operation::DeleteRange { end } => hazards.text(end),
            _ => {}
        }
        hazards
    }

    fn options(&mut self, key: &[u8], options: &PutOptions) {
        let PutRequest { partition_key, secondary_indexes, .. } = &options.request;
        self.text(partition_key.as_deref().unwrap_or_default());
        for part in secondary_indexes.iter().flat_map(|it| [&it.index_name, &it.secondary_key]) {
            self.text(part);
            self.set(Hazard::SlashTwin, part.contains(&0xFF));
        }
        if options.is_ephemeral() {
            self.set(Hazard::LateFirstByte, internal::escape(key).next() > Some(b'/'));
            let indexed = match options.sequence {
                true => Hazard::IndexedEphemeralSequence,
                false => Hazard::IndexedEphemeral,
            };
            self.set(indexed, !secondary_indexes.is_empty());
        }
    }

    fn text(&mut self, bytes: &[u8]) {
        self.set(Hazard::NotUtf8, str::from_utf8(bytes).is_err());
    }

    fn set(&mut self, hazard: Hazard, applies: bool) {
        self.0 |= u8::from(applies) << hazard as u8;
    }

    #[inline]
    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn iter(self) -> impl Iterator<Item = Hazard> {
        ALL.into_iter().filter(move |hazard| self.0 >> *hazard as u8 & 1 == 1)
    }
}

/// What becomes of the writes with some hazard on one server.
#[derive(Clone)]
pub(super) enum Verdict {
    Send,
    SendStamped,
    /// Until then. A gateway that kept the answer back may not do so for ever.
    Refuse(Error, Instant),
}

/// What is known of the server at the other end of a write stream.
#[derive(Default)]
pub(super) struct Verdicts(Box<[Option<Verdict>; ALL.len()]>);

impl Verdicts {
    pub(super) fn insert(&mut self, hazard: Hazard, verdict: Verdict) {
        self.0[hazard as usize] = Some(verdict);
    }

    /// Readies `job` for this server, or names the hazard that has to be [`examine`]d first.
    pub(super) fn apply(&self, job: &mut WriteJob) -> Result<Option<Hazard>> {
        let mut stamped = false;
        for hazard in job.hazards.iter() {
            match &self.0[hazard as usize] {
                Some(Verdict::Send) => {}
                Some(Verdict::SendStamped) => stamped = true,
                Some(Verdict::Refuse(error, until)) if Instant::now() < *until => {
                    return Err(error.clone());
                }
                Some(Verdict::Refuse(..)) | None => return Ok(Some(hazard)),
            }
        }
        if let Operation::Put { options: Some(options), .. } = &mut job.operation {
            options.stamped = stamped;
        }
        Ok(None)
    }
}

/// Asks the shard's leader what `hazard` depends on. An error says nothing about the server.
pub(super) async fn examine(cluster: &Cluster, shard: ShardKey, hazard: Hazard) -> Result<Verdict> {
    let is_safe_in = async |order| {
        Ok(cluster.key_order().await? == order || direct::is_oxeye(cluster, shard).await?)
    };
    let (verdict, cause) = match hazard {
        Hazard::NotUtf8 => (
            is_past_v0_16(cluster, shard).await.map(send_if),
            "a key, bound or index entry that is not UTF-8 needs Oxia v0.17 or later, since it can \
             keep an older server from starting again",
        ),
        Hazard::SlashTwin => (
            is_safe_in(KeyOrder::Natural).await.map(send_if),
            "under the hierarchical key order, Oxia reads the byte 0xFF back as `/` in a key with \
             a slash and in an index entry",
        ),
        Hazard::LateFirstByte => (
            is_safe_in(KeyOrder::Hierarchical).await.map(send_if),
            "under the natural key order, Oxia keeps an ephemeral record for ever if its key \
             starts with a letter, a digit or one of `_~=:@`; start it with `/`",
        ),
        Hazard::IndexedEphemeral => (
            match direct::is_oxeye(cluster, shard).await {
                Ok(false) => takes_stamps(cluster, shard).await,
                other => other.map(send_if),
            },
            "Oxia keeps the index entries of an ephemeral record after its session, and the \
             client may not mark them as that record's here",
        ),
        Hazard::IndexedEphemeralSequence => (
            direct::is_oxeye(cluster, shard).await.map(send_if),
            "Oxia keeps the index entries of an ephemeral sequence put after its session, and \
             would show the next record with that number under them",
        ),
    };
    let refusal = Error::new(ErrorKind::Unsupported, cause);
    let until = Instant::now() + REFUSAL_KEPT;
    match verdict {
        Ok(verdict) => Ok(verdict.unwrap_or(Verdict::Refuse(refusal, until))),
        Err(error) if is_unanswerable(&error) => {
            let doubt = Error::new(error.kind(), "this server could not be shown to be safe");
            Ok(Verdict::Refuse(refusal.because(doubt.because(error)), until))
        }
        Err(error) => Err(error),
    }
}

fn send_if(is_safe: bool) -> Option<Verdict> {
    is_safe.then_some(Verdict::Send)
}

fn is_unanswerable(error: &Error) -> bool {
    use ErrorKind::{InvalidArgument, PermissionDenied, Unsupported};
    matches!(error.kind(), PermissionDenied | Unsupported | InvalidArgument)
}

/// v0.17 changed the form of its refusals, and no session has a negative id.
async fn is_past_v0_16(cluster: &Cluster, shard: ShardKey) -> Result<bool> {
    let request = &SessionRequest { shard: shard.id, session_id: -1 };
    let beat = |address| async move {
        match cluster.pool.unary::<Empty>(&address, Method::KeepAlive, request).await {
            Err(error) if error.refused_as() == Some(Reason::SessionNotFound) => {
                Ok(!error.has_legacy_status())
            }
            Err(error) if error.kind() != ErrorKind::Server => Err(error),
            _ => Ok(false),
        }
    };
    // A follower replays the write too. It gives its version away as it refuses to lead.
    let is_old = async |node| {
        let beat = cluster.pool.unary::<Empty>(&node, Method::KeepAlive, request);
        matches!(timeout(FOLLOWER_TIMEOUT, beat).await, Ok(Err(error)) if error.has_legacy_status())
    };
    Ok(on_leader(cluster, shard, cluster.config.request_timeout, beat).await?
        && !join_all(cluster.router.nodes().into_iter().map(is_old)).await.contains(&true))
}

/// Tries a stamp that cannot apply, by itself, so that a refusal fails no batch.
async fn takes_stamps(cluster: &Cluster, shard: ShardKey) -> Result<Option<Verdict>> {
    let (key, expected_version_id) = (internal::INDEXES.into(), Some(i64::MAX));
    let puts = vec![PutRequest { key, expected_version_id, ..PutRequest::default() }];
    let request = &WriteRequest { shard: Some(shard.id), puts, ..WriteRequest::default() };
    let write = |address| async move { cluster.pool.write(&address, request).await };
    let response = on_leader(cluster, shard, cluster.config.request_timeout, write).await?;
    let was_tried = response.puts.iter().any(|it| it.status == Status::UnexpectedVersionId as i32);
    Ok(was_tried.then_some(Verdict::SendStamped))
}
