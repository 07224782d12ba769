//! Mirrors, locks, elections and registrations.

mod elections;
mod gateways;
mod lock_faults;
mod locks;
mod mirror_faults;
mod mirrors;
mod real_cluster;
mod registrations;
mod shared;
#[path = "../support/mod.rs"]
mod support;
