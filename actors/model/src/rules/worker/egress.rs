//! Keeps the agent's egress policies as the log has them. An order is sent again until a report echoes its stamp.
//!
//! No event says which values an agent has, so a new leader sends them all once more.

use std::cmp::Ordering;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{EgressOrder, EgressPolicy, EgressReport, EgressStamp, Order};
use sandfleet_events::{Ability, ApiError, Egress, Network, SandboxUid, TenantId, Timestamp};

use super::memory::Memory;
use super::policies::Policy;
use super::step::Step;
use crate::records::sandbox::SandboxRecord;
use crate::records::worker::{Liveness, WorkerRecord};
use crate::rules::commands::actors::{RegionCommand, SandboxCommand};
use crate::rules::commands::output::WorkerTell;
use crate::rules::commands::requests::{Action, Request};
use crate::rules::headers::Values;
use crate::settings::Settings;

const RESEND_DELAY: Duration = Duration::from_secs(1);
/// So a secret that thousands of sandboxes use holds up no other work, and fills no agent's inbox.
const MAX_UNANSWERED: usize = 32;

impl Policy {
    fn new(
        tenant: TenantId,
        egress: Egress,
        changed_at: Timestamp,
        settings: &Settings,
        now: Timestamp,
    ) -> Self {
        let secrets = Values { settings, tenant: &tenant }.secrets_in(&egress.headers);
        let stamp = EgressStamp { lists: changed_at.as_millis(), values: now.as_millis() };
        Self { tenant, egress, secrets, stamp }
    }

    fn order(&self, uid: SandboxUid, settings: &Settings) -> Arc<EgressOrder> {
        let (Self { tenant, egress, stamp, .. }, keys) = (self, &settings.keys);
        let proof = keys.prove_headers(tenant, uid, &egress.headers);
        Arc::new(EgressOrder {
            policy: EgressPolicy { stamp: *stamp, egress: egress.clone(), proof },
            ..Values { settings, tenant }.order(&egress.headers)
        })
    }
}

impl Memory {
    /// With `is_in_doubt`, the agent may have later lists than the log, which its answer would show.
    pub(super) fn inherit_egress(
        &mut self,
        sandbox: &SandboxRecord,
        is_in_doubt: bool,
        settings: &Settings,
        now: Timestamp,
    ) {
        if !self.keep_policy(sandbox, is_in_doubt, settings, now) {
            return;
        }
        let (policy, tenant) = (&self.egress.policies[&sandbox.uid], &sandbox.key.tenant);
        let headers = &policy.egress.headers;
        let can_open = Values { settings, tenant }.can_open(headers);
        // A leader that lacks a key must not take away the values that an earlier one has given.
        if !sandbox.is_egress_confirmed() || can_open && (is_in_doubt || !headers.is_empty()) {
            self.egress.queue(sandbox.uid);
        }
    }

    /// False if its spec says all, as for most sandboxes.
    fn keep_policy(
        &mut self,
        sandbox: &SandboxRecord,
        is_in_doubt: bool,
        settings: &Settings,
        now: Timestamp,
    ) -> bool {
        let (spec, changed_at) = (&sandbox.spec, sandbox.egress_changed_at());
        let has_headers = spec.egress.as_ref().is_some_and(|egress| !egress.headers.is_empty());
        let is_kept =
            spec.network == Network::Outbound && (has_headers || changed_at > Timestamp::MIN || is_in_doubt);
        if is_kept {
            let egress = spec.egress.as_deref().cloned().unwrap_or_default();
            let policy = Policy::new(sandbox.key.tenant.clone(), egress, changed_at, settings, now);
            self.egress.policies.insert(sandbox.uid, policy);
        }
        is_kept
    }

    /// What a `start` or a `restore` carries.
    pub(super) fn egress_order(&self, uid: SandboxUid, settings: &Settings) -> Option<Arc<EgressOrder>> {
        Some(self.egress.policies.get(&uid)?.order(uid, settings))
    }
}

impl WorkerRecord {
    pub(super) fn takes_egress_orders(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| Ability::Egress.is_among(&agent.labels))
    }
}

