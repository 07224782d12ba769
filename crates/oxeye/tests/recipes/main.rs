//! The recipes.

mod blocking;
mod elections;
mod gateways;
mod leaders;
mod live;
mod lock_faults;
mod locks;
mod mirror_faults;
mod mirrors;
mod prefixes;
mod queue_faults;
mod queues;
mod real_cluster;
mod real_work;
mod registrations;
mod replication;
mod shared;
#[path = "../support/mod.rs"]
mod support;
mod updates;
