//! The scheduler's and autopilot's settings, tenants, tokens and templates. One change is uncommitted at a time, so the
//! view is the authority for each.

use std::rc::Rc;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Digest, ErrorCode, Join, OperatorChange, Role, TenantId, Timestamp, Token, TokenId, Versioned,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::state::RegionDecider;
use super::templates::{advance_job, save_template};
use crate::errors::scaled_in;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::output::RegionTell;
use crate::rules::commands::requests::{Caller, Changes, Control, Reply};
use crate::rules::shared::Shared;
use crate::state::asset_table::AssetTable;
use crate::state::controls::Controls;
use crate::state::jobs::JobStep;
use crate::state::tokens::is_lasting_admin;

const MAX_TENANTS: usize = 10_000;
/// One for each worker, and as many again.
const MAX_TOKENS: usize = 200_000;

impl RegionDecider {
    pub(super) fn queue_control(&mut self, control: Box<Control>, reply: Reply<()>) {
        match &mut self.waiting_controls {
            Some(waiting) => waiting.push_back((control, reply)),
            None => {
                self.waiting_controls = Some([(control, reply)].into());
                self.take_next_control();
            }
        }
    }

    pub(super) fn take_next_control(&mut self) {
        let Some((control, reply)) = self.waiting_controls.as_mut().and_then(|waiting| waiting.pop_front())
        else {
            return self.waiting_controls = None;
        };
        let (now, mut batch, mut scheduler) = (self.now, Batch::default(), None);
        let changes =
            self.check_caller(&reply.caller).and_then(|()| self.decide_control(*control, &reply.caller));
        let changes = changes.and_then(|changes| self.begin_deletion(&changes).map(|()| changes));
        let answer = changes.map(|changes| {
            for change in changes {
                if let OperatorChange::SchedulerConfigured { settings } = &change {
                    scheduler = Some(settings.clone());
                }
                batch.record(change.asked_by(reply.caller.token.clone()));
            }
        });
        batch.reply(reply, answer);
        self.output.tells.push(RegionTell::AfterCommit(RegionCommand::NextControl));
        self.record(batch);
        let Some(scheduler) = scheduler else { return };
        self.shared.change_settings(|settings| {
            if settings.scheduler.pause_placement && !scheduler.pause_placement {
                settings.milestones.resumed_at = now;
            }
            settings.scheduler = scheduler;
        });
        self.tell_every_planner(|| PlannerCommand::Rescheduled);
    }

    /// An adoption counts in no usage until it is committed, so it and its tenant's deletion must exclude each other.
    fn begin_deletion(&mut self, changes: &[OperatorChange]) -> Result<(), ApiError> {
        for change in changes {
            let OperatorChange::TenantDeleted { tenant } = change else { continue };
            if self.reserved.keys().any(|key| key.tenant == *tenant) {
                return Err(ApiError::conflict(format!(
                    "tenant {tenant} has a sandbox that is just being claimed or adopted: release it first"
                )));
            }
            self.deleted_tenant = Some(tenant.clone());
        }
        Ok(())
    }

    pub(super) fn announce_deletions(&self) {
        let deletions = Arc::clone(&self.shared.view.controls().deletions);
        if !Arc::ptr_eq(&deletions, &self.shared.settings().hints.deletions) {
            self.shared.change_settings(|settings| settings.hints.deletions = deletions);
        }
    }

    /// A Planner that is spawned later reads them from the view.
    pub(super) fn announce_warm_templates(&mut self) {
        let before = std::mem::replace(&mut self.warm_wanted, self.shared.view.warm_wanted());
        if before != self.warm_wanted {
            self.tell_every_planner(|| PlannerCommand::WarmWanted);
        }
    }

    fn tell_every_planner(&mut self, command: fn() -> PlannerCommand) {
        let mut pools: Vec<_> = self.planners.keys().cloned().collect();
        pools.sort();
        for pool in pools {
            self.tell_planner(&pool, command());
        }
    }

