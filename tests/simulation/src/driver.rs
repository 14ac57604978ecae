//! A modelled driver. Its sandboxes only count their steps, but they outlive the agent, exit, and end at their deadlines.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::ensure;
use futures::future::BoxFuture;
use sandfleet_agent::internal::{
    Adopted, Allocation, Attempt, BootSpec, Capabilities, Driver, Ended, Exit, Instance, Lease, Loaded,
    Precopy, Prepared, Purpose, Resident, Runtime, SaveError, Survivors, Traffic,
};
use sandfleet_events::agent::{Cause, EgressOrder, EgressPolicy, Report, RestoreOrder, SaveOrder};
use sandfleet_events::{Checkpoint, Platform, SandboxSpec, Saved, Saves, Timestamp, Uid, WorkerId};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::checkpoints;
use crate::place::Place;
use crate::state::blobs::Content;
use crate::state::hosts::{GUEST_GRACE, Process, ProcessId};
use crate::state::plant::Plant;
use crate::state::rules::Rule;
use crate::state::scenario::SECRET;
use crate::tally::Sight;
use crate::weather::Fault;
use crate::world::World;

impl World {
    pub fn survivors(&mut self, place: &Place) -> Survivors {
        let mut survivors = Survivors {
            attempted: self.hosts[place.host].attempted.clone(),
            attempted_since: Some(self.hosts[place.host].first_epoch_of_boot),
            exits: self.hosts[place.host].exits.clone(),
            ..Survivors::default()
        };
        for process in self.processes.on(place.host) {
            let (allocation, lease) = (process.allocation.clone(), process.lease);
            if process.end.is_some() {
                survivors.ended.push(Ended { allocation, lease, exit: process.exit() });
            } else {
                process.has_ended = Arc::default();
                let handle = Handle {
                    place: place.clone(),
                    uid: allocation.uid.plain(),
                    has_ended: Arc::clone(&process.has_ended),
                };
                survivors.living.push(Adopted { allocation, lease, instance: Arc::new(handle) });
                self.tally.count(Sight::SandboxAdopted);
            }
        }
        self.processes.0.retain(|id, process| id.0 != place.host || process.end.is_none());
        if self.has(Plant::AgentThawsWhatItAdopts) {
            survivors
                .living
                .iter()
                .for_each(|adopted| self.take_step((place.host, adopted.allocation.uid.plain())));
        }
        survivors
    }

    /// Commands exit, and a guest freezes and ends its sandbox where its agent cannot.
    pub fn run_guests(&mut self) {
        let living: Vec<_> = self.processes.living().map(|(id, _)| id).collect();
        for id in living {
            let (host, process) = (&self.hosts[id.0], &self.processes.0[&id]);
            let is_supervised =
                host.agent.as_ref().is_some_and(|agent| agent.since.elapsed() > Duration::from_secs(1));
            let is_alone_past = |uptime| {
                (!is_supervised || process.has_missed_a_lease) && uptime + GUEST_GRACE <= self.uptime(id.0)
            };
            let is_frozen = process.lease.is_frozen() || is_alone_past(process.lease.runs_until);
            let end = if !is_frozen && process.exits_at.is_some_and(|at| at <= Instant::now()) {
                Ok(0)
            } else if is_alone_past(process.lease.kept_until) {
                self.check_removal(id);
                self.tally.count(Sight::GuestEndedItsLease);
                Err(Cause::Expired)
            } else {
                self.check_within_lease(id, is_frozen);
                if !is_frozen {
                    self.work(id);
                }
                continue;
            };
            self.end_process(id, end);
        }
    }

    /// A sandbox is busy or idle for some seconds at a time.
    fn work(&mut self, id: ProcessId) {
        self.take_step(id);
        let changes_its_mind = self.chance(0.08);
        self.processes.0.entry(id).and_modify(|process| {
            process.is_busy ^= changes_its_mind;
            process.cpu_time += Duration::from_millis(if process.is_busy { 400 } else { 0 });
        });
    }

    fn thaw(&mut self, id: ProcessId) {
        let denies_it = self.has(Plant::AgentDeniesItsThaw);
        let Some(process) = self.processes.0.get_mut(&id) else { return };
        let is_first = process.never_ran;
        process.never_ran &= denies_it;
        self.take_step(id);
        // The server has yet to hear that it has run, and so might take its checkpoint to stand.
        if is_first && self.strikes(Fault::SandboxKilledAtThaw) {
            self.end_process(id, Err(Cause::OutOfMemory));
        }
    }

    pub fn end_process(&mut self, id: ProcessId, end: Result<i32, Cause>) {
        self.note(format_args!("host {}: sandbox {} ends by itself, {end:?}", id.0, id.1));
        self.processes.0.entry(id).and_modify(|process| process.finish(end));
    }

