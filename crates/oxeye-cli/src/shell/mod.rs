//! `shell`.

mod completion;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use oxeye::Client;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config};

use self::completion::{Completion, is_complete};
use crate::exit::describe;
use crate::exit::{FAILED, Quietly, one_line};
use crate::options::state_directory;
use crate::output::{Output, tell};
use crate::stop::{SIGINT, Stop};
use crate::{records, shards};

const HISTORY_LINES: usize = 1000;

type Editor = rustyline::Editor<Completion, FileHistory>;

#[derive(Parser)]
#[command(name = "", no_binary_name = true, about = None, args_override_self = true, max_term_width = 100)]
#[command(override_usage = "COMMAND [ARGUMENTS]; `help COMMAND` shows them")]
struct Line {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Records(Box<records::Command>),
    /// Print the shards, with their hash ranges and leaders
    Shards,
    /// Leave the shell
    #[command(visible_alias = "quit")]
    Exit,
}

/// At a terminal, a failure ends only its command. A script goes on too, and then exits with 1.
pub(crate) async fn run(client: &Client, out: &mut Output, stop: &Stop) -> Result<()> {
    let is_typed = std::io::stdin().is_terminal();
    let _modes = TerminalModes::save();
    let mut input = Input::new(client, is_typed)?;
    let (wants_json, mut has_failed) = (out.wants_json, false);
    loop {
        let reading = tokio::task::spawn_blocking(move || (input.next(), input));
        let line;
        (line, input) = stop.interrupts(async { Ok(reading.await?) }).await?;
        let Some(line) = line.context("cannot read a command")? else { break };
        out.wants_json = wants_json;
        let outcome = stop.interrupts(execute(&line, client, out)).await;
        match outcome.and_then(|goes_on| out.flush().map(|()| goes_on)) {
            Ok(true) => {}
            Ok(false) => break,
            Err(_) if is_typed && stop.forget(SIGINT) => out.flush()?,
            Err(error) if error.is::<Quietly>() => return Err(error),
            Err(error) => {
                out.flush()?;
                tell("Error", describe(&error));
                has_failed = true;
            }
        }
    }
    if has_failed && !is_typed { Err(Quietly(FAILED).into()) } else { Ok(()) }
}

enum Input {
    Script,
    Typed { editor: Box<Editor>, prompt: String, history: Option<PathBuf> },
}

impl Input {
    fn new(client: &Client, is_typed: bool) -> Result<Self> {
        if !is_typed {
            return Ok(Self::Script);
        }
        let config = Config::builder().completion_type(CompletionType::List).auto_add_history(true);
        let config = config.history_ignore_space(true).max_history_size(HISTORY_LINES)?;
        let mut editor = Box::new(Editor::with_config(config.build())?);
        editor.set_helper(Some(Completion::new(Line::command(), client.clone())));
        // A shell without a history still works.
        let history = state_directory().ok().map(|it| it.join("history"));
        let _ = history.as_ref().map(|path| editor.load_history(path));
        Ok(Self::Typed { editor, prompt: format!("{}> ", client.namespace()), history })
    }

    /// The next command, with all lines that its quotes span.
    fn next(&mut self) -> Result<Option<String>> {
        let Self::Typed { editor, prompt, history } = self else {
            let mut command = None::<String>;
            for line in std::io::stdin().lines() {
                let line = line?;
                let text = command.map_or_else(
                    || line.trim_start_matches('\u{feff}').into(),
                    |it| it + "\n" + &line,
                );
                if is_complete(&text) {
                    return Ok(Some(text));
                }
                command = Some(text);
            }
            return Ok(command);
        };
        let line = match editor.readline(prompt) {
            Err(ReadlineError::Interrupted) => String::new(),
            Err(ReadlineError::Eof) => return Ok(None),
            line => line?,
        };
        let _ = history.as_ref().map(|path| editor.append_history(path));
        Ok(Some(line))
    }
}

/// Returns whether to go on.
async fn execute(line: &str, client: &Client, out: &mut Output) -> Result<bool> {
    let words = shlex::split(line).context("a quote is not closed")?;
    if words.is_empty() {
        return Ok(true);
    }
    let line = match Line::command().try_get_matches_from(words) {
        Err(help) if !help.use_stderr() => {
            return out.line(help.to_string().trim_end()).map(|()| true);
        }
        matches => {
            matches.and_then(|matches| Line::from_arg_matches(&matches)).map_err(one_line)?
        }
    };
    out.wants_json |= line.json;
    match line.command {
        Command::Records(command) if command.reads_stdin() => {
            bail!("in a shell, give the value itself")
        }
        Command::Records(command) => {
            command.check()?;
            command.run(client, out).await?;
        }
        Command::Shards => shards::run(client, out)?,
        Command::Exit => return Ok(false),
    }
    Ok(true)
}

/// Puts the terminal back as it was, also when a signal ends the shell at its prompt.
struct TerminalModes(#[cfg(unix)] Option<rustix::termios::Termios>);

impl TerminalModes {
    fn save() -> Self {
        #[cfg(unix)]
        return Self(rustix::termios::tcgetattr(std::io::stdin()).ok());
        #[cfg(not(unix))]
        Self()
    }
}

#[cfg(unix)]
impl Drop for TerminalModes {
    fn drop(&mut self) {
        use rustix::termios::{OptionalActions, tcsetattr};
        let _ =
            self.0.as_ref().map(|modes| tcsetattr(std::io::stdin(), OptionalActions::Now, modes));
    }
}
