//! Users who claim, renew, pause, move, copy and release, and an operator who gets in their way.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rand::RngExt;
use sandfleet_events::{
    Claim, Digest, LeaseRequest, PoolId, SandboxKey, SandboxState, Saved, Template, Timestamp, Token, Worker,
};
use sandfleet_model::{LeaseChange, Operation};
use serde_json::json;
use tokio::task::spawn_local;

use crate::requests::{ask, ask_as, tenant_of};
use crate::state::calls::Request;
use crate::state::scenario::{SECRET, SNAPSHOT, scaled_pool};
use crate::world::{Shared, World, parsed};

const CLAIM_ATTEMPTS: usize = 6;
/// Longer than the fleet may take to heal, so that an expiry cannot hide a lost order.
const LONG_TTL_SECONDS: u64 = 900;
/// Long enough for several pauses and moves.
const SESSION_TTL_SECONDS: u64 = 45;

/// Claims come in bursts, so that the scaled pool both grows and shrinks.
pub async fn use_the_fleet(shared: Shared) {
    let mut claims = 0;
    while !shared.with(|world| world.weather.is_calm) {
        let (count, pool, longest) = shared.with(|world| {
            let pool = world.one_of([PoolId::default(), scaled_pool()]);
            (world.one_of([1, 1, 2, 3, 9]), pool, world.one_of([500, 4000, 4000, 20_000]))
        });
        for _ in 0..count {
            claims += 1;
            let claim = shared.with(|world| world.draw_claim(claims, &pool));
            spawn_local(use_a_sandbox(shared.clone(), None, claim));
        }
        shared.pause(0..=longest).await;
    }
}

/// With no token, it is of the tenant `default`.
pub async fn use_a_sandbox(shared: Shared, token: Option<Token>, claim: Claim) {
    let Some(id) = claim.id.clone() else { return };
    let key = SandboxKey { tenant: tenant_of(token.as_ref()), id };
    let is_session = claim.ttl_seconds >= Some(SESSION_TTL_SECONDS) && shared.with(|world| world.chance(0.8));
    let is_outbound = claim.egress.is_some();
    let request = shared.with(|world| {
        if token.is_none() && world.chance(0.15) { Request::Queue(claim) } else { Request::Claim(claim) }
    });
    for _ in 0..CLAIM_ATTEMPTS {
        if ask_as(&shared, token.clone(), request.clone()).await.is_some() {
            break;
        }
        shared.pause(100..=2000).await;
    }
    while shared.with(|world| world.chance(if is_session { 0.95 } else { 0.8 })) {
        tokio::time::sleep(shared.with(|world| world.draw_pause(&key))).await;
        let draw = |world: &mut World| match is_session {
            _ if world.weather.is_calm => None,
            _ if is_outbound && world.chance(0.3) => {
                Some(Request::Egress(key.clone(), parsed(egress(world.random.random_range(0..4)))))
            }
            true => world.draw_step_of_session(&key),
            false => Some(world.draw_use(&key)),
        };
        let Some(request) = shared.with(draw) else { return };
        ask_as(&shared, token.clone(), request).await;
    }
}

/// Keeps a sandbox's checkpoint as a template. By then the sandbox may have let it go, and the collector may have it.
pub async fn take_snapshots(shared: Shared) {
    while let Some(request) = shared.with(|world| (!world.weather.is_calm).then(|| world.draw_snapshot())) {
        shared.pause(0..=4000).await;
        ask(&shared, request).await;
        shared.pause(0..=10_000).await;
    }
}

pub async fn review_what_is_held(shared: Shared) {
    while !shared.with(|world| world.weather.is_calm) {
        shared.pause(2000..=30_000).await;
        join_all(
            shared.with(|world| world.decide_on_held()).into_iter().map(|request| ask(&shared, request)),
        )
        .await;
    }
}

pub async fn operate(shared: Shared) {
    let longest = shared.with(|world| world.one_of([4000, 15_000, 60_000]));
    while let Some(request) = shared.with(|world| (!world.weather.is_calm).then(|| world.draw_operation())) {
        ask(&shared, request).await;
        shared.pause(0..=longest).await;
    }
}

fn egress(number: u64) -> serde_json::Value {
    let host = format!("host{number}.test");
    json!({"allow": [host], "headers": [{"host": host, "header": "X-Key", "value": SECRET}]})
}

/// The shared template `t`.
pub fn template(image: &str, warm: u32, pool: &PoolId) -> Template {
    let (key, digest) = (parsed(json!({"name": "t"})), Digest::of(&[image.as_bytes()]));
    let mut template =
        Template::new(key, digest, &Default::default(), image.to_owned(), Timestamp::default());
    template.settings = parsed(json!({"warm": warm, "warm_pool": pool}));
    template
}

impl World {
    fn draw_claim(&mut self, number: u64, pool: &PoolId) -> Claim {
        let id = if self.chance(0.08) { self.random.random_range(1..=number) } else { number };
        let ends_at = self.chance(0.1).then(|| self.now() + self.span(0..=30_000));
        parsed(json!({
            "id": format!("s{id}"),
            "labels": {"claim": number.to_string()},
            "pool": pool,
            "cpu_millis": self.one_of([500, 500, 1000, 2000]),
            "ttl_seconds": self.one_of([1, 3, 8, 8, 20, 20, SESSION_TTL_SECONDS, SESSION_TTL_SECONDS, LONG_TTL_SECONDS]),
            "shutdown_time": ends_at,
            "priority": self.one_of([20, 50, 50, 80]),
            "on_deadline": self.one_of(["end", "end", "pause"]),
            "template": self.chance(0.35).then(|| self.one_of(["t", "t", SNAPSHOT])),
            "idle_pause_seconds": self.chance(0.2).then(|| self.one_of([1, 4])),
            "movable": self.chance(0.85),
            "network": number.is_multiple_of(5).then_some("outbound"),
            "egress": number.is_multiple_of(5).then(|| egress(0)),
            "env": self.chance(0.2).then(|| json!({"KEY": SECRET})),
        }))
    }

