//! Copying one state of the store into a new data directory.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oxeye_proto::order::KeyOrder;
use tokio_util::sync::CancellationToken;

use super::damage::is_damage;
use super::directory::{self, Directory, FORMAT, Format, Identity, Unusable, incompatible};
use super::file::Files;
use super::log;
use super::progress::Progress;
use super::snapshot::Snapshot;
use super::table::{Listing, Table, TableName, write_table};

/// A reading that overlaps a checkpoint or a merge can look like damage, but not this often.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(20);

/// The directory gets its format last, so one that was not finished is never taken for a copy.
pub(crate) fn write_copy(state: &Snapshot, order: KeyOrder, path: &Path) -> Result<(), Unusable> {
    let directory = Directory::claim_new(path, order)?;
    directory.mark_unfinished()?;
    let (contents, never) = ((&state.layers()[..], state.tables()), CancellationToken::new());
    write_table(&directory, TableName::COPY, contents, &[], &never)?;
    Ok(directory.initialise(TableName::COPY.last)?)
}

/// One state of a directory that a server may be writing to. It holds every write that was
/// acknowledged before this was called.
pub(crate) fn read_live(path: &Path) -> Result<(Snapshot, KeyOrder), Unusable> {
    let files = directory::visit(path)?;
    let Format::Current(identity) = directory::parse(&files.open_to_read(FORMAT)?)? else {
        return incompatible("it has format 1: stop its server and copy its files");
    };
    for _ in 1..TRIES {
        match read_once(&files, identity) {
            Err(error) if is_damage(&error) => std::thread::sleep(PAUSE),
            state => return Ok((state?, identity.order)),
        }
    }
    Ok((read_once(&files, identity)?, identity.order))
}

/// A transaction goes from the log to a table, and they are read in that order.
fn read_once(files: &Files, identity: Identity) -> io::Result<Snapshot> {
    let acknowledged = Progress::read_for(files, identity)?;
    let mut records = log::read_both(files, identity.salt, Listing::of(files)?.last())?;
    let listing = Listing::of(files)?;
    listing.gaps().next().map_or(Ok(()), Err)?;
    let open = |&name| Table::open(files, identity.salt, name).map(Arc::new);
    let mut state =
        Snapshot::of_tables(listing.tables.iter().map(open).collect::<io::Result<_>>()?);
    records.retain(|record| record.number > listing.last());
    // Those that were written during the reading may have been seen out of order.
    let in_order =
        records.iter().zip(listing.last() + 1..).take_while(|(it, next)| it.number == *next);
    records.truncate(in_order.count());
    log::gaps(&records, listing.last(), acknowledged).into_iter().next().map_or(Ok(()), Err)?;
    records.into_iter().flat_map(|record| record.entries).for_each(|entry| state.apply(entry));
    Ok(state)
}
