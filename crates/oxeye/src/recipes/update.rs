//! Read, change, write: a conditional put that is repeated after conflicts, and looked into after
//! an unknown outcome.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::retry::may_pass;
use super::{Fence, Recipes, UNIQUE_VERSIONS};
use crate::cluster::Target;
use crate::requests::{Reply, request};
use crate::runtime::RetryPolicy;
use crate::types::{Error, ErrorKind, Key, PutResult, Record, Result, Value, Version};

/// The waits after conflicts. A race is over within a round trip, so they start far below those
/// after failures.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(250));

/// An update, but for its change. The fields are explained at [`Update`](crate::Update).
#[derive(Clone, Debug, Default)]
pub(crate) struct UpdateRequest {
    pub(crate) key: Key,
    pub(crate) target: Target,
    pub(crate) indexes: Vec<(Key, Key)>,
    pub(crate) fence: Option<Fence>,
}

/// What a record shows of a put whose outcome is unknown.
#[derive(Debug, PartialEq)]
enum Evidence {
    Applied,
    /// Another write has replaced the version that it names.
    Beaten,
    /// That version is still there. The put may be sent again, since only one copy can apply.
    Pending,
    Nothing,
}

impl Evidence {
    /// The put has the version id `own`, and names `old`. `is_alike` if the record has its value.
    fn of(old: Option<&Version>, own: i64, now: Option<&Version>, is_alike: bool) -> Self {
        match (old, now) {
            (_, Some(now)) if now.id == own => Self::Applied,
            (Some(old), Some(now)) if now.created_ms == old.created_ms => {
                match now.modifications.checked_sub(old.modifications) {
                    // A server that ignores the override gives the put an ordinary id.
                    Some(1) if !is_alike || UNIQUE_VERSIONS.contains(&now.id) => Self::Beaten,
                    // Only a deposed leader shows an earlier one.
                    Some(..=0) => Self::Pending,
                    _ => Self::Nothing,
                }
            }
            // A record that it made can have been deleted since.
            _ => Self::Nothing,
        }
    }
}

impl Recipes {
    /// Returns the record as it was written, or as it was read if `change` gave no value.
    pub(crate) async fn update(
        &self,
        request: UpdateRequest,
        mut change: impl FnMut(Option<&Record>) -> Result<Option<Value>>,
    ) -> Result<Option<Record>> {
        let (key, limit) = (&request.key, self.cluster.config.request_timeout);
        let update = async {
            let place = self.turns.place(key);
            // The turn only saves conflicts, so a predecessor that is stuck is not waited for.
            let _turn = timeout(limit, place.turn()).await;
            let mut backoff = RetryPolicy::new(BACKOFF, limit, self.cluster.pool.randomness.fork());
            let mut first_conflict = None;
            loop {
                let old = self.read(&request).await?;
                if old.as_ref().is_some_and(|old| old.version.is_ephemeral()) {
                    let why = "the record is ephemeral, and an update would make it permanent";
                    return Err(Error::invalid(why).for_key(key));
                }
                let Some(value) = change(old.as_ref())? else { return Ok(old) };
                if let Some(written) = self.replace(&request, old.as_ref(), value).await? {
                    return Ok(Some(written));
                }
                if first_conflict.get_or_insert_with(Instant::now).elapsed() >= limit {
                    let why = format_args!("others were faster at every attempt for {limit:?}");
                    return Err(Error::new(ErrorKind::Conflict, why).for_key(key));
                }
                sleep(backoff.delay()).await;
            }
        };
        self.cluster.tasks.enter(update).await
    }

    fn read(&self, request: &UpdateRequest) -> Reply<Option<Record>> {
        let target = request.target.clone();
        self.requests.get(request::Get { target, ..request::Get::new(&request.key) })
    }

    /// It is `None` if another write came first.
    async fn replace(
        &self,
        request: &UpdateRequest,
        old: Option<&Record>,
        value: Value,
    ) -> Result<Option<Record>> {
        let (old, own) = (old.map(|old| &old.version), self.unique_version());
        let send = || async {
            let put = request::Put {
                target: request.target.clone(),
                indexes: request.indexes.clone(),
                if_version: Some(old.map_or(request::Put::ABSENT, |old| old.id)),
                override_version_id: Some(own),
                ..request::Put::new(&request.key, value.clone())
            };
            let PutResult { key, version, shard } =
                self.write_replicated(&put, request.fence.as_ref()).await?;
            Ok::<_, Error>(Some(Record {
                key,
                value: value.clone(),
                version,
                shard,
                index_key: None,
            }))
        };
        let unknown = match send().await {
            Err(error) if error.kind() == ErrorKind::Conflict => return Ok(None),
            Err(error) if error.may_have_applied() => error,
            result => return result,
        };
        let (since, mut retries) = (Instant::now(), self.cluster.retry_policy());
        while since.elapsed() < self.cluster.config.request_timeout {
            let step = match self.read(request).await {
                Ok(now) => match Evidence::of(
                    old,
                    own,
                    now.as_ref().map(|now| &now.version),
                    now.as_ref().is_some_and(|now| now.value == value),
                ) {
                    Evidence::Applied => return Ok(now),
                    Evidence::Beaten => return Ok(None),
                    Evidence::Pending => send().await,
                    Evidence::Nothing => break,
                },
                failure => failure,
            };
            match step {
                Ok(written) => return Ok(written),
                Err(error) if may_pass(&error) || error.kind() == ErrorKind::Conflict => {}
                Err(_) => break,
            }
            sleep(retries.delay()).await;
        }
        Err(unknown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_own_version_and_the_very_next_one_are_proof() {
        let version = |id, modifications, created_ms| Version {
            id,
            modifications,
            created_ms,
            modified_ms: created_ms,
            session_id: None,
            client_identity: None,
        };
        let old = version(10, 4, 1000);
        let after = |now: Version| Evidence::of(Some(&old), 77, Some(&now), false);
        assert_eq!(after(version(77, 5, 1000)), Evidence::Applied);
        assert_eq!(after(version(11, 5, 1000)), Evidence::Beaten);
        let alike = |id| Evidence::of(Some(&old), 77, Some(&version(id, 5, 1000)), true);
        assert_eq!([alike(11), alike(1 << 52)], [Evidence::Nothing, Evidence::Beaten]);
        assert_eq!(after(old.clone()), Evidence::Pending);
        assert_eq!(after(version(12, 6, 1000)), Evidence::Nothing);
        assert_eq!(after(version(12, 5, 2000)), Evidence::Nothing);
        assert_eq!(Evidence::of(Some(&old), 77, None, false), Evidence::Nothing);
        assert_eq!(Evidence::of(None, 77, Some(&version(11, 0, 1000)), true), Evidence::Nothing);
        assert_eq!(Evidence::of(None, 77, Some(&version(77, 0, 1000)), true), Evidence::Applied);
    }
}
