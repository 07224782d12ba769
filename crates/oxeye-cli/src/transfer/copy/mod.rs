//! `copy`.

mod copier;
mod follow;
mod ledger;
mod progress;
mod target;

use std::cell::Cell;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use futures_util::FutureExt;
use oxeye::{Client, Key};

use self::copier::{Copier, Retry};
use self::ledger::Ledger;
use self::progress::Progress;
use self::target::Target;
use super::placement::{Choice, Placer};
use super::source::{Selection, Source};
use crate::exit::wrong_usage;
use crate::logs::hushed;
use crate::options::{self, Connection, state_directory};
use crate::output::{Output, tell};
use crate::stop::Stop;

/// So many keys, or records with so many bytes, are written at a time.
const CHUNK_KEYS: usize = 4096;
const CHUNK_BYTES: usize = 8 << 20;
/// So many changed keys are gathered before they are read.
const ROUND_KEYS: usize = 100_000;

/// Copy records to another server or namespace, and keep them up to date
///
/// Index entries, modification counts and partition keys go along. A state file tells which records
/// on the target are copies: those are deleted when the source has them no more, also in a later run.
///
/// With --follow it prints {"type":"ready"} once it has caught up. SIGUSR1 then makes it copy every
/// write up to that moment, and exit.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye copy --to oxia.example:6648 --to-namespace orders --follow
  oxeye copy --prefix /config/ --to oxia://staging.example:6648/default --prune")]
pub(crate) struct Copy {
    #[command(flatten)]
    selection: Selection,
    /// Go on copying changes, through outages too
    #[arg(long)]
    follow: bool,
    /// At the start, also delete the target's records under the prefix that the source lacks
    #[arg(long)]
    prune: bool,
    /// Where to keep track of what was copied [default: a file in ~/.local/state/oxeye]
    #[arg(long, value_name = "FILE")]
    state_file: Option<PathBuf>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    target: options::Target,
}

impl Copy {
    pub(crate) async fn run(
        self,
        client: &Client,
        connection: &Connection,
        out: &mut Output,
        stop: &Stop,
    ) -> Result<()> {
        let (signal, is_finishing) = (stop.on_user_signal()?, &Cell::new(false));
        let (finish, asked) = tokio::sync::oneshot::channel();
        let listen = async {
            signal.await;
            is_finishing.set(finish.send(()).is_ok());
            std::future::pending().await
        };
        let target = hushed(self.target.builder(connection, client.namespace())?.connect());
        let target =
            &stop.interrupts(async { target.await.context("cannot reach the target") }).await?;
        stop.interrupts(ensure_distinct(client, target, &self.selection.prefix())).await?;
        let ledger =
            self.ledger([(&connection.service_address, client), (&self.target.to, target)])?;
        let progress = &Progress::default();
        let work = async {
            let mut copier = Copier {
                source: Source::new(client, &self.selection).await?,
                target: Target {
                    client: target,
                    placer: Placer::new(target, &self.choice).await?,
                    ledger,
                    progress,
                    may_have_lost_writes: false,
                },
                prunes: self.prune,
                retry: Retry { for_ever: self.follow },
            };
            if !self.follow {
                return copier.copy_all().await;
            }
            let fences = connection.builder()?.connect().await?;
            follow::run(&mut copier, &fences, asked.map(drop), out).await
        };
        let mut is_done = false;
        let shown = async {
            tokio::select! {
                biased;
                () = listen => {}
                never = progress.show() => match never {},
                outcome = work => is_done = outcome.map(|()| true)?,
            }
            Ok(())
        };
        let outcome =
            match if self.follow { stop.ends(shown).await } else { stop.interrupts(shown).await } {
                Ok(()) if is_finishing.get() && !is_done => {
                    Err(anyhow!("it was stopped before the target had every write"))
                }
                outcome => {
                    outcome.map(|()| tell(if is_done { "done" } else { "stopped" }, progress))
                }
            };
        target.close().await;
        outcome
    }

    /// `ends` are the address and a client of the source, and of the target.
    fn ledger(&self, ends: [(&String, &Client); 2]) -> Result<Ledger> {
        let [from, to] =
            ends.map(|(address, client)| format!("{} at {address}", client.namespace()));
        let job = format!("{:?} from {from} to {to}", self.selection.prefix());
        let path = match &self.state_file {
            Some(path) => path.clone(),
            None => {
                let directory = state_directory()
                    .context("there is no place for the state file; give --state-file")?;
                directory.join(format!("copy-{:032x}", xxhash_rust::xxh3::xxh3_128(job.as_bytes())))
            }
        };
        Ledger::open(&path, &job)
            .with_context(|| format!("cannot use the state file {}", path.display()))
    }
}

/// One namespace can have many addresses, and a copy onto itself would undo its writers' work.
async fn ensure_distinct(source: &Client, target: &Client, prefix: &Key) -> Result<()> {
    let layout =
        |client: &Client| Vec::from_iter(client.shards().into_iter().map(|it| (it.id, it.hashes)));
    let Some((shard, _)) = layout(source).pop().filter(|it| layout(target).contains(it)) else {
        return Ok(());
    };
    // This record tells when the shard's leader was elected.
    let term = async |client: &Client| client.get("__oxia/term").shard(shard).await.ok().flatten();
    if let (Some(ours), Some(theirs), Some(again)) =
        (term(source).await, term(target).await, term(source).await)
        && ours == again
        && ours != theirs
    {
        return Ok(());
    }
    let probe = [prefix, format!("/oxeye/copy-{:032x}", fastrand::u128(..)).as_bytes()].concat();
    target.put(&probe[..], "").await?;
    let found = source.get(&probe[..]).await;
    target.delete(probe).await?;
    match found? {
        Some(_) => {
            Err(wrong_usage("the target is the source; give another --to or --to-namespace"))
        }
        None => Ok(()),
    }
}
