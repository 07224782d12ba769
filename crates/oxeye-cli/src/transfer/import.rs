//! `import`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures_util::stream::unfold;
use oxeye::{Bulk, Client, Put, PutResult};
use tokio::sync::mpsc;

use super::input::{Input, Lines};
use super::placement::{Choice, Placer, Rehearsal};
use crate::exit::Quietly;
use crate::exit::describe;
use crate::output::{records, tell};
use crate::stop::Stop;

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
        let (mut lines, mut tally) = (input.lines("writing")?, Tally::default());
        let writing = tally.write_all(client, (&mut lines, placer), stop).await;
        let (line, so_far) = (lines.number, format!("{} written", records(tally.written)));
        drop(lines);
        if let Some((line, error)) = tally.failure {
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
        ensure!(tally.written == rehearsal.records, "the file changed meanwhile; {so_far}");
        rehearsal.tell();
        tell("imported", records(tally.written));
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

#[derive(Default)]
struct Tally {
    written: u64,
    /// The first write that failed, with its line.
    failure: Option<(u64, oxeye::Error)>,
}

impl Tally {
    /// An error is the input's, or a signal.
    async fn write_all(
        &mut self,
        client: &Client,
        (lines, placer): (&mut Lines<'_>, Placer),
        stop: &Stop,
    ) -> Result<()> {
        // The lines of the puts that are under way, whose number the bulk call bounds.
        let ((taken, mut numbers), mut reading) = (mpsc::unbounded_channel(), Ok(()));
        let puts = unfold((lines, placer, &mut reading), |(lines, mut placer, reading)| async {
            let put =
                next_put(lines, &mut placer).await.map_err(|it| *reading = Err(it)).ok()??;
            taken.send(lines.number).ok()?;
            Some((put, (lines, placer, reading)))
        });
        let mut results = client.bulk_stream(puts);
        let signalled = stop.interrupts(self.count(&mut results, &mut numbers)).await;
        // Whatever ended that, the answers tell what was written.
        results.stop();
        self.count(&mut results, &mut numbers).await?;
        drop(results);
        signalled.and(reading)
    }

    /// It is safe to cancel.
    async fn count(
        &mut self,
        results: &mut Bulk<'_, PutResult>,
        numbers: &mut mpsc::UnboundedReceiver<u64>,
    ) -> Result<()> {
        while let Some(result) = results.next().await {
            match (numbers.try_recv()?, result) {
                (_, Ok(_)) => self.written += 1,
                (line, Err(error)) => {
                    self.failure.get_or_insert((line, error));
                    results.stop();
                }
            }
        }
        Ok(())
    }
}

async fn next_put(lines: &mut Lines<'_>, placer: &mut Placer) -> Result<Option<Put>> {
    while let Some(line) = lines.next().await? {
        if let Some(item) = line.item.filter(|item| !item.is_ephemeral) {
            let place = placer.place(&item)?;
            return Ok(Some(placer.put(&item, &place).repeatable()));
        }
    }
    Ok(None)
}
