//! Claims and tokens that a restore has held back. The Region has such claims itself, so no Planner can place one.

use std::collections::{BTreeSet, HashSet};

use sandfleet_events::{
    ApiError, Approval, Ending, OperatorChange, Reason, Role, SandboxChange, SandboxEvent, SandboxUid,
    TokenId,
};

use super::state::RegionDecider;
use crate::records::sandbox::{SandboxRecord, ending};
use crate::rules::commands::actors::PlannerCommand;
use crate::rules::commands::batch::Batch;
use crate::rules::commands::requests::{Action, Caller, Request};

/// Agents are asked about this many, which is how many may wait by default.
const MAX_RECALLED: usize = 10_000;
const IDS_PER_EVENT: usize = 4096;

impl RegionDecider {
    /// Takes the held claims, and gives back the rest.
    pub(super) fn keep_held(&mut self, pending: Vec<SandboxRecord>) -> Vec<SandboxRecord> {
        // A leader that fell half way through an adoption has left a pending claim that runs.
        let spared = self.spared();
        let (held, rest): (Vec<_>, _) = pending.into_iter().partition(|claim| {
            claim.is_held() || spared.contains(&claim.uid) && claim.resumption().is_none()
        });
        self.held = held.into_iter().map(|claim| (claim.uid, claim)).collect();
        let uids = self.held.keys().copied().take(MAX_RECALLED).collect();
        self.shared.change_settings(|settings| settings.hints.held_claims = uids);
        self.find_locked_out();
        rest
    }

    /// Call it when tokens have changed.
    pub(super) fn review_lockouts(&self) {
        let before = self.shared.settings().hints.locked_out.len();
        if before > 0 && self.find_locked_out() < before {
            self.shared.outages.note_lockout_ended(self.now);
        }
    }

    /// Gives how many tenants are.
    fn find_locked_out(&self) -> usize {
        let controls = self.shared.view.controls();
        let tenants = |held: bool| -> BTreeSet<_> {
            let tokens =
                controls.tokens.iter().filter(|token| token.role == Role::Tenant && token.held == held);
            tokens.filter_map(|token| token.tenant.clone()).collect()
        };
        let locked_out = &tenants(true) - &tenants(false);
        let count = locked_out.len();
        self.shared.change_settings(|settings| settings.hints.locked_out = locked_out.into());
        count
    }

    fn spared(&self) -> HashSet<SandboxUid> {
        self.shared.view.worker_records().iter().flat_map(|worker| worker.spared.keys()).copied().collect()
    }

    pub(super) fn answer_for_held(&mut self, uid: SandboxUid, request: Request) {
        let released = matches!(request.action, Action::Release).then(|| self.held.remove(&uid)).flatten();
        let Some(mut claim) = released else {
            let message =
                "the claim is held back since a restore, and has no lease: have an admin approve it";
            return self.answer(request.reply, Err(ApiError::conflict(message)));
        };
        let mut batch = Batch::of(claim.record(ending(Reason::Released, self.now)));
        batch.attribute(&request.reply.caller);
        batch.reply(request.reply, Ok(claim.receipt(true)));
        self.record_with_id_reserved(claim.key, batch);
    }

    /// Does nothing unless the claim is held.
    pub(super) fn end_held(&mut self, uid: SandboxUid, ending: Ending) {
        if let Some(mut claim) = self.held.remove(&uid) {
            let batch = Batch::of(claim.record(ending));
            self.record_with_id_reserved(claim.key, batch);
        }
    }

    pub(super) fn approve(&mut self, approval: &Approval, caller: &Caller) -> Result<(), ApiError> {
        let (tokens, uids) = (self.tokens_to_approve(approval)?, self.claims_to_approve(approval)?);
        let mut batch = Batch::default();
        let of_tokens = tokens.chunks(IDS_PER_EVENT).map(|tokens| (tokens.to_vec(), Vec::new()));
        let of_claims = uids.chunks(IDS_PER_EVENT).map(|claims| (Vec::new(), claims.to_vec()));
        for (tokens, claims) in of_tokens.chain(of_claims) {
            batch.record(OperatorChange::HeldApproved { tokens, claims }.asked_by(caller.token.clone()));
        }
        let mut claims: Vec<_> = uids.iter().filter_map(|uid| self.held.remove(uid)).collect();
        claims.sort_by_key(SandboxRecord::rank);
        for claim in &mut claims {
            let event =
                claim.record(SandboxChange::Waiting { message: "an admin has approved it".to_owned() });
            batch.record(SandboxEvent { asked_by: caller.token.clone(), ..event });
        }
        self.record(batch);
        if !claims.is_empty() {
            let now = self.now;
            self.shared.change_settings(|settings| settings.milestones.resumed_at = now);
        }
        for claim in claims {
            let pool = claim.spec.pool.clone();
            self.tell_planner(&pool, PlannerCommand::Recovered(Box::new(claim)));
        }
        Ok(())
    }

    /// A token that is not held is passed over, so that a repeat succeeds.
    fn tokens_to_approve(&self, approval: &Approval) -> Result<Vec<TokenId>, ApiError> {
        let controls = self.shared.view.controls();
        approval.tokens.iter().try_for_each(|id| controls.tokens.get(id).map(drop))?;
        let named: HashSet<_> = approval.tokens.iter().collect();
        let meant = controls
            .tokens
            .iter()
            .filter(|token| token.held && (approval.all_tokens || named.contains(&token.id)));
        Ok(meant.map(|token| token.id.clone()).collect())
    }

    fn claims_to_approve(&self, approval: &Approval) -> Result<Vec<SandboxUid>, ApiError> {
        let view = &self.shared.view;
        if let Some(uid) = approval.claims.iter().find(|&&uid| view.sandbox_by_uid(uid.into()).is_none()) {
            return Err(ApiError::not_found(format!("there is no claim with uid {uid}: list what is held")));
        }
        let (named, spared): (HashSet<_>, _) =
            (approval.claims.iter().copied().map(SandboxUid::from).collect(), self.spared());
        let is_meant =
            |uid: &SandboxUid| (approval.all_claims || named.contains(uid)) && !spared.contains(uid);
        let uids: Vec<_> = self
            .held
            .values()
            .filter(|claim| claim.is_held())
            .map(|claim| claim.uid)
            .filter(is_meant)
            .collect();
        match view.awaited_workers().first() {
            Some(worker) if !uids.is_empty() => Err(ApiError::conflict(format!(
                "worker {worker} has not reported since the restore, and may have run these claims: \
                 wait for it, or delete it if it is gone. Tokens can be approved on their own"
            ))),
            _ => Ok(uids),
        }
    }
}
