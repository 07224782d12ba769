//! The task behind one sequence subscription.

use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::latest;

use oxeye_proto::hash::HashRange;
use oxeye_proto::messages::{
    GetRequest, GetResponse, GetSequenceUpdatesRequest, GetSequenceUpdatesResponse,
    KeyComparisonType,
};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, sequence};
use tokio::time::{Instant, sleep_until};

use super::SequenceUpdate;
use super::announcements::{Announcements, Reading};
use super::progress::{Entry, Progress};
use crate::cluster::{Cluster, LeaderResolver, ShardKey, Written, successors};
use crate::runtime::{BoxFuture, Severity, or_pending, within};
use crate::stream::{
    Cue, Ending, Liveness, Opening, PROBE_TIMEOUT, Probe, Signal, Source, UpdateQueue, drive,
    follow, subscription_severity,
};
use crate::transport::{Address, Call, Pool, decode, exact};
use crate::types::{Error, ErrorKind, Key, Result, Version};
use crate::watch::Watches;

const MAX_WAITING: usize = 1024;

struct SequenceWatcher {
    pool: Arc<Pool>,
    shard: ShardKey,
    prefix: Key,
    queue: Arc<UpdateQueue<SequenceUpdate>>,
    progress: Progress,
    liveness: Liveness,
    written: latest::Receiver<Written>,
    was_live: bool,
    troubled: bool,
}

pub(super) async fn run(
    watches: Arc<Watches>,
    shard: ShardKey,
    hash: HashRange,
    prefix: Key,
    queue: Arc<UpdateQueue<SequenceUpdate>>,
) -> Error {
    let Cluster { router, pool, config, own_writes, .. } = &*watches.cluster;
    let mut watcher = SequenceWatcher {
        pool: pool.clone(),
        shard,
        prefix,
        queue,
        progress: Progress::default(),
        liveness: Liveness::new(watches.schedule),
        written: own_writes.of(shard.id).subscribe(),
        was_live: false,
        troubled: false,
    };
    loop {
        let mut resolver = LeaderResolver::new(router.clone(), watcher.shard);
        let error = drive(pool, config, &mut resolver, &mut watcher).await;
        if error.kind() != ErrorKind::ShardNotFound {
            return error;
        }
        // The sequence's records move with their partition key.
        let child = match successors(router, hash, |signal| watcher.report(signal)).await {
            Ok(shards) => shards[0],
            Err(error) => return error,
        };
        watcher.queue.status.replace(Some(watcher.shard.id), [child.id].into_iter());
        watcher.queue.status.announce();
        (watcher.shard, watcher.written) = (child, own_writes.of(child.id).subscribe());
    }
}

impl SequenceWatcher {
    /// Delivers what is new in a read of the sequence. Returns whether anything was.
    fn deliver(&mut self, replies: Vec<GetResponse>) -> bool {
        let mut entries = replies.into_iter().map(|reply| self.entry(reply));
        let (highest, floor) = (entries.next().flatten(), entries.next().flatten());
        let step = self.progress.advance(highest, floor);
        if let Some(step) = &step {
            self.queue.push(|waiting| {
                let mut restarted = step.restarted;
                if waiting.len() >= MAX_WAITING {
                    restarted |= waiting.contains(&SequenceUpdate::Restarted);
                    waiting.clear();
                }
                waiting.extend(restarted.then_some(SequenceUpdate::Restarted));
                waiting.push_back(SequenceUpdate::Key(step.key.clone()));
            });
        }
        step.is_some()
    }

    fn entry(&self, reply: GetResponse) -> Option<Entry> {
        let key = reply.key.filter(|key| sequence::is_member(&self.prefix, key))?;
        let version = Version::from_wire(reply.version?);
        Some(Entry { key: Key::from_wire(&key), version, shard: self.shard.id })
    }
}

/// A watcher with its open call.
struct OpenCall<'a> {
    watcher: &'a mut SequenceWatcher,
    address: &'a Address,
    announcements: Announcements,
    /// The newest key that was announced during the running read. One more read serves them all.
    unread: Option<Bytes>,
    own_sequences: u64,
}

impl OpenCall<'_> {
    fn take_announcement(&mut self) {
        if let Some(key) = self.unread.take() {
            self.announcements.announced(key, Instant::now());
            self.watcher.liveness.heard(Instant::now(), false);
        }
    }
}

