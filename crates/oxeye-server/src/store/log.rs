//! The log of transactions that are not yet in a table.
//!
//! Transactions are numbered from 1. Two files take turns at holding them, and a checkpoint covers
//! all of one file. They are overwritten in place, since a sync is much cheaper when the file's
//! length and blocks stay as they are.
//!
//! A record is one transaction: three little-endian `u64`s (the salt plus its number, a checksum
//! of the rest, the payload's length), the payload, and zeros up to a multiple of eight bytes. The
//! payload is a series of entries. The checksum is seeded with the first word plus the salt, so a
//! record that was made without the salt never passes, whatever number it seems to bear.

use std::io;
use std::ops::RangeInclusive;

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::damage::damaged;
use super::entry::Entry;
use super::file::{DataFile, Files, word};

pub(super) const LOGS: [&str; 2] = ["log-0", "log-1"];
const WORD: usize = 8;
const HEADER: usize = 3 * WORD;
/// A file grows by zeros to a multiple of this, ahead of the records that will overwrite them.
const GROWTH: usize = 256 << 10;
/// A longer record is written in parts, and not copied whole.
const LONGEST_WRITE: usize = 4 << 20;
/// No directory gets this far, so a word that is further from the salt starts no record.
const MOST_TRANSACTIONS: u64 = 1 << 56;

/// A whole record that was found in one of the files.
pub(super) struct Record {
    pub(super) number: u64,
    pub(super) file: usize,
    pub(super) end: u64,
    pub(super) entries: Vec<Entry>,
}

/// Every whole record in `bytes`, wherever it is, with its salted number and its end. Only those
/// that are `wanted` are verified, with this `salt` in their checksums.
pub(super) fn payloads(
    bytes: &[u8],
    salt: u64,
    wanted: impl Fn(u64) -> bool,
) -> impl Iterator<Item = (u64, &[u8], usize)> {
    let record = move |at: usize| {
        let mark = word(bytes, at).filter(|&mark| wanted(mark))?;
        let length = usize::try_from(word(bytes, at + 2 * WORD)?).ok()?;
        let checked = bytes[at + 2 * WORD..].get(..length.checked_add(WORD)?)?;
        let end = at + HEADER + length.next_multiple_of(WORD);
        let is_whole =
            word(bytes, at + WORD)? == xxh3_64_with_seed(checked, mark.wrapping_add(salt));
        is_whole.then(|| (mark, &checked[WORD..], end))
    };
    let mut at = 0;
    std::iter::from_fn(move || {
        (at..bytes.len()).step_by(WORD).find_map(&record).inspect(|&(_, _, end)| at = end)
    })
}

pub(super) fn entries(mut payload: &[u8]) -> Vec<Entry> {
    std::iter::from_fn(|| Entry::take_from(&mut payload)).collect()
}

/// The records of one file whose numbers are above `after`.
pub(super) fn read(files: &Files, file: usize, salt: u64, after: u64) -> io::Result<Vec<Record>> {
    let bytes = files.open_to_read(LOGS[file])?.read_all()?;
    let wanted = |mark: u64| (after + 1..MOST_TRANSACTIONS).contains(&mark.wrapping_sub(salt));
    let records = payloads(&bytes, salt, wanted).map(|(mark, payload, end)| Record {
        number: mark.wrapping_sub(salt),
        file,
        end: end as u64,
        entries: entries(payload),
    });
    Ok(records.collect())
}

/// The records of both files whose numbers are above `after`, in order.
pub(super) fn read_both(files: &Files, salt: u64, after: u64) -> io::Result<Vec<Record>> {
    let mut records = read(files, 0, salt, after)?;
    records.extend(read(files, 1, salt, after)?);
    records.sort_by_key(|record| record.number);
    Ok(records)
}

/// An error for each stretch of transactions above `after` that was made and is not in `records`.
/// A record is synced before the next is written, so only one that was never `acknowledged`, and
/// is the last, can be torn.
pub(super) fn gaps(records: &[Record], after: u64, acknowledged: u64) -> Vec<io::Error> {
    let (mut gaps, mut last) = (Vec::new(), after);
    for record in records {
        if record.number == last {
            gaps.push(damaged(format_args!("the log holds transaction {last} twice")));
        } else if record.number > last + 1 {
            gaps.push(missing(last + 1..=record.number - 1));
        }
        last = record.number;
    }
    gaps.extend((last < acknowledged).then(|| missing(last + 1..=acknowledged)));
    gaps
}

fn missing(numbers: RangeInclusive<u64>) -> io::Error {
    let (first, last) = numbers.into_inner();
    let place = "in no table, and not whole in log-0 or log-1";
    damaged(format_args!("the acknowledged transactions {first} to {last} are {place}"))
}

pub(super) struct Log {
    files: [DataFile; 2],
    salt: u64,
    /// The number of the last transaction.
    pub(super) last: u64,
    current: usize,
    /// Where the next record goes.
    end: u64,
    /// The length of the current file, once it is known.
    allocated: Option<u64>,
    /// The length of a record that failed and may still be at `end`.
    failed: Option<usize>,
}

