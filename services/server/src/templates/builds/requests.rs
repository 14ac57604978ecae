//! What callers ask of builds, caches and tags. The writes are for the leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{
    ApiError, Build, BuildAction, BuildBase, BuildCache, BuildId, BuildJob, BuildPlan, Driver, Encoding,
    ErrorCode, Fields, NewBuild, NewTags, Page, RegistryLogin, Template, TemplateId, TemplateKey,
    TemplateSettings, TenantId,
};
use sandfleet_model::{BuildCommand, Caller, Control, KeyChange, Surplus};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::errors::lacks_key;
use crate::state::{Api, Freshness};

/// What the events of one build take in the log, beside its plan.
const BUILD_EVENT_BYTES: usize = 8 << 10;
/// A job is one event, which must fit a message of NATS behind a full frame. Encryption makes it larger than its plan.
const MAX_JOB_BYTES: usize = 320 << 10;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// What the log has of a plan only encrypted.
#[derive(Serialize, Deserialize)]
struct Secrets {
    /// By the number of their stage.
    logins: BTreeMap<usize, RegistryLogin>,
    /// In the order of [`values_in`].
    values: Vec<String>,
}

/// A build's secrets open for no other.
fn owner_of_secrets(tenant: &TenantId, build: BuildId) -> String {
    format!("build {tenant} {build}")
}

/// Those of every `ENV` and `ARG`.
fn values_in(plan: &mut BuildPlan) -> impl Iterator<Item = &mut String> {
    let steps = plan.stages.iter_mut().flat_map(|stage| &mut stage.steps);
    let values = steps.filter_map(|step| match &mut step.action {
        BuildAction::Env(variables) | BuildAction::Arg(variables) => Some(variables.values_mut()),
        _ => None,
    });
    values.flatten()
}

/// Warm sandboxes cost machines and count in nobody's usage, and the operator says how sandboxes are isolated.
fn check_tenant_may_set(settings: &TemplateSettings) -> Result<(), ApiError> {
    let message = if settings.warm > 0 {
        "warm: is for admins: leave it out, and ask one to run `sandfleet template set`"
    } else if settings.driver.is_some_and(|driver| !Driver::has_own_kernel(driver)) {
        "driver: only an admin may name another than runsc or qemu: leave it out"
    } else {
        return Ok(());
    };
    Err(ApiError::new(ErrorCode::Forbidden, message))
}

impl Api {
    pub(in crate::templates) async fn control_builds(
        &self,
        caller: &Caller,
        command: BuildCommand,
    ) -> Result<(), ApiError> {
        self.fleet(caller).await?.control(Control::Build(Box::new(command))).await
    }

    pub(super) async fn ensure_data_key(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.keys().current().is_none() {
            self.fleet(caller).await?.change_keys(KeyChange::Ensure).await?;
        }
        Ok(())
    }

    async fn build_job(
        &self,
        caller: &Caller,
        tenant: &TenantId,
        id: BuildId,
        mut plan: BuildPlan,
    ) -> Result<BuildJob, ApiError> {
        plan.check()?;
        let logins = plan.take_logins();
        let taken = Secrets { logins, values: values_in(&mut plan).map(std::mem::take).collect() };
        let mut secrets = None;
        if !(taken.logins.is_empty() && taken.values.is_empty()) {
            self.ensure_data_key(caller).await?;
            let json = String::from_utf8_lossy(&Encoding::Json.encode(&taken)).into_owned();
            secrets = Some(self.keys().encrypt_secret(
                &owner_of_secrets(tenant, id),
                &json.into(),
                rand::random(),
            )?);
        }
        let job = BuildJob { plan, secrets, asked_by: caller.token.clone(), is_admin: caller.is_admin };
        if Encoding::MessagePack.encode(&job).len() > MAX_JOB_BYTES {
            return Err(ApiError::invalid(
                "the plan is over 320 KiB once its logins and variables are encrypted: shorten those",
            ));
        }
        Ok(job)
    }

