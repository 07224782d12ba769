//! How a reply or a stream keeps its client open, without knowing what a client is.

use std::sync::Arc;

use crate::runtime::{Callbacks, Tasks};

/// What closes a client when it is dropped.
pub(crate) trait Owner: Send + Sync {
    fn tasks(&self) -> &Tasks;

    fn callbacks(&self) -> &Callbacks;
}

/// What users hold has an owner in this. What the client's own tasks hold has none, or they would
/// keep it open for ever.
#[derive(Clone, Default)]
pub(crate) struct KeepAlive(pub(crate) Option<Arc<dyn Owner>>);
