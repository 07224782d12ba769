//! The task that follows one shard's notifications. It does the I/O for `continuity` and `liveness`.

mod call;
mod call_state;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use oxeye_proto::frame;
use oxeye_proto::latest;
use oxeye_proto::messages::NotificationsRequest;
use oxeye_proto::method::Method;
use tokio::time::{Instant, sleep_until};

use self::call::OpenCall;
use self::call_state::Confirmation;
use super::batch::Batch;
use super::broadcaster::WatcherId;
use super::continuity::{CallRecord, Head, Lineage, Position, local_epoch};
use super::cursor::Start;
use super::prober::{Finding, Rights, ShardProber};
use super::queue::{Fill, QueuedBatch};
use crate::cluster::{Cluster, LeaderResolver, Written, successors};
use crate::runtime::{Severity, warn_throttled};
use crate::stream::{Ending, Liveness, Opening, Signal, Source, drive, subscription_severity};
use crate::transport::{Address, Call};
use crate::types::{Error, ErrorKind, GapReason, Result};
use crate::watch::Watches;

/// The most calls that a watcher opens in this time. A server whose answers contradict each other
/// must not make it spin.
const CALL_RATE: (u32, Duration) = (8, Duration::from_millis(250));

struct ShardWatcher {
    watches: Arc<Watches>,
    id: WatcherId,
    start: Start,
    /// Since when the position has had its timestamp.
    timestamp_since: Instant,
    /// Whether no call has been answered yet for a subscriber that starts now.
    is_opening: bool,
    /// Whether the position was read from the shard just before this call.
    has_just_started: bool,
    /// Whether the call starts at the shard's end, and has yet to say where that is.
    from_the_end: bool,
    /// Whether the last news of the shard was that we are caught up.
    is_quiet: bool,
    /// Whether a check has found offsets without batches, as a cluster leaves them.
    has_holes: bool,
    /// See [`CallRecord::has_own_entries`].
    has_own_entries: bool,
    /// Whether the last check had to do without internal keys.
    replays: bool,
    rights: Rights,
    confirmation: Option<Confirmation>,
    liveness: Liveness,
    written: latest::Receiver<Written>,
    last_version_id: Option<i64>,
    chosen_version_id: Option<i64>,
    /// From when on a check is the open call's last.
    last_check: Option<Instant>,
    /// How many calls it has opened since when.
    calls: (u32, Instant),
    was_live: bool,
    troubled: bool,
}

pub(super) async fn run(watches: Arc<Watches>, id: WatcherId, start: Start, was_live: bool) {
    let Watches { cluster, broadcaster, schedule, .. } = &*watches;
    let Cluster { router, pool, config, .. } = &**cluster;
    let mut watcher = ShardWatcher {
        watches: watches.clone(),
        id,
        start,
        timestamp_since: Instant::now(),
        is_opening: start == Start::Now,
        has_just_started: false,
        from_the_end: false,
        is_quiet: false,
        has_holes: false,
        has_own_entries: false,
        replays: false,
        rights: Rights::default(),
        confirmation: None,
        liveness: Liveness::new(*schedule),
        written: cluster.own_writes.of(id.shard.id).subscribe(),
        last_version_id: None,
        chosen_version_id: None,
        last_check: None,
        calls: (0, Instant::now()),
        was_live,
        troubled: false,
    };
    let error =
        drive(pool, config, &mut LeaderResolver::new(router.clone(), id.shard), &mut watcher).await;
    if error.kind() != ErrorKind::ShardNotFound {
        return broadcaster.fail(id, &error);
    }
    match successors(router, id.shard.hashes, |signal| broadcaster.report(id, &signal)).await {
        Ok(shards) => broadcaster.split(&watches, id, &shards, watcher.start),
        Err(error) => broadcaster.fail(id, &error),
    }
}

impl ShardWatcher {
    fn prober(&self, address: &Address) -> ShardProber {
        let (may_be_a_child, has_own_entries) = (self.may_be_a_child(), self.has_own_entries);
        ShardProber {
            router: self.watches.cluster.router.clone(),
            address: address.clone(),
            shard: self.id.shard,
            call: CallRecord { may_be_a_child, has_own_entries, ..CallRecord::default() },
            local_epoch: local_epoch(self.watches.cluster.router.epoch(), &address.target),
            rights: self.rights,
        }
    }

    fn position(&self) -> Option<Position> {
        if let Start::At(position) = self.start { Some(position) } else { None }
    }

    fn may_be_a_child(&self) -> bool {
        self.watches.cluster.router.current().is_none_or(|map| map.may_be_a_child(self.id.shard.id))
    }

    /// Moves to `position`, with `batch` for the subscribers.
    fn publish(&mut self, batch: Batch, position: Position, confirms: bool) -> Fill {
        let before = self.position();
        if before.is_none_or(|before| before.timestamp != position.timestamp) {
            self.timestamp_since = Instant::now();
        }
        self.start = Start::At(position);
        self.was_live |= confirms;
        self.troubled &= !confirms;
        let (shard, introduces) = (self.id.shard, before.is_none());
        let queued = QueuedBatch { batch: Arc::new(batch), shard, position, introduces };
        self.watches.broadcaster.publish(self.id, &queued, confirms)
    }

    fn deliver(&mut self, batch: Batch, position: Position) -> Fill {
        self.last_version_id = batch.last_version_id.or(self.last_version_id);
        self.chosen_version_id = batch.chosen_version_id.or(self.chosen_version_id);
        if let Some(confirmation) = &mut self.confirmation {
            confirmation.head.last_version_id = None;
        }
        self.publish(batch, position, true)
    }

