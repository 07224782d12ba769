//! Turns the server's answer into an operation's result.
//!
//! This runs in the caller's task. The batcher passes on only a slice of the batch's response, and
//! callers on several threads decode side by side.

use oxeye_proto::fields::{self, Field, Malformed, Outcome};
use oxeye_proto::messages::{self, Status};

use super::Answer;
use crate::transport::is_found;
use crate::types::{Error, Key, PutResult, Record, Result, Value, Version};

/// The answer to a get, which is `part` of `whole`.
///
/// An index entry that has lost its record counts as found, with a default version. Users never
/// get that: the server's index gets only say where to look.
#[inline]
pub(super) fn record(whole: &Answer, part: &[u8], asked: &Key) -> Result<Option<Record>, Error> {
    let outcome = Outcome::of_get(part).map_err(Error::protocol)?;
    if !is_found(outcome.status)? && outcome.secondary_index_key.is_none() {
        return Ok(None);
    }
    Ok(Some(Record {
        key: outcome.key.map_or_else(|| asked.clone(), Key::from),
        value: Value::part_of(&whole.message, outcome.value),
        version: version(&outcome).map_err(Error::protocol)?,
        shard: whole.shard,
        index_key: outcome.secondary_index_key.map(Key::from),
    }))
}

/// The result of a write. The batcher has turned every status that means a failure into an error.
pub(crate) trait Decode: Sized + Send + 'static {
    fn decode(answer: &Answer, key: &Key) -> Result<Self, Malformed>;
}

impl Decode for PutResult {
    #[inline]
    fn decode(Answer { message, shard }: &Answer, asked: &Key) -> Result<Self, Malformed> {
        let outcome = Outcome::of_write(message)?;
        let key = outcome.key.map_or_else(|| asked.clone(), Key::from);
        Ok(Self { key, version: version(&outcome)?, shard: *shard })
    }
}

/// Whether a delete found its record.
impl Decode for bool {
    fn decode(answer: &Answer, _: &Key) -> Result<Self, Malformed> {
        Ok(Outcome::of_write(&answer.message)?.status == Status::Ok as i32)
    }
}

impl Decode for () {
    fn decode(_: &Answer, _: &Key) -> Result<Self, Malformed> {
        Ok(())
    }
}

#[inline(always)]
fn version(outcome: &Outcome<'_>) -> Result<Version, Malformed> {
    let mut version = Version::from_wire(messages::Version::default());
    fields::each(outcome.version.unwrap_or_default(), |number, field| {
        match (number, field) {
            (1, Field::Number(id)) => version.id = id as i64,
            (2, Field::Number(count)) => version.modifications = count as i64,
            (3, Field::Number(time)) => version.created_ms = time,
            (4, Field::Number(time)) => version.modified_ms = time,
            (5, Field::Number(id)) => version.session_id = Some(id as i64),
            (6, Field::Bytes(name)) => {
                version.client_identity = Some(String::from_utf8_lossy(name).into())
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(version)
}
