//! A table's file as a series of frames, each of which proves that it is whole and in its place.
//!
//! A frame is a stamp (`u32`), its kind and its payload's length (one `u32`), a checksum (`u64`)
//! and the payload. The stamp and the checksum depend on the directory, the table and the offset.

use std::io;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::store::damage::{damaged, is_damage};
use crate::store::file::{DataFile, word};

pub(super) const HEADER: usize = 16;
/// What is stored apart from the blocks is cut into frames of this size.
pub(super) const PIECE_BYTES: usize = 256 << 10;
const IS_BLOCK: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    /// Entries.
    Block,
    /// A part of an [`Extent`], or the footer.
    Piece,
}

/// Bytes that are stored in consecutive pieces.
#[derive(Clone, Copy)]
pub(in crate::store) struct Extent {
    pub(super) offset: u64,
    pub(in crate::store) length: u64,
}

impl Extent {
    pub(super) const BYTES: usize = 16;

    pub(super) fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.length) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let [offset, length] = [0, 8].map(|at| word(bytes, at).unwrap_or(0));
        Self { offset, length }
    }

    /// Its first piece.
    pub(in crate::store) fn start(self) -> Self {
        Self { length: self.length.min(PIECE_BYTES as u64), ..self }
    }
}

/// A frame that has been verified.
pub(super) struct Frame(pub(super) Vec<u8>);

impl Frame {
    pub(super) fn payload(&self) -> &[u8] {
        &self.0[HEADER..]
    }
}

pub(in crate::store) struct Frames {
    pub(super) file: DataFile,
    pub(super) seed: u64,
}

impl Frames {
    pub(super) fn header(&self, offset: u64, content: Content, payload: &[u8]) -> [u8; HEADER] {
        let shape = payload.len() as u32 | if content == Content::Block { IS_BLOCK } else { 0 };
        let start = u64::from(shape) << 32 | u64::from(self.stamp(offset));
        let checksum = xxh3_64_with_seed(payload, self.seed.wrapping_add(offset) ^ start << 1);
        (u128::from(checksum) << 64 | u128::from(start)).to_le_bytes()
    }

    fn stamp(&self, offset: u64) -> u32 {
        ((self.seed >> 32) ^ offset) as u32
    }

    /// The content and the length of the frame at `offset`, if `bytes` look like its start.
    pub(super) fn shape(&self, offset: u64, bytes: &[u8]) -> Option<(Content, usize)> {
        let start = word(bytes, 0).filter(|&start| start as u32 == self.stamp(offset))?;
        let shape = (start >> 32) as u32;
        let content = if shape & IS_BLOCK == 0 { Content::Piece } else { Content::Block };
        Some((content, (shape & !IS_BLOCK) as usize))
    }

    pub(super) fn read(&self, offset: u64, content: Content, length: usize) -> io::Result<Frame> {
        let read = || self.file.read(offset, HEADER + length);
        let unreadable =
            |error| if is_damage(&error) { error } else { damaged(format_args!("{error}")) };
        let frame = Frame(read().or_else(|_| read()).map_err(unreadable)?);
        if frame.0[..HEADER] != self.header(offset, content, frame.payload()) {
            return Err(self.bad_at(offset));
        }
        Ok(frame)
    }

    pub(super) fn bad_at(&self, offset: u64) -> io::Error {
        damaged(format_args!("{} has a bad checksum at byte {offset}", self.file.name))
    }

    pub(super) fn pieces(&self, extent: Extent) -> impl Iterator<Item = io::Result<Frame>> {
        (0..extent.length).step_by(PIECE_BYTES).zip(0..).map(move |(done, count)| {
            let length = (extent.length - done).min(PIECE_BYTES as u64) as usize;
            self.read(extent.offset + done + count * HEADER as u64, Content::Piece, length)
        })
    }

    pub(in crate::store) fn read_extent(&self, extent: Extent) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(extent.length as usize);
        for piece in self.pieces(extent) {
            bytes.extend_from_slice(piece?.payload());
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::OpenOptions;

    use super::*;
    use crate::store::file::Files;

    #[test]
    fn a_frame_that_the_disk_cannot_read_is_damage() {
        let directory = tempfile::tempdir().unwrap();
        let files = Files { path: directory.path().into(), interceptor: None };
        let file = files.open("table", OpenOptions::new().write(true).create(true)).unwrap();
        file.write(0, &[0; 64]).unwrap();
        let error = Frames { file, seed: 0 }.read(0, Content::Block, 8).err().unwrap();
        assert!(is_damage(&error) && error.to_string().contains("table"), "{error}");
    }
}
