//! The file that is imported. It is read twice: to check it, and to write it.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use oxeye::MAX_WRITE_BYTES;
use tempfile::SpooledTempFile;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::format::{self, Line};
use super::{UNSPILLED_BYTES, no_temporary_file, progress};

/// Room for the largest record, even if JSON spends six bytes on each of its bytes.
const MAX_LINE_BYTES: usize = 6 * MAX_WRITE_BYTES + (1 << 20);
const BUFFER_BYTES: usize = 256 << 10;

trait Rereadable: Read + Seek + Send {}

impl<T: Read + Seek + Send> Rereadable for T {}

pub(super) struct Input {
    file: Box<dyn Rereadable>,
    length: u64,
}

/// One pass over an [`Input`].
pub(super) struct Lines<'a> {
    reader: BufReader<&'a mut Box<dyn Rereadable>>,
    buffer: Vec<u8>,
    bar: ProgressBar,
    /// The number of the line that was read last, from 1.
    pub(super) number: u64,
}

impl Input {
    /// No path, or `-`, is stdin. What is not a regular file is read to its end here.
    pub(super) async fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path.filter(|path| *path != "-") else {
            return Self::spool(tokio::io::stdin()).await;
        };
        let cannot_read = || format!("cannot read {}", path.display());
        let file = tokio::fs::File::open(path).await.with_context(cannot_read)?;
        let facts = file.metadata().await.with_context(cannot_read)?;
        ensure!(!facts.is_dir(), "{}: it is a directory", cannot_read());
        match facts.is_file() {
            true => Ok(Self { file: Box::new(file.into_std().await), length: facts.len() }),
            false => Self::spool(file).await,
        }
    }

    async fn spool(mut stream: impl AsyncRead + Unpin) -> Result<Self> {
        let bar = progress(None, "{spinner} {bytes} in {elapsed}");
        let (mut file, mut buffer) = (SpooledTempFile::new(UNSPILLED_BYTES), vec![0; BUFFER_BYTES]);
        while let length @ 1.. = stream.read(&mut buffer).await.context("cannot read the input")? {
            file.write_all(&buffer[..length]).with_context(no_temporary_file)?;
            bar.inc(length as u64);
        }
        Ok(Self { length: file.stream_position()?, file: Box::new(file) })
    }

    /// Starts at the first line. The bar names what is being done.
    pub(super) fn lines(&mut self, doing: &str) -> Result<Lines<'_>> {
        self.file.rewind()?;
        let template = format!("{doing} {{wide_bar}} {{bytes}} of {{total_bytes}}, {{eta}} left");
        let bar = progress(Some(self.length), &template);
        let reader = BufReader::with_capacity(BUFFER_BYTES, &mut self.file);
        Ok(Lines { reader, buffer: Vec::new(), bar, number: 0 })
    }
}

impl Lines<'_> {
    pub(super) async fn next(&mut self) -> Result<Option<Line>> {
        tokio::task::consume_budget().await;
        self.number += 1;
        let mut reader = (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1);
        // `read_until` would double its buffer, and abort where memory is short.
        while !self.buffer.ends_with(b"\n") {
            let wanted = BUFFER_BYTES.max(self.buffer.len() / 4);
            if self.buffer.capacity() - self.buffer.len() < BUFFER_BYTES {
                self.buffer
                    .try_reserve_exact(wanted)
                    .context("there is no memory for so long a line")?;
            }
            if (&mut reader).take(BUFFER_BYTES as u64).read_until(b'\n', &mut self.buffer)? == 0 {
                break;
            }
        }
        let length = self.buffer.len();
        ensure!(length <= MAX_LINE_BYTES, "it is longer than {} MiB", MAX_LINE_BYTES >> 20);
        self.bar.inc(length as u64);
        let line = (length > 0).then(|| format::parse(&self.buffer));
        self.buffer.clear();
        self.buffer.shrink_to(BUFFER_BYTES);
        line.transpose()
    }
}
