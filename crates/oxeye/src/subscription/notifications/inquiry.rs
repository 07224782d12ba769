//! Reads the evidence that `continuity` asks for from a shard's internal keys.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::select_ok;
use oxeye_proto::frame;
use oxeye_proto::internal::{self, notification_key, notification_offset};
use oxeye_proto::messages::{
    GetRequest, GetResponse, LeaderHint, ListResponse, RangeRequest, RangeScanResponse,
};
use oxeye_proto::method::Method;
use oxeye_proto::refusal::{Reason, Refusal};
use tokio::time::timeout;

use super::GapReason;
use super::batch::Arrival;
use super::continuity::{Admitted, CallRecord, Evidence, Head, Need, Position, Probed, Stamp};
use crate::routing::Router;
use crate::subscription::liveness::PATIENCE;
use crate::transport::{Address, decode};
use crate::{Error, ErrorKind, Result};

/// How many control entries in a row are searched for the batch before them.
const LOOKBACK: i64 = 4096;
/// How many offsets are listed first when any one batch will do. Keys come in messages of 2 MiB.
const GLANCE: i64 = 64;

/// How long another node has to show a higher term. One that is down delays a gap by this much.
const RIVAL_PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

/// Asks the node that serves a call, so that both speak of the same history.
#[derive(Clone)]
pub(super) struct Inquiry {
    pub(super) router: Arc<Router>,
    pub(super) address: Address,
    pub(super) shard: i64,
    /// How long a whole batch may take to arrive.
    pub(super) patience: std::time::Duration,
}

impl Inquiry {
    /// What a quiet call at `position` turns out to be.
    pub(super) async fn probe(self, position: Position) -> Result<Probed> {
        let verdict = self.settle(|evidence| position.probe(evidence)).await?;
        if let Probed::Lost(GapReason::Rewound, _) = verdict {
            self.check_not_deposed().await?;
        }
        Ok(verdict)
    }

    /// What to do with a batch that has arrived at `position`.
    pub(super) async fn admit(
        self,
        position: Position,
        batch: Stamp,
        call: CallRecord,
    ) -> Result<Admitted> {
        let verdict = self.settle(|evidence| position.admit(batch, call, evidence)).await?;
        if let Admitted::Lost(GapReason::Rewound, _) = verdict {
            self.check_not_deposed().await?;
        }
        Ok(verdict)
    }

    /// Reads until `decide` has what it needs.
    async fn settle<T>(&self, decide: impl Fn(&Evidence) -> Result<T, Need>) -> Result<T> {
        let mut evidence = Evidence::default();
        loop {
            match decide(&evidence) {
                Ok(verdict) => return Ok(verdict),
                Err(Need::Head) => evidence.head = Some(self.head().await?),
                Err(Need::AnyStored(first, last)) => {
                    evidence.any_stored = Some(self.any_stored(first, last).await?)
                }
                Err(Need::AnyOwn(first, last)) => {
                    let stored = self.stamps(first, last).await?;
                    evidence.any_own = Some(stored.iter().any(|batch| !batch.inherited))
                }
                Err(Need::LastStored(offset)) => {
                    evidence.last_stored = Some(self.last_stored(offset).await?)
                }
            }
        }
    }

    /// Fails, with a hint, if another node leads the shard in a higher term. A deposed leader that
    /// is cut off answers from its old state, which looks just like a restored backup.
    pub(super) async fn check_not_deposed(&self) -> Result<()> {
        let (router, shard) = (&self.router, self.shard);
        let mut rivals = router.nodes();
        rivals.retain(|node| *node != self.address);
        if rivals.is_empty() {
            return Ok(());
        }
        let own = router.term(&self.address, shard, PATIENCE).await;
        let own = own.ok_or_else(|| Error::unavailable("the node did not tell its term"))?;
        let outranks = async |node: Address| {
            let term = router.term(&node, shard, RIVAL_PATIENCE).await;
            if term > Some(own) { Ok(node) } else { Err(()) }
        };
        let Ok((leader, _)) = select_ok(rivals.into_iter().map(outranks).map(Box::pin)).await
        else {
            return Ok(());
        };
        let hint = Some(LeaderHint { shard, leader_address: leader.name.to_string() });
        let error = Error::unavailable("the node acts as leader, but another has a higher term");
        Err(error.with_refusal(Some(Refusal { reason: Reason::NotLeader, hint })))
    }

