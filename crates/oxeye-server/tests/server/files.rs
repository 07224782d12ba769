//! A directory's files, in memory.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

pub(crate) type Files = BTreeMap<String, Vec<u8>>;

/// What cannot be read, like a subdirectory, counts as empty.
pub(crate) fn read_files(directory: &Path) -> Files {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    let file = |it: fs::DirEntry| {
        (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap_or_default())
    };
    entries.map(file).collect()
}

pub(crate) fn write_files(files: &Files) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
    directory
}

/// The bytes in a directory that a server is changing.
pub(crate) fn size(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.filter_map(|entry| entry.metadata().ok()).map(|file| file.len()).sum()
}

pub(crate) fn tables(directory: &Path) -> Vec<String> {
    let names =
        fs::read_dir(directory).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with("table-") && !name.ends_with(".new")).collect()
}
