//! Calls to sandboxes need no leader and no quorum, and their bytes keep off the log's connection.

use futures::StreamExt;
use http_body_util::BodyExt;
use rustix::process::Signal;
use sandfleet_bus::Client;
use sandfleet_bus::internal::Bus;
use sandfleet_events::Exec;
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, NATS_PASSWORD, Process, assert_has, soon, until};

const WEB_SERVER: &str = "cd /tmp; echo up; exec python3 -m http.server 8000 --bind 127.0.0.1";

async fn download(http: &Http, path: &str) -> (u16, Vec<u8>) {
    let (head, body) = http.send("GET", path, &[], "").await.unwrap().into_parts();
    (head.status.as_u16(), body.collect().await.unwrap().to_bytes().into())
}

/// Sandbox `web`, which serves its `/tmp` on port 8000.
async fn start_web_server(http: &Http) {
    http.claim(json!({"id": "web", "command": ["sh", "-c", WEB_SERVER]})).await;
    until("the port is open", async || download(http, "sandboxes/web/ports/8000/").await.0 == 200).await;
}

/// Writes `word` to a file, and reads it back in each way.
async fn assert_sandbox_works(http: &Http, word: &'static str) {
    assert_eq!(http.raw("PUT", "sandboxes/web/files?path=/tmp/note", word).await, (200, json!({})));
    assert_has(&http.shell("web", "cat /tmp/note").await, json!({"stdout": word}));
    for path in ["files?path=/tmp/note", "ports/8000/note"] {
        assert_eq!(download(http, &format!("sandboxes/web/{path}")).await, (200, word.into()));
    }
    assert_eq!(http.get("sandboxes/web/logs").await.0, 200);
}

/// NATS's report on each connection that server `server` has opened, from every node.
async fn connections_of(cluster: &Cluster, server: &Value) -> Vec<Value> {
    let url = cluster.nats_url_with(&format!("system:{NATS_PASSWORD}")).parse().unwrap();
    let nats = Bus::connect(&url, Default::default(), "test").await.unwrap().nats;
    let inbox = nats.new_inbox();
    let answers = nats.subscribe(inbox.clone()).await.unwrap();
    nats.publish_with_reply("$SYS.REQ.SERVER.PING.CONNZ", inbox, "{}".into()).await.unwrap();
    let answers: Vec<_> =
        soon("each node answers", answers.take(1 + cluster.other_nats.len()).collect()).await;
    let prefix = format!("sandfleet server {}", server.as_str().unwrap());
    let mut connections = Vec::new();
    for answer in answers {
        let report: Value = serde_json::from_slice(&answer.payload).unwrap();
        for mut connection in report["data"]["connections"].as_array().cloned().unwrap_or_default() {
            if let Some(purpose) = connection["name"].as_str().and_then(|name| name.strip_prefix(&prefix)) {
                connection["purpose"] = purpose.trim().to_owned().into();
                connections.push(connection);
            }
        }
    }
    connections
}

async fn takes_calls(cluster: &Cluster, server: &Value) -> bool {
    connections_of(cluster, server).await.iter().any(|connection| connection["purpose"] == "calls")
}

