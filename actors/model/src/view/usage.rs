//! The view's account of what tenants have used.

use std::ops::Range;

use sandfleet_events::{LogId, SandboxChange, SandboxEvent, TenantId, Timestamp};

use super::View;
use crate::records::packed::PackedRecord;
use crate::snapshot::Snapshot;
use crate::state::locks::{read, write};
use crate::state::sandboxes::Records;
use crate::usage::ledger::{Ledger, Restoration, UsageReport};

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
            &(SandboxChange::Renewed { deadline }
            | SandboxChange::Paused { deadline, .. }
            | SandboxChange::Resumed { deadline }) => {
                if let Some(sandbox) = sandbox() {
                    write(&self.usage).note_new_lease(&sandbox, deadline, at);
                }
            }
            SandboxChange::Hibernated { .. } | SandboxChange::Departed { .. } => {
                if let Some(sandbox) = sandbox() {
                    write(&self.usage).note_departure(&sandbox, at);
                }
            }
            SandboxChange::SaveStarted { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::Bound { .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::Requeued { .. } => {}
        }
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
        usage
    }

    /// For an audit: what this view folds from now on is summed exactly for `period`. Its snapshots then lack that usage.
    pub fn meter_usage(&self, period: Range<Timestamp>) {
        write(&self.usage).start_meter(period);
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
