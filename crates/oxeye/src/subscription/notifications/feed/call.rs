//! A feed's work on one open call: its batches, and the checks while it is quiet.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until};

use super::Feed;
use super::standing::Standing;
use crate::subscription::driver::{Source, next_message};
use crate::subscription::health::Signal;
use crate::subscription::liveness::Due;
use crate::subscription::notifications::batch::{Arrival, Batch};
use crate::subscription::notifications::continuity::{
    Admitted, CallRecord, Evidence, Lineage, Position, Probed,
};
use crate::subscription::notifications::inquiry::{Finding, Inquiry};
use crate::subscription::notifications::mailbox::Fill;
use crate::subscription::renewal::Ending;
use crate::sync::{BoxFuture, or_pending};
use crate::transport::{Address, Call};
use crate::{Error, Event, GapReason, Result};

/// The pause before reopening a call that brought nothing but a split parent's leftovers.
const LEFTOVER_PAUSE: Duration = Duration::from_millis(500);
/// After this long, the millisecond of a timestamp that we hold is over on the server.
const MILLISECOND_OVER: Duration = Duration::from_millis(2);

/// A feed with its open call.
pub(super) struct Conversation<'a> {
    feed: &'a mut Feed,
    address: &'a Address,
    connected_at: Instant,
    standing: Standing,
}

impl<'a> Conversation<'a> {
    pub(super) fn new(feed: &'a mut Feed, address: &'a Address, call: &Call) -> Self {
        Self { feed, address, connected_at: call.connected_at(), standing: Standing::default() }
    }

    pub(super) async fn run(mut self, call: &mut Call, first: Option<Bytes>) -> Result<Ending> {
        let (opened, shard) = (Instant::now(), self.feed.id.shard.id);
        self.feed.liveness.opened(opened, self.feed.troubled);
        if let Some(message) = first
            && let Some(ending) = self.take_answer(&Arrival::read(&message, shard)?).await?
        {
            return Ok(ending);
        }
        let mut probe: Option<BoxFuture<Result<Finding<Probed>>>> = None;
        // One timer serves the whole call. It is set again when it fires early, not for each batch.
        let mut timer = std::pin::pin!(sleep_until(opened));
        let mut progress = call.progress();
        loop {
            let due = self.feed.liveness.next().filter(|_| probe.is_none());
            if let Some((at, _)) =
                due.filter(|(at, _)| *at < timer.deadline() || timer.is_elapsed())
            {
                timer.as_mut().reset(at);
            }
            let ending = tokio::select! {
                biased;
                message = next_message(call) => {
                    let message = message?;
                    progress = call.progress();
                    let arrival = Arrival::read(&message, shard)?;
                    if arrival.is_confirmation() {
                        probe = probe.filter(|_| !self.feed.from_the_end);
                        self.take_answer(&arrival).await?
                    } else {
                        probe = None;
                        self.take_batch(arrival, message.len()).await?
                    }
                }
                finding = or_pending(probe.as_mut()) => {
                    probe = None;
                    self.take_verdict(finding)?
                }
                _ = self.feed.written.changed() => {
                    if !self.has_seen_own_write() {
                        self.feed.liveness.wrote(Instant::now());
                    }
                    None
                }
                () = &mut timer, if due.is_some() => {
                    match due.filter(|(at, _)| *at <= Instant::now()) {
                        None => {}
                        Some(_) if call.progress() > progress => {
                            progress = call.progress();
                            self.feed.liveness.arriving(Instant::now());
                        }
                        Some((_, Due::Check)) => probe = Some(self.probe()),
                        Some((_, Due::Silent)) => {
                            return Err(Error::unavailable("the call is silent although the shard has newer events"));
                        }
                    }
                    None
                }
            };
            if let Some(ending) = ending {
                return Ok(ending);
            }
        }
    }

    fn position(&self) -> Position {
        self.feed.position().expect("a call is opened from a position")
    }

    fn has_seen_own_write(&self) -> bool {
        let own = self.feed.written.borrow().version_id;
        own.is_some() && (own <= self.feed.last_version_id || own == self.feed.chosen_version_id)
    }

    fn inquiry(&self) -> Inquiry {
        let (feed, inquiry) = (&*self.feed, self.feed.inquiry(self.address));
        let failures = feed.context.router.health().failures;
        let confirmed = feed.confirmation.as_ref();
        let lasting =
            confirmed.filter(|it| it.has_lasted(self.address, self.connected_at, failures));
        let call = CallRecord {
            later: feed.timestamp_since.elapsed() >= MILLISECOND_OVER,
            lasting: lasting.map(|it| it.head),
            last_version_id: confirmed.and_then(|it| it.head.last_version_id),
            may_be_a_child: inquiry.call.may_be_a_child,
            has_own_entries: feed.has_own_entries,
            ..self.standing.record()
        };
        Inquiry { call, ..inquiry }
    }

    fn probe(&mut self) -> BoxFuture<Result<Finding<Probed>>> {
        self.feed.liveness.checking();
        self.standing.checking();
        Box::pin(self.inquiry().probe(self.position()))
    }

