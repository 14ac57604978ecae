//! Invariant 11: a sandbox has one line of states, wherever it runs. And a saved one keeps its life and its lease.

use sandfleet_events::agent::RestoreOrder;
use sandfleet_events::{Reason, SandboxChange, SandboxEvent, Saved};

use crate::state::hosts::ProcessId;
use crate::state::rules::Rule;
use crate::tally::Sight;
use crate::world::World;

impl World {
    /// The process runs for a moment. Two copies, or one from an old checkpoint, cannot both have the newest state.
    pub fn take_step(&mut self, id @ (host, uid): ProcessId) {
        let Some(process) = self.processes.0.get(&id).filter(|process| !process.is_written_off) else {
            return;
        };
        let (age, newest) = (process.content.age, self.history.sandboxes[&uid].age);
        // A copy begins with the age of its origin.
        if age < newest && !self.goes_back_to_a_backup(id) {
            let rival =
                self.processes.living().find(|(other, it)| other.1 == uid && it.content.age == newest);
            let rival = rival.map_or("is gone".to_owned(), |(other, _)| format!("is on host {}", other.0));
            self.require(
                false,
                Rule::OnePlace,
                format_args!("sandbox {uid} runs on host {host} from age {age}, and age {newest} {rival}"),
            );
        }
        self.processes.0.entry(id).and_modify(|process| process.content.age = age.max(newest) + 1);
        self.history.sandboxes.entry(uid).and_modify(|life| life.age = age.max(newest) + 1);
    }

    /// With its log, a region has lost what it stored after the backup. A sandbox may then go back once, unless its
    /// newest state lives on a worker that the restored log knows, and has not given up.
    fn goes_back_to_a_backup(&mut self, id @ (_, uid): ProcessId) -> bool {
        let life = &self.history.sandboxes[&uid];
        let newer =
            self.processes.living().filter(|(other, it)| other.1 == uid && it.content.age == life.age);
        let newer: Vec<_> = newer.map(|(other, _)| other).collect();
        let is_heeded = |&(host, _): &ProcessId| {
            let worker = &self.hosts[host].id;
            let is_known = self
                .history
                .workers
                .get(worker)
                .is_some_and(|career| career.is_registered && !career.is_lost);
            is_known && life.stranded_on.as_ref() == Some(worker) && !self.is_given_up(worker)
        };
        if !life.may_go_back || newer.iter().any(is_heeded) {
            return false;
        }
        self.note(format_args!("sandbox {uid} goes back to an earlier state, on host {}", id.0));
        self.tally.count(Sight::WentBackToBackup);
        for other in newer {
            self.processes.0.entry(other).and_modify(|process| process.is_written_off = true);
        }
        self.history.sandboxes.entry(uid).and_modify(|life| life.may_go_back = false);
        true
    }

    pub fn check_restore_order(&mut self, (host, uid): ProcessId, order: &RestoreOrder) {
        let own = self.hosts[host].platform();
        let fits = self.hosts[host].saves == Some(Saved::Memory)
            && order.checkpoint.memory.as_ref().is_some_and(|saved| own.can_restore(saved));
        self.require(
            fits || order.keeps == Saved::Files,
            Rule::Binding,
            format_args!("host {host} is to restore memory of sandbox {uid} that it cannot"),
        );
        let life = &self.history.sandboxes[&uid];
        let may_lose_memory =
            order.is_copy || life.is_of_lost_log || self.wishes.restarted.contains(&life.key);
        self.require(
            order.keeps == Saved::Memory || may_lose_memory,
            Rule::NothingLost,
            format_args!("sandbox {uid} starts afresh, and nobody has asked for that"),
        );
    }

    /// Call it before the history has the event.
    pub fn check_saved_goes_on(&mut self, office: usize, event: &SandboxEvent) {
        let uid = event.uid.plain();
        let Some(life) = self.history.sandboxes.get(&uid).filter(|life| life.saving.is_saved) else { return };
        let promised = life.deadline_on_the_way();
        if let (&SandboxChange::Resumed { deadline }, Some(promised)) = (&event.change, promised) {
            self.tally.count(Sight::LeaseMoved);
            return self.require(
                deadline == promised,
                Rule::Leases,
                format_args!(
                    "sandbox {uid} left with a lease until {promised}, and goes on until {deadline}"
                ),
            );
        }
        let Some(ending) = event.change.ending() else { return };
        let deadline = promised.or(life.saving.hibernates_until).or(life.deadline());
        let is_due = deadline.is_some_and(|deadline| deadline <= self.now() + self.weather.skew);
        let (reason, is_released) = (ending.reason, self.wishes.released.contains(&life.key));
        let (is_justified, rule) = match reason {
            Reason::Expired => (is_due, Rule::Leases),
            Reason::Released => (is_released, Rule::Survival),
            _ => (false, Rule::Survival),
        };
        self.require(is_justified, rule, format_args!("sandbox {uid} was saved, and has ended as {reason}"));
        if let Some(deadline) = deadline.filter(|_| reason == Reason::Expired) {
            self.check_had_its_chance(office, uid, deadline, ending.ended_at);
        }
    }
}
