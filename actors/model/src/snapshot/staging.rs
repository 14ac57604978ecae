//! Gathers the chunks of a restore as the log is read.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::{Event, OperatorChange, RegionChange, StoredEnv};

use super::Snapshot;
use super::codec::{Decoder, SnapshotError};
use crate::maps::SandboxMap;

/// The part of a restore that has been read, and is not committed.
#[derive(Default)]
pub struct StagedRestore(Option<Box<Parts>>);

#[derive(Default)]
struct Parts {
    decoder: Decoder,
    envs: SandboxMap<Arc<StoredEnv>>,
}

impl StagedRestore {
    /// Give it every event. It gives the new state at `Restored`.
    pub fn take(&mut self, event: &Event) -> Result<Option<Snapshot>, SnapshotError> {
        // The leader that was restoring has fallen.
        if let Event::Region(RegionChange::LeaderElected { .. }) = event {
            self.0 = None;
        }
        let Event::Operator(event) = event else { return Ok(None) };
        if let OperatorChange::RestoreChunk { data } = &event.change {
            let piece = BASE64_STANDARD.decode(data).map_err(|_| SnapshotError::Damaged)?;
            self.0.get_or_insert_default().decoder.push(&piece);
        } else if let OperatorChange::RestoreEnv { uid, env: Some(env), .. } = &event.change {
            self.0.get_or_insert_default().envs.insert(*uid, Arc::clone(env));
        } else if let OperatorChange::Restored { .. } = event.change {
            return self.finish().map(Some);
        }
        Ok(None)
    }

    fn finish(&mut self) -> Result<Snapshot, SnapshotError> {
        let Parts { decoder, mut envs } = *self.0.take().unwrap_or_default();
        let mut snapshot = decoder.finish()?;
        for sandbox in &mut snapshot.sandboxes {
            if let Some(env) = envs.remove(&sandbox.uid) {
                let sandbox = Arc::make_mut(sandbox);
                sandbox.env_fingerprint = Some(Arc::new(env.fingerprint()));
                sandbox.env = Some(env);
            }
        }
        Ok(snapshot)
    }
}