    /// Takes the message without a batch that answers a call.
    async fn take_answer(&mut self, answer: &Arrival<'_>) -> Result<Option<Ending>> {
        // Newer servers answer a resumed call too. That says nothing about history.
        if !std::mem::take(&mut self.feed.from_the_end) {
            self.standing.answered(false);
            return Ok(None);
        }
        let (start, position) = (answer.stamp.offset, self.position());
        let has_just_started = std::mem::take(&mut self.feed.has_just_started);
        self.feed.is_opening = false;
        self.standing.answered(start == position.offset);
        if has_just_started {
            self.feed.confirm(position);
            self.feed.liveness.caught_up(Instant::now());
        } else if start > position.offset {
            // The call will do if it has only passed over control entries.
            let finding = self.probe().await;
            if let Some(ending) = self.take_verdict(finding)? {
                return Ok(Some(ending));
            }
        }
        if start < position.offset || start > self.position().offset {
            self.feed.is_quiet = false;
            return Ok(Some(Ending::Reopen));
        }
        Ok(None)
    }

    fn take_verdict(&mut self, finding: Result<Finding<Probed>>) -> Result<Option<Ending>> {
        let (now, feed) = (Instant::now(), &mut *self.feed);
        feed.is_quiet &= finding.is_err();
        let finding = finding.map(|finding| feed.learn(finding));
        tracing::trace!(shard = feed.id.shard.id, at = ?feed.start, ?finding, "checked a call");
        match finding {
            Ok((Probed::CaughtUp(position), head)) => {
                let has_jumped = feed.position().is_some_and(|it| it.mark < position.mark);
                self.standing.caught_up();
                feed.liveness.caught_up(now);
                feed.confirm(position);
                feed.remember(self.address, head);
                feed.is_quiet = true;
                // A call that has had no answer could not vouch for the next such jump.
                let is_resumed = !self.standing.is_attached() && !feed.from_the_end;
                if has_jumped && is_resumed && position.lineage == Lineage::Plain {
                    return Ok(Some(Ending::Reopen));
                }
                // Without internal keys, only this call could vouch for a control entry that came
                // between its last check and its renewal.
                if feed.replays && feed.last_check.is_some_and(|last| last <= now) {
                    return Ok(Some(Ending::Expired));
                }
            }
            Ok((Probed::Behind | Probed::Unexplained(_), _)) => feed.liveness.behind(now),
            Ok((Probed::Lost(reason, position), head)) => {
                feed.gap(reason, position);
                feed.remember(self.address, head);
                return Ok(Some(Ending::Reopen));
            }
            // A node that has lost the shard leaves the call open and quiet.
            Err(error) if error.refusal().is_some() || error.is_rejection() => return Err(error),
            // The call itself may still work, so it stays.
            Err(error) => {
                let shard = feed.id.shard.id;
                tracing::debug!(shard, %error, "a check failed");
                feed.report(Signal::Trouble(error.on_shard(shard).at(&self.address.target)));
                feed.liveness.check_failed(now);
            }
        }
        Ok(None)
    }

    async fn take_batch(&mut self, arrival: Arrival<'_>, bytes: usize) -> Result<Option<Ending>> {
        let (position, arrived, mut batch) = (self.position(), arrival.stamp, arrival.events()?);
        let (call, first_id) = (self.standing.record(), batch.first_version_id);
        self.feed.is_quiet = false;
        let (verdict, head) = match position.admit(arrived, first_id, call, &Evidence::default()) {
            Ok(verdict) => (verdict, None),
            Err(_) => {
                let finding = Box::pin(self.inquiry().admit(position, arrived, first_id)).await?;
                let (shard, verdict) = (self.feed.id.shard.id, &finding.verdict);
                tracing::trace!(shard, ?position, ?verdict, "checked a batch");
                self.feed.learn(finding)
            }
        };
        let (reason, after) = match verdict {
            Admitted::Deliver(reason, after) => (reason, after),
            Admitted::Skip(after) => {
                self.feed.publish(Batch::default(), after, false);
                return Ok(None);
            }
            Admitted::Reopen(after) => {
                self.feed.confirm(after);
                if !call.proved {
                    sleep(LEFTOVER_PAUSE).await;
                }
                return Ok(Some(Ending::Reopen));
            }
            Admitted::Lost(reason, after) => {
                self.feed.gap(reason, after);
                self.feed.remember(self.address, head);
                return Ok(Some(Ending::Reopen));
            }
        };
        if !batch.rest.is_empty() {
            let previous_id = self.feed.last_version_id.filter(|_| reason.is_none());
            if !Box::pin(self.inquiry().resolve_ranges(&mut batch, arrived, previous_id)).await? {
                let (shard, reason) = (self.feed.id.shard.id, GapReason::Unproved);
                batch.rest.push(Event::Gap { shard, reason });
                self.feed.report(Signal::Gap(reason));
            }
        }
        if let Some(reason) = reason {
            self.feed.gap(reason, after.just_before(arrived));
            self.feed.remember(self.address, head);
        }
        self.standing.delivered(bytes, arrived.offset > position.mark);
        self.feed.has_own_entries |= arrived.offset > position.mark;
        let fill = self.feed.deliver(batch, after);
        let own_write_seen = self.has_seen_own_write();
        self.feed.liveness.heard(Instant::now(), own_write_seen);
        if self.feed.has_holes {
            // Until a check seals the batch's millisecond, a control entry could hide another.
            self.feed.liveness.check_at_least_once(Instant::now());
        }
        if fill > Fill::Low {
            // A consumer on this thread gets its turn before it is taken for a slow one.
            tokio::task::yield_now().await;
        }
        Ok(None)
    }
}
