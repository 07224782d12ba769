//! Turns a request into a job, and hands that to its batcher at once or when there is room for it.

use bytes::Bytes;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::messages::{PutRequest, SecondaryIndex};

use super::job::{Flags, Operation, PutOptions, SessionChoice, WriteJob};
use super::validate;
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

    /// Sends it in a group, if it can go in one.
    fn try_join(&mut self, _: &Requests, _withdrawable: bool) -> Option<Reply<Self::Output>> {
        None
    }
}

impl Requests {
    /// Fixes the place of `write` in the order, whether or not the reply is polled. Dropping that
    /// withdraws it if it has not left.
    #[inline]
    pub(crate) fn write<W: Write>(&self, mut write: W) -> Reply<W::Output> {
        if let Some(reply) = write.try_join(self, true) {
            return reply;
        }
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
    pub(crate) async fn send<W: Write>(&self, mut write: W) -> Result<Reply<W::Output>> {
        if let Some(reply) = write.try_join(self, false) {
            return Ok(reply);
        }
        let (reply, admission) = self.submit(write, false)?;
        match admission {
            Some(admission) => match admission.wait().await {
                Ok(()) => Ok(reply),
                Err(error) => Err(reply.await.err().unwrap_or(error)),
            },
            None => Ok(reply),
        }
    }

    fn submit<W: Write>(&self, write: W, withdrawable: bool) -> Result<Submitted<W::Output>> {
        let (writes, cluster) = (&self.writes, &self.writes.cluster);
        cluster.tasks.check_process()?;
        let (timer, (mut job, checked)) = (cluster.metrics.operation(W::NAME), write.into_job());
        if let Err(error) = checked {
            timer.finish(Some(&error));
            return Err(error.for_key(&job.key));
        }
        job.flags.withdrawable = withdrawable;
        let (size, reply) = (job.size(), Reply::queued(job.key.clone(), job.open_reply(timer)));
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

    #[inline]
    pub(super) fn ticket(&self) -> Ticket {
        ticket(&self.target, &self.key).only_on(self.only_on)
    }

    #[inline]
    pub(super) fn flags(&self) -> Flags {
        Flags { may_create: self.if_version < Some(0), ..flags(self.repeatable) }
    }

    /// Most puts have none, and allocate nothing.
    #[inline]
    pub(super) fn has_options(&self) -> bool {
        !matches!(self, Self {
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
            only_on: _,
        } if indexes.is_empty())
    }

    /// The fields besides key and value.
    pub(super) fn wire_options(&self) -> PutRequest {
        let entry = |(name, key): &(Key, Key)| SecondaryIndex {
            index_name: name.clone().into(),
            secondary_key: key.clone().into(),
        };
        PutRequest {
            expected_version_id: self.if_version,
            partition_key: partition_key(&self.target),
            sequence_key_delta: self.sequence.clone().unwrap_or_default(),
            secondary_indexes: self.indexes.iter().map(entry).collect(),
            override_version_id: self.override_version_id,
            override_modifications_count: self.override_modifications,
            ..PutRequest::default()
        }
    }
}

impl Write for request::Put {
    type Output = PutResult;

    const NAME: &str = "put";

    fn into_job(self) -> (WriteJob, Result<()>) {
        let (options, flags) = (self.has_options().then(|| put_options(&self)), self.flags());
        let (ticket, Self { key, value, .. }) = (self.ticket(), self);
        let checked = validate::put(&key, &value, options.as_deref());
        (WriteJob::new(ticket, key, Operation::Put { value, options }, flags), checked)
    }

    #[inline]
    fn try_join(&mut self, requests: &Requests, withdrawable: bool) -> Option<Reply<PutResult>> {
        requests.writes.cluster.tasks.check_process().ok()?;
        Some(match self.join(&requests.writes, withdrawable)? {
            Ok(slot) => Reply::queued(std::mem::take(&mut self.key), slot),
            Err(error) => Reply::failed(error.for_key(&self.key)),
        })
    }
}

fn put_options(put: &request::Put) -> Box<PutOptions> {
    let owner = match &put.ephemeral {
        Ephemeral::No => SessionChoice::Nobody,
        Ephemeral::Current => SessionChoice::Current(None),
        Ephemeral::In(session) => SessionChoice::Given(session.clone()),
    };
    let (request, sequence) = (put.wire_options(), put.sequence.is_some());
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
        let job = WriteJob::new(ticket(&target, &key), key, delete, flags(repeatable));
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
        let ticket = Ticket::new(&target, || HashRange::ALL);
        (WriteJob::new(ticket, start, Operation::DeleteRange { end }, flags(repeatable)), checked)
    }
}

#[inline]
fn flags(repeatable: bool) -> Flags {
    Flags { repeatable, ..Flags::default() }
}

#[inline]
fn ticket(target: &Target, key: &Key) -> Ticket {
    Ticket::new(target, || HashRange::point(key_hash(key)))
}

fn partition_key(target: &Target) -> Option<Bytes> {
    if let Target::PartitionKey(key) = target { Some(key.clone().into()) } else { None }
}
