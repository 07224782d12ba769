//! Choosing the job to take next.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::format::State;
use super::index::END;
use super::job::{self, Job};
use super::store::{Stored, Swap};
use super::worker::Worker;
use crate::recipes::ORPHAN_CHECK;
use crate::recipes::queue::Members;
use crate::runtime::lock;
use crate::types::Result;

/// How many numbers one read covers. That doubles while it finds nothing to take.
const SPAN: u64 = 256;
/// A read ends early when the values of the jobs that it found are this large.
const READ_BYTES: usize = 4 << 20;
/// A draft this old is of a push that was given up.
pub(super) const DRAFT_LIFE: Duration = Duration::from_secs(3600);
/// The most candidates over which racing workers spread.
const WIDEST_SPREAD: f64 = 128.0;
/// How long after a lost race a worker goes back to the very oldest job.
const RACE_MEMORY: Duration = Duration::from_millis(500);
/// How soon a take that waits for others' jobs to end first reads whether they have.
const FIRST_RECHECK: Duration = Duration::from_millis(100);

pub(super) struct Search {
    /// When the queue is read from its start again. No event tells of a claim that has outlived its
    /// session, or of a read that a deposed leader answered.
    review_at: Instant,
}

impl Search {
    pub(super) fn new() -> Self {
        Self { review_at: Instant::now() + ORPHAN_CHECK }
    }
}

impl Worker {
    /// Waits for a job. It is `None` if `unless_empty` and there is none left.
    pub(super) async fn take(
        self: &Arc<Self>,
        max_attempts: u32,
        unless_empty: bool,
    ) -> Result<Option<Job>> {
        while let Some(number) = self.choose(unless_empty).await? {
            if let Some(job) = job::take(self, number, max_attempts).await? {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    async fn choose(&self, unless_empty: bool) -> Result<Option<u64>> {
        let mut rng = self.store.recipes().cluster.pool.randomness.fork();
        let (mut changes, mut span, mut has_paused) = (self.changes.subscribe(), SPAN, false);
        let (began, mut recheck_at) = (Instant::now(), Instant::now() + FIRST_RECHECK);
        loop {
            let mut search = self.search.lock().await;
            if Instant::now() >= search.review_at {
                lock(&self.index).forget();
                *search = Search::new();
            }
            drop(changes.borrow_and_update());
            let spread = self.spread();
            let next_read = lock(&self.index).next_read(spread, self.now_ms());
            if let Some(start) = next_read {
                let began = Instant::now();
                let (end, delayed) = self.read_from(start, span).await?;
                lock(&self.index).has_read(end);
                // So reviews take a small share of the time, however many jobs are delayed.
                search.review_at += began.elapsed() + Duration::from_millis(delayed);
                span = span.saturating_mul(2);
                continue;
            }
            let (rank, known) = (rng.usize(..spread), lock(&self.index).len());
            if rank < known || (has_paused && known > 0) {
                match lock(&self.index).pick(rank % known) {
                    Some(number) => return Ok(Some(number)),
                    None => continue,
                }
            }
            let review_at = search.review_at;
            drop(search);
            has_paused = known > 0;
            if has_paused {
                // Workers outnumber the jobs, so they take turns in time instead.
                sleep(Duration::from_millis(rank as u64)).await;
                continue;
            }
            let (is_drained, due) = {
                let index = lock(&self.index);
                (index.is_drained(), index.next_due())
            };
            // A read that an event has overtaken leaves a finished job in the index.
            if unless_empty && (is_drained || Instant::now() >= recheck_at) {
                if self.store.is_certainly_empty().await? {
                    return Ok(None);
                }
                recheck_at = Instant::now() + began.elapsed().clamp(FIRST_RECHECK, ORPHAN_CHECK);
            }
            let review_at = if unless_empty { review_at.min(recheck_at) } else { review_at };
            let wait = Duration::from_millis(due.unwrap_or(u64::MAX).saturating_sub(self.now_ms()));
            let until =
                Instant::now().checked_add(wait).map_or(review_at, |due| due.min(review_at));
            let _ = timeout_at(until, changes.changed()).await;
            span = SPAN;
        }
    }

    /// Among how many of the oldest candidates to choose. If all workers went for the oldest, only
    /// one would win in each round trip.
    fn spread(&self) -> usize {
        let (raced_at, spread) = &mut *lock(&self.contention);
        if raced_at.elapsed() > RACE_MEMORY {
            *spread = 0.0;
        }
        (*spread as usize).max(1)
    }

    pub(super) fn note_race(&self, is_won: bool) {
        let (raced_at, spread) = &mut *lock(&self.contention);
        match is_won {
            true => *spread *= 0.85,
            false => {
                (*raced_at, *spread) = (Instant::now(), (*spread * 2.0).clamp(1.0, WIDEST_SPREAD))
            }
        }
    }

    /// Enters the next jobs into the index. It returns where it ended, and how many were delayed.
    async fn read_from(&self, start: u64, span: u64) -> Result<(u64, u64)> {
        let Some(first) = self.store.first_from(start).await? else { return Ok((END, 0)) };
        let end = first.saturating_add(span);
        let (mut records, mut members) = (self.store.scan(start, end).await?, None);
        let (mut found, mut bytes, mut delayed) = (0, 0, 0);
        while let Some(record) = records.try_next().await? {
            let job = self.store.parse(&record)?;
            delayed += u64::from(matches!(job.content.state, State::Delayed(_)));
            if self.examine(&job, &mut members).await? {
                lock(&self.index).offer(job.number);
                (found, bytes) = (found + 1, bytes + record.value.len());
                if found >= SPAN || bytes >= READ_BYTES {
                    return Ok((job.number + 1, delayed));
                }
            }
        }
        Ok((end, delayed))
    }

    /// Whether a job can be taken. If not, the index notes why, or the record is cleared away.
    pub(super) async fn examine(
        &self,
        job: &Stored,
        members: &mut Option<Members>,
    ) -> Result<bool> {
        self.set_clock(job, false);
        lock(&self.index).see(job.number);
        let age = Duration::from_millis(self.now_ms().saturating_sub(job.written_ms));
        let cleared = match job.content.state {
            State::Waiting => return Ok(true),
            State::Delayed(millis) => {
                let is_due = age >= Duration::from_millis(millis);
                if !is_due {
                    lock(&self.index).delay(job.number, job.written_ms.saturating_add(millis));
                }
                return Ok(is_due);
            }
            State::Held(holder) => {
                let is_abandoned = match members {
                    // The server has lost the write that ended its own hold, as in a restore.
                    _ if holder == self.member.id => !self.owns(job),
                    Some(members) => members.has_left(holder, age >= ORPHAN_CHECK).await?,
                    None => {
                        let members = members.insert(self.store.holders.members().await?);
                        members.has_left(holder, age >= ORPHAN_CHECK).await?
                    }
                };
                if !is_abandoned {
                    lock(&self.index).hold(job.number);
                }
                return Ok(is_abandoned);
            }
            State::Draft if age < DRAFT_LIFE => return Ok(false),
            State::Draft => self.store.change(job, job.content.with(State::Done)).await?,
            State::Dead | State::Requeued { .. } => self.store.bury(job).await?,
            State::Done => Swap::Done(job.clone()),
        };
        if let Swap::Done(done) = cleared {
            self.sweep(&done).await;
        }
        Ok(false)
    }
}
