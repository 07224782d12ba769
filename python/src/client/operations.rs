//! The methods of a client, for both faces.

use futures_util::TryFutureExt;
use oxeye::ErrorKind;
use pyo3::prelude::*;

use super::connection::Connection;
use super::session::BaseSession;
use super::{Delete, Put, bulk, requests};
use crate::bridge::{Face, Outcome, Owned};
use crate::convert::arguments::{self, Argument, callable, flag, integer};
use crate::convert::{Failure, Keywords, Result, ToPython, shown};
use crate::recipes::{
    self, BaseCounter, BaseElection, BaseLockGuard, BaseMirror, BaseQueue, BaseRegistration,
};
use crate::streams::{BaseNotifications, BaseStream, BaseSubscription};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Client")]
pub(crate) struct BaseClient(pub(super) Owned<Connection>);

impl BaseClient {
    #[inline]
    fn client(&self) -> Result<&oxeye::Client> {
        self.0.get()?.client()
    }

    /// A builder starts only when it is awaited, as a coroutine does.
    #[inline]
    fn send<'py, T: ToPython>(
        &self,
        py: Python<'py>,
        request: impl IntoFuture<Output = oxeye::Result<T>, IntoFuture: Send> + Send + 'static,
    ) -> Outcome<'py> {
        self.0.run(py, |_, _| async { Ok(request.await?) })
    }

    /// Like `send`, for a result that is to be closed.
    fn open<'py, T, R: ToPython>(
        &self,
        py: Python<'py>,
        request: impl IntoFuture<Output = oxeye::Result<T>, IntoFuture: Send> + Send + 'static,
        wrap: impl FnOnce(&Face, T) -> R + Send + 'static,
    ) -> Outcome<'py> {
        self.0.open(py, |_, face| async move { Ok(wrap(&face, request.await?)) })
    }

    fn follow<'py>(&self, what: (oxeye::Key, bool), parse: &Argument<'py>) -> Outcome<'py> {
        let (py, client, parse) = (parse.py(), self.client()?.clone(), callable(parse, "parse")?);
        self.0.open(py, |_, face| recipes::watch(face, client, what, parse))
    }

    /// A blocking scan opens now. An asyncio one does so at its first row, so `async for` takes it.
    fn scan<'py, T: oxeye::Row + ToPython>(
        &self,
        py: Python<'py>,
        scan: oxeye::Scan<T>,
    ) -> Outcome<'py> {
        match self.0.face().is_async() {
            true => {
                scan.check().map_err(Failure::from)?;
                let rows = async { scan.await }.try_flatten_stream();
                BaseStream::rows(self.0.face(), rows).to_python(py)
            }
            false => self.open(py, scan, BaseStream::rows),
        }
    }
}

