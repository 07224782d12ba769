//! The arguments. Each command's own flags are declared next to its code.

use anyhow::Result;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use crate::exit::{self, wrong_usage};
use crate::logs::Logs;
use crate::options::{self, Connection, values};
use crate::{lock, perf, queue, records, serve, transfer, watch};

/// A client and a single-node server for Oxia, the sharded metadata store
#[derive(Parser)]
#[command(name = "oxeye", version, args_override_self = true, max_term_width = 100)]
#[command(after_help = "\
Examples:
  oxeye serve --in-memory &
  oxeye put /config/limit 10
  oxeye get /config/limit
  oxeye watch --prefix /config/
  oxeye -a tls://oxia.example:6648 doctor

Exit status: 0 done, 1 failed, 2 wrong usage.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) connection: Connection,
    /// Print one JSON object a line
    #[arg(long, global = true, help_heading = "Output")]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) logs: Logs,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(visible_alias = "standalone")]
    Serve(serve::Serve),
    #[command(flatten)]
    Direct(ClientCommand),
    #[command(flatten)]
    Directory(serve::DirectoryCommand),
    /// Check the path to every shard, and say what is wrong and what to change
    ///
    /// It writes nothing. Each step may take 5s, unless --request-timeout is given.
    #[command(after_help = "Example:\n  oxeye doctor -a tls://oxia.example:6648 --tls-ca ca.pem")]
    Doctor,
    /// Exit with 0 if every shard has a leader that answers; for probes
    ///
    /// It writes nothing, and takes up to 5s unless --request-timeout is given.
    #[command(after_help = "Example:\n  oxeye health -a oxia.example:6648")]
    Health,
    Perf(perf::Perf),
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  source <(oxeye completions bash)")]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: Shell,
    },
    /// The commands on records again, for scripts written for `oxia client`
    #[command(after_help = "Example:\n  oxeye client put /config/limit 10")]
    Client {
        #[command(subcommand)]
        command: ClientCommand,
    },
}

#[derive(Subcommand)]
pub(crate) enum ClientCommand {
    #[command(flatten)]
    Records(Box<records::Command>),
    #[command(visible_alias = "watch")]
    Notifications(watch::Notifications),
    SequenceUpdates(watch::SequenceUpdates),
    Mirror(watch::Mirror),
    Lock(lock::Lock),
    /// Push jobs to a work queue, do them, and look into it
    #[command(after_help = "\
Examples:
  oxeye queue push thumbnails cat.png
  oxeye queue work thumbnails -- ./make-thumbnail
  oxeye queue status thumbnails")]
    Queue {
        #[command(subcommand)]
        command: queue::Command,
    },
    Export(transfer::Export),
    Import(transfer::Import),
    Copy(Box<transfer::Copy>),
    /// Type the commands on records at a prompt, on one connection
    ///
    /// Tab completes commands, flags and keys. Without a terminal, it runs the lines of stdin.
    #[command(after_help = "Example:\n  oxeye shell -a oxia.example:6648")]
    Shell,
    /// Print the shards, with their hash ranges and leaders
    #[command(after_help = "Example:\n  oxeye shards --json")]
    Shards,
}

/// Parses the program's arguments. Asked for help or for the version, it prints that and exits.
pub(crate) fn parse() -> Result<Cli> {
    let matches = command().try_get_matches().or_else(|error| match error.kind() {
        ErrorKind::TooManyValues => with_valued_switches(command()).try_get_matches(),
        _ => Err(error),
    });
    let matches = matches.map_err(one_line)?;
    if matches.subcommand_name() == Some("serve") {
        refuse_client_options(&matches)?;
    }
    Cli::from_arg_matches(&matches).map_err(one_line)
}

pub(crate) fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "oxeye", &mut script);
    script
}

fn command() -> clap::Command {
    let hidden = client_options().into_iter().map(|option| option.hide(true));
    Cli::command().mut_subcommand("serve", |serve| serve.args(hidden))
}

/// The global options that mean nothing to `serve`.
fn client_options() -> Vec<Arg> {
    let is_for_clients = |arg: &&Arg| arg.get_help_heading() == Some(options::HEADING);
    Cli::command().get_arguments().filter(is_for_clients).cloned().collect()
}

fn refuse_client_options(matches: &ArgMatches) -> Result<()> {
    let is_given = |option: &Arg| {
        matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    client_options().into_iter().find(is_given).map_or(Ok(()), |option| {
        Err(wrong_usage(format_args!(
            "--{} is an option of clients; `serve` listens on --public-addr",
            option.get_long().unwrap_or_default()
        )))
    })
}

/// Lets every switch be written `--switch=false`, as Oxia's are. The help does not show that form.
fn with_valued_switches(command: clap::Command) -> clap::Command {
    let valued = |arg: Arg| match arg.get_action() {
        ArgAction::SetTrue => values::switch(arg.action(ArgAction::Set)).default_value("false"),
        _ => arg,
    };
    command.mut_args(valued).mut_subcommands(with_valued_switches)
}

fn one_line(error: clap::Error) -> anyhow::Error {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    exit::one_line(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_declarations_are_consistent() {
        command().debug_assert();
        with_valued_switches(command()).debug_assert();
    }

    #[test]
    fn every_command_shows_an_example() {
        for command in command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("Example"), "{}", command.get_name());
        }
    }
}
