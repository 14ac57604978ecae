//! One object of the archive: a run of frames, or the snapshot at which an archive of a trimmed log begins.
//!
//! Its bytes are the line `sandfleet archive 2 NAME`, records, and the SHA-256 of all that. A record is its length in
//! 4 big-endian bytes, and a frame or a part of the snapshot, compressed as in NATS. No record has an `env` value.

use std::fmt;

use bytes::{Buf, Bytes};
use sandfleet_bus::internal::{pack, unpack};
use sandfleet_events::Digest;
use sandfleet_events::frame::{self, Frame, Head};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

const MAGIC: &str = "sandfleet archive 2";
const CHECKSUM_BYTES: usize = 32;
/// The largest piece is a snapshot, and no larger state can be restored either.
pub(super) const MAX_PIECE_BYTES: u64 = 4 << 30;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum PieceKind {
    Snapshot,
    Frames,
}

/// What an object's name says. The hashes tell apart the branches of a log that once lost its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Piece {
    pub last_index: u64,
    pub kind: PieceKind,
    /// A snapshot stands for every event from 1 on.
    pub first_index: u64,
    /// The stream's number for the last frame.
    pub last_sequence: u64,
    /// The start of the hash of the frame before the first.
    pub previous: u64,
    /// The start of the hash of the last frame.
    pub hash: u64,
}

fn short(hash: Digest) -> u64 {
    u64::from_str_radix(&format!("{hash:.16}"), 16).expect("a digest is written in hexadecimal")
}

/// Names sort as the log runs.
impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { last_index, kind, first_index, last_sequence, previous, hash } = self;
        write!(f, "{first_index:016}-{last_index:016}-{last_sequence}-{previous:016x}-{hash:016x}.{kind}")
    }
}

impl Piece {
    /// The piece that leads from `before` to `head`, whose frame has the sequence `last_sequence`.
    pub(super) fn between(kind: PieceKind, before: Head, head: Head, last_sequence: u64) -> Self {
        Self {
            last_index: head.index,
            kind,
            first_index: before.index + 1,
            last_sequence,
            previous: short(before.hash),
            hash: short(head.hash),
        }
    }

    /// None if no piece has such a name.
    pub fn named(name: &str) -> Option<Self> {
        let (stem, kind) = name.split_once('.')?;
        let mut fields = stem.split('-');
        let mut next = |radix| u64::from_str_radix(fields.next()?, radix).ok();
        let piece = Self {
            first_index: next(10)?,
            last_index: next(10)?,
            last_sequence: next(10)?,
            previous: next(16)?,
            hash: next(16)?,
            kind: kind.parse().ok()?,
        };
        let is_sound = (1..=piece.last_index).contains(&piece.first_index) && piece.to_string() == name;
        is_sound.then_some(piece)
    }

    pub fn ends_with(&self, frame: &Frame) -> bool {
        self.last_index == Head::of(frame).index && self.hash == short(frame.hash)
    }

    fn first_line(&self) -> String {
        format!("{MAGIC} {self}\n")
    }

    pub(super) fn encode(&self, records: &Records) -> Bytes {
        let mut bytes = [self.first_line().as_bytes(), &records.0].concat();
        let checksum = Sha256::digest(&bytes);
        bytes.extend_from_slice(&checksum);
        bytes.into()
    }

    /// Checks the object that has this piece's name, and gives its records. The error says what is wrong with it.
    pub fn decode(&self, mut bytes: Bytes) -> Result<impl Iterator<Item = Bytes> + use<>, &'static str> {
        let checksum = bytes.split_off(bytes.len().saturating_sub(CHECKSUM_BYTES));
        if Sha256::digest(&bytes)[..] != checksum[..] {
            return Err("it is cut short or altered, since its checksum does not match");
        }
        let line = self.first_line();
        if !bytes.starts_with(line.as_bytes()) {
            return Err("it holds another piece, or one of a later release");
        }
        bytes.advance(line.len());
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let length = bytes.try_get_u32().ok().map(|length| length as usize);
            let length =
                length.filter(|&length| length <= bytes.len()).ok_or("a record of it has a false length")?;
            records.push(bytes.split_to(length));
        }
        Ok(records.into_iter().map(unpack))
    }
}

#[derive(Default)]
pub(super) struct Records(Vec<u8>);

impl Records {
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, record: Vec<u8>) {
        let packed = pack(record.into());
        self.0.extend_from_slice(&(packed.len() as u32).to_be_bytes());
        self.0.extend_from_slice(&packed);
    }

    /// Leaves out the frame's `env` values, which revision 1 has in the clear, and which no audit needs.
    pub fn push_frame(&mut self, frame: &[u8]) -> Result<(), String> {
        self.push(frame::without_env(frame)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(last_index: u64) -> Piece {
        let head = Head { index: last_index, hash: Digest::of(&[b"a frame"]), ..Head::default() };
        Piece::between(PieceKind::Frames, Head::default(), head, 3)
    }

    #[test]
    fn a_name_reads_back_and_nothing_else_is_a_name() {
        let name = piece(7).to_string();
        assert_eq!(Piece::named(&name), Some(piece(7)));
        for other in [format!("../{name}"), format!("{name}.part"), name[1..].to_owned(), String::new()] {
            assert_eq!(Piece::named(&other), None, "{other}");
        }
    }

    #[test]
    fn a_piece_reads_back_unless_it_is_cut_altered_or_another() {
        let written = [vec![1, 2, 3], vec![7; 10_000]];
        let mut records = Records::default();
        written.iter().for_each(|record| records.push(record.clone()));
        let bytes = piece(7).encode(&records);
        assert_eq!(piece(7).decode(bytes.clone()).unwrap().collect::<Vec<_>>(), written);
        assert!(piece(8).decode(bytes.clone()).is_err());
        for position in 0..bytes.len() {
            let mut altered = bytes.to_vec();
            altered[position] ^= 1;
            assert!(
                piece(7).decode(altered.into()).is_err() && piece(7).decode(bytes.slice(..position)).is_err()
            );
        }
    }
}
