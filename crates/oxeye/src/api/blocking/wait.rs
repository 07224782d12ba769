//! The blocking finishers of the async client's builders.

use super::{Iter, block_on};
use crate::api::{
    Bulk, Client, Delete, DeleteRange, Get, Lock, MirrorBuilder, NotificationsBuilder, Put, Scan,
    SequenceUpdatesBuilder, Update,
};
use crate::recipes::{LockGuard, Mirror};
use crate::requests::{Reply, Row, Rows};
use crate::types::{Error, PutResult, Record, Result};
use crate::watch::{Notifications, SequenceUpdates};

/// Takes the place of `.await` on the builders of a blocking [`Client`](super::Client).
pub trait Wait: sealed::Sealed {
    /// The result. A stream comes as an [`Iter`].
    type Output;

    /// Runs the operation, and blocks until it has a result.
    fn wait(self) -> Result<Self::Output>;
}

/// Takes the place of `.send().await` on the writes of a blocking [`Client`](super::Client).
///
/// ```
/// use oxeye::blocking::{SendBlocking, Wait};
///
/// # fn example(client: oxeye::blocking::Client) -> oxeye::Result<()> {
/// let first = client.put("/a", "1").send_blocking()?;
/// let second = client.delete("/a").send_blocking()?;
/// first.wait()?;
/// assert!(second.wait()?);
/// # Ok(()) }
/// ```
pub trait SendBlocking: Wait {
    /// Blocks until there is room, and fixes the write's place in its shard's order. The write goes
    /// ahead even if the result is dropped.
    fn send_blocking(self) -> Result<Pending<Self::Output>>;
}

/// A write that is on its way. [`wait`](Wait::wait) gives its result.
#[derive(Debug)]
pub struct Pending<T> {
    client: Client,
    reply: Reply<T>,
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! wait {
    ($($builder:ty $(where $row:ident)? => $output:ty, $wrap:expr;)*) => {$(
        impl$(<$row: Row>)? sealed::Sealed for $builder {}

        impl$(<$row: Row>)? Wait for $builder {
            type Output = $output;

            fn wait(self) -> Result<$output> {
                let client = self.client.clone();
                block_on(&client, self)?.map(|output| $wrap(client, output))
            }
        }
    )*};
}

fn plain<T>(_: Client, output: T) -> T {
    output
}

wait! {
    Put => PutResult, plain;
    Delete => bool, plain;
    DeleteRange => (), plain;
    Get => Option<Record>, plain;
    Lock => LockGuard, plain;
    MirrorBuilder => Mirror, plain;
    NotificationsBuilder => Iter<Notifications>, Iter::new;
    SequenceUpdatesBuilder => Iter<SequenceUpdates>, Iter::new;
    Scan<T> where T => Iter<Rows<T>>, Iter::new;
}

impl<T> sealed::Sealed for Update<'_, T> {}

impl<'a, T: 'a> Wait for Update<'a, T> {
    type Output = T;

    fn wait(self) -> Result<T> {
        block_on(&self.client.clone(), self)?
    }
}

macro_rules! send {
    ($($builder:ty)*) => {$(
        impl SendBlocking for $builder {
            fn send_blocking(self) -> Result<Pending<Self::Output>> {
                let client = self.client.clone();
                Ok(Pending { reply: block_on(&client, self.send())??, client })
            }
        }
    )*};
}

send!(Put Delete DeleteRange);

impl<T> sealed::Sealed for Bulk<'_, T> {}

impl<'a, T: Send + 'a> Wait for Bulk<'a, T> {
    type Output = Vec<T>;

    fn wait(self) -> Result<Vec<T>> {
        block_on(&self.client.clone(), self)?
    }
}

impl<T> sealed::Sealed for Pending<T> {}

impl<T> Wait for Pending<T> {
    type Output = T;

    fn wait(self) -> Result<T> {
        // The write is under way whether or not this thread may wait for it.
        block_on(&self.client, self.reply).map_err(Error::outcome_unknown)?
    }
}
