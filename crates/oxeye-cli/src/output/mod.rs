//! Results on stdout: exact bytes for a script, and harmless, coloured text for a terminal.

pub(crate) mod json;
mod pipe;
mod reader;

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Error, Result};
use clap::builder::styling::AnsiColor;
use oxeye::Value;
use serde::Serialize;

pub(crate) use self::pipe::{closed, write_in_progress};
pub(crate) use self::reader::Reader;
use crate::exit::Quietly;

pub(crate) struct Output {
    stdout: BufWriter<pipe::Stdout>,
    /// Whether the user asked for JSON lines.
    pub(crate) wants_json: bool,
    pub(crate) is_terminal: bool,
    coloured: bool,
}

impl Output {
    pub(crate) fn new(wants_json: bool) -> Self {
        let is_terminal = io::stdout().is_terminal();
        let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        let stdout = BufWriter::with_capacity(64 << 10, pipe::Stdout);
        Self { stdout, wants_json, is_terminal, coloured: is_terminal && !plain }
    }

    /// Writes the bytes as they are, even to a terminal.
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.stdout.write_all(bytes).map_err(failure)
    }

    /// Writes a line of our own text.
    pub(crate) fn line(&mut self, text: impl Display) -> Result<()> {
        writeln!(self.stdout, "{text}").map_err(failure)
    }

    /// Writes bytes from the store, such as a key, within a line.
    pub(crate) fn inline(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.is_terminal {
            return self.bytes(bytes);
        }
        write!(self.stdout, "{}", Value::from(bytes)).map_err(failure)
    }

    /// Writes bytes from the store and a newline. They keep their own lines and tabs.
    pub(crate) fn block(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.split_inclusive(|byte| b"\n\t".contains(byte)) {
            let layout = usize::from(piece.ends_with(b"\n") || piece.ends_with(b"\t"));
            let (text, layout) = piece.split_at(piece.len() - layout);
            self.inline(text)?;
            self.bytes(layout)?;
        }
        self.bytes(b"\n")
    }

    /// Writes a word that says what kind of line this is.
    pub(crate) fn label(&mut self, word: &str, colour: AnsiColor) -> Result<()> {
        let style = if self.coloured { colour.on_default() } else { Default::default() };
        write!(self.stdout, "{style}{word}{style:#}").map_err(failure)
    }

    /// Writes a line of JSON.
    pub(crate) fn json(&mut self, object: &impl Serialize) -> Result<()> {
        if self.is_terminal {
            return self.json_text(&serde_json::to_string(object)?);
        }
        serde_json::to_writer(&mut self.stdout, object).map_err(|error| failure(error.into()))?;
        self.bytes(b"\n")
    }

    /// JSON allows some control characters unescaped, which a terminal must not get.
    pub(crate) fn json_text(&mut self, text: &str) -> Result<()> {
        let is_terminal = self.is_terminal;
        self.line(json::escape(text, |c| is_terminal && c.is_control()))
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.stdout.flush().map_err(failure)
    }

    /// If stdout is a file, makes what has been flushed durable.
    pub(crate) fn sync(&self) {
        // Nothing else can be synced, and says so.
        #[cfg(unix)]
        let _ = rustix::fs::fsync(io::stdout());
    }

    /// Waits for the next item of a stream. What was written is sent first if that takes time, so
    /// lines are neither held back nor sent one by one.
    pub(crate) async fn flush_while<T>(&mut self, next: impl Future<Output = T>) -> Result<T> {
        let mut next = std::pin::pin!(next);
        if let Some(item) = futures_util::FutureExt::now_or_never(&mut next) {
            return Ok(item);
        }
        self.flush()?;
        Ok(next.await)
    }
}

/// A reader that has had enough is no failure.
fn failure(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Quietly(0).into(),
        _ => Error::new(error).context("cannot write to stdout"),
    }
}

/// Writes one line to stderr.
pub(crate) fn tell(label: &str, message: impl Display) {
    // With stderr gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{label}: {}", Value::from(message.to_string()));
}

/// `1 record`, `2 records`.
pub(crate) fn records(count: u64) -> String {
    format!("{count} record{}", if count == 1 { "" } else { "s" })
}
