//! The bytes that have been read from the transport, and not yet used.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

/// A worker has a thousand channels, most of them idle, so an idle one keeps only small buffers.
pub(super) const IDLE_BUFFER_BYTES: usize = 4 << 10;
pub(super) const IDLE_AFTER: Duration = Duration::from_secs(1);
/// More than any frame.
const BUSY_BUFFER_BYTES: usize = 128 << 10;

/// Why a session has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// The transport has ended or failed.
    Closed,
    /// The peer has given the session up, has broken its rules, or bytes were damaged on the way.
    Garbled,
}

#[derive(Default)]
pub(super) struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Input {
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn consume(&mut self, length: usize) {
        self.start += length;
    }

    /// Reads at least one more byte. Safe to cancel.
    pub async fn fill(&mut self, reader: &mut (impl AsyncRead + Unpin)) -> Result<(), Break> {
        if self.end == self.buffer.len() {
            self.buffer.resize(if self.end == 0 { IDLE_BUFFER_BYTES } else { BUSY_BUFFER_BYTES }, 0);
        }
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == 0 && self.buffer.len() > IDLE_BUFFER_BYTES {
            match timeout(IDLE_AFTER, self.read(reader)).await {
                Ok(read) => return read,
                Err(_) => self.buffer = vec![0; IDLE_BUFFER_BYTES],
            }
        }
        self.read(reader).await
    }

    async fn read(&mut self, reader: &mut (impl AsyncRead + Unpin)) -> Result<(), Break> {
        let length = reader.read(&mut self.buffer[self.end..]).await.unwrap_or(0);
        self.end += length;
        if length == 0 { Err(Break::Closed) } else { Ok(()) }
    }
}
