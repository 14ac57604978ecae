//! With the faults over, the fleet must heal, finish every job, and have all its room to give again.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::join_all;
use sandfleet_events::{LeaseRequest, Owner, PoolId, Sandbox, SandboxKey, SandboxState, Worker, WorkerState};
use sandfleet_model::{LeaseChange, Operation, View};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::clients::template;
use crate::requests::ask;
use crate::state::calls::Request;
use crate::state::rules::Rule;
use crate::state::scenario::{LONGEST_DELAY_MILLIS, LOST_AFTER, MIN_MACHINES};
use crate::tally::Sight;
use crate::world::{Shared, World, parsed};

const POLL: Duration = Duration::from_secs(2);
/// A dead worker must be lost, which a suspicion of the network can put off once.
const HEALING: Duration = LOST_AFTER.saturating_mul(3);
/// A worker can be set aside for 10 minutes, and a group backed off for longer.
const SETTLING: Duration = Duration::from_mins(30);
/// A user who has had no answer tries again for this long.
const RETRYING: Duration = Duration::from_secs(35);
/// A collector looks every few seconds, and the last chunk of a slow save may land this late.
const COLLECTING: Duration = Duration::from_mins(1);
const WARM: u32 = 2;
const MOST_STEPS_AT_ONCE: u32 = 50_000;

pub async fn require_progress(shared: &Shared) {
    let calm_at = Instant::now();
    sleep(Duration::from_millis(LONGEST_DELAY_MILLIS)).await;
    while !shared.with(|world| world.has_recovered()) {
        sleep(POLL).await;
    }
    until(shared, Rule::Restores, HEALING, World::check_all_is_adopted, World::chores_after_a_loss).await;
    until(
        shared,
        Rule::AnyDelivery,
        HEALING,
        World::check_hosts_agree_with_the_log,
        World::chores_after_a_loss,
    )
    .await;
    join_all(shared.with(|world| world.last_resumes()).into_iter().map(|resume| ask(shared, resume))).await;
    let is_quiet = |_: &World| {
        ensure!(calm_at.elapsed() > RETRYING, "claims may still come");
        Ok(())
    };
    until(
        shared,
        Rule::AnyDelivery,
        SETTLING,
        |world| is_quiet(world).and_then(|()| world.check_is_settled()),
        World::chores,
    )
    .await;
    until(shared, Rule::OtherPartsGo, COLLECTING, World::check_store_is_empty, World::chores).await;
    // Only if no room has leaked can every worker be filled.
    let fillers = shared.with(|world| world.fillers());
    let count = fillers.len();
    join_all(fillers.into_iter().map(|claim| ask(shared, claim))).await;
    let all_run = |world: &World| {
        let live = world.live_sandboxes();
        let running = live.iter().filter(|sandbox| sandbox.status.state == SandboxState::Running);
        ensure!(
            running.count() == count,
            "{count} claims that fit the empty workers do not all run: {live:?}"
        );
        Ok(())
    };
    until(shared, Rule::AnyDelivery, Duration::from_secs(5), all_run, |_| Vec::new()).await;
    shared.with(|world| {
        let replayed = View::default();
        world.catch_up(&replayed);
        if world.failure.is_none() {
            world.tally.count(Sight::FleetSettled);
        }
    });
}

async fn until(
    shared: &Shared,
    rule: Rule,
    patience: Duration,
    check: impl Fn(&World) -> anyhow::Result<()>,
    chores: impl Fn(&World) -> Vec<Request>,
) {
    let began = Instant::now();
    while let Err(why) = shared.with(|world| check(world)) {
        let is_patient = began.elapsed() < patience;
        shared
            .with(|world| world.require(is_patient, rule, format_args!("after {patience:?} of calm, {why}")));
        join_all(shared.with(|world| chores(world)).into_iter().map(|chore| ask(shared, chore))).await;
        sleep(POLL).await;
    }
}

impl World {
    /// Virtual time stands still while actors pass a message round, so the run would never end.
    pub fn check_time_moves(&mut self) {
        let (now, (instant, reads)) = (Instant::now(), self.clock_reads);
        self.clock_reads = (now, if now == instant { reads + 1 } else { 0 });
        let moves = self.clock_reads.1 < MOST_STEPS_AT_ONCE;
        self.require(moves, Rule::AnyDelivery, format_args!("the actors pass messages round without end"));
    }

    /// A flood is many steps at one instant too.
    pub fn allow_for_a_flood(&mut self) {
        self.clock_reads.1 = 0;
    }

    /// After a restore into an empty NATS, the operator decides on what is held, and deletes machines that are gone.
    fn chores_after_a_loss(&self) -> Vec<Request> {
        if !self.restores.has_lost {
            return Vec::new();
        }
        let gone = self
            .disk
            .view
            .workers()
            .filter(|worker| self.those_hosts(|host| host.id == worker.id).is_empty());
        let deletions =
            gone.map(|worker| Request::Operate(worker.id, Operation::Delete { uid: None, version: None }));
        deletions.chain(self.decide_on_held()).collect()
    }

    fn live_sandboxes(&self) -> Vec<Sandbox> {
        self.disk.view.live_sandboxes(None, false).map(|(_, sandbox)| sandbox.show()).collect()
    }

