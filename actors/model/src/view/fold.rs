//! Applies committed events to the view.
//!
//! The fold uses no clock, random number or I/O. It has one writer at a time: the Journal while the
//! server leads, and the reader of the log while it does not.

use std::sync::Arc;

use sandfleet_events::frame::{Frame, FrameError};
use sandfleet_events::{
    Checkpoint, Event, OperatorChange, PoolChange, PoolEvent, REVISION, RegionChange, SandboxKey,
    TemplateKey, TenantId, Timestamp, WorkerChange, WorkerEvent,
};

use super::View;
use crate::records::worker::WorkerRecord;
use crate::snapshot::Snapshot;
use crate::state::controls::Controls;
use crate::state::deletions::Deletion;
use crate::state::jobs::JobStep;
use crate::state::locks::{read, write};
use crate::state::region::Position;
use crate::state::spills::Spill;
use crate::state::templates::Templates;
use crate::state::volumes::VolumeRecord;

impl View {
    /// Folds the next frame. One that does not follow from the last changes nothing.
    pub fn apply(&self, sequence: u64, frame: impl Into<Arc<Frame>>) -> Result<(), FrameError> {
        let frame = frame.into();
        let mut staged = self.between_frames();
        let head = self.position().head.follow(&frame)?;
        frame.events.iter().try_for_each(check_revision)?;
        for (index, event) in frame.indexed() {
            let restored = staged.take(event).map_err(FrameError::from)?;
            self.queue_for_webhooks(index, frame.at, event);
            match event {
                Event::Region(change) => self.apply_region(frame.at, change),
                Event::Operator(event) => {
                    self.apply_operator(index, frame.at, &event.change, restored);
                    self.apply_to_storage(frame.at, &event.change);
                }
                Event::Pool(pool_event) => {
                    self.apply_pool(index, pool_event);
                    self.keep_if_decision(index, frame.at, event);
                }
                Event::Worker(worker_event) => {
                    self.apply_worker(worker_event);
                    self.keep_if_decision(index, frame.at, event);
                }
                Event::Sandbox(event) => {
                    self.apply_to_usage(frame.at, event);
                    self.apply_to_links(event);
                    self.workers.apply_sandbox(event);
                    self.sandboxes.apply(index + read(&self.region).arrival_offset, event);
                    self.apply_to_manifests(index, frame.at, event);
                }
            }
        }
        self.position.send_replace(Position::after(sequence, head));
        self.manifest_followers.note_frame(head.index);
        // It is no fault that nobody follows the feed.
        let _ = self.frames.send(frame);
        Ok(())
    }

    /// Moves past a message in the stream that is no part of the chain.
    pub fn pass(&self, sequence: u64) {
        self.position.send_modify(|position| position.sequence = position.sequence.max(sequence));
    }

    fn apply_region(&self, at: Timestamp, change: &RegionChange) {
        match change {
            RegionChange::LeaderElected { server, log, .. } => {
                let mut region = write(&self.region);
                region.leader = Some(server.clone());
                region.log = Some(*log);
                region.elected_at = at;
                region.lineage.get_or_insert(*log);
            }
            &RegionChange::TokenSeeded { digest } => write(&self.controls).tokens.seed(digest, at),
            RegionChange::EndedSandboxesDropped { ended_before } => {
                self.sandboxes.drop_ended_before(*ended_before);
                write(&self.spills).forget_old(at);
            }
            &RegionChange::ClaimSpilled { ref tenant, ref sandbox, until, may_wait, .. } => {
                let key = SandboxKey { tenant: tenant.clone(), id: sandbox.clone() };
                write(&self.spills).add(Spill { until, key, may_wait }, at);
            }
            &RegionChange::DecisionsPublished { through } => self.drop_decisions(through),
            &RegionChange::RevisionRaised { revision } => {
                write(&self.region).revision = Some(revision);
                self.sandboxes.bound_ended_by_tenant();
            }
            RegionChange::ClaimRefused { .. } => {}
        }
    }

