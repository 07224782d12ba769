//! The number of the last acknowledged transaction, kept apart from the log and the tables.
//!
//! A log that was cut, emptied or replaced by an older copy looks whole by itself. This file shows
//! that it is not. It is written after the log's sync and before the acknowledgement, so it is
//! never ahead. It is synced only now and then, so after a loss of power it can be behind.
//!
//! It is four little-endian `u64`s: the number, the salt, the key order, and a checksum.

use std::io;

use oxeye_proto::order::KeyOrder;
use xxhash_rust::xxh3::xxh3_64;

use super::damage::damaged;
use super::directory::Identity;
use super::file::{DataFile, Files, word};

pub(super) const PROGRESS: &str = "progress";
const BYTES: usize = 32;

pub(super) struct Progress {
    file: DataFile,
    identity: Identity,
    is_synced: bool,
}

impl Progress {
    pub(super) fn create(files: &Files, identity: Identity, number: u64) -> io::Result<()> {
        let mut progress = Self { file: files.create(PROGRESS)?, identity, is_synced: false };
        progress.set(number)?;
        progress.sync()
    }

    pub(super) fn open(files: &Files, identity: Identity) -> io::Result<Self> {
        Ok(Self { file: files.open_to_write(PROGRESS)?, identity, is_synced: true })
    }

    /// The number, and the identity of the directory that the file belongs to.
    pub(super) fn read(files: &Files) -> io::Result<(u64, Identity)> {
        let bytes = files.open_to_read(PROGRESS)?.read(0, BYTES)?;
        let [number, salt, order] = [0, 8, 16].map(|at| word(&bytes, at).unwrap_or(0));
        let order = if order == 0 { KeyOrder::Hierarchical } else { KeyOrder::Natural };
        let identity = Identity { salt, order };
        if bytes != encode(identity, number) {
            return Err(damaged(format_args!("{PROGRESS} has a bad checksum")));
        }
        Ok((number, identity))
    }

    /// The number, if the file belongs to the directory with `identity`.
    pub(super) fn read_for(files: &Files, identity: Identity) -> io::Result<u64> {
        match Self::read(files)? {
            (number, found) if found == identity => Ok(number),
            _ => Err(damaged(format_args!("{PROGRESS} and oxeye-format do not belong together"))),
        }
    }

    pub(super) fn set(&mut self, number: u64) -> io::Result<()> {
        self.is_synced = false;
        self.file.write(0, &encode(self.identity, number))
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        if !self.is_synced {
            self.file.sync()?;
            self.is_synced = true;
        }
        Ok(())
    }
}

fn encode(Identity { salt, order }: Identity, number: u64) -> Vec<u8> {
    let words = [number, salt, u64::from(order == KeyOrder::Natural)];
    let mut bytes = words.map(u64::to_le_bytes).concat();
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}
