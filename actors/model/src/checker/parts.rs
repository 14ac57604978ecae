//! Invariant 12, as far as a log shows it: no part of a checkpoint is both named and collected.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use sandfleet_events::{Checkpoint, JobId, OperatorChange, PartId, TemplateKey};

use super::verdict::{Verdict, require};
use crate::snapshot::Snapshot;

/// A name that races with a collection follows it closely, so only this many collected parts need be remembered.
pub(super) const REMEMBERED: usize = 1 << 17;

/// The parts that one checkpoint, save or job keeps from being deleted. Give it back to [`Parts::release`].
#[derive(Default)]
pub(super) struct Names(Box<[PartId]>);

#[derive(Default)]
pub(super) struct Parts {
    /// How many names each has.
    named: HashMap<PartId, u32>,
    templates: HashMap<TemplateKey, Names>,
    /// A snapshot's job names its own part, and those of its sandbox's last checkpoint.
    jobs: HashMap<JobId, Names>,
    collected: HashSet<PartId>,
    /// The `collected` before that set last filled up.
    collected_earlier: HashSet<PartId>,
}

pub(super) fn parts_of(checkpoint: Option<&Checkpoint>) -> impl Iterator<Item = PartId> {
    checkpoint.into_iter().flat_map(|checkpoint| checkpoint.parts.iter().map(|part| part.id))
}

impl Names {
    pub fn has(&self, part: PartId) -> bool {
        self.0.contains(&part)
    }
}

impl Parts {
    pub fn of_templates_and_jobs(snapshot: &Snapshot) -> Self {
        let mut parts = Self::default();
        for template in snapshot.templates().iter().filter(|template| template.checkpoint.is_some()) {
            let names = parts.hold(parts_of(template.checkpoint.as_deref()));
            parts.templates.insert(template.key(), names);
        }
        for (&id, record) in &snapshot.header.jobs.snapshots {
            let usable = parts.hold(parts_of(record.job.checkpoint.as_deref()).chain([id.plain().into()]));
            parts.jobs.insert(id, usable);
        }
        parts
    }

    /// For names that are taken on trust.
    pub fn hold(&mut self, parts: impl Iterator<Item = PartId>) -> Names {
        let names = Names(parts.collect());
        names.0.iter().for_each(|&part| *self.named.entry(part).or_default() += 1);
        names
    }

    pub fn name(&mut self, parts: impl Iterator<Item = PartId>) -> Result<Names, &'static str> {
        let names = self.hold(parts);
        let is_collected = |part| self.collected.contains(part) || self.collected_earlier.contains(part);
        require(!names.0.iter().any(is_collected), "a part that was collected is never named again")?;
        Ok(names)
    }

    /// For a part that is yet to be stored.
    pub fn check_is_new(&self, part: PartId) -> Verdict {
        require(!self.named.contains_key(&part), "each save stores a part of its own")
    }

    pub fn release(&mut self, names: Names) {
        for part in names.0 {
            if let Entry::Occupied(mut count) = self.named.entry(part) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }

    pub fn check(&mut self, change: &OperatorChange) -> Verdict {
        match change {
            OperatorChange::TemplateSaved { template } => {
                let names = self.name(parts_of(template.checkpoint.as_deref()))?;
                self.forget_template(&template.key());
                self.templates.extend((!names.0.is_empty()).then(|| (template.key(), names)));
            }
            OperatorChange::TemplateDeleted { template } => self.forget_template(template),
            OperatorChange::SnapshotStarted { snapshot } => {
                let own = snapshot.id.plain().into();
                self.check_is_new(own)?;
                let usable = self.name(parts_of(snapshot.checkpoint.as_deref()).chain([own]))?;
                self.jobs.insert(snapshot.id, usable);
            }
            OperatorChange::SnapshotCaptured { job, capture, .. } => {
                let is_usable = |part| self.jobs.get(job).is_some_and(|usable| usable.has(part));
                let is_own = parts_of(capture.template.checkpoint.as_deref()).all(is_usable);
                require(is_own, "a checkpoint has only its own part, and those of its base")?;
            }
            OperatorChange::SnapshotEnded { job, .. } => {
                if let Some(usable) = self.jobs.remove(job) {
                    self.release(usable);
                }
            }
            OperatorChange::PartsCollected { parts } => self.collect(parts)?,
            OperatorChange::SchedulerConfigured { .. }
            | OperatorChange::AutopilotConfigured { .. }
            | OperatorChange::TenantConfigured { .. }
            | OperatorChange::TenantDeleted { .. }
            | OperatorChange::TokenCreated { .. }
            | OperatorChange::TokenRevoked { .. }
            | OperatorChange::LinkCreated { .. }
            | OperatorChange::LinkRevoked { .. }
            | OperatorChange::UploadStarted { .. }
            | OperatorChange::VolumeCreated { .. }
            | OperatorChange::VolumeDeleted { .. }
            | OperatorChange::VolumeFilesRemoved { .. }
            | OperatorChange::VolumeStoreChosen { .. }
            | OperatorChange::UploadVerified { .. }
            | OperatorChange::UploadEnded { .. }
            | OperatorChange::SnapshotTakenOver { .. }
            | OperatorChange::BuildCreated { .. }
            | OperatorChange::BuildStarted { .. }
            | OperatorChange::BuildResumed { .. }
            | OperatorChange::BuildCancelled { .. }
            | OperatorChange::BuildCached { .. }
            | OperatorChange::BuildEnded { .. }
            | OperatorChange::BuildsPruned { .. }
            | OperatorChange::PeerRemoved { .. }
            | OperatorChange::KeysChanged { .. }
            | OperatorChange::StoreFilling { .. }
            | OperatorChange::LogTrimmed { .. }
            | OperatorChange::LogPadded { .. }
            | OperatorChange::WebhookSaved { .. }
            | OperatorChange::WebhookDeleted { .. }
            | OperatorChange::WebhooksProgressed { .. }
            | OperatorChange::RestoreChunk { .. }
            | OperatorChange::RestoreEnv { .. }
            | OperatorChange::SecretSaved { .. }
            | OperatorChange::ManifestSaved { .. }
            | OperatorChange::ManifestDeleted { .. }
            | OperatorChange::SecretDeleted { .. }
            | OperatorChange::Restored { .. }
            | OperatorChange::HeldApproved { .. } => {}
        }
        Ok(())
    }

    fn forget_template(&mut self, key: &TemplateKey) {
        if let Some(names) = self.templates.remove(key) {
            self.release(names);
        }
    }

    fn collect(&mut self, parts: &[PartId]) -> Verdict {
        require(
            !parts.iter().any(|part| self.named.contains_key(part)),
            "a part that is named is never collected",
        )?;
        if self.collected.len() >= REMEMBERED {
            self.collected_earlier = std::mem::take(&mut self.collected);
        }
        self.collected.extend(parts);
        Ok(())
    }
}