impl Probe for OpenCall<'_> {
    /// Whether it was a check, and the sequence's highest key with the floor of the last delivered.
    type Finding = (bool, Result<Vec<GetResponse>>);

    const SILENT: &'static str = "the call is silent although the sequence has a new key";

    fn liveness(&mut self) -> &mut Liveness {
        &mut self.watcher.liveness
    }

    fn probe(&mut self, is_check: bool) -> BoxFuture<Self::Finding> {
        let SequenceWatcher { pool, shard, prefix, progress, liveness, .. } = self.watcher;
        if is_check {
            liveness.checking();
        }
        let get = |key: Bytes, comparison: KeyComparisonType| GetRequest {
            comparison_type: comparison.into(),
            ..exact(key, false)
        };
        let mut gets = vec![get(sequence::upper_bound(prefix).into(), KeyComparisonType::Lower)];
        gets.extend(progress.last().map(|last| get(last.clone().into(), KeyComparisonType::Floor)));
        let (pool, address, shard) = (pool.clone(), self.address.clone(), shard.id);
        Box::pin(async move {
            (is_check, within(PROBE_TIMEOUT, pool.read(&address, shard, gets)).await)
        })
    }

    fn on_finding(&mut self, (is_check, replies): Self::Finding) -> Result<Option<Ending>> {
        let (advanced, now) = (self.watcher.deliver(replies?), Instant::now());
        let reading = Reading { last: self.watcher.progress.last(), advanced };
        if !is_check {
            self.announcements.followed(reading, now);
        } else if self.announcements.is_behind(reading) {
            self.watcher.liveness.behind(now);
        } else {
            self.watcher.liveness.caught_up(now);
        }
        self.take_announcement();
        self.watcher.report(Signal::Confirmed { offset: None });
        Ok(None)
    }

    async fn on_message(
        &mut self,
        message: Bytes,
        running: &mut Option<BoxFuture<Self::Finding>>,
    ) -> Result<Option<Ending>> {
        self.unread = Some(decode::<GetSequenceUpdatesResponse>(message)?.highest_sequence_key);
        if running.is_none() {
            self.take_announcement();
        }
        Ok(None)
    }

    async fn cue(&mut self, is_probing: bool) -> Cue {
        let read_at = self.announcements.read_at();
        let is_due = |at: Instant| async move {
            if at > Instant::now() {
                sleep_until(at).await;
            }
        };
        tokio::select! {
            biased;
            _ = self.watcher.written.changed(), if !is_probing => {}
            () = or_pending(read_at.filter(|_| !is_probing).map(is_due)) => return Cue::Probe,
        }
        let sequences = self.watcher.written.borrow().sequences;
        if std::mem::replace(&mut self.own_sequences, sequences) != sequences {
            self.watcher.liveness.wrote(Instant::now());
        }
        Cue::Look
    }
}

impl Source for SequenceWatcher {
    const METHOD: Method = Method::GetSequenceUpdates;

    fn shard(&self) -> Option<i64> {
        Some(self.shard.id)
    }

    /// The server sends nothing for a sequence that has no key, so no answer is awaited.
    async fn prepare(&mut self, _: &Address) -> Result<Opening> {
        let request =
            GetSequenceUpdatesRequest { shard: self.shard.id, key: self.prefix.clone().into() };
        Ok(Opening { request: frame::encode(&request), prompt: false })
    }

    async fn follow(&mut self, address: &Address, mut call: Call, _: Option<Bytes>) -> Ending {
        self.liveness.opened(Instant::now(), self.troubled);
        let (own_sequences, announcements) =
            (self.written.borrow_and_update().sequences, Announcements::default());
        let mut open =
            OpenCall { watcher: self, address, announcements, unread: None, own_sequences };
        follow(&mut open, Some(&mut call)).await.unwrap_or_else(Ending::Failed)
    }

    fn report(&mut self, signal: Signal) {
        match signal {
            Signal::Confirmed { .. } => (self.was_live, self.troubled) = (true, false),
            Signal::Trouble(_) => self.troubled = true,
            _ => {}
        }
        self.queue.status.report(self.shard.id, &signal, Instant::now());
    }

    fn severity(&self, error: &Error) -> Severity {
        subscription_severity(error, self.was_live)
    }
}
