//! The gRPC methods and their paths.

/// The service's name.
pub const SERVICE: &str = "io.oxia.proto.v1.OxiaClient";
/// The older name under which the same methods are served.
pub const LEGACY_SERVICE: &str = "io.streamnative.oxia.proto.OxiaClient";
/// The metadata key that names a write stream's shard.
pub const SHARD_HEADER: &str = "shard-id";
/// The metadata key that names a write stream's namespace.
pub const NAMESPACE_HEADER: &str = "namespace";
/// The trailer by which oxeye's server says that it has applied none of a call's unanswered
/// requests, and may take them later.
pub const UNPROCESSED_TRAILER: &str = "oxeye-unprocessed";
/// The largest message that Oxia accepts.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

macro_rules! methods {
    ($($name:ident)*) => {
        /// One of Oxia's 11 methods, or one of the health service's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(missing_docs, reason = "the names are those of the wire schema")]
        pub enum Method {
            $($name,)*
            HealthCheck,
            HealthWatch,
        }

        impl Method {
            /// Every method.
            pub const ALL: &[Self] = &[$(Self::$name,)* Self::HealthCheck, Self::HealthWatch];

            /// The HTTP/2 path.
            pub const fn path(self) -> &'static str {
                match self {
                    $(Self::$name => concat!("/io.oxia.proto.v1.OxiaClient/", stringify!($name)),)*
                    Self::HealthCheck => "/grpc.health.v1.Health/Check",
                    Self::HealthWatch => "/grpc.health.v1.Health/Watch",
                }
            }

            /// The method at `path`, under either name of the service.
            pub fn from_path(path: &str) -> Option<Self> {
                match path.strip_prefix('/')?.split_once('/')? {
                    $((SERVICE | LEGACY_SERVICE, stringify!($name)) => Some(Self::$name),)*
                    ("grpc.health.v1.Health", "Check") => Some(Self::HealthCheck),
                    ("grpc.health.v1.Health", "Watch") => Some(Self::HealthWatch),
                    _ => None,
                }
            }
        }
    };
}

methods! {
    GetShardAssignments Write WriteStream Read List RangeScan GetSequenceUpdates GetNotifications
    CreateSession KeepAlive CloseSession
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_path_names_its_method_under_both_service_names() {
        for &method in Method::ALL {
            assert_eq!(Method::from_path(method.path()), Some(method));
            let legacy = method.path().replace(SERVICE, LEGACY_SERVICE);
            assert_eq!(Method::from_path(&legacy), Some(method));
        }
        assert_eq!(Method::from_path("/other.Service/Read"), None);
    }
}
