//! Leases that run out while no server can be reached.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use sandfleet_guest_protocol::lease::Lease;
use sandfleet_guest_protocol::tail::Tail;
use serde_json::json;

use super::Bench;
use super::life::WAKES_ITSELF;
use crate::harness::{assert_has, guest_pid, is_alive, until};

const COUNTS: &str = "n=0; while sleep 0.05; do n=$((n + 1)); echo $n; done";

/// It has a timer send it SIGCONT every millisecond.
const EVADES: &str = "
import ctypes, signal, struct, time
signal.signal(signal.SIGCONT, lambda *_: None)
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
assert libc.timer_create(1, struct.pack('Pii48x', 0, signal.SIGCONT, 0), ctypes.byref(timer)) == 0
assert libc.timer_settime(timer, 0, struct.pack('4l', 0, 10**6, 0, 10**6), None) == 0
open('began', 'w').close()
while True:
    print(time.monotonic(), flush=True)
    time.sleep(0.05)
";

impl Bench {
    /// Gives each a few more seconds, and then kills the server.
    async fn begin_outage(&mut self, ids: &[&str]) {
        let renewals = ids.iter().map(async |id| {
            self.cluster
                .http
                .post(&format!("sandboxes/{id}/renew?timeout=60s"), json!({"ttl_seconds": 4}))
                .await
                .0
        });
        assert_eq!(futures::future::join_all(renewals).await, vec![200; ids.len()]);
        self.cluster.server.kill().await;
    }

    async fn end_outage_and_renew(&mut self, id: &str) {
        self.cluster.server.start_again();
        self.cluster.http.until_leading().await;
        let (status, renewed) =
            self.cluster.http.post(&format!("sandboxes/{id}/renew?timeout=60s"), json!({})).await;
        assert_eq!(status, 200, "{renewed}");
    }
}

fn lease_in(folder: &Path) -> Lease {
    Lease::read(&File::open(folder.join("lease")).unwrap()).unwrap()
}

fn output_in(folder: &Path) -> Vec<u8> {
    Tail::read(&File::open(folder.join("output")).unwrap()).unwrap().bytes
}

/// Gives what it had printed by then.
async fn until_it_stands_still(folder: &Path) -> Vec<u8> {
    until("it stands still", async || {
        let before = output_in(folder);
        tokio::time::sleep(Duration::from_secs(1)).await;
        lease_in(folder).runs_until < sandfleet_guest_protocol::lease::uptime() && output_in(folder) == before
    })
    .await;
    output_in(folder)
}

pub async fn the_agent_freezes_what_runs_out(bench: &mut Bench) {
    let http = bench.cluster.http.clone();
    let restless =
        bench.claim_as_is(json!({"id": "restless", "command": ["python3", "-c", WAKES_ITSELF]})).await;
    let pauses =
        bench.claim(json!({"id": "pauses", "on_deadline": "pause", "command": ["sh", "-c", COUNTS]})).await;
    bench.run("restless", "until [ -e began ]; do sleep 0.02; done").await;
    bench.run("pauses", "echo kept > /tmp/note").await;

    bench.begin_outage(&["restless", "pauses"]).await;
    until("it is frozen", async || lease_in(&restless).is_frozen).await;
    let frozen_at = Instant::now();
    until_it_stands_still(&pauses).await;
    bench.agent.kill().await;
    bench.agent.start_again();
    bench.agent.until_it_says("adopted=2").await;
    let frozen_for = frozen_at.elapsed().as_secs_f64();
    bench.end_outage_and_renew("restless").await;

    http.raw("PUT", "sandboxes/restless/files?path=ask", "").await;
    http.until("sandboxes/restless", json!({"status": {"reason": "exited", "exit_code": 0}})).await;
    let output = http.get("sandboxes/restless/logs").await.1;
    let stood_still: f64 = output["output"].as_str().unwrap().trim().parse().unwrap();
    assert!(
        stood_still >= frozen_for,
        "it was frozen for {frozen_for} s, and stood still for {stood_still} s"
    );

    http.until("sandboxes/pauses", json!({"status": {"state": "paused", "confirmed": true}})).await;
    let (_, resumed) = http.post("sandboxes/pauses/resume?timeout=60s", json!({})).await;
    assert_has(&resumed, json!({"status": {"state": "running"}}));
    assert_eq!(bench.run("pauses", "cat /tmp/note").await, "kept");
    http.delete("sandboxes/pauses").await;
    bench.cluster.until_worker_is_clean().await;
}

pub async fn what_runs_out_stands_still_with_no_agent_either(bench: &mut Bench) {
    let counts = bench.claim(json!({"id": "counts", "command": ["sh", "-c", COUNTS]})).await;
    let evades = bench.claim_as_is(json!({"id": "evades", "command": ["python3", "-c", EVADES]})).await;
    bench.run("evades", "until [ -e began ]; do sleep 0.02; done").await;

    bench.begin_outage(&["counts", "evades"]).await;
    bench.agent.kill().await;
    let counted = until_it_stands_still(&counts).await;
    // A keeper freezes it, which no timer undoes. A guest ends it.
    until_it_stands_still(&evades).await;
    assert!(is_alive(guest_pid(&counts)));

    bench.agent.start_again();
    bench.end_outage_and_renew("counts").await;
    until("it counts on", async || output_in(&counts).len() > counted.len()).await;
    assert!(output_in(&counts).starts_with(&counted));
}
