//! Reads the evidence that `continuity` asks for from a shard's internal keys.

use bytes::Bytes;

use oxeye_proto::internal::{self, notification_key, notification_offset};
use oxeye_proto::messages::{GetResponse, ListResponse};
use oxeye_proto::method::Method;

use super::replay::Replay;
use super::{ShardProber, in_time};
use crate::stream::message_unless_stalled;
use crate::transport::{decode, exact};
use crate::types::{Error, ErrorKind, Result};
use crate::watch::notifications::continuity::{Evidence, Head, Need, Stamp, Term};

/// How many control entries in a row are searched for the batch before them.
const LOOKBACK: i64 = 4096;
/// How many offsets are listed first when any one batch will do. Keys come in messages of 2 MiB.
const GLANCE: i64 = 64;

pub(super) struct Keys<'a>(pub(super) &'a ShardProber);

impl Keys<'_> {
    /// Reads until `decide` has what it needs. Gives the shard's position too, if that was read.
    pub(super) async fn settle<T>(
        &self,
        decide: impl Fn(&Evidence) -> Result<T, Need>,
    ) -> Result<(T, Option<Head>)> {
        let mut evidence = Evidence::default();
        loop {
            match decide(&evidence) {
                Ok(verdict) => return Ok((verdict, evidence.head)),
                Err(Need::Head) => evidence.head = Some(self.head().await?),
                Err(Need::AnyStored(first, last)) => {
                    evidence.any_stored = Some(self.find(first, last).await?.is_some())
                }
                Err(Need::LastOwn(first, last)) => {
                    let mut stored = self.stamps(first, last).await?.into_iter();
                    evidence.last_own = Some(stored.rfind(|it| !it.inherited).map(|it| it.offset))
                }
                Err(Need::BegunAgain(at)) => {
                    let stored = self.stamps((at.mark - GLANCE).max(0), at.mark).await?;
                    let is_new = |it: &Stamp| !it.inherited && at.timestamp < Some(it.timestamp);
                    evidence.has_begun_again = Some(stored.iter().any(is_new))
                }
                Err(Need::LastStored(offset)) => {
                    evidence.last_stored = Some(self.last_stored(offset).await?)
                }
            }
        }
    }

    /// The gets of one read are no snapshot, so the offset is read before and after the timestamp.
    pub(super) async fn head(&self) -> Result<Head> {
        let keys = [
            internal::COMMIT_OFFSET,
            internal::LAST_VERSION_ID,
            internal::COMMIT_OFFSET,
            internal::TERM,
        ];
        let replies = self.0.read(keys.map(|key| exact(key, true)).into()).await?;
        let number = |reply: &GetResponse| match &reply.version {
            None => Ok(-1),
            Some(_) => reply.value.as_deref().and_then(internal::number).ok_or_else(hidden),
        };
        let timestamp =
            |reply: &GetResponse| reply.version.as_ref().map_or(0, |v| v.modified_timestamp);
        // Every shard has a term. Without it, missing keys would look like a wiped shard.
        let began = replies[3].version.as_ref().ok_or_else(hidden)?.modified_timestamp;
        let term = replies[3].value.as_deref().and_then(internal::number).unwrap_or(0);
        let (before, after) = (number(&replies[0])?, number(&replies[2])?);
        Ok(Head {
            offset: before.min(after),
            timestamp: (before == after).then(|| timestamp(&replies[1])),
            ends_in_batch: timestamp(&replies[0]) == timestamp(&replies[1]),
            leader_epoch: began.wrapping_add_signed(term),
            ends_in_own_entry: timestamp(&replies[0]) > began,
            term: Some(Term { number: term, began }),
            last_version_id: number(&replies[1]).ok().filter(|_| before == after),
        })
    }

    /// The version id that was spent on a session, if the batch at `offset` has started one.
    pub(super) async fn session_version(&self, offset: i64) -> Result<Option<i64>> {
        let get = exact(internal::session_key(offset), false);
        Ok(self.0.read(vec![get]).await?.swap_remove(0).version.map(|it| it.version_id))
    }

    /// The offset of a stored batch from `first` to `last`. It is the highest, unless that is further
    /// from `first` than one message of keys.
    async fn find(&self, first: i64, last: i64) -> Result<Option<i64>> {
        let recent = first.max(last - GLANCE);
        let mut found = self.list(recent, last).await?.pop();
        if found.is_none() && recent > first {
            found = self.list(first, recent - 1).await?.pop();
        }
        if found.is_none() {
            self.check_visible().await?;
        }
        Ok(found)
    }

    async fn last_stored(&self, offset: i64) -> Result<Option<Stamp>> {
        let found = self.find((offset - LOOKBACK).max(0), offset).await?;
        Ok(Replay(self.0).stamps(found.as_slice()).await?.pop())
    }

    /// The batches from `first` to `last`. They are replayed, since a get of one fails, and a scan
    /// can crash v0.17.1.
    async fn stamps(&self, first: i64, last: i64) -> Result<Vec<Stamp>> {
        Replay(self.0).stamps(&self.list(first, last).await?).await
    }

    async fn list(&self, first: i64, last: i64) -> Result<Vec<i64>> {
        let keys = self.first_keys(notification_key(first), notification_key(last + 1)).await?;
        Ok(keys.iter().filter_map(|key| notification_offset(key)).collect())
    }

    /// An empty list proves something only on a server that lists internal keys at all.
    async fn check_visible(&self) -> Result<()> {
        let found = self.first_keys(internal::TERM.into(), [internal::TERM, b"\0"].concat());
        if found.await?.is_empty() { Err(hidden()) } else { Ok(()) }
    }

    /// The keys in a list's first message.
    async fn first_keys(&self, start: Vec<u8>, end: Vec<u8>) -> Result<Vec<Bytes>> {
        let ShardProber { router, address, shard, .. } = self.0;
        let list = router.pool.internal_range(address, shard.id, Method::List, (start, end));
        let message = message_unless_stalled(&mut in_time(list).await?).await?;
        Ok(decode::<ListResponse>(message.unwrap_or_default())?.keys)
    }
}

fn hidden() -> Error {
    Error::new(ErrorKind::Unsupported, "the server does not show its position")
}
