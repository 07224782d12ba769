//! Which tables a directory holds. Their names say it, so no other file has to.

use std::{fmt, io};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::store::damage::damaged;
use crate::store::file::Files;

/// The ending of a table that is being written.
pub(super) const UNFINISHED: &str = ".new";

/// `table-FIRST-LAST` holds what the transactions with those numbers, and between, have left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::store) struct TableName {
    pub(in crate::store) first: u64,
    pub(in crate::store) last: u64,
}

impl TableName {
    /// The one table of a directory that was made from another.
    pub(in crate::store) const COPY: Self = Self { first: 1, last: 1 };

    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.strip_prefix("table-")?.split_once('-')?;
        let name = Self { first: first.parse().ok()?, last: last.parse().ok()? };
        (name.first <= name.last && name.to_string() == text).then_some(name)
    }

    pub(in crate::store) fn contains(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    pub(super) fn seed(self, salt: u64) -> u64 {
        xxh3_64_with_seed(self.to_string().as_bytes(), salt)
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "table-{}-{}", self.first, self.last)
    }
}

pub(in crate::store) struct Listing {
    /// From the newest to the oldest.
    pub(in crate::store) tables: Vec<TableName>,
    /// Tables that were never finished, or that a merge has replaced.
    pub(in crate::store) leftovers: Vec<String>,
}

impl Listing {
    pub(in crate::store) fn of(files: &Files) -> io::Result<Self> {
        let mut leftovers = files.names()?;
        let mut names: Vec<_> = leftovers.iter().filter_map(|it| TableName::parse(it)).collect();
        leftovers.retain(|it| it.strip_suffix(UNFINISHED).and_then(TableName::parse).is_some());
        names.sort_by_key(|name| (name.first, std::cmp::Reverse(name.last)));
        let mut tables = Vec::<TableName>::new();
        for name in names {
            match tables.last() {
                Some(wider) if wider.contains(name) => leftovers.push(name.to_string()),
                _ => tables.push(name),
            }
        }
        tables.reverse();
        Ok(Self { tables, leftovers })
    }

    /// The last transaction that is in a table, or 0.
    pub(in crate::store) fn last(&self) -> u64 {
        self.tables.first().map_or(0, |newest| newest.last)
    }

    /// An error for each table that does not follow on the one before it.
    pub(in crate::store) fn gaps(&self) -> impl Iterator<Item = io::Error> {
        let ends = self.tables.iter().skip(1).map(|older| older.last).chain([0]);
        (self.tables.iter().zip(ends))
            .filter(|(name, end)| name.first.checked_sub(1) != Some(*end))
            .map(|(name, _)| damaged(format_args!("the table before {name} is missing")))
    }
}
