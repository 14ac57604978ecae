//! The view's account of what tenants have used.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Event, LogId, OperatorChange, SandboxChange, SandboxEvent, SandboxUid, TenantId, Timestamp,
};
use tokio::sync::broadcast::Receiver;

use super::View;
use crate::records::packed::PackedRecord;
use crate::records::sandbox::SandboxRecord;
use crate::snapshot::Snapshot;
use crate::state::arrivals::Scan;
use crate::state::controls::Controls;
use crate::state::kept::Kept;
use crate::state::locks::{read, write};
use crate::state::sandboxes::Records;
use crate::usage::ledger::{Ledger, Restoration, UsageReport};
use crate::usage::tally::{Tally, UsageScope};

/// A scan reads the frames that have come meanwhile after each so many sandboxes, before the view lets go of them.
const SCAN_STRIDE: usize = 256;

/// The bytes of each of the tenants' own templates and volumes.
fn storage(controls: &Controls) -> impl Iterator<Item = (&TenantId, u64)> {
    let templates = controls.templates.iter().filter_map(|own| Some((own.tenant.as_ref()?, own.bytes)));
    let volumes =
        controls.assets.volumes.by_tenant.iter().flat_map(|(tenant, own)| {
            own.values().map(move |volume| (tenant, u64::from(volume.size_mib) << 20))
        });
    templates.chain(volumes)
}

/// The sandboxes that the fold changes during a scan.
struct Changes {
    frames: Receiver<Arc<Frame>>,
    /// Of the last event that was read.
    index: u64,
    sandboxes: HashSet<SandboxUid>,
    /// False once frames were missed, or the whole state was replaced.
    are_known: bool,
}

impl Changes {
    fn read(&mut self) {
        while let Ok(frame) = self.frames.try_recv() {
            for (index, event) in frame.indexed() {
                self.are_known &= index == self.index + 1 && event.kind() != "Restored";
                self.index = index;
                if let Event::Sandbox(event) = event {
                    self.sandboxes.insert(event.uid);
                }
            }
        }
    }
}

