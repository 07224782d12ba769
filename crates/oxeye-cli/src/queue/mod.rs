//! `queue`.

mod work;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use oxeye::{Client, Key, MAX_JOB_BYTES, Queue};
use serde::Serialize;
use serde_json::json;

use crate::options::Given;
use crate::options::values::key;
use crate::output::json::Field;
use crate::output::{Output, tell};
use crate::stop::Stop;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add a job, and print its id
    #[command(after_help = "\
Examples:
  oxeye queue push thumbnails cat.png
  oxeye queue push mails --std-in < welcome.eml")]
    Push {
        #[command(flatten)]
        queue: Name,
        #[command(flatten)]
        value: Given,
    },
    Work(work::Work),
    /// Print how many jobs are waiting, delayed, held and dead
    #[command(after_help = "Example:\n  oxeye queue status thumbnails --json")]
    Status(Name),
    Dead(Dead),
}

#[derive(Args)]
pub(crate) struct Name {
    /// The queue's name: any string
    #[arg(value_parser = key())]
    name: Key,
}

impl Name {
    fn on(&self, client: &Client) -> Queue {
        client.queue(&self.name)
    }
}

impl Command {
    /// Needs no server, so it is asked before there is a connection.
    pub(crate) fn check(&self) -> Result<()> {
        match self {
            Self::Push { value, .. } => value.check(),
            Self::Work(work) => work.check(),
            Self::Status(_) | Self::Dead(_) => Ok(()),
        }
    }

    pub(crate) async fn run(
        self,
        client: &Client,
        session_timeout: Duration,
        out: &mut Output,
        stop: &Stop,
    ) -> Result<()> {
        match self {
            Self::Push { queue, value } => {
                stop.interrupts(push(&queue.on(client), &value, out)).await
            }
            Self::Work(work) => work.run(client, session_timeout, stop).await,
            Self::Status(queue) => stop.interrupts(status(&queue.on(client), out)).await,
            Self::Dead(dead) => stop.interrupts(dead.run(client, out)).await,
        }
    }
}

async fn push(queue: &Queue, value: &Given, out: &mut Output) -> Result<()> {
    let id = queue.push(value.read(MAX_JOB_BYTES).await?).await?;
    if out.wants_json { out.json(&json!({"id": id.to_string()})) } else { out.line(id) }
}

async fn status(queue: &Queue, out: &mut Output) -> Result<()> {
    let oxeye::QueueCounts { waiting, delayed, held, dead, .. } = queue.counts().await?;
    if out.wants_json {
        return out
            .json(&json!({"waiting": waiting, "delayed": delayed, "held": held, "dead": dead}));
    }
    out.line(format_args!("{waiting} waiting, {delayed} delayed, {held} held, {dead} dead"))
}

/// Print the jobs that have used up their attempts, oldest first
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye queue dead thumbnails
  oxeye queue dead thumbnails --requeue")]
pub(crate) struct Dead {
    #[command(flatten)]
    queue: Name,
    /// Push each again, with no attempts
    #[arg(long, conflicts_with = "discard")]
    requeue: bool,
    /// Delete each
    #[arg(long)]
    discard: bool,
    /// Stop after this many
    #[arg(long, value_name = "N", default_value_t = 1000)]
    limit: usize,
}

#[derive(Serialize)]
struct LetterLine<'a> {
    id: String,
    attempts: u32,
    #[serde(flatten)]
    value: Field<'a>,
}

impl Dead {
    async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let queue = self.queue.on(client);
        let letters = queue.dead_letters(self.limit.saturating_add(1)).await?;
        for letter in letters.iter().take(self.limit) {
            let (id, attempts) = (letter.id.to_string(), letter.attempts);
            if out.wants_json {
                out.json(&LetterLine { id, attempts, value: Field("value", &letter.value) })?;
            } else {
                out.line(format_args!("{id} {attempts} {}", letter.value))?;
            }
            // What is deleted has been written out.
            out.flush()?;
            if self.requeue {
                queue.requeue(letter).await?;
            } else if self.discard {
                queue.discard(letter).await?;
            }
        }
        if letters.len() > self.limit {
            tell("note", format_args!("there are more than these {}; see --limit", self.limit));
        }
        Ok(())
    }
}
