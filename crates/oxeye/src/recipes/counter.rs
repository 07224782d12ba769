//! A number that many clients add to.

use std::sync::Arc;

use super::{Recipes, UpdateRequest};
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::types::{Error, ErrorKind, Key, Record, Result, impl_debug};

impl Recipes {
    pub(crate) fn counter(self: &Arc<Self>, key: Key, _keep_alive: KeepAlive) -> Counter {
        Counter { recipes: self.clone(), key, _keep_alive }
    }
}

/// A record that holds a decimal number, from [`Client::counter`](crate::Client::counter). A missing
/// record counts as 0.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let builds = client.counter("/builds");
/// assert_eq!(builds.add(1).await?, 1);
/// assert_eq!(builds.get().await?, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Counter {
    recipes: Arc<Recipes>,
    key: Key,
    _keep_alive: KeepAlive,
}

impl Counter {
    /// Adds `delta`, which may be negative, and returns the sum. It is an [`Update`](crate::Update):
    /// after any error but [`OutcomeUnknown`](ErrorKind::OutcomeUnknown), nothing was added.
    pub async fn add(&self, delta: i64) -> Result<i64> {
        let add = |old: Option<&Record>| {
            let old = number(old)?;
            let why = format_args!("adding {delta} to the counter's {old} would pass 64 bits");
            match old.checked_add(delta) {
                Some(sum) => Ok(Some(sum.to_string().into())),
                None => Err(Error::new(ErrorKind::TooLarge, why).for_key(&self.key)),
            }
        };
        let request = UpdateRequest { key: self.key.clone(), ..UpdateRequest::default() };
        number(self.recipes.update(request, add).await?.as_ref())
    }

    /// Reads the number.
    pub async fn get(&self) -> Result<i64> {
        number(self.recipes.requests.get(request::Get::new(&self.key)).await?.as_ref())
    }
}

/// Takes a number as an editor or `echo` leaves it, too.
fn number(record: Option<&Record>) -> Result<i64> {
    let Some(Record { key, value, .. }) = record else { return Ok(0) };
    let number =
        value.as_str().and_then(|it| it.trim_start_matches('\u{feff}').trim().parse().ok());
    let why = "the counter's value is not a decimal integer of 64 bits";
    number.ok_or_else(|| Error::new(ErrorKind::InvalidValue, why).for_key(key))
}

impl_debug!(Counter, it => key: it.key);