impl View {
    /// Call it before the sandbox's record has the event.
    pub(super) fn apply_to_usage(&self, at: Timestamp, event: &SandboxEvent) {
        let sandbox = || self.sandboxes.with_uid(event.uid);
        match &event.change {
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
                if let Some(sandbox) = sandbox() {
                    write(&self.usage).note_end(&sandbox, ending.ended_at);
                }
            }
            &SandboxChange::Renewed { deadline } => self.begin_segment(event.uid, |usage, sandbox| {
                usage.note_new_lease(sandbox, deadline, at).then(|| {
                    usage.note_change(sandbox, at);
                    at
                })
            }),
            &(SandboxChange::Paused { deadline, .. } | SandboxChange::Resumed { deadline }) => {
                self.begin_segment(event.uid, |usage, sandbox| {
                    let since = usage.note_change(sandbox, at);
                    Some(if usage.note_new_lease(sandbox, deadline, at) { at } else { since })
                });
            }
            SandboxChange::Hibernated { .. } | SandboxChange::Departed { .. } => {
                self.begin_segment(event.uid, |usage, sandbox| {
                    usage.note_departure(sandbox, at);
                    Some(at)
                });
            }
            &SandboxChange::Bound { is_restore: true, bound_at, .. } => {
                self.begin_segment(event.uid, |usage, sandbox| Some(usage.note_change(sandbox, bound_at)));
            }
            SandboxChange::Saved { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::LeaseAdopted { .. } => {
                self.begin_segment(event.uid, |usage, sandbox| Some(usage.note_change(sandbox, at)));
            }
            SandboxChange::SaveStarted { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Bound { is_restore: false, .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Requeued { .. } => {}
        }
    }

    /// `end_last` says when the next begins, if the last has ended. The event that follows packs the record again.
    fn begin_segment(
        &self,
        uid: SandboxUid,
        end_last: impl FnOnce(&mut Ledger, &SandboxRecord) -> Option<Timestamp>,
    ) {
        let Some(mut kept) = self.sandboxes.by_uid.get_mut(&uid) else { return };
        let sandbox = kept.record_mut();
        if let Some(since) = end_last(&mut write(&self.usage), sandbox) {
            sandbox.metered_until = since;
        }
    }

    /// Call it once the state has the change.
    pub(super) fn apply_to_storage(&self, at: Timestamp, change: &OperatorChange) {
        let tenant = if let OperatorChange::TemplateSaved { template } = change {
            template.tenant.as_ref()
        } else if let OperatorChange::TemplateDeleted { template } = change {
            template.tenant.as_ref()
        } else if let OperatorChange::VolumeCreated { tenant, .. }
        | OperatorChange::VolumeDeleted { tenant, .. } = change
        {
            Some(tenant)
        } else {
            None
        };
        if let Some(tenant) = tenant {
            let controls = self.controls();
            let own = storage(&controls).filter(|(owner, _)| *owner == tenant);
            write(&self.usage).note_storage(
                tenant,
                own.fold(0, |sum, (_, bytes)| bytes.saturating_add(sum)),
                at,
            );
        }
    }

    /// For a state that has been put in place whole.
    pub(super) fn measure_storage(&self, at: Timestamp) {
        let mut all = BTreeMap::<_, u64>::new();
        for (tenant, bytes) in storage(&self.controls()) {
            let sum = all.entry(tenant.clone()).or_default();
            *sum = sum.saturating_add(bytes);
        }
        write(&self.usage).note_all_storage(all, at);
    }

    /// The log that the state comes from. It changes when a backup of another is restored.
    pub fn lineage(&self) -> Option<LogId> {
        read(&self.region).lineage
    }

    /// The usage that the view is to have once `snapshot` is restored.
    pub(super) fn usage_after(
        &self,
        snapshot: &mut Snapshot,
        backup_at: Timestamp,
        now: Timestamp,
    ) -> Ledger {
        let backup = snapshot.usage.take().unwrap_or_else(|| Ledger::unknown_before(backup_at));
        let Records { whole: mut present, packed } = self.sandboxes.all();
        present.extend(packed.iter().map(PackedRecord::unpack));
        snapshot.unpack();
        let restoration = Restoration {
            present: &present,
            present_lineage: self.lineage(),
            restored: &snapshot.sandboxes,
            restored_lineage: snapshot.header.region.lineage,
            backup_at,
            now,
        };
        let mut usage = read(&self.usage).clone();
        usage.restore(backup, &restoration);
        let is_gone = |uid| self.sandboxes.with_uid(uid).is_none_or(|own| own.ending().is_some());
        for sandbox in &mut snapshot.sandboxes {
            if usage.has_counted_end_of(sandbox) && is_gone(sandbox.uid) {
                Arc::make_mut(sandbox).metered_until = now;
            }
        }
        usage
    }

    /// For an audit: what this view folds from now on is summed exactly for `period`. Its snapshots then lack that usage.
    pub fn meter_usage(&self, period: Range<Timestamp>) {
        self.meter_usage_by(period, UsageScope::default());
    }

    /// As [`Self::meter_usage`], and says what [`Self::metered_tally`] is to sum.
    pub fn meter_usage_by(&self, period: Range<Timestamp>, scope: UsageScope) {
        write(&self.usage).start_meter(period, scope);
    }

    /// As [`Self::metered_usage`].
    pub fn metered_tally(&self, now: Timestamp) -> Result<Tally, Range<Timestamp>> {
        let usage = read(&self.usage).clone();
        usage.tally(self.live_sandboxes(None, false).map(|(_, sandbox)| sandbox), now)
    }

    /// Sums as much of `period` as the state knows exactly, and gives the rest, which only a replay can sum.
    /// Call it where blocking is allowed.
    pub fn tally_usage(
        &self,
        period: Range<Timestamp>,
        scope: UsageScope,
        now: Timestamp,
    ) -> (Tally, Vec<Range<Timestamp>>) {
        let (mut usage, sandboxes) = self.usage_with_sandboxes(&scope);
        let (exact, gaps) = (usage.exact_part(&scope, &period), usage.gaps_in(&period));
        usage.start_meter(exact.clone(), scope);
        let (mut tally, mut rest) = match (!exact.is_empty()).then(|| usage.tally(sandboxes, now)) {
            Some(Ok(tally)) => (tally, vec![period.start..exact.start, exact.end..period.end]),
            Some(Err(_)) | None => (Tally::default(), Vec::from([period])),
        };
        tally.gaps = gaps;
        rest.retain(|part| !part.is_empty());
        (tally, rest)
    }

    /// Both as they were between two frames. Any tenant may ask, so the fold does not wait for the scan: the sandboxes
    /// that it changes meanwhile are read again.
    fn usage_with_sandboxes(
        &self,
        scope: &UsageScope,
    ) -> (Ledger, impl Iterator<Item = Arc<SandboxRecord>> + use<>) {
        let between_frames = self.between_frames();
        let (frames, index) = (self.subscribe(), self.position().head.index);
        drop(between_frames);
        let mut changes = Changes { frames, index, sandboxes: HashSet::new(), are_known: true };
        let mut scanned = Vec::new();
        for (count, (_, kept)) in self.sandboxes.scan_kept(Scan::default()).enumerate() {
            if count.is_multiple_of(SCAN_STRIDE) {
                changes.read();
            }
            scanned.extend(scope.covers(kept.tenant()).then_some(kept));
        }
        let _between_frames = self.between_frames();
        changes.read();
        let by_uid = &self.sandboxes.by_uid;
        let again: Vec<Kept> = if changes.are_known && changes.index == self.position().head.index {
            changes
                .sandboxes
                .iter()
                .filter_map(|uid| by_uid.get(uid).map(|kept| Kept::clone(&kept)))
                .collect()
        } else {
            scanned.clear();
            by_uid.iter().map(|kept| Kept::clone(&kept)).collect()
        };
        let changed = changes.sandboxes;
        let unchanged =
            scanned.into_iter().map(|kept| kept.record()).filter(move |own| !changed.contains(&own.uid));
        (read(&self.usage).narrowed_to(scope), unchanged.chain(again.into_iter().map(|kept| kept.record())))
    }

    /// When the last earlier tenant of this name was deleted.
    pub fn deleted_at(&self, tenant: &TenantId) -> Option<Timestamp> {
        self.controls().deletions.get(tenant).map(|deletion| deletion.at)
    }

    /// Call [`Self::meter_usage`] first. The error is a trimmed stretch that the period begins or ends within.
    pub fn metered_usage(
        &self,
        only: Option<&TenantId>,
        now: Timestamp,
    ) -> Result<UsageReport, Range<Timestamp>> {
        let usage = read(&self.usage).clone();
        usage.report(self.live_sandboxes(None, false).map(|(_, sandbox)| sandbox), only, now)
    }
}
