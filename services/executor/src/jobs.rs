//! What each goal still needs, given what the provider lists. There is no I/O here.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use sandfleet_bus::internal::Backoff;
use sandfleet_events::executor::{Inventory, Machine, MachineState};
use sandfleet_events::{Creation, GroupId, WorkerId};
use tokio::time::Instant;

use crate::control_plane::Goal;
use crate::provider::Refusal;

/// After these the machine is reported as failed, and the planner tries another group.
const CREATE_ATTEMPTS: u32 = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
/// A provider's list may be this far behind what it has done.
const LIST_LAG: Duration = Duration::from_mins(1);
/// A failure that no `scale_in` follows is reported for this long.
const KEEP_FAILED: Duration = Duration::from_hours(1);
const DELETIONS_REMEMBERED: usize = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Task {
    Create(Creation),
    Delete(Machine),
}

#[derive(Default)]
pub(crate) struct Jobs {
    by_machine: BTreeMap<WorkerId, Job>,
    /// Machines that have had a `scale_in`, each with the time at which it was last deleted.
    scaled_in: HashMap<WorkerId, Option<Instant>>,
    scaled_in_oldest_first: VecDeque<WorkerId>,
}

struct Job {
    stage: Stage,
    /// Set once a creation has been tried, after which the machine may exist without being listed.
    tried_in: Option<GroupId>,
    attempts: u32,
    backoff: Backoff,
    /// When to act next, or to forget the job.
    due: Instant,
    is_running: bool,
}

enum Stage {
    ToCreate(Creation),
    /// The list has yet to show the machine.
    Created,
    /// As it is reported.
    Failed(Machine),
    ToDelete,
}

impl Job {
    fn is_open(&self) -> bool {
        matches!(self.stage, Stage::ToCreate(_) | Stage::ToDelete)
    }

    fn is_due(&self, now: Instant) -> bool {
        !self.is_running && self.due <= now
    }

    fn give_up(&mut self, Creation { id, group, .. }: Creation, why: Option<&Refusal>, now: Instant) {
        let reason = why.map(Refusal::to_string).unwrap_or_default();
        self.stage = Stage::Failed(Machine::failed(id, group, &reason));
        self.due = now + KEEP_FAILED;
    }
}

