//! What callers ask of builds, caches and tags. The writes are for the leader.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{
    ApiError, Build, BuildCache, BuildId, BuildJob, BuildPlan, Encoding, ErrorCode, Fields, NewBuild, NewTags,
    Page, Template, TemplateId, TemplateKey, TenantId,
};
use sandfleet_model::{BuildCommand, Caller, Control, Surplus};
use tokio::time::timeout;

use crate::state::{Api, Freshness};

/// What the events of one build take in the log, beside its plan.
const BUILD_EVENT_BYTES: usize = 8 << 10;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// A build's logins open for no other.
pub(super) fn owner_of_logins(tenant: &TenantId, build: BuildId) -> String {
    format!("build {tenant} {build}")
}

impl Api {
    pub(in crate::templates) async fn control_builds(
        &self,
        caller: &Caller,
        command: BuildCommand,
    ) -> Result<(), ApiError> {
        self.fleet(caller).await?.control(Control::Build(Box::new(command))).await
    }

    fn build_job(
        &self,
        caller: &Caller,
        tenant: &TenantId,
        id: BuildId,
        mut plan: BuildPlan,
    ) -> Result<BuildJob, ApiError> {
        plan.check()?;
        let logins = Some(plan.take_logins()).filter(|logins| !logins.is_empty()).map(|logins| {
            let json = String::from_utf8_lossy(&Encoding::Json.encode(&logins)).into_owned();
            self.keys().encrypt_secret(&owner_of_logins(tenant, id), &json.into(), rand::random())
        });
        Ok(BuildJob { plan, logins: logins.transpose()?, asked_by: caller.token.clone(), is_admin: caller.is_admin })
    }

    pub async fn create_build(&self, caller: &Caller, tenant: TenantId, wanted: NewBuild) -> Result<Build, ApiError> {
        if wanted.shared && !(caller.is_admin && tenant == TenantId::default()) {
            let message = "shared: is for an admin who names no tenant: leave it out";
            return Err(ApiError::new(ErrorCode::Forbidden, message));
        }
        let id = BuildId::new(rand::random());
        let build = Arc::new(wanted.waiting(id, tenant.clone(), crate::clock::now())?);
        let job = wanted.plan.map(|plan| self.build_job(caller, &tenant, id, plan)).transpose()?;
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
        self.check_may_change(caller, &tenant, id)?;
        let job = self.build_job(caller, &tenant, id, plan)?;
        let _room = self.store.admit(Encoding::MessagePack.encode(&job).len()).await?;
        self.control_builds(caller, BuildCommand::Start { tenant: tenant.clone(), build: id, job }).await?;
        self.builds.wanted.notify_one();
        self.view.build(&tenant, id)
    }

    /// Tenant `default` may have tokens of its own, and a shared template is not theirs to decide.
    fn check_may_change(&self, caller: &Caller, tenant: &TenantId, id: BuildId) -> Result<(), ApiError> {
        if self.view.build(tenant, id)?.shared && !caller.is_admin {
            return Err(ApiError::new(ErrorCode::Forbidden, format!("build {id} is shared, and so is for admins")));
        }
        Ok(())
    }

    /// Gives the build once it has ended, or as it stands after some seconds.
    pub async fn cancel_build(&self, caller: &Caller, tenant: TenantId, id: BuildId) -> Result<Build, ApiError> {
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
    pub async fn list_tags(&self, key: TemplateKey, freshness: Freshness) -> Result<Page<Template>, ApiError> {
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
