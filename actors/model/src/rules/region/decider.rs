//! Takes the Region's commands, and passes each to its rule.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use sandfleet_events::{RegionChange, Timestamp};

use super::barrier::BARRIER_CHECK_INTERVAL;
use super::state::{RegionDecider, RestoreBarrier};
use crate::rules::commands::actors::{PlannerCommand, RegionCommand};
use crate::rules::commands::batch::Batch;
use crate::rules::commands::output::{Output, RegionTell};
use crate::rules::shared::Shared;

const SHORTEST_SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const EXPIRY_INTERVAL: Duration = Duration::from_millis(50);

impl RegionDecider {
    pub fn new(shared: Rc<Shared>, now: Timestamp) -> Self {
        Self {
            planners: HashMap::new(),
            workers: HashSet::new(),
            reserved: HashMap::new(),
            held: BTreeMap::new(),
            barrier: RestoreBarrier::if_due(&shared.settings(), now),
            tokens_by_proof: None,
            changing: HashMap::new(),
            tombstones: shared.view.tombstones(),
            waiting_controls: None,
            deleted_tenant: None,
            secret_watchers: BTreeMap::new(),
            volumes: Default::default(),
            warm_wanted: shared.view.warm_wanted(),
            shared,
            now,
            output: Output::default(),
        }
    }

    /// Starts every other actor that the view calls for.
    pub fn begin(&mut self) -> Output<RegionTell> {
        self.review_awaited_agents();
        self.recover();
        std::mem::take(&mut self.output)
    }

    pub fn decide(&mut self, command: RegionCommand, now: Timestamp) -> Output<RegionTell> {
        self.now = now;
        self.carry_out(command);
        std::mem::take(&mut self.output)
    }

    /// Dropping ended sandboxes is an event, so every replay drops the same ones whatever its settings.
    pub fn wake(&mut self, now: Timestamp) -> Output<RegionTell> {
        self.now = now;
        let ended_before = now - self.shared.settings().leases.keep_ended;
        if self.shared.view.earliest_end().is_some_and(|ended_at| ended_at < ended_before) {
            self.record(Batch::of(RegionChange::EndedSandboxesDropped { ended_before }));
        }
        self.expire_hibernated();
        if self.shared.settings().hints.awaits_agents {
            self.review_awaited_agents();
        }
        for claim in self.lift_barrier_if_due() {
            self.carry_out(claim);
        }
        std::mem::take(&mut self.output)
    }

    /// Call it after [`Self::wake`].
    pub fn next_wake(&self) -> Timestamp {
        let sweep = SHORTEST_SWEEP_INTERVAL.max(self.shared.settings().leases.keep_ended / 60);
        // A sandbox that hibernates after this call may end before the next sweep.
        let sweep = sweep.min(SHORTEST_SWEEP_INTERVAL.max(self.shared.settings().leases.max_paused / 60));
        let is_waiting = self.barrier.is_some() || self.shared.settings().hints.awaits_agents;
        let next = self.now + if is_waiting { BARRIER_CHECK_INTERVAL } else { sweep };
        self.next_hibernated_expiry().map_or(next, |expiry| next.min(expiry.max(self.now + EXPIRY_INTERVAL)))
    }

    fn carry_out(&mut self, command: RegionCommand) {
        match command {
            RegionCommand::Claim { tenant, claim, reply } => self.claim(tenant, claim, reply),
            RegionCommand::Manifest(request, reply) => self.change_sandbox_manifest(request, reply),
            RegionCommand::Settled(key) => {
                self.volumes.claimed.remove(&key);
                for command in self.reserved.remove(&key).unwrap_or_default() {
                    self.carry_out(command);
                }
            }
            RegionCommand::Request(request) => self.route(request),
            RegionCommand::Register { worker, reply } => self.register_ahead(worker, reply),
            RegionCommand::Operate { worker, operation, reply } => self.operate(&worker, operation, reply),
            RegionCommand::Signal { worker, signal, pass } => self.signal(&worker, signal, pass),
            RegionCommand::Found(findings) => self.take_findings(*findings),
            RegionCommand::Adopted { key, unadopted } => {
                self.held.extend(unadopted.map(|claim| (claim.uid, *claim)));
                self.record_with_id_reserved(key, Batch::default());
            }
            RegionCommand::Deleted(worker) => {
                self.workers.remove(&worker);
                self.output.tells.push(RegionTell::ForgetWorker(worker));
            }
            RegionCommand::Tombstoned(machine) => self.tombstones.add(machine),
            RegionCommand::RetireUnregistered { pool, machine, reason } => {
                self.retire_unregistered(pool, machine, reason);
            }
            RegionCommand::Configure { pool, changes, cas, reply } => {
                let answer = self.configure(&pool, changes, cas, &reply.caller);
                self.answer(reply, answer);
            }
            RegionCommand::Control(control, reply) => self.queue_control(control, reply),
            RegionCommand::ChangeKeys(change, reply) => {
                let answer = self.change_keys(change, reply.caller.token.clone());
                self.answer(reply, answer);
            }
            RegionCommand::Collect { parts, is_second_look, reply } => {
                self.collect(parts, is_second_look, reply)
            }
            RegionCommand::WatchSecrets { worker, tenant, seen } => {
                self.watch_secrets(worker, tenant, seen.as_ref())
            }
            RegionCommand::TokensRevoked => self.review_lockouts(),
            RegionCommand::NextControl => {
                self.deleted_tenant = None;
                self.volumes.deleted = None;
                self.announce_deletions();
                self.announce_secrets();
                self.review_lockouts();
                self.announce_warm_templates();
                self.take_next_control();
            }
            RegionCommand::Configured(pool) => self.note_committed(&pool),
            RegionCommand::Inventory { pool, reported, reply } => {
                let checked = self.check_room_for(&pool);
                self.ask_planner(&pool, checked, reply, |reply| PlannerCommand::Inventory(reported, reply));
            }
            RegionCommand::ShowPlan { pool, reply } => {
                self.ask_planner(&pool, self.check_exists(&pool), reply, PlannerCommand::ShowPlan);
            }
            RegionCommand::Roll { pool, reply } => {
                self.ask_planner(&pool, self.check_exists(&pool), reply, PlannerCommand::Roll);
            }
            RegionCommand::Idle { pool, commands } => {
                // With a command still on its way, it is not idle.
                if self.planners.get(&pool).is_some_and(|&sent| sent == commands) {
                    self.planners.remove(&pool);
                    self.output.tells.push(RegionTell::StopPlanner(pool));
                }
            }
        }
    }
}
