//! Keys and values: bytes that are easy to use as text.

use std::borrow::{Borrow, Cow};
use std::cmp::Ordering;
use std::fmt::{self, Write as _};
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use bytes::Bytes;

const INLINE_BYTES: usize = 39;
/// Shorter pieces of a reply are copied, so that keeping one does not keep the whole reply.
const SHARED_FROM: usize = 16 << 10;

/// Immutable bytes that are cheap to clone. Short ones need no allocation.
#[derive(Clone)]
enum Blob {
    Inline(Inline),
    Shared(Bytes),
}

/// The bytes, and their number last. It is whole words, since moving it in pieces of odd sizes
/// stalls the processor.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Inline([u8; INLINE_BYTES + 1]);

impl Blob {
    #[inline]
    fn copy(source: &[u8]) -> Self {
        if source.len() > INLINE_BYTES {
            return Self::Shared(Bytes::copy_from_slice(source));
        }
        let mut bytes = [source.len() as u8; INLINE_BYTES + 1];
        bytes[..source.len()].copy_from_slice(source);
        Self::Inline(Inline(bytes))
    }
}

macro_rules! blob {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name(Blob);

        impl $name {
            /// The bytes.
            #[inline]
            pub fn as_bytes(&self) -> &[u8] {
                match &self.0 {
                    Blob::Inline(Inline(bytes)) => &bytes[..usize::from(bytes[INLINE_BYTES])],
                    Blob::Shared(bytes) => bytes,
                }
            }

            /// The text, if the bytes are UTF-8.
            pub fn as_str(&self) -> Option<&str> {
                str::from_utf8(self).ok()
            }

            /// The text, with U+FFFD in the place of bytes that are not UTF-8.
            pub fn to_string_lossy(&self) -> Cow<'_, str> {
                String::from_utf8_lossy(self)
            }

            #[inline]
            pub(crate) fn from_wire(bytes: &Bytes) -> Self {
                Self::part_of(bytes, bytes)
            }

            /// `part` lies within `reply`.
            #[inline]
            pub(crate) fn part_of(reply: &Bytes, part: &[u8]) -> Self {
                if part.len() < SHARED_FROM { Self(Blob::copy(part)) } else { reply.slice_ref(part).into() }
            }
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                Self(Blob::copy(&[]))
            }
        }

        impl Deref for $name {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                self.as_bytes()
            }
        }

        impl AsRef<[u8]> for $name {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl Borrow<[u8]> for $name {
            fn borrow(&self) -> &[u8] {
                self
            }
        }

        impl<T: AsRef<[u8]> + ?Sized> From<&T> for $name {
            #[inline]
            fn from(bytes: &T) -> Self {
                Self(Blob::copy(bytes.as_ref()))
            }
        }

        impl From<Bytes> for $name {
            #[inline]
            fn from(bytes: Bytes) -> Self {
                Self(Blob::Shared(bytes))
            }
        }

        impl From<Vec<u8>> for $name {
            fn from(bytes: Vec<u8>) -> Self {
                if bytes.len() <= INLINE_BYTES { Self::from(&bytes) } else { Bytes::from(bytes).into() }
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                text.into_bytes().into()
            }
        }

        impl From<$name> for Bytes {
            fn from(blob: $name) -> Self {
                match blob.0 {
                    Blob::Shared(bytes) => bytes,
                    Blob::Inline(_) => Bytes::copy_from_slice(&blob),
                }
            }
        }

        impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for $name {
            fn eq(&self, other: &T) -> bool {
                self.as_bytes() == other.as_ref()
            }
        }

        impl Eq for $name {}

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl Ord for $name {
            fn cmp(&self, other: &Self) -> Ordering {
                self.as_bytes().cmp(other.as_bytes())
            }
        }

        impl Hash for $name {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.as_bytes().hash(state);
            }
        }

        /// Shows the text, with control characters and bytes that are not UTF-8 escaped, so it is
        /// safe in a log or a terminal. For the exact text use [`as_str`](Self::as_str).
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&Escaped(self).to_string())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "\"{}\"", Escaped(self))
            }
        }
    };
}

blob! {
    /// A record's key.
    ///
    /// Keys are bytes, because other clients can store keys that are not UTF-8. They convert from
    /// and compare with strings. [`Ord`] is the order of the bytes; a namespace's own order is
    /// [`KeyOrder::compare`](crate::KeyOrder::compare).
    ///
    /// ```
    /// let key = oxeye::Key::from("/config/limit");
    /// assert_eq!(key, "/config/limit");
    /// assert_eq!(oxeye::Key::from(b"a\xfe\n").to_string(), r"a\xfe\n");
    /// ```
    Key
}

blob! {
    /// A record's value: any bytes. Converting from `Vec<u8>`, `String` or [`Bytes`] does not copy
    /// a large one.
    Value
}

/// Bytes from outside, shown as one line of harmless text.
pub(crate) struct Escaped<'a>(pub(crate) &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                if c.is_control() { write!(f, "{}", c.escape_debug()) } else { f.write_char(c) }?;
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_long_keys_keep_their_bytes() {
        for length in [0, 1, INLINE_BYTES, INLINE_BYTES + 1, SHARED_FROM] {
            let bytes = Bytes::from(vec![7; length]);
            assert_eq!(Key::from(&bytes), bytes);
            assert_eq!(Key::from_wire(&bytes), Key::from(bytes.to_vec()));
            assert_eq!(Bytes::from(Key::from(&bytes)), bytes);
        }
    }

    #[test]
    fn a_key_cannot_drive_a_terminal() {
        assert_eq!(Key::from("é\u{1b}[2J\r\n").to_string(), r"é\u{1b}[2J\r\n");
    }
}
