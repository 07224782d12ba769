//! A subscription as others than its consumer see it, and consuming one through a callback.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;

use super::{StatusSender, StatusWatch};
use crate::runtime::{BoxFuture, KeepAlive, RunningCallback, Tasks};
use crate::types::{Error, ErrorKind, Result, Status, impl_debug};

/// What a stream shares with its [`Control`].
pub(crate) trait Subscription: Any + Send + Sync {
    fn status(&self) -> &StatusSender;

    /// Ends delivery now. The future, which may be dropped, returns once the calls are cancelled.
    fn stop(&self) -> BoxFuture<()>;
}

/// A stream that can feed a callback.
pub(crate) trait Deliver: Send + 'static {
    type Item: Send;

    fn parts(&self) -> (Control, &KeepAlive);

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Self::Item>>>;

    /// The callback has returned from the last item.
    fn handled(&mut self) {}
}

/// Closes a subscription, and reads its status and cursor, while another task or thread waits for
/// its next item. Clones are cheap. It does not keep the subscription open.
#[derive(Clone)]
pub struct Control(pub(crate) Arc<dyn Subscription>);

impl Control {
    /// The subscription's health now.
    pub fn status(&self) -> Status {
        self.0.status().current()
    }

    /// A handle that awaits changes of the subscription's health.
    pub fn watch_status(&self) -> StatusWatch {
        self.0.status().watch()
    }

    /// Ends the subscription, and returns once its calls are cancelled. It may be called again.
    pub async fn close(&self) {
        self.0.stop().await;
    }
}

impl_debug!(Control, it => status: it.status());

/// A subscription that feeds a callback. Clones share it, and dropping the last one closes it.
///
/// The callback runs in a task of its own, one call at a time. Until it returns, nothing more is
/// delivered to it; nothing else waits for it.
#[must_use = "dropping a listener closes its subscription"]
pub struct Listener<S> {
    shared: Arc<Shared>,
    stream: PhantomData<fn() -> S>,
}

struct Shared {
    control: Control,
    callback: RunningCallback,
}

impl Drop for Shared {
    fn drop(&mut self) {
        drop(self.control.0.stop());
    }
}

impl<S> Listener<S> {
    pub(crate) fn control(&self) -> &Control {
        &self.shared.control
    }

    /// The subscription's health now.
    pub fn status(&self) -> Status {
        self.control().status()
    }

    /// A handle that awaits changes of the subscription's health.
    pub fn watch_status(&self) -> StatusWatch {
        self.control().watch_status()
    }

    /// Cancels the subscription's calls, and waits for the callback if it is running. It may be
    /// called from inside the callback, which is then not called again.
    pub async fn close(&self) {
        self.control().close().await;
        RunningCallback::wait_for(std::slice::from_ref(&self.shared.callback)).await;
    }

    /// Waits until the subscription has ended. The error is the permanent failure that ended it, or
    /// says that the callback failed or panicked.
    pub async fn closed(&self) -> Result<()> {
        self.shared.callback.ended().await;
        self.status().failure.map_or(Ok(()), Err)
    }
}

impl<S> Clone for Listener<S> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), stream: PhantomData }
    }
}

impl_debug!(Listener<S>, it => status: it.status());

pub(crate) fn listen<S, F, Fut>(mut stream: S, mut callback: F) -> Listener<S>
where
    S: Deliver,
    F: FnMut(&S, S::Item) -> Fut + Send + 'static,
    Fut: Future<Output = Result<()>> + Send,
{
    let (control, KeepAlive(owner)) = stream.parts();
    let owner = owner.clone().expect("only users listen");
    let ended = CloseOnDrop(control.clone(), owner.tasks.clone());
    let callback = owner.callbacks.spawn(async move {
        let deliver = async {
            while let Some(Ok(item)) = std::future::poll_fn(|cx| stream.poll_item(cx)).await {
                callback(&stream, item).await?;
                stream.handled();
            }
            Ok(())
        };
        let panicked = |_| Err(Error::new(ErrorKind::Closed, "the callback panicked"));
        let outcome = AssertUnwindSafe(deliver).catch_unwind().await.unwrap_or_else(panicked);
        outcome.unwrap_or_else(|failure| ended.0.0.status().fail(failure));
        drop((stream, callback, ended));
    });
    Listener { shared: Arc::new(Shared { control, callback }), stream: PhantomData }
}

/// Held by a callback's task, which the runtime may drop.
struct CloseOnDrop(Control, Tasks);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.0.status().close(self.1.failure());
    }
}
