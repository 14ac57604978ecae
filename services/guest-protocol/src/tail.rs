//! The end of a stream, kept in a file of bounded size: the count of all bytes written, a ring, and the place of its
//! slowest follower, which the agent writes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use tokio::time::{Instant, sleep};

const RING_BYTES: usize = 64 << 10;
const RING_START: u64 = 8;
/// One more than the follower's offset, or 0 if there is none.
const FOLLOWER_AT: u64 = RING_START + RING_BYTES as u64;
/// The count that the writer is about to reach, so that a reader can tell which bytes it has overtaken.
const WRITING_TO_AT: u64 = FOLLOWER_AT + 8;
/// A follower that has not moved on for this long holds the writer back no more.
pub const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(3);
const FOLLOWER_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A follower leaves a character that is cut short for its next read, so the writer must not need all of the ring.
const PART_BYTES: usize = RING_BYTES / 4;

pub struct TailWriter {
    file: File,
    total: u64,
}

fn read_number(file: &File, position: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    Ok(if file.read_at(&mut bytes, position)? < bytes.len() { 0 } else { u64::from_le_bytes(bytes) })
}

/// The writer then keeps the bytes from `offset` on.
pub fn set_follower(file: &File, offset: Option<u64>) -> io::Result<()> {
    file.write_all_at(&offset.map_or(0, |offset| offset.saturating_add(1)).to_le_bytes(), FOLLOWER_AT)
}

impl TailWriter {
    pub fn new(file: File) -> Self {
        Self { file, total: 0 }
    }

    pub async fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let position = self.total % RING_BYTES as u64;
            let (part, rest) =
                bytes.split_at(bytes.len().min(PART_BYTES).min(RING_BYTES - position as usize));
            let end = self.total + part.len() as u64;
            if end > RING_BYTES as u64 {
                self.until_room_for(part.len()).await;
                self.file.write_all_at(&end.to_le_bytes(), WRITING_TO_AT)?;
            }
            self.file.write_all_at(part, RING_START + position)?;
            self.total = end;
            self.file.write_all_at(&self.total.to_le_bytes(), 0)?;
            bytes = rest;
        }
        Ok(())
    }

    /// The agent takes a follower away that has gone. The timeout is for an agent that has gone itself.
    async fn until_room_for(&self, bytes: usize) {
        let first_kept = self.total.saturating_sub(RING_BYTES as u64);
        let overwritten = first_kept..(self.total + bytes as u64).saturating_sub(RING_BYTES as u64);
        let follower = || read_number(&self.file, FOLLOWER_AT).ok()?.checked_sub(1);
        let give_up_at = Instant::now() + FOLLOWER_TIMEOUT;
        while follower().is_some_and(|offset| overwritten.contains(&offset)) && Instant::now() < give_up_at {
            sleep(FOLLOWER_POLL_INTERVAL).await;
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tail {
    pub bytes: Vec<u8>,
    pub is_truncated: bool,
    pub written: u64,
}

impl Tail {
    pub fn read(file: &File) -> io::Result<Self> {
        let total = read_number(file, 0)?;
        let is_truncated = total > RING_BYTES as u64;
        let mut bytes = vec![0; total.min(RING_BYTES as u64) as usize];
        file.read_exact_at(&mut bytes, RING_START)?;
        if is_truncated {
            bytes.rotate_left((total % RING_BYTES as u64) as usize);
        }
        let first_whole = read_number(file, WRITING_TO_AT)?.saturating_sub(RING_BYTES as u64);
        let overtaken = first_whole.saturating_sub(total - bytes.len() as u64).min(bytes.len() as u64);
        bytes.drain(..overtaken as usize);
        Ok(Self { bytes, is_truncated: is_truncated || overtaken > 0, written: total })
    }

    /// What came after the first `offset` bytes. Unless it is the last, it ends with a whole character.
    #[must_use]
    pub fn after(mut self, offset: u64, is_last: bool) -> Self {
        let first_kept = self.written - self.bytes.len() as u64;
        self.is_truncated = offset < first_kept;
        self.bytes.drain(..(offset.clamp(first_kept, self.written) - first_kept) as usize);
        let rest = self.bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if !is_last && str::from_utf8(rest).is_err_and(|error| error.error_len().is_none()) {
            let cut = rest.len();
            self.bytes.truncate(self.bytes.len() - cut);
            self.written -= cut as u64;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_keeps_the_last_bytes_in_order_in_a_bounded_file() {
        let file = tempfile::tempfile().unwrap();
        let (mut writer, mut all) = (TailWriter::new(file.try_clone().unwrap()), Vec::new());
        assert_eq!(Tail::read(&file).unwrap(), Tail::default());
        for length in [5, RING_BYTES - 5, 1, 200_000, 77] {
            let bytes: Vec<_> = (0..length).map(|position| (position % 251) as u8).collect();
            writer.append(&bytes).await.unwrap();
            all.extend(bytes);
            let kept = all[all.len().saturating_sub(RING_BYTES)..].to_vec();
            assert!(
                Tail::read(&file).unwrap()
                    == Tail { bytes: kept, is_truncated: all.len() > RING_BYTES, written: all.len() as u64 }
            );
        }
        assert_eq!(file.metadata().unwrap().len(), WRITING_TO_AT + 8);

        // As a reader finds it while ten more bytes are being written.
        file.write_all_at(&(all.len() as u64 + 10).to_le_bytes(), WRITING_TO_AT).unwrap();
        assert!(Tail::read(&file).unwrap().bytes == all[all.len() + 10 - RING_BYTES..]);
    }

    #[test]
    fn a_follower_gets_each_byte_once_hears_of_a_gap_and_gets_no_half_character() {
        let after = |bytes: &[u8], offset, is_last| {
            let tail = Tail { bytes: bytes.to_vec(), is_truncated: true, written: 6 }.after(offset, is_last);
            (tail.bytes, tail.is_truncated, tail.written)
        };
        assert_eq!(after(b"cdef", 1, false), (b"cdef".to_vec(), true, 6));
        assert_eq!(after(b"cdef", 2, false), (b"cdef".to_vec(), false, 6));
        assert_eq!(after(b"c\xffe\xff", 4, false), (b"e\xff".to_vec(), false, 6));
        assert_eq!(after(b"cdef", 9, false), (Vec::new(), false, 6));
        assert_eq!(after(b"cd\xe2\x82", 2, false), (b"cd".to_vec(), false, 4));
        assert_eq!(after(b"cd\xe2\x82", 4, true), (b"\xe2\x82".to_vec(), false, 6));
    }
}
