//! The builder of updates.

use std::pin::Pin;

use crate::api::Client;
use crate::cluster::Target;
use crate::recipes::{Fence, UpdateRequest};
use crate::types::{Key, Record, Result, Value, impl_debug};

type Change<'a> = Box<dyn FnMut(Option<&Record>) -> Result<Option<Value>> + Send + 'a>;

impl Client {
    /// Reads a record, and writes what `change` makes of it unless another write came in between.
    /// Then it starts again, so `change` may run several times. It returns the new record.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// let hosts = client.update("/hosts", |old| match old {
    ///     Some(old) => [&old.value[..], b",birch"].concat(),
    ///     None => b"birch".to_vec(),
    /// });
    /// assert_eq!(hosts.await?.value, "birch");
    /// # Ok(()) }
    /// ```
    pub fn update<'a, V: Into<Value>>(
        &self,
        key: impl Into<Key>,
        mut change: impl FnMut(Option<&Record>) -> V + Send + 'a,
    ) -> Update<'a, Record> {
        self.try_update(key, move |old| Ok(Some(change(old).into()))).giving(Ok)
    }

    /// Like [`update`](Self::update), but nothing is written if `change` gives `None` or an error.
    /// It returns the record as it then is.
    pub fn try_update<'a>(
        &self,
        key: impl Into<Key>,
        change: impl FnMut(Option<&Record>) -> Result<Option<Value>> + Send + 'a,
    ) -> Update<'a, Option<Record>> {
        let request = UpdateRequest { key: key.into(), ..UpdateRequest::default() };
        Update { client: self.clone(), request, change: Box::new(change), finish: Box::new(Ok) }
    }
}

/// A read, a change and a conditional write, from [`Client::update`]. Await it.
///
/// Conflicts are retried with jitter, for up to the request timeout. If the write's reply is lost,
/// the record is read again: it shows whether the write applied unless it has been deleted or
/// overwritten again by then, or never existed. Only then, or if the outage lasts for the request
/// timeout, is the error [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown). The change never
/// applies twice.
///
/// The write has a random [version id](crate::Version::id), by which it is recognised and which a
/// split leaves alone. To order a record's versions, compare their modification counts. An
/// ephemeral record is refused.
#[must_use = "an update does nothing until it is awaited"]
pub struct Update<'a, T> {
    pub(super) client: Client,
    request: UpdateRequest,
    change: Change<'a>,
    finish: Box<dyn FnOnce(Option<Record>) -> Result<T> + Send + 'a>,
}

impl<'a> Update<'a, Option<Record>> {
    /// For a change that always gives a value.
    pub(super) fn giving<T>(
        self,
        convert: impl FnOnce(Record) -> Result<T> + Send + 'a,
    ) -> Update<'a, T> {
        let Self { client, request, change, .. } = self;
        let finish = |written: Option<Record>| convert(written.expect("the change gave a value"));
        Update { client, request, change, finish: Box::new(finish) }
    }
}

impl<T> Update<'_, T> {
    /// Reads and writes the record with this partition key.
    pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
        self.request.target = Target::PartitionKey(key.into());
        self
    }

    /// Enters the record into an index, as [`Put::index`](crate::Put::index) does. Like a put, an
    /// update replaces all the record's entries.
    pub fn index(mut self, name: impl Into<Key>, key: impl Into<Key>) -> Self {
        self.request.indexes.push((name.into(), key.into()));
        self
    }

    /// Writes only while the lock or the lead of `fence` is held, and otherwise fails with
    /// [`LockLost`](crate::ErrorKind::LockLost).
    pub fn fenced(mut self, fence: Fence) -> Self {
        self.request.fence = Some(fence);
        self
    }
}

impl<'a, T: 'a> IntoFuture for Update<'a, T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, request, change, finish } = self;
        Box::pin(async move { finish(client.parts().recipes.update(request, change).await?) })
    }
}

impl_debug!(Update<'a, T>, it => key: it.request.key);
