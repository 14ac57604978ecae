//! Pauses, leases, and agents that die.

use std::fs;
use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;

use super::Bench;
use crate::harness::{assert_has, cgroups_of, guest_pid, is_alive, json_of, soon, until};

/// It has a timer send it SIGCONT every millisecond, and notes the longest that it has stood still. While a virtual
/// machine is saved, only its wall clock goes on.
pub const WAKES_ITSELF: &str = "
import ctypes, os, signal, struct, time
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
assert libc.timer_create(1, struct.pack('Pii48x', 0, signal.SIGCONT, 0), ctypes.byref(timer)) == 0
assert libc.timer_settime(timer, 0, struct.pack('4l', 0, 10**6, 0, 10**6), None) == 0
last, longest = time.monotonic(), 0
ahead = time.time() - last
open('began', 'w').close()
while True:
    is_asked, now = os.path.exists('ask'), time.monotonic()
    last, longest = now, max(longest, now - last)
    if is_asked:
        break
    time.sleep(0.01)
print(longest + max(0, time.time() - time.monotonic() - ahead))
";

pub async fn a_paused_sandbox_cannot_wake_itself_and_is_adopted(bench: &mut Bench) {
    let http = bench.cluster.http.clone();
    bench.claim_as_is(json!({"id": "restless", "command": ["python3", "-c", WAKES_ITSELF]})).await;
    bench.claim(json!({"id": "files"})).await;
    bench.run("files", "echo kept > /tmp/note").await;
    bench.run("restless", "until [ -e began ]; do sleep 0.02; done").await;

    for id in ["restless", "files"] {
        let (_, paused) = http.post(&format!("sandboxes/{id}/pause?timeout=60s"), json!({})).await;
        assert_has(&paused, json!({"status": {"state": "paused", "confirmed": true}}));
    }
    let paused_at = Instant::now();
    assert_eq!(http.post("sandboxes/restless/exec", json!({"command": ["true"]})).await.0, 409);
    bench.agent.kill().await;
    bench.agent.start_again();
    bench.agent.until_it_says("adopted=2").await;
    // Its files can be read though this run of the agent did not mount them, and it stays paused.
    until("the agent answers", async || http.get("sandboxes/files/usage").await.0 == 200).await;
    json_of(&mut bench.cluster.cli("sandbox snapshot files --name copy")).await;
    bench.claim_as_is(json!({"id": "copy", "template": "copy"})).await;
    assert_eq!(bench.run("copy", "cat /tmp/note; ls -A /tmp").await, "kept\nnote");

    let paused_for = paused_at.elapsed().as_secs_f64();
    for id in ["restless", "files"] {
        let (_, resumed) = http.post(&format!("sandboxes/{id}/resume?timeout=60s"), json!({})).await;
        assert_has(&resumed, json!({"status": {"state": "running", "confirmed": true, "epoch": 1}}));
    }
    assert_eq!(bench.run("files", "cat /tmp/note").await, "kept");
    http.raw("PUT", "sandboxes/restless/files?path=ask", "").await;
    http.until("sandboxes/restless", json!({"status": {"reason": "exited", "exit_code": 0}})).await;
    let stood_still: f64 =
        http.get("sandboxes/restless/logs").await.1["output"].as_str().unwrap().trim().parse().unwrap();
    assert!(
        stood_still >= paused_for,
        "it was paused for {paused_for} s, and stood still for {stood_still} s"
    );

    // One is released while it is paused.
    assert_eq!(http.post("sandboxes/files/pause?timeout=60s", json!({})).await.0, 200);
}

