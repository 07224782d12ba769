//! Finding out whether another client's session has ended, although a record of it is still there.
//!
//! A read that misses the session's record proves nothing: a gateway may hide it, and a deposed
//! leader may never have had it. The status of a put is the shard's own word.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;

use oxeye_proto::internal;
use oxeye_proto::messages::{
    DeleteRequest, Empty, GetResponse, PutRequest, SessionRequest, Status, WriteRequest,
};
use oxeye_proto::method::Method;
use prost::Message;
use tokio::time::Instant;

use super::Sessions;
use super::stored::Metadata;
use crate::cluster::{Cluster, ShardKey};
use crate::runtime::lock;
use crate::transport::{Address, exact};
use crate::types::{ErrorKind, KeyOrder, Result};

/// The key that a probe puts and deletes in one batch.
const PROBE: &[u8] = b"/oxeye/probe";
/// Where that is refused, its name beside the record in question.
const PROBE_BESIDE: &[u8] = b".oxeye-probe";
/// How long a probe's answer stands. Every subscriber of the shard gets an event for each.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
/// How long a session is remembered after the last question about it.
const MEMORY: Duration = Duration::from_secs(20 * 60);

/// What is known of other clients' sessions, by shard and id. It outlasts a caller's wait, since a
/// forgotten session shows only over time.
#[derive(Default)]
pub(super) struct ForeignSessions(Mutex<BTreeMap<(i64, i64), Observed>>);

#[derive(Clone, Copy)]
struct Observed {
    asked: Instant,
    /// When it was last probed and not found to have ended.
    probed: Option<Instant>,
    /// The creation time of its record, and since when that has been left to expire.
    watched: Option<(u64, Instant)>,
    /// The term in which a heartbeat was sent for it, and when that was denied, if it was.
    tested: Option<(Term, Option<Instant>)>,
}

impl ForeignSessions {
    fn with<T>(&self, shard: ShardKey, id: i64, look: impl FnOnce(&mut Observed) -> T) -> T {
        let (mut all, asked) = (lock(&self.0), Instant::now());
        if !all.contains_key(&(shard.id, id)) {
            all.retain(|_, it| asked - it.asked < MEMORY);
        }
        let new = Observed { asked, probed: None, watched: None, tested: None };
        let observed = all.entry((shard.id, id)).or_insert(new);
        observed.asked = asked;
        look(observed)
    }
}

/// Another client's session.
pub(crate) struct ForeignSession<'a> {
    sessions: &'a Sessions,
    partition_key: &'a [u8],
    id: i64,
}

/// A term's number, and when it began on the server's clock.
type Term = (Option<i64>, u64);

impl<'a> ForeignSession<'a> {
    /// The session with this id on the shard of `partition_key`.
    pub(crate) fn new(sessions: &'a Sessions, partition_key: &'a [u8], id: i64) -> Self {
        Self { sessions, partition_key, id }
    }

    pub(crate) fn id(&self) -> i64 {
        self.id
    }

    /// Whether it has certainly ended. One that the server has forgotten is found only by asking
    /// for three of its timeouts.
    pub(crate) async fn has_ended(&self) -> Result<bool> {
        self.sessions.cluster.on_owner(self.partition_key, |shard| self.has_ended_on(shard)).await
    }

