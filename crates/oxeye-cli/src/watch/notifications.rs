//! `notifications`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use oxeye::{Client, Event, GapReason, Key, NotificationsBuilder};
use tokio::time::{Instant, sleep_until};

use super::consumer::Consumer;
use super::cursor_file::{CursorFile, Handled, Position};
use super::health::HealthLines;
use super::line::Line;
use crate::exit::Quietly;
use crate::logs::hushed;
use crate::options::values::{Maybe, key};
use crate::output::json::Field;
use crate::output::{self, Output, Reader, tell};
use crate::stop::Stop;

/// How often a position that has moved is saved. It bounds what is printed again after a kill.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);

/// Print changes as they happen, or run a command for each
///
/// The first line is `ready`: every later write will be seen. A `gap` line says that changes on a
/// shard may have been missed, and `unhealthy` that a shard cannot be reached for now.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye watch --prefix /config/
  oxeye watch --prefix /jobs/ --cursor-file jobs.cursor -- ./handle-event
  oxeye notifications --json --cursor-file events.cursor >> events.jsonl")]
pub(crate) struct Notifications {
    /// Only the keys that start with this
    #[arg(long, value_parser = key())]
    prefix: Option<Key>,
    /// Resume from this file if it exists, and keep the position of what was handled in it
    #[arg(long, value_name = "FILE")]
    cursor_file: Option<PathBuf>,
    /// Run this for each event and gap, with its JSON line on stdin; a failure ends the watch
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Notifications {
    pub(crate) async fn run(self, client: &Client, out: &mut Output, stop: &Stop) -> Result<()> {
        let file =
            self.cursor_file.map(|path| CursorFile::open(&path, client.namespace())).transpose()?;
        let consumer = match &file {
            _ if !self.command.is_empty() => Consumer::Command(self.command),
            Some(_) => Reader::of_stdout()?.map_or(Consumer::Output, Consumer::Reader),
            None => Consumer::Output,
        };
        let saved = file.as_ref().and_then(|file| file.saved.clone());
        let subscription = (client.notifications())
            .maybe(self.prefix, NotificationsBuilder::prefix)
            .maybe(saved.as_ref().map(|it| it.cursor.clone()), NotificationsBuilder::resume);
        let events = tokio::select! {
            biased;
            _ = stop.signalled() => return Ok(()),
            events = hushed(subscription) => events?,
        };
        let begun = saved.map(|saved| saved.begun).unwrap_or_default();
        let (position, next_save) = (Position { cursor: events.cursor(), begun }, Instant::now());
        let mut watch = Watch { events, consumer, file, position, next_save, out, stop };
        watch.begin().await?;
        let outcome = watch.follow().await;
        watch.save().and(outcome)
    }
}

struct Watch<'a> {
    events: oxeye::Notifications,
    consumer: Consumer,
    file: Option<CursorFile>,
    /// After the last event that has been handled.
    position: Position,
    next_save: Instant,
    out: &'a mut Output,
    stop: &'a Stop,
}

impl Watch<'_> {
    async fn begin(&mut self) -> Result<()> {
        // Somebody may have made the file for us, or it may have lost its cursor.
        let was_empty = self.file.as_ref().is_some_and(|it| !it.is_new && it.saved.is_none());
        if !was_empty {
            // `ready` must hold even if the process is killed right after it.
            self.save()?;
        }
        Line::new("ready").print(self.out)?;
        if was_empty {
            tell("note", "the cursor file is empty, so this starts now, with a gap on each shard");
            self.out.flush()?;
            for (shard, _) in self.position.cursor.offsets() {
                let reason = Some(GapReason::Unproved.to_string());
                let gap = Line { shard: Some(shard), reason, ..Line::new("gap") };
                self.consumer.handle(&gap, self.out, self.stop).await?;
            }
        }
        self.out.flush()
    }

    async fn follow(&mut self) -> Result<()> {
        let mut health = HealthLines::new(self.events.watch_status());
        let mut closed = std::pin::pin!(output::closed());
        loop {
            tokio::select! {
                biased;
                _ = self.stop.signalled() => return Ok(()),
                () = &mut closed => return Ok(()),
                () = health.changed() => health.print(self.out)?,
                () = sleep_until(self.next_save), if self.file.is_some() => {
                    // Batches that the prefix leaves out move the cursor too.
                    self.position.cursor = self.events.cursor();
                    self.save()?;
                }
                batch = self.events.next_batch() => match batch? {
                    Some(batch) => self.handle(&batch).await?,
                    None => return Ok(()),
                },
            }
            // A backlog must not keep a signal waiting.
            tokio::task::yield_now().await;
        }
    }

    async fn handle(&mut self, batch: &[Event]) -> Result<()> {
        let (shard, is_stepwise) = (batch[0].shard(), !matches!(self.consumer, Consumer::Output));
        let handled = |count: usize| {
            let line = serde_json::to_vec(&line(batch.get(count.checked_sub(1)?)?).ok()?).ok()?;
            Some(Handled { count, hash: xxhash_rust::xxh3::xxh3_64(&line) })
        };
        let earlier = self.position.begun.get(&shard).filter(|it| handled(it.count) == Some(**it));
        for (index, event) in batch.iter().enumerate().skip(earlier.map_or(0, |it| it.count)) {
            if is_stepwise && self.stop.has_come() {
                return Err(Quietly(0).into());
            }
            self.consumer.handle(&line(event)?, self.out, self.stop).await?;
            if is_stepwise && index + 1 < batch.len() {
                self.position.begun.extend(handled(index + 1).map(|handled| (shard, handled)));
                self.save_if_due()?;
            }
        }
        self.out.flush()?;
        if self.file.is_some() {
            self.position.begun.remove(&shard);
            self.position.cursor = self.events.cursor();
        }
        self.save_if_due()
    }

    /// What a command has done is not done again, even after a kill.
    fn save_if_due(&mut self) -> Result<()> {
        let is_due =
            matches!(self.consumer, Consumer::Command(_)) || self.next_save <= Instant::now();
        if is_due { self.save() } else { Ok(()) }
    }

    fn save(&mut self) -> Result<()> {
        if let Some(file) =
            self.file.as_mut().filter(|it| it.saved.as_ref() != Some(&self.position))
        {
            self.out.sync();
            file.save(&self.position)?;
        }
        self.next_save = Instant::now() + SAVE_INTERVAL;
        Ok(())
    }
}

fn line(event: &Event) -> Result<Line<'_>> {
    let line = match event {
        Event::Created { key, version_id, .. } => {
            Line { version_id: Some(*version_id), ..Line::of_key("created", key) }
        }
        Event::Modified { key, version_id, .. } => {
            Line { version_id: Some(*version_id), ..Line::of_key("modified", key) }
        }
        Event::Deleted { key, .. } => Line::of_key("deleted", key),
        Event::RangeDeleted { start, end, .. } => {
            Line { end: Some(Field("end", end)), ..Line::of_key("range_deleted", start) }
        }
        Event::Gap { reason, .. } => Line { reason: Some(reason.to_string()), ..Line::new("gap") },
        _ => bail!("this program is too old to print the event {event:?}"),
    };
    Ok(Line { shard: Some(event.shard()), offset: event.offset(), ..line })
}
