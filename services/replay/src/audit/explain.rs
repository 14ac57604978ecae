//! The story of one sandbox, worker or decision: each step, who asked for it, and the event that caused it.

use std::collections::{HashMap, VecDeque};

use anyhow::{bail, ensure};
use sandfleet_events::executor::Decision;
use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Ending, Event, FeedItem, LogId, MoveReason, OperatorChange, Owner, PauseCause, PoolChange, PoolId,
    Reason, RegionChange, SandboxChange, SandboxEvent, SandboxKey, SandboxUid, Timestamp, Token, TokenId,
    WorkerChange, WorkerId,
};
use sandfleet_model::{Snapshot, seeded_token};
use serde::Serialize;

use super::Reader;

/// A longer story keeps its latest steps.
const MAX_STEPS: usize = 10_000;
/// How many events are remembered of each machine, and how many claims that may be preempting.
const RECENT_OF_MACHINE: usize = 16;
const RECENT_CLAIMS: usize = 16_384;
/// What makes a worker's saved sandboxes hibernate, and what says that it is over.
const EVICTING: &[&str] = &["WorkerDraining", "WorkerLost", "WorkerEpochRaised", "WorkerDeleting"];
const ENDING_EVICTION: &[&str] = &["WorkerUncordoned", "WorkerReady", "WorkerEpochObserved"];

pub enum Subject {
    Sandbox(SandboxKey),
    Worker(WorkerId),
    /// The log, if the id names it, and the index of the event.
    Decision(Option<LogId>, u64),
}

#[derive(Serialize)]
pub struct Step {
    #[serde(flatten)]
    pub event: FeedItem,
    pub who: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Box<Step>>,
}

#[derive(Clone)]
struct Logged {
    index: u64,
    at: Timestamp,
    event: Event,
}

pub struct Explainer {
    subject: Subject,
    steps: VecDeque<Step>,
    log: Option<LogId>,
    tokens: HashMap<TokenId, String>,
    of_machine: HashMap<WorkerId, VecDeque<Logged>>,
    /// The last change to each pool's settings, and the last claim that had to wait in it.
    of_pool: HashMap<PoolId, [Option<Logged>; 2]>,
    claims: VecDeque<(SandboxUid, Logged)>,
    /// The last change to the scheduler, if it paused placement.
    pause: Option<Logged>,
    /// Those that the decision names, once it has been met.
    decided_machines: Vec<WorkerId>,
    /// What is wrong with the question. It is no fault of the log.
    mistake: Option<anyhow::Error>,
}

fn is_routine(event: &Event) -> bool {
    matches!(event, Event::Worker(event) if matches!(event.change, WorkerChange::StopsSettled { .. }))
}

impl Explainer {
    pub fn new(subject: Subject) -> Self {
        Self {
            subject,
            steps: VecDeque::new(),
            log: None,
            tokens: HashMap::new(),
            of_machine: HashMap::new(),
            of_pool: HashMap::new(),
            claims: VecDeque::new(),
            pause: None,
            decided_machines: Vec::new(),
            mistake: None,
        }
    }

    pub fn finish(self) -> anyhow::Result<Vec<Step>> {
        self.mistake.map_or(Ok(()), Err)?;
        match self.subject {
            _ if !self.steps.is_empty() => Ok(self.steps.into()),
            Subject::Sandbox(key) => {
                bail!(
                    "the log has no event of sandbox {key}: check the id and --tenant, or its events were trimmed, or it came with a restore"
                )
            }
            Subject::Worker(id) => {
                bail!(
                    "the log has no event of worker {id}: check the id, or its events were trimmed, or it came with a restore"
                )
            }
            Subject::Decision(_, index) => {
                bail!("the log has no event {index}: check the id, or it was trimmed")
            }
        }
    }

    fn note_token(&mut self, token: &Token) {
        let name = token.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        // An agent asks for nothing, and there is one for every machine that has ever been.
        if token.worker.is_none() {
            self.tokens.insert(token.id.clone(), format!("{} token {}{name}", token.role, token.id));
        }
    }

    fn who(&self, event: &Event) -> String {
        match event.asked_by() {
            Some(id) if *id == TokenId::bus() => "a caller on the bus".to_owned(),
            Some(id) => self.tokens.get(id).cloned().unwrap_or_else(|| format!("token {id}")),
            None => decider(event).to_owned(),
        }
    }