    async fn has_ended_on(&self, shard: ShardKey) -> Result<bool> {
        let Self { sessions, id, .. } = *self;
        let cluster @ Cluster { pool, .. } = &*sessions.cluster;
        let probed = sessions.foreign.with(shard, id, |it| it.probed);
        if probed.is_some_and(|at| at.elapsed() < PROBE_INTERVAL) {
            return Ok(false);
        }
        let read = |address: Address| async move {
            let gets = vec![exact(internal::session_key(id), true), exact(internal::TERM, true)];
            Ok((pool.read(&address, shard.id, gets).await?, address))
        };
        let shows_term = match cluster.ask(shard, read).await {
            Ok((replies, address)) if replies[0].version.is_some() => {
                return Ok(self.is_forgotten(shard, &address, &replies).await == Some(true));
            }
            Err(error) if error.is_transient_or_split() => return Err(error),
            read => read.is_ok_and(|(replies, _)| replies[1].version.is_some()),
        };
        let has_ended = match self.probe(shard, PROBE.into()).await? {
            Some(has_ended) => has_ended,
            // The read has to do, unless it misses this client's own session too.
            None if shows_term
                && sessions.find(shard).is_none_or(|it| it.shows_internal_keys()) =>
            {
                true
            }
            None => {
                let key = self.partition_key;
                let folder = key.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1);
                let beside = [&key[..folder], PROBE_BESIDE].concat();
                str::from_utf8(&beside).is_ok()
                    && self.probe(shard, beside.into()).await? == Some(true)
            }
        };
        if !has_ended {
            sessions.foreign.with(shard, id, |it| it.probed = Some(Instant::now()));
        }
        Ok(has_ended)
    }

    /// Whether the shard refuses a put of `key` in the session, unless the client may not write
    /// there. The batch leaves nothing behind.
    async fn probe(&self, shard: ShardKey, key: Bytes) -> Result<Option<bool>> {
        let cluster = &*self.sessions.cluster;
        let put = PutRequest { key: key.clone(), session_id: Some(self.id), ..Default::default() };
        let delete = DeleteRequest { key, op_index: 1, ..Default::default() };
        let (puts, deletes) = (vec![put], vec![delete]);
        let request = &WriteRequest { shard: Some(shard.id), puts, deletes, ..Default::default() };
        let write = |address| async move { cluster.pool.write(&address, request).await };
        let has_ended = Status::SessionDoesNotExist as i32;
        match cluster.ask(shard, write).await {
            Ok(reply) => Ok(Some(reply.puts.iter().any(|put| put.status == has_ended))),
            Err(error) if error.is_transient_or_split() => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Under the natural order, v0.17.1 begins a term without loading the stored sessions. They
    /// never expire, and their heartbeats are denied, so their owners give them up within a timeout.
    ///
    /// Only a heartbeat shows that, and it would renew a session that is loaded. So there is one in
    /// a term, and only after a wait in which a dead client's session would have expired.
    async fn is_forgotten(
        &self,
        shard: ShardKey,
        address: &Address,
        replies: &[GetResponse],
    ) -> Option<bool> {
        let sessions = self.sessions;
        let cluster @ Cluster { pool, .. } = &*sessions.cluster;
        let [session, term] = replies else { return None };
        let began = term.version.as_ref()?.modified_timestamp;
        let term = (term.value.as_deref().and_then(internal::number), began);
        let timeout = Metadata::decode(session.value.clone()?).ok()?.timeout_ms;
        let timeout = Duration::from_millis(timeout.into());
        let created = session.version.as_ref()?.created_timestamp;
        let (since, tested) = sessions.foreign.with(shard, self.id, |it| {
            if it.watched.take_if(|(of, _)| *of != created).is_some() {
                it.tested = None;
            }
            (it.watched.get_or_insert((created, Instant::now())).1, it.tested)
        });
        if let Some((_, denied)) = tested.filter(|(tested, _)| *tested == term) {
            return Some(denied?.elapsed() >= timeout);
        }
        if began <= created
            || since.elapsed() < timeout * 2
            || cluster.key_order().await.ok()? != KeyOrder::Natural
        {
            return None;
        }
        sessions.foreign.with(shard, self.id, |it| it.watched = Some((created, Instant::now())));
        let request = SessionRequest { shard: shard.id, session_id: self.id };
        let beat = pool.unary::<Empty>(address, Method::KeepAlive, &request);
        let denied = match cluster.in_time(beat).await {
            Ok(_) => None,
            Err(error) if error.kind() == ErrorKind::SessionLost => Some(Instant::now()),
            Err(_) => return None,
        };
        sessions.foreign.with(shard, self.id, |it| it.tested = Some((term, denied)));
        None
    }
}
