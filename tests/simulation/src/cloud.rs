//! The real executor, between a modelled stream of decisions and a modelled provider.

use std::time::Duration;

use anyhow::ensure;
use sandfleet_events::executor::{Decision, Inventory, Machine, MachineState};
use sandfleet_events::{Creation, WorkerId};
use sandfleet_executor::{ControlPlane, Goal, Provider};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::state::hosts::Rental;
use crate::state::plant::Plant;
use crate::state::scenario::scaled_pool;
use crate::state::servers::Mail;
use crate::tally::Sight;
use crate::weather::Fault;
use crate::world::{Shared, World};

const REPORT_INTERVAL: Duration = Duration::from_secs(10);

impl World {
    /// False if NATS is down.
    pub fn publish(&mut self, index: u64, decision: Decision) -> bool {
        if self.is_bus_up() {
            let decision = self.as_a_planted_server_publishes(decision);
            self.note(format_args!("published {decision:?}"));
            self.check_decision(index, &decision);
            if decision.pool == scaled_pool() {
                self.streams.decisions.push((Goal::all_of(decision.action), false));
            }
        }
        self.is_bus_up()
    }

    pub fn rented(&self, id: &WorkerId) -> Option<usize> {
        self.those_hosts(|host| host.id == *id && host.rental.is_some()).pop()
    }

    fn rent(&mut self, shared: &Shared, Creation { id, group, capacity, .. }: Creation) {
        if self.rented(&id).is_some() {
            return;
        }
        let listed_at = Instant::now() + self.span(0..=5000);
        let host =
            self.add_host(id, capacity, Some(Rental { group, state: MachineState::Booting, listed_at }));
        let (boot, shared) = (self.span(1000..=14_000), shared.clone());
        self.after(boot, move |world| {
            let state =
                if world.strikes(Fault::BootFailed) { MachineState::Failed } else { MachineState::Running };
            world.hosts[host].rental.iter_mut().for_each(|rental| rental.state = state);
            if state == MachineState::Failed {
                return;
            }
            // Its agent comes after the boot's timeout, or never.
            if !world.strikes(Fault::BootHung) {
                world.start_agent(&shared, host);
            } else if world.chance(0.5) {
                let delay = world.span(15_000..=40_000);
                world.start_agent_after(delay, &shared, host);
            }
        });
    }
}

/// Runs until it is dropped, as by a kill.
pub async fn execute(shared: Shared) {
    let acknowledged = |world: &mut World| world.streams.decisions.iter().take_while(|(_, is)| *is).count();
    let first_open = shared.with(acknowledged);
    let plane = Consumer { shared: shared.clone(), first_open, read: first_open };
    sandfleet_executor::run(plane, Cloud(shared), REPORT_INTERVAL).await;
}

struct Consumer {
    shared: Shared,
    first_open: usize,
    read: usize,
}

impl ControlPlane for Consumer {
    const POLL_INTERVAL: Duration = Duration::from_secs(1);

    async fn read_goals(&mut self, add: impl FnMut(Goal)) -> anyhow::Result<()> {
        let goals = self.shared.with(|world| {
            ensure!(world.is_bus_up(), "NATS is down");
            let all = world.streams.decisions.len();
            let first = if self.read > 0 && world.strikes(Fault::DecisionRepeated) {
                self.read - 1
            } else {
                self.read
            };
            let mut goals: Vec<_> =
                world.streams.decisions[first..].iter().flat_map(|(goals, _)| goals.clone()).collect();
            if world.has(Plant::ExecutorRemovesIdleMachines) {
                let mut idle = world.those_hosts(|host| host.rental.is_some() && host.agent.is_some());
                idle.retain(|&host| world.processes.on(host).next().is_none());
                goals.extend(idle.into_iter().map(|host| Goal::Delete(world.hosts[host].id.clone())));
            }
            self.read = all;
            Ok(goals)
        });
        goals?.into_iter().for_each(add);
        Ok(())
    }

    async fn report(&mut self, inventory: &Inventory) -> anyhow::Result<()> {
        self.shared.with(|world| {
            ensure!(world.is_bus_up(), "NATS is down");
            world.streams.inventories_ever += 1;
            let mail = Mail::Inventory(inventory.clone(), world.streams.inventories_ever, Instant::now());
            world.streams.inventory = Some(mail.clone());
            let message = (inventory.clone(), world.streams.inventories_ever);
            world.carry(format_args!("executor"), message, move |world, _| world.post_to_all(mail));
            Ok(())
        })
    }

    async fn acknowledge(&mut self, is_open: impl Fn(&WorkerId) -> bool) -> anyhow::Result<()> {
        self.shared.with(|world| {
            ensure!(world.is_bus_up(), "NATS is down");
            for (goals, is_acknowledged) in &mut world.streams.decisions[self.first_open..self.read] {
                *is_acknowledged |= !goals.iter().map(Goal::machine).any(&is_open);
            }
            Ok(())
        })
    }
}

struct Cloud(Shared);

impl Cloud {
    /// Once it is sent, a call takes effect even if the executor dies.
    async fn call(&self, effect: impl FnOnce(&mut World) + Send + 'static) -> anyhow::Result<()> {
        let (done, is_done) = oneshot::channel();
        self.0.with(|world| {
            let delay = world.span(10..=3000);
            world.after(delay, |world| {
                if !world.strikes(Fault::ProviderCallFailed) {
                    effect(world);
                    let _ = (!world.strikes(Fault::ProviderAnswerLost)).then(|| done.send(()));
                }
            });
        });
        Ok(is_done.await?)
    }
}

impl Provider for Cloud {
    async fn create(&self, machine: &Creation) -> anyhow::Result<()> {
        let (shared, machine) = (self.0.clone(), machine.clone());
        shared.with(|world| world.check_creation(&machine.id));
        self.call(move |world| world.rent(&shared, machine)).await
    }

    async fn delete(&self, machine: &Machine) -> anyhow::Result<()> {
        let id = machine.id.clone();
        self.0.with(|world| world.check_deletion(&id));
        let deleting = self.call(move |world| {
            if let Some(host) = world.rented(&id) {
                world.check_is_unused(&id);
                world.tally.count(Sight::MachineDeleted);
                world.destroy(host);
            }
        });
        deleting.await
    }

    async fn list(&self) -> anyhow::Result<Vec<Machine>> {
        self.0.with(|world| {
            ensure!(!world.strikes(Fault::ProviderCallFailed), "the provider did not answer");
            let listed = world.hosts.iter().filter(|host| !host.is_gone).filter_map(|host| {
                let rental = host.rental.as_ref().filter(|rental| rental.listed_at <= Instant::now())?;
                Some(Machine::new(host.id.clone(), rental.group.clone(), rental.state))
            });
            Ok(listed.collect())
        })
    }
}