    fn step(&self, Logged { index, at, event }: &Logged, cause: Option<&Logged>) -> Step {
        let cause = cause.map(|cause| Box::new(self.step(cause, None)));
        Step { event: FeedItem::new(*index, *at, event), who: self.who(event), cause }
    }

    fn last_of(&self, machine: &WorkerId, kinds: &[&str]) -> Option<&Logged> {
        self.of_machine.get(machine)?.iter().rev().find(|logged| kinds.contains(&logged.event.kind()))
    }

    fn cause_of(&self, event: &Event) -> Option<&Logged> {
        let kinds: &[&str] = match event {
            Event::Sandbox(event) => return self.cause_of_sandbox(event),
            Event::Pool(event) if matches!(event.change, PoolChange::ScaledOut { .. }) => {
                return self.of_pool.get(&event.pool)?.iter().flatten().max_by_key(|logged| logged.index);
            }
            Event::Pool(event) => match event.change {
                PoolChange::MachineBooted { .. } => &["PoolScaledOut"],
                PoolChange::ScaledIn { .. } => &["WorkerCordoned", "WorkerDraining", "PoolScaledOut"],
                PoolChange::Configured { .. }
                | PoolChange::RollStarted {}
                | PoolChange::ScaledOut { .. }
                | PoolChange::MachineAdopted { .. }
                | PoolChange::SuccessorChosen { .. }
                | PoolChange::MachineGone { .. }
                | PoolChange::GroupBackedOff { .. } => return None,
            },
            Event::Worker(event) => match event.change {
                WorkerChange::Registered { .. } => &["PoolScaledOut"],
                WorkerChange::Lost {} => &["WorkerNotReady"],
                WorkerChange::EpochObserved { .. } => &["WorkerEpochRaised"],
                WorkerChange::Retired {} => &["WorkerCordoned", "WorkerDraining", "PoolScaledOut"],
                WorkerChange::Deleted {} => &["WorkerDeleting"],
                WorkerChange::Described { .. }
                | WorkerChange::Ready {}
                | WorkerChange::NotReady {}
                | WorkerChange::Relabelled { .. }
                | WorkerChange::EpochRaised { .. }
                | WorkerChange::Cordoned { .. }
                | WorkerChange::Uncordoned { .. }
                | WorkerChange::Draining { .. }
                | WorkerChange::Tombstoned {}
                | WorkerChange::SetAside { .. }
                | WorkerChange::Reinstated {}
                | WorkerChange::WarmShared { .. }
                | WorkerChange::WarmCleared {}
                | WorkerChange::StrayFound { .. }
                | WorkerChange::StraySpared { .. }
                | WorkerChange::Unverified {}
                | WorkerChange::Verified {}
                | WorkerChange::StopsSettled { .. }
                | WorkerChange::Deleting { .. } => return None,
            },
            Event::Region(_) | Event::Operator(_) => return None,
        };
        self.last_of(event.machines().first()?, kinds)
    }

