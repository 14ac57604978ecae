//! What callers ask of a manifest.

use sandfleet_events::{ManifestKey, PinNeeds, SecretValue, Template, TemplateSettings, Uid, ValidClaim};

pub struct ManifestRequest {
    pub key: ManifestKey,
    pub action: ManifestAction,
}

/// Each `uid` must be the manifest's.
pub enum ManifestAction {
    Save(Box<ManifestSave>),
    Delete {
        uid: Uid,
    },
    /// Saves a warm pool's template, or with none deletes it.
    KeepWarm {
        uid: Uid,
        template: Option<Box<Template>>,
    },
}

pub struct ManifestSave {
    pub name: String,
    pub document: String,
    pub secrets: Option<SecretValue>,
    pub is_due: bool,
    /// The present `modify_index`, or 0 if the manifest must be new.
    pub cas: u64,
    /// The claim and the manifest are accepted together, or neither is.
    pub claim: Option<(Box<ValidClaim>, PinNeeds)>,
    /// What the warm pool's template would have. It must be within its tenant's limits.
    pub warm: Option<TemplateSettings>,
    pub is_dry_run: bool,
}
