//! Reads of the templates.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Bound;
use std::str::FromStr;
use std::sync::Arc;

use sandfleet_events::{
    ApiError, Digest, Page, PoolId, SandboxKey, Template, TemplateId, TemplateKey, TenantId, WarmShare,
    WorkerId,
};

use super::View;
use crate::state::arrivals::Scan;
use crate::state::jobs::Jobs;

pub enum ImageUser {
    Template(TemplateKey),
    Sandbox(SandboxKey),
    BuildCache(TenantId),
}

impl ImageUser {
    /// None for a shared template.
    pub fn tenant(&self) -> Option<&TenantId> {
        match self {
            Self::Template(key) => key.tenant.as_ref(),
            Self::Sandbox(key) => Some(&key.tenant),
            Self::BuildCache(tenant) => Some(tenant),
        }
    }
}

impl fmt::Display for ImageUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Template(key) => write!(f, "template {key}"),
            Self::Sandbox(key) => write!(f, "sandbox {key}"),
            Self::BuildCache(tenant) => write!(f, "the build cache of tenant {tenant}"),
        }
    }
}

/// A key in a page token: `name`, or `name~tenant`.
struct Place(TemplateKey);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.name)?;
        self.0.tenant.iter().try_for_each(|tenant| write!(f, "~{tenant}"))
    }
}

impl FromStr for Place {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let (name, tenant) = text.split_once('~').map_or((text, None), |(name, tenant)| (name, Some(tenant)));
        Ok(Self(TemplateKey { name: name.parse()?, tenant: tenant.map(str::parse).transpose()? }))
    }
}

impl View {
    /// The tenant's own, or else the shared one.
    pub fn template(&self, tenant: &TenantId, name: &TemplateId) -> Result<Arc<Template>, ApiError> {
        self.controls().templates.seen_by(tenant, name).cloned()
    }

    pub fn template_at(&self, key: &TemplateKey) -> Result<Arc<Template>, ApiError> {
        self.controls().templates.get(key).cloned()
    }

    /// The templates that the tenant's claims can name, or with no tenant all, in the order of their names.
    pub fn list_templates(
        &self,
        tenant: Option<&TenantId>,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Template>, ApiError> {
        let (paging, controls) = (self.paging::<Place>(page_size, page_token)?, self.controls());
        let templates = &controls.templates;
        let is_seen = |template: &&Arc<Template>| {
            tenant.is_none_or(|tenant| {
                templates.seen_by(tenant, &template.name).is_ok_and(|seen| Arc::ptr_eq(seen, template))
            })
        };
        let rest = templates.by_key.range((paging.rest().0.map(|place| &place.0), Bound::Unbounded));
        let found = rest.map(|(_, template)| template).filter(is_seen);
        Ok(paging.fill(found.map(|template| (Place(template.key()), (**template).clone()))))
    }

    /// The images of every template and live sandbox. This looks at every sandbox, so call it where blocking is allowed.
    pub fn images_in_use(&self) -> BTreeSet<Digest> {
        self.image_users().into_keys().collect()
    }

    /// As [`Self::images_in_use`], with a template that has each, or else a sandbox.
    pub fn image_users(&self) -> BTreeMap<Digest, ImageUser> {
        // In this order, since a step of a build may have left a template meanwhile, and a template a sandbox.
        let builds = self.builds();
        let mut users = BTreeMap::new();
        for template in self.controls().templates.iter() {
            users.entry(template.image).or_insert_with(|| ImageUser::Template(template.key()));
        }
        for (image, tenant) in builds.images() {
            users.entry(image).or_insert_with(|| ImageUser::BuildCache(tenant.clone()));
        }
        for (_, sandbox) in self.sandboxes.scan_kept(Scan::default()) {
            if let Some(image) = sandbox.image_in_use() {
                users.entry(image).or_insert_with(|| ImageUser::Sandbox(sandbox.record().key.clone()));
            }
        }
        users
    }

    /// The images of the sandboxes that are bound to a worker, and of its warm pools.
    pub fn images_of_worker(&self, id: &WorkerId) -> BTreeSet<Digest> {
        let Some(worker) = self.workers.by_id.get(id).map(|record| Arc::clone(&record)) else {
            return BTreeSet::new();
        };
        let bound = worker.bindings.keys().filter_map(|&uid| self.sandboxes.with_uid(uid));
        let pinned = bound.filter_map(|sandbox| Some(sandbox.spec.pin.as_ref()?.image));
        pinned.chain(worker.warm.shares.iter().map(|share| share.pin.image)).collect()
    }

    /// The uploads and snapshots that are under way.
    pub fn jobs(&self) -> Arc<Jobs> {
        Arc::clone(&self.controls().jobs)
    }

    /// What templates ask to have kept warm, and where, in the order of their keys.
    pub(crate) fn warm_wanted(&self) -> Vec<(PoolId, WarmShare)> {
        let wanted =
            |template: &Arc<Template>| (template.settings.warm_pool.clone(), WarmShare::all_of(template));
        self.controls().templates.warm().map(wanted).collect()
    }
}
