//! Snapshots, and trimming the log behind them.

use sandfleet_bus::internal::{Bus, EventLog, SnapshotName};
use serde_json::json;

use crate::harness::{Cluster, assert_has, assert_says, eventually, json_of, outcome, refusal_of};

/// Registers a worker, and gives the first snapshot that has it.
async fn snapshot_with(cluster: &Cluster, bus: &Bus, worker: &str) -> SnapshotName {
    assert_eq!(cluster.http.post("workers", json!({"id": worker})).await.0, 201);
    let last = EventLog::open(bus).await.unwrap().last_sequence().await.unwrap();
    let name = eventually("a snapshot is taken", async || {
        bus.snapshots().await.unwrap().pop().filter(|name| name.sequence >= last)
    })
    .await;
    cluster.server.until_it_says(&format!("took snapshot {name}")).await;
    name
}

#[tokio::test]
async fn a_server_starts_from_the_newest_sound_snapshot_or_else_from_the_log() {
    let mut cluster = Cluster::start("[snapshots]\ninterval = '100ms'").await;
    let bus = cluster.bus().await;
    let names = [snapshot_with(&cluster, &bus, "w1").await, snapshot_with(&cluster, &bus, "w2").await];
    let workers = cluster.http.list("workers?").await;
    cluster.server.kill().await;
    std::fs::write(cluster.home.path().join("config.toml"), "").unwrap();
    for name in names.into_iter().rev() {
        cluster.server.start_again();
        cluster.server.until_it_says(&format!("going on from snapshot {name}")).await;
        cluster.http.until_leading().await;
        assert_eq!(cluster.http.list("workers?").await, workers);
        cluster.server.kill().await;
        bus.add_to_snapshot(name, b"damage".to_vec()).await.unwrap();
    }
    for name in bus.snapshots().await.unwrap() {
        bus.add_to_snapshot(name, b"damage".to_vec()).await.unwrap();
    }
    cluster.server.start_again();
    cluster.http.until_leading().await;
    assert_says(
        &cluster.server.log(),
        &format!("snapshot {} is passed over: it is cut short or altered", names[0]),
    );
    assert_eq!(cluster.http.list("workers?").await, workers);
}

#[tokio::test]
async fn a_trimmed_log_serves_a_new_server_and_an_audit_and_says_what_is_gone() {
    let cluster = Cluster::start("[snapshots]\ninterval = '100ms'\nlog_retention = '1s'").await;
    let (bus, _agent) = (cluster.bus().await, cluster.simulated_workers(1).await);
    cluster.http.claim(json!({"id": "a"})).await;
    cluster.http.post("sandboxes?wait=none", json!({"pool": "none", "env": {"KEY": "hunter2"}})).await;
    let base = snapshot_with(&cluster, &bus, "w1").await;
    snapshot_with(&cluster, &bus, "w2").await;
    let log = EventLog::open(&bus).await.unwrap();
    eventually("the log is trimmed", async || {
        (*log.sequence_range().await.unwrap().start() == base.sequence).then_some(())
    })
    .await;

    let (_server, second) = cluster.another_server();
    second.until("sandboxes/a", json!({"status": {"state": "running"}})).await;
    assert_says(&second.get("events?from=1").await.1.to_string(), "has been trimmed");
    assert_has(second.history("").await.last().unwrap(), json!({"worker": "w2"}));
    assert_says(&refusal_of(&mut cluster.cli("audit state --at 1")).await, "has been trimmed");

    let (verdict, export) =
        (json_of(&mut cluster.cli("audit verify")).await, cluster.home.path().join("export"));
    assert!(verdict["trimmed_through"].as_u64() > Some(0));
    let text = outcome(&mut cluster.cli("audit export")).await.1;
    let first: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let state =
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, first["data"].as_str().unwrap()).unwrap();
    assert!(!String::from_utf8_lossy(&state).contains("hunter2"));
    std::fs::write(&export, text).unwrap();
    assert_eq!(json_of(cluster.cli("audit verify --file").arg(&export)).await, verdict);
}
