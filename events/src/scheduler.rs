//! The scheduler's configuration.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Class;
use crate::words::words;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SchedulerSettings {
    /// How a claim's worker is chosen.
    pub algorithm: Algorithm,
    /// Place sandboxes by `memory_mib`, and limit those that start from now on by `memory_max_mib`. If many
    /// use that much, the machine's kernel kills some.
    pub memory_oversubscription: bool,
    /// Refuse new claims with 403, unless an admin sends them over HTTP.
    pub reject_claims: bool,
    /// Claims queue, and no machine is added or removed. Renewals, releases and reaping go on. Once this is
    /// lifted, each claim has a whole `max_wait` again.
    pub pause_placement: bool,
    pub preemption: Preemption,
}

/// Whether claims of each class may end sandboxes whose priority is lower by 10 or more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Preemption {
    /// Claims of class `service` may preempt.
    pub service: bool,
    /// Claims of class `batch` may preempt.
    pub batch: bool,
}

impl Preemption {
    pub fn allows(self, class: Class) -> bool {
        match class {
            Class::Service => self.service,
            Class::Batch => self.batch,
            Class::Unknown => false,
        }
    }
}

words! {
    #[derive(Default)]
    Algorithm {
        /// Leases that end together share a worker.
        #[default]
        Lease,
        /// The worker with the least free CPU that holds the claim.
        Binpack,
        /// The worker with the most.
        Spread,
    }
}
