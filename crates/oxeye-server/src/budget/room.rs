//! The memory of a reply that is being made.

use std::sync::Arc;

use tonic::Status;

use super::{Budget, Charge};
use crate::limits;

/// A reply of several items grows by at least this much at a time.
const STEP: usize = 256 << 10;

/// The memory of one reply, which is asked for an item at a time and never waited for meanwhile.
pub(crate) struct Room {
    budget: Arc<Budget>,
    charge: Charge,
    granted: usize,
    /// The size of a first item that did not fit.
    wanted: Option<usize>,
}

impl Room {
    pub(crate) fn new(budget: Arc<Budget>) -> Self {
        Self {
            budget,
            charge: Charge::default(),
            granted: limits::TINY_MESSAGE_BYTES,
            wanted: None,
        }
    }

    /// Whether the reply may grow to `bytes`. A reply that has an item can be sent as it is, so it
    /// grows only while memory is plentiful.
    #[inline]
    pub(crate) fn admits(&mut self, bytes: usize, has_item: bool) -> bool {
        bytes <= self.granted || self.grow(bytes, has_item)
    }

    fn grow(&mut self, bytes: usize, has_item: bool) -> bool {
        let (share, more) = match has_item {
            true => (&self.budget.replies.large, (bytes - self.granted).max(STEP)),
            false => (self.budget.replies.of(bytes), bytes),
        };
        let is_plentiful = || share.free.available_permits() >= share.size / 2 + more;
        let Some(permit) = (!has_item || is_plentiful()).then(|| share.try_take(more)).flatten()
        else {
            self.wanted = (!has_item).then_some(bytes);
            return false;
        };
        self.charge.0.push(permit);
        self.granted = if has_item { self.granted + more } else { more };
        true
    }

    /// Whether the reply is empty for lack of room.
    pub(crate) fn is_short(&self) -> bool {
        self.wanted.is_some()
    }

    /// Waits for the room that the first item lacked.
    pub(crate) async fn wait(&mut self) -> Result<(), Status> {
        if let Some(bytes) = self.wanted.take() {
            self.charge.0.clear();
            self.charge.0.push(self.budget.take(self.budget.replies.of(bytes), bytes).await?);
            self.granted = bytes;
        }
        Ok(())
    }

    pub(crate) fn into_charge(self) -> Charge {
        self.charge
    }
}
