//! The builders of writes.

use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::messages::SecondaryIndex;

use super::job::{Joint, Operation, Owner, PutOptions, WriteJob};
use super::{submit, validate};
use crate::lane::{Job, Target, Ticket};
use crate::reply::{Receiver, Responder};
use crate::{Client, Error, Key, PutResult, Reply, Result, Session, Value};

/// The expected version that means "no record".
const ABSENT: i64 = -1;

/// What all three builders hold.
#[derive(Debug)]
struct Common {
    client: Client,
    key: Key,
    /// Boxed because it is rarely set, and builders are moved about.
    target: Option<Box<Target>>,
    repeatable: bool,
}

impl Common {
    fn new(client: Client, key: Key) -> Self {
        Self { client, key, target: None, repeatable: false }
    }

    fn partition_key(&self) -> Option<Bytes> {
        match self.target.as_deref() {
            Some(Target::Partition(key)) => Some(key.clone().into()),
            _ => None,
        }
    }

    #[inline]
    fn responder(&self, name: &'static str) -> (Responder, Receiver) {
        Responder::new(self.client.context().metrics.operation(name))
    }

    #[inline]
    fn into_job(self, operation: Operation) -> (Client, WriteJob) {
        let target = self.target.as_deref().unwrap_or(&Target::Implied);
        let ticket = Ticket::new(target, || match operation {
            Operation::DeleteRange { .. } => HashRange::ALL,
            _ => HashRange::point(key_hash(&self.key)),
        });
        (self.client, WriteJob::new(ticket, self.key, operation, self.repeatable))
    }
}

type Prepared = (Client, WriteJob, Receiver);

/// Fails a job that may not be sent.
#[cold]
fn refuse(mut job: WriteJob, error: Error) -> Error {
    job.fail(error.clone());
    error.for_key(&job.key)
}

macro_rules! write_builder {
    ($name:ident -> $output:ty) => {
        impl $name {
            pub(crate) fn client(&self) -> &Client {
                &self.common.client
            }

            /// Picks the shard by this key instead. Records with one partition key share a shard,
            /// and must be read and deleted with it too.
            pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
                self.common.target = Some(Box::new(Target::Partition(key.into())));
                self
            }

            /// Goes to this shard, whatever the key, and replaces a partition key. It fails if the
            /// shard has been split.
            pub fn shard(mut self, id: i64) -> Self {
                self.common.target = Some(Box::new(Target::Shard(id)));
                self
            }

            /// Allows the client to send the write again when it cannot tell whether it was
            /// applied. It may then take effect twice, and one of those times after
            /// newer writes. Without this, the caller gets
            /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
            pub fn repeatable(mut self) -> Self {
                self.common.repeatable = true;
                self
            }

            /// Fixes the write's place in its shard's order, waits for room, and returns the future
            /// of its reply. The write goes ahead even if that is dropped. An error here means that
            /// nothing was sent. Dropping this future withdraws a write that has no room yet.
            pub async fn send(self) -> Result<Reply<$output>> {
                let (client, mut job, receiver) = self.prepare()?;
                job.withdrawable = false;
                submit::send(client, job, receiver).await
            }
        }

        impl IntoFuture for $name {
            type Output = Result<$output>;
            type IntoFuture = Reply<$output>;

            #[inline]
            fn into_future(self) -> Reply<$output> {
                match self.prepare() {
                    Ok((client, job, receiver)) => submit::submit(client, job, receiver),
                    Err(error) => Reply::failed(error),
                }
            }
        }
    };
}

write_builder!(Put -> PutResult);
write_builder!(Delete -> bool);
write_builder!(DeleteRange -> ());

/// A put, from [`Client::put`]. Await it, or [`send`](Self::send) it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// // Both are on their way before either is answered, and they apply in this order.
/// let first = client.put("/jobs", "a").partition_key("jobs").sequence([1]).send().await?;
/// let second = client.put("/jobs", "b").partition_key("jobs").sequence([1]).send().await?;
/// assert_eq!(first.await?.key, "/jobs-00000000000000000001");
/// assert_eq!(second.await?.key, "/jobs-00000000000000000002");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a write does nothing until it is awaited or sent"]
pub struct Put {
    common: Common,
    value: Value,
    options: Option<Box<PutOptions>>,
}

impl Put {
    #[inline]
    pub(crate) fn new(client: Client, key: Key, value: Value) -> Self {
        Self { common: Common::new(client, key), value, options: None }
    }

    fn with(mut self, set: impl FnOnce(&mut PutOptions)) -> Self {
        set(self.options.get_or_insert_default());
        self
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) if the record exists.
    pub fn if_absent(self) -> Self {
        self.if_version(ABSENT)
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) unless the record has this version id.
    pub fn if_version(self, id: i64) -> Self {
        self.with(|options| options.request.expected_version_id = Some(id))
    }

    /// Ties the record to this client's session on its shard, which is started if there is none.
    /// The record goes when the client closes or the session is lost.
    ///
    /// Under the natural key order, Oxia would keep a record whose key starts with a letter, a
    /// digit or one of `_~=:@`. Such a put fails there with
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn ephemeral(self) -> Self {
        self.with(|options| options.owner = Owner::Current(None))
    }

