//! How a server ends a call.

use std::fmt;

use http::HeaderMap;
use oxeye_proto::messages::LeaderHint;
use oxeye_proto::refusal::{self, Refusal};
use prost::Message;

macro_rules! codes {
    ($($name:ident)*) => {
        /// A gRPC status code.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "the names are gRPC's")]
        pub enum Code {
            $($name,)*
        }

        impl Code {
            fn to_wire(self) -> tonic::Code {
                match self {
                    $(Self::$name => tonic::Code::$name,)*
                }
            }

            fn from_wire(code: tonic::Code) -> Self {
                match code {
                    $(tonic::Code::$name => Self::$name,)*
                }
            }
        }
    };
}

codes! {
    Ok Cancelled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists PermissionDenied
    ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable
    DataLoss Unauthenticated
}

macro_rules! reasons {
    ($($name:ident $legacy:literal $doc:literal)*) => {
        /// An error that Oxia names in a status. Each has its own [`Code`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $doc] $name,)*
        }

        impl Reason {
            /// The reason on the wire, and the status code that older servers have for it.
            fn to_wire(self) -> (refusal::Reason, i32) {
                match self {
                    $(Self::$name => (refusal::Reason::$name, $legacy),)*
                }
            }

            fn from_wire(reason: refusal::Reason) -> Self {
                match reason {
                    $(refusal::Reason::$name => Self::$name,)*
                }
            }
        }
    };
}

reasons! {
    NotLeader 106 "The node does not lead the shard."
    NotInitialized 100 "The node has no assignments yet."
    ResourceUnavailable 104 "The shard is closing, or lost its leader during a write."
    Aborted 103 "The server dropped a subscriber."
    NamespaceNotFound 110 "There is no such namespace."
    SessionNotFound 108 "The node does not know the session."
    InvalidSessionTimeout 109 "The session's timeout is out of bounds."
    NotificationsNotEnabled 111 "The namespace keeps no notifications."
    InvalidStatus 102 "The node is in the wrong state for the request."
    InvalidTerm 101 "The request belongs to another election."
    ResourceConflict 105 "Another leader is connected."
    NotMember 112 "The node holds no replica of the shard."
    ShardNotFound 5 "There is no such shard."
}

/// A gRPC status with Oxia's details. A [`Code`] or a [`Reason`] converts into one.
///
/// ```
/// use oxeye_testkit::{Code, Reason, Status};
///
/// let hinted = Status::from(Reason::NotLeader).with_leader("node-2:6648");
/// assert_eq!(hinted.code, Code::Aborted);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The gRPC code.
    pub code: Code,
    /// The text for people.
    pub message: String,
    /// The error that Oxia names.
    pub reason: Option<Reason>,
    /// The address that a refusal gives as the shard's leader.
    pub leader: Option<String>,
    legacy: bool,
}

impl Status {
    /// A status without details.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), reason: None, leader: None, legacy: false }
    }

    /// Adds a hint that the call's shard is led by `address`. It is sent only with a reason.
    #[must_use]
    pub fn with_leader(self, address: impl Into<String>) -> Self {
        Self { leader: Some(address.into()), ..self }
    }

    /// Sends the reason as servers up to v0.16.8 do: as a status code from 100 up.
    #[must_use]
    pub fn legacy(self) -> Self {
        Self { legacy: true, ..self }
    }

    /// The trailers that carry this status in a call to `shard`.
    pub(crate) fn to_trailers(&self, shard: i64) -> HeaderMap {
        let hint = self.leader.clone().map(|leader_address| LeaderHint { shard, leader_address });
        let reason = self.reason.map(Reason::to_wire);
        let status = match reason {
            None => tonic::Status::new(self.code.to_wire(), &self.message),
            Some((_, code)) if self.legacy => legacy_status(code, &self.message, hint),
            Some((reason, _)) => Refusal { reason, hint }.into_status(&self.message),
        };
        let mut trailers = HeaderMap::new();
        status.add_header(&mut trailers).expect("tonic escapes the message and the details");
        if let Some((_, code)) = reason.filter(|_| self.legacy) {
            trailers.insert("grpc-status", code.into());
        }
        trailers
    }

    pub(crate) fn from_trailers(trailers: &HeaderMap) -> Option<Self> {
        let status = tonic::Status::from_header_map(trailers)?;
        let refusal = Refusal::from_status(&status, trailers);
        Some(Self {
            reason: refusal.as_ref().map(|refusal| Reason::from_wire(refusal.reason)),
            leader: refusal.and_then(|refusal| refusal.hint).map(|hint| hint.leader_address),
            ..Self::new(Code::from_wire(status.code()), status.message())
        })
    }
}

fn legacy_status(code: i32, message: &str, hint: Option<LeaderHint>) -> tonic::Status {
    let mut details = tonic_types::Status { code, message: message.into(), details: Vec::new() };
    if let Some(hint) = hint {
        let any = details.details.push_mut(Default::default());
        any.type_url = "type.googleapis.com/io.oxia.proto.v1.LeaderHint".into();
        any.value = hint.encode_to_vec();
    }
    tonic::Status::with_details(tonic::Code::Unknown, message, details.encode_to_vec().into())
}

impl From<Code> for Status {
    fn from(code: Code) -> Self {
        Self::new(code, if code == Code::Ok { "" } else { "injected fault" })
    }
}

impl From<Reason> for Status {
    fn from(reason: Reason) -> Self {
        let code = Refusal::from(reason.to_wire().0).into_status("").code();
        Self { reason: Some(reason), ..Code::from_wire(code).into() }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.code, self.message)
    }
}

/// How a call ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The client cancelled it.
    Cancelled,
    /// The client's connection closed.
    Disconnected,
    /// The server or a fault ended it with this status, which may be `Ok`.
    Status(Status),
    /// The server or a fault reset it, or the proxy lost the server.
    Reset,
    /// It ended in good order for HTTP/2, but without a gRPC status.
    NoStatus,
}

impl End {
    /// The end of a stream that closed in good order, with these trailers.
    pub(crate) fn of(trailers: Option<&http::HeaderMap>) -> Self {
        trailers.and_then(Status::from_trailers).map_or(Self::NoStatus, Self::Status)
    }

    /// The status, if the call ended with one.
    pub fn status(&self) -> Option<&Status> {
        if let Self::Status(status) = self { Some(status) } else { None }
    }
}
