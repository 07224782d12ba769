//! The loop that opens, times and reopens the calls of every kind of subscription.
//!
//! It runs in a task of its own, never in a consumer's. Dropping it cancels whatever call it has.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use oxeye_proto::method::Method;
use tokio::time::{Instant, sleep_until, timeout};

use super::liveness::PROBE_TIMEOUT;
use super::renewal::{Ending, Next, Renewal, grpc_timeout};
use super::status::Signal;
use crate::runtime::{Config, Severity, or_pending, warn_throttled, within};
use crate::transport::{Address, Call, Pool};
use crate::types::{Error, ErrorKind, Result};

/// How often a subscription without a leader says so in its status.
pub(crate) const LEADERLESS_REPORT: Duration = Duration::from_secs(2);

/// Which node a subscription asks.
pub(crate) trait Route: Send {
    /// The node for the next call. An error ends the loop.
    fn locate(&mut self) -> impl Future<Output = Result<Address>> + Send;

    /// Why [`locate`](Self::locate) takes long.
    fn no_node(&self) -> Error;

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
pub(crate) trait Source: Send {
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

    /// Shows what has happened to a call in the status.
    fn report(&mut self, signal: Signal);

    /// Whether `error` may end the subscription. Users' take [`subscription_severity`].
    fn severity(&self, error: &Error) -> Severity;
}

pub(crate) struct Opening {
    pub(crate) request: Bytes,
    /// Whether the server answers at once. Only then is the request timeout a fair test.
    pub(crate) prompt: bool,
}

/// Runs calls one after another, until the route or the source has an error that ends it.
pub(crate) async fn drive<S: Source>(
    pool: &Arc<Pool>,
    config: &Config,
    route: &mut impl Route,
    source: &mut S,
) -> Error {
    let mut renewal = Renewal::new(config.max_age, config.request_timeout, pool.randomness.fork());
    let mut answer_within = PROBE_TIMEOUT;
    loop {
        let address = match timeout(LEADERLESS_REPORT, route.locate()).await {
            Ok(Ok(address)) => address,
            Ok(Err(error)) => return error,
            Err(_) => {
                source.report(Signal::Trouble(route.no_node()));
                continue;
            }
        };
        let mut opened = None;
        let age = renewal.draw_age();
        let call = one_call(pool, config, &address, age, source, &mut opened, &mut answer_within);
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

            continue;
        };
        let error = error.clone().on_shard(shard.unwrap_or(-1)).at(&address.target);
        if renewal.backoff.gives_up(source.severity(&error), Instant::now()) {
            return error;
        }
        if warn {
            warn_throttled!(pool.warnings, ?subscription, shard, %error, ?delay, "a call failed; it will be reopened");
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
    pool: &Arc<Pool>,
    config: &Config,
    address: &Address,
    age: Option<Duration>,
    source: &mut S,
    opened: &mut Option<Instant>,
    answer_within: &mut Duration,
) -> Ending {
    let time_limit = config.request_timeout;
    let open = async {
        let opening = source.prepare(address).await?;
        let mut headers = HeaderMap::new();
        if let Some(age) = age {
            let limit = HeaderValue::try_from(grpc_timeout(age)).expect("digits and a letter");
            headers.insert("grpc-timeout", limit);
        }
        let mut call = pool.open(address, S::METHOD, headers).await?;
        call.send(opening.request, true);
        Ok((call, opening.prompt))
    };
    let (mut call, prompt) = match within(time_limit, open).await {
        Ok(open) => open,
        Err(error) => return error.into(),
    };
    let start = *opened.insert(Instant::now());
    let mut expiry = std::pin::pin!(or_pending(age.map(|age| sleep_until(start + age))));
    source.expires_at(age.map(|age| start + age));
    let mut first = None;
    if prompt {
        // An opening that is never answered is a failure, also when its age comes first.
        let answer = async {
            if let Ok(message) = timeout(PROBE_TIMEOUT, next_message(&mut call)).await {
                return message;
            }
            source.report(Signal::Overdue);
            next_message(&mut call).await
        };
        let wait = time_limit.min(*answer_within);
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
        *answer_within = PROBE_TIMEOUT.max(start.elapsed() * 2);
    }
    tokio::select! {
        biased;
        () = expiry => Ending::Expired,
        ending = source.follow(address, call, first) => ending,
    }
}

/// A subscription's call has no proper end: a server that shuts down ends it with status OK.
pub(crate) async fn next_message(call: &mut Call) -> Result<Bytes> {
    call.message().await?.ok_or_else(|| Error::unavailable("the server ended the call"))
}

/// The next message of a check's call. It may take any time while its bytes keep coming.
pub(crate) async fn message_unless_stalled(call: &mut Call) -> Result<Option<Bytes>> {
    loop {
        let before = call.progress();
        match timeout(PROBE_TIMEOUT, call.message()).await {
            Ok(message) => return message,
            Err(_) if call.progress() > before => {}
            Err(_) => return Err(unanswered()),
        }
    }
}

pub(crate) fn unanswered() -> Error {
    Error::unavailable(format_args!("no answer to a check of the shard within {PROBE_TIMEOUT:?}"))
}

/// What `error` means for a user's subscription. One that has been live outlasts more.
pub(crate) fn subscription_severity(error: &Error, was_live: bool) -> Severity {
    use ErrorKind::*;
    match error.kind() {
        NotificationsDisabled | NamespaceNotFound | Closed => Severity::Permanent,
        Unsupported | InvalidArgument | InvalidConfig if !was_live => Severity::Permanent,
        _ if !error.is_rejection() => Severity::Transient,
        _ if was_live => Severity::Refusal,
        _ => Severity::Permanent,
    }
}
