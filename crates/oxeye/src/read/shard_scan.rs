//! The rows of one shard, in order, a message at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::messages::{
    GetRequest, GetResponse, KeyComparisonType, ListResponse, RangeRequest, RangeScanResponse,
    Status,
};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, internal};
use tokio::time::timeout;

use super::plan::{Plan, Selection, Span};
use crate::context::Context;
use crate::routing::{ShardKey, retry};
use crate::transport::{Call, decode};
use crate::{Error, Key, Record, Result};

/// The most index entries whose records are fetched at once, and how many at first.
const ENTRIES_PER_READ: usize = 128;
const FIRST_ENTRIES: usize = 8;
/// How much those records should come to, judged by the largest of the read before.
const BYTES_PER_READ: usize = 2 << 20;
/// How often a range may be cut in a row with no new key in between.
const FRUITLESS_CUTS: usize = 5;

/// What a scan yields: a [`Key`] or a [`Record`].
pub trait Row: FromRecord + Send + Unpin + 'static {}

impl Row for Key {}

impl Row for Record {}

/// It is not exported, so nobody else can implement [`Row`].
pub trait FromRecord: Sized {
    const VALUES: bool;

    fn from_record(record: Record) -> Self;
}

impl FromRecord for Key {
    const VALUES: bool = false;

    fn from_record(record: Record) -> Self {
        record.key
    }
}

impl FromRecord for Record {
    const VALUES: bool = true;

    fn from_record(record: Record) -> Self {
        record
    }
}

pub(super) struct ShardScan<T> {
    context: Arc<Context>,
    shard: ShardKey,
    selection: Arc<Selection>,
    plan: Plan,
    /// The rest of the range that is being read.
    span: Option<Span>,
    /// Whether the key at the start of `span` has been read already.
    started: bool,
    call: Option<Call>,
    cuts: usize,
    /// Index entries whose records are still to be fetched.
    entries: VecDeque<Bytes>,
    entries_per_read: usize,
    /// Each row with the stored key by which it sorts.
    pub(super) rows: VecDeque<(Bytes, T)>,
}

impl<T: Row> ShardScan<T> {
    pub(super) fn new(
        context: Arc<Context>,
        shard: ShardKey,
        selection: Arc<Selection>,
        plan: Plan,
    ) -> Self {
        let (entries, rows) = (VecDeque::new(), VecDeque::new());
        Self {
            context,
            shard,
            selection,
            plan,
            span: None,
            started: false,
            call: None,
            cuts: 0,
            entries,
            entries_per_read: if T::VALUES { FIRST_ENTRIES } else { ENTRIES_PER_READ },
            rows,
        }
    }

    /// Reads on until there are rows. If there are none afterwards, the shard has no more.
    pub(super) async fn fill(&mut self) -> Result<()> {
        while self.rows.is_empty() {
            if !self.entries.is_empty() {
                self.fetch_records().await?;
            } else if let Some(span) = self.span.clone() {
                let message = self.message(span).await.map_err(|e| e.on_shard(self.shard.id))?;
                match message {
                    Some(message) => self.take(message)?,
                    None => (self.span, self.call) = (None, None),
                }
            } else if let Some(span) = self.plan.next() {
                (self.span, self.started) = (Some(span), false);
            } else if let Some(key) = self.plan.frontier() {
                let comparison_type = KeyComparisonType::Ceiling.into();
                let found = self
                    .read(vec![GetRequest { key, comparison_type, ..Default::default() }])
                    .await?;
                self.plan.extend(found[0].key.as_deref());
            } else {
                break;
            }
        }
        Ok(())
    }

    /// An index is listed as internal keys. Unlike the server's own index scan, those tell the
    /// secondary key, by which shards are merged, and a malformed entry cannot crash v0.17.1.
    fn scans_records(&self) -> bool {
        T::VALUES && self.selection.index.is_none()
    }