    /// The plan as it was sent.
    pub(super) fn whole_plan(
        &self,
        tenant: &TenantId,
        id: BuildId,
        job: &BuildJob,
    ) -> Result<BuildPlan, ApiError> {
        let mut plan = job.plan.clone();
        let Some(secrets) = &job.secrets else { return Ok(plan) };
        let json = self.keys().decrypt_secret(&owner_of_secrets(tenant, id), secrets);
        let opened = json.and_then(|json| serde_json::from_str::<Secrets>(json.expose()).ok());
        let Secrets { mut logins, values } = opened.ok_or_else(lacks_key)?;
        for (place, value) in values_in(&mut plan).zip(values) {
            *place = value;
        }
        for (number, stage) in plan.stages.iter_mut().enumerate() {
            if let BuildBase::Image { login, .. } = &mut stage.from {
                *login = logins.remove(&number);
            }
        }
        Ok(plan)
    }

    pub async fn create_build(
        &self,
        caller: &Caller,
        tenant: TenantId,
        wanted: NewBuild,
    ) -> Result<Build, ApiError> {
        if wanted.shared
            && !(caller.is_admin && [TenantId::default(), Build::shared_tenant()].contains(&tenant))
        {
            let message = "shared: is for an admin who names no tenant: leave it out";
            return Err(ApiError::new(ErrorCode::Forbidden, message));
        }
        let tenant = if wanted.shared { Build::shared_tenant() } else { tenant };
        let id = BuildId::new(rand::random());
        let build = Arc::new(wanted.waiting(id, tenant.clone(), crate::clock::now())?);
        if !caller.is_admin {
            check_tenant_may_set(&build.settings_over(&TemplateSettings::default())?)?;
        }
        let job = match wanted.plan {
            Some(plan) => Some(self.build_job(caller, &tenant, id, plan).await?),
            None => None,
        };
        let _room = self.store.admit(BUILD_EVENT_BYTES + Encoding::MessagePack.encode(&job).len()).await?;
        self.control_builds(caller, BuildCommand::Create { build, job }).await?;
        self.builds.wanted.notify_one();
        self.view.build(&tenant, id)
    }

    pub async fn start_build(
        &self,
        caller: &Caller,
        tenant: TenantId,
        id: BuildId,
        plan: BuildPlan,
    ) -> Result<Build, ApiError> {
        let tenant = self.tenant_of_build(caller, tenant, id);
        self.check_may_change(caller, &tenant, id)?;
        // The Region cannot tell a repeat from a plan that differs only in what is encrypted.
        let present = self.view.builds().get(&tenant, id)?.job.clone();
        if let Some(present) = present
            && self.whole_plan(&tenant, id, &present)? != plan
        {
            return Err(ApiError::conflict(format!("build {id} has another plan already: create another")));
        }
        let job = self.build_job(caller, &tenant, id, plan).await?;
        let _room = self.store.admit(Encoding::MessagePack.encode(&job).len()).await?;
        self.control_builds(caller, BuildCommand::Start { tenant: tenant.clone(), build: id, job }).await?;
        self.builds.wanted.notify_one();
        self.view.build(&tenant, id)
    }

    /// An admin who names no tenant also means the shared builds.
    pub fn tenant_of_build(&self, caller: &Caller, named: TenantId, id: BuildId) -> TenantId {
        let shared = Build::shared_tenant();
        let may_mean_shared = caller.is_admin && named == TenantId::default();
        if may_mean_shared && self.view.builds().get(&shared, id).is_ok() { shared } else { named }
    }

    /// A user of NATS can act for a tenant with no token of that tenant's.
    fn check_may_change(&self, caller: &Caller, tenant: &TenantId, id: BuildId) -> Result<(), ApiError> {
        if self.view.build(tenant, id)?.shared && !caller.is_admin {
            return Err(ApiError::new(
                ErrorCode::Forbidden,
                format!("build {id} is shared, and so is for admins"),
            ));
        }
        Ok(())
    }

