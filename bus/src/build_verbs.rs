//! The bodies of the verbs about builds and tags that differ from HTTP's.

use std::time::Duration;

use sandfleet_events::{BuildId, BuildPlan, TemplateId};
use serde::{Deserialize, Serialize};

/// For `get_build` and `cancel_build`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedBuild {
    pub id: BuildId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartBuildRequest {
    pub id: BuildId,
    pub plan: BuildPlan,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListBuildsRequest {
    pub name: Option<TemplateId>,
    pub page_size: Option<u64>,
    pub page_token: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BuildLogRequest {
    pub id: BuildId,
    #[serde(default)]
    pub offset: u64,
    #[serde(default, with = "sandfleet_events::duration")]
    pub wait: Option<Duration>,
}

/// For `list_tags` and `delete_tag`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedTemplate {
    pub name: TemplateId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AssignTagsRequest {
    pub name: TemplateId,
    pub tags: Vec<String>,
}
