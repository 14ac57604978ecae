//! A world with an executor. Its machines hold four default sandboxes, unless their group says otherwise.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use futures::FutureExt;
use sandfleet_events::executor::{Action, Decision, Inventory, Machine, MachineState};
use sandfleet_events::{ApiError, Plan, PoolId, SandboxState, Timestamp, WorkerState};
use sandfleet_model::{Reported, Settings};
use serde_json::{Value, json};

use crate::world::{Manner, World, pass, seconds};

/// What becomes of a group's new machines.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Boots(Manner),
    NeverRegisters,
    SoldOut,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reporting {
    Truth,
    Empty,
    Nothing,
}

pub struct Rented {
    pub machine: Machine,
    ready_at: Timestamp,
    heartbeat: Value,
}

pub struct Cloud {
    pub world: World,
    pub boot: u64,
    pub fates: BTreeMap<&'static str, Fate>,
    pub reporting: Reporting,
    pub deletes: bool,
    /// Laid over each new agent's heartbeat.
    pub agent_says: Value,
    pub machines: BTreeMap<String, Rented>,
    pub decisions: Vec<Decision>,
    inventories: u64,
}

impl Deref for Cloud {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Cloud {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

pub fn overlaid(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

pub fn group(changes: Value) -> Value {
    overlaid(json!({"cpu_millis": 2000, "memory_mib": 4096}), changes)
}

impl Cloud {
    /// `changes` are laid over a pool with group `a`, no minimum and no headroom.
    pub async fn with(changes: Value) -> Self {
        let pool = json!({"min_machines": 0, "headroom_window": "0s", "groups": {"a": group(json!({}))}});
        let pool = serde_json::from_value(overlaid(pool, changes)).unwrap();
        Self::of(
            World::with(|settings: &mut Settings| drop(settings.pools.insert(PoolId::default(), pool))).await,
        )
    }

    pub fn of(world: World) -> Self {
        let (fates, machines, decisions) = Default::default();
        let (boot, reporting, agent_says) = (30, Reporting::Truth, json!({}));
        Self { world, boot, fates, reporting, deletes: true, agent_says, machines, decisions, inventories: 0 }
    }

    pub async fn run(&mut self, duration: u64) {
        for _ in 0..duration {
            let unpublished = self.leader.view.unpublished_decisions().now_or_never().unwrap_or_default();
            if let Some(&(through, _)) = unpublished.last() {
                self.leader.fleet.note_published(through).await.unwrap();
            }
            unpublished.into_iter().for_each(|(_, decision)| self.carry_out(decision));
            self.boot_machines().await;
            if self.reporting != Reporting::Nothing {
                let listed = self.machines.values().filter(|_| self.reporting == Reporting::Truth);
                self.report("default", listed.map(|rented| rented.machine.clone()).collect()).await;
            }
            pass(1).await;
        }
    }

    /// Runs until `holds`, and gives the seconds that took.
    pub async fn until(&mut self, holds: impl Fn(&Self) -> bool) -> u64 {
        for second in 0..7200 {
            if holds(self) {
                return second;
            }
            self.run(1).await;
        }
        panic!("it never came to hold: {:#?}", self.plan().await);
    }

    pub async fn report(&mut self, pool: &str, machines: Vec<Machine>) {
        self.inventories += 1;
        let reported =
            Reported { inventory: Inventory::new(machines), sequence: self.inventories, at: self.now() };
        self.leader.fleet.inventory(pool.parse().unwrap(), reported).await.unwrap();
    }

    fn carry_out(&mut self, decision: Decision) {
        match &decision.action {
            Action::ScaleOut { group, machines, capacity, labels, .. } => {
                for id in machines {
                    let heartbeat = json!({"group": group, "capacity": capacity, "labels": labels});
                    self.rent(id.as_str(), group.as_str(), overlaid(heartbeat, self.agent_says.clone()));
                }
            }
            Action::ScaleIn { machine, .. } if self.deletes => self.destroy(machine.as_str()),
            _ => {}
        }
        self.decisions.push(decision);
    }

    pub fn rent(&mut self, id: &str, group: &str, heartbeat: Value) {
        let machine = Machine::new(id.parse().unwrap(), group.parse().unwrap(), MachineState::Booting);
        let ready_at = self.now() + seconds(self.boot);
        self.machines.entry(id.to_owned()).or_insert(Rented { machine, ready_at, heartbeat });
    }

    pub fn destroy(&mut self, id: &str) {
        if self.machines.remove(id).is_some_and(|rented| rented.machine.state == MachineState::Running) {
            self.turn(id, Manner::Silent);
        }
    }

    async fn boot_machines(&mut self) {
        for (id, Rented { machine, ready_at, heartbeat }) in &mut self.machines {
            match self.fates.get(machine.group.as_str()).copied().unwrap_or(Fate::Boots(Manner::Obedient)) {
                _ if machine.state != MachineState::Booting => {}
                Fate::SoldOut => {
                    machine.state = MachineState::Failed;
                    machine.reason = Some(format!("no stock\u{1b}{}", "x".repeat(10_000)));
                }
                Fate::Boots(manner) if *ready_at <= self.world.now() => {
                    machine.state = MachineState::Running;
                    self.world.join(id, manner, heartbeat.clone()).await;
                }
                _ => {}
            }
        }
    }

    /// Claims `s<number>` for each number, with a lease of a day.
    pub async fn claim_all(&self, numbers: std::ops::Range<u32>, body: Value) {
        for number in numbers {
            self.submit(&format!("s{number}"), overlaid(json!({"ttl_seconds": 86_400}), body.clone()))
                .await
                .unwrap();
        }
    }

    pub async fn release_all(&self) {
        for sandbox in self.live_sandboxes() {
            self.release(sandbox.id.as_str()).await;
        }
    }

    pub async fn configure(&self, changes: Value) -> Result<(), ApiError> {
        self.leader.fleet.configure(PoolId::default(), serde_json::from_value(changes).unwrap(), None).await
    }

    pub async fn plan(&self) -> Arc<Plan> {
        self.leader.fleet.plan(PoolId::default()).await.unwrap()
    }

    pub async fn warns(&self, words: &str) -> bool {
        self.plan().await.warnings.iter().any(|warning| warning.contains(words))
    }

    pub fn ids(&self) -> Vec<String> {
        self.machines.keys().cloned().collect()
    }

    /// The group of each machine that was asked for, in order.
    pub fn created(&self) -> Vec<&str> {
        let groups = self.decisions.iter().flat_map(|decision| match &decision.action {
            Action::ScaleOut { group, machines, .. } => vec![group.as_str(); machines.len()],
            _ => vec![],
        });
        groups.collect()
    }

    pub fn decided(&self, kind: &str) -> usize {
        self.decisions.iter().filter(|decision| decision.kind() == kind).count()
    }

    pub fn in_state(&self, state: WorkerState) -> usize {
        self.workers().iter().filter(|worker| worker.status.state == state).count()
    }

    pub fn running(&self) -> usize {
        self.live_sandboxes().iter().filter(|sandbox| sandbox.status.state == SandboxState::Running).count()
    }
}