    fn cause_of_sandbox(&self, event: &SandboxEvent) -> Option<&Logged> {
        let of_worker = |kinds: &[&str]| self.last_of(event.worker.as_ref()?, kinds);
        match &event.change {
            SandboxChange::Waiting { .. } => self.pause.as_ref(),
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => self.cause_of_end(event, ending),
            SandboxChange::Paused { pause, .. } => {
                let pause = pause.as_ref()?;
                match pause.cause {
                    PauseCause::Preemption => self.claim_of(pause.preempted_by?),
                    PauseCause::Drain => of_worker(&["WorkerDraining"]),
                    PauseCause::Request | PauseCause::Deadline | PauseCause::Idle => None,
                }
            }
            SandboxChange::SaveStarted { save } => match save.for_move.as_ref()?.reason {
                MoveReason::Drain => of_worker(&["WorkerDraining"]),
                MoveReason::Roll | MoveReason::Consolidation => of_worker(&["WorkerCordoned"]),
                MoveReason::Request => None,
            },
            SandboxChange::Hibernated { .. } => {
                let last = of_worker(&[EVICTING, ENDING_EVICTION].concat())?;
                EVICTING.contains(&last.event.kind()).then_some(last)
            }
            SandboxChange::Claimed { .. }
            | SandboxChange::Bound { .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Started { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::Strained { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Requeued { .. } => None,
        }
    }

    fn claim_of(&self, wanted: SandboxUid) -> Option<&Logged> {
        self.claims.iter().rev().find(|(uid, _)| *uid == wanted).map(|(_, claim)| claim)
    }

    fn cause_of_end(&self, event: &SandboxEvent, ending: &Ending) -> Option<&Logged> {
        let kinds: &[&str] = match ending.reason {
            Reason::Preempted => return self.claim_of(ending.preempted_by?),
            Reason::WorkerRestarted => &["WorkerEpochRaised", "WorkerDeleting"],
            Reason::WorkerLost => &["WorkerLost"],
            Reason::WorkerDeleted => &["WorkerDeleting"],
            Reason::Drained => &["WorkerDraining"],
            _ => &[],
        };
        self.last_of(event.worker.as_ref()?, kinds)
    }

    fn is_part_of_story(&mut self, Logged { index, at, event }: &Logged) -> anyhow::Result<bool> {
        let is_restore = matches!(event, Event::Operator(event) if matches!(event.change, OperatorChange::Restored { .. }));
        Ok(match (&self.subject, event) {
            _ if is_restore && !self.steps.is_empty() => true,
            (Subject::Sandbox(key), _) => event.sandbox() == Some((&key.tenant, &key.id)),
            (Subject::Worker(id), Event::Sandbox(event)) => {
                let had_to_leave = matches!(
                    event.change,
                    SandboxChange::Crashed(_)
                        | SandboxChange::Departed { .. }
                        | SandboxChange::Hibernated { message: Some(_), .. }
                );
                had_to_leave && event.worker.as_ref() == Some(id)
            }
            (Subject::Worker(id), Event::Operator(event)) => {
                matches!(&event.change, OperatorChange::TokenCreated { token, .. } if token.worker.as_ref() == Some(id))
            }
            (Subject::Worker(id), Event::Region(_) | Event::Pool(_) | Event::Worker(_)) => {
                event.machines().contains(id)
            }
            (&Subject::Decision(log, wanted), _) if wanted == *index => {
                let own = self.log.unwrap_or(LogId::MIN);
                ensure!(
                    log.is_none_or(|log| log == own),
                    "that decision is of another log than this one, {own}"
                );
                ensure!(
                    Decision::of(own, *index, *at, event).is_some(),
                    "event {index} is a {}, and no decision",
                    event.kind()
                );
                self.decided_machines = event.machines().to_vec();
                let earlier =
                    self.decided_machines.iter().filter_map(|machine| self.of_machine.get(machine)).flatten();
                self.steps = earlier.map(|logged| self.step(logged, None)).collect();
                true
            }
            (Subject::Decision(..), _) => {
                event.machines().iter().any(|machine| self.decided_machines.contains(machine))
            }
        })
    }

    fn remember(&mut self, logged: Logged) {
        for machine in logged.event.machines() {
            let recent = self.of_machine.entry(machine.clone()).or_default();
            recent.drain(..recent.len().saturating_sub(RECENT_OF_MACHINE - 1));
            recent.push_back(logged.clone());
            if matches!(logged.event.kind(), "WorkerDeleted" | "PoolMachineGone") {
                self.of_machine.remove(machine);
            }
        }
        match &logged.event {
            Event::Region(change) => {
                if let RegionChange::LeaderElected { log, .. } = change {
                    self.log = Some(*log);
                } else if let RegionChange::TokenSeeded { digest } = change {
                    self.note_token(&seeded_token(*digest, logged.at));
                }
            }
            Event::Operator(event) => {
                if let OperatorChange::TokenCreated { token, .. } = &event.change {
                    self.note_token(token);
                } else if let OperatorChange::SchedulerConfigured { settings } = &event.change {
                    self.pause = settings.pause_placement.then_some(logged);
                }
            }
            Event::Pool(event) => {
                if let PoolChange::Configured { .. } | PoolChange::RollStarted {} = event.change {
                    self.of_pool.entry(event.pool.clone()).or_default()[0] = Some(logged.clone());
                }
            }
            Event::Sandbox(event) => {
                if let SandboxChange::Waiting { .. } = event.change {
                    self.of_pool.entry(event.pool.clone()).or_default()[1] = Some(logged.clone());
                } else if let SandboxChange::Claimed { .. } | SandboxChange::Woken { .. } = event.change {
                    self.claims.drain(..self.claims.len().saturating_sub(RECENT_CLAIMS - 1));
                    self.claims.push_back((event.uid, logged));
                }
            }
            Event::Worker(_) => {}
        }
    }
}

/// Who is behind an event that no token asked for.
fn decider(event: &Event) -> &'static str {
    const AGENT: &str = "its agent";
    const PLANNER: &str = "the planner";
    const SERVER: &str = "the server";
    match event {
        Event::Region(_) | Event::Operator(_) => SERVER,
        Event::Pool(event) if matches!(event.change, PoolChange::Configured { .. }) => SERVER,
        Event::Pool(_) => PLANNER,
        Event::Worker(event) => match event.change {
            WorkerChange::Cordoned { by: Owner::Planner, .. }
            | WorkerChange::Uncordoned { by: Owner::Planner, .. }
            | WorkerChange::Tombstoned {} => PLANNER,
            WorkerChange::Registered { .. }
            | WorkerChange::Described { .. }
            | WorkerChange::Ready {}
            | WorkerChange::EpochRaised { .. } => AGENT,
            WorkerChange::NotReady {}
            | WorkerChange::Lost {}
            | WorkerChange::Relabelled { .. }
            | WorkerChange::EpochObserved { .. }
            | WorkerChange::Cordoned { .. }
            | WorkerChange::Uncordoned { .. }
            | WorkerChange::Draining { .. }
            | WorkerChange::Retired {}
            | WorkerChange::SetAside { .. }
            | WorkerChange::Reinstated {}
            | WorkerChange::WarmShared { .. }
            | WorkerChange::WarmCleared {}
            | WorkerChange::StrayFound { .. }
            | WorkerChange::StraySpared { .. }
            | WorkerChange::Unverified {}
            | WorkerChange::Verified {}
            | WorkerChange::StopsSettled { .. }
            | WorkerChange::Deleting { .. }
            | WorkerChange::Deleted {} => SERVER,
        },
        Event::Sandbox(event) => match &event.change {
            SandboxChange::Waiting { .. } | SandboxChange::Bound { .. } => PLANNER,
            SandboxChange::SaveStarted { save } if save.for_move.is_some() => PLANNER,
            SandboxChange::Paused { pause: Some(pause), .. } if pause.cause == PauseCause::Preemption => {
                PLANNER
            }
            SandboxChange::Paused { pause: Some(pause), .. } if pause.cause == PauseCause::Idle => AGENT,
            SandboxChange::Started { .. }
            | SandboxChange::LeaseConfirmed { .. }
            | SandboxChange::Saved { .. }
            | SandboxChange::SaveFailed { .. }
            | SandboxChange::EgressConfirmed {}
            | SandboxChange::Requeued { .. } => AGENT,
            SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => match ending.reason {
                Reason::Preempted | Reason::NoCapacity => PLANNER,
                Reason::Exited | Reason::OutOfMemory | Reason::StartFailed => AGENT,
                _ => SERVER,
            },
            SandboxChange::Claimed { .. }
            | SandboxChange::Delayed { .. }
            | SandboxChange::Renewed { .. }
            | SandboxChange::Paused { .. }
            | SandboxChange::Resumed { .. }
            | SandboxChange::LeaseAdopted { .. }
            | SandboxChange::SaveStarted { .. }
            | SandboxChange::Hibernated { .. }
            | SandboxChange::Departed { .. }
            | SandboxChange::Woken { .. }
            | SandboxChange::EgressChanged { .. }
            | SandboxChange::Strained { .. } => SERVER,
        },
    }
}

impl Reader for Explainer {
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        let state = base.show();
        state.tokens.iter().for_each(|token| self.note_token(token));
        self.log = state.log;
        Ok(())
    }

    fn take(&mut self, frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        for (index, event) in (frame.first_index..).zip(frame.events).filter(|(_, event)| !is_routine(event))
        {
            let logged = Logged { index, at: frame.at, event };
            if self.is_part_of_story(&logged).map_err(|mistake| self.mistake = Some(mistake)) == Ok(true) {
                self.steps.drain(..self.steps.len().saturating_sub(MAX_STEPS - 1));
                self.steps.push_back(self.step(&logged, self.cause_of(&logged.event)));
            }
            self.remember(logged);
        }
        Ok(())
    }
}
