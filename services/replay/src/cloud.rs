//! A simulated executor, and the connections of its machines' agents.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use sandfleet_actors::{Clock, Outlet};
use sandfleet_events::agent::{Heartbeat, Order, Report, Reports};
use sandfleet_events::executor::{Action, Inventory, Machine, MachineState};
use sandfleet_events::{ApiError, Creation, Encoding, Fields, GroupId, Timestamp, Uid, WorkerId};
use sandfleet_model::{Addressee, Reported};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::agent::Agent;
use crate::region::Region;

const INVENTORY_INTERVAL: Duration = Duration::from_mins(1);

type Orders = Vec<(Addressee, Vec<Order>)>;

/// The agents take each commit's orders before time moves, so few ever wait here.
pub(crate) struct Wire(pub mpsc::UnboundedSender<Orders>);

impl Outlet for Wire {
    fn send_orders(&self, orders: Orders) {
        let _ = self.0.send(orders);
    }

    fn note_dropped(&self, _: &'static str, _: &str) {}
}

/// A machine is paid for from its `scale_out` to its `scale_in`.
#[derive(Clone)]
pub(crate) struct Rental {
    pub group: GroupId,
    pub from: Timestamp,
    pub until: Timestamp,
}

pub(crate) struct Cloud {
    region: Rc<Region>,
    boot: Duration,
    machines: RefCell<BTreeMap<WorkerId, Rented>>,
    returned: RefCell<Vec<Rental>>,
    inventories: Cell<u64>,
    /// When each sandbox arrived from another worker.
    moves: RefCell<BTreeMap<Uid, Vec<Timestamp>>>,
}

struct Rented {
    rental: Rental,
    /// None while it boots.
    agent: Option<Agent>,
}

impl Cloud {
    pub fn new(region: Rc<Region>, boot: Duration) -> Rc<Self> {
        let (machines, returned, inventories, moves) = Default::default();
        Rc::new(Self { region, boot, machines, returned, inventories, moves })
    }

    pub fn rentals(&self) -> Vec<Rental> {
        let (returned, machines) = (self.returned.borrow(), self.machines.borrow());
        returned.iter().chain(machines.values().map(|machine| &machine.rental)).cloned().collect()
    }

    /// The times of each sandbox's moves.
    pub fn moves(&self) -> Vec<Vec<Timestamp>> {
        self.moves.borrow().values().cloned().collect()
    }

    pub async fn run(
        self: &Rc<Self>,
        orders: mpsc::UnboundedReceiver<Orders>,
        pace: Duration,
    ) -> Result<Infallible, ApiError> {
        tokio::select! {
            biased;
            never = self.obey(orders) => never,
            never = self.beat(pace) => never,
            failure = self.execute() => failure,
        }
    }

    async fn execute(self: &Rc<Self>) -> Result<Infallible, ApiError> {
        let Region { fleet, view, pool, clock } = &*self.region;
        loop {
            let listed = |(id, machine): (&WorkerId, &Rented)| {
                let state =
                    if machine.agent.is_some() { MachineState::Running } else { MachineState::Booting };
                Machine::new(id.clone(), machine.rental.group.clone(), state)
            };
            let inventory = Inventory::new(self.machines.borrow().iter().map(listed).collect());
            self.inventories.update(|count| count + 1);
            fleet
                .inventory(
                    pool.clone(),
                    Reported { inventory, sequence: self.inventories.get(), at: clock.now() },
                )
                .await?;

            let decisions = tokio::time::timeout(INVENTORY_INTERVAL, view.unpublished_decisions())
                .await
                .unwrap_or_default();
            if let Some(&(through, _)) = decisions.last() {
                decisions.into_iter().for_each(|(_, decision)| self.carry_out(decision.action));
                fleet.note_published(through).await?;
            }
        }
    }

    fn carry_out(self: &Rc<Self>, action: Action) {
        let now = self.region.clock.now();
        match action {
            Action::ScaleOut { group, machines, capacity, labels, .. } => {
                for id in machines {
                    let rental = Rental { group: group.clone(), from: now, until: Timestamp::MAX };
                    self.machines.borrow_mut().insert(id.clone(), Rented { rental, agent: None });
                    let machine =
                        Fields::<Creation> { id, group: group.clone(), capacity, labels: labels.clone() }
                            .into();
                    tokio::task::spawn_local(Rc::clone(self).boot(machine));
                }
            }
            Action::ScaleIn { machine, .. } => {
                let rented = self.machines.borrow_mut().remove(&machine);
                self.returned
                    .borrow_mut()
                    .extend(rented.map(|rented| Rental { until: now, ..rented.rental }));
            }
            _ => {}
        }
    }

    async fn boot(self: Rc<Self>, creation: Creation) {
        sleep(self.boot).await;
        let agent = Agent::new(creation, self.region.pool.clone());
        let first = (self.machines.borrow_mut().get_mut(&agent.heartbeat.worker))
            .map(|machine| machine.agent.insert(agent).heartbeat.clone());
        self.send(first).await;
    }

    async fn beat<T>(&self, pace: Duration) -> T {
        loop {
            sleep(pace).await;
            let heartbeats: Vec<_> = self
                .machines
                .borrow()
                .values()
                .filter_map(|machine| Some(machine.agent.as_ref()?.heartbeat.clone()))
                .collect();
            self.send(heartbeats).await;
        }
    }

    async fn send(&self, heartbeats: impl IntoIterator<Item = Heartbeat>) {
        for heartbeat in heartbeats {
            self.region.fleet.heartbeat(heartbeat, Encoding::MessagePack, self.region.clock.now()).await;
        }
    }

    fn with_agent<T>(&self, worker: &WorkerId, act: impl FnOnce(&mut Agent) -> T) -> Option<T> {
        self.machines.borrow_mut().get_mut(worker)?.agent.as_mut().map(act)
    }

    async fn obey<T>(self: &Rc<Self>, mut commits: mpsc::UnboundedReceiver<Orders>) -> T {
        while let Some(bundles) = commits.recv().await {
            for (Addressee { worker, .. }, orders) in bundles {
                let now = self.region.clock.now();
                let Some(answer) = self.with_agent(&worker, |agent| agent.follow(orders, now)) else {
                    continue;
                };
                for sandbox in answer.arrivals {
                    self.moves.borrow_mut().entry(sandbox).or_default().push(now);
                }
                for (sandbox, done_at) in answer.saves {
                    tokio::task::spawn_local(Rc::clone(self).finish_save(worker.clone(), sandbox, done_at));
                }
                self.report(worker, answer.reports).await;
            }
        }
        std::future::pending().await
    }

    async fn finish_save(self: Rc<Self>, worker: WorkerId, sandbox: Uid, done_at: Timestamp) {
        self.region.sleep_until(done_at).await;
        if let Some(report) =
            self.with_agent(&worker, |agent| agent.report_on_save(sandbox, done_at)).flatten()
        {
            self.report(worker, vec![report]).await;
        }
    }

    async fn report(&self, worker: WorkerId, reports: Vec<Report>) {
        if let Some(instance) = self.with_agent(&worker, |agent| agent.heartbeat.instance.clone()) {
            self.region.fleet.reports(worker, Reports::new(instance, 1.into(), reports)).await;
        }
    }
}
