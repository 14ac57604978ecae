//! A paused sandbox gives up its room, outlives its worker, and goes on anywhere.

use http_body_util::BodyExt;
use rustix::process::Signal;
use serde_json::json;

use super::Fleet;
use crate::harness::{assert_has, assert_says, until};

const SOON_LOST: &str = "not_ready_after = '3s'\nlost_after = '4s'";

macro_rules! with_memory {
    ($($driver:ident),*) => {$(
        mod $driver {
            #[tokio::test]
            async fn keeps_memory_through_a_pause_a_reboot_a_move_and_a_drain() {
                super::keeps_memory(stringify!($driver)).await;
            }

            #[tokio::test]
            async fn keeps_memory_through_the_loss_of_its_worker_which_never_thaws_its_copy() {
                super::outlives_its_worker(stringify!($driver)).await;
            }

            #[tokio::test]
            async fn pauses_when_idle_and_wakes_for_a_command() {
                super::pauses_when_idle(stringify!($driver)).await;
            }
        }
    )*};
}

with_memory!(runc, runsc);

async fn keeps_memory(driver: &str) {
    let mut fleet = Fleet::start(driver, 2, "").await;
    let http = fleet.cluster.http.clone();
    http.until("workers/w1", json!({"status": {"labels": {"sandfleet/checkpoints": "true"}}})).await;
    fleet.add_image().await;
    let mut keeper = fleet.keeper(json!({"id": "a", "template": "busybox", "env": {"KEY": "a value"}})).await;
    fleet.run("a", "echo kept > note").await;

    assert_has(&fleet.order("a", "pause?wait=saved", json!({})).await, json!({"saved": "memory"}));
    assert_has(&fleet.order("a", "resume", json!({})).await, json!({"saved": null, "moves": 0}));
    keeper.check(&http).await;

    let hibernated = fleet.order("a", "pause?wait=hibernated", json!({})).await;
    assert_has(&hibernated, json!({"state": "paused", "saved": "memory", "worker": null}));
    fleet.order("a", "resume", json!({})).await;
    keeper.check(&http).await;

    let worker = fleet.worker_of("a").await;
    fleet.order("a", "pause?wait=saved", json!({})).await;
    fleet.cut_power(&worker).await;
    fleet.agent(&worker).start_again();
    fleet.until_status("a", json!({"state": "paused", "worker": null})).await;
    fleet.order("a", "resume", json!({})).await;
    keeper.check(&http).await;

    let first = fleet.worker_of("a").await;
    let moved = fleet.order("a", "move", json!({})).await;
    assert_ne!(moved["worker"], first);
    keeper.check(&http).await;

    http.post(&format!("workers/{}/drain", fleet.worker_of("a").await), json!({})).await;
    fleet.until_status("a", json!({"state": "running", "worker": first})).await;
    keeper.check(&http).await;
    fleet.until_copies(&keeper.uid, 1).await;
    assert_eq!(fleet.run("a", "cat note; echo $KEY").await, "kept\na value");
    fleet.finish().await;
}

async fn outlives_its_worker(driver: &str) {
    let mut fleet = Fleet::start(driver, 2, SOON_LOST).await;
    let http = fleet.cluster.http.clone();
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    let lost = fleet.worker_of("a").await;
    fleet.order("a", "pause?wait=saved", json!({})).await;
    let folder = fleet.folders().remove(0);
    fleet.agent(&lost).kill().await;
    fleet.until_status("a", json!({"state": "paused", "saved": "memory", "worker": null})).await;
    assert_ne!(fleet.order("a", "resume", json!({})).await["worker"], lost);
    keeper.check(&http).await;

    // An agent writes the lease before it thaws, and this file outlasts the folder.
    let lease = std::fs::File::open(folder.join("lease")).unwrap();
    fleet.agent(&lost).start_again();
    fleet.until_copies(&keeper.uid, 1).await;
    assert!(sandfleet_guest_protocol::lease::Lease::read(&lease).unwrap().is_paused);

    http.until(&format!("workers/{lost}"), json!({"status": {"ready": true}})).await;
    fleet.order("a", "move", json!({"worker": lost})).await;
    keeper.check(&http).await;
    fleet.finish().await;
}

async fn pauses_when_idle(driver: &str) {
    let fleet = Fleet::start(driver, 1, "[leases]\nhibernate_after = '0s'").await;
    let http = &fleet.cluster.http;
    let spinning = ["sh", "-c", "while :; do :; done"];
    http.claim(json!({"id": "busy", "cpu_millis": 200, "idle_pause_seconds": 1, "command": spinning})).await;
    let mut keeper = fleet.keeper(json!({"id": "a", "idle_pause_seconds": 1})).await;
    for _ in 0..2 {
        fleet.until_status("a", json!({"state": "paused", "saved": "memory", "worker": null})).await;
        keeper.check(http).await;
    }
    let paused = http.history("type=SandboxPaused").await;
    assert!(!paused.is_empty() && paused.iter().all(|event| event["sandbox"] == "a"), "{paused:?}");
    fleet.finish().await;
}

