//! Bugs that are planted to show that each check can fail. Each is in a seam, so the product has none of them.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::agent::Order;
use sandfleet_events::executor::{Action, Decision};
use sandfleet_events::frame::Frame;
use sandfleet_events::{
    Event, PartId, Reason, RegionChange, SandboxChange, SandboxEvent, WorkerChange, WorkerEvent,
};
use serde_json::json;

use crate::state::history::target_of;
use crate::state::plant::Plant;
use crate::world::{World, parsed};

/// It takes an event's place, so that the indexes stay as they are.
fn nothing() -> Event {
    RegionChange::DecisionsPublished { through: 0 }.into()
}

fn ends_for(event: &Event, reason: Reason) -> bool {
    matches!(event, Event::Sandbox(event) if event.change.ending().is_some_and(|ending| ending.reason == reason))
}

impl World {
    /// The frame as actors with the planted bug would have written it.
    pub fn as_a_planted_leader_writes(&self, mut frame: Frame) -> Frame {
        let Some(plant) = self.plant else { return frame };
        for event in &mut frame.events {
            match (plant, &mut *event) {
                (
                    Plant::BindingIsMadeTwice,
                    Event::Sandbox(SandboxEvent {
                        uid, change: change @ SandboxChange::Started { .. }, ..
                    }),
                ) => {
                    let life = &self.history.sandboxes[&uid.plain()];
                    let (epoch, size, deadline) = (life.epoch, life.size, frame.at);
                    *change = SandboxChange::Bound {
                        epoch,
                        size,
                        bound_at: frame.at,
                        deadline,
                        is_pinned: false,
                        is_restore: false,
                    };
                }
                (
                    Plant::ScaleInSkipsRetiring,
                    Event::Worker(WorkerEvent { change: WorkerChange::Retired {}, .. }),
                ) => {
                    *event = nothing();
                }
                (
                    Plant::NotReadyIsTakenForLost,
                    Event::Worker(WorkerEvent { change: change @ WorkerChange::NotReady {}, .. }),
                ) => {
                    *change = WorkerChange::Lost {};
                }
                (
                    Plant::LateRenewalIsRefused,
                    Event::Sandbox(SandboxEvent {
                        uid, change: change @ SandboxChange::Renewed { .. }, ..
                    }),
                ) if self
                    .history
                    .sandboxes
                    .get(&uid.plain())
                    .and_then(|life| life.deadline())
                    .is_some_and(|deadline| deadline < frame.at) =>
                {
                    *change = SandboxChange::Ended(parsed(
                        json!({"reason": "expired", "ended_at": frame.at, "needs_stop": true}),
                    ));
                }
                (
                    Plant::LeaderHibernatesTooSoon,
                    Event::Sandbox(SandboxEvent {
                        change: change @ SandboxChange::SaveStarted { .. }, ..
                    }),
                ) => {
                    *change =
                        SandboxChange::Hibernated { deadline: frame.at, lease_until: None, message: None }
                }
                (
                    Plant::SavedIsLostWithItsWorker,
                    Event::Sandbox(SandboxEvent {
                        change: change @ SandboxChange::Hibernated { message: Some(_), .. },
                        ..
                    }),
                ) => {
                    *change = SandboxChange::Crashed(parsed(
                        json!({"reason": "worker_lost", "ended_at": frame.at, "needs_stop": true}),
                    ));
                }
                (
                    Plant::MoveChangesTheLease,
                    Event::Sandbox(SandboxEvent { uid, change: SandboxChange::Resumed { deadline }, .. }),
                ) if self.history.sandboxes[&uid.plain()].deadline_on_the_way().is_some() => {
                    *deadline = *deadline - Duration::from_secs(1);
                }
                (Plant::DeletionLeavesRecords, event) if event.kind() == "TenantDeleted" => {
                    *event = nothing()
                }
                (Plant::EpochKeepsItsBindings, event) if ends_for(event, Reason::WorkerRestarted) => {
                    *event = nothing()
                }
                _ => {}
            }
        }
        frame
    }

    pub fn as_a_planted_server_folds(&self, frame: &Arc<Frame>) -> Arc<Frame> {
        if !matches!(self.plant, Some(Plant::FoldReadsTheClock | Plant::FoldForgetsSandboxes)) {
            return Arc::clone(frame);
        }
        let mut frame = Frame::clone(frame);
        for event in &mut frame.events {
            match event {
                Event::Sandbox(_) if self.has(Plant::FoldForgetsSandboxes) => *event = nothing(),
                Event::Sandbox(SandboxEvent {
                    change: SandboxChange::Bound { bound_at, deadline, .. },
                    ..
                }) => {
                    *deadline = self.now() + deadline.since(*bound_at);
                }
                _ => {}
            }
        }
        Arc::new(frame)
    }

    pub fn as_a_planted_server_publishes(&self, mut decision: Decision) -> Decision {
        if let Action::Cordon { machine, uid, .. } = &decision.action
            && self.has(Plant::CordonIsPublishedAsScaleIn)
        {
            decision.action = parsed(json!({"kind": "scale_in", "machine": machine, "uid": uid}));
        }
        decision
    }

    /// Whether a collector with the planted bug takes this part for unused, whatever the log has answered.
    pub fn is_collected_by_plant(&self, part: PartId) -> bool {
        let mut lives = self.history.sandboxes.values().map(|life| &life.saving);
        match self.plant {
            Some(Plant::CollectorIgnoresOpenSaves) => self.history.named_parts().all(|named| named != part),
            Some(Plant::CollectorIgnoresBases) => {
                lives.any(|saving| saving.parts().skip(1).any(|base| base == part))
            }
            _ => false,
        }
    }

    pub fn max_outage_as_ordered(&self) -> Duration {
        match self.plant {
            Some(Plant::FrozenIsKeptForEver) => Duration::from_hours(24),
            Some(Plant::AgentKeepsNothingFrozen) => Duration::ZERO,
            _ => self.settings.leases.max_outage,
        }
    }

    /// Revision 1 has no encryption.
    pub fn first_revision(&self) -> u32 {
        if self.has(Plant::EnvIsNotEncrypted) { 1 } else { sandfleet_events::REVISION }
    }

    pub fn as_a_planted_server_orders(&self, order: &mut Order) {
        if let (Order::Start { spec, .. }, true) = (order, self.has(Plant::EnvIsLost)) {
            let emptied = spec.env.expose().keys().map(|name| (name.clone(), "")).collect();
            Arc::make_mut(spec).env = emptied;
        }
    }

    pub fn is_withheld_by_plant(&mut self, order: &Order) -> bool {
        self.has(Plant::OrdersAreSentOnce)
            && target_of(order)
                .is_some_and(|target| !self.history.ordered.insert((target.uid, target.version)))
    }
}
