//! Saved sandboxes on their way back to a worker. They wait like claims, but whatever fails, they are not lost.

use std::time::Duration;

use sandfleet_events::{ApiError, Ending, OnDeadline, Reason, Resumption, SandboxChange, Saved, Timestamp};

use super::placer::{Placer, Step};
use crate::records::sandbox::{Receipt, SandboxRecord, ending};
use crate::rules::commands::requests::LeaseChange;
use crate::rules::leases::grant;
use crate::rules::outages::RENEWAL_WINDOW;

/// Nobody waits for a move's answer, so one that every worker has failed to restore is tried anew after this.
const MOVE_RETRY_DELAY: Duration = Duration::from_secs(10);

fn waits_until(resumption: &Resumption, step: &Step<'_>) -> Timestamp {
    resumption.since.max(step.settings.milestones.resumed_at) + step.settings.leases.max_wait
}

impl Placer {
    /// When a waiting sandbox is looked at again.
    pub(super) fn next_look(sandbox: &SandboxRecord, resumption: &Resumption, step: &Step<'_>) -> Timestamp {
        let lease_end = resumption.deadline.unwrap_or(Timestamp::MAX);
        // Nothing runs meanwhile, so a lease that has run out can be left time for its renewal.
        if lease_end <= step.now {
            return step.now + RENEWAL_WINDOW;
        }
        let retry_at =
            if sandbox.failed_starts.is_empty() { Timestamp::MAX } else { step.now + MOVE_RETRY_DELAY };
        let wait_end = if step.settings.scheduler.pause_placement {
            Timestamp::MAX
        } else {
            waits_until(resumption, step)
        };
        lease_end.min(wait_end).min(if resumption.is_move { retry_at } else { Timestamp::MAX })
    }

    /// For a sandbox that has reached its [`Self::next_look`].
    pub(super) fn reconsider_resume(
        &mut self,
        mut sandbox: Box<SandboxRecord>,
        resumption: Resumption,
        step: &mut Step<'_>,
    ) {
        let why = match sandbox.failed_starts.last() {
            Some(failure) => failure.message.clone(),
            None => self.members.why_it_waits(&self.pool, &sandbox, step.settings),
        };
        let has_lapsed = resumption.deadline.is_some_and(|deadline| deadline <= step.now);
        let is_in_grace = |deadline| step.outages.grace(Timestamp::MIN, deadline, step.now).is_some();
        if has_lapsed && resumption.is_move && resumption.deadline.is_some_and(is_in_grace) {
            return self.enqueue(sandbox, step);
        }
        let change = if has_lapsed && resumption.is_move && sandbox.spec.on_deadline == OnDeadline::End {
            let message = Some(format!("its lease ran out while it waited for a worker: {why}"));
            Ending { message, ..ending(Reason::Expired, step.now) }.into()
        } else if has_lapsed || !resumption.is_move || waits_until(&resumption, step) <= step.now {
            sandbox.back_to_hibernation(
                Some(format!("it could not be resumed: {why}")),
                step.settings,
                step.now,
            )
        } else {
            step.batch.record(sandbox.record(SandboxChange::Woken { resumption: Box::new(resumption) }));
            return self.place(sandbox, step);
        };
        step.batch.record(sandbox.record(change));
    }

    /// Whether a sandbox that a worker has handed back has had all the time that it may wait.
    pub(super) fn has_waited_enough(resumption: &Resumption, step: &Step<'_>) -> bool {
        waits_until(resumption, step) + RENEWAL_WINDOW <= step.now
    }

    /// The sandbox is out of the queue, and goes back unless it hibernates.
    pub(super) fn change_waiting(
        &mut self,
        mut sandbox: Box<SandboxRecord>,
        change: LeaseChange,
        step: &mut Step<'_>,
    ) -> Result<Receipt, ApiError> {
        let conflict =
            |fix| Err(ApiError::conflict(format!("sandbox {} waits for a worker: {fix}", sandbox.key)));
        let has_memory = sandbox.resumption().is_some_and(|resumption| resumption.keeps == Saved::Memory);
        let keeps_lease = sandbox.is_moving() || sandbox.spec.idle_pause_seconds.is_some();
        let decided = match change {
            LeaseChange::Pause { .. } => Ok(Some(sandbox.back_to_hibernation(None, step.settings, step.now))),
            LeaseChange::Renew(lease) if keeps_lease => Ok(Some(SandboxChange::Renewed {
                deadline: grant(lease, &self.pool, step.settings, step.now),
            })),
            LeaseChange::Renew(_) => conflict("wait until it is placed"),
            LeaseChange::Restart(_) if has_memory => {
                conflict("pause it, and then resume it without its memory")
            }
            LeaseChange::Resume(_) | LeaseChange::Wake(_) | LeaseChange::Restart(_) => Ok(None),
        };
        let answer = decided.map(|change| {
            let is_new = change.is_some();
            step.batch.events.extend(change.map(|change| sandbox.record(change).into()));
            sandbox.receipt(is_new)
        });
        if sandbox.is_unplaced() {
            self.enqueue(sandbox, step);
        }
        answer
    }
}
