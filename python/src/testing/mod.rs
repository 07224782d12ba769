//! A server and a faulty proxy, for users' tests.

mod proxy;
mod server;

pub(crate) use proxy::{Calls, Fault, Proxy};
pub(crate) use server::Server;

use std::sync::Mutex;

use oxeye::ErrorKind;

use crate::bridge::lock;
use crate::convert::{Failure, Result};

/// A server or a proxy, until it is closed.
struct Running<T> {
    address: String,
    value: Mutex<Option<T>>,
}

impl<T> Running<T> {
    fn new(address: String, value: T) -> Self {
        Self { address, value: Mutex::new(Some(value)) }
    }

    fn with<R>(&self, action: impl FnOnce(&T) -> R) -> Result<R> {
        let value = lock(&self.value);
        value.as_ref().map(action).ok_or_else(|| Failure::new(ErrorKind::Closed, "it is closed"))
    }

    fn take(&self) -> Option<T> {
        lock(&self.value).take()
    }

    fn describe(&self) -> String {
        format!("{}{}", self.address, self.with(|_| "").unwrap_or(" closed"))
    }
}
