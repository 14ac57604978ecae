//! A frame: a byte for its kind, its stream, a number, any payload, and a checksum. Numbers are 4 big-endian bytes.
//!
//! The checksum is a CRC-32 that goes on from the last frame's, and at first from the handshake. So a frame that is
//! cut short, damaged, out of turn or from another session fails it.

use super::input::Break;

/// A frame fits a pipe.
pub(super) const MAX_FRAME_BYTES: usize = 64 << 10;
pub(super) const MAX_PAYLOAD_BYTES: usize = MAX_FRAME_BYTES - HEADER_BYTES - CHECKSUM_BYTES;
const HEADER_BYTES: usize = 9;
const CHECKSUM_BYTES: usize = 4;

pub(super) type StreamId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    /// Only the agent opens streams.
    Open,
    Data(&'a [u8]),
    /// The peer may send this many more bytes.
    Credit(usize),
    /// The sender will write no more.
    Finish,
    /// The sender will neither write nor read any more, and has forgotten the stream.
    Close,
}

pub(super) struct Decoded<'a> {
    pub stream: StreamId,
    pub frame: Frame<'a>,
    /// How many bytes the whole frame took.
    pub length: usize,
}

/// One direction of one session.
pub(super) struct Codec {
    checksum: u32,
}

impl Codec {
    pub fn new(seed: &[u8]) -> Self {
        Self { checksum: crc32fast::hash(seed) }
    }

    fn add_to_checksum(&mut self, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(bytes);
        self.checksum = hasher.finalize();
        self.checksum.to_be_bytes()
    }

    pub fn encode(&mut self, stream: StreamId, frame: Frame<'_>, out: &mut Vec<u8>) {
        let (kind, number) = match frame {
            Frame::Open => (b'O', 0),
            Frame::Data(payload) => (b'D', payload.len()),
            Frame::Credit(bytes) => (b'+', bytes),
            Frame::Finish => (b'F', 0),
            Frame::Close => (b'C', 0),
        };
        let start = out.len();
        out.push(kind);
        out.extend_from_slice(&stream.to_be_bytes());
        out.extend_from_slice(&(number as u32).to_be_bytes());
        if let Frame::Data(payload) = frame {
            out.extend_from_slice(payload);
        }
        let checksum = self.add_to_checksum(&out[start..]);
        out.extend_from_slice(&checksum);
    }

    /// The frame at the start of `bytes`. None until all of it is there.
    pub fn decode<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<Decoded<'a>>, Break> {
        let Some(&[kind, a, b, c, d, number @ ..]) = bytes.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let number = u32::from_be_bytes(number) as usize;
        let frame = match kind {
            b'O' => Frame::Open,
            b'D' if number <= MAX_PAYLOAD_BYTES => match bytes[HEADER_BYTES..].get(..number) {
                Some(payload) => Frame::Data(payload),
                None => return Ok(None),
            },
            b'+' => Frame::Credit(number),
            b'F' => Frame::Finish,
            b'C' => Frame::Close,
            _ => return Err(Break::Garbled),
        };
        let (covered, rest) = bytes.split_at(HEADER_BYTES + if kind == b'D' { number } else { 0 });
        let Some(checksum) = rest.first_chunk::<CHECKSUM_BYTES>() else { return Ok(None) };
        if *checksum != self.add_to_checksum(covered) {
            return Err(Break::Garbled);
        }
        let stream = u32::from_be_bytes([a, b, c, d]);
        Ok(Some(Decoded { stream, frame, length: covered.len() + CHECKSUM_BYTES }))
    }
}