    fn confirm(&mut self, position: Position) {
        self.publish(Batch::default(), position, true);
    }

    fn gap(&mut self, reason: GapReason, position: Position) {
        let (shard, gaps) = (self.id.shard.id, &self.watches.gap_warnings);
        warn_throttled!(gaps, shard, %reason, "notifications may have been missed");
        (self.last_version_id, self.confirmation, self.is_quiet) = (None, None, false);
        self.has_own_entries = false;
        self.report(Signal::Gap(reason));
        let position = if self.may_be_a_child() { position } else { position.plain() };
        // The position is the server's own, so a subscriber that is opening need wait no longer.
        self.publish(Batch::gap(self.id.shard.id, reason), position, !self.was_live);
    }

    /// Keeps what a check has found out about the server, and shows it in the status.
    fn learn<T>(&mut self, finding: Finding<T>) -> (T, Option<Head>) {
        let Finding { verdict, head, replayed, rights } = finding;
        self.rights = rights;
        self.has_holes |= head.is_some_and(|head| !head.ends_in_batch);
        if std::mem::replace(&mut self.replays, replayed) || replayed {
            self.report(Signal::Unchecked(replayed));
        }
        (verdict, head)
    }

    /// Notes that `node`, which gave `head`, has the history that our position is in.
    fn remember(&mut self, node: &Address, head: Option<Head>) {
        self.has_own_entries |= head.is_some_and(|head| head.ends_in_own_entry);
        let assignment_failures = self.watches.cluster.router.health().failures;
        let (node, at) = (node.clone(), Instant::now());
        self.confirmation = head.map(|head| Confirmation {
            head,
            node,
            at,
            assignment_failures,
            has_failed: false,
        });
    }

    /// Finds the position of a watcher that has none. It is read, not taken from the call's first
    /// message: that offset can be ahead of what reads see, and behind after an unclean restart.
    async fn find_start(&mut self, address: &Address) -> Result<()> {
        let finding = Box::pin(self.prober(address).start()).await?;
        let (position, head) = self.learn(finding);
        match (self.start, head) {
            (Start::Inherited(parent), Some(head)) => {
                let position = Position::in_child(head, parent);
                self.gap(GapReason::Split, position);
                self.confirm(self.position().unwrap_or(position));
            }
            _ => {
                self.publish(Batch::default(), position, false);
                self.last_version_id = head.and_then(|head| head.last_version_id);
                self.has_just_started = true;
            }
        }
        self.remember(address, head);
        // If the watcher has just merged into another, it is stopped here and opens no call.
        tokio::task::yield_now().await;
        Ok(())
    }

    async fn look_for_election(&mut self, address: &Address, position: Position) -> Result<()> {
        let failures = self.watches.cluster.router.health().failures;
        let same_leader =
            self.confirmation.as_ref().is_some_and(|it| it.has_stayed(address, failures));
        let finding = Box::pin(self.prober(address).election(position, same_leader)).await?;
        match self.learn(finding) {
            ((Some(reason), after), head) => {
                self.gap(reason, after);
                self.remember(address, head);
            }
            ((None, after), _) if after != position => {
                self.publish(Batch::default(), after, false);
            }
            _ => {}
        }
        Ok(())
    }
}

impl Source for ShardWatcher {
    const METHOD: Method = Method::GetNotifications;

    fn shard(&self) -> Option<i64> {
        Some(self.id.shard.id)
    }

    async fn prepare(&mut self, address: &Address) -> Result<Opening> {
        if self.calls.0 == CALL_RATE.0 {
            if self.calls.1.elapsed() < CALL_RATE.1 {
                sleep_until(self.calls.1 + CALL_RATE.1).await;
            }
            self.calls = (0, Instant::now());
        }
        self.calls.0 += 1;
        (self.rights, self.has_just_started) = (Rights::default(), false);
        match self.position() {
            None => self.find_start(address).await?,
            Some(position) if position.lineage != Lineage::Plain => {
                self.look_for_election(address, position).await?
            }
            Some(_) => {}
        }
        let position = self.position().expect("it has just been found");
        // A resumed call gets no answer while the shard is idle, so nothing shows that it has
        // reached the server, and it cannot vouch for a jump. A call from the shard's end is
        // answered at once. It is replaced by a resumed one unless that end is our position.
        let expects_jumps = position.lineage == Lineage::Plain && (self.has_holes || self.replays);
        self.from_the_end = self.is_opening || (self.is_quiet && expects_jumps);
        let request = frame::encode(&NotificationsRequest {
            shard: self.id.shard.id,
            start_offset_exclusive: Some(position.offset).filter(|_| !self.from_the_end),
        });
        Ok(Opening { request, prompt: self.is_opening })
    }

    fn expires_at(&mut self, expiry: Option<Instant>) {
        let interval = self.watches.cluster.config.liveness.unwrap_or_default();
        let is_long = |expiry: &Instant| *expiry - Instant::now() >= interval * 10;
        self.last_check = expiry.filter(is_long).map(|expiry| expiry - interval);
    }

    async fn follow(&mut self, address: &Address, mut call: Call, first: Option<Bytes>) -> Ending {
        let open = OpenCall::new(self, address, &call);
        open.run(&mut call, first).await.unwrap_or_else(Ending::Failed)
    }

    fn report(&mut self, signal: Signal) {
        if let Signal::Trouble(_) = signal {
            self.troubled = true;
            self.confirmation.iter_mut().for_each(|it| it.has_failed = true);
        }
        self.watches.broadcaster.report(self.id, &signal);
    }

    fn severity(&self, error: &Error) -> Severity {
        subscription_severity(error, self.was_live)
    }
}
