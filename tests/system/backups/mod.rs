//! Saving and restoring the whole state.

mod blobs;
mod client;

use std::path::PathBuf;

use base64::Engine;
use http_body_util::BodyExt;
use sandfleet_bus::internal::QUEUE_CONSUMER;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;

use crate::harness::{Cluster, Http, Process, assert_has, assert_says, json_of, outcome, refusal_of, until};
use client::{SNAPSHOT, exchange};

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
        json!({"workers": 1, "sandboxes": 1, "held_tokens": 1}),
    );
    for path in ["workers", "sandboxes", "pools", "tenants", "operator/scheduler/configuration"] {
        let (mut before, mut after) = (old.http.get(path).await.1, new.http.get(path).await.1);
        (before["index"], after["index"]) = Default::default();
        assert_eq!(before, after);
    }
    let viewer = Http::new(&new.http.url, &viewer);
    assert_says(&viewer.get("sandboxes").await.1.to_string(), "held back since a restore");
    json_of(&mut new.cli("operator held approve --all-tokens")).await;
    assert_eq!(viewer.get("sandboxes").await.0, 200);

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

    assert_has(&http.raw("PUT", &forced, backup).await.1, json!({"sandboxes": 30, "newer_sandboxes": 1}));
    assert_eq!(http.post("sandboxes/later/renew", json!({"ttl_seconds": 86_400})).await.0, 200);
    http.until(
        "sandboxes/s0",
        json!({"status": {"deadline": renewed["status"]["deadline"], "confirmed": true}}),
    )
    .await;
    http.until("workers/sim-1", json!({"status": {"sandboxes": 31, "capacity": {"cpu_millis": 32_000}}}))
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

/// A backup, and then more: token `revoked` is revoked, claims `ran` and `runs` are placed, and `newer` is claimed.
struct Aftermath {
    cluster: Cluster,
    agent: Process,
    file: PathBuf,
    acme: Http,
    revoked: Http,
}

