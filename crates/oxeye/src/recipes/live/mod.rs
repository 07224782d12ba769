//! Live configuration: one record, or those under a prefix, as parsed values.

mod feed;
mod table;

use std::sync::Arc;

use feed::{Feed, Parser};
pub use table::LiveEvent;

use super::hints::ChangeHints;
use super::monitor::{self, Monitor};
use super::{Mirror, Recipes};
use crate::cluster::Cluster;
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::stream::{StatusSender, StatusWatch};
use crate::types::{Error, Key, Result, Status, impl_debug};

impl Recipes {
    pub(crate) async fn live_value<T: Send + Sync + 'static>(
        self: Arc<Self>,
        key: Key,
        parse: Parser<T>,
        keep_alive: KeepAlive,
    ) -> Result<LiveValue<T>> {
        let events = self.follow(&key).await?;
        let first = self.requests.get(request::Get::new(&key)).await?;
        let (cluster, status) = (self.cluster.clone(), StatusSender::default());
        let monitor = Monitor::new(&cluster, &events, status.clone());
        let (start, mut end) =
            ((key.clone(), first.clone()), CloseStatus(status.clone(), cluster.clone(), None));
        let feed = Feed::start(&cluster, parse, &first, |feeder| async move {
            let follow = feeder.follow_key(&self, start, &monitor, ChangeHints::new(events));
            monitor.during(follow).await.inspect_err(|error| end.note(error))
        });
        Ok(LiveValue { key, feed: Arc::new(feed), status, _keep_alive: keep_alive })
    }
}

/// Closes a status when its task ends, in whichever way.
struct CloseStatus(StatusSender, Arc<Cluster>, Option<Error>);

impl CloseStatus {
    fn note(&mut self, ending: &Error) {
        self.2 = Some(ending.clone());
    }
}

impl Drop for CloseStatus {
    fn drop(&mut self) {
        self.0.close(monitor::failure(&self.1, self.2.take().unwrap_or_else(Error::closed)));
    }
}

/// One record as a parsed value, from [`Client::watch_with`](crate::Client::watch_with) or
/// `watch_json`. Clones are cheap and share it. It keeps its client alive, and ends when its last
/// clone is dropped.
///
/// Reads never wait on the network. A stored value that does not parse is logged and is an
/// [event](Self::try_next), and the last good one stays. In an outage reads give what was last
/// known, and the [`status`](Self::status) says so. They fail once the watch has ended.
#[must_use = "dropping a live value closes it"]
pub struct LiveValue<T> {
    key: Key,
    feed: Arc<Feed<T>>,
    status: StatusSender,
    _keep_alive: KeepAlive,
}

impl<T: Send + Sync + 'static> LiveValue<T> {
    /// The last good value, or `None` if there is no record. If there is one, but none that
    /// parsed, this is the parser's error.
    pub fn get(&self) -> Result<Option<Arc<T>>> {
        self.feed.read(|table| table.get(&self.key))?
    }

    /// Why the value that is stored now does not parse.
    pub fn error(&self) -> Option<Error> {
        self.feed.read(|table| table.errors().next()).ok()?
    }

    /// The next change, or `None` once it is closed. A slow reader gets only the latest, and each
    /// goes to one of the clones. Cancelling it loses none.
    pub async fn try_next(&self) -> Result<Option<LiveEvent<T>>> {
        self.feed.next_event().await
    }

    /// The health of the subscription and of the reads behind it.
    pub fn status(&self) -> Status {
        self.status.current()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        self.status.watch()
    }

    /// Ends the watch, for every clone.
    pub async fn close(&self) {
        self.feed.close().await;
    }
}

/// The records under a prefix as parsed values, from
/// [`Client::mirror_with`](crate::Client::mirror_with) or `mirror_json`. Each key behaves as a
/// [`LiveValue`] does.
#[must_use = "dropping a live map closes it"]
pub struct LiveMap<T> {
    feed: Arc<Feed<T>>,
    mirror: Mirror,
}

impl<T: Send + Sync + 'static> LiveMap<T> {
    pub(crate) fn start(cluster: &Cluster, mirror: Mirror, parse: Parser<T>) -> Result<Self> {
        let (first, changes) = mirror.changes()?;
        let feed = Feed::start(cluster, parse, &first, |feeder| feeder.follow_mirror(changes));
        Ok(Self { feed: Arc::new(feed), mirror })
    }

    /// As [`LiveValue::get`]. A key outside the prefix is an error.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Arc<T>>> {
        self.mirror.get(&key)?;
        self.feed.read(|table| table.get(key.as_ref()))?
    }

    /// The last good value of each key that has one, in the order of the keys' bytes.
    pub fn entries(&self) -> Result<Vec<(Key, Arc<T>)>> {
        self.feed.read(|table| table.values())
    }

    /// Why values that are stored now do not parse. Each error has its [key](Error::key).
    pub fn errors(&self) -> Vec<Error> {
        self.feed.read(|table| table.errors().collect()).unwrap_or_default()
    }

    /// As [`LiveValue::try_next`]. A slow reader misses no key.
    pub async fn try_next(&self) -> Result<Option<LiveEvent<T>>> {
        self.feed.next_event().await
    }

    /// As [`Mirror::status`].
    pub fn status(&self) -> Status {
        self.mirror.status()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        self.mirror.watch_status()
    }

    /// Ends the watch, for every clone.
    pub async fn close(&self) {
        self.feed.close().await;
        self.mirror.close().await;
    }
}

impl<T> Clone for LiveValue<T> {
    fn clone(&self) -> Self {
        let Self { key, feed, status, _keep_alive } = self;
        Self {
            key: key.clone(),
            feed: feed.clone(),
            status: status.clone(),
            _keep_alive: _keep_alive.clone(),
        }
    }
}

impl<T> Clone for LiveMap<T> {
    fn clone(&self) -> Self {
        Self { feed: self.feed.clone(), mirror: self.mirror.clone() }
    }
}

impl_debug!(LiveValue<T>, it => key: it.key);

impl_debug!(LiveMap<T>, it => mirror: it.mirror);