#[tokio::test]
async fn a_standby_carries_every_call_while_the_leader_is_frozen_and_while_no_server_can_lead() {
    let mut cluster = Cluster::start("").await;
    let (_standby, standby) = cluster.another_server();
    let _agent = cluster.real_worker().await;
    start_web_server(&cluster.http).await;
    let leader = cluster.http.get("status").await.1["server"].take();
    let other = standby.until("status", json!({"leader": leader})).await["server"].take();
    until("the standby takes calls from the bus", async || takes_calls(&cluster, &other).await).await;
    let token = cluster.token(json!({"role": "tenant", "tenant": "default"})).await;
    let client = Client::connect(&cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let id = "web".parse().unwrap();
    let read_over_bus = async || client.exec(&id, Exec::new(["cat", "/tmp/note"])).await.unwrap().stdout;

    // With both servers listening, a command that has no id still runs once.
    let bus = cluster.bus().await;
    let append = json!({"id": "web", "command": ["sh", "-c", "printf x >>/tmp/note"]}).to_string();
    for _ in 0..8 {
        bus.nats.request(bus.subjects.api("default", "exec"), append.clone().into()).await.unwrap();
    }
    assert_eq!(read_over_bus().await, "xxxxxxxx");

    // No frame fits the log any more, so nobody can be elected.
    let mut log =
        bus.jetstream().get_stream("SANDFLEET_local_LOG").await.unwrap().cached_info().config.clone();
    log.max_message_size = 1;
    bus.jetstream().update_stream(log).await.unwrap();
    cluster.server.signal(Signal::STOP);
    assert_sandbox_works(&standby, "frozen").await;
    until("the frozen server gets no more calls", async || !takes_calls(&cluster, &leader).await).await;
    assert_eq!(read_over_bus().await, "frozen");

    cluster.server.kill().await;
    standby.until("status", json!({"leader": null, "is_leader": false})).await;
    assert_sandbox_works(&standby, "leaderless").await;
    assert_eq!(read_over_bus().await, "leaderless");
    // Some of these meet an election that fails.
    for _ in 0..200 {
        client.logs(&id).await.unwrap();
    }
    assert_eq!(standby.post("sandboxes", json!({})).await.0, 503);
}

#[tokio::test]
async fn a_standby_carries_every_call_while_nats_has_no_quorum() {
    let mut cluster = Cluster::start_on_three("").await;
    // Both know only the first node, which stays.
    let (_standby, standby) = cluster.server_on(&cluster.host);
    let mut agent = cluster.cli("agent --id w1 --driver bubblewrap --data");
    agent
        .arg(cluster.agent_folder("w1"))
        .env("SANDFLEET_NATS", cluster.nats_url().split(',').next().unwrap());
    let _agent = Process::start(agent, cluster.home.path().join("agent.log"));
    standby.until("workers/w1", json!({"status": {"ready": true}})).await;
    start_web_server(&standby).await;
    for node in &mut cluster.other_nats {
        node.kill().await;
    }
    until("fresh reads fail", async || standby.get("sandboxes/web").await.0 == 503).await;
    assert_sandbox_works(&standby, "no quorum").await;
}

#[tokio::test]
async fn a_standby_that_is_behind_serves_the_newest_sandbox_and_no_revoked_token() {
    let cluster = Cluster::start("").await;
    let (server, standby) = cluster.another_server();
    let _agent = cluster.real_worker().await;
    let leader = &cluster.http;
    let new_tenant = async || {
        Http::new(&standby.url, &cluster.token(json!({"role": "tenant", "tenant": "default"})).await)
    };
    let revoked = new_tenant().await;
    leader.claim(json!({"id": "paused", "on_deadline": "pause", "auto_resume": true})).await;
    revoked.shell("paused", "true").await;
    let token = revoked.get("whoami").await.1["id"].take();

    // When the standby wakes, it has heard of none of this.
    server.signal(Signal::STOP);
    assert_eq!(leader.post("sandboxes/paused/pause", json!({})).await.0, 200);
    assert_eq!(leader.delete(&format!("tokens/{}", token.as_str().unwrap())).await.0, 200);
    let tenant = new_tenant().await;
    leader.claim(json!({"id": "a"})).await;
    let (_, _, (status, _), ()) = tokio::join!(
        standby.shell("paused", "true"),
        tenant.shell("a", "echo new >note"),
        revoked.get("sandboxes/paused/logs"),
        async { server.signal(Signal::CONT) },
    );
    assert_eq!(status, 401);

    let token = tenant.get("whoami").await.1["id"].take();
    let running = tenant.post(
        "sandboxes/a/exec",
        json!({"command": ["sh", "-c", "touch begun; sleep 999"], "timeout_seconds": 999}),
    );
    let revoking = async {
        until("the command runs", async || leader.shell("a", "test -e begun").await["exit_code"] == 0).await;
        assert_eq!(leader.delete(&format!("tokens/{}", token.as_str().unwrap())).await.0, 200);
        assert_eq!(download(&tenant, "sandboxes/a/files?path=note").await.0, 401);
    };
    let ((status, answer), ()) = tokio::join!(running, revoking);
    assert_eq!(status, 401, "{answer}");

    leader.delete("sandboxes/a").await;
    assert_eq!(download(&standby, "sandboxes/a/files?path=note").await.0, 409);
}

#[tokio::test]
async fn a_file_does_not_pass_over_the_connection_that_carries_appends() {
    const FILE_BYTES: u64 = 8 << 20;
    let cluster = Cluster::start("").await;
    let (_agent, http) = (cluster.real_worker().await, &cluster.http);
    http.claim(json!({"id": "a"})).await;
    let bytes: Vec<u8> = (0..FILE_BYTES).map(|number| (number % 251) as u8).collect();
    assert_eq!(http.raw("PUT", "sandboxes/a/files?path=large", bytes.clone()).await.0, 200);
    assert!(download(http, "sandboxes/a/files?path=large").await == (200, bytes));

    let connections = connections_of(&cluster, &http.get("status").await.1["server"]).await;
    for way in ["in_bytes", "out_bytes"] {
        let moved = |purpose: &str| -> u64 {
            let meant = connections.iter().filter(|connection| connection["purpose"] == purpose);
            meant.map(|connection| connection[way].as_u64().unwrap()).sum()
        };
        assert!(moved("tunnels") >= FILE_BYTES, "{connections:?}");
        for purpose in ["", "agents"] {
            assert!(moved(purpose) < FILE_BYTES / 4, "{connections:?}");
        }
        assert!(moved("") > 0, "{connections:?}");
    }
}
