//! The digest and size of what passes through a reader or a writer.

use std::io::{self, Read, Write};

use sandfleet_events::Digest;
use sha2::{Digest as _, Sha256};

pub struct Hashing<T> {
    inner: T,
    sum: Sha256,
    bytes: u64,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, sum: Sha256::new(), bytes: 0 }
    }

    pub fn length(&self) -> u64 {
        self.bytes
    }

    pub fn digest(&self) -> Digest {
        <[u8; 32]>::from(self.sum.clone().finalize()).into()
    }

    pub fn into_inner(self) -> T {
        self.inner
    }

    fn note(&mut self, bytes: &[u8]) -> usize {
        self.sum.update(bytes);
        self.bytes += bytes.len() as u64;
        bytes.len()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        Ok(self.note(&buffer[..length]))
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        Ok(self.note(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
