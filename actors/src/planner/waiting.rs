//! Why a claim waits, and which claims could only wait in vain.

use sandfleet_events::{Ability, ApiError};

use super::fit_tree::End;
use super::members::By;
use super::placement::Planner;
use crate::{SandboxRecord, Settings};

/// Such as `can run images and give the network outbound`.
fn abilities_needed(claim: &SandboxRecord) -> Option<String> {
    let needs: Vec<_> = claim.spec.needs().map(Ability::describe).collect();
    (!needs.is_empty()).then(|| format!("can {}", needs.join(" and ")))
}

/// Such as `matches the selector and can run images`.
fn demands(claim: &SandboxRecord) -> Vec<String> {
    let selector = (!claim.spec.selector.is_empty()).then(|| "matches the selector".to_owned());
    selector.into_iter().chain(abilities_needed(claim)).collect()
}

impl Planner {
    /// A group is taken to have every ability that its labels do not rule out.
    pub(super) fn any_group_holds(&self, claim: &SandboxRecord, settings: &Settings) -> bool {
        let (pool, required) = (settings.pool(&self.pool), claim.spec.required_labels());
        pool.groups.values().any(|group| {
            pool.usable(group.capacity()).holds(claim.spec.size())
                && Ability::labels(Ability::ALL).overlaid_with(&group.labels).satisfy(&required)
        })
    }

    /// In a pool without groups, any worker may yet join.
    pub(super) fn refuse_if_nothing_could_hold(
        &mut self,
        claim: &SandboxRecord,
        settings: &Settings,
    ) -> Result<(), ApiError> {
        if settings.pool(&self.pool).groups.is_empty()
            || self.any_group_holds(claim, settings)
            || self.members.any_holds(By::CapacityOfAll, claim)
        {
            return Ok(());
        }
        let (pool, size) = (&self.pool, claim.spec.size());
        let able: String = claim.spec.needs().map(|need| format!(" and {}", need.describe())).collect();
        let (matching, fix) = match claim.spec.selector.is_empty() {
            true => ("", "ask for less"),
            false => (" and match the selector", "ask for less, change the selector"),
        };
        Err(ApiError::invalid(format!(
            "no group or worker of pool {pool} could ever hold {size}{matching}{able}: {fix}, or add such a group"
        )))
    }

    pub(super) fn why_it_waits(&mut self, claim: &SandboxRecord, settings: &Settings) -> String {
        if settings.scheduler.pause_placement {
            return "an operator has paused placement".to_owned();
        }
        if !settings.keys.can_start(claim) {
            return crate::keys::LOCKED_ENV.to_owned();
        }
        let (why, pool) = (self.why_no_worker_holds(claim), &self.pool);
        if settings.pool(pool).groups.is_empty() {
            why
        } else {
            format!("{why} (see `sandfleet pool plan {pool}`)")
        }
    }

    fn why_no_worker_holds(&mut self, claim: &SandboxRecord) -> String {
        let (pool, size, mut demands) = (self.pool.clone(), claim.spec.size(), demands(claim));
        let matching =
            if demands.is_empty() { String::new() } else { format!(" that {}", demands.join(" and ")) };
        if self.members.is_empty() {
            format!("pool {pool} has no workers")
        } else if !self.members.any_takes_claims() {
            format!(
                "no worker in pool {pool} is available: each is not ready, cordoned, draining or set aside"
            )
        } else if let Some(need) =
            claim.spec.needs().find(|&need| !self.members.any_has(&Ability::labels([need])))
        {
            format!("no available worker in pool {pool} can {}: {}", need.describe(), need.fix())
        } else if self.members.find(By::Capacity, End::First, claim, (0, 0)).is_none() {
            demands.extend(claim.failed_starts.first().map(|_| "has not failed to start it".to_owned()));
            format!("no available worker in pool {pool} {}", demands.join(" and "))
        } else if !self.members.any_holds(By::Capacity, claim) {
            format!("no available worker in pool {pool}{matching} is large enough for {size}")
        } else {
            format!("every available worker in pool {pool}{matching} is too full for {size}")
        }
    }
}
