//! What passes between a machine's first process and its file server. Both are compiled with this file.
//!
//! The machine sends one request of FUSE at a time, and gets its reply and a trailer. A checkpoint can cut either at any
//! byte, so a server begins with a *reset*: enough padding to spoil a reply that was cut, and a nonce. The machine
//! repeats the nonce and then its request, and the server passes over whatever comes before that nonce.

use std::io::{self, Read};

/// The most that one request writes or reads.
pub const MAX_DATA_BYTES: usize = 128 << 10;
pub const MAX_MESSAGE_BYTES: usize = MAX_DATA_BYTES + 4096;
pub const REQUEST_HEADER_BYTES: usize = 40;
pub const REPLY_HEADER_BYTES: usize = 16;
/// The worker's time, in nanoseconds since 1970, and `END`.
const TRAILER_BYTES: usize = 9;
const END: u8 = 1;
const PADDING: u8 = 0xff;
const BEFORE_NONCE: u8 = 0;
const LENGTH_BYTES: usize = 4;

/// No byte has its highest bit set. It is also the machine's fresh randomness.
pub type Nonce = [u8; 48];

#[derive(Debug, PartialEq)]
pub enum Message {
    /// The reply is at the start of the buffer.
    Reply {
        length: usize,
        time_nanos: u64,
    },
    Reset(Nonce),
}

/// All have one but `FORGET`, `INTERRUPT` and `BATCH_FORGET`.
pub fn has_reply(request: &[u8]) -> bool {
    !matches!(request.get(4..8), Some([2 | 36 | 42, 0, 0, 0]))
}

pub fn trailer(time_nanos: u64) -> [u8; TRAILER_BYTES] {
    let mut trailer = [END; TRAILER_BYTES];
    trailer[..8].copy_from_slice(&time_nanos.to_le_bytes());
    trailer
}

/// Only the last reply can have been cut.
pub fn reset(last_reply_bytes: usize, nonce: &Nonce) -> Vec<u8> {
    let mut reset = vec![PADDING; last_reply_bytes + TRAILER_BYTES + LENGTH_BYTES];
    reset.push(BEFORE_NONCE);
    reset.extend_from_slice(nonce);
    reset
}

/// `buffer` has `MAX_MESSAGE_BYTES`.
pub fn read_message(port: &mut impl Read, buffer: &mut [u8]) -> io::Result<Message> {
    let mut length = [0; LENGTH_BYTES];
    port.read_exact(&mut length)?;
    buffer[..LENGTH_BYTES].copy_from_slice(&length);
    let length = u32::from_le_bytes(length) as usize;
    if (REPLY_HEADER_BYTES..=MAX_MESSAGE_BYTES).contains(&length) {
        let mut trailer = [0; TRAILER_BYTES];
        port.read_exact(&mut buffer[LENGTH_BYTES..length])?;
        port.read_exact(&mut trailer)?;
        if let [time @ .., END] = trailer {
            return Ok(Message::Reply { length, time_nanos: u64::from_le_bytes(time) });
        }
    }
    read_nonce(port).map(Message::Reset)
}

/// A reset can itself be cut, and followed by another.
fn read_nonce(port: &mut impl Read) -> io::Result<Nonce> {
    let mut nonce: Nonce = [0; _];
    let mut filled = None;
    while filled != Some(nonce.len()) {
        let mut byte = [0];
        port.read_exact(&mut byte)?;
        filled = match (byte, filled) {
            ([PADDING], _) => None,
            ([byte], None) => (byte == BEFORE_NONCE).then_some(0),
            ([byte], Some(filled)) => {
                nonce[filled] = byte;
                Some(filled + 1)
            }
        };
    }
    Ok(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_is_found_wherever_a_reply_or_an_earlier_reset_was_cut() {
        let reply = [&24_u32.to_le_bytes()[..], &[0, 1, 0xff, 0, 1].repeat(4)].concat();
        let (first, second) = ([1; 48], [2; 48]);
        let sent = [&reply[..], &trailer(7)].concat();
        let (first_reset, mut buffer) = (reset(reply.len(), &first), vec![0; MAX_MESSAGE_BYTES]);
        for cut in 0..=sent.len() {
            for second_cut in 0..=first_reset.len() {
                let bytes = [&sent[..cut], &first_reset[..second_cut], &reset(reply.len(), &second)].concat();
                let mut port = &bytes[..];
                let mut next = || read_message(&mut port, &mut buffer).unwrap();
                if cut == sent.len() {
                    assert_eq!(next(), Message::Reply { length: reply.len(), time_nanos: 7 });
                }
                if second_cut == first_reset.len() {
                    assert_eq!(next(), Message::Reset(first));
                }
                assert_eq!(next(), Message::Reset(second), "cut at {cut} and {second_cut}");
                assert!(port.is_empty());
            }
        }
    }
}
