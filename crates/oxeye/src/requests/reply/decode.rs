//! Turns the server's answer into an operation's result.
//!
//! This runs in the caller's task. The batcher passes on only a slice of the batch's response, and
//! callers on several threads decode side by side.

use oxeye_proto::fields::{self, Field, Malformed, Outcome};
use oxeye_proto::messages::Status;

use super::Answer;
use crate::transport::is_found;
use crate::types::{Error, Key, PutResult, Record, Result, Value, Version};

/// The result of an operation.
pub(crate) trait Decode: Sized + Send + 'static {
    /// The batcher has turned every status that means a write's failure into an error.
    const IS_WRITE: bool = true;

    /// Reads the answer, which is `part` of `whole`.
    fn decode(whole: &Answer, part: &[u8], asked: &Key) -> Result<Self>;

    /// The failure of an operation that was sent, and has no answer that can be read.
    fn unanswered(error: Error) -> Error {
        if Self::IS_WRITE { Error::outcome_unknown(error) } else { error }
    }
}

impl Decode for Option<Record> {
    const IS_WRITE: bool = false;

    /// An index entry that has lost its record counts as found, with a default version. Users never
    /// get that: the server's index gets only say where to look.
    #[inline]
    fn decode(whole: &Answer, part: &[u8], asked: &Key) -> Result<Self> {
        let outcome = Outcome::of_get(part).map_err(Error::protocol)?;
        if !is_found(outcome.status)? && outcome.secondary_index_key.is_none() {
            return Ok(None);
        }
        Ok(Some(Record {
            version: version(&outcome).map_err(Error::protocol)?,
            key: outcome.key.map_or_else(|| asked.clone(), Key::from),
            value: Value::part_of(&whole.message, outcome.value),
            shard: whole.shard,
            index_key: outcome.secondary_index_key.map(Key::from),
        }))
    }
}

impl Decode for PutResult {
    #[inline]
    fn decode(whole: &Answer, part: &[u8], asked: &Key) -> Result<Self> {
        let outcome = Outcome::of_write(part).map_err(Error::protocol)?;
        let version = version(&outcome).map_err(Error::protocol)?;
        Ok(Self {
            key: outcome.key.map_or_else(|| asked.clone(), Key::from),
            version,
            shard: whole.shard,
        })
    }
}

/// Whether a delete found its record.
impl Decode for bool {
    fn decode(_: &Answer, part: &[u8], _: &Key) -> Result<Self> {
        Ok(Outcome::of_write(part).map_err(Error::protocol)?.status == Status::Ok as i32)
    }
}

impl Decode for () {
    fn decode(_: &Answer, _: &[u8], _: &Key) -> Result<Self> {
        Ok(())
    }
}

#[inline(always)]
fn version(outcome: &Outcome<'_>) -> Result<Version, Malformed> {
    let (id, modifications, created_ms, modified_ms, session_id, client_identity) =
        Default::default();
    let mut version =
        Version { id, modifications, created_ms, modified_ms, session_id, client_identity };
    fields::each(
        outcome.version.unwrap_or_default(),
        #[inline(always)]
        |number, field| {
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
        },
    )?;
    Ok(version)
}