impl Step<'_> {
    /// An older agent would skip the order, and go on as before.
    pub(super) fn check_egress_change(&self, request: &Request) -> Result<(), ApiError> {
        if matches!(request.action, Action::ChangeEgress(_)) && !self.worker.takes_egress_orders() {
            return Err(ApiError::conflict(format!(
                "the agent of worker {} is too old to change the egress of sandbox {}: have it upgraded, or move the sandbox",
                self.worker.id, request.key
            )));
        }
        Ok(())
    }

    /// For a sandbox that has just been bound.
    pub(super) fn prepare_egress(&mut self, sandbox: &SandboxRecord) {
        if self.memory.keep_policy(sandbox, false, self.settings, self.now) {
            self.watch_secrets_of(sandbox.uid);
        }
    }

    /// For a sandbox that was found running after a restore.
    pub(super) fn adopt_egress(&mut self, sandbox: &SandboxRecord) {
        self.memory.inherit_egress(sandbox, self.worker.takes_egress_orders(), self.settings, self.now);
        self.watch_secrets_of(sandbox.uid);
        self.send_queued_egress();
    }

    /// At the beginning of a term.
    pub(super) fn resume_egress(&mut self) {
        for uid in self.memory.egress.policies.keys().copied().collect::<Vec<_>>() {
            self.watch_secrets_of(uid);
        }
        self.send_queued_egress();
    }

    /// Its caller waits, so it goes ahead of the queue.
    pub(super) fn change_egress(
        &mut self,
        uid: SandboxUid,
        egress: &Option<Box<Egress>>,
        changed_at: Timestamp,
    ) {
        let Some(allocation) = self.worker.bindings.get(&uid) else { return };
        let lists = egress.as_deref().cloned().unwrap_or_default();
        let mut policy =
            Policy::new(allocation.key.tenant.clone(), lists, changed_at, self.settings, self.now);
        if let Some(earlier) = self.memory.egress.policies.get(&uid) {
            policy.stamp.values = policy.stamp.values.max(earlier.stamp.values.saturating_add(1));
        }
        self.memory.egress.policies.insert(uid, policy);
        if let Some(start) = self.memory.starting.get_mut(&uid) {
            Arc::make_mut(&mut start.spec).egress.clone_from(egress);
        }
        self.watch_secrets_of(uid);
        self.send_egress(uid);
    }

    fn watch_secrets_of(&mut self, uid: SandboxUid) {
        let egress = &mut self.memory.egress;
        let Some(policy) = egress.policies.get(&uid).filter(|policy| !policy.secrets.is_empty()) else {
            return;
        };
        if let Entry::Vacant(entry) = egress.watched.entry(policy.tenant.clone()) {
            let (worker, tenant) = (self.worker.id.clone(), policy.tenant.clone());
            let seen = entry.insert(self.settings.hints.secrets.of(&tenant).cloned()).clone();
            self.tells.push(WorkerTell::Region(RegionCommand::WatchSecrets { worker, tenant, seen }));
        }
    }

    /// Orders new values for those of the tenant's sandboxes that use a secret that has changed.
    pub(super) fn refresh_secrets(&mut self, tenant: &TenantId) {
        let Some(seen) = self.memory.egress.watched.remove(tenant) else { return };
        let (present, now) = (&self.settings.hints.secrets, self.now.as_millis());
        let mut users = Vec::new();
        for (&uid, policy) in &mut self.memory.egress.policies {
            if policy.tenant != *tenant {
                continue;
            }
            let is_stale = policy.secrets.iter().any(|name| {
                let before = seen.as_ref().and_then(|seen| seen.get(name));
                before.map(Arc::as_ptr) != present.find(tenant, name).map(Arc::as_ptr)
            });
            if is_stale {
                policy.stamp.values = now.max(policy.stamp.values.saturating_add(1));
            }
            users.push((uid, is_stale));
        }
        for (uid, is_stale) in users {
            self.watch_secrets_of(uid);
            if is_stale {
                self.memory.egress.queue(uid);
            }
        }
        self.send_queued_egress();
    }

    pub(super) fn read_egress_reports(&mut self, reports: Vec<EgressReport>) {
        for EgressReport { uid, stamp, later } in reports {
            let uid = SandboxUid::from(uid);
            let Some(policy) = self.memory.egress.policies.get_mut(&uid) else { continue };
            match (stamp.lists.cmp(&policy.stamp.lists), stamp.values.cmp(&policy.stamp.values)) {
                (Ordering::Equal, Ordering::Equal) => {
                    self.memory.egress.unanswered.remove(&uid);
                    let confirmation = SandboxCommand::EgressInForce(Timestamp::from_millis(stamp.lists));
                    self.tells.extend((stamp.lists > 0).then_some(WorkerTell::Sandbox(uid, confirmation)));
                }
                // An earlier leader's time was ahead of this one's. The order is sent again.
                (Ordering::Equal, Ordering::Greater) => {
                    policy.stamp.values = stamp.values.saturating_add(1);
                    self.memory.egress.queue(uid);
                }
                (Ordering::Greater, _) => {
                    self.tells.extend(
                        later.map(|later| WorkerTell::Sandbox(uid, SandboxCommand::AdoptEgress(later))),
                    );
                }
                (Ordering::Less, _) | (Ordering::Equal, Ordering::Less) => {}
            }
        }
        self.send_queued_egress();
    }

    pub(super) fn resend_egress_when_due(&mut self) {
        if self.memory.egress.resend_at.take_if(|due| *due <= self.now).is_some() {
            for uid in std::mem::take(&mut self.memory.egress.unanswered) {
                self.memory.egress.queue(uid);
            }
            self.send_queued_egress();
        }
    }

    fn send_queued_egress(&mut self) {
        let can_answer = self.worker.liveness == Liveness::Ready && !self.worker.is_unverified;
        while can_answer
            && self.worker.takes_egress_orders()
            && self.memory.egress.unanswered.len() < MAX_UNANSWERED
            && let Some(uid) = self.memory.egress.next_queued()
        {
            self.send_egress(uid);
        }
        if !self.memory.egress.queued.is_empty() {
            self.memory.egress.resend_at.get_or_insert(self.now + RESEND_DELAY);
        }
    }

    fn send_egress(&mut self, uid: SandboxUid) {
        if let Some(egress) = self.memory.egress_order(uid, self.settings) {
            self.order(Order::Egress { uid: uid.plain(), egress });
            self.memory.egress.unanswered.insert(uid);
            self.memory.egress.resend_at.get_or_insert(self.now + RESEND_DELAY);
        }
    }
}
