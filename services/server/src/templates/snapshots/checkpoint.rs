//! A snapshot that is a checkpoint over its source's own image: one with memory, or one of a hibernated sandbox.

use std::sync::Arc;

use sandfleet_blobs::read_line;
use sandfleet_bus::internal::{Service, Tunnel, TunnelRequest};
use sandfleet_events::agent::{SaveOrder, SaveOutcome};
use sandfleet_events::{ApiError, Capture, Checkpoint, Image, KeySource, PartId, Saved, SnapshotJob};
use sandfleet_model::SandboxRecord;
use tokio::io::BufReader;

use super::{CAPTURE_TIMEOUT, describe};
use crate::data_plane::{unreachable_sandbox, why_it_broke};
use crate::errors::{lacks_key, save_refusal};
use crate::state::Api;

impl Api {
    /// A job that has no key for a new checkpoint takes its source's as it is, and needs no agent.
    pub(super) async fn capture_checkpoint(
        &self,
        job: &SnapshotJob,
        image: &Image,
    ) -> Result<Capture, ApiError> {
        let source = self.source_of(job).await?;
        let checkpoint = match (job.memory, &job.checkpoint) {
            (Some(key), _) => self.save_memory(job, &source, key).await?,
            (None, Some(checkpoint)) => Arc::clone(checkpoint),
            (None, None) => return Err(ApiError::invalid(format!("job {} has no checkpoint", job.id))),
        };
        let mut template = describe(job, source.spec(), image)?;
        template.bytes =
            checkpoint.parts.iter().fold(template.bytes, |sum, part| sum.saturating_add(part.bytes));
        if checkpoint.memory.is_some() {
            template.command.clone_from(&source.spec().command);
        }
        template.checkpoint = Some(checkpoint);
        let capture = Capture { layer: None, template };
        self.log_capture(job, &capture).await?;
        Ok(capture)
    }

    async fn save_memory(
        &self,
        job: &SnapshotJob,
        source: &SandboxRecord,
        key: KeySource,
    ) -> Result<Arc<Checkpoint>, ApiError> {
        let id = PartId::from(job.id.plain());
        let base = job.checkpoint.as_deref();
        let order = SaveOrder {
            id,
            keeps: Saved::Memory,
            key: self.keys().checkpoint_key(key).ok_or_else(lacks_key)?,
            base: base.map(|base| base.id),
            is_move: false,
            precopies: false,
            waits_for_quiet: false,
            waits_for_transfers: false,
        };
        let request = TunnelRequest {
            save: Some(Box::new(order)),
            ..TunnelRequest::new(source.uid, Service::Checkpoint)
        };
        let Tunnel { stream, outcome } = self.data_plane.open_tunnel(source, request).await?;
        let mut agent = BufReader::new(stream);
        match read_line::<SaveOutcome>(&mut agent, CAPTURE_TIMEOUT).await {
            Some(SaveOutcome::Stored(checkpoint)) => {
                // No agent's word is taken for which parts it may name.
                let is_as_ordered = checkpoint.is_made_by(id, key, base)
                    && checkpoint.keeps() == Saved::Memory
                    && source.worker() == Some(&checkpoint.worker);
                let why = "its agent reported a checkpoint that was not ordered";
                is_as_ordered.then_some(checkpoint).ok_or_else(|| unreachable_sandbox(&source.key, why))
            }
            Some(SaveOutcome::Failed { cause, message, .. }) => {
                let what = format!("sandbox {} is as it was, and its memory was not copied", source.key);
                Err(save_refusal(cause, &what, &format!("{message:.512}")))
            }
            None => Err(self.data_plane.explain(&source.receipt(false), &why_it_broke(outcome).await).await),
        }
    }
}
