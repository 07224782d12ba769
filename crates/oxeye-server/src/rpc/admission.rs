//! What a call's headers must satisfy.

use std::time::Duration;

use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, header};
use oxeye_proto::method::{Method, NAMESPACE_HEADER, SHARD_HEADER};
use subtle::ConstantTimeEq;
use tonic::Status;

pub(super) fn admit(head: &Parts, method: Method, token: Option<&str>) -> Result<(), Status> {
    if let Some(token) = token {
        let given = head.headers.get(header::AUTHORIZATION);
        let given = given.and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer"));
        let (_, given) =
            given.ok_or_else(|| Status::unauthenticated("a bearer token is required"))?;
        if !bool::from(given.as_bytes().ct_eq(token.as_bytes())) {
            return Err(Status::unauthenticated("the bearer token is wrong"));
        }
    }
    if head.headers.get("grpc-encoding").is_some_and(|encoding| encoding != "identity") {
        return Err(Status::unimplemented("compressed messages are not supported"));
    }
    if !matches!(method, Method::HealthCheck | Method::HealthWatch) {
        authority(head)?;
    }
    Ok(())
}

/// The address by which the caller knows this server.
pub(super) fn authority(head: &Parts) -> Result<&str, Status> {
    let found = match head.uri.authority() {
        Some(authority) => authority.port().map(|_| authority.as_str()),
        // This is what nginx sends.
        None => (head.headers.get(header::HOST).and_then(|host| host.to_str().ok()))
            .filter(|host| host.parse::<Authority>().is_ok_and(|host| host.port().is_some())),
    };
    found.ok_or_else(|| Status::invalid_argument("the call's :authority must be host:port"))
}

/// The call's `grpc-timeout`.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// The shard that a write stream's metadata names.
pub(super) fn stream_shard(headers: &HeaderMap) -> Result<i64, Status> {
    let only = |name| match headers.get_all(name).iter().collect::<Vec<_>>()[..] {
        [value] => Ok(value),
        _ => Err(Status::unknown(format!("a write stream needs exactly one {name} header"))),
    };
    only(NAMESPACE_HEADER)?;
    let shard = only(SHARD_HEADER)?.to_str().ok().and_then(|text| text.parse().ok());
    shard.ok_or_else(|| Status::unknown(format!("the {SHARD_HEADER} header is not a number")))
}
