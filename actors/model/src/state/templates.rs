//! The state's templates.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandfleet_events::{ApiError, Template, TemplateId, TemplateKey, TenantId};

#[derive(Default)]
pub(crate) struct Templates {
    pub by_key: BTreeMap<TemplateKey, Arc<Template>>,
    /// The templates that are kept warm, which are few.
    warm: BTreeSet<TemplateKey>,
}

impl Templates {
    pub fn save(&mut self, template: Arc<Template>) {
        self.delete(&template.key());
        self.warm.extend((template.settings.warm > 0).then(|| template.key()));
        self.by_key.insert(template.key(), template);
    }

    pub fn delete(&mut self, key: &TemplateKey) {
        self.warm.remove(key);
        self.by_key.remove(key);
    }

    pub fn get(&self, key: &TemplateKey) -> Result<&Arc<Template>, ApiError> {
        self.by_key.get(key).ok_or_else(|| {
            ApiError::not_found(format!(
                "there is no template {}: list the templates to see their names, or add it with `sandfleet template add`",
                key.name
            ))
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Template>> {
        self.by_key.values()
    }

    pub fn warm(&self) -> impl Iterator<Item = &Arc<Template>> {
        self.warm.iter().map(|key| &self.by_key[key])
    }

    /// The tenant's own, or else the shared one.
    pub fn seen_by(&self, tenant: &TenantId, name: &TemplateId) -> Result<&Arc<Template>, ApiError> {
        let key = |tenant| TemplateKey { name: name.clone(), tenant };
        let found = self.by_key.get(&key(Some(tenant.clone()))).map_or_else(|| self.get(&key(None)), Ok);
        found.map_err(|missing| {
            let mut tagged =
                self.with_tags_of(name).filter(|other| other.tenant.as_ref().is_none_or(|it| it == tenant));
            tagged.next().map_or(missing, |other| {
                ApiError::not_found(format!(
                    "there is no template {name}: name a tag that exists, such as {}",
                    other.name
                ))
            })
        })
    }

    /// Every tenant's templates of this name, whatever their tag.
    pub fn with_tags_of(&self, name: &TemplateId) -> impl Iterator<Item = &Arc<Template>> {
        let name = name.untagged();
        let prefix = name.clone();
        self.by_key
            .range(TemplateKey { name: name.clone(), tenant: None }..)
            .take_while(move |(key, _)| key.name.as_str().starts_with(prefix.as_str()))
            .filter(move |(key, _)| key.name.as_str().split(':').next() == Some(name.as_str()))
            .map(|(_, template)| template)
    }
}

impl FromIterator<Arc<Template>> for Templates {
    /// Of two with one key, the later wins.
    fn from_iter<I: IntoIterator<Item = Arc<Template>>>(all: I) -> Self {
        let mut templates = Self::default();
        all.into_iter().for_each(|template| templates.save(template));
        templates
    }
}
