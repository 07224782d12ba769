//! The options that several commands share.

mod connection;
mod given;
pub(crate) mod values;

use std::path::PathBuf;

use anyhow::{Context, Result};

pub(crate) use self::connection::{Connection, HEADING, Target, read_setting};
pub(crate) use self::given::Given;

/// Where files go that the program keeps between runs. Only their owner can read them.
pub(crate) fn state_directory() -> Result<PathBuf> {
    let given = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let base = given.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let directory = base.context("there is no home directory")?.join("oxeye");
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    let made = builder.recursive(true).create(&directory);
    made.with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory)
}