    fn decide_control(&mut self, control: Control, caller: &Caller) -> Result<Vec<OperatorChange>, ApiError> {
        let shared = &*Rc::clone(&self.shared);
        let guard = shared.view.controls();
        let controls = &*guard;
        let change = match control {
            Control::ConfigureScheduler { changes, cas } => {
                let settings = changed("the scheduler's configuration", &controls.scheduler, changes, cas)?;
                OperatorChange::SchedulerConfigured { settings }
            }
            Control::ConfigureAutopilot { changes, cas } => {
                let settings = changed("autopilot's configuration", &controls.autopilot, changes, cas)?;
                settings.check()?;
                OperatorChange::AutopilotConfigured { settings }
            }
            Control::ConfigureTenant { tenant, changes, cas } => {
                return configure_tenant(controls, shared, self.now, tenant, changes, cas);
            }
            Control::DeleteTenant(tenant) => return delete_tenant(controls, shared, self.now, tenant),
            Control::Approve(approval) => {
                drop(guard);
                return self.approve(&approval, caller).map(|()| Vec::new());
            }
            Control::Build(command) => return super::builds::decide_build(controls, &shared.view, *command),
            Control::SaveTemplate(template) if template.name.has_tag() && shared.view.revision() < 2 => {
                return Err(ApiError::conflict(
                    "the log has no tags at revision 1: finish the upgrade first",
                ));
            }
            Control::SaveTemplate(template) => {
                super::templates::check_driver_is_known(template.settings.driver, shared.view.revision())?;
                shared.view.check_is_kept(template.checkpoint.as_ref())?;
                save_template(controls, template)?
            }
            Control::AdvanceJob { step, saves } => {
                if let JobStep::StartSnapshot(job) = &*step {
                    shared.view.check_is_kept(job.checkpoint.as_ref())?;
                }
                return advance_job(controls, shared.view.revision(), *step, saves);
            }
            Control::DeleteTemplate(template) => {
                controls.templates.get(&template)?;
                OperatorChange::TemplateDeleted { template }
            }
            Control::Volume(control) => return self.decide_volume(controls, control),
            Control::CreateToken { token, digest } => {
                return create_token(controls, shared, self.now, token, digest);
            }
            Control::SaveSecret { tenant, name, secret, cas } => {
                drop(guard);
                self.save_secret(tenant, name, secret, cas)?
            }
            Control::Manifest(request) => {
                drop(guard);
                return self.decide_manifest(*request);
            }
            Control::DeleteSecret { tenant, name } => {
                controls.assets.secrets.get(&tenant, &name)?;
                OperatorChange::SecretDeleted { tenant, name }
            }
            Control::ChangeWebhook(request) => {
                let webhooks = &controls.assets.webhooks;
                super::webhooks::change_webhook(webhooks, shared.view.revision(), self.now, caller, *request)?
            }
            Control::RevokeToken(id) => {
                if is_lasting_admin(controls.tokens.get(&id)?)
                    && !controls.tokens.iter().any(|other| is_lasting_admin(other) && other.id != id)
                {
                    return Err(ApiError::conflict(format!(
                        "token {id} is the last admin token that does not expire: create another first"
                    )));
                }
                OperatorChange::TokenRevoked { token: id }
            }
            Control::CreateLink { link, digest } => {
                super::links::create_link(controls, &shared.view, self.now, link, digest)?
            }
            Control::RevokeLink(link) => {
                return Ok(Vec::from_iter(super::links::revoke_link(controls, link)));
            }
            Control::Join { with, join } => return admit(controls, shared, self.now, &with, join),
            Control::NotePeerRemoved { peer, reason } => OperatorChange::PeerRemoved { peer, reason },
        };
        Ok(vec![change])
    }
}

fn changed<T: Serialize + DeserializeOwned>(
    what: &str,
    present: &Versioned<T>,
    changes: Changes,
    cas: Option<u64>,
) -> Result<T, ApiError> {
    let (settings, index) = (present.changed_by(changes)?, present.modify_index);
    match cas.filter(|&cas| cas != index) {
        Some(cas) => {
            Err(ApiError::conflict(format!("{what} has modify_index {index}, not {cas}: read it again")))
        }
        None => Ok(settings),
    }
}

fn configure_tenant(
    controls: &Controls,
    shared: &Shared,
    now: Timestamp,
    tenant: TenantId,
    mut changes: Changes,
    cas: Option<u64>,
) -> Result<Vec<OperatorChange>, ApiError> {
    let present = controls.tenants.get(&tenant);
    if present.is_none() && controls.tenants.len() >= MAX_TENANTS {
        return Err(ApiError::new(ErrorCode::Quota, format!("there are {MAX_TENANTS} tenants: delete one")));
    }
    changes.retain(|name, _| !["id", "usage"].contains(&name.as_str()));
    let limits =
        changed(&format!("tenant {tenant}"), present.unwrap_or(&Versioned::default()), changes, cas)?;
    limits.check()?;
    let mut events = Vec::new();
    // A claim may have been on its way at the deletion, or the deletion be one of revision 1, which left everything.
    if present.is_none() && controls.may_have_been_deleted(&tenant) {
        let earlier = |error: ApiError| ApiError::conflict(format!("an earlier {}", error.message));
        events = clear_name(controls, shared, now, tenant.clone()).map_err(earlier)?;
        if shared.view.revision() < 2 {
            return Err(ApiError::conflict(format!(
                "an earlier tenant had the name {tenant}: finish the upgrade first, or use another name"
            )));
        }
    }
    events.push(OperatorChange::TenantConfigured { tenant, limits });
    Ok(events)
}

