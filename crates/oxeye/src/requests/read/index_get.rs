//! A get through an index, on one shard.
//!
//! Oxia's own index get compares in another order than it stores, and stops at an entry whose record
//! is gone. So its answer is taken only as a lead, which tells where a short list of entries will do.

use std::collections::VecDeque;

use bytes::Bytes;
use oxeye_proto::internal::{self, INDEX_SEPARATOR};
use oxeye_proto::messages::KeyComparisonType as Comparison;
use oxeye_proto::method::Method;

use super::entries::{self, PER_READ};
use super::get;
use super::group::{Gets, Query};
use super::plan::{Plan, Span};
use super::reader::Reader;
use crate::cluster::{ShardKey, Target, direct};
use crate::requests::Reply;
use crate::requests::write::stamp;
use crate::runtime::Timer;
use crate::types::{Key, KeyOrder, Record, Result};

/// How many leads a search downwards follows before it lists all that is left.
const LEADS: usize = 8;
/// How many of a list's last entries it keeps at a time.
const KEPT_ENTRIES: usize = 4096;

pub(super) struct IndexGet<'a> {
    pub(super) gets: &'a Gets,
    pub(super) shard: ShardKey,
    pub(super) name: &'a Key,
    pub(super) query: &'a Query,
}

impl IndexGet<'_> {
    /// Among records that share a secondary key it finds the first, but from above the last.
    pub(super) async fn run(self) -> Result<Option<Record>> {
        let comparison = self.query.comparison;
        if !matches!(comparison, Comparison::Lower | Comparison::Higher) {
            let equal = self.equal().await?;
            if equal.is_some() || comparison == Comparison::Equal {
                return Ok(equal);
            }
        }
        let order = self.gets.cluster.key_order().await?;
        let found = match comparison {
            Comparison::Floor | Comparison::Lower => self.lower(order).await?,
            _ => self.higher(order).await?,
        };
        self.confirmed(found).await
    }

    /// It is mostly answered by gets alone, which share batches.
    async fn equal(&self) -> Result<Option<Record>> {
        let key = &self.query.key;
        // For these the server starts at the key's first entry, unless one of `key\0…` is before.
        let is_plain = key.last().is_some_and(|&last| last != b'/')
            && !key.iter().chain(&**self.name).any(|byte| [INDEX_SEPARATOR, 0xFF].contains(byte));
        // It also finds nothing if that entry is one that it cannot parse.
        if is_plain && let Some(lead) = self.lead(key, Comparison::Ceiling).await? {
            match secondary(&lead).strip_prefix(&**key) {
                Some([]) => {
                    if let Some(record) = self.follow(lead).await? {
                        return Ok(Some(record));
                    }
                }
                Some([0, ..]) => {}
                _ => return Ok(None),
            }
        }
        let found = self.first_of(key).await?;
        self.confirmed(found).await
    }

    /// The record of `lead`, if it is live and unchanged.
    async fn follow(&self, lead: Record) -> Result<Option<Record>> {
        let exact =
            |key, value| self.ask(Query { key, comparison: Comparison::Equal, value, index: None });
        let record = exact(lead.key.clone(), self.query.value);
        let entry = exact(self.entry(&lead).into(), true);
        let (Some(record), Some(entry)) = tokio::try_join!(record, entry)? else { return Ok(None) };
        let is_live = record.version == lead.version && !stamp::is_left_over(&entry, &record);
        Ok(is_live.then_some(Record { index_key: lead.index_key, ..record }))
    }

    async fn higher(&self, order: KeyOrder) -> Result<Option<Record>> {
        let key = &self.query.key;
        let is_above = |secondary: &[u8]| entries::compare(order, secondary, key).is_gt();
        let start = self.bound(key, INDEX_SEPARATOR + 1);
        let lead = self.lead(key, Comparison::Higher).await?;
        let past_lead = lead.map(|lead| Bytes::from([&self.entry(&lead)[..], &[0]].concat()));
        let middle = past_lead.filter(|it| order.compare(it, &start).is_gt());
        let mut spans = vec![self.extensions(key)];
        spans.extend(middle.clone().map(|end| Span { start: start.clone(), end }));
        spans.push(Span { start: middle.unwrap_or(start), end: Bytes::new() });
        for span in spans {
            let plan = Plan::of_index(self.name, span, order);
            let Some(found) = self.first(plan, is_above).await? else { continue };
            // What comes before a zero byte in its key is a lesser key, though stored later.
            let own = secondary(&found);
            for stem in (0..own.len()).filter(|&at| own[at] == 0).map(|at| &own[..at]) {
                if is_above(stem)
                    && let Some(lesser) = self.first_of(stem).await?
                {
                    return Ok(Some(lesser));
                }
            }
            return Ok(Some(found));
        }
        Ok(None)
    }

    async fn lower(&self, order: KeyOrder) -> Result<Option<Record>> {
        let key = &self.query.key;
        let is_below = |secondary: &[u8]| entries::compare(order, secondary, key).is_lt();
        let mut end = entries::end_of(order, self.name, key, self.bound(key, 0));
        let (mut above, mut leads) = (key.clone(), 0..LEADS);
        let mut found = loop {
            let lead = match leads.next() {
                Some(_) => self.lead(&above, Comparison::Lower).await?,
                None => None,
            };
            let lead = lead.filter(|lead| order.compare(self.entry(lead), &end).is_lt());
            let start = lead.as_ref().map(|lead| self.entry(lead)).unwrap_or_default();
            match (self.last(Span { start: start.clone(), end }, order, is_below).await?, lead) {
                (Some(found), _) => break found,
                (None, Some(lead)) => (above, end) = (secondary(&lead).into(), start),
                (None, None) => return Ok(None),
            }
        };
        while let Some(greater) =
            self.last(self.extensions(secondary(&found)), order, is_below).await?
        {
            found = greater;
        }
        Ok(Some(found))
    }

    /// The first live record with this very secondary key.
    async fn first_of(&self, key: &[u8]) -> Result<Option<Record>> {
        let (start, end) = (self.bound(key, INDEX_SEPARATOR), self.bound(key, INDEX_SEPARATOR + 1));
        self.first(Plan::plain(Span { start, end }), |secondary| secondary == key).await
    }

    async fn first(&self, plan: Plan, wants: impl Fn(&[u8]) -> bool) -> Result<Option<Record>> {
        let (mut reader, mut listed) = (self.reader(plan), Vec::new());
        while reader.read(|entry, _| listed.extend(self.wanted(entry, &wants))).await? {
            reader.omission.take().map_or(Ok(()), Err)?;
            if let Some(found) = self.first_live(&std::mem::take(&mut listed)).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Lists go only upwards, so this reads all the keys of `span`.
    async fn last(
        &self,
        mut span: Span,
        order: KeyOrder,
        wants: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Record>> {
        loop {
            let mut reader = self.reader(Plan::of_index(self.name, span.clone(), order));
            let mut highest = VecDeque::new();
            let mut keep = |entry, _| {
                self.wanted(entry, &wants).into_iter().for_each(|it| highest.push_front(it));
                highest.truncate(KEPT_ENTRIES);
            };
            while reader.read(&mut keep).await? {}
            reader.omission.map_or(Ok(()), Err)?;
            let found = self.first_live(highest.make_contiguous()).await?;
            match highest.get(KEPT_ENTRIES - 1) {
                Some(lowest) if found.is_none() && order.compare(lowest, &span.end).is_lt() => {
                    span.end = lowest.clone();
                }
                _ => return Ok(found),
            }
        }
    }

    async fn first_live(&self, mut listed: &[Bytes]) -> Result<Option<Record>> {
        let (cluster, shard, name) = (&self.gets.cluster, self.shard, self.name);
        while let Some((first, rest)) = listed.split_at_checked(1) {
            let mut found = entries::records(cluster, shard, name, first, self.query.value).await?;
            if let Some(record) = found.pop().flatten() {
                return Ok(Some(record));
            }
            // One dead entry is seldom alone.
            let next = &rest[..rest.len().min(PER_READ)];
            let found = entries::records(cluster, shard, name, next, false).await?;
            listed = &rest[found.iter().position(Option::is_some).unwrap_or(next.len())..];
        }
        Ok(None)
    }

    /// Finding nothing counts only where lists show internal keys.
    async fn confirmed(&self, found: Option<Record>) -> Result<Option<Record>> {
        if found.is_none() {
            direct::require_internal_keys(&self.gets.cluster, self.shard, Method::List).await?;
        }
        Ok(found)
    }

    /// Where the server's own get ends. The record may be gone.
    fn lead(&self, key: &Key, comparison: Comparison) -> Reply<Option<Record>> {
        let index = Some(Box::new(self.name.clone()));
        self.ask(Query { key: key.clone(), comparison, value: false, index })
    }

    fn ask(&self, query: Query) -> Reply<Option<Record>> {
        get::ask(self.gets, query, &Target::Shard(self.shard.id), Timer::default())
    }

    fn reader(&self, plan: Plan) -> Reader {
        Reader::new(self.gets.cluster.clone(), self.shard, Method::List, true, plan)
    }

    fn wanted(&self, entry: Bytes, wants: impl Fn(&[u8]) -> bool) -> Option<Bytes> {
        wants(internal::parse_index_entry(self.name, &entry)?.0).then_some(entry)
    }

    /// The entries of the keys that are `key`, a zero byte and perhaps more.
    fn extensions(&self, key: &[u8]) -> Span {
        Span { start: self.bound(key, 0), end: self.bound(key, INDEX_SEPARATOR) }
    }

    fn bound(&self, secondary: &[u8], byte: u8) -> Bytes {
        entries::bound(self.name, secondary, byte)
    }

    fn entry(&self, record: &Record) -> Bytes {
        internal::index_entry(self.name, secondary(record), &record.key).into()
    }
}

pub(super) fn secondary(record: &Record) -> &[u8] {
    record.index_key.as_deref().unwrap_or_default()
}
