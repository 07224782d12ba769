//! The kinds of value that options take.

use std::ffi::OsString;
use std::time::Duration;

use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};
use clap::{Arg, Args};
use oxeye::{Key, KeyOrder};

/// A key with the argument's exact bytes.
pub(crate) fn key() -> impl TypedValueParser<Value = Key> {
    OsStringValueParser::new().map(|text: OsString| text.into_encoded_bytes().into())
}

/// `NAME=VALUE`, split at the first `=`.
pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it needs two parts with `=` between them")?;
    Ok((name.into(), value.into()))
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    (text.trim().to_ascii_lowercase().parse::<jiff::SignedDuration>().ok())
        .and_then(|duration| duration.try_into().ok())
        .ok_or("write a duration with its unit, like 500ms, 2s or 1h30m")
}

pub(crate) fn key_order(text: &str) -> Result<KeyOrder, &'static str> {
    match &*text.to_ascii_lowercase() {
        "hierarchical" => Ok(KeyOrder::Hierarchical),
        "natural" => Ok(KeyOrder::Natural),
        _ => Err("it is `hierarchical` or `natural`"),
    }
}

/// A duration, or none for `off`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Interval(pub(crate) Option<Duration>);

pub(crate) fn interval(text: &str) -> Result<Interval, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Interval(None));
    }
    duration(text).map(|every| Interval(Some(every))).map_err(|why| format!("{why}, or `off`"))
}

/// Makes `arg` take the forms `--flag`, `--flag=true` and `--flag=false`.
pub(crate) fn switch(arg: Arg) -> Arg {
    arg.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
}

#[derive(Args)]
pub(crate) struct Partition {
    /// Pick the shard by this key instead of the record's own
    #[arg(short, long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    partition_key: Option<Key>,
}

impl Partition {
    pub(crate) fn key(&self) -> Option<Key> {
        non_empty(&self.partition_key)
    }
}

/// As in Oxia's command line, an empty partition key or index name stands for none.
pub(crate) fn non_empty(key: &Option<Key>) -> Option<Key> {
    key.clone().filter(|key| !key.is_empty())
}

/// Sets a builder's option if there is a value for it.
pub(crate) trait Maybe: Sized {
    fn maybe<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<B> Maybe for B {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_written_as_for_oxia() {
        for (text, millis) in [
            ("500ms", 500),
            ("2s", 2000),
            ("2S", 2000),
            ("1.5s", 1500),
            ("1h30m", 5_400_000),
            ("1h0m0s", 3_600_000),
            ("0", 0),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["5", "-1s", "", "soon", "off"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert_eq!(interval("Off"), Ok(Interval(None)));
    }
}
