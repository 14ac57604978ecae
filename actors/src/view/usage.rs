//! The view's account of what tenants have used.

use std::ops::Range;

use sandfleet_events::{SandboxChange, SandboxEvent, TenantId, Timestamp, Uid};

use super::{View, read, write};
use crate::usage::{Ledger, Restoration};
use crate::{Image, UsageReport};

impl View {
    /// Call it before the sandbox's record has the event.
    pub(super) fn apply_to_usage(&self, at: Timestamp, event: &SandboxEvent) {
        use SandboxChange::{Paused, Renewed, Resumed};
        let sandbox = || self.sandboxes.with_uid(event.uid);
        if let Some(ending) = event.change.ending() {
            if let Some(sandbox) = sandbox() {
                write(&self.usage).note_end(&sandbox, ending.ended_at);
            }
        } else if let Renewed { deadline, .. } | Paused { deadline, .. } | Resumed { deadline, .. } =
            event.change
            && let Some(sandbox) = sandbox()
        {
            write(&self.usage).note_new_lease(&sandbox, deadline, at);
        }
    }

    /// The log that the state comes from. It changes when a backup of another is restored.
    pub fn lineage(&self) -> Option<Uid> {
        read(&self.region).lineage
    }

    /// The usage that the view is to have once `image` is restored.
    pub(super) fn usage_after(&self, image: &mut Image, backup_at: Timestamp, now: Timestamp) -> Ledger {
        let backup = image.usage.take().unwrap_or_else(|| Ledger::unknown_before(backup_at));
        let restoration = Restoration {
            present: &self.sandboxes.all().0,
            present_lineage: self.lineage(),
            restored: &image.sandboxes,
            restored_lineage: image.header.region.lineage,
            backup_at,
            now,
        };
        let mut usage = read(&self.usage).clone();
        usage.restore(backup, &restoration);
        usage
    }

    /// For an audit: what this view folds from now on is summed exactly for `period`. Its images then lack that usage.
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
