//! A simulated executor, and the simulated agents of its machines.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use sandfleet_actors::{Clock, Outlet};
use sandfleet_events::agent::{Heartbeat, Order, Report, ReportedState, Reports};
use sandfleet_events::executor::{Action, Inventory, Machine, MachineState};
use sandfleet_events::{ApiError, Creation, Encoding, Fields, GroupId, Timestamp, WorkerId};
use sandfleet_model::{Addressee, Reported};
use tokio::sync::mpsc;
use tokio::time::sleep;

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
}

struct Rented {
    rental: Rental,
    /// None while it boots.
    heartbeat: Option<Heartbeat>,
}

impl Cloud {
    pub fn new(region: Rc<Region>, boot: Duration) -> Rc<Self> {
        let (machines, returned, inventories) = Default::default();
        Rc::new(Self { region, boot, machines, returned, inventories })
    }

    pub fn rentals(&self) -> Vec<Rental> {
        let (returned, machines) = (self.returned.borrow(), self.machines.borrow());
        returned.iter().chain(machines.values().map(|machine| &machine.rental)).cloned().collect()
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
                    if machine.heartbeat.is_some() { MachineState::Running } else { MachineState::Booting };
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
                    self.machines.borrow_mut().insert(id.clone(), Rented { rental, heartbeat: None });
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

    async fn boot(self: Rc<Self>, Creation { id, group, capacity, labels, .. }: Creation) {
        sleep(self.boot).await;
        let instance = "simulated".parse().expect("the word is an id");
        let mut heartbeat = Heartbeat::new(id.clone(), instance, 1.into(), capacity);
        heartbeat.pool = self.region.pool.clone();
        heartbeat.labels = labels;
        heartbeat.group = Some(group);
        let first = self
            .machines
            .borrow_mut()
            .get_mut(&id)
            .map(|machine| machine.heartbeat.insert(heartbeat).clone());
        self.send(first).await;
    }

    async fn beat<T>(&self, pace: Duration) -> T {
        loop {
            sleep(pace).await;
            let heartbeats: Vec<_> =
                self.machines.borrow().values().filter_map(|machine| machine.heartbeat.clone()).collect();
            self.send(heartbeats).await;
        }
    }

    async fn send(&self, heartbeats: impl IntoIterator<Item = Heartbeat>) {
        for heartbeat in heartbeats {
            self.region.fleet.heartbeat(heartbeat, Encoding::MessagePack, self.region.clock.now()).await;
        }
    }

    async fn obey<T>(&self, mut commits: mpsc::UnboundedReceiver<Orders>) -> T {
        while let Some(bundles) = commits.recv().await {
            for (to, orders) in bundles {
                let reports = orders.into_iter().filter_map(echo).collect();
                let reports = Reports::new(to.instance, 1.into(), reports);
                self.region.fleet.reports(to.worker, reports).await;
            }
        }
        std::future::pending().await
    }
}

fn echo(order: Order) -> Option<Report> {
    let (target, state) = match order {
        Order::Start { target, .. } | Order::Renew(target) => (target, ReportedState::Running),
        Order::Stop(target) => (target, ReportedState::Exited),
        _ => return None,
    };
    Some(Report::new(target.id, target.uid, target.version, state))
}
