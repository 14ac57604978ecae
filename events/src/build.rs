//! Builds of templates, as callers ask for them and see them.

mod plan;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::words::words;
use crate::{
    ApiError, BuildId, Digest, Template, TemplateChanges, TemplateId, TemplateSettings, TenantId, Timestamp,
};
pub use plan::{BuildAction, BuildBase, BuildCopy, BuildPlan, BuildStage, BuildStep, CopySource};

const MAX_TAGS: usize = 32;

/// A request for a build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewBuild {
    /// The template that it makes, perhaps with a tag.
    pub name: TemplateId,
    /// Further tags. With none here or in `name`, it gets the tag `default`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// Every tenant may use the template. Only for admins. It is built in tenant `sandfleet-builds`, from its uploads.
    #[serde(default)]
    pub shared: bool,
    /// Of the template, and of the sandboxes that build it. What is omitted is that of the template that it replaces,
    /// or else of the one that it starts from.
    #[serde(default)]
    #[schema(value_type = TemplateSettings)]
    pub settings: Map<String, Value>,
    /// With none, the build waits for one, for up to an hour.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<BuildPlan>,
}

impl NewBuild {
    pub fn new(name: TemplateId, plan: Option<BuildPlan>) -> Self {
        Self { name, tags: Vec::new(), shared: false, settings: Map::new(), plan }
    }

    /// The record of a build that waits for its plan.
    #[doc(hidden)]
    pub fn waiting(&self, id: BuildId, tenant: TenantId, now: Timestamp) -> Result<Build, ApiError> {
        let own = (self.name.has_tag() || self.tags.is_empty()).then(|| self.name.tag().to_owned());
        let names = tagged(&self.name, &own.into_iter().chain(self.tags.clone()).collect::<Vec<_>>())?;
        let build = Build {
            id,
            tenant,
            name: self.name.untagged(),
            tags: names.iter().map(|name| name.tag().to_owned()).collect(),
            shared: self.shared,
            settings: self.settings.clone(),
            state: BuildState::Waiting,
            created_at: now,
            started_at: None,
            ended_at: None,
            failure: None,
            totals: BuildTotals::default(),
        };
        build.settings_over(&TemplateSettings::default()).map(|_| build)
    }
}

/// `name` with each tag, once.
fn tagged(name: &TemplateId, tags: &[String]) -> Result<Vec<TemplateId>, ApiError> {
    if tags.is_empty() || tags.len() > MAX_TAGS {
        return Err(ApiError::invalid(format!("tags: there are {}: send 1 to {MAX_TAGS}", tags.len())));
    }
    let mut names = Vec::new();
    for tag in tags {
        let name = name.with_tag(tag).map_err(|error| ApiError::invalid(format!("tags: {error}")))?;
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}

/// Gives a template further tags, in place of whatever has had them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewTags {
    pub tags: Vec<String>,
}

impl NewTags {
    pub fn new(tags: Vec<String>) -> Self {
        Self { tags }
    }

    #[doc(hidden)]
    pub fn names_for(&self, name: &TemplateId) -> Result<Vec<TemplateId>, ApiError> {
        tagged(name, &self.tags)
    }
}

words! {
    /// A build is `waiting` until it has its plan, and ends as `ready` or `failed`.
    BuildState { Waiting, Building, Ready, Failed }
}

impl BuildState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Building)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Build {
    pub id: BuildId,
    /// Whose sandboxes, cache and quotas it uses.
    pub tenant: TenantId,
    /// The template's, with no tag.
    pub name: TemplateId,
    pub tags: Vec<String>,
    pub shared: bool,
    /// Those that it was asked for.
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    pub state: BuildState,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub failure: Option<BuildFailure>,
    /// Zero until it has ended.
    pub totals: BuildTotals,
}

impl Build {
    /// Where shared builds run. It can have no token, so only admins reach its sandboxes, uploads and cache.
    pub fn shared_tenant() -> TenantId {
        "sandfleet-builds".parse().expect("it is a valid name")
    }

    /// The templates that it makes: one for each tag.
    pub fn templates(&self) -> Vec<TemplateId> {
        self.tags.iter().filter_map(|tag| self.name.with_tag(tag).ok()).collect()
    }

    #[doc(hidden)]
    pub fn settings_over(&self, present: &TemplateSettings) -> Result<TemplateSettings, ApiError> {
        TemplateChanges { settings: self.settings.clone(), ..TemplateChanges::default() }
            .settings_over(present)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct BuildTotals {
    /// Of the steps that change files, those that ran.
    pub steps_run: u32,
    /// And those that came from the cache.
    pub steps_cached: u32,
    pub log_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct BuildFailure {
    /// A step's name or number, `base` for a stage's base, or `finalize` for what follows the last step.
    pub step: String,
    /// What that was to do.
    pub label: String,
    /// What went wrong.
    pub message: String,
    /// Set if a command has exited with an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Set if a command was to run as a user that the image lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unknown_user: Option<String>,
}

impl fmt::Display for BuildFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.label.is_empty() {
            true => f.write_str(&self.message),
            false => write!(f, "step {} ({}) failed: {}", self.step, self.label, self.message),
        }
    }
}

words! {
    /// Who wrote a line of a build's log. `info` and `error` are the build's own.
    BuildLogKind { Info, Stdout, Stderr, Error }
}

growing! {
    /// One line.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct BuildLogEntry {
        pub at: Timestamp,
        pub kind: BuildLogKind,
        /// As in a failure.
        pub step: String,
        /// It has no line break, but may have a command's other control characters.
        pub message: String,
    }
}

growing! {
    /// A part of a build's log. The log is over once the build has ended and there are no `entries`.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct BuildLog {
        /// As it was before the entries were read.
        pub build: Build,
        pub entries: Vec<BuildLogEntry>,
        /// Pass it back as `offset`.
        pub next_offset: u64,
    }
}

growing! {
    /// A tar that a tenant has uploaded, for builds to copy from.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct BuildFiles {
        /// The name that its uploader gave it.
        pub hash: Digest,
        pub bytes: u64,
    }
}

growing! {
    /// What a tenant's cache holds: the results of steps, and uploaded files.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct BuildCache {
        pub entries: u64,
        pub bytes: u64,
    }
}

#[doc(hidden)]
impl Template {
    /// A build's checkpoint only saves time, since the image has the files and the startup. So it gives way to
    /// settings that it does not suit.
    pub fn set(&mut self, settings: TemplateSettings) {
        let suits = settings.warm == 0
            && settings.memory_mib == self.settings.memory_mib
            && settings.disk_mib == self.settings.disk_mib
            && settings.driver == self.settings.driver;
        let dropped = self.checkpoint.take_if(|_| self.build.is_some() && !suits);
        for part in dropped.iter().flat_map(|checkpoint| &checkpoint.parts) {
            self.bytes = self.bytes.saturating_sub(part.bytes);
        }
        self.settings = settings;
    }
}
