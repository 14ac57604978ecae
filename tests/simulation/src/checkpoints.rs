//! How a modelled driver stores and loads checkpoints. Both take time, and fail.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandfleet_agent::internal::SaveError;
use sandfleet_events::agent::{RestoreOrder, SaveOrder};
use sandfleet_events::{Checkpoint, Digest, MAX_PARTS, Part, SaveFailureCause, Saved, Uid};
use tokio::time::sleep;

use crate::place::Place;
use crate::state::blobs::Content;
use crate::state::hosts::ProcessId;
use crate::state::plant::Plant;
use crate::tally::Sight;
use crate::weather::Fault;
use crate::world::World;

const PART_BYTES: u64 = 1000;

/// The sandbox runs on meanwhile, and its save then stores all again.
pub async fn precopy(place: &Place, uid: Uid, order: &SaveOrder) -> Result<(), SaveError> {
    let (_, span) = place.call(|world| world.begin_save((place.host, uid), order)).await?;
    sleep(span).await;
    place.call(|world| world.finish_precopy(place.host)).await
}

pub async fn save(place: &Place, uid: Uid, order: &SaveOrder) -> Result<Checkpoint, SaveError> {
    let id = (place.host, uid);
    let (content, span) = place.call(|world| world.begin_save(id, order)).await?;
    sleep(span).await;
    place.call(|world| world.finish_save(id, order, content)).await
}

pub async fn load(place: &Place, uid: Uid, order: &RestoreOrder) -> anyhow::Result<Content> {
    sleep(place.call(|world| world.draw_transfer(Fault::RestoreSlow)).await).await;
    place.call(|world| world.read_checkpoint((place.host, uid), order)).await
}

impl World {
    /// A slow one may outlast a lease, a drain or the time that a restore is given.
    fn draw_transfer(&mut self, slowness: Fault) -> Duration {
        let longest = if self.strikes(slowness) { self.one_of([5000, 40_000]) } else { 600 };
        self.span(1..=longest)
    }

    fn reaches_store(&self, host: usize) -> bool {
        self.blobs.is_up() && self.is_bus_up() && !self.hosts[host].is_cut_off()
    }

    fn begin_save(&mut self, id: ProcessId, order: &SaveOrder) -> Result<(Content, Duration), SaveError> {
        let process = self.processes.0.get(&id).filter(|process| process.end.is_none());
        let content = process.ok_or_else(|| SaveError::other("the sandbox has ended"))?.content.clone();
        if self.strikes(Fault::SaveFailed) {
            let cause =
                self.one_of([SaveFailureCause::Memory, SaveFailureCause::Quota, SaveFailureCause::Other]);
            return Err(SaveError { cause, message: "it was not saved".to_owned() });
        }
        let (span, part) = (self.draw_transfer(Fault::SaveSlow), order.id);
        if self.reaches_store(id.0) {
            // A chunk that is on its way lands whatever becomes of its save, and of its agent.
            let delay = self.span(0..=span.as_millis() as u64);
            self.after(delay, move |world| _ = world.blobs.parts.entry(part).or_default());
        }
        Ok((content, span))
    }

    fn finish_precopy(&mut self, host: usize) -> Result<(), SaveError> {
        if !self.reaches_store(host) {
            return Err(SaveError::other("the store takes no chunks"));
        }
        self.tally.count(Sight::MovePrecopied);
        Ok(())
    }

    /// As in `services/server`, chunks are taken only for a save that the log has open, which says what its base is.
    fn finish_save(
        &mut self,
        id: ProcessId,
        order: &SaveOrder,
        content: Content,
    ) -> Result<Checkpoint, SaveError> {
        let sandbox = self.disk.view.open_save(order.id).filter(|_| self.reaches_store(id.0));
        let sandbox = sandbox.ok_or_else(|| SaveError::other("the store takes no chunks"))?;
        let base = sandbox.last_checkpoint().filter(|base| Some(base.id) == order.base);
        let mut parts = vec![Part { id: order.id, bytes: PART_BYTES }];
        let shared = base.iter().flat_map(|base| &base.parts).filter(|_| self.chance(0.7));
        parts.extend(shared.take(MAX_PARTS - 1));
        if parts.len() > 1 {
            self.tally.count(Sight::PartShared);
        }
        self.note(format_args!(
            "host {}: sandbox {} is stored at age {}, in {parts:?}",
            id.0, id.1, content.age
        ));
        self.blobs.parts.insert(order.id, Some(content));
        if self.has(Plant::SaveLetsTheSandboxRun) {
            self.take_step(id);
        }
        let host = &self.hosts[id.0];
        Ok(Checkpoint {
            id: order.id,
            manifest: Digest::default(),
            key: order.key.source,
            parts,
            worker: host.id.clone(),
            memory: (order.keeps == Saved::Memory).then(|| Arc::new(host.platform())),
        })
    }

    fn read_checkpoint(&mut self, id: ProcessId, order: &RestoreOrder) -> anyhow::Result<Content> {
        self.check_restore_order(id, order);
        ensure!(self.reaches_store(id.0) && !self.strikes(Fault::RestoreFailed), "the store did not answer");
        let parts = &order.checkpoint.parts;
        // A late order may be for a checkpoint that the log has let go.
        ensure!(parts.iter().all(|part| self.blobs.parts.contains_key(&part.id)), "a part is missing");
        let read = match parts.last().filter(|_| self.has(Plant::RestoreReadsTheBase)) {
            Some(oldest) => oldest.id,
            None => order.checkpoint.id,
        };
        self.blobs.parts.get(&read).cloned().flatten().context("the manifest is missing")
    }
}
