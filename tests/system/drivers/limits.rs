//! Sandboxes that take too much.

use serde_json::json;

use super::{Bench, DISK_MIB};
use crate::harness::{assert_has, assert_says, until};

const MEMORY_MIB: u64 = 128;

pub async fn harm_only_their_own_sandbox(bench: &Bench) {
    let http = &bench.cluster.http;
    assert_ne!(
        http.get("workers/w1").await.1["status"]["labels"]["sandfleet/limits"],
        "monitor",
        "this needs cgroups"
    );
    bench.claim(json!({"id": "bystander"})).await;
    // An emulated guest needs more to answer in time.
    let cpu_millis = if bench.driver == "qemu" { 500 } else { 100 };
    bench.claim(json!({"id": "flood", "cpu_millis": cpu_millis, "command": ["yes"]})).await;
    tokio::join!(fill_the_disk(bench), fork_without_end(bench), fill_the_memory(bench));

    if bench.driver == "runsc" {
        // gVisor lets it open the guest's output, which is a file on the host.
        let flood = ["sh", "-c", "head -c 8M /dev/zero >> /dev/.sandfleet-files/output; exec sleep 600"];
        http.claim(json!({"id": "meddler", "command": flood})).await;
        until_its_status_says(bench, "meddler", "flooding").await;
    }

    let usage = http.get("sandboxes/flood/usage").await.1;
    assert!(usage["memory_bytes"].as_u64() > Some(0) && usage["tasks"].as_u64() >= Some(2), "{usage}");
    assert_has(&http.get("sandboxes/flood/logs").await.1, json!({"truncated": true}));
    assert_eq!(bench.run("flood", "echo answers").await, "answers");
    assert_eq!(bench.run("bystander", "echo fine > note; cat note").await, "fine");
    assert_has(
        &http.get("sandboxes/bystander").await.1,
        json!({"status": {"state": "running", "message": null}}),
    );
    assert_has(&http.get("workers/w1").await.1, json!({"status": {"ready": true, "set_aside_until": null}}));
}

async fn until_its_status_says(bench: &Bench, sandbox: &str, words: &str) {
    until(&format!("the status of {sandbox} says {words:?}"), async || {
        bench.cluster.http.get(&format!("sandboxes/{sandbox}")).await.1["status"]["message"]
            .to_string()
            .contains(words)
    })
    .await;
}

/// A disk of its own holds more than its memory would. `/tmp` is part of it.
async fn fill_the_disk(bench: &Bench) {
    bench.claim(json!({"id": "disk", "memory_mib": MEMORY_MIB, "cpu_millis": 1000})).await;
    assert_says(&bench.run("disk", "dd if=/dev/zero of=/tmp/big bs=1M").await, "No space left");
    let room =
        if bench.runs_images() { DISK_MIB * 9 / 10..=DISK_MIB } else { MEMORY_MIB / 2..=MEMORY_MIB * 3 / 4 };
    let written: u64 = bench.run("disk", "stat -c %s /tmp/big").await.parse().unwrap();
    let usage = bench.cluster.http.get("sandboxes/disk/usage").await.1;
    for bytes in [written, usage["disk_bytes"].as_u64().unwrap(), usage["disk_limit_bytes"].as_u64().unwrap()]
    {
        assert!(room.contains(&(bytes >> 20)), "{written} {usage}");
    }
    until_its_status_says(bench, "disk", "is full").await;
    assert_eq!(bench.run("disk", "rm /tmp/big; echo again > note; cat note").await, "again");
}

async fn fork_without_end(bench: &Bench) {
    // gVisor's limit goes by the memory, and its processes are slow to start.
    let memory_mib = if bench.driver == "runsc" { 256 } else { 1024 };
    bench.claim(json!({"id": "forks", "memory_mib": memory_mib, "cpu_millis": 2000})).await;
    assert_says(&bench.run("forks", "while :; do sleep 600 >/dev/null 2>&1 & done").await, "fork");
    assert_eq!(bench.cluster.http.get("sandboxes/forks/files?path=/etc/passwd").await.0, 200);
    if bench.driver != "runsc" {
        until_its_status_says(bench, "forks", "1024 processes").await;
    }
}

async fn fill_the_memory(bench: &Bench) {
    let (http, hog) = (&bench.cluster.http, ["dd", "if=/dev/zero", "of=/dev/null", "bs=400M", "count=1"]);
    bench.claim(json!({"id": "memory", "memory_mib": MEMORY_MIB, "cpu_millis": 1000})).await;
    let (_, result) = http.post("sandboxes/memory/exec", json!({"command": hog})).await;
    if bench.driver == "runsc" {
        // To the host, all of gVisor is one process.
        http.until("sandboxes/memory", json!({"status": {"state": "crashed", "reason": "out_of_memory"}}))
            .await;
    } else {
        assert_has(&result, json!({"exit_code": 137}));
        assert_eq!(bench.run("memory", "echo answers").await, "answers");
    }
    until_its_status_says(bench, "memory", "128 MiB").await;
}
