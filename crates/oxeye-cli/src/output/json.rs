//! The parts that many JSON lines share.

use std::fmt::Write as _;

use base64::prelude::{BASE64_STANDARD, Engine};
use oxeye::{Record, Version};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

/// To be flattened into an object: `"name"` if the bytes are UTF-8, else `"name_base64"`.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a>(pub(crate) &'static str, pub(crate) &'a [u8]);

impl Serialize for Field<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(name, bytes) = *self;
        let mut object = serializer.serialize_map(Some(1))?;
        match str::from_utf8(bytes) {
            Ok(text) => object.serialize_entry(name, text),
            Err(_) => {
                object.serialize_entry(&format!("{name}_base64"), &BASE64_STANDARD.encode(bytes))
            }
        }?;
        object.end()
    }
}

/// A record, or the result of a put.
#[derive(Serialize)]
pub(crate) struct RecordLine<'a> {
    #[serde(flatten)]
    pub(crate) key: Field<'a>,
    #[serde(flatten)]
    pub(crate) value: Option<Field<'a>>,
    pub(crate) version_id: i64,
    pub(crate) created_timestamp: jiff::Timestamp,
    pub(crate) modified_timestamp: jiff::Timestamp,
    pub(crate) modifications_count: i64,
    pub(crate) ephemeral: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) session_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) client_identity: Option<&'a str>,
    #[serde(flatten)]
    pub(crate) index_key: Option<Field<'a>>,
    pub(crate) shard: i64,
}

impl<'a> RecordLine<'a> {
    pub(crate) fn without_value(key: &'a [u8], version: &'a Version, shard: i64) -> Self {
        Self {
            key: Field("key", key),
            value: None,
            version_id: version.id,
            created_timestamp: timestamp(version.created_ms),
            modified_timestamp: timestamp(version.modified_ms),
            modifications_count: version.modifications,
            ephemeral: version.is_ephemeral(),
            session_id: version.session_id,
            client_identity: version.client_identity.as_deref(),
            index_key: None,
            shard,
        }
    }

    pub(crate) fn new(record: &'a Record) -> Self {
        Self {
            value: Some(Field("value", &record.value)),
            index_key: record.index_key.as_ref().map(|key| Field("index_key", key)),
            ..Self::without_value(&record.key, &record.version, record.shard)
        }
    }
}

/// A server's time. One past the year 9999 stands as the last that can be shown.
pub(crate) fn timestamp(unix_ms: u64) -> jiff::Timestamp {
    (unix_ms.try_into().ok())
        .and_then(|unix_ms| jiff::Timestamp::from_millisecond(unix_ms).ok())
        .unwrap_or(jiff::Timestamp::MAX)
}

/// Writes the `chosen` characters of a JSON text as `\u` escapes. They must occur only in strings.
pub(crate) fn escape(json: &str, chosen: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if chosen(c) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
