//! The response to a batch: whether it is this batch's, and each job's part of it.

use bytes::Bytes;
use oxeye_proto::fields::{self, Field, Outcome};
use oxeye_proto::messages::{Status, Version};
use prost::Message;

use super::job::{Operation, WriteJob};
use crate::cluster::Written;
use crate::requests::reply::Delivery;
use crate::session::Session;
use crate::transport::Address;
use crate::types::{Error, Result};

/// A `WriteResponse`, read in place.
pub(super) struct Response<'a> {
    message: &'a Bytes,
    /// The encoded outcomes, in the order of the writes.
    outcomes: Vec<&'a [u8]>,
    /// Whether a put in a group has failed.
    pub(super) refuses_a_member: bool,
    last_version: Option<&'a [u8]>,
    has_sequence: bool,
}

impl<'a> Response<'a> {
    /// Fails unless `message` answers exactly these jobs. After a failed request, v0.17.1 can let
    /// the next one's response out in its place.
    pub(super) fn to(jobs: &[WriteJob], message: &'a Bytes) -> Result<Self> {
        // The fields 1, 2 and 3 hold the outcomes of puts, deletes and range deletes.
        let writes = jobs.iter().map(WriteJob::len).sum();
        let mut by_kind = [Vec::with_capacity(writes), Vec::new(), Vec::new()];
        let sorted = fields::each(message, |number, field| {
            if let (1..=3, Field::Bytes(outcome)) = (number, field) {
                by_kind[number as usize - 1].push(outcome);
            }
            Ok(())
        });
        sorted.map_err(Error::protocol)?;
        let mismatch = || Error::protocol("it does not match the batch that was sent");
        let [mut puts, mut deletes, mut ranges] = by_kind.map(Vec::into_iter);
        let (outcomes, (refuses_a_member, last_version, has_sequence)) =
            (Vec::with_capacity(writes), Default::default());
        let mut response = Self { message, outcomes, refuses_a_member, last_version, has_sequence };
        for job in jobs.iter().flat_map(|job| std::iter::repeat_n(job, job.len())) {
            let encoded = match job.operation {
                Operation::Put { .. } | Operation::Puts(_) => puts.next(),
                Operation::Delete { .. } => deletes.next(),
                Operation::DeleteRange { .. } => ranges.next(),
            };
            let encoded = encoded.ok_or_else(mismatch)?;
            if let Some(last_stamp) = job.stamps().checked_sub(1) {
                puts.nth(last_stamp).ok_or_else(mismatch)?;
            }
            let outcome = Outcome::of_write(encoded).map_err(Error::protocol)?;
            let fits = match outcome.key {
                Some(key) => job.is_sequence() && key.starts_with(&job.key),
                None => !job.is_sequence() || outcome.version.is_none(),
            };
            if !fits {
                return Err(mismatch());
            }
            response.outcomes.push(encoded);
            response.refuses_a_member |= outcome.status != 0 && job.group().is_some();
            response.last_version = outcome.version.or(response.last_version);
            response.has_sequence |= outcome.key.is_some();
        }
        if puts.len() + deletes.len() + ranges.len() == 0 { Ok(response) } else { Err(mismatch()) }
    }

    /// Notes for subscriptions that events should follow.
    pub(super) fn note(&self, written: &mut Written) {
        let version = self.last_version.and_then(|version| Version::decode(version).ok());
        written.version_id = version.map(|version| version.version_id);
        written.sequences += u64::from(self.has_sequence);
    }

    /// Tells `session` which records it has gained and lost. No job may be a group.
    pub(super) fn note_records(&self, session: &Session, jobs: &[WriteJob]) {
        let outcomes = self.outcomes.iter().map(|encoded| Outcome::of_write(encoded));
        for (job, outcome) in jobs.iter().zip(outcomes.flatten()) {
            let version = outcome.version.and_then(|version| Version::decode(version).ok());
            match job.operation {
                _ if outcome.status != Status::Ok as i32 => {}
                Operation::DeleteRange { .. } => session.forget_records(),
                // A released claim is anybody's to delete.
                Operation::Put { ref value, .. }
                    if value.is_empty() && job.key.starts_with(b"/oxeye/") =>
                {
                    session.note_record(&job.key, None)
                }
                _ => session.note_record(outcome.key.unwrap_or(&job.key), version),
            }
        }
    }

    pub(super) fn answer(self, jobs: Vec<WriteJob>, shard: i64, address: &Address) {
        let (mut delivery, mut rest) =
            (Delivery::new(self.message.clone(), shard), &self.outcomes[..]);
        for job in jobs {
            let own = rest.split_off(..job.len()).expect("each write has its outcome");
            job.answer(own, &mut delivery, address);
        }
    }
}
