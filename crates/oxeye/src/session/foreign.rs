//! Finding out whether another client's session has ended, although a record of it is still there.
//!
//! A read that misses the session's record proves nothing: a gateway may hide it, and a deposed
//! leader may never have had it. Only the status of a put is the shard's own word.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::internal;
use oxeye_proto::messages::{
    DeleteRequest, Empty, GetResponse, PutRequest, SessionRequest, Status, WriteRequest,
    WriteResponse,
};
use oxeye_proto::method::Method;
use prost::Message;
use tokio::time::Instant;

use super::in_time;
use super::stored::{Metadata, get};
use crate::context::Context;
use crate::routing::{ShardKey, retry};
use crate::sync::lock;
use crate::transport::Address;
use crate::{ErrorKind, KeyOrder, Result};

/// The key that a probe puts and deletes in one batch.
const PROBE: &str = "/oxeye/probe";
/// How long a probe's answer stands. Every subscriber of the shard gets an event for each.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// When each session was last probed and not found to have ended, by shard and id.
#[derive(Default)]
pub(super) struct Probed(Mutex<BTreeMap<(i64, i64), Instant>>);

/// Another client's session.
pub(crate) struct ForeignSession<'a> {
    context: &'a Context,
    hash: u32,
    id: i64,
    since: Instant,
    /// The term in which a heartbeat was sent for it, and when that was denied, if it was.
    tested: Option<(Term, Option<Instant>)>,
}

/// A term's number, and when it began on the server's clock.
type Term = (Option<i64>, u64);

impl<'a> ForeignSession<'a> {
    /// The session with this id on the shard of `partition_key`.
    pub(crate) fn new(context: &'a Context, partition_key: &[u8], id: i64) -> Self {
        Self { context, hash: key_hash(partition_key), id, since: Instant::now(), tested: None }
    }

    pub(crate) fn id(&self) -> i64 {
        self.id
    }

    /// Whether it has certainly ended. One that the server has forgotten is found only by asking
    /// for three of its timeouts.
    pub(crate) async fn has_ended(&mut self) -> Result<bool> {
        loop {
            let Context { router, config, .. } = self.context;
            let shard =
                router.owners(HashRange::point(self.hash), config.request_timeout).await?[0];
            match self.has_ended_on(shard).await {
                Err(error) if error.kind() == ErrorKind::ShardNotFound => {}
                result => return result,
            }
        }
    }

    async fn has_ended_on(&mut self, shard: ShardKey) -> Result<bool> {
        let (context, id) = (self.context, self.id);
        let Context { sessions, config, pool, .. } = context;
        let is_recent = |at: &Instant| at.elapsed() < PROBE_INTERVAL;
        if lock(&sessions.probed.0).get(&(shard.id, id)).is_some_and(is_recent) {
            return Ok(false);
        }
        let read = |address: Address| async move {
            let gets = vec![get(internal::session_key(id)), get(internal::TERM)];
            Ok((in_time(config, pool.read(&address, shard.id, gets)).await?, address))
        };
        match retry(context, shard, config.request_timeout, read).await {
            Ok((replies, address)) if replies[0].version.is_some() => {
                return Ok(self.is_forgotten(shard, &address, &replies).await == Some(true));
            }
            Err(error) if error.is_transient() || error.kind() == ErrorKind::ShardNotFound => {
                return Err(error);
            }
            _ => {}
        }
        let has_ended = self.probe(shard).await?;
        if !has_ended {
            let mut probed = lock(&sessions.probed.0);
            probed.retain(|_, at| is_recent(at));
            probed.insert((shard.id, id), Instant::now());
        }
        Ok(has_ended)
    }

    /// Whether the shard refuses a put in the session. The batch leaves nothing behind.
    async fn probe(&self, shard: ShardKey) -> Result<bool> {
        let Context { config, pool, .. } = self.context;
        let put = PutRequest { key: PROBE.into(), session_id: Some(self.id), ..Default::default() };
        let delete = DeleteRequest { key: PROBE.into(), op_index: 1, ..Default::default() };
        let (puts, deletes) = (vec![put], vec![delete]);
        let request = &WriteRequest { shard: Some(shard.id), puts, deletes, ..Default::default() };
        let write = |address: Address| async move {
            in_time(config, pool.unary::<WriteResponse>(&address, Method::Write, request)).await
        };
        match retry(self.context, shard, config.request_timeout, write).await {
            Ok(reply) => {
                Ok(reply.puts.iter().any(|put| put.status == Status::SessionDoesNotExist as i32))
            }
            Err(error) if error.is_transient() || error.kind() == ErrorKind::ShardNotFound => {
                Err(error)
            }
            Err(_) => Ok(false),
        }
    }

    /// Under the natural order, v0.17.1 begins a term without loading the stored sessions. They
    /// never expire, and their heartbeats are denied, so their owners give them up within a timeout.
    ///
    /// Only a heartbeat shows that, and it would renew a session that is loaded. So there is one in
    /// a term, and only after a wait in which a dead client's session would have expired.
    async fn is_forgotten(
        &mut self,
        shard: ShardKey,
        address: &Address,
        replies: &[GetResponse],
    ) -> Option<bool> {
        let Context { config, pool, .. } = self.context;
        let [session, term] = replies else { return None };
        let began = term.version.as_ref()?.modified_timestamp;
        let term = (term.value.as_deref().and_then(internal::number), began);
        let timeout = Metadata::decode(session.value.clone()?).ok()?.timeout_ms;
        let timeout = Duration::from_millis(timeout.into());
        if let Some((_, denied)) = self.tested.filter(|(tested, _)| *tested == term) {
            return Some(denied?.elapsed() >= timeout);
        }
        if began <= session.version.as_ref()?.created_timestamp
            || self.since.elapsed() < timeout * 2
            || self.context.key_order().await.ok()? != KeyOrder::Natural
        {
            return None;
        }
        self.since = Instant::now();
        let request = SessionRequest { shard: shard.id, session_id: self.id };
        let denied = match in_time(
            config,
            pool.unary::<Empty>(address, Method::KeepAlive, &request),
        )
        .await
        {
            Ok(_) => None,
            Err(error) if error.kind() == ErrorKind::SessionLost => Some(Instant::now()),
            Err(_) => return None,
        };
        self.tested = Some((term, denied));
        None
    }
}
