//! A value that is an argument or comes from stdin.

use anyhow::{Context, Result, ensure};
use clap::Args;
use oxeye::{Key, Value};
use tokio::io::AsyncReadExt;

use super::values::key;
use crate::exit::wrong_usage;

#[derive(Args)]
pub(crate) struct Given {
    /// The value, unless it comes from stdin
    #[arg(value_parser = key(), allow_negative_numbers = true)]
    value: Option<Key>,
    /// Read the value from stdin
    #[arg(short = 'c', long)]
    pub(crate) std_in: bool,
}

impl Given {
    pub(crate) fn check(&self) -> Result<()> {
        match (&self.value, self.std_in) {
            (None, false) => Err(wrong_usage("no value provided: give VALUE or --std-in")),
            (Some(_), true) => Err(wrong_usage("give VALUE or --std-in, not both")),
            _ => Ok(()),
        }
    }

    /// Stdin may have up to `most` bytes.
    pub(crate) async fn read(&self, most: usize) -> Result<Value> {
        if let Some(value) = &self.value {
            return Ok(value.into());
        }
        let (mut value, mut stdin) = (Vec::new(), tokio::io::stdin().take(most as u64 + 1));
        stdin.read_to_end(&mut value).await.context("cannot read stdin")?;
        ensure!(value.len() <= most, "the value is over {} MiB", most >> 20);
        Ok(value.into())
    }
}
