//! Events about the region as a whole, and about claims that it did not take.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};
use utoipa::ToSchema;

use crate::{ApiError, Digest, LogId, SandboxId, ServerId, TenantId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames, ToSchema)]
pub enum RegionChange {
    /// A server began to lead. `log` is chosen by the first leader, and tells this log from any other.
    LeaderElected { server: ServerId, term: u64, log: LogId },
    /// The first token, which has role `admin`.
    TokenSeeded { digest: Digest },
    /// A claim from the work queue, which has nobody to answer to, was not accepted.
    ClaimRefused { tenant: TenantId, sandbox: Option<SandboxId>, error: ApiError },
    /// A claim went on to another region. Until then, a repeat of it does too, so that it cannot run in both.
    ClaimSpilled { tenant: TenantId, sandbox: SandboxId, until: Timestamp, may_wait: bool, message: String },
    /// Sandboxes that ended before this time can no longer be read, and their ids are free.
    EndedSandboxesDropped { ended_before: Timestamp },
    /// Every decision up to this index is in the stream of decisions.
    DecisionsPublished { through: u64 },
    /// Every server and region that reads this log can read this revision, so its events may follow.
    RevisionRaised { revision: u32 },
}
