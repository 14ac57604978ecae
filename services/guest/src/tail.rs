//! The end of a stream, kept in a file of bounded size: the count of all bytes written, then a ring.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const RING_BYTES: usize = 64 << 10;
const RING_START: u64 = 8;

pub struct TailWriter {
    file: File,
    total: u64,
}

impl TailWriter {
    pub fn new(file: File) -> Self {
        Self { file, total: 0 }
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let position = self.total % RING_BYTES as u64;
            let (part, rest) = bytes.split_at(bytes.len().min(RING_BYTES - position as usize));
            self.file.write_all_at(part, RING_START + position)?;
            self.total += part.len() as u64;
            bytes = rest;
        }
        self.file.write_all_at(&self.total.to_le_bytes(), 0)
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
        let mut total = [0; 8];
        if file.read_at(&mut total, 0)? < total.len() {
            return Ok(Self::default());
        }
        let total = u64::from_le_bytes(total);
        let is_truncated = total > RING_BYTES as u64;
        let mut bytes = vec![0; total.min(RING_BYTES as u64) as usize];
        file.read_exact_at(&mut bytes, RING_START)?;
        if is_truncated {
            bytes.rotate_left((total % RING_BYTES as u64) as usize);
        }
        Ok(Self { bytes, is_truncated, written: total })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_last_bytes_in_order_in_a_bounded_file() {
        let file = tempfile::tempfile().unwrap();
        let (mut writer, mut all) = (TailWriter::new(file.try_clone().unwrap()), Vec::new());
        assert_eq!(Tail::read(&file).unwrap(), Tail::default());
        for length in [5, RING_BYTES - 5, 1, 200_000, 77] {
            let bytes: Vec<_> = (0..length).map(|position| (position % 251) as u8).collect();
            writer.append(&bytes).unwrap();
            all.extend(bytes);
            let kept = all[all.len().saturating_sub(RING_BYTES)..].to_vec();
            assert!(
                Tail::read(&file).unwrap()
                    == Tail { bytes: kept, is_truncated: all.len() > RING_BYTES, written: all.len() as u64 }
            );
        }
        assert_eq!(file.metadata().unwrap().len(), RING_START + RING_BYTES as u64);
    }
}