    /// `restored` is the state that a `Restored` puts in place.
    fn apply_operator(&self, index: u64, at: Timestamp, change: &OperatorChange, restored: Option<Snapshot>) {
        let controls = || write(&self.controls);
        let advance = |step: JobStep| {
            let job = step.job();
            self.change_holder(
                |controls| controls.held_by_job(job),
                |controls| Arc::make_mut(&mut controls.jobs).apply(step),
            );
        };
        match change {
            OperatorChange::SchedulerConfigured { settings } => {
                let mut controls = controls();
                if controls.scheduler.settings.pause_placement && !settings.pause_placement {
                    write(&self.region).milestones.resumed_at = at;
                }
                controls.scheduler.set(settings.clone(), index);
            }
            OperatorChange::AutopilotConfigured { settings } => {
                controls().autopilot.set(settings.clone(), index)
            }
            OperatorChange::TenantConfigured { tenant, limits } => {
                controls().tenants.entry(tenant.clone()).or_default().set(limits.clone(), index);
            }
            OperatorChange::TenantDeleted { tenant } => {
                self.note_deletion_of_manifests(tenant);
                controls().delete_tenant(tenant, Deletion { at, index });
                self.drop_records_of(tenant);
                self.drop_backlogs_of_the_deleted();
                write(&self.usage).note_deletion(tenant, at);
            }
            OperatorChange::HeldApproved { tokens, claims } => {
                let mut controls = controls();
                tokens.iter().for_each(|token| controls.tokens.approve(token));
                if !claims.is_empty() {
                    write(&self.region).milestones.resumed_at = at;
                }
            }
            OperatorChange::TokenCreated { token, digest } => {
                controls().tokens.create(token.clone(), *digest)
            }
            OperatorChange::TokenRevoked { token } => {
                self.end_earlier_access_of(token);
                self.revoke_links_by(token);
                controls().tokens.revoke(token);
            }
            OperatorChange::SecretSaved { secret, data } => {
                let stored =
                    crate::state::secrets::StoredSecret { about: secret.clone(), value: data.clone() };
                Arc::make_mut(&mut controls().assets.secrets).save(Arc::new(stored));
            }
            OperatorChange::SecretDeleted { tenant, name } => {
                Arc::make_mut(&mut controls().assets.secrets).delete(tenant, name)
            }
            &OperatorChange::ManifestSaved { ref tenant, kind, ref id, ref name, uid, ref data } => {
                let key = sandfleet_events::ManifestKey { tenant: tenant.clone(), kind, id: id.clone() };
                self.save_manifest((index, at), key, name, uid, data);
            }
            &OperatorChange::ManifestDeleted { ref tenant, kind, ref id, ref name, .. } => {
                let key = sandfleet_events::ManifestKey { tenant: tenant.clone(), kind, id: id.clone() };
                self.delete_manifest(index, key, name);
            }
            OperatorChange::TemplateSaved { template } => {
                self.change_template(&template.key(), |templates| templates.save(Arc::clone(template)));
            }
            OperatorChange::TemplateDeleted { template } => {
                self.change_template(template, |templates| templates.delete(template));
            }
            &OperatorChange::VolumeCreated { ref tenant, ref volume, uid, size_mib } => {
                let record = VolumeRecord { uid, size_mib, created_at: at };
                Arc::make_mut(&mut controls().assets.volumes).create(tenant, volume, record);
            }
            OperatorChange::VolumeDeleted { tenant, volume, .. } => {
                Arc::make_mut(&mut controls().assets.volumes).delete(tenant, volume);
            }
            OperatorChange::VolumeFilesRemoved { uid } => {
                Arc::make_mut(&mut controls().assets.volumes).deleted.remove(uid);
            }
            &OperatorChange::VolumeStoreChosen { store } => {
                Arc::make_mut(&mut controls().assets.volumes).store = Some(store);
            }
            OperatorChange::LinkCreated { link, digest } => self.create_link(link, *digest, at),
            OperatorChange::LinkRevoked { link } => self.revoke_link(link.uid, &link.id),
            OperatorChange::UploadStarted { upload } => advance(JobStep::StartUpload(upload.clone())),
            &OperatorChange::UploadVerified { job } => advance(JobStep::VerifyUpload(job)),
            OperatorChange::UploadEnded { job, error } => {
                advance(JobStep::EndUpload { job: *job, error: error.clone() })
            }
            OperatorChange::SnapshotStarted { snapshot } => advance(JobStep::StartSnapshot(snapshot.clone())),
            OperatorChange::SnapshotCaptured { job, server, capture } => advance(JobStep::CaptureSnapshot {
                job: *job,
                server: server.clone(),
                capture: capture.clone(),
            }),
            OperatorChange::SnapshotTakenOver { job, server } => {
                advance(JobStep::TakeOverSnapshot { job: *job, server: server.clone() })
            }
            OperatorChange::SnapshotEnded { job, server, error } => {
                advance(JobStep::EndSnapshot { job: *job, server: server.clone(), error: error.clone() })
            }
            OperatorChange::BuildCreated { build } => self.change_builds(|builds| builds.create(build)),
            OperatorChange::BuildStarted { tenant, build, data } => {
                self.change_builds(|builds| builds.start(tenant, *build, data, at));
            }
            OperatorChange::BuildResumed { tenant, build } => {
                self.change_builds(|builds| builds.resume(tenant, *build));
            }
            OperatorChange::BuildCancelled { tenant, build } => {
                self.change_builds(|builds| builds.cancel(tenant, *build));
            }
            OperatorChange::BuildCached { tenant, key, entry } => {
                self.change_builds(|builds| builds.cache(tenant, *key, *entry, at));
            }
            OperatorChange::BuildEnded { tenant, build, failure, totals, used } => {
                self.change_builds(|builds| {
                    builds.end(tenant, *build, failure.as_ref(), *totals, at);
                    builds.note_used(tenant, used, at);
                })
            }
            OperatorChange::BuildsPruned { tenant, builds: ended, keys } => {
                self.change_builds(|builds| builds.prune(tenant, ended, keys));
            }
            OperatorChange::WebhookSaved { webhook, data } => self.save_webhook(webhook, data),
            OperatorChange::WebhookDeleted { webhook } => self.delete_webhook(webhook),
            OperatorChange::WebhooksProgressed { progress } => {
                progress.iter().for_each(|progress| self.apply_progress(progress));
            }
            OperatorChange::KeysChanged { data, .. } => write(&self.keys).ring = Arc::clone(data),
            &OperatorChange::Restored { backup_at, .. } => {
                if let Some(snapshot) = restored {
                    self.restore(snapshot, backup_at, at);
                    self.renew_manifests(index, at);
                }
            }
            // These are staged until their `Restored`.
            OperatorChange::RestoreChunk { .. } | OperatorChange::RestoreEnv { .. } => {}
            // These tell of what was done to NATS or the blob store.
            OperatorChange::PartsCollected { .. }
            | OperatorChange::PeerRemoved { .. }
            | OperatorChange::StoreFilling { .. }
            | OperatorChange::LogTrimmed { .. }
            | OperatorChange::LogPadded { .. } => {}
        }
    }

