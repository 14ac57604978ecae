//! The subjects: the typed client, the work queues, the example agent, and bad messages.

use futures::StreamExt;
use rustix::process::Signal;
use sandfleet_bus::internal::{Bus, StreamKind};
use sandfleet_bus::{Client, ClientError};
use sandfleet_events::{
    Claim, Encoding, ErrorCode, Exec, FeedFilter, Reason, Renewal, SandboxQuery, SandboxState,
};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::harness::{Cluster, NATS_PASSWORD, Process, assert_has, assert_says, repository, soon, until};

fn claim(body: Value) -> Claim {
    serde_json::from_value(body).unwrap()
}

fn heartbeat(worker: &str) -> Value {
    json!({"worker": worker, "instance": "i", "epoch": 1, "capacity": {"cpu_millis": 9000, "memory_mib": 9000, "slots": 9}})
}

async fn store(bus: &Bus, subject: String, message: &Value) {
    bus.jetstream().publish(subject, message.to_string().into()).await.unwrap().await.unwrap();
}

async fn until_queue_is_empty(bus: &Bus, queue: StreamKind) {
    let stream = bus.jetstream().get_stream(queue.name(&bus.subjects)).await.unwrap();
    until("the queue is empty", async || stream.get_info().await.unwrap().state.messages == 0).await;
}

#[tokio::test]
async fn the_typed_client_does_everything_with_a_real_sandbox() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    let client = Client::connect(&cluster.nats_url(), Default::default())
        .await
        .unwrap()
        .as_tenant("team".parse().unwrap());
    let sandbox =
        client.claim(claim(json!({"command": ["sh", "-c", "echo main; exec sleep 600"]}))).await.unwrap();
    let id = &sandbox.id;
    assert_eq!((sandbox.status.state, sandbox.tenant.as_str()), (SandboxState::Running, "team"));
    assert_eq!(client.exec(id, Exec::new(["python3", "-c", "print(6*7)"])).await.unwrap().stdout, "42\n");
    until("the output is there", async || client.logs(id).await.unwrap().output == "main\n").await;
    assert_eq!(client.pause(id).await.unwrap().status.state, SandboxState::Paused);
    assert_eq!(client.resume(id, Renewal::default()).await.unwrap().status.state, SandboxState::Running);
    let renewed = client.renew(id, Renewal::new(Some(3600), None)).await.unwrap();
    assert!(renewed.status.confirmed && renewed.status.deadline > sandbox.status.deadline);
    assert_eq!(client.list(&SandboxQuery::default()).await.unwrap().items, [client.get(id).await.unwrap()]);
    let stranger = client.as_tenant(Default::default()).get(id).await;
    assert!(matches!(stranger, Err(ClientError::Api(error)) if error.code == ErrorCode::NotFound));

    let mut filter = FeedFilter::default();
    filter.allow_kind("SandboxEnded").unwrap();
    let mut events = client.events(4, filter).await.unwrap();
    assert_eq!(client.release(id).await.unwrap().status.reason, Some(Reason::Released));
    assert_eq!(soon("an event comes", events.next()).await.unwrap().unwrap().fields["sandbox"], id.as_str());
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn queued_claims_wait_for_a_leader_act_once_and_are_refused_by_events() {
    let mut cluster = Cluster::start("").await;
    let (bus, _agent) = (cluster.bus().await, cluster.simulated_workers(1).await);
    let client = Client::connect(&cluster.nats_url(), Default::default()).await.unwrap();
    cluster.server.kill().await;
    let id = "a".parse().unwrap();
    until("no server answers", async || matches!(client.get(&id).await, Err(ClientError::Api(error)) if error.code == ErrorCode::NoLeader)).await;
    for refused in [json!({"id": "bad", "priority": 0}), json!({"ttl_seconds": 5}), json!("no object")] {
        store(&bus, bus.subjects.claims("default"), &refused).await;
    }
    for body in [json!({"id": "a"}), json!({"id": "a"}), json!({"id": "a", "priority": 1})] {
        client.enqueue(claim(body)).await.unwrap();
    }
    cluster.server.start_again();
    cluster
        .http
        .until("sandboxes/a", json!({"spec": {"priority": 50}, "status": {"state": "running"}}))
        .await;
    until_queue_is_empty(&bus, StreamKind::Claims).await;
    let refusals = cluster.http.history("type=ClaimRefused").await;
    let refusals: Vec<_> =
        refusals.iter().map(|event| json!([event["sandbox"], event["error"]["code"]])).collect();
    assert_eq!(
        json!(refusals),
        json!([["bad", "invalid"], [null, "invalid"], [null, "invalid"], ["a", "already_exists"]])
    );
    cluster.check_log().await;
}

