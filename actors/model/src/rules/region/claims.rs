//! Takes claims and requests about sandboxes, keeps two claims from taking one id, and routes each to its Planner.

use sandfleet_events::{ApiError, ErrorCode, SandboxKey, TenantId, Timestamp, ValidClaim};

use super::state::RegionDecider;
use super::templates::{pin, pin_as_before};
use super::volumes::pin_volumes_as_before;
use crate::errors::no_such_sandbox;
use crate::keys::env::LOCKED_ENV;
use crate::keys::ring::Keys;
use crate::records::sandbox::{Receipt, SandboxRecord, claimed_event};
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::requests::{Action, Caller, Reply, Request};
use crate::rules::leases::refuse_past;
use crate::rules::spills::spill;
use crate::state::ended::abridged;

impl RegionDecider {
    pub(super) fn claim(&mut self, tenant: TenantId, mut claim: Box<ValidClaim>, reply: Reply<Receipt>) {
        if let Err(error) = self.check_caller(&reply.caller) {
            return self.answer(reply, Err(error));
        }
        if let Some(limits) =
            self.shared.view.controls().tenants.get(&tenant).filter(|_| !claim.names_priority)
        {
            claim.spec.priority = claim.spec.priority.min(limits.settings.max_priority);
        }
        let key = claim.id.clone().map(|id| SandboxKey { tenant: tenant.clone(), id });
        if let Some(waiting) = key.as_ref().and_then(|key| self.reserved.get_mut(key)) {
            return waiting.push(RegionCommand::Claim { tenant, claim, reply });
        }
        let now = self.now;
        let existing = key.as_ref().and_then(|key| self.shared.view.sandbox(key).ok());
        if let Some(existing) = existing.as_ref().filter(|record| record.holds_its_id()) {
            pin_as_before(&mut claim, existing);
            pin_volumes_as_before(&mut claim, &existing.spec);
        } else if let Some(barrier) = self.barrier.as_mut().filter(|_| key.is_some()) {
            return barrier.claims.push(RegionCommand::Claim { tenant, claim, reply });
        }
        let earlier = existing.as_ref().map(|existing| existing.claimed_spec());
        if let Err(error) = self.encrypt_headers(&tenant, &mut claim.spec.egress, earlier.as_deref()) {
            return self.answer(reply, Err(error));
        }
        if let Some(answer) = answer_claim(&claim, existing.as_deref(), &self.shared.settings().keys, now) {
            return self.answer(reply, answer);
        }
        let since = now - self.shared.settings().leases.keep_ended;
        if let Some(Err(error)) = key.as_ref().map(|key| self.shared.view.check_id_is_free(key, since)) {
            return self.answer(reply, Err(error));
        }
        if let Some(key) = key.as_ref().filter(|key| self.shared.view.manifest_of(&tenant, &key.id).is_some())
        {
            let message =
                format!("sandbox {key} is an object of the Kubernetes API: delete that, or use another id");
            return self.answer(reply, Err(ApiError::new(ErrorCode::AlreadyExists, message)));
        }
        let spills = claim.spills;
        if let Some(error) =
            key.as_ref().filter(|_| spills).and_then(|key| self.shared.view.spills().repeat(key, now))
        {
            return self.answer(reply, Err(error));
        }
        match self.check_new_claim(&tenant, &mut claim, &reply.caller) {
            Ok(()) => self.offer(tenant, claim, Vec::new(), reply),
            Err(why) if spills => self.pass_on(key, why, reply),
            Err(error) => self.answer(reply, Err(error)),
        }
    }

    /// Also pins its volumes and its template.
    pub(super) fn check_new_claim(
        &mut self,
        tenant: &TenantId,
        claim: &mut ValidClaim,
        caller: &Caller,
    ) -> Result<(), ApiError> {
        self.check_may_claim(caller)?;
        self.check_revision_has(claim)?;
        self.check_claimed_egress(tenant, &claim.spec)?;
        self.pin_volumes(claim, tenant)?;
        self.check_room_for(&claim.spec.pool)?;
        pin(claim, tenant, &self.shared.view)?;
        claim.spec.process.iter().try_for_each(|process| process.check_user(claim.spec.pin.as_deref()))
    }

