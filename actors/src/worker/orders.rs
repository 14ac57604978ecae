//! Orders follow from the state, and are sent again until a report echoes their version.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::{Order, Report, ReportedState, Reports};
use sandfleet_events::{SandboxChange, SandboxEvent, Timestamp, Uid, WorkerChange};

use super::Liveness;
use super::state::Motion;
use super::step::{Memory, Step, Tell};
use crate::sandbox::SandboxCommand;
use crate::{SandboxRecord, Settings};

const FIRST_RESEND: Duration = Duration::from_millis(500);
const LATER_RESEND: Duration = Duration::from_secs(2);
/// Bounds a round of resending. The rest get their turn as these are confirmed.
const MAX_RESENT: usize = 4096;
/// This long after a lease and `max_outage`, the agent has ended the sandbox alone, and `stop` is not sent again.
const STOP_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(super) struct Resending {
    pub due: Option<Timestamp>,
    /// What was unconfirmed at the last round. Only that is old enough to send again.
    overdue: BTreeSet<(Uid, u64)>,
}

impl Memory {
    /// An agent limits memory by `memory_max_mib` if the order has it.
    pub(super) fn prepare_start(&mut self, sandbox: &SandboxRecord, settings: &Settings) {
        let mut spec = Arc::clone(&sandbox.spec);
        if !spec.env.is_empty() {
            // With no `start`, its agent says whether an earlier leader's has come. If not, it has vanished.
            let Some(values) = settings.keys.env_of(sandbox) else {
                return tracing::warn!("sandbox {} is not started: {}", sandbox.key, crate::keys::LOCKED_ENV);
            };
            Arc::make_mut(&mut spec).env = values;
        }
        if spec.memory_max_mib.is_some() && !settings.scheduler.memory_oversubscription {
            Arc::make_mut(&mut spec).memory_max_mib = None;
        }
        self.starting.insert(sandbox.uid, (spec, sandbox.request_id.clone(), sandbox.created_at));
    }
}

impl Step<'_> {
    pub(super) fn order_what_follows_from(&mut self, event: &SandboxEvent) {
        let calls_for_order = match event.change {
            SandboxChange::Bound { .. } | SandboxChange::Delayed { .. } | SandboxChange::Renewed { .. } => {
                true
            }
            SandboxChange::LeaseConfirmed { .. } | SandboxChange::Strained { .. } => false,
            ref change => {
                self.memory.starting.remove(&event.uid);
                !matches!(change, SandboxChange::Started { deadline: None, .. })
            }
        };
        if calls_for_order {
            self.send_order(event.uid);
        }
    }

    /// Sends what the agent should be doing about this sandbox, if anything.
    pub(super) fn send_order(&mut self, uid: Uid) {
        let hold = self.worker.bindings.get(&uid).filter(|hold| hold.epoch == self.worker.epoch);
        let order = match (hold, self.memory.starting.get(&uid), self.worker.stopping.get(&uid)) {
            (Some(hold), Some((spec, request_id, created_at)), _) => {
                let mut tenancy = self.settings.hints.tenancy_of(&hold.key.tenant);
                tenancy.created_at = Some(*created_at);
                Order::start(hold.target(uid), Arc::clone(spec), request_id.clone(), tenancy)
            }
            (Some(hold), None, _) => match hold.motion {
                Motion::Free => Order::Renew(hold.target(uid)),
                Motion::Paused => Order::Pause(hold.target(uid)),
                Motion::Resuming => Order::Resume(hold.target(uid)),
            },
            (None, _, Some(target)) => Order::Stop(target.clone()),
            (None, _, None) => return,
        };
        self.order(order);
        self.memory.resending.due.get_or_insert(self.now + FIRST_RESEND);
    }

    pub(super) fn unconfirmed(&self) -> impl Iterator<Item = (Uid, u64)> {
        let holds = self.worker.bindings.iter().filter(|(_, hold)| hold.confirmed < Some(hold.ordered));
        let stops = self.worker.stopping.values().map(|target| (target.uid, target.version));
        holds.map(|(&uid, hold)| (uid, hold.ordered)).chain(stops)
    }

    /// The last leader may have sent none of what is unconfirmed.
    pub(super) fn resume_orders(&mut self) {
        self.memory.resending = Resending { due: Some(self.now), overdue: self.unconfirmed().collect() };
    }

    pub(super) fn resend_when_due(&mut self) {
        if self.memory.resending.due.is_none_or(|due| due > self.now) {
            return;
        }
        let timeout = self.settings.leases.max_outage + STOP_TIMEOUT;
        let lapsed = self.worker.stopping.values().filter(|target| target.deadline + timeout <= self.now);
        self.settle_stops(lapsed.map(|target| target.uid).take(MAX_RESENT).collect());

        let unconfirmed: BTreeSet<_> = self.unconfirmed().collect();
        let overdue: Vec<_> =
            unconfirmed.intersection(&self.memory.resending.overdue).take(MAX_RESENT).copied().collect();
        if self.worker.liveness == Liveness::Ready && !self.worker.is_unverified {
            for &(uid, _) in &overdue {
                self.send_order(uid);
            }
        }
        let pause = if overdue.is_empty() { FIRST_RESEND } else { LATER_RESEND };
        self.memory.resending =
            Resending { due: (!unconfirmed.is_empty()).then(|| self.now + pause), overdue: unconfirmed };
    }

    pub(super) fn settle_stops(&mut self, uids: Vec<Uid>) {
        for uids in uids.chunks(MAX_RESENT) {
            self.record(WorkerChange::StopsSettled { uids: uids.to_vec() });
        }
    }

    pub(super) fn read_reports(&mut self, message: Reports) {
        if self.worker.agent.as_ref().is_none_or(|agent| agent.instance != message.instance) {
            return self
                .note_dropped("reports", format_args!("instance {} is not its agent", message.instance));
        }
        if message.epoch != self.worker.epoch {
            let epoch = self.worker.epoch;
            return self
                .note_dropped("reports", format_args!("they are from epoch {}, not {epoch}", message.epoch));
        }
        if !message.reports.is_empty() {
            self.memory.unanswered_since = None;
        }
        let mut stopped = Vec::new();
        for report in message.reports {
            let Report { uid, state, .. } = report;
            if self.worker.bindings.contains_key(&uid) {
                self.tells.push(Tell::Sandbox(uid, SandboxCommand::Report(report)));
            } else if !self.worker.stopping.contains_key(&uid) && !self.worker.spared.contains_key(&uid) {
                // An exit that is reported twice is in order. A sandbox that runs unknown is not.
                if matches!(state, ReportedState::Running | ReportedState::Paused) {
                    self.note_dropped("reports", format_args!("sandbox {} is not bound to it", report.id));
                }
            } else if matches!(state, ReportedState::Exited | ReportedState::Failed) {
                stopped.push(uid);
            }
        }
        self.settle_stops(stopped);
        if let Some(roster) = message.roster {
            self.read_roster(roster);
        }
    }
}
