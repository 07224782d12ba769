//! What Tab offers: commands, their flags, and keys.

use std::collections::BTreeSet;
use std::time::Duration;

use oxeye::Client;
use rustyline::completion::Completer;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};
use tokio::runtime::Handle;

/// So many keys are looked at, for so long.
const KEYS: usize = 10_000;
const TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Completion {
    commands: clap::Command,
    client: Client,
    runtime: Handle,
}

impl Completion {
    pub(super) fn new(mut commands: clap::Command, client: Client) -> Self {
        commands.build();
        Self { commands, client, runtime: Handle::current() }
    }

    /// The keys that start with `prefix`, each up to its next slash. Those that would need quotes
    /// are left out, and with them all that a terminal could act on.
    async fn keys(&self, prefix: &str) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        let search = async {
            let mut keys = self.client.list().prefix(prefix).await?;
            for _ in 0..KEYS {
                let Some(key) = keys.try_next().await? else { break };
                let is_plain = |c: char| c.is_alphanumeric() || "/_-.:@+=,%".contains(c);
                if let Some(key) = key.as_str().filter(|key| key.chars().all(is_plain)) {
                    let end =
                        key[prefix.len()..].find('/').map_or(key.len(), |at| prefix.len() + at + 1);
                    found.insert(key[..end].to_owned());
                }
            }
            Ok::<_, oxeye::Error>(())
        };
        // What has come by then is offered.
        let _ = tokio::time::timeout(TIMEOUT, search).await;
        found
    }
}

impl Completer for Completion {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let (before, word) =
            line[..at].split_at(line[..at].rfind(' ').map_or(0, |space| space + 1));
        let command = before.split_whitespace().next().filter(|name| *name != "help");
        let mut offers: Vec<String> = match command.map(|name| self.commands.find_subcommand(name))
        {
            None => {
                self.commands.get_subcommands().map(|it| format!("{} ", it.get_name())).collect()
            }
            Some(None) => Vec::new(),
            Some(Some(command)) if word.starts_with('-') => command
                .get_arguments()
                .filter_map(|it| Some(format!("--{} ", it.get_long()?)))
                .collect(),
            Some(Some(_)) => self.runtime.block_on(self.keys(word)).into_iter().collect(),
        };
        offers.retain(|offer| offer.starts_with(word));
        Ok((before.len(), offers))
    }
}

impl rustyline::hint::Hinter for Completion {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Completion {}

/// Whether no quote is open, and no backslash continues the line.
pub(super) fn is_complete(command: &str) -> bool {
    shlex::split(command).is_some()
}

impl Validator for Completion {
    fn validate(&self, typed: &mut ValidationContext<'_>) -> rustyline::Result<ValidationResult> {
        Ok(if is_complete(typed.input()) {
            ValidationResult::Valid(None)
        } else {
            ValidationResult::Incomplete
        })
    }
}

impl Helper for Completion {}
