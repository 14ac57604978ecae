//! A sandbox's logs and usage: from its agent, or from its checkpoint while it has no worker.

use std::sync::Arc;

use bytes::Bytes;
use sandfleet_bus::internal::LogFollower;
use sandfleet_checkpoints::{ChunkId, Keys, Layout, MAX_METADATA_BYTES, Root};
use sandfleet_events::{ApiError, Checkpoint, Digest, ErrorCode, Fields, Logs, SandboxKey, SandboxUsage};
use sandfleet_guest_protocol::Summary;
use sandfleet_guest_protocol::usage_history::WithHistory;
use sandfleet_model::SandboxRecord;

use crate::data_plane::Reading;
use crate::errors::lacks_key;
use crate::state::Api;

fn unreadable(why: impl std::fmt::Display) -> ApiError {
    ApiError::new(ErrorCode::Internal, format!("{why}: restore a backup that has it"))
}

fn logs_in(summary: &Summary, follower: Option<&LogFollower>) -> Logs {
    let offset = follower.map(|follower| follower.offset);
    let mut tail = summary.output();
    if let Some(offset) = offset {
        tail = tail.after(offset, false);
        // A follower may have had the guest's last bytes from the agent, after the save.
        tail.written = tail.written.max(offset);
    }
    let output = String::from_utf8_lossy(&tail.bytes).into_owned();
    Fields::<Logs> { output, truncated: tail.is_truncated, written: tail.written, offset }.into()
}

impl Api {
    pub async fn logs(&self, key: &SandboxKey, follower: Option<LogFollower>) -> Result<Logs, ApiError> {
        loop {
            let sandbox = match self.data_plane.logs(key, follower.clone()).await? {
                Reading::Live(logs) => return Ok(logs),
                Reading::Stored(sandbox) => sandbox,
            };
            if let Some(summary) = self.summary_of(&sandbox).await? {
                return Ok(logs_in(&summary, follower.as_ref()));
            }
        }
    }

    pub async fn usage(&self, key: &SandboxKey) -> Result<SandboxUsage, ApiError> {
        Ok(self.usage_and_history(key, false).await?.present)
    }

    /// A hibernated sandbox uses only its disk.
    pub(super) async fn usage_and_history(
        &self,
        key: &SandboxKey,
        wants_history: bool,
    ) -> Result<WithHistory<SandboxUsage>, ApiError> {
        loop {
            let sandbox = match self.data_plane.usage(key, wants_history).await? {
                Reading::Live(usage) => return Ok(usage),
                Reading::Stored(sandbox) => sandbox,
            };
            if let Some(summary) = self.summary_of(&sandbox).await? {
                let spec = sandbox.spec();
                let mut usage = SandboxUsage::default();
                usage.memory_limit_bytes = u64::from(spec.memory_max_mib.unwrap_or(spec.memory_mib)) << 20;
                usage.disk_bytes = summary.disk.used;
                usage.disk_limit_bytes = summary.disk.total;
                return Ok(WithHistory { present: usage, history: summary.history.clone() });
            }
        }
    }

    /// None if the sandbox has gone on, and its checkpoint has been deleted meanwhile.
    async fn summary_of(&self, sandbox: &SandboxRecord) -> Result<Option<Arc<Summary>>, ApiError> {
        // The simulated driver stores nothing.
        let is_stored = |checkpoint: &&Arc<Checkpoint>| checkpoint.parts.iter().any(|part| part.bytes > 0);
        let Some(checkpoint) = sandbox.last_checkpoint().filter(is_stored) else {
            return Ok(Some(Arc::default()));
        };
        match self.blobs.summaries.get_or_read(checkpoint.id, self.read_summary(checkpoint)).await {
            Ok(summary) => Ok(Some(summary)),
            Err(_) if self.has_left(sandbox, checkpoint) => Ok(None),
            Err(error) => Err(ApiError::new(
                error.code,
                format!("sandbox {} has no worker, and its checkpoint cannot be read: {error}", sandbox.key),
            )),
        }
    }

    fn has_left(&self, sandbox: &SandboxRecord, checkpoint: &Arc<Checkpoint>) -> bool {
        self.view
            .sandbox_by_uid(sandbox.uid)
            .is_none_or(|latest| latest.last_checkpoint() != Some(checkpoint))
    }

    /// The summary is in the metadata, with which the layout begins, so the rest of the layout is not read.
    async fn read_summary(&self, checkpoint: &Checkpoint) -> Result<Summary, ApiError> {
        let keys = Keys::new(&self.keys().checkpoint_key(checkpoint.key).ok_or_else(lacks_key)?);
        let root = self.open_chunk(&keys, checkpoint, checkpoint.manifest).await?;
        let mut start = Vec::new();
        for name in Root::decode(&root).map_err(unreadable)?.layout {
            start.extend_from_slice(&self.open_chunk(&keys, checkpoint, name).await?);
            match Layout::decode_metadata(&start) {
                // The parser's message could quote a value of `env`.
                Ok(metadata) => {
                    return serde_json::from_slice(&metadata)
                        .map_err(|_| unreadable("its metadata is damaged"));
                }
                Err(error) if start.len() > 2 * MAX_METADATA_BYTES => return Err(unreadable(error)),
                Err(_) => {}
            }
        }
        Err(unreadable("its manifest is cut short"))
    }

    async fn open_chunk(
        &self,
        keys: &Keys,
        checkpoint: &Checkpoint,
        name: Digest,
    ) -> Result<Bytes, ApiError> {
        let stored = self.read_chunk(checkpoint.id, name).await?.bytes;
        keys.open(ChunkId { part: checkpoint.id, name }, stored.into()).map_err(unreadable)
    }
}
