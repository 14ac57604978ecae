//! Reads of builds, caches and tags.

use std::sync::Arc;

use sandfleet_events::{
    ApiError, Build, BuildFiles, BuildId, Digest, Fields, Page, Template, TemplateId, TemplateKey, TenantId,
};

use super::View;
use crate::state::builds::{Builds, upload_key};
use crate::state::locks::write;

impl View {
    pub fn builds(&self) -> Arc<Builds> {
        Arc::clone(&self.controls().assets.builds)
    }

    pub fn build(&self, tenant: &TenantId, id: BuildId) -> Result<Build, ApiError> {
        Ok(Build::clone(&self.builds().get(tenant, id)?.build))
    }

    pub fn build_files(&self, tenant: &TenantId, hash: Digest) -> Result<BuildFiles, ApiError> {
        let missing =
            || ApiError::not_found(format!("tenant {tenant} has uploaded no files as {hash}: PUT them"));
        let entry = self.builds().cached(tenant, upload_key(hash)).ok_or_else(missing)?;
        Ok(Fields::<BuildFiles> { hash, bytes: entry.bytes }.into())
    }

    /// Newest first. With no tenant, every tenant's.
    pub fn list_builds(
        &self,
        tenant: Option<&TenantId>,
        name: Option<&TemplateId>,
        page_size: Option<u64>,
        page_token: Option<&str>,
    ) -> Result<Page<Build>, ApiError> {
        let paging = self.paging::<u128>(page_size, page_token)?;
        let place = |build: &Build| {
            !(u128::from(build.created_at.as_millis()) << 64 | u128::from(build.id.plain().0))
        };
        let builds = self.builds();
        let mut found: Vec<_> = builds
            .tenants
            .iter()
            .filter(|(owner, _)| tenant.is_none_or(|tenant| tenant == *owner))
            .flat_map(|(_, own)| own.records.values())
            .filter(|record| name.is_none_or(|name| name.untagged() == record.build.name))
            .map(|record| (place(&record.build), &record.build))
            .filter(|(place, _)| Some(*place) > paging.after)
            .collect();
        found.sort_unstable_by_key(|(place, _)| *place);
        Ok(paging.fill(found.into_iter().map(|(place, build)| (place, Build::clone(build)))))
    }

    /// The owner's templates of this name, whatever their tags, in the order of those.
    pub fn template_tags(&self, key: &TemplateKey) -> Vec<Arc<Template>> {
        let controls = self.controls();
        controls
            .templates
            .with_tags_of(&key.name)
            .filter(|other| other.tenant == key.tenant)
            .cloned()
            .collect()
    }

    pub(super) fn change_builds(&self, change: impl FnOnce(&mut Builds)) {
        change(Arc::make_mut(&mut write(&self.controls).assets.builds));
    }
}