#[tokio::test]
async fn the_example_agent_joins_takes_a_claim_and_crashes_it_by_raising_its_epoch() {
    let script = repository().join("examples/agent.py");
    assert!(std::fs::read_to_string(&script).unwrap().lines().count() < 100);
    let cluster = Cluster::start("").await;
    let mut command = Command::new(repository().join(".tools/venv/bin/python"));
    command.arg(script).arg("py").env("SANDFLEET_NATS", cluster.nats_url());
    let agent = Process::start(command, cluster.home.path().join("python.log"));
    let http = &cluster.http;
    let epoch = http.claim(json!({"id": "a"})).await["status"]["epoch"].as_u64().unwrap();
    for action in ["pause", "resume", "renew"] {
        assert_eq!(http.post(&format!("sandboxes/a/{action}?timeout=60s"), json!({})).await.0, 200);
    }
    assert_has(
        &http.post("sandboxes/a/exec", json!({"command": ["true"]})).await.1,
        json!({"error": {"code": "sandbox_unreachable"}}),
    );

    agent.signal(Signal::HUP);
    http.until("sandboxes/a", json!({"status": {"state": "crashed", "reason": "worker_restarted"}})).await;
    http.until("workers/py", json!({"status": {"observed_epoch": epoch + 1, "sandboxes": 0}})).await;
    assert_has(&http.claim(json!({})).await, json!({"status": {"state": "running", "epoch": epoch + 1}}));
    cluster.check_log().await;
}

