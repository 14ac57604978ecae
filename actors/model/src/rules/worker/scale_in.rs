//! What the Planner may ask of a worker. The Planner's view can be behind, so the Worker has the last word.

use sandfleet_events::{Owner, Reason, WorkerChange, WorkerState};

use super::step::Step;
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::notices::{Directive, Retirement};
use crate::rules::commands::output::WorkerTell;

impl Step<'_> {
    pub(super) fn obey(&mut self, directive: Directive) {
        let (by, is_active) = (Owner::Planner, self.worker.state == WorkerState::Active);
        match directive {
            _ if self.worker.deleting.is_some() => {}
            Directive::Cordon(_) | Directive::ScaleIn(_) if self.settings.scheduler.pause_placement => {}
            Directive::Cordon(reason) if is_active => {
                self.record(WorkerChange::Cordoned { by, reason: Some(reason) });
            }
            Directive::Uncordon(reason) if self.worker.cordoned_by == Some(by) => {
                self.record(WorkerChange::Uncordoned { by, reason: Some(reason) });
            }
            Directive::ScaleIn(reason) => {
                if is_active && self.is_lost_or_unheard() {
                    self.obey(Directive::Cordon(reason.clone()));
                }
                self.scale_in(reason);
            }
            Directive::Forget if self.worker.is_tombstoned || self.is_lost_or_unheard() => {
                self.record(WorkerChange::Deleting { reason: Reason::WorkerDeleted });
            }
            _ => {}
        }
    }

    /// A new leader may find any first part of these events in the log. The Planner records the `scale_in` itself.
    fn scale_in(&mut self, reason: String) {
        if !self.may_retire() {
            return;
        }
        if self.worker.cordoned_by == Some(Owner::Planner) {
            self.record(WorkerChange::Retired {});
        }
        if self.worker.state != WorkerState::Retired {
            return;
        }
        if !self.worker.is_tombstoned {
            self.record(WorkerChange::Tombstoned {});
        }
        let machine = self.worker.id.clone();
        self.tells.push(WorkerTell::Region(RegionCommand::Tombstoned(machine.clone())));
        self.tell_planner(PlannerCommand::Retired(Retirement {
            machine,
            uid: Some(self.worker.uid),
            reason,
        }));
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Encoding, ErrorCode};
    use serde_json::json;

    use super::*;
    use crate::rules::worker::given::Given;
    use crate::testing::{at, heartbeat};

    const NOTHING: [&str; 0] = [];

    fn direct(given: &mut Given, directive: fn(String) -> Directive) -> Vec<&'static str> {
        given.when(1, |step| step.obey(directive(String::new())))
    }

    #[test]
    fn work_that_came_just_before_the_cordon_blocks_the_scale_in() {
        let mut given = Given::ready_worker();
        given.bind(json!({}));
        assert_eq!(direct(&mut given, Directive::Cordon), ["WorkerCordoned"]);
        assert_eq!(direct(&mut given, Directive::ScaleIn), NOTHING);
    }

    #[test]
    fn only_a_cordoned_worker_whose_agent_runs_nothing_is_scaled_in_and_that_is_final() {
        let mut given = Given::ready_worker();
        let beat = |given: &mut Given, count: u32| {
            given.when(1, |step| step.hear(heartbeat(json!({"sandboxes": count})), Encoding::Json, at(1)))
        };
        assert_eq!(direct(&mut given, Directive::ScaleIn), NOTHING);
        direct(&mut given, Directive::Cordon);
        beat(&mut given, 1);
        assert_eq!(direct(&mut given, Directive::ScaleIn), NOTHING);
        beat(&mut given, 0);
        assert_eq!(direct(&mut given, Directive::ScaleIn), ["WorkerRetired", "WorkerTombstoned"]);
        assert_eq!(direct(&mut given, Directive::ScaleIn), NOTHING);
        assert_eq!(direct(&mut given, Directive::Uncordon), NOTHING);
        given.when(2, |step| assert_eq!(step.uncordon().unwrap_err().code, ErrorCode::Conflict));
    }

    #[test]
    fn an_operators_cordon_takes_the_place_of_the_planners() {
        let mut given = Given::ready_worker();
        direct(&mut given, Directive::Cordon);
        assert_eq!(given.when(1, |step| step.cordon()), ["WorkerCordoned"]);
        for directive in [Directive::Cordon, Directive::Uncordon, Directive::ScaleIn] {
            assert_eq!(direct(&mut given, directive), NOTHING);
        }
    }
}
