//! How a frame or a piece of a snapshot is stored. A large one is compressed, since NATS pays for each byte in every replica and copy.
//!
//! A compressed one is the byte 0xC1, which starts no MessagePack, its length in 4 little-endian bytes, and one LZ4 block.

use bytes::Bytes;
use sandfleet_events::MAX_MESSAGE_BYTES;

const MARK: u8 = 0xC1;
/// Below this, the cost of a message is all in its fsync.
const SMALLEST_PACKED: usize = 4 << 10;
/// No LZ4 block does better.
const BEST_RATIO: usize = 255;

pub fn pack(plain: Bytes) -> Bytes {
    let looks_packed = plain.starts_with(&[MARK]);
    if plain.len() < SMALLEST_PACKED && !looks_packed {
        return plain;
    }
    let packed = [&[MARK][..], &lz4_flex::compress_prepend_size(&plain)].concat();
    if packed.len() < plain.len() || looks_packed { packed.into() } else { plain }
}

/// What cannot be unpacked is given back as it is, and is then no frame.
pub fn unpack(stored: Bytes) -> Bytes {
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
    fn what_looks_packed_already_reads_back_too() {
        let piece = pack(Bytes::from(vec![0; SMALLEST_PACKED]));
        assert_eq!(unpack(pack(piece.clone())), piece);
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
