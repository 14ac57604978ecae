//! Checks of time: when a sandbox may run, when it must be frozen and kept, and when it may be ended.

use std::time::Duration;

use sandfleet_agent::internal::Lease;
use sandfleet_events::{OnDeadline, Timestamp, Uid};
use sandfleet_model::RENEWAL_WINDOW;

use crate::state::clocks::Offset;
use crate::state::hosts::{GUEST_GRACE, Process, ProcessId};
use crate::state::rules::Rule;
use crate::tally::Sight;
use crate::world::World;

/// A lease that ends this soon after an outage may be kept too.
const RETURN: Duration = Duration::from_secs(5);
/// Timers and the agent's allowance for drift.
const SLACK: Duration = Duration::from_millis(500);

impl World {
    pub fn check_time(&mut self, server: usize, log_time: Offset) {
        let is_right = log_time.size() <= self.weather.skew;
        self.require(
            is_right,
            Rule::Leases,
            format_args!("server {server} would date leases by {log_time:?}"),
        );
    }

    /// Its deadline by the true time, at the latest. An agent counts a lease from when its order arrives.
    fn latest_end(&self, process: &Process) -> Timestamp {
        let delay = self.history.order_delays.get(&(process.allocation.uid.plain(), process.lease.version));
        process.lease.deadline + self.weather.skew + delay.copied().unwrap_or_default() + SLACK
    }

    /// `is_paused` is whether its lease is that of a pause. A sandbox that is frozen for a move has its own.
    fn kept_for(&self, process: &Process, is_paused: bool) -> Duration {
        let leases = &self.settings.leases;
        let pauses = process.allocation.on_deadline == OnDeadline::Pause && !is_paused;
        if pauses { leases.max_paused.max(leases.max_outage) } else { leases.max_outage }
    }

    /// With or without a server, and with or without its agent.
    pub fn check_within_lease(&mut self, id: ProcessId, is_frozen: bool) {
        let process = &self.processes.0[&id];
        let (end, kept_for) = (self.latest_end(process) + GUEST_GRACE, self.kept_for(process, false));
        let (now, deadline) = (self.now(), process.lease.deadline);
        self.require(
            is_frozen || now < end,
            Rule::Leases,
            format_args!("sandbox {} runs past its deadline, {deadline}", id.1),
        );
        self.require(
            now < end + kept_for,
            Rule::Leases,
            format_args!("sandbox {} is kept too long past {deadline}", id.1),
        );
    }

    pub fn check_freezing(&mut self, id: ProcessId, lease: Lease) {
        if lease.is_lapsed {
            let is_due = lease.deadline <= self.now() + self.weather.skew;
            self.require(is_due, Rule::Leases, format_args!("sandbox {} is frozen within {lease:?}", id.1));
            self.tally.count(Sight::SandboxFrozen);
        } else if self.processes.0.get(&id).is_some_and(|process| process.lease.is_lapsed) && !lease.is_paused
        {
            self.tally.count(Sight::SandboxThawed);
        }
    }

    /// Whether its agent or its guest may end it with no order.
    pub fn is_kept_long_enough(&self, process: &Process) -> bool {
        process.lease.deadline + self.kept_for(process, process.lease.is_paused)
            <= self.now() + self.weather.skew
    }

    /// A leader was at work at `awake_at`, and has committed all that it decided a second later.
    pub fn check_reaped(&mut self, awake_at: Timestamp) {
        let in_doubt =
            self.history.workers.values().any(|career| career.is_registered && career.is_unverified);
        if in_doubt || self.restores.has_lost && self.disk.view.held().token_count > 0 {
            return self.history.troubled_at = self.now();
        }
        let (skew, troubled_at) = (self.weather.skew, self.history.troubled_at);
        let is_reprieved = |deadline| {
            deadline <= troubled_at + RETURN + skew && awake_at < troubled_at + RENEWAL_WINDOW + SLACK
        };
        let is_overdue = |deadline: Timestamp| deadline + skew < awake_at && !is_reprieved(deadline);
        // A move can bring a sandbox whose lease has run out on the way.
        let mut unchanged = self.history.sandboxes.iter().filter(|(_, life)| life.changed_at < awake_at);
        let overdue = unchanged.find(|(_, life)| life.deadline().is_some_and(is_overdue));
        if let Some(&uid) = overdue.map(|(uid, _)| uid) {
            self.require(false, Rule::Leases, format_args!("the leader has not reaped sandbox {uid}"));
        }
    }

    /// The leader ends a living sandbox as expired. If nobody could have renewed it, it must first have had its minute.
    pub fn check_had_its_chance(
        &mut self,
        office: usize,
        uid: Uid,
        deadline: Timestamp,
        ended_at: Timestamp,
    ) {
        let skew = self.weather.skew;
        let outages = &self.offices[office].outages;
        let missed = outages.iter().find(|outage| {
            outage.start + skew < deadline
                && deadline + skew < outage.end
                && ended_at + skew + SLACK < outage.end + RENEWAL_WINDOW
        });
        let missed = missed.cloned();
        self.require(
            missed.is_none(),
            Rule::Survival,
            format_args!("sandbox {uid} was ended, though its lease ran out in the outage {missed:?}"),
        );
    }
}
