//! Adding, changing and deleting templates.

use std::sync::Arc;

use sandfleet_events::{ApiError, Digest, Template, TemplateChanges, TemplateId, TemplateKey, TenantId};
use sandfleet_model::{Caller, Control, View};

use crate::state::Api;
use crate::templates::check_image;

/// Which template a change is for: the tenant's own. With no tenant the shared one, or else that of tenant `default`.
pub(crate) fn key_of(view: &View, tenant: Option<TenantId>, name: TemplateId) -> TemplateKey {
    let key = TemplateKey { name, tenant };
    let of_default = TemplateKey { tenant: Some(TenantId::default()), ..key.clone() };
    let is_default_s =
        key.tenant.is_none() && view.template_at(&key).is_err() && view.template_at(&of_default).is_ok();
    if is_default_s { of_default } else { key }
}

/// A snapshot may be a checkpoint over the same image.
fn is_only(template: &Template, image: Digest) -> bool {
    template.image == image && template.checkpoint.is_none()
}

impl Api {
    /// Also says whether the template is new.
    pub async fn change_template(
        &self,
        caller: &Caller,
        key: TemplateKey,
        changes: TemplateChanges,
    ) -> Result<(Template, bool), ApiError> {
        let fleet = self.fleet(caller).await?;
        changes.settings_over(&Default::default())?;
        let mut holds = Vec::new();
        if let Some(image) = &changes.image {
            check_image(image)?;
            holds = self.store_image(image).await?;
        }
        let _alone = self.blobs.editing.lock().await;
        let present = self.own_template(&key);
        let is_new = present.is_err();
        let settings = present.as_ref().map(|present| present.settings.clone()).ok();
        let mut template = match changes.image.as_ref().zip(holds.first()) {
            Some((image, hold)) if !present.as_ref().is_ok_and(|present| is_only(present, hold.digest)) => {
                Template::new(key, hold.digest, image, String::new(), crate::clock::now())
            }
            _ => Arc::unwrap_or_clone(present?),
        };
        template.set(changes.settings_over(&settings.unwrap_or_default())?);
        template.source = changes.source.unwrap_or(template.source);
        fleet.control(Control::SaveTemplate(template.clone())).await?;
        Ok((template, is_new))
    }

    /// The template's sandboxes run on, and so do snapshots of them.
    pub async fn delete_template(
        &self,
        caller: &Caller,
        key: TemplateKey,
    ) -> Result<Arc<Template>, ApiError> {
        let fleet = self.fleet(caller).await?;
        let _alone = self.blobs.editing.lock().await;
        let template = self.own_template(&key)?;
        fleet.control(Control::DeleteTemplate(key)).await.map(|_| template)
    }

    pub fn own_template(&self, key: &TemplateKey) -> Result<Arc<Template>, ApiError> {
        let shared = TemplateKey { tenant: None, ..key.clone() };
        self.view.template_at(key).map_err(|missing| match self.view.template_at(&shared) {
            Ok(_) => ApiError::not_found(format!(
                "there is no template {key}: that of this name is shared, and is for an admin who names no tenant"
            )),
            Err(_) => missing,
        })
    }
}
