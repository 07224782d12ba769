//! Keys and values in serde: text where people read it and it is UTF-8, and else bytes.

use serde::de::{Deserialize, Deserializer};
use serde::ser::{Serialize, Serializer};

use crate::types::Result;

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "a string or an array of bytes")]
enum Readable {
    Text(String),
    Bytes(Vec<u8>),
}

macro_rules! blobs {
    ($($name:ident)*) => {$(
        impl Serialize for super::$name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match self.as_str().filter(|_| serializer.is_human_readable()) {
                    Some(text) => serializer.serialize_str(text),
                    None => self.as_bytes().serialize(serializer),
                }
            }
        }

        impl<'de> Deserialize<'de> for super::$name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if !deserializer.is_human_readable() {
                    return Vec::deserialize(deserializer).map(Self::from);
                }
                Readable::deserialize(deserializer).map(|found| match found {
                    Readable::Text(text) => text.into(),
                    Readable::Bytes(bytes) => bytes.into(),
                })
            }
        }
    )*};
}

blobs!(Key Value);
