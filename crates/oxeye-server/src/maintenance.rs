//! Checking, saving and copying a data directory from outside its server.

use std::io;
use std::path::Path;

use oxeye_proto::order::KeyOrder;

use crate::features::Features;
use crate::machine::{Editor, Keyspace};
use crate::store::catalog::Catalog;
use crate::store::{self, Direction, Finding, Inspection, Loss, Snapshot, Transaction, Unusable};
use crate::{Error, ErrorKind};

/// So much of a key is shown.
const SHOWN_BYTES: usize = 200;

/// What [`verify`] or [`salvage`] has found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// One line for each piece of damage, with what it costs. There is none in a whole directory.
    pub damage: Vec<String>,
    /// Whether any record may be missing, out of date, or back after its deletion.
    pub has_loss: bool,
    /// How many records were read or saved, in all namespaces. It is not known for format 1.
    pub records: Option<u64>,
    /// The namespaces, as [`Builder::namespaces`](crate::Builder::namespaces) takes them.
    pub namespaces: Vec<String>,
}

/// Reads every byte that the data in a stopped server's directory rests on, and says what is
/// damaged. It changes nothing, and it blocks.
///
/// # Errors
///
/// If the directory is in use, is no data directory, or is too damaged to be looked at.
pub fn verify(directory: impl AsRef<Path>) -> Result<Report, Error> {
    let directory = directory.as_ref();
    let inspection = Inspection::of(directory).map_err(|it| it.about(directory))?;
    let read = read(&inspection).map_err(|error| Unusable::from(error).about(directory))?;
    Ok(read.0)
}

/// Writes what is readable in a stopped server's directory to the new data directory `to`, and
/// says what is not. It leaves `directory` as it is, and it blocks.
///
/// If [`Report::has_loss`], index entries are rebuilt from the records, all sessions end with their
/// records, and the notifications are dropped, so that subscribers get a gap. Offsets and version
/// ids leap ahead, so that none is given twice.
///
/// # Errors
///
/// As for [`verify`]. Also if `directory` has format 1, or `to` is not empty or cannot be written.
pub fn salvage(directory: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Report, Error> {
    let (directory, to) = (directory.as_ref(), to.as_ref());
    Inspection::ensure_new(to).map_err(|it| it.about(to))?;
    let inspection = Inspection::of(directory).map_err(|it| it.about(directory))?;
    let failed = |error: io::Error| Unusable::from(error).about(directory);
    let (mut report, readable) = read(&inspection).map_err(failed)?;
    let Some((mut transaction, order)) = readable else {
        let reason = "it has format 1, which cannot be salvaged".into();
        return Err(Unusable(ErrorKind::IncompatibleDirectory, reason).about(directory));
    };
    if report.has_loss {
        for shard in shards(transaction.state()).map_err(failed)? {
            let editor = Editor::new(
                &mut transaction,
                Keyspace { shard, order },
                true,
                Features::default(),
                0,
            );
            editor.and_then(Editor::repair).map_err(failed)?;
        }
        report.records = Some(count_records(transaction.state(), order).map_err(failed)?);
    }
    store::write_copy(transaction.state(), order, to).map_err(|it| it.about(to))?;
    Ok(report)
}

/// Copies a data directory to the new one `to`, whether or not its server is running. The copy is
/// one state of all shards, with every write that was acknowledged before this call. It blocks.
///
/// A program that runs the server can also call [`Server::backup`](crate::Server::backup).
///
/// # Errors
///
/// If `directory` is damaged or has format 1, or `to` is not empty or cannot be written. No server
/// starts on a copy that was not finished.
pub fn backup(directory: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<(), Error> {
    let (directory, to) = (directory.as_ref(), to.as_ref());
    let (state, order) = store::read_live(directory).map_err(|it| it.about(directory))?;
    store::write_copy(&state, order, to).map_err(|Unusable(kind, reason)| {
        Error::new(
            kind,
            format!("cannot copy {} to {}: {reason}", directory.display(), to.display()),
        )
    })
}

/// The report, and the contents without the values that cannot be read.
fn read(inspection: &Inspection) -> io::Result<(Report, Option<(Transaction, KeyOrder)>)> {
    let order = inspection.contents.as_ref().map(|(_, order)| *order).unwrap_or_default();
    let mut report = Report {
        damage: inspection.findings.iter().map(|finding| describe(finding, order)).collect(),
        has_loss: inspection.findings.iter().any(|finding| !matches!(finding.loss, Loss::Nothing)),
        ..Report::default()
    };
    let Some((state, _)) = &inspection.contents else { return Ok((report, None)) };
    let mut transaction = Transaction::new(state.clone());
    for item in state.scan(&store::everything(), Direction::Up) {
        let item = item?;
        if item.value().bytes().is_err() {
            report.damage.push(format!("the value of {} is lost", place(item.key(), order)));
            report.has_loss = true;
            transaction.delete(item.key());
        }
    }
    let mut catalog = Catalog::read(transaction.state())?;
    if catalog.adopt(&shards(transaction.state())?) {
        let cost = "each shard that it lacks becomes a namespace, named shard-ID";
        report.damage.push(format!("the list of namespaces is lost or out of date: {cost}"));
        catalog.write(&mut transaction);
    }
    report.namespaces = catalog.specs();
    report.records = Some(count_records(transaction.state(), order)?);
    Ok((report, Some((transaction, order))))
}

/// The shards that the catalog lists or that have anything stored.
fn shards(state: &Snapshot) -> io::Result<Vec<u16>> {
    let (mut ids, mut rest) = (Catalog::read(state)?.shards(), vec![0]..store::everything().end);
    while let Some(item) = state.scan(&rest, Direction::Up).next().transpose()?
        && let Some(id) = Keyspace::shard_of(item.key())
    {
        ids.push(id);
        rest.start = (id + 1).to_be_bytes().into();
    }
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

fn count_records(state: &Snapshot, order: KeyOrder) -> io::Result<u64> {
    let spans = shards(state)?.into_iter().map(|shard| Keyspace { shard, order }.records());
    spans.flat_map(|span| state.scan(&span, Direction::Up)).map(|item| item.map(|_| 1)).sum()
}

fn describe(Finding { what, loss }: &Finding, order: KeyOrder) -> String {
    const COST: &str = "may be missing, out of date, or back after their deletion";
    let bound = |key: &Option<Vec<u8>>, open: &str| {
        key.as_ref().map_or(open.into(), |key| place(key, order))
    };
    match loss {
        Loss::Nothing => what.clone(),
        Loss::Keys { from, through } => {
            let (from, through) = (bound(from, "the start"), bound(through, "the end"));
            format!("{what}: records from {from} to {through} {COST}")
        }
        Loss::Erasures => format!("{what}: records that a range delete took may be back"),
        Loss::Latest => format!("{what}: nothing shows that the latest writes are there"),
        Loss::Unknown => format!("{what}: any records {COST}"),
    }
}

/// A stored key, in words.
fn place(stored: &[u8], order: KeyOrder) -> String {
    let Some(shard) = Keyspace::shard_of(stored) else { return "the list of namespaces".into() };
    let keys = Keyspace { shard, order };
    if stored == keys.head() {
        return format!("the end of shard {shard}");
    }
    let key = keys.original(stored);
    let (shown, more) =
        if key.len() > SHOWN_BYTES { (SHOWN_BYTES, "...") } else { (key.len(), "") };
    format!("\"{}\"{more} on shard {shard}", key[..shown].escape_ascii())
}
