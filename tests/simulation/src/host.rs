//! A machine, with the real agent's `Node` on it. Its data folder and its way to NATS are modelled.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rand::RngExt;
use sandfleet_agent::internal::{Incoming, Link, Node, Profile};
use sandfleet_events::agent::{EpochBump, Heartbeat, Orders, Reports};
use sandfleet_events::{Ability, Encoding, Epoch, InstanceId, Resources, Saved, Uid, WorkerId};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use crate::driver::Machine;
use crate::place::Place;
use crate::state::history::target_of;
use crate::state::hosts::{Agent, Host, Rental};
use crate::state::plant::Plant;
use crate::state::servers::Mail;
use crate::weather::Fault;
use crate::world::{Shared, World};

impl World {
    pub fn add_host(&mut self, id: WorkerId, capacity: Resources, rental: Option<Rental>) -> usize {
        let clock_offset =
            if self.strikes(Fault::HostClockJumped) { self.draw_wrong_clock() } else { self.draw_skew() };
        let (instance, now) = (self.draw_instance(), Instant::now());
        self.note(format_args!("host {} is {id}, instance {instance}", self.hosts.len()));
        // A double, or a machine that a repeated `scale_out` makes again after its provider took it back.
        if self.hosts.iter().any(|host| host.id == id) {
            self.wishes.contested.insert(id.clone());
        }
        let saves =
            if self.chance(0.8) { Some(Saved::Memory) } else { self.one_of([Some(Saved::Files), None]) };
        let cpu_features = self.one_of([0b01, 0b01, 0b01, 0b01, 0b11]);
        self.note(format_args!("  it saves {saves:?}, and its CPU has {cpu_features:#b}"));
        self.hosts.push(Host {
            id,
            capacity,
            rental,
            saves,
            cpu_features,
            instance,
            epoch: Epoch::default(),
            attempted: Vec::new(),
            exits: Vec::new(),
            first_epoch_of_boot: Epoch::default().next(),
            clock_offset,
            agent: None,
            run: 0,
            deaf_until: now,
            mute_until: now,
            is_broken: false,
            is_gone: false,
        });
        self.hosts.len() - 1
    }

    pub fn draw_instance(&mut self) -> InstanceId {
        Uid(self.random.random()).into()
    }

    pub fn those_hosts(&self, is_meant: impl Fn(&Host) -> bool) -> Vec<usize> {
        (0..self.hosts.len())
            .filter(|&host| !self.hosts[host].is_gone && is_meant(&self.hosts[host]))
            .collect()
    }

    pub fn start_agent(&mut self, shared: &Shared, host: usize) {
        if self.hosts[host].is_gone || self.hosts[host].agent.is_some() {
            return;
        }
        self.hosts[host].run += 1;
        let place = Place { shared: shared.clone(), host, run: self.hosts[host].run };
        let mut survivors = self.survivors(&place);
        if self.has(Plant::AgentAdoptsNothing) {
            survivors.living.clear();
        }
        let machine = &mut self.hosts[host];
        machine.epoch = survivors.epoch_after(machine.epoch);
        let profile = Profile {
            worker: machine.id.clone(),
            pool: machine.pool(),
            group: machine.rental.as_ref().map(|rental| rental.group.clone()),
            labels: Ability::labels(Ability::ALL),
            capacity: machine.capacity,
            phase: 0.0,
        };
        let bump = EpochBump::new(machine.id.clone(), machine.instance.clone(), machine.epoch);
        let ((inbox, incoming), warmth) = (mpsc::unbounded_channel(), Arc::new(()));
        let (instance, epoch) = (machine.instance.clone(), machine.epoch);
        let platforms = machine
            .saves
            .map(|keeps| (keeps == Saved::Memory).then(|| machine.platform()).into_iter().collect());
        let driver = Arc::new(Machine { place: place.clone(), warmth: Arc::downgrade(&warmth), platforms });
        let wire = Wire { place, instance, epoch, incoming };
        let node = Node::new(profile, wire, driver);
        let task = tokio::spawn(node.run(survivors, watch::channel(None).1)).abort_handle();
        machine.agent = Some(Agent { since: Instant::now(), warmth, inbox, task });
        self.note(format_args!("host {host} starts its agent in epoch {epoch}"));
        // Agents with no earlier exits or starts to tell, such as the example in Python, may use this way.
        if self.chance(0.2) {
            self.send_from(host, Mail::EpochBump(bump));
        }
    }

