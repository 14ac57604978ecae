//! Whether a machine is on its way for a waiting claim.

use sandfleet_events::Ability;

use super::View;
use crate::records::sandbox::SandboxRecord;
use crate::state::locks::read;

impl View {
    /// Whether the claim's pool has asked for a machine that could hold it, and that has yet to boot.
    pub fn awaits_machine_for(&self, claim: &SandboxRecord) -> bool {
        let required = claim.required_labels();
        let abilities = Ability::labels(Ability::ALL);
        let pools = read(&self.pools);
        let machines =
            pools.by_id.get(&claim.spec.pool).into_iter().flat_map(|it| it.record.machines.values());
        machines
            .filter(|machine| machine.booted_at.is_none() && machine.removal.is_none())
            .filter_map(|machine| machine.asked_as.as_deref())
            .any(|shape| {
                shape.capacity.holds(claim.spec.size())
                    && abilities.overlaid_with(&shape.labels).satisfy(&required)
            })
    }
}