    /// Gives the build once it has ended, or as it stands after some seconds.
    pub async fn cancel_build(
        &self,
        caller: &Caller,
        tenant: TenantId,
        id: BuildId,
    ) -> Result<Build, ApiError> {
        let tenant = self.tenant_of_build(caller, tenant, id);
        self.check_may_change(caller, &tenant, id)?;
        self.control_builds(caller, BuildCommand::Cancel { tenant: tenant.clone(), build: id }).await?;
        let ended = timeout(CANCEL_TIMEOUT, self.until_build_ends(&tenant, id)).await;
        ended.unwrap_or_else(|_| self.view.build(&tenant, id))
    }

    pub async fn until_build_ends(&self, tenant: &TenantId, id: BuildId) -> Result<Build, ApiError> {
        loop {
            let sequence = self.view.position().sequence;
            if self.view.builds().get(tenant, id)?.build.state.has_ended() {
                return self.view.build(tenant, id);
            }
            self.view.reach(sequence + 1).await;
        }
    }

    pub fn build_cache(&self, tenant: &TenantId) -> BuildCache {
        let builds = self.view.builds();
        let records = || builds.tenants.get(tenant).into_iter().flat_map(|own| own.cache.values());
        let bytes = records().map(|record| record.entry.bytes).sum();
        Fields::<BuildCache> { entries: records().count() as u64, bytes }.into()
    }

    /// The uploads that builds under way need stay.
    pub async fn clear_build_cache(&self, caller: &Caller, tenant: TenantId) -> Result<BuildCache, ApiError> {
        let own = self.view.builds().tenants.get(&tenant).cloned().unwrap_or_default();
        let surplus = Surplus { builds: Vec::new(), keys: own.cache.keys().copied().collect() };
        self.control_builds(caller, BuildCommand::Prune { tenant: tenant.clone(), surplus }).await?;
        Ok(self.build_cache(&tenant))
    }

    /// The owner's, or if that has none the shared ones.
    pub async fn list_tags(
        &self,
        key: TemplateKey,
        freshness: Freshness,
    ) -> Result<Page<Template>, ApiError> {
        let view = self.read(freshness).await?;
        let index = view.position().head.index;
        let other = if key.tenant.is_some() { None } else { Some(TenantId::default()) };
        let mut found = view.template_tags(&key);
        if found.is_empty() {
            found = view.template_tags(&TemplateKey { tenant: other, ..key.clone() });
        }
        if found.is_empty() {
            view.template_at(&key)?;
        }
        Ok(Page::new(found.into_iter().map(Arc::unwrap_or_clone).collect(), None, index))
    }

    pub async fn assign_tags(
        &self,
        caller: &Caller,
        key: TemplateKey,
        wanted: NewTags,
    ) -> Result<Page<Template>, ApiError> {
        let names = wanted.names_for(&key.name)?;
        let _room = self.store.admit(BUILD_EVENT_BYTES).await?;
        let _alone = self.blobs.editing.lock().await;
        let template = self.own_template(&key)?;
        let tagged: Vec<_> = names.into_iter().map(|name| self.under_tag(&template, name)).collect();
        self.control_builds(caller, BuildCommand::SaveTags(tagged.clone())).await?;
        Ok(Page::new(tagged, None, self.view.position().head.index))
    }

    /// Warm sandboxes cost machines, so each tag keeps as many as it had.
    pub(super) fn under_tag(&self, template: &Template, name: TemplateId) -> Template {
        let mut tagged = template.clone();
        if name != template.name {
            tagged.name = name;
            let present = self.view.template_at(&tagged.key()).map(|present| present.settings.clone());
            let present = present.unwrap_or_default();
            let mut settings = template.settings.clone();
            settings.warm = present.warm;
            settings.warm_pool = present.warm_pool;
            tagged.set(settings);
        }
        tagged
    }
}
