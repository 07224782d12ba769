//! Reads messages in place, for replies that hold a thousand items. Decoding those into structs
//! would cost more than all else that is done with them.

/// The bytes are not a protobuf message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default)]
pub struct Malformed;

impl std::fmt::Display for Malformed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a malformed message")
    }
}

/// The value of a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field<'a> {
    /// A varint or a fixed-width number.
    Number(u64),
    /// Bytes, text or a nested message.
    Bytes(&'a [u8]),
}

/// Calls `visit` with the number and the value of each field of `message`.
#[inline(always)]
pub fn each<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let field = match tag & 7 {
            0 => Field::Number(varint(&mut message)?),
            1 => Field::Number(u64::from_le_bytes(chunk(&mut message)?)),
            2 => {
                let length = usize::try_from(varint(&mut message)?).map_err(|_| Malformed)?;
                Field::Bytes(message.split_off(..length).ok_or(Malformed)?)
            }
            kind => {
                let number;
                (number, message) = rare_field(kind, message)?;
                Field::Number(number)
            }
        };
        visit(tag >> 3, field)?;
    }
    Ok(())
}

/// It is out of line, so that the common kinds need no indirect jump.
#[cold]
fn rare_field(kind: u64, mut message: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let number = if kind == 5 { chunk(&mut message)? } else { return Err(Malformed) };
    Ok((u32::from_le_bytes(number).into(), message))
}

#[inline(always)]
fn varint(message: &mut &[u8]) -> Result<u64, Malformed> {
    if let [byte @ ..0x80, rest @ ..] = *message {
        *message = rest;
        return Ok((*byte).into());
    }
    let (mut value, mut shift) = (0, 0);
    while shift < u64::BITS {
        let byte = *message.split_off_first().ok_or(Malformed)?;
        value |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
        shift += 7;
    }
    Err(Malformed)
}

#[inline]
fn chunk<const N: usize>(message: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (bytes, rest) = message.split_first_chunk().ok_or(Malformed)?;
    *message = rest;
    Ok(*bytes)
}

/// The response to one get, put, delete or range delete.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the names are those of the wire schema")]
pub struct Outcome<'a> {
    pub status: i32,
    /// An encoded `Version`.
    pub version: Option<&'a [u8]>,
    pub value: &'a [u8],
    pub key: Option<&'a [u8]>,
    pub secondary_index_key: Option<&'a [u8]>,
}

impl<'a> Outcome<'a> {
    /// Reads a `GetResponse`.
    #[inline(always)]
    pub fn of_get(message: &'a [u8]) -> Result<Self, Malformed> {
        Self::read(message, 4)
    }

    /// Reads a `PutResponse`, a `DeleteResponse` or a `DeleteRangeResponse`.
    #[inline(always)]
    pub fn of_write(message: &'a [u8]) -> Result<Self, Malformed> {
        Self::read(message, 3)
    }

    #[inline(always)]
    fn read(message: &'a [u8], key_field: u64) -> Result<Self, Malformed> {
        let mut outcome = Self::default();
        each(message, |number, field| {
            match (number, field) {
                (1, Field::Number(status)) => outcome.status = status as i32,
                (2, Field::Bytes(version)) => outcome.version = Some(version),
                (_, Field::Bytes(key)) if number == key_field => outcome.key = Some(key),
                (3, Field::Bytes(value)) => outcome.value = value,
                (5, Field::Bytes(key)) => outcome.secondary_index_key = Some(key),
                _ => {}
            }
            Ok(())
        })?;
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::messages::{GetResponse, PutResponse, Version};

    #[test]
    fn outcomes_read_as_prost_wrote_them() {
        let version = Version { version_id: -1, created_timestamp: 7, ..Version::default() };
        let (value, key) = (Some(vec![9; 300].into()), Some("k".into()));
        let get = GetResponse {
            status: 1,
            version: Some(version.clone()),
            value,
            key,
            secondary_index_key: Some("s".into()),
        };
        let (get, encoded) = (get.encode_to_vec(), version.encode_to_vec());
        let expected = Outcome {
            status: 1,
            version: Some(&encoded),
            value: &[9; 300],
            key: Some(b"k"),
            secondary_index_key: Some(b"s"),
        };
        assert_eq!(Outcome::of_get(&get), Ok(expected));

        let put = PutResponse { status: -2, version: None, key: Some("k".into()) }.encode_to_vec();
        assert_eq!(
            Outcome::of_write(&put),
            Ok(Outcome { status: -2, key: Some(b"k"), ..Outcome::default() })
        );
    }

    #[test]
    fn whatever_prost_finds_cut_short_is_malformed() {
        let version = Version {
            version_id: 300,
            created_timestamp: 1,
            client_identity: Some("me".into()),
            ..Version::default()
        };
        let whole = version.encode_to_vec();
        for cut in (0..=whole.len()).map(|length| &whole[..length]) {
            assert_eq!(each(cut, |_, _| Ok(())).is_ok(), Version::decode(cut).is_ok(), "{cut:?}");
        }
    }
}
