//! After a restore, a worker's agent is asked what it knows, and sandboxes that the backup lacks are adopted.
//!
//! The roster spares such a sandbox first, which keeps its room. The Region then names it, and the Worker binds it.

use std::collections::BTreeMap;

use sandfleet_events::agent::{Recollection, RosterEntry};
use sandfleet_events::{Owner, RevocationProof, SandboxChange, SandboxUid, WorkerChange, WorkerState};

use super::step::Step;
use crate::records::worker::{Liveness, is_adoptable};
use crate::rules::commands::actors::{PlannerCommand, RegionCommand, SandboxCommand};
use crate::rules::commands::notices::{Adoption, Availability, Findings, Reservation};
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    /// What the next roster is to ask about, if anything is open since a restore.
    pub(super) fn recall(&self) -> Option<Vec<SandboxUid>> {
        let is_first = !self.memory.has_recalled && self.is_after_restore();
        let spared = self
            .worker
            .spared
            .values()
            .filter(|entry| is_adoptable(entry))
            .map(|entry| SandboxUid::from(entry.uid));
        let mut uids: Vec<_> = spared.collect();
        if is_first {
            uids.extend(self.settings.hints.held_claims.iter());
        }
        (is_first || !uids.is_empty()).then_some(uids)
    }

    /// With no `recollection`, the agent is of a kind that does not know whose its sandboxes are.
    pub(super) fn pass_on_findings(
        &mut self,
        asked: &[SandboxUid],
        listed: &BTreeMap<SandboxUid, RosterEntry>,
        recollection: Option<Box<Recollection>>,
    ) {
        self.memory.has_recalled = true;
        let (living, finished, revocations) = match recollection.map(|boxed| *boxed) {
            Some(Recollection { living, finished, revocations, .. }) => (
                living.into_iter().map(|living| (living.uid.into(), living.origin)).collect(),
                finished,
                revocations.into_iter().map(RevocationProof::from).collect(),
            ),
            None => (asked.iter().map(|&uid| (uid, None)).collect::<Vec<_>>(), Vec::new(), Vec::new()),
        };
        let spared = living.into_iter().filter(|(uid, _)| self.worker.spared.contains_key(uid));
        let found = spared
            .filter_map(|(uid, origin)| {
                Some((listed.get(&uid).filter(|entry| is_adoptable(entry))?.clone(), origin))
            })
            .collect();
        let (worker, pool) = (self.worker.id.clone(), self.worker.pool.clone());
        let findings = Findings { worker, pool, found, finished, revocations };
        self.tells.push(WorkerTell::Region(RegionCommand::Found(Box::new(findings))));
    }

    pub(super) fn adopt(&mut self, Adoption { mut claim, claimed, entry }: Adoption) {
        let key = claim.key.clone();
        let is_there = self.worker.spared.contains_key(&claim.uid) && self.worker.liveness != Liveness::Lost;
        if !is_there || self.worker.deleting.is_some() || self.worker.is_tombstoned {
            let unadopted = (claimed.is_none() && !claim.is_hibernated()).then(|| Box::new(claim));
            return self.tells.push(WorkerTell::Region(RegionCommand::Adopted { key, unadopted }));
        }
        // The worker retired as empty, by what the log knew.
        if self.worker.state == WorkerState::Retired {
            self.record(WorkerChange::Cordoned { by: Owner::Operator, reason: None });
        }
        let worker = &*self.worker;
        // No agent can give a sandbox more than a renewal could.
        let longest = match entry.is_paused {
            true => self.settings.leases.max_paused,
            false => self.settings.max_ttl(&worker.pool),
        };
        let deadline = entry.deadline.unwrap_or(self.now).min(self.now + longest);
        let binding = SandboxChange::Bound {
            epoch: worker.epoch,
            size: claim.spec.size(),
            bound_at: self.now,
            deadline,
            is_pinned: claim.spec.pin.is_some(),
            is_restore: false,
        };
        let bound = claim.record_on(Some(worker.id.clone()), binding);
        // The agent never goes back to a lower version.
        claim.version = claim.version.max(entry.version);
        let adopted = claim.record(SandboxChange::LeaseAdopted { deadline, is_paused: entry.is_paused });
        for event in claimed.into_iter().chain([bound, adopted]) {
            self.worker.apply_sandbox(&event);
            self.batch.record(event);
        }
        self.memory.is_agent_empty = false;
        self.send_order(claim.uid);
        self.adopt_egress(&claim);
        self.tell_planner(PlannerCommand::Adopted(
            claim.uid,
            Reservation::of(&claim, self.worker.uid, deadline),
        ));
        self.tell_planner(PlannerCommand::Update(self.worker.uid, Availability::of(self.worker)));
        self.tells.push(WorkerTell::Spawn(Box::new(claim)));
        self.tells.push(WorkerTell::Sandbox(entry.uid.into(), SandboxCommand::Verified));
        self.tells
            .push(WorkerTell::Sandbox(entry.uid.into(), SandboxCommand::Drain(self.memory.drain.clone())));
        self.tells.push(WorkerTell::Region(RegionCommand::Adopted { key, unadopted: None }));
    }

    /// The Region knows that this spared sandbox is to run no more.
    pub(super) fn disown(&mut self, stray: RosterEntry) {
        let uid = stray.uid.into();
        if self.worker.spared.contains_key(&uid) && !self.memory.is_deleted {
            self.settle_stops(vec![uid]);
            self.record(WorkerChange::StrayFound { stray, give_up_at: self.now });
            self.send_order(uid);
        }
    }
}