    /// A host's monotonic clock.
    fn uptime(&self, host: usize) -> Duration {
        let uptime = self.now().since(Timestamp::MIN);
        match self.plant {
            Some(Plant::AgentEndsLeasesEarly) => uptime * 2,
            Some(Plant::AgentEndsLeasesLate) => uptime / 2,
            Some(Plant::AgentCountsOnItsWallClock) => {
                self.clock(self.hosts[host].clock_offset).since(Timestamp::MIN)
            }
            _ => uptime,
        }
    }
}

/// The driver, and its one runtime.
pub struct Machine {
    pub place: Place,
    pub warmth: Weak<()>,
    pub platforms: Option<Arc<[Platform]>>,
}

struct Guest {
    place: Place,
    machine_warmth: Weak<()>,
    warmth: Option<Arc<()>>,
    egress: Arc<EgressOrder>,
    /// That of its checkpoint, if it has one.
    age: u64,
}

struct Handle {
    place: Place,
    uid: Uid,
    has_ended: Arc<Notify>,
}

impl Driver for Machine {
    const HAS_GUEST: bool = false;

    type Content = Content;

    fn runtime_for(&self, _: &BootSpec) -> anyhow::Result<&dyn Runtime> {
        Ok(self)
    }

    fn uptime(&self) -> Duration {
        self.place.shared.with(|world| world.uptime(self.place.host))
    }

    fn wall_clock(&self) -> Timestamp {
        self.place.shared.with(|world| world.clock(world.hosts[self.place.host].clock_offset))
    }

    fn platforms(&self) -> Option<Arc<[Platform]>> {
        self.platforms.clone()
    }

    async fn precopy(&self, sandbox: &Resident, order: &SaveOrder) -> Result<Option<Precopy>, SaveError> {
        checkpoints::precopy(&self.place, sandbox.allocation.uid.plain(), order).await.map(|()| None)
    }

    async fn save(
        &self,
        sandbox: &Resident,
        order: &SaveOrder,
        _: Option<Precopy>,
        _: &WorkerId,
    ) -> Result<Checkpoint, SaveError> {
        checkpoints::save(&self.place, sandbox.allocation.uid.plain(), order).await
    }

    async fn load(&self, allocation: &Allocation, order: &RestoreOrder) -> anyhow::Result<Loaded<Content>> {
        let content = checkpoints::load(&self.place, allocation.uid.plain(), order).await?;
        Ok(Loaded { env: content.env.clone(), history: Default::default(), content })
    }

    async fn restore(
        &self,
        content: Content,
        order: &RestoreOrder,
        _: &Allocation,
        _: &SandboxSpec,
    ) -> anyhow::Result<Box<dyn Prepared>> {
        let own = if order.keeps == Saved::Memory { Sight::MemoryRestored } else { Sight::FilesRestored };
        self.place
            .call(|world| world.tally.count(if order.is_copy { Sight::CopyRestored } else { own }))
            .await;
        Ok(self.boot(content.age).await)
    }

    fn note_attempt(&self, attempt: Attempt) -> anyhow::Result<()> {
        self.place.if_alive(|world| world.hosts[self.place.host].attempted.push(attempt));
        Ok(())
    }

    fn note_exit(&self, exit: &Report) {
        self.place.if_alive(|world| world.hosts[self.place.host].exits.push(exit.clone()));
    }
}

impl Runtime for Machine {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn start(&self, _: BootSpec, _: Purpose) -> BoxFuture<'_, anyhow::Result<Box<dyn Prepared>>> {
        Box::pin(async { Ok(self.boot(0).await) })
    }
}

impl Machine {
    async fn boot(&self, age: u64) -> Box<dyn Prepared> {
        let span = self.place.call(|world| {
            let longest = if world.strikes(Fault::StartSlow) { 12_000 } else { 50 };
            world.span(1..=longest)
        });
        sleep(span.await).await;
        Box::new(Guest {
            place: self.place.clone(),
            machine_warmth: self.warmth.clone(),
            warmth: None,
            egress: Arc::default(),
            age,
        })
    }
}

