//! The export format. Every line stands alone, so files can be filtered, split and joined.

use std::collections::BTreeMap;
use std::ops::{Not, RangeInclusive};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use oxeye::{Key, Record, Value};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;

use super::stored::PartitionKey;
use crate::output::json::{Field, RecordLine};

const VERSION: u64 = 1;

/// A line as `export` writes it.
#[derive(Serialize)]
pub(super) struct Exported<'a> {
    #[serde(flatten)]
    record: RecordLine<'a>,
    #[serde(flatten)]
    partition_key: Option<Field<'a>>,
    /// Null for a record that is known to have none.
    #[serde(rename = "partition_key", skip_serializing_if = "Option::is_none")]
    no_partition_key: Option<()>,
    shard_hashes: [u32; 2],
    format: u64,
    #[serde(skip_serializing_if = "Not::not")]
    first: bool,
    #[serde(skip_serializing_if = "Not::not")]
    last: bool,
}

impl<'a> Exported<'a> {
    pub(super) fn new(
        record: &'a Record,
        partition_key: &'a PartitionKey,
        shard_hashes: [u32; 2],
        first: bool,
        last: bool,
    ) -> Self {
        let (partition_key, no_partition_key) = match partition_key {
            PartitionKey::Unknown => (None, None),
            PartitionKey::None => (None, Some(())),
            PartitionKey::Some(key) => (Some(Field("partition_key", key)), None),
        };
        let record = RecordLine::new(record);
        Self { record, partition_key, no_partition_key, shard_hashes, format: VERSION, first, last }
    }
}

/// What `import` takes from a line.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) value: Value,
    pub(super) partition_key: Option<Key>,
    /// Whether the line says that the record has none.
    pub(super) has_no_partition_key: bool,
    pub(super) indexes: Vec<Index>,
    pub(super) ephemeral: bool,
    /// The hashes of the shard that held the record.
    pub(super) origin: Option<RangeInclusive<u32>>,
    /// Whether the line names a shard, as all do that were read from a store.
    pub(super) from_store: bool,
    /// Whether it is the first or the last line of an export.
    pub(super) first: bool,
    pub(super) last: bool,
}

#[derive(Debug, Deserialize, PartialEq)]
pub(super) struct Index {
    pub(super) name: String,
    pub(super) key: String,
}

