//! What is particular to gVisor's checkpoints.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::network::ASK_PORT;
use super::{Fleet, ask};
use crate::harness::{assert_says, cgroups_of, soon, until};

/// It has deleted one of two registrations, and says on each connection which of them its epoll reports.
const POLLER: &str = "
import os, select, socket
events, kept, deleted = select.epoll(), os.pipe()[1], os.pipe()[1]
for end in deleted, kept:
    events.register(end, select.EPOLLOUT | select.EPOLLET)
events.poll(0)
events.unregister(deleted)
listener = socket.create_server(('127.0.0.1', 8000))
while True:
    with listener.accept()[0] as client:
        client.send(b'deleted' if deleted in dict(events.poll(0)) else b'only kept')";

/// The process whose root has the sandbox's files.
fn gofer_of(folder: &Path) -> String {
    let members = fs::read_to_string(cgroups_of(folder)[0].join("cgroup.procs")).unwrap();
    let is_gofer =
        |pid: &&str| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"runsc-gofer"));
    members.lines().find(is_gofer).unwrap().to_owned()
}

async fn fork(fleet: &Fleet, body: Value) -> (u16, Value) {
    fleet.cluster.http.post("sandboxes/a/fork", body).await
}

#[tokio::test]
async fn a_deleted_file_in_use_is_named_and_the_sandbox_goes_on() {
    let fleet = Fleet::start("runsc", 1, "").await;
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    fleet.run("a", "exec 3>/tmp/gone; rm /tmp/gone; sleep 1000 >/dev/null 2>&1 & echo $! >holder").await;
    let (_, refusal) = fork(&fleet, json!({"memory": true})).await;
    assert_says(&refusal.to_string(), "/tmp/gone");
    keeper.check(&fleet.cluster.http).await;

    fleet.run("a", "kill $(cat holder); while [ -e /proc/$(cat holder) ]; do sleep 0.02; done").await;
    assert_eq!(fleet.order("a", "pause?wait=hibernated", json!({})).await["saved"], "memory");
    fleet.order("a", "resume", json!({})).await;
    keeper.check(&fleet.cluster.http).await;
    fleet.finish().await;
}

#[tokio::test]
async fn calls_during_a_save_are_answered_and_copies_draw_their_own_random_bytes() {
    let fleet = Fleet::start("runsc", 1, "").await;
    let keeper = fleet.keeper(json!({"id": "a", "cpu_millis": 2000})).await;
    let forking = fork(&fleet, json!({"id": "copy", "count": 2, "memory": true}));
    tokio::pin!(forking);
    let (code, forks) = loop {
        let calling = fleet.cluster.http.get("sandboxes/a/files?path=/etc/passwd");
        tokio::pin!(calling);
        tokio::select! {
            (code, _) = &mut calling => assert_eq!(code, 200),
            forked = &mut forking => {
                assert_eq!(soon("the last call is answered", calling).await.0, 200);
                break forked;
            }
        }
    };
    assert!((200..300).contains(&code), "{forks}");

    let mut drawn = BTreeSet::new();
    for id in ["a", "copy-1", "copy-2"] {
        drawn.insert(fleet.run(id, "head -c 16 /dev/urandom | od -An -tx1").await);
        assert_eq!(ask(&fleet.cluster.http, id).await, format!("{} 2", keeper.secret));
    }
    assert_eq!(drawn.len(), 3, "{drawn:?}");
    fleet.finish().await;
}

#[tokio::test]
async fn an_epoll_reports_no_registration_that_was_deleted_before_the_save() {
    let fleet = Fleet::start("runsc", 1, "").await;
    fleet.cluster.http.claim(json!({"id": "a", "command": ["python3", "-IS", "-c", POLLER]})).await;
    until("it listens", async || fleet.run("a", ASK_PORT).await == "only kept").await;
    fleet.order("a", "pause?wait=hibernated", json!({})).await;
    fleet.order("a", "resume", json!({})).await;
    assert_eq!(fleet.run("a", ASK_PORT).await, "only kept");
    fleet.finish().await;
}

#[tokio::test]
async fn a_paused_sandbox_runs_only_once_resumed_though_its_agent_dies_during_the_dump() {
    let mut fleet = Fleet::start("runsc", 1, "").await;
    let mut keeper = fleet.keeper(json!({"id": "a", "memory_mib": 512, "cpu_millis": 2000})).await;
    // This makes the dump long enough to be seen.
    fleet.run("a", "head -c 48000000 /dev/urandom >/dev/shm/ballast").await;
    // It never stands still, so its count shows the shortest run.
    fleet.run("a", "(while :; do echo >>/tmp/count; done) >/dev/null 2>&1 &").await;
    let folder = fleet.folders()[0].clone();
    let count = format!("/proc/{}/root/tmp/count", gofer_of(&folder));
    let count = || fs::metadata(&count).map(|file| file.len());
    until("it counts", async || count().is_ok()).await;
    fleet.order("a", "pause", json!({})).await;
    let paused_at = count().unwrap();
    let lease = fs::File::open(folder.join("lease")).unwrap();
    until("the dump has begun", async || lease.try_lock_shared().is_err() || lease.unlock().is_err()).await;
    fleet.agent("w1").kill().await;
    fleet.agent("w1").start_again();
    fleet.until_status("a", json!({"saved": "memory"})).await;
    assert_eq!(count().unwrap(), paused_at, "it has run during a save");
    fleet.order("a", "resume", json!({})).await;
    keeper.check(&fleet.cluster.http).await;
    fleet.finish().await;
}
