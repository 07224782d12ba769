//! What a gateway does to reads of internal keys, for a token with few rights.

use bytes::Bytes;
use oxeye_proto::frame;
use oxeye_proto::internal::is_internal;
use oxeye_proto::messages::{GetRequest, RangeRequest, ReadRequest};

use super::{Action, Fault, Proxy};
use crate::wire::decode;
use crate::{Code, Method};

/// An internal key that no server stores.
const ABSENT: Bytes = Bytes::from_static(b"__oxia/hidden");

impl Proxy {
    /// Refuses each read that asks for a key under `__oxia/`, whatever else it asks for.
    pub fn deny_internal_keys(&self) -> Fault {
        self.new_calls(Method::READS).apply(Action::Screen(Box::new(|request| {
            let disguised = without_internal_keys(request.call.method, request.message?);
            disguised.map(|_| Code::PermissionDenied.into())
        })))
    }

    /// Answers reads as if there were no key under `__oxia/`: a get misses, and a list or a scan
    /// leaves them out.
    pub fn hide_internal_keys(&self) -> Fault {
        self.new_calls(Method::READS).apply(Action::RewriteRequest(without_internal_keys))
    }
}

/// A request like this one that finds no internal key, or `None` if it asks for none.
fn without_internal_keys(method: Method, request: &Bytes) -> Option<Bytes> {
    if method == Method::Read {
        let mut read = decode::<ReadRequest>(request)?;
        let mut internal = read.gets.iter_mut().filter(|get| is_internal(&get.key)).peekable();
        internal.peek()?;
        internal.for_each(|get| *get = GetRequest { key: ABSENT, ..Default::default() });
        return Some(frame::encode(&read));
    }
    let range = decode::<RangeRequest>(request).filter(|range| range.include_internal_keys)?;
    Some(frame::encode(&RangeRequest { include_internal_keys: false, ..range }))
}