    /// Often until just about the deadline, where a renewal races the reaping.
    fn draw_pause(&mut self, key: &SandboxKey) -> Duration {
        let deadline = self.disk.view.sandbox(key).ok().and_then(|sandbox| sandbox.show().status.deadline);
        match deadline.map(|deadline| deadline.since(self.now())) {
            Some(left) if left.as_secs() < 30 && self.chance(0.3) => left.saturating_sub(self.span(0..=50)),
            _ => {
                let longest = self.one_of([10, 1000, 8000]);
                self.span(0..=longest)
            }
        }
    }

    /// Any request, whether or not it suits the sandbox's state.
    fn draw_use(&mut self, key: &SandboxKey) -> Request {
        let lease = LeaseRequest::For(Duration::from_secs(self.one_of([1, 5, 15, 30, LONG_TTL_SECONDS])));
        match self.random.random_range(0..20) {
            0..3 => Request::Release(key.clone()),
            3..5 => self.draw_move(key),
            5..8 => Request::Change(key.clone(), self.draw_pausing()),
            8..11 => Request::Change(key.clone(), self.draw_resuming(lease)),
            _ => Request::Change(key.clone(), LeaseChange::Renew(lease)),
        }
    }

    /// A session keeps its sandbox on the move. None once that is over.
    fn draw_step_of_session(&mut self, key: &SandboxKey) -> Option<Request> {
        let status = self.disk.view.sandbox(key).ok()?.show().status;
        let lease = self.one_of([LeaseRequest::Default, LeaseRequest::For(Duration::from_secs(60))]);
        let change = match (status.state, self.random.random_range(0..10)) {
            (SandboxState::Ended | SandboxState::Crashed, _) => return None,
            (SandboxState::Paused, 0..6) if status.saved == Some(Saved::Files) => LeaseChange::Restart(lease),
            (SandboxState::Paused, 0..6) => self.draw_resuming(lease),
            (SandboxState::Running, 0..6) => return Some(self.draw_move(key)),
            (_, 6..9) => self.draw_pausing(),
            _ => LeaseChange::Renew(lease),
        };
        Some(Request::Change(key.clone(), change))
    }

    fn draw_pausing(&mut self) -> LeaseChange {
        let keeps = if self.chance(0.1) { Saved::Files } else { Saved::Memory };
        LeaseChange::Pause { keeps, hibernates: self.chance(0.4) }
    }

    fn draw_resuming(&mut self, lease: LeaseRequest) -> LeaseChange {
        let (resume, wake) = (LeaseChange::Resume(lease), LeaseChange::Wake(lease));
        self.one_of([resume, resume, resume, wake, wake, LeaseChange::Restart(lease)])
    }

    fn draw_move(&mut self, key: &SandboxKey) -> Request {
        let workers: Vec<_> = self.disk.view.workers().map(|worker| worker.id).collect();
        Request::Move(key.clone(), self.pick(&workers).filter(|_| self.chance(0.3)))
    }

    fn draw_snapshot(&mut self) -> Request {
        let of_default = self.history.sandboxes.values().filter(|life| life.owner.is_none());
        let checkpoints: Vec<Arc<_>> = of_default.filter_map(|life| life.saving.checkpoint.clone()).collect();
        let mut snapshot = template("one", 0, &PoolId::default());
        snapshot.name = parsed(json!(SNAPSHOT));
        snapshot.checkpoint = self.pick(&checkpoints).filter(|_| self.chance(0.8));
        if snapshot.checkpoint.is_some() {
            Request::Save(snapshot)
        } else {
            Request::DeleteTemplate(snapshot.key())
        }
    }

    fn draw_operation(&mut self) -> Request {
        let workers: Vec<_> = self.disk.view.workers().collect();
        match (self.random.random_range(0..10), self.pick(&workers)) {
            (0..6, Some(worker)) => Request::Operate(worker.id.clone(), self.draw_operation_on(&worker)),
            (6, _) => Request::Roll,
            (7, _) => Request::Schedule(parsed(json!({
                "algorithm": self.one_of(["lease", "binpack", "spread"]),
                "pause_placement": self.chance(0.15),
                "preemption": {"service": self.chance(0.6)},
            }))),
            _ => {
                let pool = self.one_of([PoolId::default(), scaled_pool()]);
                Request::Save(template(self.one_of(["one", "two"]), self.one_of([0, 2, 5]), &pool))
            }
        }
    }

    fn draw_operation_on(&mut self, worker: &Worker) -> Operation {
        match self.random.random_range(0..8) {
            0 => Operation::Cordon { uid: None },
            1..4 => Operation::Uncordon { uid: None },
            4 | 5 => Operation::Drain { uid: None, within: self.chance(0.7).then(|| self.span(0..=10_000)) },
            6 => Operation::Delete { uid: None, version: None },
            _ => Operation::Update(parsed(
                json!({"uid": worker.uid, "version": worker.version, "epoch": worker.epoch.next()}),
            )),
        }
    }
}
