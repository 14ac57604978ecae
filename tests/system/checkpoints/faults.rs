//! Each part of the system fails at each step of a save, a resume and a move. The sandbox must end up in one place,
//! with the memory that it last had.

use serde_json::{Value, json};

use super::{Fleet, Keeper};
use crate::harness::{Fault, S3, has, until};

/// A failure comes as soon as the log has one of these, and so meets the work that the event sets off.
const SAVE_STEPS: [&str; 2] = ["SandboxSaveStarted", "SandboxSaved"];
const RESUME_STEPS: [&str; 2] = ["SandboxBound", "SandboxResumed"];
const MOVE_STEPS: [&str; 3] = ["SandboxSaveStarted", "SandboxDeparted", "SandboxResumed"];

enum Victim {
    Agents,
    Leader,
    Nats,
    BlobStore(Box<S3>),
}

struct Trial {
    keeper: Keeper,
    fleet: Fleet,
    victim: Victim,
}

impl Trial {
    async fn run(victim: Victim, driver: &str) {
        let config = if let Victim::BlobStore(s3) = &victim { s3.config() } else { String::new() };
        // With no cache, every restore needs the blob store.
        let options = format!("--driver {driver} --checkpoint-cache-mib 0");
        let fleet = Fleet::start_with(&options, 2, &format!("not_ready_after = '1m'\n{config}")).await;
        let keeper = fleet.keeper(json!({"id": "a", "env": {"KEY": "a value"}})).await;
        let mut trial = Self { keeper, fleet, victim };
        for (save_step, resume_step) in SAVE_STEPS.into_iter().zip(RESUME_STEPS) {
            let hibernated = json!({"state": "paused", "saved": "memory", "worker": null});
            trial.disturb("pause?wait=hibernated", json!({}), save_step, hibernated).await;
            trial.fleet.until_copies(&trial.keeper.uid, 0).await;
            trial
                .disturb("resume", json!({}), resume_step, json!({"state": "running", "confirmed": true}))
                .await;
            trial.check().await;
        }
        for step in MOVE_STEPS {
            let other = if trial.fleet.worker_of("a").await == "w1" { "w2" } else { "w1" };
            let moved = json!({"state": "running", "confirmed": true, "worker": other});
            trial.disturb("move", json!({"worker": other}), step, moved).await;
            trial.check().await;
        }
        assert_eq!(trial.fleet.run("a", "echo $KEY").await, "a value");
        trial.fleet.finish().await;
    }

    /// Makes the request, strikes at `step`, and repeats the request as a client would until the status is `wanted`.
    async fn disturb(&mut self, route: &str, body: Value, step: &str, wanted: Value) {
        let http = self.fleet.cluster.http.clone();
        let joint = if route.contains('?') { '&' } else { '?' };
        let path = format!("sandboxes/a/{route}{joint}timeout=2s");
        let mut feed = http.feed(&format!("type={step}"), &[]).await;
        let striking = async {
            feed.until(json!({"type": step})).await;
            self.strike().await;
        };
        tokio::join!(http.post(&path, body.clone()), striking);
        until(&format!("{route} has its effect after a failure at {step}"), async || {
            let status = http.get("sandboxes/a").await.1["status"].clone();
            assert!(status["ended_at"].is_null(), "{route} at {step}: {status}");
            let is_done = has(&status, &wanted);
            if !is_done {
                http.post(&path, body.clone()).await;
            }
            is_done
        })
        .await;
    }

    async fn strike(&mut self) {
        let Fleet { agents, cluster } = &mut self.fleet;
        let processes: Vec<_> = match &self.victim {
            Victim::Agents => agents.iter_mut().collect(),
            Victim::Leader => vec![&mut cluster.server],
            Victim::Nats => cluster.nats_nodes().collect(),
            Victim::BlobStore(s3) => {
                s3.set_fault(Fault::Down);
                // Long enough for a dump to end and meet it. Nothing is awaited, since some steps need no store.
                tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
                return s3.set_fault(Fault::None);
            }
        };
        for process in processes {
            process.kill().await;
            process.start_again();
        }
    }

    async fn check(&mut self) {
        self.fleet.cluster.http.until_leading().await;
        self.keeper.check(&self.fleet.cluster.http).await;
        self.fleet.until_copies(&self.keeper.uid, 1).await;
    }
}

#[tokio::test]
async fn agents_of_runc_are_killed_at_each_step() {
    Trial::run(Victim::Agents, "runc").await;
}

#[tokio::test]
async fn agents_of_runsc_are_killed_at_each_step() {
    Trial::run(Victim::Agents, "runsc").await;
}

#[tokio::test]
async fn the_leader_is_killed_at_each_step() {
    Trial::run(Victim::Leader, "runc").await;
}

#[tokio::test]
async fn nats_is_killed_at_each_step() {
    Trial::run(Victim::Nats, "runc").await;
}

#[tokio::test]
async fn the_blob_store_is_down_at_each_step() {
    Trial::run(Victim::BlobStore(Box::new(S3::start().await)), "runc").await;
}