    pub fn start_agent_after(&mut self, delay: Duration, shared: &Shared, host: usize) {
        let shared = shared.clone();
        self.after(delay, move |world| world.start_agent(&shared, host));
    }

    pub fn kill_agent(&mut self, host: usize) {
        self.note(format_args!("host {host} loses its agent"));
        self.hosts[host].run += 1;
        self.hosts[host].agent.take().inspect(|agent| agent.task.abort());
    }

    pub fn destroy(&mut self, host: usize) {
        self.kill_agent(host);
        self.processes.wipe(host);
        self.hosts[host].is_gone = true;
    }

    pub fn tell_agent(&self, host: usize, incoming: Incoming) {
        if let Some(agent) = &self.hosts[host].agent {
            let _ = agent.inbox.send(incoming);
        }
    }

    /// Every agent under that id hears them.
    pub fn send_orders(&mut self, office: usize, worker: WorkerId, orders: Orders) {
        let (to, sent_at) = (worker.clone(), Instant::now());
        self.carry(format_args!("office {office} to {worker}"), orders, move |world, orders| {
            for target in orders.orders.iter().filter_map(target_of) {
                let delay = world.history.order_delays.entry((target.uid, target.version)).or_default();
                *delay = sent_at.elapsed().max(*delay);
            }
            for host in world.those_hosts(|host| host.id == to && host.deaf_until <= Instant::now()) {
                world.tell_agent(host, Incoming::Orders(orders.clone()));
            }
        });
    }

    fn send_from(&mut self, host: usize, mail: Mail) {
        if self.hosts[host].mute_until <= Instant::now() {
            self.carry(format_args!("host {host}"), mail, Self::post_to_all);
        }
    }
}

struct Wire {
    place: Place,
    instance: InstanceId,
    epoch: Epoch,
    incoming: mpsc::UnboundedReceiver<Incoming>,
}

impl Link for Wire {
    fn instance(&self) -> InstanceId {
        self.instance.clone()
    }

    fn epoch(&self) -> Epoch {
        self.epoch
    }

    fn keep_epoch(&self, epoch: Epoch) -> anyhow::Result<()> {
        self.place.if_alive(|world| world.hosts[self.place.host].epoch = epoch).context("the agent is dead")
    }

    async fn receive(&mut self) -> anyhow::Result<Incoming> {
        self.incoming.recv().await.context("the agent is dead")
    }

    async fn send_heartbeat(&mut self, mut heartbeat: Heartbeat) -> anyhow::Result<()> {
        let sent = self.place.if_alive(|world| {
            if world.has(Plant::CapacityIsOverstated) {
                heartbeat.capacity = heartbeat.capacity.times(2);
            }
            world.send_from(self.place.host, Mail::Heartbeat(Box::new(heartbeat)));
        });
        sent.context("the agent is dead")
    }

    async fn send_reports(&mut self, mut reports: Reports) -> anyhow::Result<()> {
        let host = self.place.host;
        let send = |world: &mut World| {
            if let Some(roster) = reports.roster.as_mut().filter(|roster| roster.recollection.is_some()) {
                world.check_has_no_secret("a roster", &Encoding::Json.encode(roster));
                if world.has(Plant::AgentRecallsNothing) {
                    roster.recollection = Some(Box::default());
                }
            }
            world.send_from(host, Mail::Reports(world.hosts[host].id.clone(), reports));
        };
        self.place.if_alive(send).context("the agent is dead")
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}