    /// Hands a checked claim to its Planner, which records `manifest` with it.
    pub(super) fn offer(
        &mut self,
        tenant: TenantId,
        claim: Box<ValidClaim>,
        manifest: Vec<sandfleet_events::Event>,
        reply: Reply<Receipt>,
    ) {
        let (pool, spills, now) = (claim.spec.pool.clone(), claim.spills, self.now);
        let key = claim.id.clone().map(|id| SandboxKey { tenant: tenant.clone(), id });
        let is_named = key.is_some();
        self.reserved.extend(key.map(|key| (key, Vec::new())));
        if !claim.env.is_empty() {
            self.ensure_data_key();
        }
        let uid = self.shared.new_uid().into();
        let store_env = |values| self.shared.settings().keys.store_env(uid, values, self.shared.new_salt());
        let mut event = Box::new(claimed_event(tenant, *claim, uid, store_env, now));
        event.asked_by.clone_from(&reply.caller.token);
        let is_named = self.hold_volumes(&event) || is_named;
        let command = PlannerCommand::Claim { event, manifest, is_named, spills, reply };
        self.tell_planner(&pool, command);
    }

    fn check_may_claim(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.shared.settings().scheduler.reject_claims && !caller.is_admin {
            let message =
                "an operator has set reject_claims, so only admins may claim: try again once it is lifted";
            return Err(ApiError::new(ErrorCode::Forbidden, message));
        }
        Ok(())
    }

    /// A server of revision 1 would drop these fields.
    fn check_revision_has(&self, claim: &ValidClaim) -> Result<(), ApiError> {
        if (claim.spec.cpu_max_millis.is_some() || claim.spec.ingress.is_some())
            && self.shared.view.revision() < 2
        {
            return Err(ApiError::conflict(
                "the log has no cpu_max_millis or ingress at revision 1: finish the upgrade first",
            ));
        }
        if claim.spec.process.is_some() && self.shared.view.revision() < 2 {
            return Err(ApiError::conflict("the log has no process at revision 1: finish the upgrade first"));
        }
        if (claim.spec.idle_pause_seconds.is_some() || !claim.spec.movable || !claim.spec.pause_memory)
            && self.shared.view.revision() < 2
        {
            return Err(ApiError::conflict(
                "the log has no idle_pause_seconds, movable or pause_memory at revision 1: finish the upgrade first",
            ));
        }
        Ok(())
    }

    fn pass_on(&mut self, key: Option<SandboxKey>, why: ApiError, reply: Reply<Receipt>) {
        let mut batch = Batch::default();
        let refusal = spill(&self.shared.view, key.clone(), why, self.now, &mut batch);
        batch.reply(reply, Err(refusal));
        match key {
            Some(key) => self.record_with_id_reserved(key, batch),
            None => self.record(batch),
        }
    }

    pub(super) fn route(&mut self, mut request: Request) {
        if let Some(waiting) = self.reserved.get_mut(&request.key) {
            return waiting.push(RegionCommand::Request(request));
        }
        if let Err(error) = self.check_caller(&request.reply.caller) {
            return self.answer(request.reply, Err(error));
        }
        let Ok(sandbox) = self.shared.view.sandbox(&request.key) else {
            return self.answer(request.reply, Err(no_such_sandbox(&request.key)));
        };
        if let Action::ChangeEgress(egress) = &mut request.action
            && sandbox.ending().is_none()
            && let Err(error) = self.prepare_egress_change(&sandbox, egress)
        {
            return self.answer(request.reply, Err(error));
        }
        match answer_request(&request.action, &sandbox, self.now) {
            Some(answer) => self.answer(request.reply, answer),
            None if sandbox.is_hibernated() => self.answer_for_hibernated(&sandbox, request),
            None if self.held.contains_key(&sandbox.uid) => self.answer_for_held(sandbox.uid, request),
            None => self.tell_planner(&sandbox.spec.pool, PlannerCommand::Request(sandbox.uid, request)),
        }
    }
}

