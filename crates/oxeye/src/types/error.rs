//! The one error type.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use oxeye_proto::refusal::{Reason, Refusal};

use crate::types::{Escaped, Key};

/// The result of an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option of the client is wrong.
    InvalidConfig,
    /// The request is malformed, or would harm the server.
    InvalidArgument,
    /// A key, a value or a reply is past a stated limit.
    TooLarge,
    /// The record's version is not the expected one, or the record exists although it must not.
    Conflict,
    /// The write was sent and may or may not have been applied. No other kind leaves that open.
    OutcomeUnknown,
    /// No server could be reached, or none was ready.
    Unavailable,
    /// The request timeout passed.
    Timeout,
    /// The namespace does not exist.
    NamespaceNotFound,
    /// The shard does not exist, or was split during the request.
    ShardNotFound,
    /// The namespace keeps no notifications.
    NotificationsDisabled,
    /// The session has ended, and its ephemeral records with it.
    SessionLost,
    /// The record by which a lock or a leadership was held is gone, although its session may live.
    LockLost,
    /// The server wants a token, or refused this one.
    Unauthenticated,
    /// The server knows the caller but refused the request, or the address it was sent to.
    PermissionDenied,
    /// The TLS handshake failed.
    Tls,
    /// A cursor is damaged, too new, or from another namespace.
    InvalidCursor,
    /// The server does not offer what was asked for.
    Unsupported,
    /// A typed value cannot be written, or a stored one is not of the type that was asked for.
    InvalidValue,
    /// A blocking call was refused, because it could have waited for its own thread.
    WouldDeadlock,
    /// A blocking wait for a stream's next item has ended without one. The stream goes on.
    NoItemYet,
    /// The client was closed.
    Closed,
    /// The server failed, or sent something that makes no sense.
    Server,
}

impl ErrorKind {
    /// The kind in snake case, as metrics show it: `outcome_unknown`.
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidConfig => "invalid_config",
            Self::InvalidArgument => "invalid_argument",
            Self::TooLarge => "too_large",
            Self::Conflict => "conflict",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::Unavailable => "unavailable",
            Self::Timeout => "timeout",
            Self::NamespaceNotFound => "namespace_not_found",
            Self::ShardNotFound => "shard_not_found",
            Self::NotificationsDisabled => "notifications_disabled",
            Self::SessionLost => "session_lost",
            Self::LockLost => "lock_lost",
            Self::Unauthenticated => "unauthenticated",
            Self::PermissionDenied => "permission_denied",
            Self::Tls => "tls",
            Self::InvalidCursor => "invalid_cursor",
            Self::Unsupported => "unsupported",
            Self::InvalidValue => "invalid_value",
            Self::NoItemYet => "no_item_yet",
            Self::WouldDeadlock => "would_deadlock",
            Self::Closed => "closed",
            Self::Server => "server",
        }
    }
}

/// What exactly is wrong between a client and a server, where the [kind](ErrorKind) does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorReason {
    /// The connection and its handshakes got no answer within the connect timeout.
    ConnectTimeout,
    /// The peer does not speak HTTP/2 in the clear. It may want TLS.
    NotHttp2,
    /// The peer does not speak TLS.
    NotTls,
    /// The peer ended the TLS session, as one does that wants a client certificate that it trusts.
    ClientCertificate,
    /// The server's certificate is for another name.
    CertificateName,
    /// The server's certificate has expired, or is not valid yet.
    CertificateDates,
    /// The server's certificate is not trusted.
    CertificateUntrusted,
    /// The server refuses the call's authority: it does not know it, or it is not `host:port`.
    Authority,
}

/// A failure: what happened, to which key or shard, and at which address.
///
/// It displays as one line that includes its causes. They are also its
/// [`source`](std::error::Error::source).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// client.put("/a", "1").await?;
/// let error = client.put("/a", "2").if_absent().await.unwrap_err();
/// assert_eq!(error.kind(), oxeye::ErrorKind::Conflict);
/// assert!(!error.may_have_applied());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Arc<str>,
    key: Option<Key>,
    shard: Option<i64>,
    address: Option<Arc<str>>,
    cause: Option<Error>,
    /// What a callback returned.
    foreign: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
    reason: Option<ErrorReason>,
    refusal: Option<Refusal>,
    legacy_status: bool,
    turned_away: bool,
    unprocessed: bool,
}

impl Error {
    /// The kind, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the failed write may have taken effect all the same.
    pub fn may_have_applied(&self) -> bool {
        self.kind() == ErrorKind::OutcomeUnknown
    }

    /// The key of the operation.
    pub fn key(&self) -> Option<&Key> {
        self.0.key.as_ref()
    }

    /// The shard that was asked.
    pub fn shard(&self) -> Option<i64> {
        self.0.shard
    }

    /// The `host:port` that was asked.
    pub fn address(&self) -> Option<&str> {
        self.0.address.as_deref()
    }

    /// The failure behind a timeout or an unknown outcome.
    pub fn cause(&self) -> Option<&Error> {
        self.0.cause.as_ref()
    }

    /// What happened, without the causes, the key, the shard and the address.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What exactly is wrong with the way to the server, if this error or a cause of it says.
    pub fn reason(&self) -> Option<ErrorReason> {
        self.0.reason.or_else(|| self.cause()?.reason())
    }

