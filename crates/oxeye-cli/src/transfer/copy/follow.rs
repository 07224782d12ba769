//! Keeping the target equal to the source, and knowing up to when it is.

use std::collections::HashMap;
use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use oxeye::{Client, Cursor, ErrorKind, Event, Notifications};
use tokio::time::{Instant, sleep_until};

use super::copier::{Copier, Dirty, Range};
use super::{CHUNK_BYTES, ROUND_KEYS};
use crate::output::Output;

/// With more range deletes than this in one round, everything is compared.
const ROUND_RANGES: usize = 64;
/// How often the source's position is read.
const FENCE_INTERVAL: Duration = Duration::from_secs(1);

/// What the events of one round ask for.
#[derive(Default)]
struct Round {
    dirty: Dirty,
    bytes: usize,
    ranges: Vec<Range>,
    /// After a gap, nothing says which keys have changed.
    needs_all: bool,
}

impl Round {
    fn add(&mut self, batch: oxeye::Result<Option<Vec<Event>>>) -> Result<()> {
        for event in batch?.context("the subscription has ended")? {
            match (event.key(), &event) {
                _ if self.needs_all => {}
                (_, Event::RangeDeleted { start, end, shard, .. })
                    if self.ranges.len() < ROUND_RANGES =>
                {
                    self.ranges.push(Range {
                        shard: *shard,
                        start: start.clone(),
                        end: end.clone(),
                    });
                }
                (Some(key), _) => {
                    self.bytes += key.len();
                    self.dirty.entry(key.clone().into()).or_default().insert(event.shard());
                }
                _ => self.needs_all = true,
            }
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.dirty.len() >= ROUND_KEYS || self.bytes >= CHUNK_BYTES
    }
}

/// The source's position at some moment. Whoever has passed it has all writes up to then.
struct Fence {
    at: Instant,
    cursor: Cursor,
}

impl Fence {
    /// `client` has no other subscription, whose position a new one would take over.
    async fn read(client: &Client, not_before: Instant) -> oxeye::Result<Self> {
        sleep_until(not_before).await;
        let (at, events) = (Instant::now(), client.notifications().await?);
        events.close().await;
        Ok(Self { at, cursor: events.cursor() })
    }

    fn is_behind(&self, cursor: &Cursor) -> bool {
        let reached: HashMap<_, _> = cursor.offsets().collect();
        self.cursor.offsets().all(|(shard, offset)| reached.get(&shard) >= Some(&offset))
    }
}

/// Runs until the target has every write from before `finish` completed. `fences` is a second
/// client of the source.
pub(super) async fn run(
    copier: &mut Copier<'_>,
    fences: &Client,
    finish: impl Future<Output = ()>,
    out: &mut Output,
) -> Result<()> {
    let (prefix, progress) = (copier.source.prefix.clone(), copier.target.progress);
    let mut events = copier.source.client.notifications().prefix(&prefix).await?;
    let mut losses = match copier.target.client.notifications().prefix(&prefix).await {
        Err(error) if error.kind() == ErrorKind::NotificationsDisabled => None,
        losses => Some(losses.context("cannot follow the target")?),
    };
    copier.copy_all().await?;

    let read_fence = |not_before| Fence::read(fences, not_before).boxed_local();
    let mut reading: Option<LocalBoxFuture<'_, _>> = Some(read_fence(Instant::now()));
    let (mut finish, mut finish_at) = (std::pin::pin!(finish), None);
    let (mut fence, mut is_ready) = (None::<Fence>, false);
    loop {
        let mut round = Round::default();
        tokio::select! {
            biased;
            () = &mut finish, if finish_at.is_none() => {
                finish_at = Some(Instant::now());
                (fence, reading) = (None, Some(read_fence(Instant::now())));
            }
            read = async { reading.as_mut().expect("it was checked").await }, if reading.is_some() => {
                (fence, reading) = match read {
                    Ok(fence) => (Some(fence), None),
                    Err(error) if copier.retry.outlasts(error.kind()) => {
                        (None, Some(read_fence(Instant::now() + FENCE_INTERVAL)))
                    }
                    Err(error) => return Err(error.into()),
                };
            }
            loss = next_gap(&mut losses) => {
                loss.context("cannot follow the target")?;
                (round.needs_all, copier.target.may_have_lost_writes) = (true, true);
            }
            batch = events.next_batch() => round.add(batch)?,
            // Batches without a wanted event move the cursor, and wake nobody.
            () = tokio::time::sleep(FENCE_INTERVAL / 50), if fence.is_some() => {}
        }
        while !round.is_full()
            && let Some(batch) = tokio::task::unconstrained(events.next_batch()).now_or_never()
        {
            round.add(batch)?;
        }
        let reached = fence.is_some().then(|| events.cursor());
        if round.needs_all {
            while let Some(loss) = tokio::task::unconstrained(next_gap(&mut losses)).now_or_never()
            {
                copier.target.may_have_lost_writes = loss.map(|()| true)?;
            }
            copier.copy_all().await?;
            (fence, reading) = (None, Some(read_fence(Instant::now())));
        } else {
            copier.copy_changes(round.dirty, &round.ranges).await?;
        }
        if let Some(passed) =
            fence.take_if(|it| reached.is_some_and(|cursor| it.is_behind(&cursor)))
        {
            progress.as_of.set(progress.as_of.get().max(Some(passed.at)));
            reading = Some(read_fence(passed.at + FENCE_INTERVAL));
        } else if !round.needs_all {
            continue;
        }
        if !std::mem::replace(&mut is_ready, true) {
            out.line(r#"{"type":"ready"}"#)?;
            out.flush()?;
        }
        if finish_at.is_some() && finish_at <= progress.as_of.get() {
            return Ok(());
        }
    }
}

/// Waits until the target may have lost writes.
async fn next_gap(events: &mut Option<Notifications>) -> oxeye::Result<()> {
    let Some(events) = events else { return pending().await };
    while let Some(batch) = events.next_batch().await? {
        if batch.iter().any(|event| matches!(event, Event::Gap { .. })) {
            return Ok(());
        }
    }
    pending().await
}
