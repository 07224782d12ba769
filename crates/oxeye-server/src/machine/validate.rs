//! The checks that a write's operations must pass.

use oxeye_proto::internal::{INDEXES, escape, is_internal};
use oxeye_proto::messages::{DeleteRequest, PutRequest, WriteRequest};
use tonic::Status;

use crate::limits;

/// What each delta adds to a sequence key: a `-` and 20 digits.
const NUMBER_BYTES: usize = 21;
/// An index entry's prefix and its two separators.
const ENTRY_BYTES: usize = INDEXES.len() + 2;

/// Refuses a request that is past a limit or would change the server's own keys.
pub(crate) fn validate(request: &WriteRequest) -> Result<(), Status> {
    let mut screen = Screen::default();
    request.puts.iter().try_for_each(|put| screen.put(put))?;
    request.deletes.iter().try_for_each(Screen::delete)
}

/// Checks the operations of one request in turn.
#[derive(Default)]
pub(super) struct Screen {
    /// The [`expansion`] of the puts that have passed.
    expansion: usize,
}

impl Screen {
    pub(super) fn put(&mut self, put: &PutRequest) -> Result<(), Status> {
        writable(&put.key)?;
        at_most("deltas in a sequence put", put.sequence_key_delta.len(), limits::SEQUENCE_DELTAS)?;
        at_most("index entries on a record", put.secondary_indexes.len(), limits::INDEX_ENTRIES)?;
        for index in &put.secondary_indexes {
            at_most("bytes in an index name", index.index_name.len(), limits::KEY_BYTES)?;
            at_most("bytes in a secondary key", index.secondary_key.len(), limits::KEY_BYTES)?;
        }
        let expansion = self.expansion.saturating_add(put_expansion(put));
        let what = "bytes of index entries and sequence numbers in a request";
        at_most(what, expansion, limits::EXPANSION_BYTES)?;
        self.expansion = expansion;
        Ok(())
    }

    pub(super) fn delete(delete: &DeleteRequest) -> Result<(), Status> {
        not_internal(&delete.key)
    }
}

/// The bytes of index entries and sequence numbers that a request makes. They can be thousands of
/// times its own size, since each index entry repeats the whole escaped key of its record.
pub(crate) fn expansion(request: &WriteRequest) -> usize {
    request.puts.iter().map(put_expansion).fold(0, usize::saturating_add)
}

fn put_expansion(put: &PutRequest) -> usize {
    let numbers = NUMBER_BYTES * put.sequence_key_delta.len();
    if put.secondary_indexes.is_empty() {
        return numbers;
    }
    let repeated = ENTRY_BYTES + escape(&put.key).count() + numbers;
    (put.secondary_indexes.iter())
        .map(|index| repeated + index.index_name.len() + index.secondary_key.len())
        .fold(numbers, usize::saturating_add)
}

fn writable(key: &[u8]) -> Result<(), Status> {
    at_most("bytes in a key", key.len(), limits::KEY_BYTES)?;
    not_internal(key)
}

fn not_internal(key: &[u8]) -> Result<(), Status> {
    if is_internal(key) {
        return Err(Status::invalid_argument("keys under __oxia/ belong to the server"));
    }
    Ok(())
}

fn at_most(what: &str, count: usize, limit: usize) -> Result<(), Status> {
    if count > limit {
        return Err(Status::invalid_argument(format!("{count} {what}; the limit is {limit}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use oxeye_proto::messages::SecondaryIndex;
    use oxeye_proto::{internal, sequence};

    use super::*;

    #[test]
    fn the_expansion_is_the_size_of_the_entries_and_numbers_that_are_stored() {
        let index = SecondaryIndex { index_name: "name".into(), secondary_key: "a/b".into() };
        let put = PutRequest {
            key: "/q%".into(),
            sequence_key_delta: vec![1, 2],
            secondary_indexes: vec![index; 3],
            ..Default::default()
        };
        let key = sequence::next(&put.key, None, &put.sequence_key_delta).unwrap();
        let each =
            3 * internal::index_entry(b"name", b"a/b", &key).len() + key.len() - put.key.len();
        assert_eq!(expansion(&WriteRequest { puts: vec![put; 2], ..Default::default() }), 2 * each);
    }
}
