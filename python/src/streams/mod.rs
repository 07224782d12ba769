//! Scans and subscriptions, as iterators.

mod notifications;
mod reader;
mod stream;
mod subscription;

pub(crate) use notifications::{AsyncNotifications, BaseNotifications, Notifications};
pub(crate) use stream::{AsyncStream, BaseStream, Stream};
pub(crate) use subscription::{AsyncSubscription, BaseSubscription, Subscription, summary};
