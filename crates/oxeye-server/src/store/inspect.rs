//! Reading all that can be read of a stopped server's directory, and noting what cannot.

use std::io;
use std::path::Path;
use std::sync::Arc;

use oxeye_proto::order::KeyOrder;

use super::damage::describe;
use super::directory::{self, FORMAT, Format, Identity, Unusable};
use super::file::{DataFile, Files};
use super::progress::Progress;
use super::snapshot::Snapshot;
use super::table::{Listing, Table, TableName};
use super::{format_1, log};
use crate::ErrorKind;

/// One piece of damage.
pub(crate) struct Finding {
    pub(crate) what: String,
    pub(crate) loss: Loss,
}

/// The changes that damage has taken away.
pub(crate) enum Loss {
    Nothing,
    /// Some to the stored keys in this range, which is open where it has no bound.
    Keys {
        from: Option<Vec<u8>>,
        through: Option<Vec<u8>>,
    },
    /// Range deletes, if there were any.
    Erasures,
    /// The latest ones, if there were any more.
    Latest,
    Unknown,
}

impl Finding {
    fn new(error: &io::Error, loss: Loss) -> Self {
        Self { what: describe(error), loss }
    }
}

/// A directory, locked until this is dropped.
pub(crate) struct Inspection {
    pub(crate) findings: Vec<Finding>,
    /// What is readable. A directory of format 1 is only checked.
    pub(crate) contents: Option<(Snapshot, KeyOrder)>,
    _lock: Option<DataFile>,
}

impl Inspection {
    pub(crate) fn of(path: &Path) -> Result<Self, Unusable> {
        let (files, mut findings) = (directory::visit(path)?, Vec::new());
        let (lock, format) = match files.open_to_read(FORMAT) {
            Ok(file) => {
                directory::lock(&file)?;
                let format = directory::parse(&file);
                (Some(file), format)
            }
            Err(error) => (None, Err(error.into())),
        };
        let progress = Progress::read(&files);
        // Both files hold the identity, and the progress has a checksum.
        let identity = match (format, &progress) {
            (Ok(Format::First { .. }), Ok((number, identity)))
                if *number > TableName::COPY.last =>
            {
                let what = format!("{FORMAT} is older than the other files");
                findings.push(Finding { what, loss: Loss::Nothing });
                *identity
            }
            (Ok(Format::First { identity, .. }), _) => {
                let checked = format_1::Contents::open(&files, identity.salt);
                findings.extend(checked.err().map(|error| Finding::new(&error, Loss::Unknown)));
                return Ok(Self { findings, contents: None, _lock: lock });
            }
            (Ok(Format::Current(identity)), Ok((_, other))) if identity != *other => {
                let what = format!("progress and {FORMAT} do not belong together");
                let is_ours = has_contents(&files, identity)?;
                findings.push(Finding {
                    what,
                    loss: if is_ours { Loss::Latest } else { Loss::Nothing },
                });
                if is_ours { identity } else { *other }
            }
            (Ok(Format::Current(identity)), _) => identity,
            (Err(Unusable(ErrorKind::Storage, what)), Ok((_, identity))) => {
                let what = what.trim_start_matches("it is damaged: ").into();
                findings.push(Finding { what, loss: Loss::Nothing });
                *identity
            }
            (Err(unusable), _) => return Err(unusable),
        };
        let acknowledged = match progress {
            Ok((number, owner)) if owner == identity => number,
            Ok(_) => 0,
            Err(error) => {
                findings.push(Finding::new(&error, Loss::Latest));
                0
            }
        };
        let state = rescue(&files, identity.salt, acknowledged, &mut findings)?;
        Ok(Self { findings, contents: Some((state, identity.order)), _lock: lock })
    }

    /// Refuses a place for a new directory that is not empty.
    pub(crate) fn ensure_new(path: &Path) -> Result<(), Unusable> {
        directory::ensure_new(path)
    }
}

/// Whether a table or the log was written with `identity`.
fn has_contents(files: &Files, Identity { salt, .. }: Identity) -> io::Result<bool> {
    Ok(Listing::of(files)?.tables.into_iter().any(|name| Table::open(files, salt, name).is_ok())
        || log::read_both(files, salt, 0).is_ok_and(|records| !records.is_empty()))
}

fn rescue(
    files: &Files,
    salt: u64,
    acknowledged: u64,
    findings: &mut Vec<Finding>,
) -> io::Result<Snapshot> {
    let (listing, mut tables, mut records) = (Listing::of(files)?, Vec::new(), Vec::new());
    findings.extend(listing.gaps().map(|gap| Finding::new(&gap, Loss::Unknown)));
    for &name in &listing.tables {
        match Table::rescue(files, salt, name, findings) {
            Ok(table) => tables.push(Arc::new(table)),
            Err(error) => findings.push(Finding::new(&error, Loss::Unknown)),
        }
    }
    for file in 0..log::LOGS.len() {
        match log::read(files, file, salt, listing.last()) {
            Ok(found) => records.extend(found),
            // The gaps show whether it held anything.
            Err(error) => findings.push(Finding::new(&error, Loss::Nothing)),
        }
    }
    records.sort_by_key(|record| record.number);
    let gaps = log::gaps(&records, listing.last(), acknowledged);
    findings.extend(gaps.iter().map(|gap| Finding::new(gap, Loss::Unknown)));
    let mut state = Snapshot::of_tables(tables);
    records.into_iter().flat_map(|record| record.entries).for_each(|entry| state.apply(entry));
    Ok(state)
}
