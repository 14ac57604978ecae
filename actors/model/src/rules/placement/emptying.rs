//! Moves the sandboxes off workers that drain, or that the plan wants empty, as fast as there is room for them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use sandfleet_events::{Labels, MoveReason, Platform, Resources, SaveFailureCause, Timestamp, WorkerUid};

use super::members::Member;
use super::moves::{Destination, LOOK_INTERVAL, running_as_claim};
use super::placer::{Placer, Step};
use crate::limits::MOVES_AT_ONCE;
use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::actors::WorkerCommand;
use crate::rules::commands::output::PlannerTell;

/// All that decides whether a sandbox has a destination, but for its platform.
#[derive(PartialEq, Eq, Hash)]
struct Search {
    size: Resources,
    labels: Labels,
    is_optional: bool,
    is_forced: bool,
}

/// The searches of one pass that found no worker. Each may have visited them all, and a pass frees no room.
type Failed = HashMap<Search, Vec<Platform>>;

impl Placer {
    pub(super) fn advance_moves(&mut self, step: &mut Step<'_>) {
        self.follow_prefetches(None, step);
        let draining = self.moves.draining.iter().map(|&worker| (worker, MoveReason::Drain));
        let planned = self.moves.emptying.iter().map(|(&worker, &reason)| (worker, reason));
        let planned = planned.filter(|(worker, _)| !self.moves.draining.contains(worker));
        let is_occupied = |&(worker, _): &(WorkerUid, MoveReason)| {
            self.members.get(worker).is_some_and(|member| member.reserved.slots > 0)
        };
        let sources: Vec<_> = draining.chain(planned).filter(is_occupied).collect();
        if !sources.is_empty() || !self.moves.by_sandbox.is_empty() {
            self.moves.look_by(step.now + LOOK_INTERVAL);
        }
        if step.settings.scheduler.pause_placement {
            return;
        }
        let mut leaving = HashMap::<_, usize>::new();
        self.moves.by_sandbox.values().for_each(|underway| *leaving.entry(underway.from).or_default() += 1);
        let mut failed = Failed::new();
        for (worker, reason) in sources {
            let may_begin = MOVES_AT_ONCE.saturating_sub(leaving.get(&worker).copied().unwrap_or(0));
            if may_begin > 0 {
                self.empty(worker, reason, may_begin, &mut failed, step);
            }
        }
    }

    fn empty(
        &mut self,
        worker: WorkerUid,
        reason: MoveReason,
        mut may_begin: usize,
        failed: &mut Failed,
        step: &mut Step<'_>,
    ) {
        // The plan's cordon comes first, or new claims would take the room that is freed.
        let is_closed =
            |member: &&Member| !member.availability.takes_claims || self.moves.draining.contains(&worker);
        let Some(member) =
            self.members.get(worker).filter(|member| member.availability.is_heard()).filter(is_closed)
        else {
            return;
        };
        let is_forced = member.availability.is_drain_urgent(step.now);
        // A draining Worker has its saved sandboxes hibernate itself.
        if !self.moves.draining.contains(&worker) {
            let saved = member.sandboxes().filter(|&uid| self.members.saved.contains(&(worker, uid)));
            step.tells.extend(saved.map(|uid| PlannerTell::Worker(worker, WorkerCommand::Hibernate(uid))));
        }
        for sandbox in self.next_to_move(member, reason, step) {
            if may_begin == 0 {
                return;
            }
            if is_ready(&sandbox, is_forced, step.now)
                && let Some(worker) =
                    self.destination_unless_failed(&sandbox, reason, is_forced, failed, step)
            {
                self.begin_move(&sandbox, Destination { worker, reason, is_forced }, None, step);
                may_begin -= 1;
            }
        }
    }

    /// The largest come first, since they are the hardest to find room for.
    fn next_to_move(&self, member: &Member, reason: MoveReason, step: &Step<'_>) -> Vec<Arc<SandboxRecord>> {
        let mut sandboxes: Vec<_> =
            member.sandboxes().filter_map(|uid| step.view.sandbox_by_uid(uid)).collect();
        // One that stays keeps the machine, so the others would move for nothing, also while it tries again.
        let has_failed =
            |sandbox: &Arc<SandboxRecord>| sandbox.save_state().is_some_and(|state| state.failures > 0);
        if reason == MoveReason::Consolidation && sandboxes.iter().any(has_failed) {
            sandboxes.retain(has_failed);
        }
        sandboxes.retain(|sandbox| !self.moves.by_sandbox.contains_key(&sandbox.uid));
        sandboxes.sort_by_key(|sandbox| Reverse((sandbox.spec.cpu_millis, sandbox.spec.memory_mib)));
        sandboxes
    }

    fn destination_unless_failed(
        &mut self,
        sandbox: &SandboxRecord,
        reason: MoveReason,
        is_forced: bool,
        failed: &mut Failed,
        step: &Step<'_>,
    ) -> Option<WorkerUid> {
        let platform = self.platform_of(sandbox)?;
        let search = Search {
            size: sandbox.spec.size(),
            labels: running_as_claim(sandbox).required_labels().into_owned(),
            is_optional: reason == MoveReason::Consolidation,
            is_forced,
        };
        let platforms = failed.entry(search).or_default();
        if platforms.contains(&platform) {
            return None;
        }
        let worker = self.destination(sandbox, reason, is_forced, step);
        platforms.extend(worker.is_none().then_some(platform));
        worker
    }

    /// None while the sandbox had better wait for a busy worker than go to one that it would have to leave again.
    fn destination(
        &mut self,
        sandbox: &SandboxRecord,
        reason: MoveReason,
        is_forced: bool,
        step: &Step<'_>,
    ) -> Option<WorkerUid> {
        let is_optional = reason == MoveReason::Consolidation;
        let is_wanted = |member: &Member| !is_optional || member.reserved.slots > 0;
        let has_time = |member: &Member| (member.incoming.slots as usize) < MOVES_AT_ONCE;
        let best = self.choose_destination(sandbox, &is_wanted, step)?;
        let chosen = match self.members.get(best).is_some_and(has_time) {
            true => best,
            false => {
                self.choose_destination(sandbox, &|member| is_wanted(member) && has_time(member), step)?
            }
        };
        let is_outdated = |worker| self.members.outdated.contains(&worker);
        (!is_outdated(chosen) || is_forced || !is_optional && is_outdated(best)).then_some(chosen)
    }
}

fn is_ready(sandbox: &SandboxRecord, is_forced: bool, now: Timestamp) -> bool {
    let must_wait = sandbox.save_failure().is_some_and(|failure| {
        now < failure.retry_at
            && !(is_forced && failure.cause == SaveFailureCause::Busy)
            && failure.cause != SaveFailureCause::Quota
    });
    !must_wait
        && sandbox.deadline().is_some_and(|deadline| now < deadline)
        && sandbox.obstacle_to_move().is_none()
}
