//! Where frames are kept.

use std::sync::{Mutex, MutexGuard};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LogError {
    #[error("something else has written to the log")]
    Fenced,
    /// An append that ends so may still have been stored.
    #[error("{0}")]
    Unavailable(String),
}

/// Both calls start their work at once, without waiting to be polled.
pub trait Log: Send + Sync {
    /// Stores `frame` durably if the log's last sequence is `after`, and gives the frame's sequence.
    fn append(&self, after: u64, frame: Vec<u8>) -> BoxFuture<'static, Result<u64, LogError>>;

    fn last_sequence(&self) -> BoxFuture<'static, Result<u64, LogError>>;
}

/// A log for simulation, with the same fence as the real one.
#[derive(Default)]
pub struct MemoryLog(Mutex<Vec<Vec<u8>>>);

impl MemoryLog {
    pub fn with_frames(frames: Vec<Vec<u8>>) -> Self {
        Self(Mutex::new(frames))
    }

    /// The frame at position `n` has sequence `n + 1`.
    pub fn frames(&self) -> MutexGuard<'_, Vec<Vec<u8>>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

impl Log for MemoryLog {
    fn append(&self, after: u64, frame: Vec<u8>) -> BoxFuture<'static, Result<u64, LogError>> {
        let mut frames = self.frames();
        if frames.len() as u64 != after {
            return ready(Err(LogError::Fenced)).boxed();
        }
        frames.push(frame);
        ready(Ok(after + 1)).boxed()
    }

    fn last_sequence(&self) -> BoxFuture<'static, Result<u64, LogError>> {
        ready(Ok(self.frames().len() as u64)).boxed()
    }
}
