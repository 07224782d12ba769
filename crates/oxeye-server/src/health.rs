//! Whether the server can store writes, and if not, why.

use std::{fmt, thread};

use oxeye_proto::latest;
use tonic::Status;

use crate::{Error, ErrorKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Trouble {
    /// The disk refuses writes. This ends when it takes them again.
    Disk(String),
    /// Stored data has failed its check.
    Damaged(String),
    /// This part of the server has panicked.
    Crashed(&'static str),
}

impl Trouble {
    /// What a write is refused with, unless it is worth trying.
    fn refusal(&self) -> Option<Status> {
        match self {
            Self::Disk(_) => None,
            Self::Damaged(_) => Some(Status::data_loss(self.to_string())),
            Self::Crashed(_) => Some(Status::internal(self.to_string())),
        }
    }

    pub(crate) fn to_error(&self) -> Error {
        let is_crash = matches!(self, Self::Crashed(_));
        Error::new(if is_crash { ErrorKind::Crashed } else { ErrorKind::Storage }, self.to_string())
    }
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disk(reason) => write!(f, "writes are failing on disk: {reason}"),
            Self::Damaged(reason) => write!(f, "the data directory takes no more writes: {reason}"),
            Self::Crashed(part) => write!(f, "the server must be restarted: {part} has panicked"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Health(latest::Sender<Option<Trouble>>);

impl Health {
    /// Only trouble with the disk can end, and only a crash is worse than damage.
    pub(crate) fn set(&self, trouble: Option<Trouble>) {
        self.0.send_if_modified(|current| {
            let stays = match (&*current, &trouble) {
                (Some(Trouble::Damaged(_)), Some(Trouble::Crashed(_))) => false,
                (Some(Trouble::Damaged(_) | Trouble::Crashed(_)), _) | (None, None) => true,
                (Some(Trouble::Disk(_)), Some(Trouble::Disk(_))) => true,
                _ => false,
            };
            if !stays {
                match &trouble {
                    Some(trouble) => tracing::error!("{trouble}"),
                    None => tracing::info!("writes are being stored again"),
                }
                *current = trouble;
            }
            !stays
        });
    }

    pub(crate) fn is_good(&self) -> bool {
        self.0.borrow().is_none()
    }

    pub(crate) fn refusal(&self) -> Option<Status> {
        self.0.borrow().as_ref()?.refusal()
    }

    /// Waits until the health is good, or until it is not, and then returns the trouble.
    pub(crate) async fn until(&self, is_good: bool) -> Option<Trouble> {
        let wanted =
            |trouble: &Option<Trouble>| (trouble.is_none() == is_good).then(|| trouble.clone());
        self.0.subscribe().find(wanted).await.flatten()
    }

    /// Reports a crash of `part` if a panic drops the result.
    pub(crate) fn guard(&self, part: &'static str) -> impl Drop {
        struct Guard<'a>(&'a Health, &'static str);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                if thread::panicking() {
                    self.0.set(Some(Trouble::Crashed(self.1)));
                }
            }
        }
        Guard(self, part)
    }
}