fn delete_tenant(
    controls: &Controls,
    shared: &Shared,
    now: Timestamp,
    tenant: TenantId,
) -> Result<Vec<OperatorChange>, ApiError> {
    controls.tenant(&tenant)?;
    clear_name(controls, shared, now, tenant)
}

/// Refuses while anything that lives has this tenant. What is over goes with the `TenantDeleted`.
fn clear_name(
    controls: &Controls,
    shared: &Shared,
    now: Timestamp,
    tenant: TenantId,
) -> Result<Vec<OperatorChange>, ApiError> {
    let refuse = |why: String| Err(ApiError::conflict(format!("tenant {tenant} has {why}")));
    let tokens = || controls.tokens.iter().filter(|token| token.tenant.as_ref() == Some(&tenant));
    if let Some(token) = tokens().find(|token| !token.has_expired(now)) {
        return refuse(format!("token {}: revoke its tokens first", token.id));
    }
    if let Some(template) =
        controls.templates.iter().find(|template| template.tenant.as_ref() == Some(&tenant))
    {
        return refuse(format!("template {}: delete its templates first", template.name));
    }
    // A snapshot outlives its sandbox, and its template must not go to a later tenant of this name.
    if let Some(snapshot) = controls.jobs.snapshots.values().find(|snapshot| snapshot.job.tenant == tenant) {
        return refuse(format!(
            "a snapshot of sandbox {} under way: wait until it ends",
            snapshot.job.sandbox
        ));
    }
    if let Some(why) = controls.assets.blocks_deletion_of(&tenant) {
        return refuse(why);
    }
    let live = shared.view.usage_of(&tenant).sandboxes + shared.uncommitted.of(&tenant).sandboxes;
    if live > 0 {
        return refuse(format!("live sandboxes ({live}): release them first"));
    }
    let expired = tokens().map(|token| OperatorChange::TokenRevoked { token: token.id.clone() });
    Ok(expired.chain([OperatorChange::TenantDeleted { tenant: tenant.clone() }]).collect())
}

fn create_token(
    controls: &Controls,
    shared: &Shared,
    now: Timestamp,
    token: Token,
    digest: Digest,
) -> Result<Vec<OperatorChange>, ApiError> {
    if controls.tokens.len() >= MAX_TOKENS {
        return Err(ApiError::new(ErrorCode::Quota, format!("there are {MAX_TOKENS} tokens: revoke some")));
    }
    if let Some(tenant) =
        token.tenant.as_ref().filter(|&tenant| *tenant == sandfleet_events::Build::shared_tenant())
    {
        return Err(ApiError::invalid(format!("tenant: {tenant} builds the shared templates: name another")));
    }
    if controls.tokens.has_used(&token.id, &digest) {
        return Err(ApiError::conflict(format!("token {} exists, or was revoked: make another", token.id)));
    }
    let new_tenant = token.tenant.clone().filter(|tenant| !controls.tenants.contains_key(tenant));
    let tenant = new_tenant
        .map(|tenant| configure_tenant(controls, shared, now, tenant, Changes::new(), None))
        .transpose()?;
    Ok(tenant.into_iter().flatten().chain([OperatorChange::TokenCreated { token, digest }]).collect())
}

/// A join token adds machines to its own pool, and takes over no worker.
fn admit(
    controls: &Controls,
    shared: &Shared,
    now: Timestamp,
    with: &TokenId,
    Join { worker, instance, id, digest, .. }: Join,
) -> Result<Vec<OperatorChange>, ApiError> {
    let view = &shared.view;
    let invitation = controls
        .tokens
        .get(with)
        .ok()
        .filter(|token| token.role == Role::Join && !token.held && !token.has_expired(now));
    let pool = invitation.and_then(|token| token.pool.clone()).ok_or_else(|| {
        ApiError::new(
            ErrorCode::Unauthenticated,
            "the join token has expired, or was revoked: create another",
        )
    })?;
    if view.is_tombstoned(&worker) {
        return Err(scaled_in(&worker));
    }
    let present_instance = view.worker(&worker).ok().and_then(|worker| worker.status.instance);
    let refusal = match (controls.tokens.of_worker(&worker), view.pool_of(&worker)) {
        (Some(token), _) if controls.tokens.with_digest(&digest).is_some_and(|same| same.id == token.id) => {
            return Ok(Vec::new());
        }
        (Some(token), _) => format!("has joined already: use another id, or revoke its token {}", token.id),
        (_, Some(other)) if other != pool => {
            format!("is in pool {other}, and the join token is for pool {pool}")
        }
        _ if present_instance.is_some_and(|present| present != instance) => {
            "is another machine: use another id, or delete that worker".to_owned()
        }
        _ => {
            let mut token = Token::new(id.into(), Role::Agent, now);
            token.worker = Some(worker);
            token.pool = Some(pool);
            return create_token(controls, shared, now, token, digest);
        }
    };
    Err(ApiError::conflict(format!("worker {worker} {refusal}")))
}
