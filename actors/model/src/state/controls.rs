//! What operators set: the scheduler's and autopilot's settings, tenants, tokens and templates, and the jobs that make those.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, AutopilotSettings, Checkpoint, JobId, SchedulerSettings, TemplateKey, TenantId, TenantLimits,
    Versioned,
};

use super::asset_table::AssetTable;
use super::assets::Assets;
use super::deletions::{Deletion, Deletions};
use super::jobs::Jobs;
use super::parts::Parts;
use super::templates::Templates;
use super::tokens::Tokens;

/// Past this many names, the oldest that no tenant has is forgotten. Changing it changes what a log replays to.
const MAX_NAMES: usize = 100_000;

#[derive(Default)]
pub(crate) struct Controls {
    pub scheduler: Versioned<SchedulerSettings>,
    pub autopilot: Versioned<AutopilotSettings>,
    pub tenants: BTreeMap<TenantId, Versioned<TenantLimits>>,
    pub deletions: Deletions,
    pub tokens: Tokens,
    pub templates: Templates,
    pub jobs: Arc<Jobs>,
    pub assets: Assets,
}

impl Controls {
    pub fn tenant(&self, id: &TenantId) -> Result<&Versioned<TenantLimits>, ApiError> {
        let missing =
            || ApiError::not_found(format!("there is no tenant {id}: list the tenants to see their names"));
        self.tenants.get(id).ok_or_else(missing)
    }

    /// The checkpoint that this template names, if any, with the tenant that it counts against.
    pub fn held_by_template(&self, key: &TemplateKey) -> Vec<(TenantId, Arc<Checkpoint>)> {
        let checkpoint = self.templates.by_key.get(key).and_then(|template| template.checkpoint.clone());
        checkpoint
            .map(|checkpoint| (key.tenant.clone().unwrap_or_default(), checkpoint))
            .into_iter()
            .collect()
    }

    pub fn held_by_job(&self, job: JobId) -> Vec<(TenantId, Arc<Checkpoint>)> {
        let Some(snapshot) = self.jobs.snapshots.get(&job) else { return Vec::new() };
        snapshot
            .checkpoints()
            .map(|checkpoint| (snapshot.job.tenant.clone(), Arc::clone(checkpoint)))
            .collect()
    }

    /// The parts that all the templates and jobs name.
    pub fn parts(&self) -> Parts {
        let of_templates = self.templates.by_key.keys().flat_map(|key| self.held_by_template(key));
        let of_jobs = self.jobs.snapshots.keys().flat_map(|&job| self.held_by_job(job));
        let mut parts = Parts::default();
        of_templates.chain(of_jobs).for_each(|(tenant, checkpoint)| parts.hold(&tenant, &checkpoint));
        parts
    }

    pub(crate) fn delete_tenant(&mut self, tenant: &TenantId, deletion: Deletion) {
        self.tenants.remove(tenant);
        self.assets.forget(&|owner, _| owner == tenant);
        let deletions = Arc::make_mut(&mut self.deletions);
        deletions.insert(tenant.clone(), deletion);
        if deletions.len() > MAX_NAMES {
            let unused = deletions.iter().filter(|(name, _)| !self.tenants.contains_key(name));
            let oldest = unused.min_by_key(|(_, deletion)| deletion.at).map(|(name, _)| name.clone());
            oldest.map(|name| deletions.remove(&name));
        }
    }

    /// Once names are being forgotten, any may have had a tenant.
    pub fn may_have_been_deleted(&self, tenant: &TenantId) -> bool {
        self.deletions.contains_key(tenant) || self.deletions.len() >= MAX_NAMES
    }
}
