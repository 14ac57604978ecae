//! What the Region makes of agents' knowledge after a restore, and what it tells them beforehand.

use std::collections::HashMap;
use std::sync::Arc;

use sandfleet_events::agent::{Finished, Heartbeat, Order, Origin, RosterEntry};
use sandfleet_events::{
    Claim, Class, Driver, Encoding, Ending, Network, OnDeadline, OperatorChange, PoolId, Reason, Resources,
    RevocationProof, SandboxKey, SandboxSpec, SandboxState, SandboxUid, TenantId, TokenId, WorkerId,
};

use super::state::RegionDecider;
use crate::records::sandbox::{SandboxRecord, claimed_event, ending};
use crate::records::saved::Standing;
use crate::rules::commands::actors::{RegionCommand, WorkerCommand};
use crate::rules::commands::batch::{Addressee, Batch};
use crate::rules::commands::notices::{Adoption, Findings};
use crate::rules::commands::output::RegionTell;
use crate::state::tokens::{is_lasting_admin, proof_of_revocation};

/// The tenant of a found sandbox whose own is not known. It has no token unless an admin creates one.
const LOST_AND_FOUND: &str = "lost-and-found";
/// No valid claim is larger.
const MAX_SPEC_BYTES: usize = 256 << 10;

enum Verdict {
    Adopt(Box<Adoption>),
    Stop,
    /// The sandbox stays spared, and its Worker asks again.
    Wait,
}

/// Whether the log may take what an agent says that a sandbox was started with.
fn is_credible(spec: &SandboxSpec, entry: &RosterEntry) -> bool {
    Some(spec.size()) == entry.size
        && spec.class != Class::Unknown
        && spec.network != Network::Unknown
        && spec.on_deadline != OnDeadline::Unknown
        && spec.pin.as_ref().is_none_or(|pin| pin.driver != Some(Driver::Unknown))
        && Encoding::MessagePack.encode(spec).len() <= MAX_SPEC_BYTES
}

impl RegionDecider {
    pub(super) fn tell_of_revocations(&mut self, heartbeat: &Heartbeat, encoding: Encoding) {
        let Some(last) = heartbeat.last_revocation.map(RevocationProof::from) else { return };
        let controls = self.shared.view.controls();
        let all = &controls.tokens.revocations;
        let unheard = all.rsplit(|&proof| proof == last).next().unwrap_or_default();
        let unheard: Vec<_> = unheard.iter().map(|proof| proof.plain()).collect();
        drop(controls);
        if !unheard.is_empty() {
            let to = Addressee {
                worker: heartbeat.worker.clone(),
                instance: heartbeat.instance.clone(),
                encoding,
            };
            let mut batch = Batch::default();
            batch.order(to, Order::revoked(unheard));
            self.record(batch);
        }
    }

    pub(super) fn take_findings(&mut self, findings: Findings) {
        let Findings { worker, pool, found, finished, revocations } = findings;
        self.revoke_again(&revocations);
        for Finished { uid, exit_code, .. } in finished {
            let reason = if exit_code.is_some() { Reason::Exited } else { Reason::Vanished };
            let message = Some(format!("worker {worker} had started it after the backup was taken"));
            self.end_held(uid.into(), Ending { exit_code, message, ..ending(reason, self.now) });
        }
        // A checker of revision 1 would take an adoption for a worker that is given too much.
        if !self.workers.contains(&worker) || self.shared.view.revision() < 2 {
            return;
        }
        for (entry, origin) in found {
            match self.judge(&worker, &pool, &entry, origin) {
                Verdict::Adopt(adoption) => {
                    self.reserved.insert(adoption.claim.key.clone(), Vec::new());
                    self.tell_worker(&worker, WorkerCommand::Adopt(adoption));
                }
                Verdict::Stop => self.tell_worker(&worker, WorkerCommand::Disown(entry)),
                Verdict::Wait => {}
            }
        }
    }

