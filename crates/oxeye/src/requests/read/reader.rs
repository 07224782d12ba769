//! The stored keys of one shard that a plan covers, a message at a time.

use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::messages::{
    GetRequest, GetResponse, KeyComparisonType, ListResponse, RangeRequest, RangeScanResponse,
};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, internal};

use super::garbled::{self, Levels};
use super::plan::{Plan, Span};
use crate::cluster::{Cluster, ShardKey, direct, on_leader};
use crate::runtime::within;
use crate::transport::{Call, decode, is_found, unknown_status};
use crate::types::{Error, Result};

/// How often a range may be cut in a row with no new key in between.
const FRUITLESS_CUTS: usize = 5;

pub(super) struct Reader {
    pub(super) cluster: Arc<Cluster>,
    pub(super) shard: ShardKey,
    /// `List` or `RangeScan`.
    method: Method,
    internal_keys: bool,
    plan: Plan,
    /// The range that is being read.
    span: Option<Span>,
    /// There are none where no key can be garbled.
    levels: Option<Levels>,
    /// Why a row was left out. The others still come.
    pub(super) omission: Option<Error>,
    /// The last key of that range so far.
    last: Option<Bytes>,
    call: Option<Call>,
    /// Whether the latest call has brought a key that is new.
    has_advanced: bool,
    cuts: usize,
    /// Whether a call that is cut is followed by another.
    pub(super) resumes: bool,
}

impl Reader {
    pub(super) fn new(
        cluster: Arc<Cluster>,
        shard: ShardKey,
        method: Method,
        internal_keys: bool,
        plan: Plan,
    ) -> Self {
        let (span, last, call) = (None, None, None);
        Self {
            cluster,
            shard,
            method,
            internal_keys,
            plan,
            span,
            levels: None,
            omission: None,
            last,
            call,
            has_advanced: false,
            cuts: 0,
            resumes: true,
        }
    }

    /// Gives `each` the rows of the next message. It returns false when there are no more.
    pub(super) async fn read(&mut self, each: impl FnMut(Bytes, GetResponse)) -> Result<bool> {
        let shard = self.shard.id;
        loop {
            if let Some(span) = self.span.clone() {
                match self.message(span).await.map_err(|error| error.on_shard(shard))? {
                    Some(message) => {
                        self.take(message, each).await.map_err(|error| error.on_shard(shard))?;
                        return Ok(true);
                    }
                    None => (self.span, self.call) = (None, None),
                }
            } else if let Some(span) = self.plan.next() {
                self.levels = self.plan.may_be_hierarchical().then(|| Levels::from(&span.start));
                (self.span, self.last) = (Some(span), None);
            } else if let Some(frontier) = self.plan.frontier() {
                self.plan_next_level(frontier).await?;
            } else {
                return Ok(false);
            }
        }
    }

    /// Fails if the rows that have ended could lack internal keys because those are hidden.
    pub(super) async fn confirm_end(&mut self) -> Result<()> {
        let has_shown =
            self.has_advanced && self.last.as_deref().is_some_and(internal::is_internal);
        if std::mem::take(&mut self.internal_keys) && !has_shown {
            direct::require_internal_keys(&self.cluster, self.shard, self.method).await?;
        }
        Ok(())
    }

    async fn plan_next_level(&mut self, key: Bytes) -> Result<()> {
        let comparison_type = KeyComparisonType::Ceiling.into();
        let get = GetRequest { key, comparison_type, ..GetRequest::default() };
        let mut next = direct::read(&self.cluster, self.shard, vec![get]).await?.swap_remove(0).key;
        // A key that Oxia has garbled is not found again. Then no level is skipped on its word.
        if let Some(key) = next.as_mut().filter(|key| self.plan.skips_levels_for(key))
            && !direct::exists(&self.cluster, self.shard, key.clone()).await?
        {
            key.clear();
        }
        self.plan.extend(next.as_deref());
        Ok(())
    }

    /// The range's next message. If its call is cut, a new one goes on from the last key.
    async fn message(&mut self, span: Span) -> Result<Option<Bytes>> {
        let (cluster, time_limit) = (&*self.cluster, self.cluster.config.request_timeout);
        if let Some(call) = &mut self.call {
            match within(time_limit, async { Ok(call.message().await) }).await? {
                Err(error)
                    if error.is_transient() && self.resumes && self.cuts < FRUITLESS_CUTS =>
                {
                    self.cuts += 1
                }
                result => return result,
            }
        }
        self.has_advanced = false;
        let request = frame::encode(&RangeRequest {
            shard: Some(self.shard.id),
            start_inclusive: self.last.clone().unwrap_or(span.start),
            end_exclusive: span.end,
            include_internal_keys: self.internal_keys,
            ..RangeRequest::default()
        });
        let method = self.method;
        let open = |address| {
            let request = request.clone();
            async move {
                let mut call = cluster.pool.call(&address, method, request).await?;
                Ok((call.message().await?, call))
            }
        };
        let (message, call) = on_leader(cluster, self.shard, time_limit, open).await?;
        self.call = Some(call);
        Ok(message)
    }

    async fn take(
        &mut self,
        message: Bytes,
        mut each: impl FnMut(Bytes, GetResponse),
    ) -> Result<()> {
        let (keys, records) = match self.method {
            Method::RangeScan => (Vec::new(), decode::<RangeScanResponse>(message)?.records),
            _ => (decode::<ListResponse>(message)?.keys, Vec::new()),
        };
        let listed = keys.into_iter().map(|key| (key, GetResponse::default()));
        let scanned = records.into_iter().map(|mut it| (it.key.take().unwrap_or_default(), it));
        for (key, response) in listed.chain(scanned) {
            if !is_found(response.status)? {
                return Err(unknown_status(response.status));
            }
            // Under the natural order, v0.16.8 lists an internal key once for each time it was put.
            let is_known = |last: &Bytes| {
                key == last || (!self.has_advanced && garbled::is_repeat(&key, last))
            };
            if self.last.as_ref().is_some_and(is_known) {
                continue;
            }
            if let Some(levels) = self.levels.as_mut().filter(|levels| levels.doubts(&key))
                && let Some(omission) = levels.check(&self.cluster, self.shard, &key).await?
            {
                self.omission.get_or_insert(omission);
                continue;
            }
            (self.last, self.has_advanced, self.cuts) = (Some(key.clone()), true, 0);
            each(key, response);
        }
        Ok(())
    }
}
