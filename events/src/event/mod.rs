//! Everything that the log records. Every variant has braces, so that it can gain optional fields.
//!
//! `asked_by` is the token whose request an event answers. Without it, sandfleet decided or an agent reported.

mod build;
mod job;
mod operator;
mod pool;
mod region;
mod sandbox;
mod saving;
mod webhook;
mod worker;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::VariantNames;
use utoipa::ToSchema;

use crate::{Digest, SandboxId, StoredEnv, TenantId, TokenId, WorkerId};
pub use build::{BuildJob, CacheOrigin, Cached};
pub use job::{Capture, SnapshotJob, SnapshotPurpose, UploadJob};
pub use operator::{OperatorChange, OperatorEvent};
pub use pool::{PoolChange, PoolEvent};
pub use region::RegionChange;
pub use sandbox::{Ending, SandboxChange, SandboxEvent};
pub use saving::{Move, MoveReason, Pause, PauseCause, Resumption, Save, SaveFailure};
pub(crate) use webhook::NEVER_SENT;
pub use webhook::{WebhookConfig, WebhookFailure, WebhookKey, WebhookProgress};
pub use worker::{WorkerChange, WorkerEvent};

/// The revision of the log and the snapshots that this release reads, which its servers tell each other.
/// It rises with each thing that an earlier release could not read: see `docs/compatibility.md`.
pub const REVISION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Region(RegionChange),
    Operator(Box<OperatorEvent>),
    Pool(PoolEvent),
    Worker(WorkerEvent),
    Sandbox(SandboxEvent),
}

impl Event {
    /// The event's name in the feed, such as `SandboxBound`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Region(change) => change.into(),
            Self::Operator(event) => (&event.change).into(),
            Self::Pool(event) => (&event.change).into(),
            Self::Worker(event) => (&event.change).into(),
            Self::Sandbox(event) => (&event.change).into(),
        }
    }

    /// Every name that [`Self::kind`] can give.
    pub fn kinds() -> impl Iterator<Item = &'static str> {
        [
            RegionChange::VARIANTS,
            OperatorChange::VARIANTS,
            PoolChange::VARIANTS,
            WorkerChange::VARIANTS,
            SandboxChange::VARIANTS,
        ]
        .into_iter()
        .flatten()
        .copied()
    }

    pub fn asked_by(&self) -> Option<&TokenId> {
        match self {
            Self::Region(_) => None,
            Self::Operator(event) => event.asked_by.as_ref(),
            Self::Pool(event) => event.asked_by.as_ref(),
            Self::Worker(event) => event.asked_by.as_ref(),
            Self::Sandbox(event) => event.asked_by.as_ref(),
        }
    }

    /// The sandbox that it is about, also if the claim was refused or went on to another region.
    pub fn sandbox(&self) -> Option<(&TenantId, &SandboxId)> {
        match self {
            Self::Sandbox(SandboxEvent { tenant, sandbox, .. })
            | Self::Region(
                RegionChange::ClaimSpilled { tenant, sandbox, .. }
                | RegionChange::ClaimRefused { tenant, sandbox: Some(sandbox), .. },
            ) => Some((tenant, sandbox)),
            Self::Region(
                RegionChange::ClaimRefused { sandbox: None, .. }
                | RegionChange::LeaderElected { .. }
                | RegionChange::TokenSeeded { .. }
                | RegionChange::EndedSandboxesDropped { .. }
                | RegionChange::DecisionsPublished { .. }
                | RegionChange::RevisionRaised { .. },
            )
            | Self::Operator(_)
            | Self::Pool(_)
            | Self::Worker(_) => None,
        }
    }

    /// The workers or machines that it is about. A sandbox's event is about none.
    pub fn machines(&self) -> &[WorkerId] {
        match self {
            Self::Worker(event) => std::slice::from_ref(&event.worker),
            Self::Pool(event) => event.change.machines(),
            Self::Region(_) | Self::Operator(_) | Self::Sandbox(_) => &[],
        }
    }

    /// The digest of its `env` values, and their place, if it has any.
    pub(crate) fn env_slot(&mut self) -> Option<(Digest, &mut Option<Arc<StoredEnv>>)> {
        match self {
            Self::Sandbox(event) => {
                let SandboxChange::Claimed { env_digest, env, .. } = &mut event.change else { return None };
                Some(((*env_digest)?, env))
            }
            Self::Operator(event) => {
                let OperatorChange::RestoreEnv { env_digest, env, .. } = &mut event.change else {
                    return None;
                };
                Some((*env_digest, env))
            }
            Self::Region(_) | Self::Pool(_) | Self::Worker(_) => None,
        }
    }
}

impl OperatorChange {
    pub fn asked_by(self, asked_by: Option<TokenId>) -> Event {
        Event::Operator(Box::new(OperatorEvent { asked_by, change: self }))
    }
}

impl From<RegionChange> for Event {
    fn from(change: RegionChange) -> Self {
        Self::Region(change)
    }
}

impl From<PoolEvent> for Event {
    fn from(event: PoolEvent) -> Self {
        Self::Pool(event)
    }
}

impl From<WorkerEvent> for Event {
    fn from(event: WorkerEvent) -> Self {
        Self::Worker(event)
    }
}

impl From<SandboxEvent> for Event {
    fn from(event: SandboxEvent) -> Self {
        Self::Sandbox(event)
    }
}
