//! Saving and restoring the whole state.

use base64::Engine;
use http_body_util::BodyExt;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::harness::{Cluster, Http, Process, assert_has, assert_says, json_of, outcome, refusal_of};

const SNAPSHOT: &str = "operator/snapshot";

#[tokio::test]
async fn a_backup_restored_into_an_empty_nats_gives_the_same_fleet_and_its_sandboxes_run_on() {
    let (old, new) = (Cluster::start("[heartbeats]\ninterval = '200ms'").await, Cluster::start("").await);
    let (mut agent, file) = (old.real_worker().await, old.home.path().join("backup"));
    old.http.claim(json!({"id": "a"})).await;
    old.http.shell("a", "echo kept > note").await;
    old.http.put("pools/ci", json!({"max_machines": 7})).await;
    json_of(&mut old.cli("operator scheduler set algorithm=spread preemption.batch=true")).await;
    let viewer = old.token(json!({"role": "viewer", "tenant": "acme"})).await;
    json_of(old.cli("operator snapshot save").arg(&file)).await;
    let inspected = json_of(old.cli("operator snapshot inspect").arg(&file)).await;
    assert_eq!(inspected["sandboxes"], old.http.get("sandboxes").await.1["items"]);

    assert_has(
        &json_of(new.cli("operator snapshot restore").arg(&file)).await,
        json!({"workers": 1, "sandboxes": 1}),
    );
    for path in ["workers", "sandboxes", "pools", "tenants", "operator/scheduler/configuration"] {
        let (mut before, mut after) = (old.http.get(path).await.1, new.http.get(path).await.1);
        (before["index"], after["index"]) = Default::default();
        assert_eq!(before, after);
    }
    assert_eq!(Http::new(&new.http.url, &viewer).get("sandboxes").await.0, 200);

    agent.kill().await;
    let mut command = new.cli("agent --cpu-millis 16000 --memory-mib 16000 --data");
    command.arg(old.agent_folder("w1"));
    let _agent = Process::start(command, new.home.path().join("agent.log"));
    new.http.claim(json!({"id": "b"})).await;
    assert_eq!(new.http.shell("a", "cat note").await["stdout"], "kept\n");
    new.http.delete("sandboxes?tenant=default").await;
    old.until_worker_is_clean().await;
    new.check_log().await;
}

#[tokio::test]
async fn through_a_standby_a_bad_file_changes_nothing_and_a_forced_restore_ends_no_sandbox() {
    let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
    let (_agent, (_standby, http)) = (cluster.simulated_workers(1).await, cluster.another_server());
    http.until("workers/sim-1", json!({"id": "sim-1"})).await;
    // Enough that a backup takes many frames, and many segments of a tunnel.
    for number in 0..30 {
        http.claim(json!({"id": format!("s{number}"), "command": ["echo", "x".repeat(60_000)]})).await;
    }
    let (head, body) = http.send("GET", SNAPSHOT, &[], "").await.unwrap().into_parts();
    let backup = body.collect().await.unwrap().to_bytes();
    assert_eq!(
        head.headers["digest"],
        format!("sha-256={}", base64::prelude::BASE64_STANDARD.encode(Sha256::digest(&backup)))
    );
    let renewed = http.post("sandboxes/s0/renew", json!({"ttl_seconds": 9000})).await.1;
    http.claim(json!({"id": "later", "ttl_seconds": 86_400,  "cpu_millis": 2000})).await;

    let (index, mut flipped) = (http.get("status").await.1["index"].clone(), backup.to_vec());
    flipped[backup.len() / 2] ^= 1;
    let (forced, file) = (format!("{SNAPSHOT}?force"), cluster.home.path().join("bad"));
    for bad in [flipped, backup[..backup.len() - 1].to_vec(), Vec::new()] {
        std::fs::write(&file, &bad).unwrap();
        assert_says(&refusal_of(cluster.cli("operator snapshot inspect").arg(&file)).await, "cannot use");
        assert_eq!(http.raw("PUT", &forced, bad).await.0, 400);
    }
    assert_eq!(
        http.send("PUT", &forced, &[("digest", "sha-256=AAAA")], backup.clone()).await.unwrap().status(),
        400
    );
    assert_eq!(http.raw("PUT", SNAPSHOT, backup.clone()).await.0, 409);
    assert_eq!(http.get("status").await.1["index"], index);

    assert_has(&http.raw("PUT", &forced, backup).await.1, json!({"sandboxes": 30}));
    assert_eq!(http.get("sandboxes/later").await.0, 404);
    http.until(
        "sandboxes/s0",
        json!({"status": {"deadline": renewed["status"]["deadline"], "confirmed": true}}),
    )
    .await;
    http.until("workers/sim-1", json!({"status": {"sandboxes": 30, "capacity": {"cpu_millis": 30_000}}}))
        .await;
    http.claim(json!({})).await;
    assert_eq!(http.post("sandboxes/s0/renew", json!({})).await.0, 200);
    assert!(http.history("type=WorkerStrayFound,SandboxEnded,SandboxCrashed").await.is_empty());

    let usage = json_of(&mut cluster.cli("audit usage")).await;
    assert!(
        usage["tenants"][0]["sandbox_hours"].as_f64() < Some(24.0),
        "the lease of `later` is counted before it has passed"
    );
    let export = cluster.home.path().join("export");
    std::fs::write(&export, outcome(&mut cluster.cli("audit export")).await.1).unwrap();
    json_of(cluster.cli("audit verify --file").arg(&export)).await;
}
