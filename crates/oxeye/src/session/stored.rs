//! What a server stores of a session, under its internal keys.

use bytes::Bytes;
use oxeye_proto::internal;

/// The value of a session's record.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Metadata {
    #[prost(uint32, tag = 1)]
    pub(super) timeout_ms: u32,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) identity: Bytes,
}

/// The internal keys that link a session to its records.
pub(crate) struct Links(Vec<u8>);

impl Links {
    pub(crate) fn of(session: i64) -> Self {
        Self([&internal::session_key(session)[..], b"/"].concat())
    }

    /// The range of the links to keys that start with `prefix`. Escaped keys are printable ASCII.
    pub(crate) fn range(&self, prefix: &[u8]) -> (Vec<u8>, Vec<u8>) {
        let start: Vec<u8> = self.0.iter().copied().chain(internal::escape(prefix)).collect();
        let end = [&start[..], b"\x7f"].concat();
        (start, end)
    }

    /// The key of the record to which `link` leads.
    pub(crate) fn target(&self, link: &[u8]) -> Option<Vec<u8>> {
        link.strip_prefix(&self.0[..]).map(internal::unescape)
    }
}