    /// Ties the record to this very session. If that has ended, the put fails with
    /// [`SessionLost`](crate::ErrorKind::SessionLost) instead of starting another.
    pub fn ephemeral_in(self, session: &Session) -> Self {
        self.with(|options| options.owner = Owner::Given(session.clone()))
    }

    /// Makes the key a prefix, to which the server appends one number for each delta: the same
    /// number of the sequence's highest key, plus the delta. It needs a partition key, a first
    /// delta above zero, and from 1 to 32 deltas.
    pub fn sequence(self, deltas: impl IntoIterator<Item = u64>) -> Self {
        self.with(|options| {
            options.request.sequence_key_delta = deltas.into_iter().collect();
            options.sequence = true;
        })
    }

    /// Enters the record into the index `name` under `key`. It may be called again, for the same
    /// index too, up to 1,024 times. The next put of the record replaces all its entries.
    pub fn index(self, name: impl Into<Key>, key: impl Into<Key>) -> Self {
        let entry =
            SecondaryIndex { index_name: name.into().into(), secondary_key: key.into().into() };
        self.with(|options| options.request.secondary_indexes.push(entry))
    }

    /// Stores this version id and modification count instead of the next ones, as a migration
    /// might. The shard's counter stays as it is, so its ids can then repeat.
    pub fn override_version(self, id: i64, modifications: i64) -> Self {
        self.with(|options| {
            options.request.override_version_id = Some(id);
            options.request.override_modifications_count = Some(modifications);
        })
    }

    /// Stores this modification count instead of the next one, as a restore does. The version id
    /// is the shard's next.
    pub fn override_modifications(self, count: i64) -> Self {
        self.with(|options| options.request.override_modifications_count = Some(count))
    }

    /// Fails as the put would if it breaks a rule or a limit that holds on every server. It sends
    /// nothing.
    pub fn check(mut self) -> Result<()> {
        self.complete().map_err(|error| error.for_key(&self.common.key))
    }

    /// Fills in what follows from the options, and validates the result.
    #[inline]
    fn complete(&mut self) -> Result<()> {
        if let Some(partition_key) = self.common.partition_key() {
            self.options.get_or_insert_default().request.partition_key = Some(partition_key);
        }
        let (key, size) = (&self.common.key, self.common.key.len() + self.value.len());
        let Some(options) = &mut self.options else { return validate::put(key, size, None) };
        if options.sequence && options.deltas().is_empty() {
            return Err(Error::invalid("a sequence put needs at least one delta"));
        }
        options.expansion = validate::expansion(key, options);
        validate::put(key, size + options.size(), Some((&options.request, options.is_ephemeral())))
    }

    #[inline]
    fn prepare(mut self) -> Result<Prepared> {
        let checked = self.complete();
        let (reply, receiver) = self.common.responder("put");
        let put = Operation::Put { value: self.value, options: self.options, reply: Some(reply) };
        let (client, job) = self.common.into_job(put);
        match checked {
            Ok(()) => Ok((client, job, receiver)),
            Err(error) => Err(refuse(job, error)),
        }
    }
}

/// A delete, from [`Client::delete`]. Await it, or [`send`](Self::send) it.
#[derive(Debug)]
#[must_use = "a write does nothing until it is awaited or sent"]
pub struct Delete {
    common: Common,
    expected: Option<i64>,
}

impl Delete {
    pub(crate) fn new(client: Client, key: Key) -> Self {
        Self { common: Common::new(client, key), expected: None }
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) unless the record exists and has this
    /// version id.
    pub fn if_version(mut self, id: i64) -> Self {
        self.expected = Some(id);
        self
    }

    fn prepare(self) -> Result<Prepared> {
        let (reply, receiver) = self.common.responder("delete");
        let (expected, partition_key) = (self.expected, self.common.partition_key().map(Box::new));
        let delete = Operation::Delete { expected, partition_key, reply: Some(reply) };
        let (client, job) = self.common.into_job(delete);
        match validate::delete(&job.key, job.size()) {
            Ok(()) => Ok((client, job, receiver)),
            Err(error) => Err(refuse(job, error)),
        }
    }
}

/// A range delete, from [`Client::delete_range`]. Await it, or [`send`](Self::send) it.
///
/// If some shards apply it and others fail, the error is
/// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
#[derive(Debug)]
#[must_use = "a write does nothing until it is awaited or sent"]
pub struct DeleteRange {
    common: Common,
    end: Key,
}

impl DeleteRange {
    pub(crate) fn new(client: Client, start: Key, end: Key) -> Self {
        Self { common: Common::new(client, start), end }
    }

    fn prepare(self) -> Result<Prepared> {
        let checked = validate::delete_range(&self.common.key, &self.end);
        let (reply, receiver) = self.common.responder("delete_range");
        let reply = Some(Arc::new(Joint::new(reply)));
        let (client, job) = self.common.into_job(Operation::DeleteRange { end: self.end, reply });
        match checked {
            Ok(()) => Ok((client, job, receiver)),
            Err(error) => Err(refuse(job, error)),
        }
    }
}
