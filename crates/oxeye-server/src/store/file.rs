//! The one way in which the store touches its files.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::damage::damaged;

/// A change to a file.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "control"), allow(unreachable_pub, dead_code, reason = "only tests look"))]
pub enum FileOperation<'a> {
    /// Creates it, or empties it.
    Create,
    /// Writes these bytes at this offset.
    Write(u64, &'a [u8]),
    /// Sets the length.
    Resize(u64),
    /// Makes the earlier changes durable.
    Sync,
    /// Gives it this name.
    Rename(&'a str),
    /// Deletes it.
    Remove,
}

/// Sees each change to the named file before it is made, and can fail it.
pub(crate) type Interceptor = Arc<dyn Fn(&str, FileOperation<'_>) -> io::Result<()> + Send + Sync>;

/// The files of one directory.
#[derive(Clone)]
pub(super) struct Files {
    pub(super) path: PathBuf,
    pub(super) interceptor: Option<Interceptor>,
}

impl Files {
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.path)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    pub(super) fn open_to_read(&self, name: &str) -> io::Result<DataFile> {
        self.open(name, OpenOptions::new().read(true))
    }

    pub(super) fn open_to_write(&self, name: &str) -> io::Result<DataFile> {
        self.open(name, OpenOptions::new().read(true).write(true))
    }

    pub(super) fn create(&self, name: &str) -> io::Result<DataFile> {
        announce(&self.interceptor, name, FileOperation::Create)?;
        self.open(name, OpenOptions::new().read(true).write(true).create(true).truncate(true))
    }

    pub(super) fn open(&self, name: &str, options: &OpenOptions) -> io::Result<DataFile> {
        let file = options.open(self.path.join(name)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged(format_args!("{name} is missing")),
            _ => named(name, error),
        })?;
        Ok(DataFile { name: name.into(), file, interceptor: self.interceptor.clone() })
    }

    pub(super) fn rename(&self, name: &str, new_name: &str) -> io::Result<()> {
        announce(&self.interceptor, name, FileOperation::Rename(new_name))?;
        fs::rename(self.path.join(name), self.path.join(new_name))
    }

    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        announce(&self.interceptor, name, FileOperation::Remove)?;
        fs::remove_file(self.path.join(name))
    }

    /// Makes the names durable.
    pub(super) fn sync(&self) -> io::Result<()> {
        sync_directory(&self.path)
    }
}

/// Only Unix has a call for this.
pub(super) fn sync_directory(path: &std::path::Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}

pub(super) struct DataFile {
    pub(super) name: String,
    pub(super) file: File,
    interceptor: Option<Interceptor>,
}

impl DataFile {
    pub(super) fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub(super) fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        read_at(&self.file, &mut bytes, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged(format_args!("{} is cut short", self.name)),
            _ => named(&self.name, error),
        })?;
        Ok(bytes)
    }

    pub(super) fn read_all(&self) -> io::Result<Vec<u8>> {
        self.read(0, self.len()? as usize)
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        announce(&self.interceptor, &self.name, FileOperation::Write(offset, bytes))?;
        write_at(&self.file, bytes, offset)
    }

    pub(super) fn resize(&self, length: u64) -> io::Result<()> {
        announce(&self.interceptor, &self.name, FileOperation::Resize(length))?;
        self.file.set_len(length)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        announce(&self.interceptor, &self.name, FileOperation::Sync)?;
        self.file.sync_data()
    }
}

fn announce(to: &Option<Interceptor>, name: &str, operation: FileOperation<'_>) -> io::Result<()> {
    to.as_ref().map_or(Ok(()), |intercept| intercept(name, operation))
}

fn named(name: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{name}: {error}"))
}

/// The little-endian number at `at`.
pub(super) fn word(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[cfg(unix)]
fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(unix)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let at = offset + done as u64;
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[done..], at)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

#[cfg(windows)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let at = offset + done as u64;
        match std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], at)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => done += count,
        }
    }
    Ok(())
}
