//! Refuses writes that would fail a whole batch or harm a v0.17.1 server.

use oxeye_proto::internal::{self, INDEX_SEPARATOR};
use oxeye_proto::messages::PutRequest;
use oxeye_proto::sequence::Malformed;

use super::job::PutOptions;
use super::stamp;
use crate::types::{Error, ErrorKind, Result};

/// The longest key that a put accepts, and the longest partition key, index name or secondary key.
pub const MAX_KEY_BYTES: usize = 32_000;
/// The largest write, with its key, value and index entries, each of which repeats the key. One
/// that passes Oxia's log segment of 64 MiB would stop its shard until a restart.
pub const MAX_WRITE_BYTES: usize = 60 << 20;

const MAX_DELTAS: usize = 32;
/// oxeye's server takes no more.
const MAX_INDEX_ENTRIES: usize = 1024;
/// What each delta adds to a sequence's key.
const NUMBER_BYTES: usize = 21;
/// Under the natural order, internal keys are stored as if they began like this.
const NATURAL_INTERNAL: &[u8] = b"\xff\xffoxia/";

// Shorter keys cannot have so many slashes that their level overflows into the internal region.
const _: () = assert!(MAX_KEY_BYTES + 100 < oxeye_proto::order::MAX_SLASHES);

#[inline]
pub(super) fn put(key: &[u8], value: &[u8], options: Option<&PutOptions>) -> Result<()> {
    length("key", key)?;
    user_key(key)?;
    options.map_or(Ok(()), |options| put_options(key, options))?;
    write_size(key.len() + value.len() + options.map_or(0, PutOptions::size))
}

/// The bytes of the sequence numbers, index entries and stamps that a put leads to. They can be
/// thousands of times its own, and oxeye's server limits their sum in a request.
pub(super) fn expansion(key: &[u8], options: &PutOptions) -> usize {
    let PutRequest { secondary_indexes, partition_key, .. } = &options.request;
    let numbers = NUMBER_BYTES * options.deltas().len();
    if secondary_indexes.is_empty() {
        return numbers;
    }
    let mut each = internal::index_entry(b"", b"", key).len() + numbers;
    if options.is_ephemeral() {
        each += stamp::OVERHEAD + partition_key.as_deref().unwrap_or(key).len();
    }
    let own = secondary_indexes.iter().map(|it| it.index_name.len() + it.secondary_key.len());
    own.fold(numbers, |sum, own| sum.saturating_add(own + each))
}

fn put_options(key: &[u8], options: &PutOptions) -> Result<()> {
    let (request, deltas, ephemeral) = (&options.request, options.deltas(), options.is_ephemeral());
    require(!options.sequence || !deltas.is_empty(), "a sequence put needs at least one delta")?;
    let nameless = key.is_empty() && deltas.is_empty();
    length("partition key", request.partition_key.as_deref().unwrap_or_default())?;
    require(
        !(ephemeral && nameless),
        "an ephemeral record needs a key, or it outlives its session",
    )?;
    if !deltas.is_empty() {
        require(request.partition_key.is_some(), "a sequence put needs a partition key")?;
        require(request.expected_version_id.is_none(), "a sequence put cannot expect a version")?;
        require(deltas[0] > 0, Malformed::FirstDeltaZero)?;
        require(
            deltas.len() <= MAX_DELTAS,
            format_args!("a sequence has at most {MAX_DELTAS} deltas"),
        )?;
    }
    let entries = request.secondary_indexes.len();
    if entries > MAX_INDEX_ENTRIES {
        let why =
            format_args!("the put has {entries} index entries; the limit is {MAX_INDEX_ENTRIES}");
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    for index in &request.secondary_indexes {
        let (name, secondary) = (&index.index_name, &index.secondary_key);
        length("index name", name)?;
        length("secondary key", secondary)?;
        require(!nameless, "a record in an index needs a key")?;
        require(
            !name.is_empty() && !name.contains(&b'/'),
            "an index name is not empty and has no `/`",
        )?;
        require(!secondary.is_empty(), "a secondary key must not be empty")?;
        require(
            !secondary.contains(&INDEX_SEPARATOR),
            "a secondary key must not hold the byte 0x01",
        )?;
    }
    Ok(())
}

pub(super) fn delete(key: &[u8], size: usize) -> Result<()> {
    user_key(key)?;
    write_size(size)
}

pub(super) fn delete_range(start: &[u8], end: &[u8]) -> Result<()> {
    require(!end.is_empty(), "a range delete needs an end: an empty one does not mean unbounded")?;
    require(end < NATURAL_INTERNAL, "the range's end lies past the server's own keys")?;
    user_key(start)?;
    user_key(end)?;
    write_size(start.len() + end.len())
}

#[inline]
fn user_key(key: &[u8]) -> Result<()> {
    let reserved = internal::is_internal(key) || key.starts_with(NATURAL_INTERNAL);
    require(!reserved, "keys under `__oxia/` belong to the server")?;
    let too_deep = key.len() > MAX_KEY_BYTES && oxeye_proto::order::slashes(key) > MAX_KEY_BYTES;
    require(!too_deep, format_args!("a key has at most {MAX_KEY_BYTES} slashes"))
}

#[inline]
fn length(what: &str, bytes: &[u8]) -> Result<()> {
    limit(what, bytes.len(), MAX_KEY_BYTES)
}

#[inline]
fn write_size(size: usize) -> Result<()> {
    limit("write", size, MAX_WRITE_BYTES)
}

#[inline]
fn limit(what: &str, size: usize, most: usize) -> Result<()> {
    if size <= most {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::TooLarge,
        format_args!("the {what} has {size} bytes; the limit is {most}"),
    ))
}

#[inline]
fn require(holds: bool, rule: impl std::fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(rule)) }
}