impl Guest {
    fn begin(
        &self,
        world: &mut World,
        allocation: &Allocation,
        lease: Lease,
        spec: &SandboxSpec,
    ) -> anyhow::Result<Handle> {
        let (host, uid) = (self.place.host, allocation.uid.plain());
        ensure!(!world.hosts[host].is_broken && !world.strikes(Fault::StartFailed), "it did not start");
        world.note(format_args!("host {host}: sandbox {uid} starts, {lease:?}"));
        world.check_start(&self.place, allocation, lease);
        let has_env =
            world.history.sandboxes.get(&uid).is_some_and(|life| life.has_env && !life.is_of_lost_log);
        let is_whole =
            spec.env.expose().values().all(|value| value == SECRET) && !(has_env && spec.env.is_empty());
        world.require(is_whole, Rule::NothingLost, format_args!("sandbox {uid} starts without its env"));
        world.check_has_values(&self.egress);
        if self.warmth.is_some() {
            world.tally.count(Sight::WarmSandboxTaken);
        }
        let exits_at =
            (!world.weather.is_calm && world.chance(0.2)).then(|| Instant::now() + world.span(0..=20_000));
        let has_ended = Arc::<Notify>::default();
        let process = Process {
            allocation: allocation.clone(),
            lease,
            content: Content { age: self.age, env: spec.env.clone() },
            egress: self.egress.policy.clone(),
            never_ran: lease.is_frozen(),
            is_written_off: false,
            cpu_time: Duration::ZERO,
            is_busy: world.chance(0.5),
            end: None,
            exits_at,
            has_missed_a_lease: false,
            has_ended: Arc::clone(&has_ended),
        };
        world.processes.0.insert((host, uid), process);
        if !lease.is_frozen() {
            world.take_step((host, uid));
        }
        Ok(Handle { place: self.place.clone(), uid, has_ended })
    }
}

impl Prepared for Guest {
    fn is_alive(&self) -> bool {
        true
    }

    fn set_egress(&mut self, order: Arc<EgressOrder>) {
        self.egress = order;
    }

    fn warm_up(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async { self.warmth = self.machine_warmth.upgrade() })
    }

    fn activate<'a>(
        self: Box<Self>,
        allocation: &'a Allocation,
        lease: Lease,
        spec: &'a SandboxSpec,
    ) -> BoxFuture<'a, anyhow::Result<Arc<dyn Instance>>> {
        Box::pin(async move {
            let handle = self.place.call(|world| self.begin(world, allocation, lease, spec)).await?;
            drop(self);
            handle.place.shared.pause(1..=20).await;
            Ok(Arc::new(handle) as Arc<dyn Instance>)
        })
    }

    fn discard(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            sleep(Duration::from_millis(5)).await;
            drop(self);
        })
    }
}

impl Handle {
    fn read<T>(&self, look: impl FnOnce(&Process) -> T) -> Option<T> {
        self.place.shared.with(|world| world.processes.0.get(&(self.place.host, self.uid)).map(look))
    }

    async fn set_lease(&self, lease: Lease) -> io::Result<()> {
        self.place.shared.pause(1..=20).await;
        let id = (self.place.host, self.uid);
        let setting = self.place.call(|world| {
            world.check_lease(id, lease);
            world.check_freezing(id, lease);
            let (fails, is_ignored) =
                (world.strikes(Fault::LeaseChangeFailed), world.has(Plant::GuestIgnoresRenewals));
            let process = world.processes.0.get_mut(&id).ok_or(io::ErrorKind::NotFound)?;
            process.has_missed_a_lease = fails;
            if fails || process.end.is_some() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            if !is_ignored {
                process.lease = lease;
            }
            if !lease.is_frozen() {
                world.thaw(id);
            }
            Ok(())
        });
        setting.await
    }
}

impl Instance for Handle {
    fn run(&self, lease: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.set_lease(lease))
    }

    fn freeze(&self, lease: Lease) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(self.set_lease(lease))
    }

    fn set_egress<'a>(&'a self, order: &'a EgressOrder) -> BoxFuture<'a, anyhow::Result<EgressPolicy>> {
        Box::pin(async move {
            self.place.shared.pause(1..=20).await;
            let setting = self.place.call(|world| {
                world.check_has_values(order);
                let process = world.processes.0.get_mut(&(self.place.host, self.uid));
                let process = process.ok_or_else(|| anyhow::anyhow!("it has ended"))?;
                if process.egress.stamp < order.policy.stamp {
                    process.egress = order.policy.clone();
                }
                Ok(process.egress.clone())
            });
            setting.await
        })
    }

    fn saves(&self) -> Option<Saves> {
        let keeps = self.place.shared.with(|world| world.hosts[self.place.host].saves)?;
        Some(Saves { keeps, driver: None })
    }

    fn cpu_time(&self) -> Option<Duration> {
        self.read(|process| process.cpu_time)
    }

    fn traffic(&self) -> Traffic {
        Traffic { bytes: 0, connections: self.read(|process| process.is_busy.into()).unwrap_or(0) }
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.has_ended.notified())
    }

    fn end(&self) -> BoxFuture<'_, Exit> {
        Box::pin(async {
            let id = (self.place.host, self.uid);
            let removing = self.place.call(|world| {
                world.note(format_args!("host {}: sandbox {} is removed", id.0, id.1));
                world.check_removal(id);
                world.processes.0.remove(&id).map(|process| process.exit()).unwrap_or_default()
            });
            let exit = removing.await;
            self.place.shared.pause(1..=20).await;
            exit
        })
    }
}