    /// Whether another attempt may well succeed. Such a failure has changed nothing.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::Timeout)
    }

    /// Whether another attempt may well succeed, on this shard or on its children.
    pub(crate) fn is_transient_or_split(&self) -> bool {
        self.is_transient() || self.kind() == ErrorKind::ShardNotFound
    }

    /// Makes an error, as for your own tests.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        // Messages quote servers and proxies, which in turn quote keys.
        let message = Escaped(message.to_string().as_bytes()).to_string().into();
        Self(Box::new(Details {
            kind,
            message,
            key: None,
            shard: None,
            address: None,
            cause: None,
            foreign: None,
            reason: None,
            refusal: None,
            legacy_status: false,
            turned_away: false,
            unprocessed: false,
        }))
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidConfig, message)
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn protocol(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Server, format_args!("unexpected reply from the server: {message}"))
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the client is closed")
    }

    pub(crate) fn forked() -> Self {
        let why = "the client was made before this process was forked; make a new one here";
        Self::new(ErrorKind::Closed, why)
    }

    pub(crate) fn timeout(after: std::time::Duration, cause: Option<Self>) -> Self {
        let error = Self::new(ErrorKind::Timeout, format_args!("no answer within {after:?}"));
        match cause {
            // One timeout follows another for as long as a server is silent. They make no chain.
            Some(mut earlier) if earlier.kind() == ErrorKind::Timeout => {
                earlier.0.message = error.0.message;
                earlier
            }
            cause => cause.into_iter().fold(error, Self::because),
        }
    }

    pub(crate) fn outcome_unknown(cause: Self) -> Self {
        Self::new(ErrorKind::OutcomeUnknown, "the write may or may not have been applied")
            .because(cause)
    }

    pub(crate) fn shard_not_found(shard: i64) -> Self {
        Self::new(ErrorKind::ShardNotFound, "the namespace has no such shard").on_shard(shard)
    }

    pub(crate) fn callback(failure: Box<dyn std::error::Error + Send + Sync>) -> Self {
        let mut error =
            Self::new(ErrorKind::Closed, format_args!("the callback failed: {failure}"));
        error.0.foreign = Some(Arc::new(AssertUnwindSafe(failure)));
        error
    }

    pub(crate) fn with_reason(mut self, reason: impl Into<Option<ErrorReason>>) -> Self {
        self.0.reason = reason.into();
        self
    }

    pub(crate) fn because(mut self, cause: Self) -> Self {
        self.0.key = self.0.key.or_else(|| cause.0.key.clone());
        self.0.shard = self.0.shard.or(cause.0.shard);
        self.0.address = self.0.address.or_else(|| cause.0.address.clone());
        self.0.cause = Some(cause);
        self
    }

    pub(crate) fn for_key(mut self, key: &Key) -> Self {
        self.0.key = Some(key.clone());
        self
    }

    pub(crate) fn on_shard(mut self, shard: i64) -> Self {
        // Negative ids stand for hashes that no shard owns yet.
        self.0.shard = (shard >= 0).then_some(shard);
        self
    }

    pub(crate) fn at(mut self, address: &Arc<str>) -> Self {
        self.0.address = Some(address.clone());
        self
    }

    pub(crate) fn with_refusal(mut self, refusal: Option<Refusal>) -> Self {
        self.0.refusal = refusal;
        self
    }

    /// Marks a failure that came with one of the status codes of servers up to v0.16.8.
    pub(crate) fn with_legacy_status(mut self, legacy_status: bool) -> Self {
        self.0.legacy_status = legacy_status;
        self
    }

    pub(crate) fn has_legacy_status(&self) -> bool {
        self.0.legacy_status
    }

    /// Marks a failure that a call meets only at its start, before any request of it is read.
    pub(crate) fn turned_away(mut self, turned_away: bool) -> Self {
        self.0.turned_away = turned_away;
        self
    }

    pub(crate) fn was_turned_away(&self) -> bool {
        self.0.turned_away
    }

    /// Marks a failure by which the server says that it has applied no unanswered request.
    pub(crate) fn unprocessed(mut self) -> Self {
        self.0.unprocessed = true;
        self.turned_away(true)
    }

    pub(crate) fn was_unprocessed(&self) -> bool {
        self.0.unprocessed
    }

    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        self.0.refusal.as_ref()
    }

    pub(crate) fn refused_as(&self) -> Option<Reason> {
        self.refusal().map(|refusal| refusal.reason)
    }

    /// Whether the caller's credentials or address are what the server refused.
    pub(crate) fn is_rejection(&self) -> bool {
        use ErrorKind::{PermissionDenied, Tls, Unauthenticated};
        matches!(self.kind(), Unauthenticated | PermissionDenied | Tls)
    }

    /// Takes `token` out of a message that a server wrote.
    pub(crate) fn without_token(mut self, token: &str) -> Self {
        self.0.message = self.0.message.replace(token, "[token]").into();
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_KEY_BYTES: usize = 200;
        f.write_str(&self.0.message)?;
        for cause in std::iter::successors(self.cause(), |error| error.cause()) {
            write!(f, ": {}", cause.0.message)?;
        }
        let key = self.key().map(|key| match key.get(..SHOWN_KEY_BYTES) {
            Some(start) => format!("key \"{}…\"", Escaped(start)),
            None => format!("key {key:?}"),
        });
        let shard = self.shard().map(|shard| format!("shard {shard}"));
        let address = self.address().map(|address| format!("at {address}"));
        let context: Vec<_> = [key, shard, address].into_iter().flatten().collect();
        if context.is_empty() { Ok(()) } else { write!(f, " ({})", context.join(", ")) }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause().map(|cause| cause as _).or(self.0.foreign.as_ref().map(|it| &*it.0 as _))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_one_line_with_its_cause_and_place() {
        let cause = Error::unavailable("reset\nby peer").on_shard(2).at(&"node:6648".into());
        let error = Error::outcome_unknown(cause).for_key(&"/a\n".into());
        assert_eq!(
            error.to_string(),
            "the write may or may not have been applied: reset\\nby peer \
             (key \"/a\\n\", shard 2, at node:6648)"
        );
        assert!(error.may_have_applied());
    }
}
