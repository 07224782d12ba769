//! Finding the whole blocks of a table that may be damaged anywhere, its index included.

use std::io;

use super::frames::{Content, Frame, Frames, HEADER};
use super::{Block, Index, Table, TableName, read_footer, read_index};
use crate::store::bloom::BloomFilter;
use crate::store::damage::describe;
use crate::store::file::Files;
use crate::store::inspect::{Finding, Loss};

/// How much is searched for the next frame at a time. A read that fails costs this much.
const SEARCH_BYTES: u64 = 4 << 10;

impl Table {
    /// The blocks that can be read, as a table. What cannot is added to `findings`.
    pub(in crate::store) fn rescue(
        files: &Files,
        salt: u64,
        name: TableName,
        findings: &mut Vec<Finding>,
    ) -> io::Result<Self> {
        let file = Frames { file: files.open_to_read(&name.to_string())?, seed: name.seed(salt) };
        let bytes = file.file.len()?;
        let stored = read_index(&file, bytes);
        let data_end = read_footer(&file, bytes).ok().map(|index| index.offset);
        let mut index = Index { filter: BloomFilter::open().0.to_vec(), ..Index::default() };
        // The last key so far, and the bytes after it that were not readable.
        let (mut offset, mut last_key, mut hole) = (0, None::<Vec<u8>>, None::<(u64, u64)>);
        let mut lose = |(from, to), after: &Option<Vec<u8>>, through: Option<&[u8]>| {
            let what = format!("{name} cannot be read from byte {from} to byte {to}");
            let loss = Loss::Keys { from: after.clone(), through: through.map(<[u8]>::to_vec) };
            findings.push(Finding { what, loss });
        };
        let end = data_end.map_or(bytes, |end| end.min(bytes));
        while offset < end {
            let Some((content, frame)) = frame_at(&file, offset, bytes) else {
                let next = next_candidate(&file, offset + 1, end);
                hole = Some((hole.map_or(offset, |(from, _)| from), next));
                offset = next;
                continue;
            };
            let (length, block) = (frame.payload().len(), Block(frame));
            if content == Content::Block
                && let Some(last) = block.entries().last()
            {
                // The hole may hold large values of this very block.
                hole.take().inspect(|&hole| lose(hole, &last_key, Some(last.key)));
                index.add_block(offset, length, last.key);
                index.entries += block.entries().count() as u64;
                last_key = Some(last.key.to_vec());
            }
            offset += (HEADER + length) as u64;
        }
        if let Some(hole) = hole.or(data_end.is_none().then_some((bytes, bytes))) {
            lose(hole, &last_key, None);
        }
        match stored {
            Ok(stored) => index.erased = stored.erased,
            Err(error) => {
                let loss = if name.first == 1 { Loss::Nothing } else { Loss::Erasures };
                let cause = describe(&error);
                findings.push(Finding { what: format!("{cause}, so its index is lost"), loss });
            }
        }
        Ok(Self::new(name, file, bytes, index))
    }
}

fn frame_at(file: &Frames, offset: u64, bytes: u64) -> Option<(Content, Frame)> {
    let (content, length) = file.shape(offset, &file.file.read(offset, HEADER).ok()?)?;
    let fits = offset + (HEADER + length) as u64 <= bytes;
    Some((content, fits.then(|| file.read(offset, content, length).ok())??))
}

/// The next offset at which a frame's stamp is, or `end`.
fn next_candidate(file: &Frames, start: u64, end: u64) -> u64 {
    let found = (start..end).step_by(SEARCH_BYTES as usize).find_map(|start| {
        let length = (end - start).min(SEARCH_BYTES + HEADER as u64);
        let bytes = file.file.read(start, length as usize).ok()?;
        (start..).zip(0..bytes.len()).find(|&(at, index)| file.shape(at, &bytes[index..]).is_some())
    });
    found.map_or(end, |(offset, _)| offset)
}
