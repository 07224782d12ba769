//! The sweep for a client's own claims that none of its attempts owns.
//!
//! A claim can appear after its attempt is over: an unanswered put is applied late, or the server
//! loses a release, as a restored or rewound shard does. Its session is alive, so nobody else may
//! clear it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use super::Queue;
use super::layout::{ALL_ENTRIES, AttemptId, Layout, ROOT, is_claim};
use crate::cluster::Target;
use crate::recipes::Recipes;
use crate::recipes::retry::{may_pass, severity};
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::session::{Links, Session};
use crate::types::{Key, Record, Result};

const INTERVAL: Duration = Duration::from_secs(30);
/// After an unanswered put, this many sweeps follow each other quickly.
const QUICK_SWEEPS: u32 = 12;
const QUICK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn run(recipes: Arc<Recipes>, session: Session, unanswered: Arc<Notify>) {
    let (mut recoveries, mut quick) = (session.recoveries(), 0);
    let sweeper = Sweeper { recipes: &recipes, session: &session };
    let mut has_links = true;
    loop {
        tokio::select! {
            biased;
            _ = session.lost() => break,
            () = unanswered.notified() => quick = QUICK_SWEEPS,
            _ = recoveries.changed() => {}
            () = sleep(if quick > 0 { QUICK_INTERVAL } else { INTERVAL }) => {}
        }
        match sweeper.sweep(has_links).await {
            Ok(by_links) => (has_links, quick) = (by_links, quick.saturating_sub(1)),
            Err(error) => {
                tracing::debug!(%error, "cannot look for stray claims");
                quick = quick.max(may_pass(&error).into());
            }
        }
    }
    // A rewound or restored shard may have given the id to another client, who keeps it alive.
    let _ = recipes.cluster.retry_policy().run(severity, || sweeper.sweep(has_links)).await;
}

struct Sweeper<'a> {
    recipes: &'a Arc<Recipes>,
    session: &'a Session,
}

impl Sweeper<'_> {
    /// Returns whether the session's links can be listed, which costs the same for any number of
    /// locks. Where they cannot, it scans all the shard's entries.
    async fn sweep(&self, has_links: bool) -> Result<bool> {
        if has_links && self.session.shows_internal_keys() {
            match self.linked_keys().await {
                Ok(keys) => {
                    for key in keys {
                        let Some(queue) = self.queue_of(&key) else { continue };
                        if let Some(entry) = queue.get(key).await? {
                            self.remove_if_stray(&entry).await?;
                        }
                    }
                    return Ok(true);
                }
                Err(error) if may_pass(&error) => return Err(error),
                Err(_) => {}
            }
        }
        let scan = self.on_shard(ALL_ENTRIES.0.into(), ALL_ENTRIES.1.into());
        let mut entries = self.recipes.requests.scan(scan, KeepAlive::default()).await?;
        while let Some(entry) = entries.try_next().await? {
            self.remove_if_stray(&entry).await?;
        }
        Ok(false)
    }

    /// It fails if lists hide internal keys.
    async fn linked_keys(&self) -> Result<Vec<Key>> {
        let links = Links::of(self.session.id());
        let (start, end) = links.range(ROOT.as_bytes());
        let list = request::Scan { internal_keys: true, ..self.on_shard(start.into(), end.into()) };
        let found = self.recipes.requests.collect::<Key>(list).await?;
        Ok(found.iter().filter_map(|link| links.target(link)).map(Key::from).collect())
    }

    /// After a split, a link need not be on its record's shard.
    fn on_shard(&self, start: Key, end: Key) -> request::Scan {
        let shard =
            self.recipes.cluster.shards().into_iter().find(|it| it.id == self.session.shard());
        let target = shard.map_or(Target::Auto, |shard| Target::Shard(shard.id));
        request::Scan { start, end, target, ..Default::default() }
    }

    fn queue_of(&self, key: &[u8]) -> Option<Queue> {
        Layout::of(key).map(|layout| Queue { recipes: self.recipes.clone(), layout })
    }

    async fn remove_if_stray(&self, entry: &Record) -> Result<()> {
        let is_stray = is_claim(entry)
            && entry.version.session_id == Some(self.session.id())
            && AttemptId::of(entry).is_some_and(|id| self.recipes.attempts.has_ended(id));
        match self.queue_of(&entry.key).filter(|_| is_stray) {
            Some(queue) => queue.remove(entry, self.session).await,
            None => Ok(()),
        }
    }
}
