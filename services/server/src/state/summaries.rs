//! The summaries of the checkpoints that were read last, since a follower of logs asks several times a second.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use sandfleet_events::{ApiError, PartId};
use sandfleet_guest_protocol::Summary;
use tokio::sync::Semaphore;

/// Each has up to 64 KiB of output.
const MAX_KEPT: usize = 256;
/// Each holds a chunk in memory.
const READS_AT_ONCE: usize = 4;

struct Kept {
    checkpoint: PartId,
    summary: Arc<Summary>,
}

pub(crate) struct Summaries {
    /// Oldest first.
    kept: Mutex<VecDeque<Kept>>,
    reads: Semaphore,
}

impl Default for Summaries {
    fn default() -> Self {
        Self { kept: Mutex::default(), reads: Semaphore::new(READS_AT_ONCE) }
    }
}

impl Summaries {
    fn kept(&self) -> MutexGuard<'_, VecDeque<Kept>> {
        self.kept.lock().expect("nothing panics under this lock")
    }

    fn get(&self, checkpoint: PartId) -> Option<Arc<Summary>> {
        self.kept().iter().find(|kept| kept.checkpoint == checkpoint).map(|kept| Arc::clone(&kept.summary))
    }

    pub async fn get_or_read(
        &self,
        checkpoint: PartId,
        read: impl Future<Output = Result<Summary, ApiError>>,
    ) -> Result<Arc<Summary>, ApiError> {
        if let Some(summary) = self.get(checkpoint) {
            return Ok(summary);
        }
        let _turn = self.reads.acquire().await.expect("the semaphore is never closed");
        if let Some(summary) = self.get(checkpoint) {
            return Ok(summary);
        }
        let summary = Arc::new(read.await?);
        let mut kept = self.kept();
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back(Kept { checkpoint, summary: Arc::clone(&summary) });
        Ok(summary)
    }
}
