//! Why a claim waits, and which claims could only wait in vain.

use sandfleet_events::{Ability, ApiError, PoolId};

use super::fit_tree::End;
use super::members::{By, Members};
use crate::keys::env::LOCKED_ENV;
use crate::records::sandbox::SandboxRecord;
use crate::settings::Settings;

/// Such as `can run images and give the network outbound`.
fn abilities_needed(claim: &SandboxRecord) -> Option<String> {
    let needs: Vec<_> = claim.needs().map(Ability::describe).collect();
    (!needs.is_empty()).then(|| format!("can {}", needs.join(" and ")))
}

/// Such as `matches the selector and can run images`.
fn demands(claim: &SandboxRecord) -> Vec<String> {
    let selector = (!claim.spec.selector.is_empty()).then(|| "matches the selector".to_owned());
    selector.into_iter().chain(abilities_needed(claim)).collect()
}

/// A group is taken to have every ability that its labels do not rule out.
pub(super) fn any_group_holds(pool: &PoolId, claim: &SandboxRecord, settings: &Settings) -> bool {
    let (pool, required) = (settings.pool(pool), claim.required_labels());
    pool.groups.values().any(|group| {
        pool.usable(group.capacity()).holds(claim.spec.size())
            && Ability::labels(Ability::ALL).overlaid_with(&group.labels).satisfy(&required)
    })
}

impl Members {
    /// In a pool without groups, any worker may yet join.
    pub(super) fn refuse_if_nothing_could_hold(
        &mut self,
        pool: &PoolId,
        claim: &SandboxRecord,
        settings: &Settings,
    ) -> Result<(), ApiError> {
        if settings.pool(pool).groups.is_empty()
            || any_group_holds(pool, claim, settings)
            || self.any_holds(By::CapacityOfAll, claim)
        {
            return Ok(());
        }
        let size = claim.spec.size();
        let able: String = claim.needs().map(|need| format!(" and {}", need.describe())).collect();
        let (matching, fix) = match claim.spec.selector.is_empty() {
            true => ("", "ask for less"),
            false => (" and match the selector", "ask for less, change the selector"),
        };
        Err(ApiError::invalid(format!(
            "no group or worker of pool {pool} could ever hold {size}{matching}{able}: {fix}, or add such a group"
        )))
    }

    pub(super) fn why_it_waits(
        &mut self,
        pool: &PoolId,
        claim: &SandboxRecord,
        settings: &Settings,
    ) -> String {
        if settings.scheduler.pause_placement {
            return "an operator has paused placement".to_owned();
        }
        if !settings.keys.can_start(claim) {
            return LOCKED_ENV.to_owned();
        }
        let why = self.why_no_worker_holds(pool, claim);
        if settings.pool(pool).groups.is_empty() {
            why
        } else {
            format!("{why} (see `sandfleet pool plan {pool}`)")
        }
    }

    fn why_no_worker_holds(&mut self, pool: &PoolId, claim: &SandboxRecord) -> String {
        let (size, mut demands) = (claim.spec.size(), demands(claim));
        let matching =
            if demands.is_empty() { String::new() } else { format!(" that {}", demands.join(" and ")) };
        if self.is_empty() {
            format!("pool {pool} has no workers")
        } else if !self.any_takes_claims() {
            format!(
                "no worker in pool {pool} is available: each is not ready, cordoned, draining or set aside"
            )
        } else if let Some(need) = claim.needs().find(|&need| !self.any_has(&Ability::labels([need]))) {
            format!("no available worker in pool {pool} can {}: {}", need.describe(), need.fix())
        } else if self.find(By::Capacity, End::First, claim, (0, 0)).is_none() {
            let has_memory = claim.memory_to_restore().is_some();
            let restores = if has_memory {
                "has the CPU, libraries and runtime of its memory"
            } else {
                "can restore files"
            };
            demands.extend(claim.saved.as_ref().map(|_| restores.to_owned()));
            demands.extend(claim.failed_starts.first().map(|_| "has not failed to start it".to_owned()));
            format!("no available worker in pool {pool} {}", demands.join(" and "))
        } else if !self.any_holds(By::Capacity, claim) {
            format!("no available worker in pool {pool}{matching} is large enough for {size}")
        } else {
            format!("every available worker in pool {pool}{matching} is too full for {size}")
        }
    }
}
