//! Requests that copy a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::resources::within;
use crate::{ApiError, Sandbox, SandboxId, TemplateId};

const MAX_FORKS: u32 = 100;

/// Saves a sandbox as a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewSnapshot {
    /// The template's name. Generated if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<TemplateId>,
    /// Also copy its memory and processes. By default false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

impl NewSnapshot {
    pub fn new(name: Option<TemplateId>) -> Self {
        Self { name, memory: None }
    }
}

/// Starts copies of a sandbox, each with a lease of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Fork {
    /// Makes it safe to repeat. The copies are named `<id>-1` and so on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<SandboxId>,
    /// 1 to 100, default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 100)]
    pub count: Option<u32>,
    /// The length of each copy's lease. 0 means the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u64>,
    /// Also copy its memory and processes. By default false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

impl Fork {
    pub fn new(count: Option<u32>, ttl_seconds: Option<u64>) -> Self {
        Self { id: None, count, ttl_seconds, memory: None }
    }

    #[doc(hidden)]
    pub fn checked_count(&self) -> Result<u32, ApiError> {
        within("count", self.count.unwrap_or(1), 1, MAX_FORKS)
    }
}

growing! {
    /// One item for each copy that was asked for.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Forks {
        pub items: Vec<Forked>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Forked {
    Sandbox(Box<Sandbox>),
    Error(ApiError),
}

impl From<Result<Sandbox, ApiError>> for Forked {
    fn from(outcome: Result<Sandbox, ApiError>) -> Self {
        outcome.map_or_else(Self::Error, |sandbox| Self::Sandbox(Box::new(sandbox)))
    }
}
