//! Claiming a data directory, and refusing one that is not ours to use.

use std::fs::{self, OpenOptions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use oxeye_proto::order::KeyOrder;

use super::damage::damaged;
use super::file::{DataFile, Files, Interceptor, sync_directory};
use super::log::LOGS;
use super::progress::{PROGRESS, Progress};
use crate::{Error, ErrorKind};

/// The version of everything in the directory: these files, the stored keys and their values.
const VERSION: u64 = 2;
pub(super) const FORMAT: &str = "oxeye-format";
/// What the format file of a copy says at first.
const UNFINISHED: &str = "unfinished\n";
/// What file systems and file browsers leave in a directory that is empty to its user.
const LITTER: [&str; 3] = ["lost+found", ".DS_Store", ".gitkeep"];
/// A server that was just dropped or killed needs a moment to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// What a directory keeps for life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    /// A random number in every checksum, so that neither a user's value nor a file of another
    /// directory can pass for a part of this one.
    pub(super) salt: u64,
    pub(super) order: KeyOrder,
}

impl Identity {
    pub(super) fn new(order: KeyOrder) -> Self {
        Self { salt: RandomState::new().hash_one(std::time::SystemTime::now()), order }
    }
}

/// What the format file says.
#[derive(Clone, Copy)]
pub(super) enum Format {
    Current(Identity),
    First { identity: Identity, shards: u32 },
}

/// Why a directory cannot be used.
#[derive(Debug)]
pub(crate) struct Unusable(pub(crate) ErrorKind, pub(crate) String);

impl Unusable {
    pub(crate) fn about(self, directory: &Path) -> Error {
        let Self(kind, reason) = self;
        Error::new(kind, format!("cannot use the data directory {}: {reason}", directory.display()))
    }
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        Self(ErrorKind::Storage, error.to_string())
    }
}

pub(super) fn incompatible<T>(reason: impl Into<String>) -> Result<T, Unusable> {
    Err(Unusable(ErrorKind::IncompatibleDirectory, reason.into()))
}

/// A data directory that is locked until this is dropped.
pub(super) struct Directory {
    pub(super) files: Files,
    pub(super) identity: Identity,
    format: DataFile,
}

impl Directory {
    /// Creates the directory if need be. Without a format it has no data yet, and a new identity.
    pub(super) fn claim(
        path: &Path,
        order: KeyOrder,
        interceptor: Option<Interceptor>,
    ) -> Result<(Self, Option<Format>), Unusable> {
        let files = Files { path: std::path::absolute(path)?, interceptor };
        let missing = files.path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        fs::create_dir_all(&files.path)?;
        files.path.ancestors().skip(1).take(missing).try_for_each(sync_directory)?;
        let names = files.names()?;
        if !names.iter().any(|name| name == FORMAT) {
            if names.iter().any(|name| name == LOGS[0]) {
                return Err(damaged(format_args!("{FORMAT} is missing")).into());
            }
            if let Some(name) = names.iter().find(|name| !LITTER.contains(&name.as_str())) {
                return incompatible(format!("it holds {name:?}, and is not oxeye's"));
            }
        }
        let file = files.open(FORMAT, OpenOptions::new().read(true).write(true).create(true))?;
        lock(&file)?;
        let format =
            if file.len()? == 0 && !has_data(&files)? { None } else { Some(parse(&file)?) };
        let identity = match format {
            Some(Format::Current(identity) | Format::First { identity, .. }) => identity,
            None => Identity::new(order),
        };
        if identity.order != order {
            let [stored, wanted] = [identity.order, order].map(order_name);
            return incompatible(format!("its key order is {stored:?}, not {wanted:?}"));
        }
        Ok((Self { files, identity, format: file }, format))
    }

    /// Claims a directory that must have no data yet.
    pub(super) fn claim_new(path: &Path, order: KeyOrder) -> Result<Self, Unusable> {
        ensure_new(path)?;
        match Self::claim(path, order, None)? {
            (directory, None) => Ok(directory),
            _ => incompatible("it is not empty"),
        }
    }

    /// Keeps a server from taking this for a new directory, until it is sealed.
    pub(super) fn mark_unfinished(&self) -> io::Result<()> {
        self.format.write(0, UNFINISHED.as_bytes())?;
        self.format.sync()
    }

