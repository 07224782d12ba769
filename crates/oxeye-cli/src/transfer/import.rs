//! `import`.

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures_util::FutureExt;
use oxeye::{Client, PutResult, Reply};

use super::input::{Input, Lines};
use super::placement::{Choice, Placer, Rehearsal};
use crate::exit::Quietly;
use crate::exit::describe;
use crate::output::{records, tell};
use crate::stop::Stop;

/// With the next, it bounds the memory. One record may be larger on its own.
const MAX_UNANSWERED: usize = 8192;
const MAX_UNANSWERED_BYTES: usize = 8 << 20;

/// Write the records of a JSON Lines file, over any with the same keys
///
/// A line needs only "key" and "value". All input is checked first: nothing is written if a line is
/// bad, an export is cut short, or a record's shard cannot be known. Ephemeral records are skipped.
/// It can safely be run again.
#[derive(Args)]
#[command(after_help = r#"Examples:
  oxeye import backup.jsonl
  oxeye import backup.jsonl --dry-run -a oxia.example:6648
  echo '{"key":"/config/limit","value":"10"}' | oxeye import
  oxeye export --prefix /jobs | oxeye import --partition-key jobs -a oxia.example:6648"#)]
pub(crate) struct Import {
    /// The file; without one, or with `-`, stdin
    file: Option<PathBuf>,
    /// Check the file, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Take an export that lacks its first or last line, or input without any record
    #[arg(long)]
    allow_incomplete: bool,
    #[command(flatten)]
    choice: Choice,
}

impl Import {
    pub(crate) async fn run(self, client: &Client, stop: &Stop) -> Result<()> {
        let preparing = async {
            let mut input = Input::open(self.file.as_deref()).await?;
            let mut placer = Placer::new(client, &self.choice).await?;
            let checked = self.check(input.lines("checking")?, &mut placer).await;
            Ok((checked.context("nothing was written")?, input, placer))
        };
        let (rehearsal, mut input, placer) = stop.interrupts(preparing).await?;
        if self.dry_run {
            rehearsal.tell();
            tell("would import", records(rehearsal.records));
            return Ok(());
        }
        let (mut lines, mut writer) = (input.lines("writing")?, Writer::new(placer));
        let writing = stop.interrupts(writer.write_all(&mut lines)).await;
        // Whatever ended that, the answers tell what was written.
        while writer.settle_oldest().await {}
        let (line, so_far) = (lines.number, format!("{} written", records(writer.written)));
        drop(lines);
        if let Some((line, error)) = writer.failure {
            bail!("line {line}: {error}; {so_far}: all before that line, and any others after it");
        }
        match writing {
            Err(error) if error.is::<Quietly>() => {
                tell("stopped", format_args!("at line {line}; {so_far}"));
                return Err(error);
            }
            Err(error) => {
                bail!("line {line}: {}; {so_far}, all before that line", describe(&error))
            }
            Ok(()) => {}
        }
        ensure!(writer.written == rehearsal.records, "the file changed meanwhile; {so_far}");
        rehearsal.tell();
        tell("imported", records(writer.written));
        Ok(())
    }

    async fn check(&self, mut lines: Lines<'_>, placer: &mut Placer) -> Result<Rehearsal> {
        let (mut rehearsal, mut is_empty) = (Rehearsal::default(), true);
        // The line that began the present export, and its records so far.
        let (mut begun, mut count) = (None, 0);
        while let Some(line) =
            lines.next().await.with_context(|| format!("line {}", lines.number))?
        {
            if line.begins {
                self.check_ended(begun.replace(lines.number))?;
                rehearsal.begin_anew();
                count = 0;
            }
            if let Some(item) = &line.item {
                rehearsal.add(placer, item).with_context(|| format!("line {}", lines.number))?;
                count += 1;
            }
            is_empty &= line.item.is_none() && !(line.ends && begun.is_some());
            if line.ends {
                let (has_begun, count) = (begun.take().is_some(), std::mem::take(&mut count));
                match line.records.filter(|all| *all != count) {
                    Some(all) if has_begun || self.allow_incomplete || count > all => {
                        tell(
                            "note",
                            format_args!("an export of {} has {count} here", records(all)),
                        );
                    }
                    Some(_) => bail!(
                        "the export that ends on line {} is cut short: it lacks its first lines; \
                         --allow-incomplete imports what is there",
                        lines.number
                    ),
                    None => {}
                }
            }
        }
        self.check_ended(begun)?;
        ensure!(
            !is_empty || self.allow_incomplete,
            "the input is empty, as a failed export leaves it; --allow-incomplete takes it all the same"
        );
        Ok(rehearsal)
    }

    fn check_ended(&self, begun: Option<u64>) -> Result<()> {
        match begun.filter(|_| !self.allow_incomplete) {
            None => Ok(()),
            Some(line) => bail!(
                "the export that begins on line {line} is cut short: it lacks its last line; \
                 --allow-incomplete imports what is there"
            ),
        }
    }
}

struct Sent {
    line: u64,
    bytes: usize,
    reply: Reply<PutResult>,
}

struct Writer {
    placer: Placer,
    unanswered: VecDeque<Sent>,
    unanswered_bytes: usize,
    written: u64,
    /// The first write that failed, with its line.
    failure: Option<(u64, oxeye::Error)>,
}

impl Writer {
    fn new(placer: Placer) -> Self {
        Self { placer, unanswered: VecDeque::new(), unanswered_bytes: 0, written: 0, failure: None }
    }

    async fn write_all(&mut self, lines: &mut Lines<'_>) -> Result<()> {
        while self.make_room().await
            && let Some(line) = lines.next().await?
        {
            let Some(item) = line.item.filter(|item| !item.is_ephemeral) else { continue };
            let (place, bytes) = (self.placer.place(&item)?, item.bytes());
            let reply = self.placer.put(&item, &place).repeatable().send().await?;
            self.unanswered.push_back(Sent { line: lines.number, bytes, reply });
            self.unanswered_bytes += bytes;
        }
        Ok(())
    }

    /// Takes the answers that have come, and waits for more if too many are due. Returns whether
    /// to go on.
    async fn make_room(&mut self) -> bool {
        while self.settle_oldest().now_or_never() == Some(true) {}
        while self.unanswered.len() >= MAX_UNANSWERED
            || self.unanswered_bytes >= MAX_UNANSWERED_BYTES
        {
            self.settle_oldest().await;
        }
        self.failure.is_none()
    }

    /// Returns whether there was a write to wait for. It is safe to cancel.
    async fn settle_oldest(&mut self) -> bool {
        let Some(Sent { line, bytes, reply }) = self.unanswered.front_mut() else { return false };
        match reply.await {
            Ok(_) => self.written += 1,
            Err(error) => _ = self.failure.get_or_insert((*line, error)),
        }
        self.unanswered_bytes -= *bytes;
        self.unanswered.pop_front();
        true
    }
}
