//! A watcher's work on one open call: its batches, and the checks while it is quiet.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::ShardWatcher;
use super::call_state::CallState;
use crate::runtime::BoxFuture;
use crate::stream::{Cue, Ending, Liveness, Probe, Signal, Source as _, follow};
use crate::transport::{Address, Call};
use crate::types::{Event, GapReason, Result};
use crate::watch::notifications::batch::{Batch, RawBatch};
use crate::watch::notifications::continuity::{
    Admitted, CallRecord, Evidence, Lineage, Position, Probed,
};
use crate::watch::notifications::prober::{Finding, ShardProber};
use crate::watch::notifications::queue::Fill;

/// The pause before reopening a call that brought nothing but a split parent's leftovers.
const LEFTOVER_PAUSE: Duration = Duration::from_millis(500);
/// After this long, the millisecond of a timestamp that we hold is over on the server.
const MILLISECOND_OVER: Duration = Duration::from_millis(2);

/// A watcher with its open call.
pub(super) struct OpenCall<'a> {
    watcher: &'a mut ShardWatcher,
    address: &'a Address,
    connected_at: Instant,
    call_state: CallState,
}

impl<'a> OpenCall<'a> {
    pub(super) fn new(watcher: &'a mut ShardWatcher, address: &'a Address, call: &Call) -> Self {
        Self {
            watcher,
            address,
            connected_at: call.connected_at(),
            call_state: CallState::default(),
        }
    }

    pub(super) async fn run(mut self, call: &mut Call, first: Option<Bytes>) -> Result<Ending> {
        let (opened, shard) = (Instant::now(), self.watcher.id.shard.id);
        self.watcher.liveness.opened(opened, self.watcher.troubled);
        if let Some(message) = first
            && let Some(ending) = self.take_answer(&RawBatch::read(&message, shard)?).await?
        {
            return Ok(ending);
        }
        follow(&mut self, Some(call)).await
    }

    fn position(&self) -> Position {
        self.watcher.position().expect("a call is opened from a position")
    }

    fn has_seen_own_write(&self) -> bool {
        let own = self.watcher.written.borrow().version_id;
        own.is_some()
            && (own <= self.watcher.last_version_id || own == self.watcher.chosen_version_id)
    }

    fn prober(&self) -> ShardProber {
        let (watcher, prober) = (&*self.watcher, self.watcher.prober(self.address));
        let failures = watcher.watches.cluster.router.health().failures;
        let confirmed = watcher.confirmation.as_ref();
        let lasting =
            confirmed.filter(|it| it.has_lasted(self.address, self.connected_at, failures));
        let call = CallRecord {
            later: watcher.timestamp_since.elapsed() >= MILLISECOND_OVER,
            lasting: lasting.map(|it| it.head),
            last_version_id: confirmed.and_then(|it| it.head.last_version_id),
            may_be_a_child: prober.call.may_be_a_child,
            has_own_entries: watcher.has_own_entries,
            ..self.call_state.record()
        };
        ShardProber { call, ..prober }
    }

    /// Takes the message without a batch that answers a call.
    async fn take_answer(&mut self, answer: &RawBatch<'_>) -> Result<Option<Ending>> {
        // Newer servers answer a resumed call too. That says nothing about history.
        if !std::mem::take(&mut self.watcher.from_the_end) {
            self.call_state.answered(false);
            return Ok(None);
        }
        let (start, position) = (answer.stamp.offset, self.position());
        let has_just_started = std::mem::take(&mut self.watcher.has_just_started);
        self.watcher.is_opening = false;
        self.call_state.answered(start == position.offset);
        if has_just_started {
            self.watcher.confirm(position);
            self.watcher.liveness.caught_up(Instant::now());
        } else if start > position.offset {
            // The call will do if it has only passed over control entries.
            let finding = self.probe(true).await;
            if let Some(ending) = self.on_finding(finding)? {
                return Ok(Some(ending));
            }
        }
        if start < position.offset || start > self.position().offset {
            self.watcher.is_quiet = false;
            return Ok(Some(Ending::Reopen));
        }
        Ok(None)
    }

