//! The recipes, with methods that block.

use std::ops::Deref;
use std::time::Duration;

use super::{Client, block_on};
use crate::recipes::{
    Counter, DeadLetter, Election, Job, JobId, Leader, Leadership, LiveEvent, LiveMap, LiveValue,
    LockGuard, Queue, QueueCounts, Registration, RegistrationEvent,
};
use crate::types::{Error, Key, Record, Result, Value};

/// A recipe whose methods block. It dereferences to the async one, for those that never wait.
///
/// ```
/// # fn example(client: oxeye::blocking::Client) -> oxeye::Result<()> {
/// let queue = client.queue("thumbnails");
/// queue.push("cat.png")?;
/// while let Some(job) = queue.take_unless_empty()? {
///     println!("{}", job.value());
///     job.ack()?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "dropping it ends what it holds"]
pub struct Handle<T> {
    inner: T,
    client: Client,
}

impl<T> Handle<T> {
    fn wait<U>(&self, call: impl Future<Output = Result<U>>) -> Result<U> {
        self.client.block_on(call)?
    }

    /// It is `None` if `call` has not ended within `limit`.
    fn wait_within<U>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<U>>,
    ) -> Result<Option<U>> {
        self.client.block_on_timeout(&mut std::pin::pin!(call), limit)?.transpose()
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl Client {
    /// Gives blocking methods to an election, a lock's guard or a registration of this client.
    pub fn handle<T>(&self, recipe: T) -> Handle<T> {
        Handle { inner: recipe, client: self.clone() }
    }

    fn open<T>(&self, recipe: impl Future<Output = Result<T>>) -> Result<Handle<T>> {
        block_on(&self.0, recipe)?.map(|recipe| self.handle(recipe))
    }

    /// See [`Client::queue`](crate::Client::queue).
    pub fn queue(&self, name: impl Into<Key>) -> Handle<Queue> {
        self.handle(self.0.queue(name))
    }

    /// See [`Client::counter`](crate::Client::counter).
    pub fn counter(&self, key: impl Into<Key>) -> Handle<Counter> {
        self.handle(self.0.counter(key))
    }

    /// See [`Client::delete_prefix`](crate::Client::delete_prefix).
    pub fn delete_prefix(&self, prefix: impl Into<Key>) -> Result<u64> {
        self.block_on(self.0.delete_prefix(prefix))?
    }

    /// See [`Client::register_if_absent`](crate::Client::register_if_absent).
    pub fn register_if_absent(
        &self,
        key: impl Into<Key>,
        value: impl Into<Value>,
    ) -> Result<Handle<Registration>> {
        self.open(self.0.register_if_absent(key, value))
    }

    /// See [`Client::watch_with`](crate::Client::watch_with).
    pub fn watch_with<T: Send + Sync + 'static>(
        &self,
        key: impl Into<Key>,
        parse: impl Fn(&Record) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Handle<LiveValue<T>>> {
        self.open(self.0.watch_with(key, parse))
    }

    /// See [`Client::mirror_with`](crate::Client::mirror_with).
    pub fn mirror_with<T: Send + Sync + 'static>(
        &self,
        prefix: impl Into<Key>,
        parse: impl Fn(&Record) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Handle<LiveMap<T>>> {
        self.open(self.0.mirror_with(prefix, parse))
    }

    /// See [`Client::watch_json`](crate::Client::watch_json).
    #[cfg(feature = "json")]
    pub fn watch_json<T>(&self, key: impl Into<Key>) -> Result<Handle<LiveValue<T>>>
    where
        T: serde::de::DeserializeOwned + Send + Sync + 'static,
    {
        self.open(self.0.watch_json(key))
    }

    /// See [`Client::mirror_json`](crate::Client::mirror_json).
    #[cfg(feature = "json")]
    pub fn mirror_json<T>(&self, prefix: impl Into<Key>) -> Result<Handle<LiveMap<T>>>
    where
        T: serde::de::DeserializeOwned + Send + Sync + 'static,
    {
        self.open(self.0.mirror_json(prefix))
    }
}

/// Methods that only wait for their async namesakes.
macro_rules! waiting {
    ($($recipe:ident $(<$value:ident>)? {
        $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*
    })*) => {$(
        impl$(<$value: Send + Sync + 'static>)? Handle<$recipe$(<$value>)?> {$(
            #[doc = concat!("See [`", stringify!($recipe), "::", stringify!($name), "`].")]
            pub fn $name(&self, $($argument: $type),*) -> Result<$output> {
                self.wait(self.inner.$name($($argument),*))
            }
        )*}
    )*};
}

