//! Orders follow from the state, and are sent again until a report echoes their version.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{Order, RestoreOrder, SaveOrder};
use sandfleet_events::{SandboxChange, SandboxEvent, SandboxUid, Save, Saved, WorkerChange};

use super::memory::{Memory, PendingStart, Resending};
use super::step::Step;
use crate::keys::env::LOCKED_ENV;
use crate::maps::remove_and_shrink;
use crate::records::lease::LeasePhase;
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::Liveness;
use crate::settings::Settings;

const FIRST_RESEND: Duration = Duration::from_millis(500);
const LATER_RESEND: Duration = Duration::from_secs(2);
/// Bounds a round of resending. The rest get their turn as these are confirmed.
const MAX_RESENT: usize = 4096;
/// This long after a lease and `max_outage`, the agent has ended the sandbox alone, and `stop` is not sent again.
const STOP_TIMEOUT: Duration = Duration::from_mins(1);

impl Memory {
    /// An agent limits memory by `memory_max_mib` if the order has it.
    pub(super) fn prepare_start(&mut self, sandbox: &SandboxRecord, settings: &Settings) {
        let mut spec = Arc::clone(&sandbox.spec);
        let keeps_env = !spec.env.is_empty() && sandbox.env.is_none() && sandbox.saved.is_some();
        let mut restore = None;
        if let Some(checkpoint) = sandbox.last_checkpoint().cloned() {
            let Some(key) = settings.keys.checkpoint_key(checkpoint.key) else {
                return tracing::warn!("sandbox {} is not restored: {}", sandbox.key, LOCKED_ENV);
            };
            restore = Some(Arc::new(RestoreOrder {
                checkpoint,
                key,
                keeps: if sandbox.memory_to_restore().is_some() { Saved::Memory } else { Saved::Files },
                binding: sandbox.save_state().map_or(0, |state| state.first_version),
                is_copy: sandbox.resumption().is_none(),
                keeps_env,
            }));
        }
        if !spec.env.is_empty() && !keeps_env {
            // With no `start`, its agent says whether an earlier leader's has come. If not, it has vanished.
            let Some(values) = settings.keys.env_of(sandbox) else {
                return tracing::warn!("sandbox {} is not started: {}", sandbox.key, LOCKED_ENV);
            };
            Arc::make_mut(&mut spec).env = values;
        }
        if spec.memory_max_mib.is_some() && !settings.scheduler.memory_oversubscription {
            Arc::make_mut(&mut spec).memory_max_mib = None;
        }
        let start = PendingStart {
            spec,
            request_id: sandbox.request_id.clone(),
            created_at: sandbox.created_at,
            restore,
        };
        self.starting.insert(sandbox.uid, start);
    }

    /// With no key there is no order, and the save times out.
    pub(super) fn prepare_save(&mut self, uid: SandboxUid, save: &Save, settings: &Settings) {
        let order = settings.keys.checkpoint_key(save.key).map(|key| SaveOrder {
            id: save.id,
            keeps: save.keeps,
            key,
            base: save.base,
            is_move: save.for_move.is_some(),
            precopies: save.for_move.as_ref().is_some_and(|to| !to.is_urgent()),
            waits_for_quiet: save.for_move.as_ref().is_some_and(|to| !to.is_forced),
            waits_for_transfers: save.waits_for_transfers,
        });
        self.saving.extend(order.map(|order| (uid, Arc::new(order))));
    }
}

