//! What a claim or a request means, given what its id already names.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, Ending, Env, ErrorCode, Reason, SandboxChange, SandboxEvent, StoredEnv, TenantId, Timestamp,
    Uid, ValidClaim,
};

use crate::keys::LOCKED_ENV;
use crate::sandbox::{Action, LeaseChange, refuse_past};
use crate::view::abridged;
use crate::{Keys, Receipt, SandboxRecord};

impl SandboxRecord {
    /// One that was never placed has given its id up.
    pub fn holds_its_id(&self) -> bool {
        self.ending().is_none_or(|end| end.reason != Reason::NoCapacity)
    }
}

/// The answer to a claim that must not make a new sandbox.
pub(super) fn answer_claim(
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
    let is_same_spec = *existing.spec == claim.spec || *existing.spec == abridged(&claim.spec);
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
pub(super) fn answer_request(
    action: Action,
    sandbox: &SandboxRecord,
    now: Timestamp,
) -> Option<Result<Receipt, ApiError>> {
    match action {
        Action::Release => sandbox.ending().map(|_| Ok(sandbox.receipt(false))),
        Action::Change { change: LeaseChange::Pause, .. } => sandbox.refusal_if_over().map(Err),
        Action::Change { change: LeaseChange::Renew(lease) | LeaseChange::Resume(lease), .. } => {
            refuse_past(lease, now).err().or_else(|| sandbox.refusal_if_over()).map(Err)
        }
    }
}

impl SandboxRecord {
    /// The conflict that answers any use of a sandbox that has ended.
    pub fn refusal_if_over(&self) -> Option<ApiError> {
        let Ending { reason, message, .. } = self.ending()?;
        let advice = message.as_deref().unwrap_or("claim a new one");
        Some(ApiError::conflict(format!("sandbox {} has {} ({reason}): {advice}", self.key, reason.state())))
    }
}

/// A claim without an id is named after its uid.
pub(crate) fn claimed_event(
    tenant: TenantId,
    claim: ValidClaim,
    uid: Uid,
    store_env: impl FnOnce(Env) -> StoredEnv,
    now: Timestamp,
) -> SandboxEvent {
    let env = (!claim.env.is_empty()).then(|| Arc::new(store_env(claim.env)));
    SandboxEvent {
        sandbox: claim.id.unwrap_or_else(|| uid.into()),
        tenant,
        uid,
        pool: claim.spec.pool.clone(),
        worker: None,
        version: 1,
        asked_by: None,
        change: SandboxChange::Claimed {
            created_at: now,
            spec: Arc::new(claim.spec),
            request_id: claim.request_id,
            env_digest: env.as_ref().map(|env| env.digest()),
            env,
        },
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Claim;
    use serde_json::{Value, json};

    use super::*;
    use crate::sandbox::ending;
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