#[tokio::test]
async fn bubblewrap_keeps_files_and_env_and_starts_afresh_only_if_that_is_asked_for() {
    let mut fleet = Fleet::start("bubblewrap", 1, "").await;
    let http = fleet.cluster.http.clone();
    let command = ["sh", "-c", "echo $KEY >> starts; exec sleep 1000"];
    http.claim(json!({"id": "a", "env": {"KEY": "a value"}, "command": command})).await;
    fleet.run("a", "until [ -s starts ]; do sleep 0.02; done").await;
    // Now only the guest has the value.
    fleet.agent("w1").kill().await;
    fleet.agent("w1").start_again();
    assert_has(
        &fleet.order("a", "pause?wait=saved", json!({})).await,
        json!({"saved": "files", "worker": "w1"}),
    );

    fleet.cut_power("w1").await;
    fleet.agent("w1").start_again();
    fleet.until_status("a", json!({"state": "paused", "saved": "files", "worker": null})).await;
    let (code, refusal) = http.post("sandboxes/a/resume", json!({})).await;
    assert_eq!(code, 409, "{refusal}");
    assert_says(&refusal.to_string(), "memory");
    fleet.order("a", "resume", json!({"memory": false})).await;
    let starts = fleet.run("a", "until [ $(wc -l < starts) = 2 ]; do sleep 0.02; done; cat starts").await;
    assert_eq!(starts, "a value\na value");
    fleet.finish().await;
}

#[tokio::test]
async fn an_agent_that_drains_on_stop_lets_its_sandboxes_move_or_hibernate() {
    let mut fleet = Fleet::start_with("--driver runc --drain-on-stop 1h", 2, "").await;
    let http = fleet.cluster.http.clone();
    let mut running = fleet.keeper(json!({"id": "running"})).await;
    let mut paused = fleet.keeper(json!({"id": "paused"})).await;
    let worker = fleet.worker_of("running").await;
    if fleet.worker_of("paused").await != worker {
        fleet.order("paused", "move", json!({"worker": worker})).await;
    }
    fleet.order("paused", "pause", json!({})).await;

    fleet.agent(&worker).signal(Signal::TERM);
    assert_eq!(fleet.agent(&worker).exit_code().await, Some(0));
    fleet.until_status("paused", json!({"state": "paused", "saved": "memory", "worker": null})).await;
    fleet.order("paused", "resume", json!({})).await;
    for keeper in [&mut running, &mut paused] {
        keeper.check(&http).await;
    }
    fleet.finish().await;
}

#[tokio::test]
async fn a_resume_in_the_middle_of_a_save_cancels_it_and_leaves_no_scratch_file() {
    let fleet = Fleet::start("runc", 1, "").await;
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    for _ in 0..3 {
        fleet.order("a", "pause", json!({})).await;
        assert_has(&fleet.order("a", "resume", json!({})).await, json!({"state": "running", "saved": null}));
        keeper.check(&fleet.cluster.http).await;
    }
    fleet.order("a", "pause?wait=hibernated", json!({})).await;
    until("its folder has gone", async || fleet.folders().is_empty()).await;
    fleet.order("a", "resume", json!({})).await;
    keeper.check(&fleet.cluster.http).await;
    fleet.finish().await;
}

#[tokio::test]
async fn a_drain_with_no_deadline_cuts_no_download_and_moves_the_sandbox_once_that_has_ended() {
    let fleet = Fleet::start("runc", 2, "").await;
    let http = &fleet.cluster.http;
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    let worker = fleet.worker_of("a").await;
    // It is more than the buffers on its way hold.
    fleet.run("a", "head -c 32M /dev/zero > large").await;
    let download = http.send("GET", "sandboxes/a/files?path=large", &[], "").await.unwrap();
    let mut feed = http.feed("", &[]).await;
    http.post(&format!("workers/{worker}/drain"), json!({})).await;
    feed.until(json!({"type": "SandboxSaveFailed", "failure": {"cause": "busy"}})).await;

    assert_eq!(download.collect().await.unwrap().to_bytes().len(), 32 << 20);
    feed.until(json!({"type": "SandboxDeparted"})).await;
    keeper.check(http).await;
    assert_ne!(fleet.worker_of("a").await, worker);
    fleet.finish().await;
}
