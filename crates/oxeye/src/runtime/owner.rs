//! How a reply or a stream keeps its client open, without knowing what a client is.

use std::any::Any;
use std::sync::Arc;

use crate::runtime::{Callbacks, Tasks};

/// What a client's handles, streams and replies share.
pub(crate) struct Owner {
    pub(crate) tasks: Tasks,
    pub(crate) callbacks: Arc<Callbacks>,
    /// Dropping it closes the client. The box is in here, so that each reply holds a thin pointer.
    pub(crate) client: Box<dyn Any + Send + Sync>,
}

/// What users hold has an owner in this. What the client's own tasks hold has none, or they would
/// keep it open for ever.
#[derive(Clone, Default)]
pub(crate) struct KeepAlive(pub(crate) Option<Arc<Owner>>);