waiting! {
    Queue {
        fn push(value: impl Into<Value>) -> JobId;
        fn len() -> u64;
        fn is_empty() -> bool;
        fn counts() -> QueueCounts;
        fn dead_letters(limit: usize) -> Vec<DeadLetter>;
        fn requeue(letter: &DeadLetter) -> JobId;
        fn discard(letter: &DeadLetter) -> bool;
    }
    Job {
        fn ack() -> ();
        fn give_back(delay: Duration) -> ();
    }
    Counter {
        fn add(delta: i64) -> i64;
        fn get() -> i64;
    }
    Election {
        fn leader() -> Option<Leader>;
    }
    Leadership {
        fn set_value(value: impl Into<Value>) -> ();
        fn put(key: impl Into<Key>, value: impl Into<Value>) -> Record;
        fn close() -> ();
    }
    LockGuard {
        fn put(key: impl Into<Key>, value: impl Into<Value>) -> Record;
        fn close() -> ();
    }
    Registration {
        fn try_next() -> Option<RegistrationEvent>;
        fn update(value: impl Into<Value>) -> ();
        fn close() -> ();
    }
    LiveValue<T> {
        fn try_next() -> Option<LiveEvent<T>>;
    }
    LiveMap<T> {
        fn try_next() -> Option<LiveEvent<T>>;
    }
}

macro_rules! losable {
    ($($held:ident)*) => {$(
        impl Handle<$held> {
            /// Sleeps for `limit`, unless the hold is lost first. Then it says why.
            pub fn lost_within(&self, limit: Duration) -> Result<Option<Error>> {
                self.wait_within(limit, async { Ok(self.inner.lost().await) })
            }
        }
    )*};
}

losable!(Job Leadership LockGuard);

macro_rules! live {
    ($($live:ident)*) => {$(
        impl<T: Send + Sync + 'static> Handle<$live<T>> {
            /// Ends the watch, for every clone.
            pub fn close(&self) -> Result<()> {
                self.client.block_on(self.inner.close())
            }
        }
    )*};
}

live!(LiveValue LiveMap);

impl Handle<Queue> {
    /// See [`Queue::max_attempts`].
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { inner: self.inner.max_attempts(attempts), ..self }
    }

    /// See [`Queue::take`].
    pub fn take(&self) -> Result<Handle<Job>> {
        self.client.open(self.inner.take())
    }

    /// Like [`take`](Self::take), but it is `None` if no job comes within `limit`.
    pub fn take_within(&self, limit: Duration) -> Result<Option<Handle<Job>>> {
        Ok(self.wait_within(limit, self.inner.take())?.map(|job| self.client.handle(job)))
    }

    /// See [`Queue::take_unless_empty`].
    pub fn take_unless_empty(&self) -> Result<Option<Handle<Job>>> {
        Ok(self.wait(self.inner.take_unless_empty())?.map(|job| self.client.handle(job)))
    }
}

impl Handle<Election> {
    /// See [`Election::campaign`].
    pub fn campaign(&self, value: impl Into<Value>) -> Result<Handle<Leadership>> {
        self.client.open(self.inner.campaign(value))
    }

    /// Like [`Election::lead`], but a thread cannot be cancelled: `job` has to return once
    /// [`is_lost`](Leadership::is_lost) is true. Its output is then dropped, and it runs again at the
    /// next lead. Its [fenced](crate::Fence) writes cannot replace a successor's.
    pub fn lead<T>(
        &self,
        value: impl Into<Value>,
        mut job: impl FnMut(&Handle<Leadership>) -> T,
    ) -> Result<T> {
        let value = value.into();
        loop {
            let leadership = self.campaign(value.clone())?;
            let output = job(&leadership);
            if leadership.has_lasted() {
                // The job is done whatever this says, and the resignation goes on by itself.
                let _ = leadership.close();
                return Ok(output);
            }
        }
    }
}
