//! A position that outlives the process.
//!
//! The file is locked and written in place, never replaced. So it works as a link, as a file that a
//! container has mounted, and in a directory that takes no new files.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use oxeye::Cursor;

const CURSOR: &str = "oxeye-cursor";
/// What a line starts with that holds a [`Handled`], with the version of its format.
const HANDLED: &str = "oxeye-handled 1 ";
/// A write of up to this much is whole or absent after a crash.
const SECTOR: u64 = 512;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, PartialEq)]
pub(super) struct Position {
    pub(super) cursor: Cursor,
    /// For each shard whose next batch has been begun, how far.
    pub(super) begun: BTreeMap<i64, Handled>,
}

/// The first events of a batch, and the hash of the last one's line.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Handled {
    pub(super) count: usize,
    pub(super) hash: u64,
}

impl Position {
    /// A crash in the middle of a save leaves a second one, and may tear either.
    fn parse(text: &str) -> oxeye::Result<Self> {
        let starts: Vec<_> = text.match_indices(CURSOR).map(|(at, _)| at).collect();
        let ends = starts.iter().skip(1).copied().chain([text.len()]);
        let whole =
            starts.iter().zip(ends).filter_map(|(&at, end)| Self::parse_one(&text[at..end]).ok());
        whole.last().map_or_else(|| Self::parse_one(text), Ok)
    }

    fn parse_one(text: &str) -> oxeye::Result<Self> {
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let cursor = lines.next().unwrap_or_default().parse()?;
        let handled = |line: &str| {
            let mut numbers = line.strip_prefix(HANDLED)?.split(' ');
            let (shard, count) = (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?);
            Some((shard, Handled { count, hash: numbers.next()?.parse().ok()? }))
        };
        // Without such a line, events only come again.
        Ok(Self { cursor, begun: lines.filter_map(handled).collect() })
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.cursor)?;
        let mut begun = self.begun.iter();
        begun.try_for_each(|(shard, Handled { count, hash })| {
            writeln!(f, "{HANDLED}{shard} {count} {hash}")
        })
    }
}

pub(super) struct CursorFile {
    path: PathBuf,
    file: File,
    /// Whether this process has made the file.
    pub(super) is_new: bool,
    /// What the file holds.
    pub(super) saved: Option<Position>,
}

impl CursorFile {
    /// Opens or creates the file. One that cannot be used is an error, and is not touched.
    pub(super) fn open(path: &Path, namespace: &str) -> Result<Self> {
        let open = || {
            let is_new = !path.try_exists()?;
            ensure!(is_new || path.is_file(), "it is not a regular file");
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another process is using it"),
                locked => locked?,
            }
            let mut text = String::new();
            (&file).take(MAX_BYTES).read_to_string(&mut text).context("it is not text in UTF-8")?;
            let text = text.trim_start_matches('\u{feff}').trim();
            let saved = (!text.is_empty()).then(|| Position::parse(text)).transpose()?;
            let other = saved.as_ref().map_or(namespace, |saved| saved.cursor.namespace());
            ensure!(other == namespace, "it is from the namespace {other:?}, not {namespace:?}");
            Ok(Self { path: path.canonicalize()?, file, is_new, saved })
        };
        open().with_context(|| format!("cannot use the cursor file {}", path.display()))
    }

    pub(super) fn save(&mut self, position: &Position) -> Result<()> {
        let written = self.write(position.to_string());
        written.with_context(|| format!("cannot save the cursor file {}", self.path.display()))?;
        self.saved = Some(position.clone());
        Ok(())
    }

    fn write(&mut self, text: String) -> io::Result<()> {
        let (old, new) = (self.file.metadata()?.len(), text.len() as u64);
        let mut write_at = |offset, text: &str| {
            self.file.seek(SeekFrom::Start(offset))?;
            self.file.write_all(text.as_bytes())?;
            self.file.sync_data()
        };
        let blanks = |count: u64| "\n".repeat(count as usize);
        if old.max(new) > SECTOR {
            write_at(old, &(blanks(1 + new.saturating_sub(old)) + &text))?;
        }
        write_at(0, &(text + &blanks(old.saturating_sub(new))))?;
        self.file.set_len(new)?;
        if let Some(directory) = self.path.parent().filter(|_| old == 0) {
            // Not every system lets a directory be opened.
            let _ = File::open(directory).and_then(|directory| directory.sync_all());
        }
        Ok(())
    }
}

impl Drop for CursorFile {
    fn drop(&mut self) {
        if self.is_new && self.saved.is_none() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(offset: u32) -> Position {
        let body = format!("{CURSOR} 1 default 0:0:4294967295:{offset}:{offset}:1:p:0");
        let cursor = format!("{body} #{:08x}", oxeye::Shard::hash(&body)).parse().unwrap();
        Position { cursor, begun: [(0, Handled { count: 2, hash: 7 })].into() }
    }

    #[test]
    fn a_save_that_is_cut_at_any_byte_leaves_the_old_cursor_or_the_new() {
        let (old, new) = (position(9), position(10));
        let [before, after] = [&old, &new].map(Position::to_string);
        assert!(Position::parse(&after).unwrap() == new);
        let both = format!("{before}\n\n\n{after}");
        for cut in before.len()..both.len() {
            assert!(
                [&old.cursor, &new.cursor]
                    .contains(&&Position::parse(&both[..cut]).unwrap().cursor)
            );
        }
        for cut in 0..after.len() {
            assert!(Position::parse(&format!("{}{}", &after[..cut], &both[cut..])).unwrap() == new);
        }
    }
}