    /// The range's next message. If its call is cut, a new one goes on from the last key.
    async fn message(&mut self, span: Span) -> Result<Option<Bytes>> {
        let (context, patience) = (&*self.context, self.context.config.request_timeout);
        if let Some(call) = &mut self.call {
            match timeout(patience, call.message())
                .await
                .map_err(|_| Error::timeout(patience, None))?
            {
                Err(error) if error.is_transient() && self.cuts < FRUITLESS_CUTS => self.cuts += 1,
                result => return result,
            }
        }
        let method = if self.scans_records() { Method::RangeScan } else { Method::List };
        let request = frame::encode(&RangeRequest {
            shard: Some(self.shard.id),
            start_inclusive: span.start,
            end_exclusive: span.end,
            secondary_index_name: None,
            include_internal_keys: self.selection.internal_keys || self.selection.index.is_some(),
            end_inclusive: false,
        });
        let open = |address| {
            let request = request.clone();
            async move {
                let mut call = context.pool.call(&address, method, request).await?;
                Ok((call.message().await?, call))
            }
        };
        let (message, call) = retry(context, self.shard, patience, open).await?;
        self.call = Some(call);
        Ok(message)
    }

    fn take(&mut self, message: Bytes) -> Result<()> {
        if self.scans_records() {
            for mut response in decode::<RangeScanResponse>(message)?.records {
                self.take_one(response.key.take().unwrap_or_default(), response);
            }
        } else {
            for key in decode::<ListResponse>(message)?.keys {
                self.take_one(key, GetResponse::default());
            }
        }
        Ok(())
    }

    fn take_one(&mut self, key: Bytes, response: GetResponse) {
        let Some(span) = self.span.as_mut().filter(|span| !self.started || span.start != key)
        else {
            return;
        };
        (span.start, self.started, self.cuts) = (key.clone(), true, 0);
        match &self.selection.index {
            None if self.selection.keeps(&key) => {
                let record = Record::from_wire(response, Key::from_wire(&key), self.shard.id);
                self.rows.push_back((key, T::from_record(record)));
            }
            None => {}
            Some(name) => {
                let entry = internal::parse_index_entry(name, &key);
                if entry.is_some_and(|(secondary, _)| self.selection.keeps(secondary)) {
                    self.entries.push_back(key);
                }
            }
        }
    }

    /// Reads each entry's record and then the entry again. A record that has left the index
    /// meanwhile is dropped, and so is an entry that v0.17.1 left behind when a session ended.
    async fn fetch_records(&mut self) -> Result<()> {
        let name = self.selection.index.clone().unwrap_or_default();
        let entries: Vec<_> =
            self.entries.drain(..self.entries.len().min(self.entries_per_read)).collect();
        let parsed =
            || entries.iter().filter_map(|e| Some((e, internal::parse_index_entry(&name, e)?)));
        let get = |key, include_value| GetRequest { key, include_value, ..GetRequest::default() };
        let gets = parsed().flat_map(|(entry, (_, primary))| {
            [get(primary.into(), T::VALUES), get(entry.clone(), false)]
        });
        let replies = self.read(gets.collect()).await?;
        let largest = replies.iter().filter_map(|reply| reply.value.as_ref()).map(Bytes::len).max();
        self.entries_per_read =
            (BYTES_PER_READ / largest.unwrap_or(0).max(1)).clamp(1, ENTRIES_PER_READ);
        let mut replies = replies.into_iter();
        for (entry, (secondary, primary)) in parsed() {
            let mut found = || replies.next().filter(|reply| reply.status == Status::Ok as i32);
            if let (Some(record), Some(_)) = (found(), found()) {
                let record = Record::from_wire(record, primary.into(), self.shard.id);
                let record = Record { index_key: Some(secondary.into()), ..record };
                self.rows.push_back((entry.clone(), T::from_record(record)));
            }
        }
        Ok(())
    }

    fn read(
        &self,
        gets: Vec<GetRequest>,
    ) -> impl Future<Output = Result<Vec<GetResponse>>> + use<T> {
        let (context, shard) = (self.context.clone(), self.shard);
        async move { crate::routing::read(&context, shard, gets).await }
    }
}
