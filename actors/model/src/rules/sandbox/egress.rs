//! What a bound sandbox makes of the egress policy that its agent has in force.

use sandfleet_events::agent::EgressPolicy;
use sandfleet_events::{SandboxChange, Timestamp};

use super::facts::Facts;
use crate::records::sandbox::BoundSandbox;

impl BoundSandbox<'_> {
    pub(super) fn decide_egress_confirmation(&self, changed_at: Timestamp) -> Option<SandboxChange> {
        let is_awaited = !self.record.is_egress_confirmed() && changed_at == self.record.egress_changed_at();
        is_awaited.then_some(SandboxChange::EgressConfirmed {})
    }

    /// A restored log takes up the lists that were set after its backup, so that none is opened again.
    pub(super) fn decide_egress_adoption(
        &self,
        policy: EgressPolicy,
        facts: &Facts<'_>,
    ) -> Option<SandboxChange> {
        let (EgressPolicy { stamp, mut egress, proof }, record) = (policy, self.record);
        let changed_at = Timestamp::from_millis(stamp.lists);
        if changed_at <= record.egress_changed_at() || facts.settings.milestones.restored_at.is_none() {
            return None;
        }
        facts.settings.keys.drop_unproven_headers(&record.key.tenant, record.uid, &mut egress.headers, proof);
        Some(SandboxChange::EgressChanged { egress: egress.validate().ok()?, changed_at })
    }
}
