//! The export format: JSON Lines, a record to a line, between a line that begins the export and
//! one that ends it. `docs/moving-data.md` describes it.

mod fields;
mod read;
mod write;

pub(super) use read::{Line, parse};
pub(super) use write::{Bound, Exported};

const VERSION: u64 = 2;
