//! Tools for oxeye's own tests. Any release may change any of them.

mod envoy;
mod messages;

mod real_cluster;

use std::path::PathBuf;

pub use envoy::{Envoy, EnvoyBuilder, Pooling};
pub use messages::{CallsExt, Requests};
pub use oxeye_proto as proto;

pub use real_cluster::{RealCluster, RealClusterBuilder};

pub use crate::raw::{RawCall, RawClient};
pub use crate::server::SIMULATED_EPOCH_MS;

/// The program that the environment variable `name` names. Panics if there is none, so a test that
/// calls it is marked `#[ignore = "needs NAME"]`.
pub fn needs(name: &str) -> PathBuf {
    crate::process::binary(name).unwrap_or_else(|| panic!("{name} is not set"))
}