impl Step<'_> {
    pub(super) fn order_what_follows_from(&mut self, event: &SandboxEvent) {
        let calls_for_order = match event.change {
            SandboxChange::Bound { .. } | SandboxChange::Delayed { .. } | SandboxChange::Renewed { .. } => {
                true
            }
            SandboxChange::Claimed { .. }
            | SandboxChange::Waiting { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Strained { .. } => false,
            SandboxChange::EgressChanged { ref egress, changed_at } => {
                self.change_egress(event.uid, egress, changed_at);
                false
            }
            SandboxChange::Started { deadline, .. } => {
                remove_and_shrink(&mut self.memory.starting, &event.uid);
                deadline.is_some()
            }
            SandboxChange::SaveStarted { ref save } => {
                self.memory.prepare_save(event.uid, save, self.settings);
                true
            }
            SandboxChange::Saved { .. } => {
                self.memory.saving.remove(&event.uid);
                false
            }
            // A repeated pause leaves its save going on.
            SandboxChange::Paused { .. }
                if self.memory.saving.get(&event.uid).is_some_and(|save| !save.is_move) =>
            {
                true
            }
            SandboxChange::Paused { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Hibernated { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Requeued { .. }
            | SandboxChange::Crashed(_)
            | SandboxChange::Ended(_) => {
                remove_and_shrink(&mut self.memory.starting, &event.uid);
                self.memory.saving.remove(&event.uid);
                true
            }
        };
        if calls_for_order {
            self.send_order(event.uid);
        }
    }

    /// Sends what the agent should be doing about this sandbox, if anything.
    pub(super) fn send_order(&mut self, uid: SandboxUid) {
        let allocation =
            self.worker.bindings.get(&uid).filter(|allocation| allocation.epoch == self.worker.epoch);
        let order = match (allocation, self.memory.starting.get(&uid), self.worker.stopping.get(&uid)) {
            (Some(allocation), Some(PendingStart { spec, request_id, created_at, restore }), _) => {
                let mut tenancy = self.settings.hints.tenancy_of(&allocation.key.tenant);
                tenancy.created_at = Some(*created_at);
                let egress = self.memory.egress_order(uid, self.settings);
                tenancy.egress_proof = egress.as_ref().and_then(|egress| egress.policy.proof);
                let (target, mut spec, request_id) =
                    (allocation.target(uid), Arc::clone(spec), request_id.clone());
                // An agent of the first release names no platforms. It cannot read a tag, and would drop every
                // order of that message, other tenants' renewals included.
                if self.worker.platforms().is_none()
                    && let Some(name) = spec.template.clone().filter(|name| name.has_tag())
                {
                    Arc::make_mut(&mut spec).template = Some(name.untagged());
                }
                match restore.clone() {
                    Some(restore) => Order::Restore { target, spec, request_id, tenancy, restore, egress },
                    None => Order::start(target, spec, request_id, tenancy, egress),
                }
            }
            (Some(allocation), None, _) => {
                let target = allocation.target(uid);
                match (allocation.lease.phase, self.memory.saving.get(&uid).cloned()) {
                    (LeasePhase::Paused | LeasePhase::Moving, Some(save)) => {
                        Order::Save { target, save: self.hurry_if_urgent(save) }
                    }
                    (LeasePhase::Paused | LeasePhase::Moving, None) => Order::Pause(target),
                    (LeasePhase::Starting | LeasePhase::FetchingImage | LeasePhase::Running, _) => {
                        Order::Renew(target)
                    }
                    (LeasePhase::Resuming, _) => Order::Resume(target),
                    // This leader lacks the key, and any other order would thaw a copy that an earlier one had restored.
                    (LeasePhase::Restoring, _) => return,
                }
            }
            (None, _, Some(target)) => Order::Stop(target.clone()),
            (None, _, None) => return,
        };
        self.order(order);
        self.memory.resending.due.get_or_insert(self.now + FIRST_RESEND);
    }

    /// A move that began at leisure must not outwait its machine.
    fn hurry_if_urgent(&self, mut save: Arc<SaveOrder>) -> Arc<SaveOrder> {
        if save.precopies && self.memory.drain.as_ref().is_some_and(|drain| drain.is_urgent(self.now)) {
            let save = Arc::make_mut(&mut save);
            save.precopies = false;
            save.waits_for_quiet = false;
        }
        save
    }

    pub(super) fn unconfirmed(&self) -> impl Iterator<Item = (SandboxUid, u64)> {
        let allocations = self.worker.bindings.iter().filter(|(uid, allocation)| {
            !allocation.lease.is_confirmed() || self.memory.saving.contains_key(uid)
        });
        let stops = self.worker.stopping.iter().map(|(&uid, target)| (uid, target.version));
        allocations.map(|(&uid, allocation)| (uid, allocation.lease.ordered)).chain(stops)
    }

    /// The last leader may have sent none of what is unconfirmed.
    pub(super) fn resume_orders(&mut self) {
        self.memory.resending = Resending { due: Some(self.now), overdue: self.unconfirmed().collect() };
    }

    pub(super) fn resend_when_due(&mut self) {
        if self.memory.resending.due.is_none_or(|due| due > self.now) {
            return;
        }
        let timeout = self.settings.leases.max_outage + STOP_TIMEOUT;
        let lapsed = self.worker.stopping.values().filter(|target| target.deadline + timeout <= self.now);
        self.settle_stops(lapsed.map(|target| target.uid.into()).take(MAX_RESENT).collect());

        let unconfirmed: BTreeSet<_> = self.unconfirmed().collect();
        let overdue: Vec<_> =
            unconfirmed.intersection(&self.memory.resending.overdue).take(MAX_RESENT).copied().collect();
        if self.worker.liveness == Liveness::Ready && !self.worker.is_unverified {
            for &(uid, _) in &overdue {
                self.send_order(uid);
            }
        }
        let delay = if overdue.is_empty() { FIRST_RESEND } else { LATER_RESEND };
        self.memory.resending =
            Resending { due: (!unconfirmed.is_empty()).then(|| self.now + delay), overdue: unconfirmed };
    }

    pub(super) fn settle_stops(&mut self, uids: Vec<SandboxUid>) {
        for uids in uids.chunks(MAX_RESENT) {
            self.record(WorkerChange::StopsSettled { uids: uids.to_vec() });
        }
    }
}