#[pymethods]
impl BaseClient {
    /// Creates or overwrites a record, and returns a `PutResult`.
    ///
    /// Options: `if_absent` and `if_version`, which raise `ConflictError`; `ephemeral`, as True or a
    /// session; `sequence`, the deltas of the numbers that the server appends to the key; `indexes`,
    /// from index names to secondary keys; `repeatable`, to send it again rather than raise
    /// `OutcomeUnknownError`; `override_version_id`, `override_modifications`; `partition_key` or
    /// `shard`.
    #[pyo3(signature = (key, value, **options))]
    fn put<'py>(
        &self,
        key: &Argument<'py>,
        value: &Argument<'py>,
        options: Option<&Keywords<'py>>,
    ) -> Outcome<'py> {
        self.send(key.py(), self.client()?.execute(Put::new(key, value, options)?.0))
    }

    /// Reads a `Record`, or None if there is none.
    ///
    /// Options: `comparison`, as "floor", "ceiling", "lower" or "higher" for the nearest key;
    /// `index`, to take the key as a secondary key of it; `without_value`; `partition_key` or `shard`.
    #[pyo3(signature = (key, **options))]
    fn get<'py>(&self, key: &Argument<'py>, options: Option<&Keywords<'py>>) -> Outcome<'py> {
        let mut get = requests::get("get", options)?;
        get.key = arguments::key(key, "key")?;
        self.send(key.py(), self.client()?.execute(get))
    }

    /// Deletes a record, and says whether there was one.
    ///
    /// Options: `if_version`, `repeatable`, and `partition_key` or `shard`, as for `put`.
    #[pyo3(signature = (key, **options))]
    fn delete<'py>(&self, key: &Argument<'py>, options: Option<&Keywords<'py>>) -> Outcome<'py> {
        self.send(key.py(), self.client()?.execute(Delete::new(key, options)?.0))
    }

    /// Deletes the records from `start` up to but not including `end`, in the namespace's key order.
    /// It is atomic on each shard, but not across shards.
    ///
    /// Options: `repeatable`, and `partition_key` or `shard`.
    #[pyo3(signature = (start, end, **options))]
    fn delete_range<'py>(
        &self,
        start: &Argument<'py>,
        end: &Argument<'py>,
        options: Option<&Keywords<'py>>,
    ) -> Outcome<'py> {
        self.send(start.py(), self.client()?.execute(requests::delete_range(start, end, options)?))
    }

    /// Deletes every record whose key starts with `prefix`, at any depth, and says how many.
    fn delete_prefix<'py>(&self, prefix: &Argument<'py>) -> Outcome<'py> {
        let (py, client) = (prefix.py(), self.client()?.clone());
        let prefix = arguments::key(prefix, "prefix")?;
        self.send(py, async move { client.delete_prefix(prefix).await })
    }

    /// Reads a record, and writes what `change` makes of it, or of None. After a conflict it calls
    /// `change` again. It returns the new `Record`; an exception from `change` writes nothing.
    ///
    /// Options: `partition_key`; `indexes`; `fence`, a guard or a leadership that must still be held.
    #[pyo3(signature = (key, change, **options))]
    fn update<'py>(
        &self,
        key: &Argument<'py>,
        change: &Argument<'py>,
        options: Option<&Keywords<'py>>,
    ) -> Outcome<'py> {
        let update = recipes::update(self.client()?.clone(), (key, change), options, false)?;
        self.0.run(key.py(), |_, _| update)
    }

    /// Like `update`, but nothing is written if `change` returns None. It returns the record as it
    /// then is, or None.
    #[pyo3(signature = (key, change, **options))]
    fn try_update<'py>(
        &self,
        key: &Argument<'py>,
        change: &Argument<'py>,
        options: Option<&Keywords<'py>>,
    ) -> Outcome<'py> {
        let update = recipes::update(self.client()?.clone(), (key, change), options, true)?;
        self.0.run(key.py(), |_, _| update)
    }

    /// Reads many keys in batches, with the options of `get`, and returns a result for each, in
    /// order. If any fails, it raises `BulkError`, which has them all.
    #[pyo3(signature = (keys, **options))]
    fn get_many<'py>(&self, keys: &Argument<'py>, options: Option<&Keywords<'py>>) -> Outcome<'py> {
        let (client, gets) = (self.client()?.clone(), requests::gets(keys, options)?);
        self.0.run(keys.py(), |_, _| bulk::all(client, gets))
    }

    /// Like `get_many`, for puts, which take effect in this order on each shard.
    ///
    /// `items` is a mapping or has pairs of key and value, for which the options of `put` hold. An
    /// item with options of its own is an `oxeye.Put`.
    #[pyo3(signature = (items, **options))]
    fn put_many<'py>(
        &self,
        items: &Argument<'py>,
        options: Option<&Keywords<'py>>,
    ) -> Outcome<'py> {
        let (client, puts) = (self.client()?.clone(), requests::puts(items, options)?);
        self.0.run(items.py(), |_, _| bulk::all(client, puts))
    }

    /// Like `get_many`, for deletes. An item with options of its own is an `oxeye.Delete`.
    #[pyo3(signature = (keys, **options))]
    fn delete_many<'py>(
        &self,
        keys: &Argument<'py>,
        options: Option<&Keywords<'py>>,
    ) -> Outcome<'py> {
        let (client, deletes) = (self.client()?.clone(), requests::deletes(keys, options)?);
        self.0.run(keys.py(), |_, _| bulk::all(client, deletes))
    }

    /// Iterates over records, in the namespace's key order and in bounded memory.
    ///
    /// Options: `prefix`, at any depth, or `children` of a key; `start` and `end`; `index`, to select
    /// by its secondary keys, and `secondary_key` for one of them; `atomic`, for one snapshot of each
    /// shard; `include_internal_keys`; `partition_key` or `shard`.
    #[pyo3(signature = (**options))]
    fn range_scan<'py>(&self, py: Python<'py>, options: Option<&Keywords<'py>>) -> Outcome<'py> {
        let client = self.client()?;
        self.scan(py, requests::scan("range_scan", options, |scan| client.execute(scan))?)
    }

    /// Iterates over keys, with the options of `range_scan`.
    #[pyo3(signature = (**options))]
    fn list<'py>(&self, py: Python<'py>, options: Option<&Keywords<'py>>) -> Outcome<'py> {
        let client = self.client()?;
        let execute = |scan| client.execute(oxeye::request::List(scan));
        self.scan(py, requests::scan("list", options, execute)?)
    }

    /// Subscribes to the changes of records. It returns once that is live on every shard.
    ///
    /// Options: `prefix`; `start` and `end`; `partition_key` or `shard`; `resume`, a cursor.
    #[pyo3(signature = (**options))]
    fn notifications<'py>(&self, py: Python<'py>, options: Option<&Keywords<'py>>) -> Outcome<'py> {
        self.open(py, self.client()?.execute(requests::subscribe(options)?), BaseNotifications::new)
    }

    /// Subscribes to the highest key of the sequence with this prefix and partition key.
    #[pyo3(signature = (prefix, *, partition_key))]
    fn sequence_updates<'py>(
        &self,
        prefix: &Argument<'py>,
        partition_key: &Argument<'py>,
    ) -> Outcome<'py> {
        let partition = arguments::key(partition_key, "partition_key")?;
        let updates = self.client()?.sequence_updates(arguments::key(prefix, "prefix")?, partition);
        self.open(prefix.py(), updates, BaseSubscription::new)
    }

    /// Subscribes to the shards: the present list first, then a new one after each change.
    fn shard_updates<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseSubscription::new(self.0.face(), it.client()?.shard_updates())))
    }

    /// The namespace's shards, by rising hash. There are none until a lazy client has connected.
    fn shards<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.client()?.shards()))
    }

    /// The health of the subscription that keeps the shards current.
    fn assignments_health<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.client()?.assignments_health()))
    }

    /// The order of the namespace's keys: "hierarchical" or "natural".
    fn key_order<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        let client = self.client()?.clone();
        self.send(py, async move { client.key_order().await })
    }

    /// The session that owns this client's ephemeral records with this partition key, or with this
    /// key and none. It is started if there is none.
    fn session<'py>(&self, key: &Argument<'py>) -> Outcome<'py> {
        let (py, client, key) = (key.py(), self.client()?.clone(), arguments::key(key, "key")?);
        self.0
            .run(py, |_, face| async move { Ok(BaseSession(face.own(client.session(key).await?))) })
    }

    /// Announces each session that this client loses from now on.
    fn session_losses<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseStream::new(self.0.face(), it.client()?.session_losses())))
    }

    /// Keeps a local copy of every record whose key starts with `prefix`. It returns once that is
    /// whole. Past `max_bytes`, 1 GiB by default, the mirror ends with `TooLargeError`.
    #[pyo3(signature = (prefix, *, max_bytes=None))]
    fn mirror<'py>(
        &self,
        prefix: &Argument<'py>,
        max_bytes: Option<&Argument<'py>>,
    ) -> Outcome<'py> {
        let (py, prefix) = (prefix.py(), arguments::key(prefix, "prefix")?);
        let mut mirror = self.client()?.mirror(prefix.clone());
        if let Some(bytes) = max_bytes {
            mirror = mirror.max_bytes(integer(bytes, "max_bytes")?);
        }
        self.open(py, mirror, |face, mirror| BaseMirror::new(face, mirror, prefix))
    }

    /// Waits for the lock with this name, through outages too, and returns its guard. Waiters are
    /// served in order. After `timeout` it raises `TimeoutError`. A lock is not reentrant.
    #[pyo3(signature = (name, *, timeout=None))]
    fn lock<'py>(&self, name: &Argument<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        let lock = self.client()?.lock(arguments::key(name, "name")?);
        let lock = arguments::timeout(timeout)?.into_iter().fold(lock, oxeye::Lock::timeout);
        self.open(name.py(), lock, BaseLockGuard::new)
    }

    /// Takes the lock with this name, or returns None if somebody holds it or waits for it.
    fn try_lock<'py>(&self, name: &Argument<'py>) -> Outcome<'py> {
        let (py, client, name) = (name.py(), self.client()?.clone(), arguments::key(name, "name")?);
        self.0.run(py, |_, face| async move {
            Ok(client.try_lock(name).await?.map(|guard| BaseLockGuard::new(&face, guard)))
        })
    }

    /// The election with this name.
    fn election<'py>(&self, name: &Argument<'py>) -> Outcome<'py> {
        let (py, name) = (name.py(), arguments::key(name, "name")?);
        self.0.read(py, |it| Ok(BaseElection::new(self.0.face(), it.client()?, name)))
    }

    /// Puts an ephemeral record, and keeps it there for as long as its `Registration` lasts. With
    /// `if_absent`, a record that has the key already raises `ConflictError`.
    #[pyo3(signature = (key, value, *, if_absent=None))]
    fn register<'py>(
        &self,
        key: &Argument<'py>,
        value: &Argument<'py>,
        if_absent: Option<&Argument<'py>>,
    ) -> Outcome<'py> {
        let (py, client, key) = (key.py(), self.client()?.clone(), arguments::key(key, "key")?);
        let value = arguments::value(value, "value")?;
        let if_absent = if_absent.map_or(Ok(false), |it| flag(it, "if_absent"))?;
        self.0.open(py, |_, face| async move {
            let registration = match if_absent {
                true => client.register_if_absent(key.clone(), value).await?,
                false => client.register(key.clone(), value).await?,
            };
            Ok(BaseRegistration::new(&face, registration, key))
        })
    }

    /// The work queue with this name. A job that has been taken `max_attempts` times becomes a dead
    /// letter. The default is 10, and 0 is no limit.
    #[pyo3(signature = (name, *, max_attempts=None))]
    fn queue<'py>(
        &self,
        name: &Argument<'py>,
        max_attempts: Option<&Argument<'py>>,
    ) -> Outcome<'py> {
        let (py, name) = (name.py(), arguments::key(name, "name")?);
        let limit = max_attempts.map(|it| integer(it, "max_attempts")).transpose()?;
        self.0.read(py, |it| {
            let queue =
                limit.into_iter().fold(it.client()?.queue(&name), oxeye::Queue::max_attempts);
            Ok(BaseQueue::new(self.0.face(), queue, name))
        })
    }

    /// The counter with this key.
    fn counter<'py>(&self, key: &Argument<'py>) -> Outcome<'py> {
        let (py, key) = (key.py(), arguments::key(key, "key")?);
        self.0.read(py, |it| Ok(BaseCounter::new(self.0.face(), it.client()?, key)))
    }

    /// Follows one record as what `parse` makes of its bytes, as in `watch("/limits", json.loads)`.
    fn watch<'py>(&self, key: &Argument<'py>, parse: &Argument<'py>) -> Outcome<'py> {
        self.follow((arguments::key(key, "key")?, false), parse)
    }

    /// Like `watch`, for every record whose key starts with `prefix`.
    fn watch_prefix<'py>(&self, prefix: &Argument<'py>, parse: &Argument<'py>) -> Outcome<'py> {
        self.follow((arguments::key(prefix, "prefix")?, true), parse)
    }

    /// The totals of the client's metrics since it was made. It needs `metrics=True`.
    fn metrics<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        let why = "the client collects no metrics; make it with metrics=True";
        let off = || Failure::new(ErrorKind::InvalidConfig, why);
        self.0.read(py, |it| it.client()?.metrics().ok_or_else(off))
    }

    /// The namespace.
    #[getter]
    fn namespace(&self) -> Result<&str> {
        Ok(self.client()?.namespace())
    }

    /// The name that this client's sessions and ephemeral records bear.
    #[getter]
    fn identity(&self) -> Result<&str> {
        Ok(self.client()?.identity())
    }

    /// Whether the client is closed or closing, or belongs to the parent of a fork.
    fn is_closed(&self) -> bool {
        self.0.get().map_or(true, |it| it.is_closed())
    }

    /// Closes the client and all that came from it. Queued writes get one attempt and up to 5 s.
    /// Then the sessions end, which removes the ephemeral records.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Client", |it| match it.client() {
            _ if it.is_closed() => format!("{} closed", it.address),
            Ok(client) => format!("{} namespace={}", it.address, shown(client.namespace())),
            Err(_) => format!("{} not connected", it.address),
        })
    }
}
