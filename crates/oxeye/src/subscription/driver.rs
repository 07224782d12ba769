//! The loop that opens, times and reopens the calls of every kind of subscription.
//!
//! It runs in a task of its own, never in a consumer's. Dropping it cancels whatever call it has.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use oxeye_proto::method::Method;
use tokio::time::{Instant, sleep_until, timeout};

use super::health::Signal;
use super::liveness::PATIENCE;
use super::renewal::{ACCEPTED_AFTER, Ending, Next, Renewal, grpc_timeout};
use crate::config::Config;
use crate::routing::{Pursuit, Router};
use crate::sync::or_pending;
use crate::throttle::warn_throttled;
use crate::transport::{Address, Call};
use crate::{Error, ErrorKind, Result};

/// How often a subscription without a leader says so in its status.
const LEADERLESS_REPORT: Duration = Duration::from_secs(2);

/// Which node a subscription asks.
pub(super) trait Route: Send {
    /// The node for the next call. An error ends the loop.
    fn locate(&mut self) -> impl Future<Output = Result<Address>> + Send;

    /// Returns when the open call should be made elsewhere.
    fn moved(&mut self) -> impl Future<Output = ()> + Send;

    /// Waits after a failure, for `delay` or until there is reason to try again.
    fn back_off(
        &mut self,
        at: Address,
        error: &Error,
        delay: Duration,
    ) -> impl Future<Output = ()> + Send;
}

/// What one kind of subscription asks for, and what it does with the answers. Both futures can be
/// dropped at any point, so all that must last lives in `self`.
pub(super) trait Source: Send {
    const METHOD: Method;

    fn shard(&self) -> Option<i64>;

    /// The next call's request.
    fn prepare(&mut self, address: &Address) -> impl Future<Output = Result<Opening>> + Send;

    /// Is told when the call that has just opened will reach its age.
    fn expires_at(&mut self, _expiry: Option<Instant>) {}

    /// Reads the call until it should end. `first` is the answer to a prompt opening.
    fn follow(
        &mut self,
        address: &Address,
        call: Call,
        first: Option<Bytes>,
    ) -> impl Future<Output = Ending> + Send;

    fn report(&mut self, signal: Signal);

    /// Whether to stop, given a failure and for how long the server has been rejecting us.
    fn gives_up(&self, error: &Error, rejected_for: Duration) -> bool;
}

pub(super) struct Opening {
    pub(super) request: Bytes,
    /// Whether the server answers at once. Only then is the request timeout a fair test.
    pub(super) prompt: bool,
}

/// Runs calls one after another, until the route or the source has an error that ends it.
pub(super) async fn drive<S: Source>(
    router: &Arc<Router>,
    config: &Config,
    route: &mut impl Route,
    source: &mut S,
) -> Error {
    let mut renewal = Renewal::new(config.max_age, router.pool.randomness.fork());
    let (mut rejected_since, mut answer_within) = (None, PATIENCE);
    loop {
        let address = match timeout(LEADERLESS_REPORT, route.locate()).await {
            Ok(Ok(address)) => address,
            Ok(Err(error)) => return error,
            Err(_) => {
                source.report(Signal::Trouble(router.no_leader()));
                continue;
            }
        };
        let mut opened = None;
        let age = renewal.draw_age();
        let call = one_call(router, config, &address, age, source, &mut opened, &mut answer_within);
        let ending = tokio::select! {
            biased;
            () = route.moved() => Ending::Moved,
            ending = call => ending,
        };
        let lasted = opened.map_or(Duration::ZERO, |at: Instant| at.elapsed());
        let (subscription, shard) = (S::METHOD, source.shard());
        let (Next::BackOff { delay, warn }, Ending::Failed(error)) =
            (renewal.after(&ending, lasted), &ending)
        else {
            tracing::debug!(?subscription, shard, %address, ?ending, ?lasted, "renewing a call");
            source.report(Signal::Renewed);
            rejected_since = None;
            continue;
        };
        let error = error.clone().on_shard(shard.unwrap_or(-1)).at(&address.target);
        rejected_since =
            rejected_since.filter(|_| lasted < ACCEPTED_AFTER).or(Some(Instant::now()));
        rejected_since = rejected_since.filter(|_| error.is_rejection());
        if source.gives_up(&error, rejected_since.map_or(Duration::ZERO, |since| since.elapsed())) {
            return error;
        }
        if warn {
            warn_throttled!(router.failures, ?subscription, shard, %error, ?delay, "a call failed; it will be reopened");
        } else {
            tracing::debug!(?subscription, shard, %error, ?delay, "a call failed again");
        }
        source.report(Signal::Trouble(error.clone()));
        route.back_off(address, &error, delay).await;
    }
}