    /// They put every checkpoint that has come through the storm to the test.
    fn last_resumes(&self) -> Vec<Request> {
        let saved = self.history.sandboxes.values().filter(|life| life.saving.is_saved);
        saved
            .map(|life| Request::Change(life.key.clone(), LeaseChange::Resume(LeaseRequest::Default)))
            .collect()
    }

    fn check_hosts_agree_with_the_log(&self) -> anyhow::Result<()> {
        for ((host, uid), _) in self.processes.living() {
            let id = &self.hosts[host].id;
            let is_expected = self.history.is_bound_to(uid, id) || self.history.scaled_in.contains(id);
            ensure!(is_expected, "sandbox {uid} runs on {id}, and the log has it elsewhere or ended");
        }
        for Sandbox { uid, status, .. } in
            self.live_sandboxes().into_iter().filter(|sandbox| sandbox.status.worker.is_some())
        {
            ensure!(status.confirmed, "sandbox {uid} is not confirmed");
            let (_, process) = self
                .processes
                .living()
                .find(|(id, _)| id.1 == uid && Some(&self.hosts[id.0].id) == status.worker.as_ref())
                .with_context(|| format!("sandbox {uid} is dead, and the log has it live"))?;
            let is_as_logged = self.history.sandboxes[&uid].leases.keys().last()
                == Some(&process.lease.version)
                && process.lease.is_paused == (status.state == SandboxState::Paused);
            ensure!(is_as_logged, "sandbox {uid} has {:?}, and the log says {status:?}", process.lease);
        }
        Ok(())
    }

    /// The operator undoes only the operator's own work, and users release only what would last for long.
    fn chores(&self) -> Vec<Request> {
        let view = &self.disk.view;
        let held = view.workers().filter(|worker| {
            worker.status.cordoned_by == Some(Owner::Operator)
                || (worker.pool == PoolId::default() && worker.status.state != WorkerState::Active)
        });
        let mut chores: Vec<_> =
            held.map(|worker| Request::Operate(worker.id, Operation::Uncordon { uid: None })).collect();
        let lasting = self
            .live_sandboxes()
            .into_iter()
            .filter(|sandbox| sandbox.status.deadline > Some(self.now() + Duration::from_mins(1)));
        chores.extend(lasting.map(|Sandbox { tenant, id, .. }| Request::Release(SandboxKey { tenant, id })));
        chores.extend(self.history.templates.keys().cloned().map(Request::DeleteTemplate));
        chores.extend(self.chores_after_a_loss());
        if view.scheduler().settings.pause_placement {
            chores.push(Request::Schedule(parsed(json!({"pause_placement": false}))));
        }
        let steady = template("one", WARM, &PoolId::default());
        let wanted = view
            .template(&Default::default(), &steady.name)
            .map(|saved| (saved.settings.warm_pool.clone(), saved.settings.warm));
        if wanted.ok() != Some((PoolId::default(), WARM)) {
            chores.push(Request::Save(steady));
        }
        chores
    }

    fn check_is_settled(&self) -> anyhow::Result<()> {
        let live =
            self.history.sandboxes.iter().find(|(_, life)| life.ended_at.is_none() && !life.is_forgotten);
        ensure!(live.is_none(), "a claim or a lease is not over: {:?}", self.live_sandboxes());
        ensure!(self.processes.0.is_empty(), "sandboxes are left on hosts: {:?}", self.processes.0.keys());
        ensure!(self.chores().is_empty(), "the operator's requests have no effect: {:?}", self.chores());
        let hosts = || self.hosts.iter().filter(|host| !host.is_gone);
        let rented: Vec<_> = hosts().filter(|host| host.rental.is_some()).map(|host| &host.id).collect();
        ensure!(rented.len() == MIN_MACHINES, "the provider has the machines {rented:?}");
        let workers: Vec<_> = self.disk.view.workers().collect();
        for worker in &workers {
            let (status, host) = (&worker.status, hosts().find(|host| host.id == worker.id));
            let is_serving =
                status.ready && status.state == WorkerState::Active && status.set_aside_until.is_none();
            let is_as_its_host = host.is_some_and(|host| {
                (Some(&host.instance), host.epoch, host.warm_sandboxes())
                    == (status.instance.as_ref(), status.observed_epoch, status.warm as usize)
            });
            ensure!(
                is_serving && is_as_its_host && status.observed_epoch == worker.epoch,
                "a worker has not settled: {worker:?}"
            );
        }
        ensure!(workers.len() == hosts().count(), "a host has no worker");
        let warm: u32 = workers.iter().map(|worker| worker.status.warm).sum();
        ensure!(warm == WARM, "{warm} sandboxes are kept warm, and not {WARM}");
        Ok(())
    }

    /// For each worker, a claim of all its CPU. The largest come first, so that none takes another's place.
    fn fillers(&self) -> Vec<Request> {
        let mut workers: Vec<_> = self.disk.view.workers().collect();
        workers.sort_by_key(|worker| std::cmp::Reverse(worker.status.capacity.cpu_millis));
        let claim =
            |worker: Worker| json!({"pool": worker.pool, "cpu_millis": worker.status.capacity.cpu_millis});
        workers.into_iter().map(|worker| Request::Claim(parsed(claim(worker)))).collect()
    }
}