    fn revoke_again(&mut self, proofs: &[RevocationProof]) {
        if proofs.is_empty() {
            return;
        }
        let controls = self.shared.view.controls();
        let by_proof = self.tokens_by_proof.get_or_insert_with(|| {
            let tokens = controls.tokens.with_digests().into_iter();
            // An admin token that works is the operator's own choice, and may be the only way in.
            let others = tokens.filter(|(token, _)| !is_lasting_admin(token));
            others
                .map(|(token, digest)| (proof_of_revocation(&digest), token.id.clone()))
                .collect::<HashMap<_, TokenId>>()
        });
        let mut batch = Batch::default();
        for token in proofs.iter().filter_map(|proof| by_proof.remove(proof)) {
            let is_only_admin = |id| {
                controls.tokens.iter().filter(|token| is_lasting_admin(token)).map(|token| &token.id).eq([id])
            };
            if controls.tokens.get(&token).is_ok() && !is_only_admin(&token) {
                batch.record(OperatorChange::TokenRevoked { token }.asked_by(None));
            }
        }
        drop(controls);
        self.output.tells.push(RegionTell::AfterCommit(RegionCommand::TokensRevoked));
        self.record(batch);
    }

    fn judge(
        &mut self,
        worker: &WorkerId,
        pool: &PoolId,
        entry: &RosterEntry,
        origin: Option<Origin>,
    ) -> Verdict {
        let uid = entry.uid.into();
        let Some(known) = self.shared.view.sandbox_by_uid(uid) else {
            return self.judge_unknown(pool, entry, origin);
        };
        if self.reserved.contains_key(&known.key) {
            return Verdict::Wait;
        }
        if known.is_hibernated() {
            // A frozen copy of a lower version is one that was given up, and whose `stop` was lost.
            let has_run_since = known.standing() == Some(Standing::FromBackup)
                && (!entry.is_paused || entry.version >= known.version);
            return match (has_run_since, known.spec.pool == *pool) {
                (true, true) => Verdict::Adopt(Box::new(Adoption {
                    claim: (*known).clone(),
                    claimed: None,
                    entry: entry.clone(),
                })),
                (true, false) => Verdict::Wait,
                (false, _) => Verdict::Stop,
            };
        }
        if self.held.contains_key(&uid) {
            let claim = (known.spec.pool == *pool).then(|| self.held.remove(&uid)).flatten();
            let adopt =
                |claim| Verdict::Adopt(Box::new(Adoption { claim, claimed: None, entry: entry.clone() }));
            return claim.map_or(Verdict::Wait, adopt);
        }
        let is_here = known.worker() == Some(worker);
        let was_in_doubt =
            |reason| reason == Reason::Vanished || known.may_have_run && reason != Reason::Released;
        let restored_at = self.shared.settings().milestones.restored_at;
        let has_moved_here = !is_here && known.lease().is_some_and(|lease| lease.ordered < entry.version);
        let is_since_restore = |time| restored_at.is_some_and(|restored_at| restored_at <= time);
        let was_bound_before = known.binding().is_some_and(|binding| !is_since_restore(binding.bound_at));
        match known.ending() {
            // What has ended is only the binding that the backup has, perhaps before the restore was repeated.
            Some(ending) if has_moved_here && was_bound_before && ending.reason != Reason::Released => {
                self.judge_unknown(pool, entry, origin)
            }
            // What has expired is a checkpoint or a frozen copy. Only the lost log can have ordered so late a version.
            Some(ending)
                if ending.reason == Reason::Expired && !is_here && entry.version >= known.version =>
            {
                self.judge_unknown(pool, entry, origin)
            }
            // The sandbox was given up for what became of an earlier binding, under which it had not started.
            Some(ending)
                if was_in_doubt(ending.reason) && (!is_here || ending.reason == Reason::WorkerRestarted) =>
            {
                self.judge_unknown(pool, entry, origin)
            }
            None if is_here
                || known.state() == SandboxState::Starting
                || self.is_on_unverified_worker(&known) =>
            {
                Verdict::Wait
            }
            // The worker that it left has missed its `stop`.
            None if has_moved_here && known.may_be_stale(restored_at) => {
                if let Some(earlier) = known.worker().filter(|&earlier| self.workers.contains(earlier)) {
                    self.tell_worker(earlier, WorkerCommand::Superseded(uid));
                }
                Verdict::Wait
            }
            _ => Verdict::Stop,
        }
    }

