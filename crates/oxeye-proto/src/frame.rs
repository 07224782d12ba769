//! gRPC's message framing: a compression flag, a big-endian length, then the message.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;
use prost::encoding::encoded_len_varint;

/// The length of a frame's header.
pub const HEADER: usize = 5;

/// Encodes `message` as one frame.
pub fn encode(message: &impl Message) -> Bytes {
    build(message.encoded_len(), |buffer| {
        message.encode(buffer).expect("a vector grows as needed");
    })
}

/// Frames what `write` appends, which is expected to take about `capacity` bytes.
pub fn build(capacity: usize, write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut buffer = Vec::with_capacity(HEADER + capacity);
    buffer.extend_from_slice(&[0; HEADER]);
    write(&mut buffer);
    seal(buffer)
}

/// Frames a message that was written after [`HEADER`] bytes of room.
pub fn seal(mut buffer: Vec<u8>) -> Bytes {
    let header = header(buffer.len() - HEADER);
    buffer[..HEADER].copy_from_slice(&header);
    buffer.into()
}

/// Appends an encoded message to `frames` as one more frame.
pub fn append(frames: &mut Vec<u8>, message: &[u8]) {
    frames.extend_from_slice(&header(message.len()));
    frames.extend_from_slice(message);
}

fn header(length: usize) -> [u8; HEADER] {
    let [a, b, c, d] = u32::try_from(length).expect("messages are below 4 GiB").to_be_bytes();
    [0, a, b, c, d]
}

/// Appends a varint. Unlike prost's, it is inlined.
#[inline(always)]
pub fn encode_varint(mut value: u64, buffer: &mut Vec<u8>) {
    while value >= 0x80 {
        buffer.push(value as u8 | 0x80);
        value >>= 7;
    }
    buffer.push(value as u8);
}

/// Writes a `bytes` field whose number is below 16, straight from a slice.
#[inline]
pub fn bytes_field(number: u8, bytes: &[u8], buffer: &mut Vec<u8>) {
    buffer.push(number << 3 | 2);
    encode_varint(bytes.len() as u64, buffer);
    buffer.extend_from_slice(bytes);
}

/// The length of what [`bytes_field`] writes.
#[inline]
pub fn bytes_field_len(bytes: &[u8]) -> usize {
    1 + encoded_len_varint(bytes.len() as u64) + bytes.len()
}

/// Why a stream's next message cannot be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unreadable {
    /// It is compressed, which no peer of ours agrees to.
    Compressed,
    /// It has this many bytes, which is past the limit.
    TooLong(usize),
}

/// Cuts a stream's bytes into messages. One that comes in one piece is not copied.
#[derive(Debug, Default)]
pub struct Deframer {
    unread: Bytes,
    /// The start of a header or a message that came in several pieces.
    partial: BytesMut,
    /// Set between a header and the end of its message.
    length: Option<usize>,
}

impl Deframer {
    /// Takes the next piece of the stream, after a method has returned `None` for lack of it.
    pub fn push(&mut self, piece: Bytes) {
        assert!(self.unread.is_empty(), "the last piece has not been used up");
        self.unread = piece;
    }

    /// The next message, if all of it has come.
    pub fn next(&mut self, limit: usize) -> Result<Option<Bytes>, Unreadable> {
        Ok(self.length(limit)?.and_then(|_| self.message()))
    }

    /// The next message's length, if its header has come. No memory is set aside for it yet.
    pub fn length(&mut self, limit: usize) -> Result<Option<usize>, Unreadable> {
        if self.length.is_none()
            && let Some(mut header) = self.take(HEADER)
        {
            self.length = match (header.get_u8(), header.get_u32() as usize) {
                (1.., _) => return Err(Unreadable::Compressed),
                (_, length) if length > limit => return Err(Unreadable::TooLong(length)),
                (_, length) => Some(length),
            };
        }
        Ok(self.length)
    }

    /// The message whose [`length`](Self::length) is known, if all of it has come.
    pub fn message(&mut self) -> Option<Bytes> {
        self.take(self.length?).inspect(|_| self.length = None)
    }

    /// Whether the stream may end here.
    pub fn is_between_messages(&self) -> bool {
        self.length.is_none() && self.partial.is_empty()
    }

    fn take(&mut self, length: usize) -> Option<Bytes> {
        if self.partial.is_empty() && self.unread.len() >= length {
            return Some(self.unread.split_to(length));
        }
        let (missing, piece) = (length - self.partial.len(), &mut self.unread);
        if piece.is_empty() {
            // An empty slice would still keep the last piece's buffer.
            *piece = Bytes::new();
            return None;
        }
        self.partial.reserve(missing);
        self.partial.extend_from_slice(&piece.split_to(missing.min(piece.len())));
        (self.partial.len() == length).then(|| std::mem::take(&mut self.partial).freeze())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_whole_however_the_stream_is_cut() {
        let (messages, mut stream) = ([&b"first"[..], b"", &[7; 300]], Vec::new());
        messages.iter().for_each(|message| append(&mut stream, message));
        for size in 1..=stream.len() {
            let (mut deframer, mut found) = (Deframer::default(), Vec::new());
            for piece in stream.chunks(size) {
                deframer.push(Bytes::copy_from_slice(piece));
                found.extend(std::iter::from_fn(|| deframer.next(300).unwrap()));
            }
            assert_eq!(found, messages);
            assert!(deframer.is_between_messages());
        }
    }

    #[test]
    fn a_long_a_compressed_and_a_cut_message_are_told_apart() {
        let read = |bytes: &'static [u8]| {
            let mut deframer = Deframer::default();
            deframer.push(bytes.into());
            deframer.next(3).map(|_| deframer.is_between_messages())
        };
        assert_eq!(read(&[0, 0, 0, 0, 4]), Err(Unreadable::TooLong(4)));
        assert_eq!(read(&[1, 0, 0, 0, 1]), Err(Unreadable::Compressed));
        assert_eq!([read(&[0, 0]), read(&[0, 0, 0, 0, 3, 1])], [Ok(false); 2]);
    }
}