impl Log {
    /// Goes on after the `latest` record, or else after the transaction `in_tables`.
    pub(super) fn open(
        files: &Files,
        salt: u64,
        latest: Option<&Record>,
        in_tables: u64,
    ) -> io::Result<Self> {
        let files = [files.open_to_write(LOGS[0])?, files.open_to_write(LOGS[1])?];
        let (last, current, end) =
            latest.map_or((in_tables, 0, 0), |it| (it.number, it.file, it.end));
        // The last server may have struck out a record there, whose number is about to be reused.
        if files[1 - current].len()? > 0 {
            files[1 - current].sync()?;
        }
        Ok(Self { files, salt, last, current, end, allocated: None, failed: None })
    }

    /// The bytes that the records in the current file take.
    pub(super) fn len(&self) -> usize {
        self.end as usize
    }

    /// Whether the last append failed, and no [`Self::probe`] has passed since.
    pub(super) fn has_failed(&self) -> bool {
        self.failed.is_some()
    }

    /// Makes `entries` durable, all or none, and returns the bytes that took. After an error the
    /// log is as it was before, and can be appended to again.
    pub(super) fn append(&mut self, entries: &[Entry]) -> io::Result<usize> {
        let length: usize = entries.iter().map(|entry| 4 + entry.bytes().len()).sum();
        let total = HEADER + length.next_multiple_of(WORD);
        let written = self.write_record(entries, length).and_then(|()| self.settle(total));
        if let Err(error) = written {
            // The record may be whole in the page cache though not on the disk, where a restart
            // would find it and build on it. If this fails too, the next append overwrites it.
            let _ = self.files[self.current].write(self.end, &[0; WORD]);
            (self.allocated, self.failed) = (None, Some(total));
            return Err(error);
        }
        (self.last, self.end) = (self.last + 1, self.end + total as u64);
        Ok(total)
    }

    /// Tries whether the disk would now take a record like the one that failed.
    pub(super) fn probe(&mut self) -> io::Result<()> {
        let length = self.failed.unwrap_or(WORD).min(LONGEST_WRITE);
        self.files[self.current].write(self.end, &vec![0; length])?;
        self.settle(length)
    }

    fn write_record(&self, entries: &[Entry], length: usize) -> io::Result<()> {
        let (file, mark) = (&self.files[self.current], self.salt.wrapping_add(self.last + 1));
        let mut checksum = Xxh3::with_seed(mark.wrapping_add(self.salt));
        checksum.update(&(length as u64).to_le_bytes());
        let mut buffer = Vec::with_capacity((HEADER + length + WORD).min(LONGEST_WRITE));
        buffer.resize(HEADER, 0);
        // How much has been written, and how much of the buffer is the header's place.
        let (mut written, mut skipped) = (0, HEADER);
        for entry in entries {
            let size = (entry.bytes().len() as u32).to_le_bytes();
            for part in [&size[..]].into_iter().chain(entry.bytes().chunks(LONGEST_WRITE)) {
                if buffer.len() + part.len() > LONGEST_WRITE {
                    checksum.update(&buffer[std::mem::take(&mut skipped)..]);
                    file.write(self.end + written, &buffer)?;
                    written += buffer.len() as u64;
                    buffer.clear();
                }
                buffer.extend_from_slice(part);
            }
        }
        checksum.update(&buffer[skipped..]);
        buffer.resize(buffer.len() + length.next_multiple_of(WORD) - length, 0);
        let header = [mark, checksum.digest(), length as u64].map(u64::to_le_bytes);
        if skipped == 0 {
            file.write(self.end, header.as_flattened())?;
        } else {
            buffer[..HEADER].copy_from_slice(header.as_flattened());
        }
        file.write(self.end + written, &buffer)
    }

    /// Makes the `length` bytes after `end` durable.
    fn settle(&mut self, length: usize) -> io::Result<()> {
        let (file, end) = (&self.files[self.current], self.end + length as u64);
        let mut allocated = self.allocated.map_or_else(|| file.len(), Ok)?;
        if end >= allocated {
            allocated = (end + 1).next_multiple_of(GROWTH as u64);
            file.write(end, &vec![0; (allocated - end) as usize])?;
        }
        file.sync()?;
        (self.allocated, self.failed) = (Some(allocated), None);
        Ok(())
    }

    /// Goes on in the other file, whose records must all be in a table.
    pub(super) fn rotate(&mut self) {
        (self.current, self.end, self.allocated) = (1 - self.current, 0, None);
    }

    /// Cuts back the files if they are much longer than `usual_length` and than their records.
    /// Those of the other file must all be in a table.
    pub(super) fn shrink(&mut self, usual_length: u64) {
        for (index, file) in self.files.iter().enumerate() {
            let used = if index == self.current { self.end } else { 0 };
            let enough = used.max(usual_length).next_multiple_of(GROWTH as u64);
            if file.len().is_ok_and(|length| length > 2 * enough) {
                // Failing here costs only space.
                let _ = file.resize(enough);
                self.allocated = None;
            }
        }
    }
}