    /// The gets of one read are no snapshot, so the offset is read before and after the timestamp.
    pub(super) async fn head(&self) -> Result<Head> {
        let keys = [
            internal::COMMIT_OFFSET,
            internal::LAST_VERSION_ID,
            internal::COMMIT_OFFSET,
            internal::TERM,
        ];
        let get = |key: &'static [u8]| GetRequest {
            key: key.into(),
            include_value: true,
            ..GetRequest::default()
        };
        let read = self.router.pool.read(&self.address, self.shard, keys.map(get).into());
        let replies = in_time(PATIENCE, read).await?;
        let offset = |reply: &GetResponse| match &reply.version {
            None => Ok(-1),
            Some(_) => reply.value.as_deref().and_then(internal::number).ok_or_else(hidden),
        };
        let timestamp =
            |reply: &GetResponse| reply.version.as_ref().map_or(0, |v| v.modified_timestamp);
        // Every shard has a term. Without it, missing keys would look like a wiped shard.
        let began = replies[3].version.as_ref().ok_or_else(hidden)?.modified_timestamp;
        let term = replies[3].value.as_deref().and_then(internal::number).unwrap_or(0);
        let (before, after) = (offset(&replies[0])?, offset(&replies[2])?);
        Ok(Head {
            offset: before,
            timestamp: (before == after).then(|| timestamp(&replies[1])),
            ends_in_batch: timestamp(&replies[0]) == timestamp(&replies[1]),
            reign: began.wrapping_add_signed(term),
        })
    }

    async fn any_stored(&self, first: i64, last: i64) -> Result<bool> {
        let recent = first.max(last - GLANCE);
        if !self.list(recent, last).await?.is_empty() {
            return Ok(true);
        }
        let older = recent > first && !self.list(first, recent - 1).await?.is_empty();
        if !older {
            self.check_visible().await?;
        }
        Ok(older)
    }

    async fn last_stored(&self, offset: i64) -> Result<Option<Stamp>> {
        if offset < 0 {
            return self.check_visible().await.map(|()| None);
        }
        if let Some(stamp) = self.stored(offset).await? {
            return Ok(Some(stamp));
        }
        let keys = self.list((offset - LOOKBACK).max(0), offset).await?;
        match keys.last().and_then(|key| notification_offset(key)) {
            Some(earlier) => self.stored(earlier).await,
            None => self.check_visible().await.map(|()| None),
        }
    }

    async fn stored(&self, offset: i64) -> Result<Option<Stamp>> {
        Ok(self.stamps(offset, offset).await?.pop())
    }

    /// The first batches from `first` to `last`. A get of a stored batch fails, so they are scanned.
    async fn stamps(&self, first: i64, last: i64) -> Result<Vec<Stamp>> {
        let (start, end) = (notification_key(first), notification_key(last + 1));
        let scan = self.first_message(Method::RangeScan, start, end);
        let records = decode::<RangeScanResponse>(in_time(self.patience, scan).await?)?.records;
        let stamp =
            |value: Bytes| Ok(Arrival::read(&value, self.shard).map_err(|_| hidden())?.stamp);
        records.into_iter().filter_map(|record| record.value).map(stamp).collect()
    }

    async fn list(&self, first: i64, last: i64) -> Result<Vec<Bytes>> {
        let list =
            self.first_message(Method::List, notification_key(first), notification_key(last + 1));
        Ok(decode::<ListResponse>(in_time(PATIENCE, list).await?)?.keys)
    }

    /// An empty list proves something only on a server that lists internal keys at all.
    async fn check_visible(&self) -> Result<()> {
        let list = self.first_message(
            Method::List,
            internal::TERM.into(),
            [internal::TERM, b"\0"].concat(),
        );
        if in_time(PATIENCE, list).await?.is_empty() { Err(hidden()) } else { Ok(()) }
    }

    /// No message reads as an empty one.
    async fn first_message(&self, method: Method, start: Vec<u8>, end: Vec<u8>) -> Result<Bytes> {
        let request = frame::encode(&RangeRequest {
            shard: Some(self.shard),
            start_inclusive: start.into(),
            end_exclusive: end.into(),
            secondary_index_name: None,
            include_internal_keys: true,
            end_inclusive: false,
        });
        let mut call = self.router.pool.call(&self.address, method, request).await?;
        Ok(call.message().await?.unwrap_or_default())
    }
}

fn hidden() -> Error {
    Error::new(ErrorKind::Unsupported, "the server does not show its position")
}

async fn in_time<T>(
    patience: std::time::Duration,
    read: impl Future<Output = Result<T>>,
) -> Result<T> {
    timeout(patience, read).await.unwrap_or_else(|_| {
        Err(Error::unavailable(format_args!(
            "no answer to a check of the shard's position within {patience:?}"
        )))
    })
}