    fn is_on_unverified_worker(&self, sandbox: &SandboxRecord) -> bool {
        sandbox.worker().is_some_and(|worker| self.shared.view.is_unverified(worker))
    }

    fn judge_unknown(&mut self, pool: &PoolId, entry: &RosterEntry, origin: Option<Origin>) -> Verdict {
        let (Resources { cpu_millis, memory_mib, .. }, now) = (entry.size.unwrap_or_default(), self.now);
        let mut claim = Claim::default();
        claim.cpu_millis = Some(cpu_millis);
        claim.memory_mib = Some(memory_mib);
        let origin = origin.filter(|origin| is_credible(&origin.spec, entry));
        let created_at = origin.as_ref().and_then(|origin| origin.tenancy.created_at).unwrap_or(now).min(now);
        claim.priority = origin.as_ref().map(|origin| origin.spec.priority);
        let Ok(mut claim) = claim.validate() else { return Verdict::Wait };
        let proof = origin.as_ref().and_then(|origin| origin.tenancy.egress_proof);
        let mut tenant: TenantId = LOST_AND_FOUND.parse().expect("the name is a valid id");
        if let Some(Origin { tenancy, spec, .. }) =
            origin.map(|origin| Origin::new(origin.tenancy, origin.spec))
        {
            if self.deleted_tenant.as_ref() == Some(&tenancy.tenant) {
                return Verdict::Wait;
            }
            claim.spec = Arc::unwrap_or_clone(spec);
            let since = self.shared.settings().hints.tenancy_of(&tenancy.tenant).since;
            match tenancy.since.cmp(&since) {
                // The sandbox's tenant has been deleted.
                std::cmp::Ordering::Less => return Verdict::Stop,
                std::cmp::Ordering::Equal => tenant = tenancy.tenant,
                // In the backup, its tenant's name is still an earlier tenant's.
                std::cmp::Ordering::Greater => {}
            }
        }
        let Some(key) = self.name_for(SandboxKey { tenant, id: entry.id.clone() }, entry.uid.into()) else {
            return Verdict::Wait;
        };
        if let Some(egress) = &mut claim.spec.egress {
            let keys = &self.shared.settings().keys;
            keys.drop_unproven_headers(&key.tenant, entry.uid.into(), &mut egress.headers, proof);
        }
        claim.spec.pool = pool.clone();
        claim.id = Some(key.id);
        let claimed = claimed_event(
            key.tenant,
            claim,
            entry.uid.into(),
            |_| unreachable!("the claim has no env values"),
            created_at,
        );
        let claim = SandboxRecord::claimed(&claimed, 0).expect("the event is a SandboxClaimed");
        Verdict::Adopt(Box::new(Adoption { claim, claimed: Some(claimed), entry: entry.clone() }))
    }

    /// The sandbox's own id, or its uid if a later claim has that. None while it is open who has the id.
    fn name_for(&mut self, own: SandboxKey, uid: SandboxUid) -> Option<SandboxKey> {
        let other = SandboxKey { tenant: own.tenant.clone(), id: uid.into() };
        for key in [own, other] {
            if self.reserved.contains_key(&key) {
                return None;
            }
            match self.shared.view.sandbox(&key).ok().filter(|holder| holder.state().is_live()) {
                None => return Some(key),
                Some(holder) if self.held.contains_key(&holder.uid) => {
                    let message = Some("its id was claimed again after the backup was taken".to_owned());
                    self.end_held(holder.uid, Ending { message, ..ending(Reason::Vanished, self.now) });
                    return None;
                }
                Some(holder) if self.is_on_unverified_worker(&holder) => return None,
                Some(_) => {}
            }
        }
        None
    }
}
