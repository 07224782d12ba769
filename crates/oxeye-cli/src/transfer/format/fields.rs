//! The fields of a line, as text. What is not needed is skipped, and takes no memory.

use std::fmt;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// An object may have this many fields, and a list this many items.
const MOST: usize = 1024;

pub(super) struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Whether the field is there, even as null.
    pub(super) fn has(&self, name: &str) -> bool {
        self.names().any(|other| other == name)
    }

    pub(super) fn are_null(&self) -> bool {
        self.0.iter().all(|(_, value)| value.get() == "null")
    }

    /// The field's value, unless it is missing or null. `kind` is for the error.
    pub(super) fn get<T: Deserialize<'a>>(&self, name: &str, kind: &str) -> Result<Option<T>> {
        let Some((_, value)) = self.0.iter().find(|(other, _)| other == name) else {
            return Ok(None);
        };
        // The parser's own message would quote the value, however long that is.
        serde_json::from_str(value.get()).ok().with_context(|| format!("\"{name}\" is not {kind}"))
    }

    /// The bytes of `name`, or of `name_base64`.
    pub(super) fn bytes(&self, name: &str) -> Result<Option<Bytes>> {
        let (kind, encoded) = ("a string; put it in quotes", format!("{name}_base64"));
        match (self.get::<String>(name, kind)?, self.get::<String>(&encoded, kind)?) {
            (text, None) => Ok(text.map(Bytes::from)),
            (None, Some(text)) => {
                let bytes = BASE64_STANDARD.decode(text);
                Ok(Some(bytes.with_context(|| format!("\"{encoded}\" is not base64"))?.into()))
            }
            (Some(_), Some(_)) => bail!("it has both \"{name}\" and \"{encoded}\""),
        }
    }

    pub(super) fn required_bytes(&self, name: &str) -> Result<Bytes> {
        self.bytes(name)?.with_context(|| format!("it has no \"{name}\" or \"{name}_base64\""))
    }
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            if self.has(&name) {
                return Err(M::Error::custom(format_args!("the field \"{name:.40}\" comes twice")));
            }
            if self.0.len() == MOST {
                return Err(M::Error::custom(format_args!("it has over {MOST} fields")));
            }
            self.0.push((name, value));
        }
        Ok(self)
    }
}

/// The items of a list, as text.
pub(super) struct Items<'a>(pub(super) Vec<&'a RawValue>);

impl<'a> Deserialize<'a> for Items<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Items(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Items<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<S: SeqAccess<'a>>(mut self, mut list: S) -> Result<Self, S::Error> {
        while let Some(item) = list.next_element()? {
            if self.0.len() == MOST {
                return Err(S::Error::invalid_length(MOST + 1, &self));
            }
            self.0.push(item);
        }
        Ok(self)
    }
}
