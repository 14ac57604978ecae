//! A move copies a sandbox to its new worker while it still runs.

use rustix::process::Signal;
use serde_json::json;

use super::Fleet;
use crate::harness::until;

const HELD_BYTES: u64 = 24 << 20;
/// It holds random bytes in its memory and in a file, and keeps changing a few of the former.
const HOLDER: &str = "
import os, time, zlib
os.system('head -c 24M /dev/urandom >file'); held = bytearray(os.urandom(24 << 20))
while True:
    held[:4096] = os.urandom(4096); total = zlib.crc32(held); time.sleep(0.05)
    if total != zlib.crc32(held): raise SystemExit(1)
    open('alive', 'w').close()
";
const UNTIL_ALIVE: &str = "rm -f alive; until [ -e alive ]; do sleep 0.02; done; cksum file";

async fn assert_it_is_copied_ahead(driver: &str) {
    let mut fleet = Fleet::start(driver, 2, "not_ready_after = '1m'\n").await;
    let http = fleet.cluster.http.clone();
    http.claim(json!({"id": "a", "command": ["python3", "-IS", "-c", HOLDER]})).await;
    let sum = fleet.run("a", UNTIL_ALIVE).await;
    let other = if fleet.worker_of("a").await == "w1" { "w2" } else { "w1" };

    // While the new worker stands still, the copy cannot end.
    fleet.agent(other).signal(Signal::STOP);
    http.post("sandboxes/a/move?timeout=0s", json!({})).await;
    let bus = fleet.cluster.bus().await;
    let stored_chunks = async || match bus.stored_parts(None).await.unwrap().pop_first() {
        Some(part) => bus.chunks_of(part).await.unwrap().len() as u64,
        None => 0,
    };
    until("its memory and its file are stored", async || stored_chunks().await >= (2 * HELD_BYTES) >> 20)
        .await;
    assert_eq!(fleet.run("a", UNTIL_ALIVE).await, sum);
    assert_ne!(fleet.worker_of("a").await, other);
    fleet.agent(other).signal(Signal::CONT);

    fleet.until_status("a", json!({"worker": other, "state": "running", "confirmed": true})).await;
    assert_eq!(fleet.run("a", UNTIL_ALIVE).await, sum);
    // The log drops a move's checkpoint on arrival, so only its history still has the size.
    let saved = http.history("type=SandboxSaved").await;
    let bytes = saved[0]["checkpoint"]["parts"][0]["bytes"].as_u64().unwrap();
    assert!((2 * HELD_BYTES..3 * HELD_BYTES).contains(&bytes), "nothing is stored twice: {bytes}");
    assert!(fleet.agents.iter().all(|agent| !agent.log().contains("only once it is frozen")));
    fleet.finish().await;
}

#[tokio::test]
async fn runc_runs_on_while_its_memory_and_files_are_copied() {
    assert_it_is_copied_ahead("runc").await;
}

#[tokio::test]
async fn runsc_runs_on_while_its_memory_and_files_are_copied() {
    assert_it_is_copied_ahead("runsc").await;
}

#[tokio::test]
async fn a_drains_deadline_cuts_short_the_wait_for_the_new_worker() {
    let mut fleet = Fleet::start("runc", 2, "not_ready_after = '1m'\n").await;
    let http = fleet.cluster.http.clone();
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    let own = fleet.worker_of("a").await;
    let other = if own == "w1" { "w2" } else { "w1" };
    fleet.agent(other).signal(Signal::STOP);
    let mut feed = http.feed("", &[]).await;
    http.post("sandboxes/a/move?timeout=0s", json!({})).await;
    feed.until(json!({"type": "SandboxSaveStarted"})).await;
    http.post(&format!("workers/{own}/drain"), json!({"deadline_seconds": 120})).await;
    feed.until(json!({"type": "SandboxSaved"})).await;
    assert!(!fleet.agent(&own).log().contains("only once it is frozen"), "it has waited to the end");
    fleet.agent(other).signal(Signal::CONT);
    fleet.until_status("a", json!({"worker": other, "state": "running", "confirmed": true})).await;
    keeper.check(&http).await;
    fleet.finish().await;
}
