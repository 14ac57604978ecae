//! The steps of a sandbox's life that E2B's API tells of. Each follows from one event of the log.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use crate::{Labels, Reason, SandboxKey, SandboxUid, TemplateId, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[strum(prefix = "sandbox.lifecycle.", serialize_all = "snake_case")]
pub enum LifecycleStep {
    Created,
    Updated { deadline: Option<Timestamp> },
    Paused,
    Resumed,
    Checkpointed,
    Killed { reason: Reason },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LifecycleEvent {
    pub step: LifecycleStep,
    pub sandbox: SandboxKey,
    pub uid: SandboxUid,
    pub template: Option<TemplateId>,
    pub labels: Labels,
}

impl LifecycleEvent {
    /// Such as `sandbox.lifecycle.created`.
    pub fn kind(&self) -> &'static str {
        self.step.into()
    }
}
