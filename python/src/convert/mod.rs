//! Values on their way between Python and the Rust client.

pub(crate) mod arguments;
mod failure;
mod options;
mod results;

pub(crate) use failure::{Failure, Result, caught};
pub(crate) use options::{Keywords, Options};
pub(crate) use results::{ToPython, object, shown, unknown};
