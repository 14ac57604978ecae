//! Requests that add a template: its layers go first, as blobs.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::fields::object;
use crate::growing::growing;
use crate::settings::from_fields;
use crate::{ApiError, Digest, Image, TemplateSettings, excerpt};

growing! {
    /// Bytes that a region stores under their SHA-256.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct StoredBlob {
        #[schema(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
        pub digest: Digest,
        pub bytes: u64,
    }
}

/// Adds a template, or changes one. What is omitted keeps its value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TemplateChanges {
    /// A new template needs one. Each of its layers must have been stored as a blob.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// Where the image came from, for people to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[schema(value_type = TemplateSettings)]
    pub settings: Map<String, Value>,
}

impl TemplateChanges {
    /// `present` with these settings laid over it.
    #[doc(hidden)]
    pub fn settings_over(&self, present: &TemplateSettings) -> Result<TemplateSettings, ApiError> {
        let mut fields = object(present);
        if let Some(unknown) = self.settings.keys().find(|name| !fields.contains_key(*name)) {
            let known = fields.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            return Err(ApiError::invalid(format!("settings: {} is not one: use {known}", excerpt(unknown))));
        }
        fields.extend(self.settings.clone());
        from_fields::<TemplateSettings>(&fields).and_then(|settings| settings.check().map(|()| settings))
    }
}
