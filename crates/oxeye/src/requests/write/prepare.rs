//! Turns a request into a job, and hands that to its batcher at once or when there is room for it.

use bytes::Bytes;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::messages::{PutRequest, SecondaryIndex};

use super::job::{Operation, PutOptions, SessionChoice, WriteJob};
use super::{group, validate};
use crate::cluster::Target;
use crate::requests::batching::{Admission, Ticket};
use crate::requests::reply::Decode;
use crate::requests::request::Ephemeral;
use crate::requests::{Reply, Requests, request};
use crate::types::{Key, PutResult, Result};

/// A request that changes records.
pub(crate) trait Write {
    type Output: Decode;

    /// What metrics call it.
    const NAME: &str;

    /// Its job, and whether that may be sent.
    fn into_job(self) -> (WriteJob, Result<()>);
}

impl Requests {
    /// Fixes the place of `write` in the order, whether or not the reply is polled. Dropping that
    /// withdraws it if it has not left.
    #[inline]
    pub(crate) fn write<W: Write>(&self, write: W) -> Reply<W::Output> {
        match self.submit(write, true) {
            Ok((reply, None)) => reply,
            // The reply tells why a write was not admitted.
            Ok((reply, Some(admission))) => Reply::boxed(async {
                let _ = admission.wait().await;
                reply.await
            }),
            Err(error) => Reply::failed(error),
        }
    }

    /// The same, but it returns only when the write has its room, and that then goes ahead anyway.
    pub(crate) async fn send<W: Write>(&self, write: W) -> Result<Reply<W::Output>> {
        let (reply, admission) = self.submit(write, false)?;
        match admission {
            Some(admission) => match admission.wait().await {
                Ok(()) => Ok(reply),
                Err(error) => Err(reply.await.err().unwrap_or(error)),
            },
            None => Ok(reply),
        }
    }

    #[inline]
    fn submit<W: Write>(&self, write: W, withdrawable: bool) -> Result<Submitted<W::Output>> {
        let (writes, cluster) = (&self.writes, &self.writes.cluster);
        cluster.tasks.check_process()?;
        let (timer, (mut job, checked)) = (cluster.metrics.operation(W::NAME), write.into_job());
        if let Err(error) = checked {
            timer.finish(Some(&error));
            return Err(error.for_key(&job.key));
        }
        job.flags.withdrawable = withdrawable;
        let size = job.size();
        if job.is_simple(size)
            && let Some(room) = writes.try_admit_in_order(&mut job.ticket, size)
        {
            let slot = group::join(writes, (&job, size), room, timer);
            let slot = slot.map_err(|error| error.for_key(&job.key))?;
            return Ok((Reply::queued(job.key, slot), None));
        }
        let reply = Reply::queued(job.key.clone(), job.open_reply(timer));
        Ok((reply, writes.submit(job, size)))
    }
}

/// A write's reply, and its place among those that wait for room.
type Submitted<T> = (Reply<T>, Option<Admission<WriteJob>>);

impl request::Put {
    /// Fails as the put would if it breaks a rule or a limit that holds on every server.
    pub(crate) fn check(self) -> Result<()> {
        let (job, checked) = self.into_job();
        checked.map_err(|error| error.for_key(&job.key))
    }
}

impl Write for request::Put {
    type Output = PutResult;

    const NAME: &str = "put";

    #[inline]
    fn into_job(self) -> (WriteJob, Result<()>) {
        let options = match &self {
            // Most puts are such, and allocate nothing.
            Self {
                target: Target::Auto | Target::Shard(_),
                if_version: None,
                ephemeral: Ephemeral::No,
                sequence: None,
                indexes,
                override_version_id: None,
                override_modifications: None,
                key: _,
                value: _,
                repeatable: _,
            } if indexes.is_empty() => None,
            _ => Some(put_options(&self)),
        };
        let Self { key, value, target, repeatable, .. } = self;
        let checked = validate::put(&key, &value, options.as_deref());
        let put = Operation::Put { value, options };
        (WriteJob::new(ticket(&target, &key), key, put, repeatable), checked)
    }
}

fn put_options(put: &request::Put) -> Box<PutOptions> {
    let entry = |(name, key): &(Key, Key)| SecondaryIndex {
        index_name: name.clone().into(),
        secondary_key: key.clone().into(),
    };
    let request = PutRequest {
        expected_version_id: put.if_version,
        partition_key: partition_key(&put.target),
        sequence_key_delta: put.sequence.clone().unwrap_or_default(),
        secondary_indexes: put.indexes.iter().map(entry).collect(),
        override_version_id: put.override_version_id,
        override_modifications_count: put.override_modifications,
        ..PutRequest::default()
    };
    let owner = match &put.ephemeral {
        Ephemeral::No => SessionChoice::Nobody,
        Ephemeral::Current => SessionChoice::Current(None),
        Ephemeral::In(session) => SessionChoice::Given(session.clone()),
    };
    let sequence = put.sequence.is_some();
    let mut options = Box::new(PutOptions { request, sequence, owner, ..PutOptions::default() });
    options.expansion = validate::expansion(&put.key, &options);
    options
}

impl Write for request::Delete {
    type Output = bool;

    const NAME: &str = "delete";

    fn into_job(self) -> (WriteJob, Result<()>) {
        let Self { key, target, if_version: expected, repeatable } = self;
        let partition_key = partition_key(&target).map(Box::new);
        let delete = Operation::Delete { expected, partition_key };
        let job = WriteJob::new(ticket(&target, &key), key, delete, repeatable);
        let checked = validate::delete(&job.key, job.size());
        (job, checked)
    }
}

impl Write for request::DeleteRange {
    type Output = ();

    const NAME: &str = "delete_range";

    fn into_job(self) -> (WriteJob, Result<()>) {
        let Self { start, end, target, repeatable } = self;
        let checked = validate::delete_range(&start, &end);
        let delete = Operation::DeleteRange { end };
        (WriteJob::new(Ticket::new(&target, || HashRange::ALL), start, delete, repeatable), checked)
    }
}

#[inline]
fn ticket(target: &Target, key: &Key) -> Ticket {
    Ticket::new(target, || HashRange::point(key_hash(key)))
}

fn partition_key(target: &Target) -> Option<Bytes> {
    if let Target::PartitionKey(key) = target { Some(key.clone().into()) } else { None }
}