/// `answer_within` is how long a prompt opening may go unanswered. It starts short, so that a muted
/// call is soon replaced, and doubles up to the request timeout for a server that is only slow.
async fn one_call<S: Source>(
    router: &Arc<Router>,
    config: &Config,
    address: &Address,
    age: Option<Duration>,
    source: &mut S,
    opened: &mut Option<Instant>,
    answer_within: &mut Duration,
) -> Ending {
    let patience = config.request_timeout;
    let open = async {
        let opening = source.prepare(address).await?;
        let mut headers = HeaderMap::new();
        if let Some(age) = age {
            let limit = HeaderValue::try_from(grpc_timeout(age)).expect("digits and a letter");
            headers.insert("grpc-timeout", limit);
        }
        let mut call = router.pool.open(address, S::METHOD, headers).await?;
        call.send(opening.request, true);
        Ok((call, opening.prompt))
    };
    let (mut call, prompt) = match timeout(patience, open).await {
        Ok(Ok(open)) => open,
        Ok(Err(error)) => return Ending::Failed(error),
        Err(_) => return Error::timeout(patience, None).into(),
    };
    let start = *opened.insert(Instant::now());
    let mut expiry = std::pin::pin!(or_pending(age.map(|age| sleep_until(start + age))));
    source.expires_at(age.map(|age| start + age));
    let mut first = None;
    if prompt {
        // An opening that is never answered is a failure, also when its age comes first.
        let answer = async {
            if let Ok(message) = timeout(PATIENCE, next_message(&mut call)).await {
                return message;
            }
            source.report(Signal::Overdue);
            next_message(&mut call).await
        };
        let wait = patience.min(*answer_within);
        first = tokio::select! {
            biased;
            message = answer => match message {
                Ok(message) => Some(message),
                Err(error) => return error.into(),
            },
            () = sleep_until(start + wait) => {
                *answer_within = wait * 2;
                return Error::timeout(wait, None).into();
            }
            () = &mut expiry => return Error::timeout(age.unwrap_or_default(), None).into(),
        };
        // A server that needed long will need long again.
        *answer_within = PATIENCE.max(start.elapsed() * 2);
    }
    tokio::select! {
        biased;
        () = expiry => Ending::Expired,
        ending = source.follow(address, call, first) => ending,
    }
}

/// A subscription's call has no proper end: a server that shuts down ends it with status OK.
pub(super) async fn next_message(call: &mut Call) -> Result<Bytes> {
    call.message().await?.ok_or_else(|| Error::unavailable("the server ended the call"))
}

/// The next message of a check's call. It may take any time while its bytes keep coming.
pub(super) async fn message_unless_stalled(call: &mut Call) -> Result<Option<Bytes>> {
    loop {
        let before = call.progress();
        match timeout(PATIENCE, call.message()).await {
            Ok(message) => return message,
            Err(_) if call.progress() > before => {}
            Err(_) => return Err(unanswered()),
        }
    }
}

pub(super) fn unanswered() -> Error {
    Error::unavailable(format_args!("no answer to a check of the shard within {PATIENCE:?}"))
}

/// Whether a user's subscription ends with `error`. A rejection ends one that has been live only
/// if it lasts, since a token may be about to be replaced.
pub(super) fn is_final(
    error: &Error,
    was_live: bool,
    rejected_for: Duration,
    config: &Config,
) -> bool {
    match error.kind() {
        ErrorKind::NotificationsDisabled | ErrorKind::NamespaceNotFound | ErrorKind::Closed => true,
        ErrorKind::Unsupported | ErrorKind::InvalidArgument | ErrorKind::InvalidConfig => !was_live,
        _ => error.is_rejection() && (!was_live || rejected_for >= config.request_timeout),
    }
}

impl Route for Pursuit {
    fn locate(&mut self) -> impl Future<Output = Result<Address>> + Send {
        self.leader()
    }

    fn moved(&mut self) -> impl Future<Output = ()> + Send {
        Pursuit::moved(self)
    }

    async fn back_off(&mut self, at: Address, error: &Error, delay: Duration) {
        if !self.failed(&at, error) {
            self.pause(at, delay).await;
        }
    }
}

/// Waits until every one of `hashes` has a shard again, however long that takes.
pub(super) async fn successors(
    router: &Router,
    hashes: oxeye_proto::hash::HashRange,
    mut report: impl FnMut(Signal),
) -> Result<Vec<crate::routing::ShardKey>> {
    loop {
        match router.owners(hashes, LEADERLESS_REPORT).await {
            Err(error) if error.is_transient() => report(Signal::Trouble(router.no_leader())),
            result => return result,
        }
    }
}
