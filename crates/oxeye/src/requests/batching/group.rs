//! Small operations that came for one shard one after another, and travel as one job.
//!
//! With thousands outstanding, an operation costs mostly the memory that it touches. So each caller
//! writes its own straight into a group's bytes, and only a group that cannot stay whole is taken apart.

use crate::requests::prefetch::prefetch_after;
use crate::requests::reply::SLOTS;
use crate::runtime::Config;

/// An operation that would take a group past this starts a new one.
const GROUP_BYTES: usize = 8 << 10;

#[derive(Default)]
pub(crate) struct Group {
    pub(crate) encoded: Vec<u8>,
    /// The hash of each, and its share of the bytes.
    members: Vec<(u32, u32)>,
}

impl Group {
    /// An empty one, with the memory for one as large as this.
    pub(crate) fn successor(&self) -> Self {
        let bytes = (self.encoded.len() * 9 / 8).min(GROUP_BYTES);
        Self { encoded: Vec::with_capacity(bytes), members: Vec::with_capacity(self.len()) }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(crate) fn has_room(&self, bytes: usize, config: &Config) -> bool {
        self.len() < SLOTS.min(config.batch_operations)
            && self.encoded.len() + bytes <= GROUP_BYTES.min(config.batch_bytes)
    }

    #[inline]
    pub(crate) fn add(&mut self, hash: u32, encode: impl FnOnce(&mut Vec<u8>)) {
        let start = self.encoded.len();
        encode(&mut self.encoded);
        self.members.push((hash, (self.encoded.len() - start) as u32));
        prefetch_after(&self.encoded);
        prefetch_after(&self.members);
    }

    pub(crate) fn remove_first(&mut self, count: usize) {
        let bytes: u32 = self.members.drain(..count).map(|(_, length)| length).sum();
        self.encoded.drain(..bytes as usize);
    }

    /// The hash and the bytes of each.
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut rest = &self.encoded[..];
        self.members.iter().map(move |&(hash, length)| {
            (hash, rest.split_off(..length as usize).expect("the lengths add up"))
        })
    }
}
