//! How a frame is stored. A large one is compressed, since NATS pays for each byte in every replica and copy.
//!
//! It is then the byte 0xC1, which starts no MessagePack, the frame's length in 4 little-endian bytes, and one LZ4 block.

use bytes::Bytes;
use sandfleet_events::MAX_MESSAGE_BYTES;

const MARK: u8 = 0xC1;
/// Below this, the cost of a message is all in its fsync.
const SMALLEST_PACKED: usize = 4 << 10;
/// No LZ4 block does better.
const BEST_RATIO: usize = 255;

pub(crate) fn pack(frame: Bytes) -> Bytes {
    if frame.len() < SMALLEST_PACKED {
        return frame;
    }
    let packed = [&[MARK][..], &lz4_flex::compress_prepend_size(&frame)].concat();
    if packed.len() < frame.len() { packed.into() } else { frame }
}

/// What cannot be unpacked is given back as it is, and is then no frame.
pub(crate) fn unpack(stored: Bytes) -> Bytes {
    let unpacked = || {
        let (length, block) = stored.strip_prefix(&[MARK])?.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        (length <= MAX_MESSAGE_BYTES.min(block.len() * BEST_RATIO)).then_some(())?;
        lz4_flex::decompress(block, length).ok().filter(|frame| frame.len() == length)
    };
    unpacked().map_or(stored, Bytes::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_frame_shrinks_and_every_frame_reads_back() {
        for length in [0, SMALLEST_PACKED - 1, SMALLEST_PACKED, MAX_MESSAGE_BYTES] {
            let frame = Bytes::from(vec![0x84; length]);
            let stored = pack(frame.clone());
            assert_eq!((stored.len() < length, unpack(stored)), (length >= SMALLEST_PACKED, frame));
        }
    }

    #[test]
    fn a_cut_block_or_a_false_length_is_not_unpacked() {
        let stored = pack(Bytes::from(b"an event, ".repeat(1000)));
        let lying = [1, 10_001, 1 << 20, u32::MAX]
            .map(|length| [&[MARK], &length.to_le_bytes()[..], &stored[5..]].concat().into());
        for damaged in (0..stored.len()).map(|end| stored.slice(..end)).chain(lying) {
            assert_eq!(unpack(damaged.clone()), damaged);
        }
    }
}