impl Aftermath {
    async fn begin() -> Self {
        let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
        let (http, file) = (&cluster.http, cluster.home.path().join("backup"));
        let token =
            async || Http::new(&http.url, &cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
        let (acme, revoked) = (token().await, token().await);
        for claim in [
            json!({"id": "ran", "command": ["sh", "-c", "exit 3"]}),
            json!({"id": "runs"}),
            json!({"id": "waits", "selector": {"gpu": "yes"}}),
        ] {
            assert_eq!(acme.post("sandboxes?wait=none", claim).await.1["status"]["state"], "pending");
        }
        json_of(cluster.cli("operator snapshot save").arg(&file)).await;
        let id = revoked.get("whoami").await.1["id"].as_str().unwrap().to_owned();
        http.delete(&format!("tokens/{id}")).await;
        let agent = cluster.real_worker().await;
        acme.until("sandboxes/ran", json!({"status": {"exit_code": 3}})).await;
        acme.until("sandboxes/runs", json!({"status": {"state": "running"}})).await;
        acme.claim(json!({"id": "newer", "env": {"KEY": "hunter2"}, "labels": {"job": "7"}})).await;
        for id in ["runs", "newer"] {
            acme.shell(id, "echo kept > note").await;
        }
        Self { cluster, agent, file, acme, revoked }
    }

    async fn empty_nats(&mut self) {
        self.cluster.nats.kill().await;
        std::fs::remove_dir_all(self.cluster.home.path().join("store/jetstream")).unwrap();
        self.cluster.nats.start_again();
    }

    async fn restore(&mut self) -> Value {
        self.cluster.server.start_again();
        self.cluster.http.until_leading().await;
        json_of(self.cluster.cli("operator snapshot restore --force").arg(&self.file)).await
    }

    async fn assert_all_is_in_order(mut self) {
        let (http, acme) = (&self.cluster.http, &self.acme);
        acme.until("sandboxes/ran", json!({"status": {"exit_code": 3}})).await;
        let spec = json!({"labels": {"job": "7"}, "env": {"KEY": "<redacted>"}});
        acme.until("sandboxes/newer", json!({"spec": spec})).await;
        for id in ["runs", "newer"] {
            acme.until(
                &format!("sandboxes/{id}"),
                json!({"status": {"state": "running", "confirmed": true}}),
            )
            .await;
            assert_eq!(acme.shell(id, "cat note").await["stdout"], "kept\n");
            assert_eq!(acme.post(&format!("sandboxes/{id}/renew"), json!({})).await.0, 200);
        }
        assert_eq!(acme.get("tenants/acme").await.1["usage"]["sandboxes"], 3);
        assert_eq!(self.revoked.get("whoami").await.0, 401);
        assert_has(&http.get("operator/held").await.1, json!({"token_count": 0, "claim_count": 0}));
        assert_eq!(acme.delete("sandboxes?tenant=acme").await.1["released"], 3);
        self.cluster.until_worker_is_clean().await;
        self.cluster.check_log().await;
        self.agent.kill().await;
    }
}

#[tokio::test]
async fn after_a_forced_restore_newer_sandboxes_are_their_tenants_and_no_claim_runs_twice() {
    let mut fleet = Aftermath::begin().await;
    fleet.cluster.server.kill().await;
    assert_has(&fleet.restore().await, json!({"newer_sandboxes": 1, "held_tokens": 0, "held_claims": 0}));
    fleet.assert_all_is_in_order().await;
}

#[tokio::test]
async fn after_a_restore_into_an_empty_nats_agents_are_asked_and_the_rest_is_held_back() {
    let mut fleet = Aftermath::begin().await;
    fleet.cluster.server.kill().await;
    fleet.empty_nats().await;
    assert_has(&fleet.restore().await, json!({"held_tokens": 2, "held_claims": 3}));
    let (cluster, acme) = (&fleet.cluster, &fleet.acme);
    assert_eq!((acme.get("whoami").await.0, fleet.revoked.get("whoami").await.0), (401, 401));
    let left = json!({"token_count": 1, "claim_count": 1});
    assert_eq!(cluster.http.until("operator/held", left).await["claims"][0]["id"], "waits");
    assert_says(
        &outcome(&mut cluster.cli("operator held list")).await.1,
        "1 tokens and 1 claims are held back",
    );
    until("all is approved", async || {
        outcome(&mut cluster.cli("operator held approve --all-tokens --all-claims")).await.0 == 0
    })
    .await;
    fleet.assert_all_is_in_order().await;
}

#[tokio::test]
async fn a_server_that_outlives_its_nats_vouches_for_tokens_and_waiting_claims() {
    let mut fleet = Aftermath::begin().await;
    fleet.empty_nats().await;
    fleet.cluster.server.until_it_says("which tokens are good").await;
    fleet.cluster.server.kill().await;
    assert_has(&fleet.restore().await, json!({"held_tokens": 0, "held_claims": 2}));
    fleet.assert_all_is_in_order().await;
}

#[tokio::test]
async fn nothing_of_a_deleted_tenant_reaches_the_next_of_its_name_even_through_a_restore() {
    let cluster = Cluster::start("").await;
    let (http, _agent, file) =
        (&cluster.http, cluster.real_worker().await, cluster.home.path().join("backup"));
    let token =
        async || Http::new(&http.url, &cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
    let secret = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let first = Http::new(&http.url, &secret);
    first.claim(json!({"id": "secret", "command": ["sh", "-c", "echo secret; sleep 600"]})).await;
    json_of(cluster.cli("operator snapshot save").arg(&file)).await;
    let mut stalled = TcpStream::connect(http.url.trim_start_matches("http://")).await.unwrap();
    let exec = json!({"command": ["true"]}).to_string();
    let head = format!(
        "POST /v1/sandboxes/own/exec HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {secret}\r\n\
         Expect: 100-continue\r\nContent-Length: {}\r\n\r\n",
        exec.len()
    );
    assert_says(&exchange(&mut stalled, &head).await, "100 Continue");
    http.delete(&format!("tokens/{}", first.get("whoami").await.1["id"].as_str().unwrap())).await;
    assert_says(&refusal_of(&mut cluster.cli("tenant delete acme")).await, "has live sandboxes (1)");
    http.delete("sandboxes/secret?tenant=acme").await;
    json_of(&mut cluster.cli("tenant delete acme")).await;

    let second = token().await;
    second.claim(json!({"id": "own"})).await;
    assert_says(&exchange(&mut stalled, &exec).await, "HTTP/1.1 401");
    for is_restored in [false, true] {
        if is_restored {
            json_of(cluster.cli("operator snapshot restore --force").arg(&file)).await;
        }
        for path in ["", "/logs", "/timeline"] {
            assert_eq!(second.get(&format!("sandboxes/secret{path}")).await.0, 404, "{path}");
        }
        assert!(second.list("sandboxes?state=ended").await.is_empty());
        let events = second.history("").await;
        assert!(!events.is_empty() && events.iter().all(|event| event["sandbox"] == "own"), "{events:?}");
        assert_eq!(first.get("whoami").await.0, 401);
    }
    assert_eq!(http.get("sandboxes/secret/timeline?tenant=acme").await.0, 200, "an admin sees all history");
}

#[tokio::test]
async fn a_tenant_is_not_deleted_while_the_work_queue_has_a_claim_of_it() {
    let cluster = Cluster::start("").await;
    let (http, bus) = (&cluster.http, cluster.bus().await);
    http.put("tenants/acme", json!({})).await;
    // A paused consumer is a backlog that lasts.
    let pause = |time: &str| {
        let subject = format!("$JS.API.CONSUMER.PAUSE.SANDFLEET_local_CLAIMS.{QUEUE_CONSUMER}");
        bus.nats.request(subject, json!({"pause_until": time}).to_string().into())
    };
    let is_paused = async || {
        pause("2100-01-01T00:00:00Z")
            .await
            .is_ok_and(|answer| String::from_utf8_lossy(&answer.payload).contains(r#""paused":true"#))
    };
    until("the queue is paused", is_paused).await;
    let claim = json!({"id": "queued"}).to_string();
    bus.jetstream().publish(bus.subjects.claims("acme"), claim.into()).await.unwrap().await.unwrap();
    assert_says(&refusal_of(&mut cluster.cli("tenant delete acme")).await, "the work queue has claims");
    pause("2000-01-01T00:00:00Z").await.unwrap();
    http.until("sandboxes/queued?tenant=acme", json!({"id": "queued"})).await;
    http.delete("sandboxes/queued?tenant=acme").await;
    until("it is deleted", async || http.delete("tenants/acme").await.0 == 200).await;
}
