//! Which of the workers with room is given a claim.

use sandfleet_events::{Algorithm, Timestamp, WorkerUid};

use super::fit_tree::End;
use super::index::amounts;
use super::members::{By, Filter, Members};
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::notices::Reservation;

/// A worker that is held for long keeps this part of a machine free for other long leases.
const KEPT_FOR_LONG_LEASES: u32 = 10;

impl Members {
    /// `deadline` is when the claim's lease would end.
    pub(super) fn choose(
        &mut self,
        algorithm: Algorithm,
        claim: &SandboxRecord,
        filter: Filter<'_>,
        deadline: Timestamp,
        now: Timestamp,
    ) -> Option<WorkerUid> {
        let need = amounts(claim.spec.size());
        let chosen = match algorithm {
            Algorithm::Binpack => {
                self.find_among(filter, By::Room, End::First, claim, need).map(|member| member.uid)
            }
            Algorithm::Spread => {
                self.find_among(filter, By::Room, End::Last, claim, need).map(|member| member.uid)
            }
            _ => self.choose_by_lease(claim, filter, deadline, now),
        };
        // Each new lease on an outdated machine would hold its replacement up.
        chosen.or_else(|| {
            self.find_among(filter, By::RoomOfOutdated, End::First, claim, need).map(|member| member.uid)
        })
    }

    /// A machine is paid for up to its horizon, so a claim should move a horizon as little as it can.
    fn choose_by_lease(
        &mut self,
        claim: &SandboxRecord,
        filter: Filter<'_>,
        deadline: Timestamp,
        now: Timestamp,
    ) -> Option<WorkerUid> {
        let (ttl, need, mean) = (deadline.since(now), amounts(claim.spec.size()), self.mean_capacity());
        let with_margin = (
            need.0.saturating_add(mean.cpu_millis / KEPT_FOR_LONG_LEASES),
            need.1.saturating_add(mean.memory_mib / KEPT_FOR_LONG_LEASES),
        );
        let fullest = self.find_among(filter, By::Room, End::First, claim, need)?;
        let could_move = fullest.mobility.frees(&Reservation::of(claim, fullest.uid, deadline));
        let fullest = (fullest.uid, fullest.horizon());
        let mut find = |by, end, need| {
            self.find_among(filter, by, end, claim, need).map(|member| (member.uid, member.horizon()))
        };

        // A sandbox that can move holds no machine. It fills those that are held anyway, up to their margin.
        if could_move {
            let chosen = find(By::Horizon(now..=Timestamp::MAX), End::Last, with_margin)
                .or_else(|| find(By::Horizon(Timestamp::MIN..=Timestamp::MIN), End::First, need));
            return Some(chosen.unwrap_or(fullest).0);
        }
        let outlasting = By::Horizon(deadline..=deadline + ttl);
        let outlasting_by_far = By::Horizon(deadline + ttl..=Timestamp::MAX);
        let chosen = find(outlasting, End::First, need)
            .or_else(|| find(outlasting_by_far, End::First, with_margin))
            // Among like leases, filling one worker at a time lets the others empty.
            .or_else(|| (now + ttl / 2..deadline).contains(&fullest.1).then_some(fullest))
            .or_else(|| find(By::Horizon(now..=deadline), End::Last, need))
            .or_else(|| find(By::Horizon(Timestamp::MIN..=now), End::First, need));
        Some(chosen.unwrap_or(fullest).0)
    }
}