    /// Whoever sealed it may not have lived to make that durable.
    pub(super) fn sync_format(&self) -> io::Result<()> {
        self.format.sync()
    }

    /// Makes an empty log that follows on the transaction `last`, and then seals the directory.
    pub(super) fn initialise(&self, last: u64) -> io::Result<()> {
        LOGS.iter().try_for_each(|name| self.files.create(name).map(drop))?;
        self.seal(last)
    }

    /// Makes this a directory of the current format, with the transactions up to `last`. That
    /// takes one write within one sector, so a crash leaves the old format file or the new.
    pub(super) fn seal(&self, last: u64) -> io::Result<()> {
        Progress::create(&self.files, self.identity, last)?;
        self.files.sync()?;
        let (order, salt) = (order_name(self.identity.order), self.identity.salt);
        let text = format!("version {VERSION}\nkey-order {order}\nsalt {salt}\n");
        let length = self.format.len()? as usize;
        self.format.write(0, format!("{text:\n<length$}").as_bytes())?;
        self.format.sync()
    }
}

pub(super) fn ensure_new(path: &Path) -> Result<(), Unusable> {
    let files = Files { path: path.into(), interceptor: None };
    if path.exists() && files.names()?.iter().any(|name| !LITTER.contains(&name.as_str())) {
        return incompatible("it is not empty");
    }
    Ok(())
}

/// The files of a directory that is only to be read.
pub(super) fn visit(path: &Path) -> Result<Files, Unusable> {
    let files = Files { path: path.into(), interceptor: None };
    if !files.names()?.iter().any(|name| [FORMAT, PROGRESS, LOGS[0]].contains(&name.as_str())) {
        return incompatible("it is not a data directory of oxeye's");
    }
    Ok(files)
}

fn has_data(files: &Files) -> io::Result<bool> {
    let is_written = |name: &str| fs::metadata(files.path.join(name)).is_ok_and(|it| it.len() > 0);
    Ok(files.names()?.iter().any(|name| name.starts_with("table"))
        || LOGS.into_iter().any(is_written)
        || Progress::read(files).is_ok_and(|(number, _)| number > 0))
}

pub(super) fn lock(format: &DataFile) -> Result<(), Unusable> {
    let start = Instant::now();
    loop {
        match format.file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if start.elapsed() >= LOCK_PATIENCE => {
                return Err(Unusable(
                    ErrorKind::DirectoryInUse,
                    "another server has it open".into(),
                ));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PATIENCE / 100),
        }
    }
}

pub(super) fn parse(format: &DataFile) -> Result<Format, Unusable> {
    let bytes = format.read(0, format.len()?.min(4096) as usize)?;
    let text = String::from_utf8_lossy(&bytes);
    if text.is_empty() {
        return Err(damaged(format_args!("{FORMAT} is empty")).into());
    }
    if text == UNFINISHED {
        return incompatible("it is a copy that was not finished");
    }
    let unreadable = |name: &str| damaged(format_args!("{FORMAT} has no valid {name}"));
    let field = |name: &str| {
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.ok_or_else(|| unreadable(name))
    };
    let number = |name: &str| field(name)?.parse::<u64>().map_err(|_| unreadable(name));
    let version = number("version")?;
    if !(1..=VERSION).contains(&version) {
        return incompatible(format!(
            "{FORMAT} names format {version}, and this server reads 1 to {VERSION}"
        ));
    }
    let (name, orders) = (field("key-order")?, [KeyOrder::Hierarchical, KeyOrder::Natural]);
    let order = orders.into_iter().find(|&order| order_name(order) == name);
    let identity =
        Identity { salt: number("salt")?, order: order.ok_or_else(|| unreadable("key-order"))? };
    Ok(match version {
        VERSION => Format::Current(identity),
        _ => {
            let shards = number("shards")?.try_into().map_err(|_| unreadable("shards"))?;
            Format::First { identity, shards }
        }
    })
}

fn order_name(order: KeyOrder) -> &'static str {
    match order {
        KeyOrder::Hierarchical => "hierarchical",
        KeyOrder::Natural => "natural",
    }
}
