//! Checks of egress: a sandbox's headers have their values, and a confirmed change holds wherever it runs.

use sandfleet_events::agent::EgressOrder;
use sandfleet_model::SandboxRecord;

use crate::state::rules::Rule;
use crate::state::scenario::SECRET;
use crate::world::World;

impl World {
    pub fn check_has_values(&mut self, order: &EgressOrder) {
        let given = order.values.iter().flatten().filter(|value| value.expose() == SECRET).count();
        // An empty NATS has lost the data keys that the backup lacks.
        let is_whole = given == order.policy.egress.headers.len() || self.restores.has_lost;
        self.require(is_whole, Rule::NothingLost, format_args!("an agent gets {order:?} without its values"));
    }

    /// `sandbox` is as a caller was told that its lists hold.
    pub fn check_egress_holds(&mut self, sandbox: &SandboxRecord) {
        let (uid, changed_at) = (sandbox.uid.plain(), sandbox.egress_changed_at());
        let is_behind = self.processes.living().any(|(id, process)| {
            id.1 == uid
                && !process.lease.is_frozen()
                && !process.is_written_off
                && process.egress.stamp.lists < changed_at.as_millis()
        });
        self.require(
            !is_behind,
            Rule::NothingLost,
            format_args!("sandbox {uid} runs without the egress that was confirmed, of {changed_at}"),
        );
    }
}