/// The fields whose absence would change a record without a word.
const MEANINGFUL: [&str; 8] = [
    "key",
    "key_base64",
    "value",
    "value_base64",
    "partition_key",
    "partition_key_base64",
    "indexes",
    "ephemeral",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    key: Option<Json>,
    key_base64: Option<String>,
    value: Option<Json>,
    value_base64: Option<String>,
    #[serde(deserialize_with = "present")]
    partition_key: Option<Option<String>>,
    partition_key_base64: Option<String>,
    indexes: Option<Vec<Index>>,
    ephemeral: Option<bool>,
    shard: Option<IgnoredAny>,
    shard_hashes: Option<[u32; 2]>,
    format: Option<u64>,
    first: bool,
    last: bool,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// Tells a field that is null from one that is left out.
fn present<'a, D: Deserializer<'a>>(field: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// Reads one line, which may be blank.
pub(super) fn parse(line: &[u8]) -> Result<Option<Entry>> {
    let text = str::from_utf8(line).ok().context("it is not UTF-8; save the file as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}').trim_end();
    match text.trim_start().chars().next() {
        None => return Ok(None),
        Some('{') => {}
        Some('[') => {
            bail!("it starts a JSON array; write one object a line, as `jq -c '.[]'` does")
        }
        Some(_) => bail!(r#"it is not a JSON object like {{"key":"/a","value":"1"}}"#),
    }
    let fields: Fields = serde_json::from_str(text).or_else(|error| {
        // A later format may give the fields other types.
        let format =
            serde_json::from_str::<Json>(text).ok().and_then(|json| json["format"].as_u64());
        check_version(format).and(Err(explain(&error, text)))
    })?;
    check_version(fields.format)?;
    check_spelling(fields.others.keys())?;
    let origin = fields.shard_hashes.map(|[min, max]| min..=max);
    ensure!(!origin.as_ref().is_some_and(RangeInclusive::is_empty), "\"shard_hashes\" must rise");
    let has_no_partition_key = fields.partition_key == Some(None);
    let partition_key = match (fields.partition_key.flatten(), fields.partition_key_base64) {
        (None, None) => None,
        (text, base64) => Some(bytes("partition_key", text.map(Json::String), base64)?.into()),
    };
    Ok(Some(Entry {
        key: bytes("key", fields.key, fields.key_base64)?.into(),
        value: bytes("value", fields.value, fields.value_base64)?.into(),
        partition_key,
        has_no_partition_key,
        indexes: fields.indexes.unwrap_or_default(),
        ephemeral: fields.ephemeral.unwrap_or_default(),
        origin,
        from_store: fields.shard.is_some(),
        first: fields.first,
        last: fields.last,
    }))
}

fn check_version(format: Option<u64>) -> Result<()> {
    let format = format.unwrap_or(VERSION);
    ensure!(format <= VERSION, "it has format {format}, and this oxeye reads up to {VERSION}");
    Ok(())
}

fn check_spelling<'a>(unknown: impl Iterator<Item = &'a String>) -> Result<()> {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase())
    }
    for name in unknown {
        if let Some(meant) = MEANINGFUL.iter().find(|known| letters(known).eq(letters(name))) {
            bail!("the field {name:?} must be written {meant:?}");
        }
    }
    Ok(())
}

fn explain(error: &serde_json::Error, text: &str) -> anyhow::Error {
    if error.is_eof() {
        return anyhow!(
            "its JSON object does not end: the file is cut short, or the object is spread over several lines (`jq -c .` joins them)"
        );
    }
    let read = text.get(..error.column()).unwrap_or(text);
    if read.contains("}\r") {
        return anyhow!("its lines end in CR alone; save the file with LF or CRLF");
    }
    // The parser saw only this line, so its line number would mislead. It names no field.
    let cause = error.to_string().replace(" at line 1 column ", " at column ");
    match read.rsplit_once("\":").and_then(|(before, _)| before.rsplit_once('"')) {
        Some((_, field)) => anyhow!("{cause}, after the field name \"{field:.40}\""),
        None => anyhow!(cause),
    }
}

fn bytes(name: &str, text: Option<Json>, base64: Option<String>) -> Result<Vec<u8>> {
    match (text, base64) {
        (Some(Json::String(text)), None) => Ok(text.into_bytes()),
        (Some(_), None) => bail!("\"{name}\" is not a string; put it in quotes"),
        (None, Some(encoded)) => BASE64_STANDARD
            .decode(encoded)
            .with_context(|| format!("\"{name}_base64\" is not base64")),
        (None, None) => bail!("it has no \"{name}\" or \"{name}_base64\""),
        (Some(_), Some(_)) => bail!("it has both \"{name}\" and \"{name}_base64\""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_as_people_save_it_is_the_clean_one() {
        let clean = Entry { key: "/a".into(), value: " 1\r\n".into(), ..Entry::default() };
        for (before, after) in [("", ""), ("\u{feff}", "\r\n"), (" \t", " \n")] {
            let line = format!(r#"{before}{{"value":" 1\r\n", "key":"/a", "more":[]}}{after}"#);
            assert_eq!(parse(line.as_bytes()).unwrap().as_ref(), Some(&clean));
        }
        assert_eq!(parse("\u{feff} \r\n".as_bytes()).unwrap(), None);
    }

    #[test]
    fn a_bad_line_is_refused_with_its_cause() {
        for (line, cause) in [
            (&b"\xff\xfe{\0"[..], "not UTF-8"),
            (b"{}\r{}", "CR alone"),
            (br#"{"key":"a","ephemeral":"yes","value":""}"#, r#"field name "ephemeral""#),
            (b"key,value", "not a JSON object"),
            (br#"[{"key":"a","value":""}]"#, "JSON array"),
            (br#"{"key":"a","val"#, "does not end"),
            (br#"{"key":"a"}"#, r#"no "value""#),
            (br#"{"key":"a","value":null}"#, r#"no "value""#),
            (br#"{"key":"a","value":1}"#, r#""value" is not a string"#),
            (br#"{"key":"a","value":"","value_base64":""}"#, "both"),
            (br#"{"key_base64":"!","value":""}"#, r#""key_base64" is not base64"#),
            (br#"{"key":"a","key":"b","value":""}"#, "duplicate field `key` at column"),
            (br#"{"Key":"a","value":""}"#, r#""Key" must be written "key""#),
            (br#"{"key":"a","value":"","partitionKey":"p"}"#, r#"written "partition_key""#),
            (br#"{"key":"a","value":"","shard_hashes":[2,1]}"#, "must rise"),
            (br#"{"key":"a","value":"","format":2}"#, "format 2"),
            (br#"{"shard_hashes":"new","format":2}"#, "format 2"),
        ] {
            let error = parse(line).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