impl Jobs {
    /// A deletion overtakes a creation, whichever comes first.
    pub fn add(&mut self, goal: Goal, now: Instant) {
        let new = |stage| Job {
            stage,
            tried_in: None,
            attempts: 0,
            backoff: Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY),
            due: now,
            is_running: false,
        };
        match goal {
            Goal::Create(machine) if self.scaled_in.contains_key(&machine.id) => {}
            Goal::Create(machine) => {
                self.by_machine.entry(machine.id.clone()).or_insert_with(|| new(Stage::ToCreate(machine)));
            }
            Goal::Delete(id)
                if self.scaled_in.get(&id).is_some_and(|at| at.is_some_and(|at| now < at + LIST_LAG)) => {}
            Goal::Delete(id) => {
                let job = self.by_machine.entry(id.clone()).or_insert_with(|| new(Stage::ToDelete));
                if !matches!(std::mem::replace(&mut job.stage, Stage::ToDelete), Stage::ToDelete) {
                    job.attempts = 0;
                    job.backoff.reset();
                    job.due = now;
                }
                self.remember_scale_in(id);
            }
            Goal::Withdraw(id) => {
                if self.by_machine.get(&id).is_some_and(|job| matches!(job.stage, Stage::ToCreate(_))) {
                    self.by_machine.remove(&id);
                }
            }
        }
    }

    fn remember_scale_in(&mut self, id: WorkerId) {
        if self.scaled_in.insert(id.clone(), None).is_none() {
            self.scaled_in_oldest_first.push_back(id);
        }
        if self.scaled_in.len() > DELETIONS_REMEMBERED
            && let Some(oldest) = self.scaled_in_oldest_first.pop_front()
        {
            self.scaled_in.remove(&oldest);
        }
    }

    pub fn is_open(&self, machine: &WorkerId) -> bool {
        self.by_machine.get(machine).is_some_and(Job::is_open)
    }

    pub fn any_is_due(&self, now: Instant) -> bool {
        self.by_machine.values().any(|job| job.is_due(now))
    }

    /// Drops the jobs that `listed` shows to be done, and gives at most `room` tasks for the others.
    pub fn start_due(&mut self, listed: &[Machine], room: usize, now: Instant) -> Vec<Task> {
        let listed: HashMap<_, _> = listed.iter().map(|machine| (&machine.id, machine)).collect();
        let mut tasks = Vec::new();
        self.by_machine.retain(|id, job| {
            let task = match (&job.stage, listed.get(id)) {
                _ if job.is_running => return true,
                (Stage::ToCreate(_) | Stage::Created | Stage::Failed(_), Some(_)) => return false,
                (Stage::Created | Stage::Failed(_), None) => return now < job.due,
                (Stage::ToCreate(machine), None) => Task::Create(machine.clone()),
                (Stage::ToDelete, Some(&machine)) => Task::Delete(machine.clone()),
                (Stage::ToDelete, None) => match job.tried_in.clone() {
                    Some(group) => Task::Delete(Machine::new(id.clone(), group, MachineState::Booting)),
                    None => return false,
                },
            };
            if job.is_due(now) && tasks.len() < room {
                job.is_running = true;
                job.tried_in =
                    if let Task::Create(machine) = &task { Some(machine.group.clone()) } else { None };
                tasks.push(task);
            }
            true
        });
        tasks
    }

    pub fn finish(&mut self, task: &Task, outcome: anyhow::Result<()>, now: Instant) {
        let (id, verb) = match task {
            Task::Create(machine) => (&machine.id, "create"),
            Task::Delete(machine) => (&machine.id, "delete"),
        };
        match &outcome {
            Ok(()) => tracing::info!("{verb}d machine {id}"),
            Err(error) => tracing::warn!("cannot {verb} machine {id}: {error:#}"),
        }
        let refusal = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref::<Refusal>);
        let is_sold_out = matches!(refusal, Some(Refusal::SoldOut(_)));
        if is_sold_out && let Task::Create(machine) = task {
            self.give_up_untried(&machine.group, refusal, now);
        }
        let Some(job) = self.by_machine.get_mut(id) else { return };
        job.is_running = false;
        match (task, &job.stage, &outcome) {
            (Task::Create(_), Stage::ToDelete, _) => {}
            (Task::Create(_), _, Ok(())) => {
                job.stage = Stage::Created;
                job.due = now + LIST_LAG;
            }
            (_, _, Err(_)) if matches!(refusal, Some(Refusal::Throttled(_))) => {
                job.due = now + job.backoff.next_delay();
            }
            (Task::Create(machine), _, Err(_)) if is_sold_out || job.attempts + 1 == CREATE_ATTEMPTS => {
                job.give_up(machine.clone(), refusal, now);
            }
            (Task::Delete(_), _, Ok(())) => {
                self.by_machine.remove(id);
                self.scaled_in.entry(id.clone()).and_modify(|deleted_at| *deleted_at = Some(now));
            }
            (_, _, Err(_)) => {
                job.due = now + job.backoff.next_delay();
                job.attempts = job.attempts.saturating_add(1);
            }
        }
    }

    /// The rest of a large order would hear the same, and keep other groups' machines waiting meanwhile.
    fn give_up_untried(&mut self, group: &GroupId, why: Option<&Refusal>, now: Instant) {
        for job in self.by_machine.values_mut().filter(|job| job.tried_in.is_none()) {
            if let Stage::ToCreate(machine) = &job.stage
                && machine.group == *group
            {
                job.give_up(machine.clone(), why, now);
            }
        }
    }

    /// What the provider lists, and what it has been asked for and does not list.
    pub fn inventory(&self, listed: Vec<Machine>) -> Inventory {
        let unlisted = self.by_machine.iter().filter_map(|(id, job)| {
            let group = match &job.stage {
                Stage::Failed(machine) => return Some(machine.clone()),
                Stage::ToCreate(machine) => &machine.group,
                Stage::Created | Stage::ToDelete => job.tried_in.as_ref()?,
            };
            Some(Machine::new(id.clone(), group.clone(), MachineState::Booting))
        });
        let machines: BTreeMap<_, _> =
            unlisted.chain(listed).map(|machine| (machine.id.clone(), machine)).collect();
        Inventory::new(machines.into_values().collect())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use sandfleet_events::Fields;

    use super::*;

    fn creation() -> Creation {
        let (capacity, labels) = Default::default();
        Fields::<Creation> { id: "m".parse().unwrap(), group: "g".parse().unwrap(), capacity, labels }.into()
    }

    fn machine(state: MachineState) -> Machine {
        Machine::new(creation().id, creation().group, state)
    }

    fn given(goals: impl IntoIterator<Item = Goal>) -> (Jobs, Instant) {
        let mut jobs = Jobs::default();
        let now = Instant::now();
        goals.into_iter().for_each(|goal| jobs.add(goal, now));
        (jobs, now)
    }

    #[test]
    fn a_creation_that_was_overtaken_or_is_done_already_runs_nothing() {
        let create = Goal::Create(creation());
        let delete = Goal::Delete(creation().id);
        for (goals, listed) in [
            ([create.clone(), delete.clone()], vec![]),
            ([delete, create.clone()], vec![]),
            ([create.clone(), Goal::Withdraw(creation().id)], vec![]),
            ([create.clone(), create], vec![machine(MachineState::Running)]),
        ] {
            let (mut jobs, now) = given(goals);
            assert_eq!(jobs.start_due(&listed, 9, now), []);
            assert!(!jobs.is_open(&creation().id));
        }
    }

    #[test]
    fn a_deletion_waits_for_a_creation_under_way_and_runs_though_the_list_is_behind() {
        let (mut jobs, now) = given([Goal::Create(creation())]);
        let tasks = jobs.start_due(&[], 9, now);
        jobs.add(Goal::Delete(creation().id), now);
        assert_eq!(jobs.start_due(&[], 9, now), []);
        jobs.finish(&tasks[0], Ok(()), now);
        assert_eq!(jobs.start_due(&[], 9, now), [Task::Delete(machine(MachineState::Booting))]);
    }

    #[test]
    fn a_sold_out_group_is_reported_at_once_with_all_its_untried_machines_and_no_others() {
        let of = |id: &str, group: &str| {
            let (id, group) = (id.parse().unwrap(), group.parse().unwrap());
            Goal::Create(Fields::<Creation> { id, group, ..creation().into() }.into())
        };
        let (mut jobs, now) = given([of("a", "g"), of("b", "g"), of("c", "g"), of("d", "other")]);
        let tasks = jobs.start_due(&[], 2, now);
        jobs.finish(&tasks[0], Err(anyhow!(Refusal::SoldOut("none\nleft".into())).context("hidden")), now);
        let machines = jobs.inventory(vec![]).machines;
        let reasons: Vec<_> = machines.iter().map(|machine| machine.reason.as_deref()).collect();
        assert_eq!(reasons, [Some("sold out: none left"), None, Some("sold out: none left"), None]);
    }

    #[test]
    fn throttling_never_fails_a_machine() {
        let (mut jobs, mut now) = given([Goal::Create(creation())]);
        for _ in 0..2 * CREATE_ATTEMPTS {
            let tasks = jobs.start_due(&[], 9, now);
            jobs.finish(&tasks[0], Err(Refusal::Throttled(String::new()).into()), now);
            assert_eq!(jobs.start_due(&[], 9, now), []);
            now += MAX_RETRY_DELAY;
        }
        assert_eq!(jobs.inventory(vec![]).machines, [machine(MachineState::Booting)]);
    }

    /// The seconds between tries, if every try fails.
    fn gaps(jobs: &mut Jobs, listed: &[Machine], start: Instant) -> Vec<u64> {
        let tries_at = |&second: &u64| {
            let now = start + Duration::from_secs(second);
            jobs.start_due(listed, 9, now)
                .pop()
                .map(|task| jobs.finish(&task, Err(anyhow!("no")), now))
                .is_some()
        };
        let tries: Vec<_> = (0..40).filter(tries_at).collect();
        tries.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    /// Jitter takes up to half off each delay.
    fn doubles(gaps: &[u64]) -> bool {
        gaps.iter().enumerate().all(|(number, gap)| ((1 << number) / 2..=1 << number).contains(gap))
    }

    #[test]
    fn a_creation_backs_off_and_is_then_reported_as_failed_while_a_deletion_goes_on() {
        let (mut jobs, now) = given([Goal::Create(creation())]);
        assert_eq!(jobs.inventory(vec![]).machines, [machine(MachineState::Booting)]);
        let of_creation = gaps(&mut jobs, &[], now);
        assert!(of_creation.len() == 3 && doubles(&of_creation), "{of_creation:?}");
        assert_eq!(jobs.inventory(vec![]).machines, [machine(MachineState::Failed)]);
        let (mut jobs, now) = given([Goal::Delete(creation().id)]);
        let of_deletion = gaps(&mut jobs, &[machine(MachineState::Running)], now);
        assert!(of_deletion.len() >= 5 && doubles(&of_deletion), "{of_deletion:?}");
    }
}