pub async fn a_damaged_record_leaves_no_frozen_sandbox(bench: &mut Bench) {
    let http = bench.cluster.http.clone();
    let [kept, lost] = [bench.claim(json!({"id": "kept"})).await, bench.claim(json!({"id": "lost"})).await];
    let (guest, cgroups) = (guest_pid(&lost), [&kept, &lost].map(|folder| cgroups_of(folder)).concat());
    for id in ["kept", "lost"] {
        assert_eq!(http.post(&format!("sandboxes/{id}/pause?timeout=60s"), json!({})).await.0, 200);
    }
    bench.agent.kill().await;
    for file in [kept.join("sandbox.json"), lost.join("sandbox.json"), lost.join("sandbox.copy.json")] {
        fs::write(file, "{\"tag\": {").unwrap();
    }
    bench.agent.start_again();
    until("the sandbox with no record has ended", async || !is_alive(guest)).await;
    http.until("sandboxes/lost", json!({"status": {"state": "crashed"}})).await;
    assert_eq!(http.post("sandboxes/kept/resume?timeout=60s", json!({})).await.0, 200);
    assert_eq!(bench.run("kept", "echo adopted").await, "adopted");
    bench.release_all_and_find_none_of(cgroups).await;
}

pub async fn leases_end_while_the_agent_is_dead(bench: &mut Bench) {
    let http = bench.cluster.http.clone();
    let mut guests = Vec::new();
    for id in ["lives", "paused"] {
        guests.push(guest_pid(&bench.claim_as_is(json!({"id": id})).await));
    }
    // Under gVisor this does stop the guest.
    let stubborn = json!({"id": "running", "command": ["sh", "-c", "kill -STOP 1; exec sleep 600"]});
    guests.push(guest_pid(&bench.claim_as_is(stubborn).await));
    let deleted = bench.claim_as_is(json!({"id": "deleted"})).await;
    guests.push(guest_pid(&deleted));
    for id in ["paused", "deleted"] {
        assert_eq!(http.post(&format!("sandboxes/{id}/pause?timeout=60s"), json!({})).await.0, 200);
    }
    assert_eq!(http.post("sandboxes/running/renew?timeout=60s", json!({"ttl_seconds": 2})).await.0, 200);
    bench.agent.kill().await;
    // As when the agent's data folder is deleted. The sandbox may have ended by now.
    for file in ["lease", "keeper"] {
        let _ = fs::remove_file(deleted.join(file));
    }
    until("the three leases end", async || !guests[1..].iter().copied().any(is_alive)).await;
    assert!(is_alive(guests[0]));

    bench.agent.start_again();
    for id in ["paused", "running"] {
        http.until(&format!("sandboxes/{id}"), json!({"status": {"reason": "expired"}})).await;
    }
    assert_eq!(http.post("sandboxes/lives/renew?timeout=60s", json!({})).await.0, 200);
    assert_eq!(bench.run("lives", "echo adopted").await, "adopted");
}

pub async fn an_agent_killed_in_the_middle_of_starts_leaves_nothing(bench: &mut Bench) {
    let http = bench.cluster.http.clone();
    let claim = if bench.runs_images() { json!({"template": "static"}) } else { json!({}) };
    // The first is there as a start begins, and the second once a runtime has made its sandbox.
    for signs in [&["sandbox.json"][..], &["pid", "bwrap.json"]] {
        bench.agent.signal(Signal::STOP);
        for _ in 0..3 {
            assert_has(
                &http.post("sandboxes?wait=placed", claim.clone()).await.1,
                json!({"status": {"state": "starting"}}),
            );
        }
        bench.agent.signal(Signal::CONT);
        soon("starts are under way", async {
            while !bench.folders().iter().any(|folder| signs.iter().any(|sign| folder.join(sign).exists())) {
                tokio::task::yield_now().await;
            }
        })
        .await;
        bench.agent.kill().await;
        let cgroups = bench.folders().iter().flat_map(|folder| cgroups_of(folder)).collect();
        bench.agent.start_again();
        until("no start is left", async || http.list("sandboxes?state=starting").await.is_empty()).await;
        bench.release_all_and_find_none_of(cgroups).await;
    }
    assert!(!bench.agent.log().contains("cannot remove"), "{}", bench.agent.log());
}