/// The answer to a claim that must not make a new sandbox.
fn answer_claim(
    claim: &ValidClaim,
    existing: Option<&SandboxRecord>,
    keys: &Keys,
    now: Timestamp,
) -> Option<Result<Receipt, ApiError>> {
    let Some(existing) = existing.filter(|record| record.holds_its_id()) else {
        return refuse_past(claim.spec.lease(), now).err().map(Err);
    };
    let is_same_env =
        existing.env_fingerprint.as_ref().map_or(Some(true), |env| keys.is_same_env(env, &claim.env));
    let Some(is_same_env) = is_same_env else {
        let message = format!(
            "sandbox {} exists, and cannot be compared with this claim, since {LOCKED_ENV}",
            existing.key
        );
        return Some(Err(ApiError::new(ErrorCode::AlreadyExists, message)));
    };
    let is_same_spec = *existing.claimed_spec() == claim.spec || *existing.spec == abridged(&claim.spec);
    Some(if is_same_spec && is_same_env {
        Ok(existing.receipt(false))
    } else {
        let message = format!(
            "sandbox {} exists with another body: send the same body, or use another id",
            existing.key
        );
        Err(ApiError::new(ErrorCode::AlreadyExists, message))
    })
}

/// The answer to a request that need not reach the claim's holder.
fn answer_request(
    action: &Action,
    sandbox: &SandboxRecord,
    now: Timestamp,
) -> Option<Result<Receipt, ApiError>> {
    match action {
        Action::Release => sandbox.ending().map(|_| Ok(sandbox.receipt(false))),
        Action::Move(_) | Action::ChangeEgress(_) => sandbox.refusal_if_over().map(Err),
        Action::Change(change) => {
            refuse_past(change.lease(), now).err().or_else(|| sandbox.refusal_if_over()).map(Err)
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Claim, Reason};
    use serde_json::{Value, json};

    use super::*;
    use crate::records::sandbox::ending;
    use crate::testing::{at, claim};

    fn answer(body: Value, existing: Option<&SandboxRecord>, now: u64) -> Option<Result<bool, ErrorCode>> {
        let claim = serde_json::from_value::<Claim>(body).unwrap().validate().unwrap();
        answer_claim(&claim, existing, &Keys::default(), at(now))
            .map(|answer| answer.map(|receipt| receipt.is_new).map_err(|error| error.code))
    }

    #[test]
    fn the_same_body_is_a_repeat_and_another_is_refused_even_if_only_a_secret_differs() {
        let mut existing = claim(1, json!({"env": {"KEY": "a"}}));
        existing.record(ending(Reason::Released, at(0)));
        assert_eq!(existing.env, None);
        assert_eq!(answer(json!({"env": {"KEY": "a"}}), Some(&existing), 0), Some(Ok(false)));
        for body in [json!({"env": {"KEY": "b"}}), json!({}), json!({"env": {"KEY": "a"}, "priority": 1})] {
            assert_eq!(answer(body, Some(&existing), 0), Some(Err(ErrorCode::AlreadyExists)));
        }
    }

    #[test]
    fn only_no_capacity_frees_an_id() {
        for (reason, expected) in [(Reason::NoCapacity, None), (Reason::Released, Some(Ok(false)))] {
            let mut existing = claim(1, json!({}));
            existing.record(ending(reason, at(1)));
            assert_eq!(answer(json!({}), Some(&existing), 2), expected);
        }
    }

    #[test]
    fn a_past_shutdown_time_is_refused_unless_the_claim_is_a_repeat() {
        let body = json!({"shutdown_time": at(5)});
        assert_eq!(answer(body.clone(), None, 5), Some(Err(ErrorCode::Invalid)));
        assert_eq!(answer(body.clone(), Some(&claim(1, body)), 5), Some(Ok(false)));
    }
}