#[tokio::test]
async fn bad_messages_on_every_subject_are_counted_and_hold_nothing_up() {
    let cluster = Cluster::start("").await;
    let (http, bus, _agent) = (&cluster.http, cluster.bus().await, cluster.simulated_workers(1).await);
    let mut too_large = heartbeat("x");
    too_large["capacity"]["cpu_millis"] = json!(u32::MAX);
    let messages = [
        Vec::new(),
        b"{\"worker\": \x1b[2J".to_vec(),
        b"\xdf\xff\xff\xff\xff".to_vec(),
        [&b"\x81\xa1x"[..], &[0x91; 50_000]].concat(),
        vec![b'{'; 1_000_000],
        too_large.to_string().into_bytes(),
        Encoding::MessagePack.encode(&heartbeat("another")),
    ];
    let subjects = [
        "heartbeats.x",
        "epochs.x",
        "claims.default",
        "claims.-",
        "reports.sim-1",
        "orders.sim-1",
        "api.default.claim",
        "api.-.x",
        "leader",
    ];
    for subject in subjects {
        for message in &messages {
            bus.nats
                .publish_with_reply(
                    format!("sandfleet.local.{subject}"),
                    "_INBOX.test",
                    message.clone().into(),
                )
                .await
                .unwrap();
        }
    }
    // The server must not be made to publish into the log, or anywhere else that the caller names.
    let mut misdirected = bus.nats.subscribe("sandfleet.local.elsewhere").await.unwrap();
    bus.nats
        .publish_with_reply(bus.subjects.api("default", "claim"), "sandfleet.local.elsewhere", "{}".into())
        .await
        .unwrap();
    let answer =
        bus.nats.request(bus.subjects.api("default", "claim"), r#"{"id": "good"}"#.into()).await.unwrap();
    assert_has(&serde_json::from_slice(&answer.payload).unwrap(), json!({"status": {"state": "running"}}));
    assert!(futures::FutureExt::now_or_never(misdirected.next()).is_none());

    until_queue_is_empty(&bus, StreamKind::Claims).await;
    until_queue_is_empty(&bus, StreamKind::Epochs).await;
    assert_eq!((http.list("workers?").await.len(), http.list("sandboxes?").await.len()), (1, 1));
    assert_eq!(http.history("type=LeaderElected").await.len(), 1);
    for kind in ["heartbeats", "epochs", "claims", "reports", "requests"] {
        cluster.server.until_it_says(&format!("dropped a message kind=\"{kind}\" total=1 ")).await;
    }
    let log = cluster.server.log();
    assert!(log.matches("dropped a message").count() < messages.len() * 3 && !log.contains('\x1b'), "{log}");
    cluster.check_log().await;
}

#[tokio::test]
async fn a_stored_heartbeat_counts_only_if_no_leader_has_acted_on_it() {
    let mut cluster = Cluster::start("[heartbeats]\nnot_ready_after = '5m'").await;
    let bus = cluster.bus().await;
    store(&bus, bus.subjects.heartbeats("deleted"), &heartbeat("deleted")).await;
    cluster.http.until("workers/deleted", json!({"status": {"ready": true}})).await;
    cluster.http.delete("workers/deleted").await;
    cluster.server.kill().await;
    let beating = async {
        loop {
            store(&bus, bus.subjects.heartbeats("new"), &heartbeat("new")).await;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    cluster.server.start_again();
    tokio::select! {
        _ = cluster.http.until("workers/new", json!({"status": {"ready": true}})) => {}
        () = beating => {}
    }
    assert_says(&cluster.http.get("workers/deleted").await.1.to_string(), "not_found");
    cluster.check_log().await;
}

#[tokio::test]
async fn a_stored_message_that_the_nats_client_cannot_parse_holds_nothing_up_for_good() {
    let cluster = Cluster::start("").await;
    let (http, bus) = (&cluster.http, cluster.bus().await);
    let mut socket = TcpStream::connect((cluster.host.as_str(), 4222)).await.unwrap();
    let mut raw =
        format!("CONNECT {}\r\n", json!({"user": "sandfleet", "pass": NATS_PASSWORD, "headers": true}))
            .into_bytes();
    for subject in ["heartbeats.w", "claims.default", "epochs.w", "log"] {
        for headers in [&b"NATS/1.0\r\nX: \xff\r\n\r\n"[..], b"NATS/1.0 500\r\n\r\n", b"NATS/1.0 404\r\n\r\n"]
        {
            let line = format!("HPUB sandfleet.local.{subject} {0} {0}\r\n", headers.len());
            raw.extend([line.as_bytes(), headers, b"\r\n"].concat());
        }
    }
    socket.write_all(&[&raw[..], b"PUB sandfleet.local.claims.caf\xe9 0\r\n\r\n"].concat()).await.unwrap();
    cluster.server.until_it_says("its subject or headers are malformed").await;

    let _agent = cluster.start_agent("sim", "--driver simulated");
    store(&bus, bus.subjects.claims("default"), &json!({"id": "good"})).await;
    http.until("sandboxes/good", json!({"status": {"state": "running"}})).await;
    until_queue_is_empty(&bus, StreamKind::Claims).await;
    until_queue_is_empty(&bus, StreamKind::Epochs).await;
    http.until_leading().await;
    assert_eq!(http.history("type=SandboxClaimed").await.len(), 1);
    cluster.check_log().await;
}

#[tokio::test]
async fn a_first_connection_passes_over_a_node_that_is_down() {
    let cluster = Cluster::start("").await;
    let nodes = format!("{},{}", cluster.nats_url().replace(":4222", ":4221"), cluster.nats_url());
    crate::harness::json_of(cluster.cli("audit verify").env("SANDFLEET_NATS", nodes)).await;
}
