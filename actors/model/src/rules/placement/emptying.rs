//! Moves the sandboxes off workers that drain, or that the plan wants empty, as fast as there is room for them.

use std::time::Duration;

use sandfleet_events::{MoveReason, SaveFailureCause, WorkerUid};

use super::members::Member;
use super::moves::{Destination, LOOK_INTERVAL};
use super::placer::{Placer, Step};

/// Moves from one worker, and to one, at a time. More would only make each stand still for longer.
const MOVES_AT_ONCE: usize = 4;
/// With a drain's deadline this near, a move waits no longer for a sandbox's connections to close.
const URGENT_WITHIN: Duration = Duration::from_mins(3);

impl Placer {
    pub(super) fn advance_moves(&mut self, step: &mut Step<'_>) {
        self.follow_prefetches(None, step);
        let draining = self.moves.draining.iter().map(|&worker| (worker, MoveReason::Drain));
        let planned = self.moves.emptying.iter().map(|(&worker, &reason)| (worker, reason));
        let is_occupied = |&(worker, _): &(WorkerUid, MoveReason)| {
            self.members.get(worker).is_some_and(|member| member.reserved.slots > 0)
        };
        let sources: Vec<_> = draining.chain(planned).filter(is_occupied).collect();
        if !sources.is_empty() || !self.moves.by_sandbox.is_empty() {
            self.moves.look_by(step.now + LOOK_INTERVAL);
        }
        if !step.settings.scheduler.pause_placement {
            sources.into_iter().for_each(|(worker, reason)| self.empty(worker, reason, step));
        }
    }

    fn empty(&mut self, worker: WorkerUid, reason: MoveReason, step: &mut Step<'_>) {
        let Some(member) = self.members.get(worker).filter(|member| member.availability.is_heard()) else {
            return;
        };
        let is_forced = member.availability.is_agent_stopping()
            || member
                .availability
                .drain_deadline
                .is_some_and(|deadline| deadline <= step.now + URGENT_WITHIN);
        let mut underway = self.moves.by_sandbox.values().filter(|underway| underway.from == worker).count();
        for uid in member.sandboxes().collect::<Vec<_>>() {
            if underway >= MOVES_AT_ONCE {
                return;
            }
            let Some(sandbox) = step.view.sandbox_by_uid(uid) else { continue };
            let must_wait = sandbox.save_failure().is_some_and(|failure| {
                step.now < failure.retry_at
                    && !(is_forced && failure.cause == SaveFailureCause::Busy)
                    && failure.cause != SaveFailureCause::Quota
            });
            let has_expired = sandbox.deadline().is_none_or(|deadline| deadline <= step.now);
            if must_wait
                || has_expired
                || sandbox.obstacle_to_move().is_some()
                || self.moves.by_sandbox.contains_key(&uid)
            {
                continue;
            }
            let has_time = |member: &Member| (member.incoming.slots as usize) < MOVES_AT_ONCE;
            if let Some(worker) = self.choose_destination(&sandbox, &has_time, step) {
                self.begin_move(&sandbox, Destination { worker, reason, is_forced }, None, step);
                underway += 1;
            }
        }
    }
}
