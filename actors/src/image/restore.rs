//! A restore rewrites nothing. The leader lays the backup over the present state, and logs the result in chunks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::{Event, OperatorChange, Reason, RegionChange, SealedEnv, Timestamp, Uid};

use super::{Decoder, Image, ImageError};
use crate::UidMap;
use crate::view::{RegionRecord, Templates};
use crate::worker::Liveness;

impl Image {
    /// What was ended for good stays so, and nobody who can get in now is locked out.
    pub(crate) fn laid_over(mut self, present: &Self, now: Timestamp) -> Self {
        let RegionRecord { lineage, arrival_offset, mut milestones, .. } = self.header.region;
        // Claims that waited in the backup start their wait again, since no worker can take them yet.
        (milestones.restored_at, milestones.resumed_at) = (Some(now), now);
        let arrival_offset = self.header.index + arrival_offset;
        let region = RegionRecord { lineage, arrival_offset, milestones, ..present.header.region.clone() };
        self.header = super::Header {
            region,
            scheduler: self.header.scheduler,
            autopilot: self.header.autopilot,
            ..present.header.clone()
        };
        self.outbox.clone_from(&present.outbox);
        self.tombstones.extend(present.tombstones.iter().cloned());
        self.spills.extend(present.spills.iter().cloned());
        self.spills.sort();
        self.spills.dedup();
        self.revoked.extend(present.revoked.iter().cloned());
        let tenants: BTreeMap<_, _> = present.tenants.iter().cloned().chain(self.tenants).collect();
        self.tenants = tenants.into_iter().collect();
        // A backup has no images, and only those of the present templates are sure to be stored.
        let templates: Templates =
            self.templates.into_iter().chain(present.templates.iter().cloned()).collect();
        self.templates = templates.iter().cloned().collect();
        self.merge_tokens(present);
        self.distrust_workers(present);
        self
    }

    fn merge_tokens(&mut self, present: &Self) {
        let (revoked, gone): (HashSet<_>, HashSet<_>) =
            (self.revoked.iter().collect(), self.tombstones.iter().collect());
        let (mut ids, mut workers) = (HashSet::new(), HashSet::new());
        let tokens = present.tokens.iter().chain(&self.tokens).filter(|(token, _)| {
            !revoked.contains(&token.id)
                && ids.insert(&token.id)
                && token.worker.as_ref().is_none_or(|worker| !gone.contains(worker) && workers.insert(worker))
        });
        self.tokens = tokens.cloned().collect();
    }

    fn distrust_workers(&mut self, present: &Self) {
        let gone: HashSet<_> = present.tombstones.iter().collect();
        let epochs: HashMap<_, _> = present.workers.iter().map(|worker| (worker.uid, worker.epoch)).collect();
        for worker in self.workers.iter_mut().map(Arc::make_mut) {
            worker.is_unverified = worker.agent.is_some();
            // It may have come back since, and be in use.
            if worker.liveness == Liveness::Lost {
                worker.liveness = Liveness::NotReady;
            }
            worker.epoch = worker.epoch.max(epochs.get(&worker.uid).copied().unwrap_or_default());
            if gone.contains(&worker.id) {
                (worker.is_tombstoned, worker.deleting) = (true, Some(Reason::WorkerDeleted));
            }
        }
        self.pools.iter_mut().for_each(|(_, pool)| pool.record.forget(|machine| gone.contains(machine)));
    }

    /// Takes out the `env` values, and the salts by which they could be guessed.
    pub fn take_envs(&mut self) -> Vec<(Uid, Arc<SealedEnv>)> {
        let with_env = self.sandboxes.iter_mut().filter(|sandbox| sandbox.env_fingerprint.is_some());
        let take = |sandbox: &mut crate::SandboxRecord| {
            sandbox.env_fingerprint = None;
            Some((sandbox.uid, sandbox.env.take()?))
        };
        with_env.map(Arc::make_mut).filter_map(take).collect()
    }
}

/// The part of a restore that has been read, and is not committed.
#[derive(Default)]
pub struct Staged(Option<Box<(Decoder, UidMap<Arc<SealedEnv>>)>>);

impl Staged {
    /// Give it every event. It gives the new state at `Restored`.
    pub fn take(&mut self, event: &Event) -> Result<Option<Image>, ImageError> {
        let change = match event {
            Event::Operator(event) => &event.change,
            // The leader that was restoring has fallen.
            Event::Region(RegionChange::LeaderElected { .. }) => {
                self.0 = None;
                return Ok(None);
            }
            _ => return Ok(None),
        };
        match change {
            OperatorChange::RestoreChunk { data } => {
                let piece = BASE64_STANDARD.decode(data).map_err(|_| ImageError::Damaged)?;
                self.0.get_or_insert_default().0.push(&piece);
            }
            OperatorChange::RestoreEnv { uid, env: Some(env), .. } => {
                self.0.get_or_insert_default().1.insert(*uid, Arc::clone(env));
            }
            OperatorChange::Restored { .. } => {
                let (decoder, mut envs) = *self.0.take().unwrap_or_default();
                let mut image = decoder.finish()?;
                for sandbox in &mut image.sandboxes {
                    if let Some(env) = envs.remove(&sandbox.uid) {
                        let sandbox = Arc::make_mut(sandbox);
                        (sandbox.env_fingerprint, sandbox.env) =
                            (Some(Arc::new(env.fingerprint())), Some(env));
                    }
                }
                return Ok(Some(image));
            }
            _ => {}
        }
        Ok(None)
    }
}
