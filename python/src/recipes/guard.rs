//! A lock or a lead that is held.

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::bridge::{Close, Face, Outcome, Owned, faces, within};
use crate::convert::arguments::{self, Argument, wrong_type};
use crate::convert::{Failure, Result, shown};

/// A guard, and whether it was lost by the time of its first release.
struct Held<G>(G, OnceLock<bool>);

macro_rules! guard {
    ($base:ident($guard:ty) as $name:literal, $class:literal; $release:ident; $($more:tt)*) => {
        #[pyclass(frozen, subclass, module = "oxeye._native", name = $name)]
        pub(crate) struct $base(Owned<Held<$guard>>);

        impl $base {
            pub(crate) fn new(face: &Face, guard: $guard) -> Self {
                Self(face.own(Held(guard, OnceLock::new())))
            }
        }

        impl Close for Held<$guard> {
            async fn close(&self) -> Result<()> {
                let was_lost = *self.1.get_or_init(|| self.0.is_lost());
                let failure = if was_lost { Failure::Lost } else { Failure::Client };
                self.0.close().await.map_err(failure)
            }
        }

        #[pymethods]
        impl $base {
            /// The fencing token, which is higher than that of every earlier holder.
            #[getter]
            fn token(&self) -> Result<u64> {
                self.0.with(|it| Ok(it.0.token()))
            }

            /// Whether it is lost, or may be. This reads the clock, so it is right even just after
            /// the process was paused. Once true, it stays true.
            fn is_lost(&self) -> bool {
                self.0.with(|it| Ok(it.0.is_lost())).unwrap_or(true)
            }

            /// How many seconds it lasts if it is not renewed again.
            fn time_left<'py>(&self, py: Python<'py>) -> Outcome<'py> {
                self.0.read(py, |it| Ok(it.0.time_left()))
            }

            /// Waits until it is lost, or may be, and returns the cause.
            #[pyo3(signature = (timeout=None))]
            fn lost<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
                let limit = arguments::timeout(timeout)?;
                self.0.run(py, |it, _| async move {
                    within(limit, "it was not lost", it.0.lost()).await
                })
            }

            /// Writes a record so that it cannot replace what a later holder has written, however
            /// late it arrives. After the loss it raises `LockLostError`.
            fn put<'py>(&self, key: &Argument<'py>, value: &Argument<'py>) -> Outcome<'py> {
                let (py, key) = (key.py(), arguments::key(key, "key")?);
                let value = arguments::value(value, "value")?;
                self.0.run(py, |it, _| async move { Ok(it.0.put(key, value).await?) })
            }

            /// Lets the next one in. It raises `LockLostError` if it had been lost.
            fn $release<'py>(&self, py: Python<'py>) -> Outcome<'py> {
                self.0.close(py)
            }

            fn __repr__(&self) -> String {
                self.0.repr($class, |Held(it, _)| {
                    format!("token={} lost={}", it.token(), shown(it.is_lost()))
                })
            }

            $($more)*
        }
    };
}

guard! { BaseLockGuard(oxeye::LockGuard) as "_LockGuard", "LockGuard"; unlock; }

faces! {
    /// A lock that is held, until its block ends, it is unlocked or it is dropped. Leaving the block
    /// raises `LockLostError` if the lock was lost meanwhile.
    BaseLockGuard => LockGuard, AsyncLockGuard, with: leave
}

guard! { BaseLeadership(oxeye::Leadership) as "_Leadership", "Leadership"; resign;
    /// Whether the lead is held, or was until it resigned.
    fn has_lasted(&self) -> bool {
        self.0.with(|it| Ok(it.0.has_lasted())).unwrap_or(false)
    }

    /// Changes the value that others see.
    fn set_value<'py>(&self, value: &Argument<'py>) -> Outcome<'py> {
        let (py, value) = (value.py(), arguments::value(value, "value")?);
        self.0.run(py, |it, _| async move { Ok(it.0.set_value(value).await?) })
    }
}

faces! {
    /// The lead of an election, until its block ends, it resigns or it is dropped. Leaving the block
    /// raises `LockLostError` if the lead was lost meanwhile.
    BaseLeadership => Leadership, AsyncLeadership, with: leave
}

pub(super) fn fence(it: &Argument<'_>, name: &str) -> Result<oxeye::Fence> {
    match (it.cast::<BaseLockGuard>(), it.cast::<BaseLeadership>()) {
        (Ok(guard), _) => guard.get().0.with(|it| Ok(it.0.fence())),
        (_, Ok(lead)) => lead.get().0.with(|it| Ok(it.0.fence())),
        _ => Err(wrong_type(it, name, "a lock's guard or a leadership")),
    }
}