    fn change_template(&self, key: &TemplateKey, change: impl FnOnce(&mut Templates)) {
        self.change_holder(
            |controls| controls.held_by_template(key),
            |controls| {
                controls.jobs.supersede(key);
                change(&mut controls.templates);
            },
        );
    }

    /// Changes a template or a job, and with it the parts that are named.
    fn change_holder(
        &self,
        held: impl Fn(&Controls) -> Vec<(TenantId, Arc<Checkpoint>)>,
        change: impl FnOnce(&mut Controls),
    ) {
        let mut controls = write(&self.controls);
        let before = held(&controls);
        change(&mut controls);
        let mut parts = write(&self.sandboxes.parts);
        held(&controls).iter().for_each(|(tenant, checkpoint)| parts.hold(tenant, checkpoint));
        before.iter().for_each(|(tenant, checkpoint)| parts.release(tenant, checkpoint));
    }

    /// In revision 1 a deletion left the tenant's records, and an old log must replay as it did.
    fn drop_records_of(&self, tenant: &TenantId) {
        if self.revision() >= 2 {
            self.sandboxes.drop_ended_of(tenant);
            write(&self.spills).forget_tenant(tenant);
        }
    }

    fn apply_pool(&self, index: u64, event: &PoolEvent) {
        if let PoolChange::ScaledIn { machine, .. } | PoolChange::MachineGone { machine } = &event.change {
            write(&self.controls).tokens.revoke_of_machine(machine, &event.pool);
        }
        write(&self.pools).apply(index, event);
    }

    fn apply_worker(&self, event: &WorkerEvent) {
        if let Some(record) = WorkerRecord::registered(event) {
            write(&self.pools).add_worker(&event.pool);
            return self.workers.add(record);
        }
        if let WorkerChange::Deleted {} = event.change {
            write(&self.pools).remove_worker(&event.pool);
            return self.workers.remove(&event.worker);
        }
        if let WorkerChange::Tombstoned {} = event.change {
            write(&self.pools).tombstones.add(event.worker.clone());
        }
        self.workers.apply(event);
    }
}

/// A later revision may give a known event another meaning, so a reader stops where one begins.
fn check_revision(event: &Event) -> Result<(), FrameError> {
    if let Event::Region(RegionChange::RevisionRaised { revision }) = event
        && *revision > REVISION
    {
        return Err(FrameError::Unknown(format!("revision {revision}")));
    }
    Ok(())
}
