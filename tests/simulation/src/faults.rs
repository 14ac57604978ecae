//! The faults that strike by time. Those of a message, an append or a call are where that is modelled.

use std::time::Duration;

use sandfleet_agent::internal::Incoming;
use sandfleet_events::agent::Cause;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use crate::cloud;
use crate::state::hosts::Host;
use crate::state::servers::{Blow, Mail};
use crate::weather::Fault;
use crate::world::{Shared, World};

const TICK: Duration = Duration::from_millis(500);
/// With more, the planner may suspect the network until an operator deletes them.
const MOST_RECLAIMED: u64 = 2;

/// Also runs the executor and the guests, which go on once it is calm.
pub async fn disturb(shared: Shared) {
    let mut executor = spawn_local(cloud::execute(shared.clone()));
    loop {
        sleep(TICK).await;
        let outage = shared.with(|world| {
            world.run_guests();
            if !world.weather.is_calm {
                world.disturb_the_log();
                world.disturb_clocks();
                world.disturb_servers();
                world.disturb_a_host(&shared);
            }
            let is_restarted =
                std::mem::take(&mut world.streams.is_lost) || world.strikes(Fault::ExecutorRestarted);
            is_restarted.then(|| world.span(1..=15_000))
        });
        if let Some(outage) = outage {
            executor.abort();
            let shared = shared.clone();
            executor = spawn_local(async move {
                sleep(outage).await;
                cloud::execute(shared).await;
            });
        }
    }
}

impl World {
    /// Short, or about as long as a worker's graces, or longer.
    fn draw_outage(&mut self) -> Duration {
        let longest = self.one_of([1000, 12_000, 50_000]);
        self.span(1..=longest)
    }

    pub fn take_bus_down(&mut self, outage: Duration) {
        self.bus_is_back_at = Instant::now() + outage;
        self.post_to_all(Mail::Disconnected);
        self.after(outage, |world| {
            (0..world.hosts.len()).for_each(|host| world.tell_agent(host, Incoming::ConnectionChanged));
        });
    }

    fn disturb_servers(&mut self) {
        if self.is_bus_up() && self.strikes(Fault::BusDown) {
            let outage = self.draw_outage();
            self.take_bus_down(outage);
        } else if self.is_bus_up() && self.strikes(Fault::LongOutage) {
            let outage = self.span(60_000..=240_000);
            self.take_bus_down(outage);
        }
        if self.blobs.is_up() && self.strikes(Fault::StoreDown) {
            self.blobs.is_back_at = Instant::now() + self.draw_outage();
        }
        let offices = self.open_offices();
        let Some(server) = self.pick(&offices).map(|office| self.offices[office].server) else { return };
        if self.servers[server].is_hit {
            return;
        }
        if self.strikes(Fault::LeaderKilled) {
            self.hit(server, Blow::Kill);
        } else if self.strikes(Fault::LeaderFrozen) {
            self.hit(server, Blow::Freeze);
        }
    }

    fn disturb_a_host(&mut self, shared: &Shared) {
        let running = self.those_hosts(|host| host.agent.is_some());
        let Some(host) = self.pick(&running) else { return };
        let (outage, is_rented) = (self.draw_outage(), self.hosts[host].rental.is_some());
        let reclaimed = self.tally.faults.get(&Fault::MachineReclaimed).copied().unwrap_or(0);
        let sandbox = self.processes.living().map(|(id, _)| id).find(|id| id.0 == host);
        if self.strikes(Fault::AgentRestarted) {
            self.restart(shared, host, outage);
        } else if self.strikes(Fault::HostRebooted) {
            for process in self.processes.on(host).filter(|process| process.end.is_none()) {
                // Nothing is synced, so its folder may be as the restore left it.
                process.never_ran = process.allocation.binding > 0;
                process.finish(Err(Cause::Vanished));
            }
            self.hosts[host].first_epoch_of_boot = self.hosts[host].epoch.next();
            self.restart(shared, host, outage);
        } else if self.strikes(Fault::HostWiped) {
            self.processes.wipe(host);
            self.hosts[host].attempted.clear();
            self.hosts[host].first_epoch_of_boot = 1.into();
            self.hosts[host].exits.clear();
            self.wishes.contested.insert(self.hosts[host].id.clone());
            self.hosts[host].instance = self.draw_instance();
            self.hosts[host].epoch = Default::default();
            self.restart(shared, host, outage);
        } else if !is_rented && self.strikes(Fault::HostDoubled) {
            let (id, capacity) = (self.hosts[host].id.clone(), self.hosts[host].capacity);
            let double = self.add_host(id, capacity, None);
            self.start_agent(shared, double);
            self.after(outage, move |world| world.destroy(double));
        } else if self.strikes(Fault::HostCutOff) {
            self.cut_off(host, outage);
        } else if self.strikes(Fault::HostBroken) {
            self.hosts[host].is_broken = true;
            self.after(outage, move |world| world.hosts[host].is_broken = false);
        } else if is_rented && reclaimed < MOST_RECLAIMED && self.strikes(Fault::MachineReclaimed) {
            self.destroy(host);
        } else if let Some(id) = sandbox.filter(|_| self.strikes(Fault::SandboxKilled)) {
            let cause = self.one_of([Cause::OutOfMemory, Cause::Vanished]);
            self.end_process(id, Err(cause));
        } else if self.strikes(Fault::HostClockJumped) {
            self.hosts[host].clock_offset = self.draw_wrong_clock();
        } else if self.strikes(Fault::ClockStepped) {
            self.hosts[host].clock_offset = self.draw_skew();
        }
    }

    fn restart(&mut self, shared: &Shared, host: usize, outage: Duration) {
        self.kill_agent(host);
        self.start_agent_after(outage, shared, host);
    }

    /// One way or both, and sometimes with the rest of its pool.
    fn cut_off(&mut self, host: usize, outage: Duration) {
        let (pool, until) = (self.hosts[host].pool(), Instant::now() + outage);
        let hosts =
            if self.chance(0.2) { self.those_hosts(|other| other.pool() == pool) } else { vec![host] };
        let (is_deaf, is_mute) = self.one_of([(true, true), (true, false), (false, true)]);
        self.note(format_args!("hosts {hosts:?} for {outage:?}: deaf {is_deaf}, mute {is_mute}"));
        for host in hosts {
            if is_deaf {
                self.hosts[host].deaf_until = until;
            }
            if is_mute {
                self.hosts[host].mute_until = until;
            }
        }
    }

    /// Whether nothing is left of any fault.
    pub fn has_recovered(&self) -> bool {
        let is_ailing = |host: &Host| {
            host.is_broken
                || self.those_hosts(|other| other.id == host.id).len() > 1
                || host.is_cut_off()
                || (host.run > 0 && host.agent.is_none())
        };
        self.is_bus_up()
            && self.blobs.is_up()
            && self.restores.is_over()
            && self.servers.iter().all(|server| !server.is_hit)
            && self.those_hosts(is_ailing).is_empty()
    }
}
