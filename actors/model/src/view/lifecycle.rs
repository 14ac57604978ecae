//! Which step of a sandbox's life an event is, as E2B's API tells them. A move is none.

use sandfleet_events::{Event, LifecycleEvent, LifecycleStep, OperatorChange, SandboxChange, SandboxState};

use super::View;
use crate::records::sandbox::SandboxRecord;

/// Whether a sandbox makes the step, judged by its record before the event.
type Condition = fn(&SandboxRecord) -> bool;

fn step_of(change: &SandboxChange) -> Option<(LifecycleStep, Condition)> {
    let (step, condition): (_, Condition) = match change {
        SandboxChange::Started { .. } => (LifecycleStep::Created, |sandbox| !sandbox.has_left_a_worker()),
        &SandboxChange::Renewed { deadline } => {
            (LifecycleStep::Updated { deadline: Some(deadline) }, |_| true)
        }
        SandboxChange::EgressChanged { .. } => (LifecycleStep::Updated { deadline: None }, |_| true),
        SandboxChange::Paused { .. } => {
            (LifecycleStep::Paused, |sandbox| sandbox.state() != SandboxState::Paused)
        }
        SandboxChange::Resumed { .. } => (LifecycleStep::Resumed, |sandbox| !sandbox.is_moving()),
        SandboxChange::Crashed(ending) | SandboxChange::Ended(ending) => {
            let was_placed: Condition = |sandbox| sandbox.worker().is_some() || sandbox.has_left_a_worker();
            (LifecycleStep::Killed { reason: ending.reason }, was_placed)
        }
        SandboxChange::Claimed { .. }
        | SandboxChange::Waiting { .. }
        | SandboxChange::Bound { .. }
        | SandboxChange::Delayed { .. }
        | SandboxChange::LeaseConfirmed { .. }
        | SandboxChange::SaveStarted { .. }
        | SandboxChange::Saved { .. }
        | SandboxChange::SaveFailed { .. }
        | SandboxChange::Hibernated { .. }
        | SandboxChange::Departed { .. }
        | SandboxChange::Woken { .. }
        | SandboxChange::LeaseAdopted { .. }
        | SandboxChange::Strained { .. }
        | SandboxChange::EgressConfirmed {}
        | SandboxChange::Requeued { .. } => return None,
    };
    Some((step, condition))
}

impl View {
    /// Call it before the state has the event.
    pub fn lifecycle_of(&self, event: &Event) -> Option<LifecycleEvent> {
        let (step, sandbox) = match event {
            Event::Sandbox(event) => {
                let (step, condition) = step_of(&event.change)?;
                (step, self.sandbox_by_uid(event.uid).filter(|sandbox| condition(sandbox))?)
            }
            Event::Operator(event) => {
                let OperatorChange::SnapshotEnded { job, error: None, .. } = &event.change else {
                    return None;
                };
                let uid = self.jobs().snapshots.get(job)?.job.uid;
                (LifecycleStep::Checkpointed, self.sandbox_by_uid(uid)?)
            }
            Event::Region(_) | Event::Pool(_) | Event::Worker(_) => return None,
        };
        Some(LifecycleEvent {
            step,
            sandbox: sandbox.key.clone(),
            uid: sandbox.uid,
            template: sandbox.spec.template.clone(),
            labels: sandbox.spec.labels.clone(),
        })
    }
}
