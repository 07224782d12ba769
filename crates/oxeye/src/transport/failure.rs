//! Turns the ways in which a call can end into errors.

use std::io;

use http::{HeaderMap, StatusCode};
use oxeye_proto::method::UNPROCESSED_TRAILER;
use oxeye_proto::refusal::{Reason, Refusal};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use crate::types::{Error, ErrorKind, ErrorReason, Result};

/// The outcome that `trailers` state, if they state one.
pub(super) fn from_trailers(trailers: &HeaderMap) -> Option<Result<()>> {
    if trailers.get("grpc-status")? == "0" {
        return Some(Ok(()));
    }
    // tonic panics on details that are not base64.
    let mut metadata = MetadataMap::from_headers(trailers.clone());
    let details = "grpc-status-details-bin";
    if metadata.get_bin(details).is_some_and(|details| details.to_bytes().is_err()) {
        metadata.remove_bin(details);
    }
    let status = Status::from_header_map(&metadata.into_headers())?;
    if trailers.contains_key(UNPROCESSED_TRAILER) {
        return Some(Err(Error::unavailable(status.message()).unprocessed()));
    }
    // gRPC's own codes have two digits at most.
    let is_legacy = trailers.get("grpc-status")?.len() > 2;
    let error = from_status(&status, Refusal::from_status(&status, trailers));
    Some(Err(error.with_legacy_status(is_legacy)))
}

fn from_status(status: &Status, refusal: Option<Refusal>) -> Error {
    let kind = match (refusal.as_ref().map(|refusal| refusal.reason), status.code()) {
        (Some(Reason::NamespaceNotFound), _) => ErrorKind::NamespaceNotFound,
        (Some(Reason::SessionNotFound), _) => ErrorKind::SessionLost,
        (Some(Reason::InvalidSessionTimeout), _) => ErrorKind::InvalidArgument,
        (Some(Reason::NotificationsNotEnabled), _) => ErrorKind::NotificationsDisabled,
        (Some(_), _) => ErrorKind::Unavailable,
        (None, Code::Unavailable | Code::Aborted | Code::Cancelled) => ErrorKind::Unavailable,
        // These two are how proxies report a call that they cut.
        (None, Code::DeadlineExceeded | Code::Internal) => ErrorKind::Unavailable,
        (None, Code::InvalidArgument) => ErrorKind::InvalidArgument,
        (None, Code::Unauthenticated) => ErrorKind::Unauthenticated,
        (None, Code::PermissionDenied) => ErrorKind::PermissionDenied,
        (None, Code::Unimplemented) => ErrorKind::Unsupported,
        (None, _) => ErrorKind::Server,
    };
    let turned_away = match &refusal {
        Some(Refusal { reason: Reason::NotLeader, hint }) => hint.is_some(),
        Some(refusal) => refusal.reason == Reason::NotInitialized,
        None => matches!(
            status.code(),
            Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented
        ),
    };
    let message = match (status.message(), &refusal) {
        ("", Some(refusal)) => format!("the server refused the call ({:?})", refusal.reason),
        ("", None) => format!("the call ended with status {:?}", status.code()),
        (message, Some(_)) => message.into(),
        (message, None) => format!("{message} (status {:?})", status.code()),
    };
    // Oxia gives this refusal no reason of its own.
    let is_authority = matches!(kind, ErrorKind::PermissionDenied | ErrorKind::InvalidArgument)
        && status.message().contains("authority");
    let error =
        Error::new(kind, message).with_reason(is_authority.then_some(ErrorReason::Authority));
    error.with_refusal(refusal).turned_away(turned_away)
}

/// A response that is not gRPC, as from a proxy or a web server.
pub(super) fn from_http(status: StatusCode) -> Error {
    if status == StatusCode::PAYLOAD_TOO_LARGE {
        let why = "a proxy refused the request as too large (HTTP status 413); in nginx the limit \
                   is client_max_body_size";
        return Error::new(ErrorKind::TooLarge, why);
    }
    let kind = match status.as_u16() {
        401 => ErrorKind::Unauthenticated,
        403 => ErrorKind::PermissionDenied,
        404 => ErrorKind::Unsupported,
        429 | 502..=504 => ErrorKind::Unavailable,
        _ => ErrorKind::Server,
    };
    Error::new(kind, format_args!("the peer answered with HTTP status {status}, not with gRPC"))
        .turned_away(matches!(status.as_u16(), 401 | 403 | 404))
}

pub(super) fn from_h2(error: &h2::Error) -> Error {
    match error.get_io() {
        Some(error) => from_io("the connection was lost", error),
        None => Error::unavailable(format_args!("the call was cut: {error}")),
    }
}

/// The failure of a call that has had no response. In two ways a peer promises that it has not
/// looked at the call: REFUSED_STREAM, and a GOAWAY whose last stream is an earlier one. h2 gives a
/// peer's GOAWAY to just those calls; the others end as their connection does.
pub(super) fn before_response(error: &h2::Error) -> Error {
    let refused = error.is_reset() && error.reason() == Some(h2::Reason::REFUSED_STREAM);
    from_h2(error).turned_away(error.is_remote() && (refused || error.is_go_away()))
}

pub(super) fn from_io(what: &str, error: &io::Error) -> Error {
    // rustls reports its own errors, and the alerts that it receives, as invalid data.
    let tls = error.kind() == io::ErrorKind::InvalidData;
    let kind = if tls { ErrorKind::Tls } else { ErrorKind::Unavailable };
    Error::new(kind, format_args!("{what}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(fields: &[(&'static str, &str)]) -> Error {
        let fields =
            fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        from_trailers(&fields.collect()).unwrap().unwrap_err()
    }

    #[test]
    fn codes_of_older_servers_have_their_kinds() {
        for (code, kind) in [
            ("100", ErrorKind::Unavailable),
            ("106", ErrorKind::Unavailable),
            ("108", ErrorKind::SessionLost),
            ("110", ErrorKind::NamespaceNotFound),
            ("111", ErrorKind::NotificationsDisabled),
            ("999", ErrorKind::Server),
        ] {
            assert_eq!(failure(&[("grpc-status", code)]).kind(), kind, "{code}");
        }
    }

    #[test]
    fn damaged_details_leave_the_code() {
        let error = failure(&[("grpc-status", "14"), ("grpc-status-details-bin", "!")]);
        assert_eq!(error.kind(), ErrorKind::Unavailable);
    }
}