    async fn take_batch(&mut self, raw: RawBatch<'_>, bytes: usize) -> Result<Option<Ending>> {
        let (position, arrived, mut batch) = (self.position(), raw.stamp, raw.events()?);
        let (call, first_id) = (self.call_state.record(), batch.first_version_id);
        self.watcher.is_quiet = false;
        let (verdict, head) = match position.admit(arrived, first_id, call, &Evidence::default()) {
            Ok(verdict) => (verdict, None),
            Err(_) => {
                let finding = Box::pin(self.prober().admit(position, arrived, first_id)).await?;
                let (shard, verdict) = (self.watcher.id.shard.id, &finding.verdict);
                tracing::trace!(shard, ?position, ?verdict, "checked a batch");
                self.watcher.learn(finding)
            }
        };
        let (reason, after) = match verdict {
            Admitted::Deliver(reason, after) => (reason, after),
            Admitted::Skip(after) => {
                self.watcher.publish(Batch::default(), after, false);
                return Ok(None);
            }
            Admitted::Reopen(after) => {
                self.watcher.confirm(after);
                if !call.proved {
                    sleep(LEFTOVER_PAUSE).await;
                }
                return Ok(Some(Ending::Reopen));
            }
            Admitted::Lost(reason, after) => {
                self.watcher.gap(reason, after);
                self.watcher.remember(self.address, head);
                return Ok(Some(Ending::Reopen));
            }
        };
        if !batch.rest.is_empty() {
            let previous_id = self.watcher.last_version_id.filter(|_| reason.is_none());
            if !Box::pin(self.prober().resolve_ranges(&mut batch, arrived, previous_id)).await? {
                let (shard, reason) = (self.watcher.id.shard.id, GapReason::Unproved);
                batch.rest.push(Event::Gap { shard, reason });
                self.watcher.report(Signal::Gap(reason));
            }
        }
        if let Some(reason) = reason {
            self.watcher.gap(reason, after.just_before(arrived));
            self.watcher.remember(self.address, head);
        }
        self.call_state.delivered(bytes, arrived.offset > position.mark);
        self.watcher.has_own_entries |= arrived.offset > position.mark;
        let fill = self.watcher.deliver(batch, after);
        let own_write_seen = self.has_seen_own_write();
        self.watcher.liveness.heard(Instant::now(), own_write_seen);
        if self.watcher.has_holes {
            // Until a check seals the batch's millisecond, a control entry could hide another.
            self.watcher.liveness.check_at_least_once(Instant::now());
        }
        if fill > Fill::Low {
            // A consumer on this thread gets its turn before it is taken for a slow one.
            tokio::task::yield_now().await;
        }
        Ok(None)
    }
}

impl Probe for OpenCall<'_> {
    type Finding = Result<Finding<Probed>>;

    const SILENT: &'static str = "the call is silent although the shard has newer events";

    fn liveness(&mut self) -> &mut Liveness {
        &mut self.watcher.liveness
    }

    fn probe(&mut self, _: bool) -> BoxFuture<Self::Finding> {
        self.watcher.liveness.checking();
        self.call_state.checking();
        Box::pin(self.prober().probe(self.position()))
    }

    fn on_finding(&mut self, finding: Self::Finding) -> Result<Option<Ending>> {
        let (now, watcher) = (Instant::now(), &mut *self.watcher);
        watcher.is_quiet &= finding.is_err();
        let finding = finding.map(|finding| watcher.learn(finding));
        tracing::trace!(shard = watcher.id.shard.id, at = ?watcher.start, ?finding, "checked a call");
        match finding {
            Ok((Probed::CaughtUp(position), head)) => {
                let has_jumped = watcher.position().is_some_and(|it| it.mark < position.mark);
                self.call_state.caught_up();
                watcher.liveness.caught_up(now);
                watcher.confirm(position);
                watcher.remember(self.address, head);
                watcher.is_quiet = true;
                // A call that has had no answer could not vouch for the next such jump.
                let is_resumed = !self.call_state.is_attached() && !watcher.from_the_end;
                if has_jumped && is_resumed && position.lineage == Lineage::Plain {
                    return Ok(Some(Ending::Reopen));
                }
                // Without internal keys, only this call could vouch for a control entry that came
                // between its last check and its renewal.
                if watcher.replays && watcher.last_check.is_some_and(|last| last <= now) {
                    return Ok(Some(Ending::Expired));
                }
            }
            Ok((Probed::Behind | Probed::Unexplained(_), _)) => watcher.liveness.behind(now),
            Ok((Probed::Lost(reason, position), head)) => {
                watcher.gap(reason, position);
                watcher.remember(self.address, head);
                return Ok(Some(Ending::Reopen));
            }
            // A node that has lost the shard leaves the call open and quiet.
            Err(error) if error.refusal().is_some() || error.is_rejection() => return Err(error),
            // The call itself may still work, so it stays.
            Err(error) => {
                let shard = watcher.id.shard.id;
                tracing::debug!(shard, %error, "a check failed");
                watcher.report(Signal::Trouble(error.on_shard(shard).at(&self.address.target)));
                watcher.liveness.check_failed(now);
            }
        }
        Ok(None)
    }

    async fn on_message(
        &mut self,
        message: Bytes,
        running: &mut Option<BoxFuture<Self::Finding>>,
    ) -> Result<Option<Ending>> {
        let raw = RawBatch::read(&message, self.watcher.id.shard.id)?;
        running.take_if(|_| !raw.is_confirmation() || self.watcher.from_the_end);
        match raw.is_confirmation() {
            true => self.take_answer(&raw).await,
            false => self.take_batch(raw, message.len()).await,
        }
    }

    async fn cue(&mut self, _: bool) -> Cue {
        self.watcher.written.changed().await;
        if !self.has_seen_own_write() {
            self.watcher.liveness.wrote(Instant::now());
        }
        Cue::Look
    }
}
