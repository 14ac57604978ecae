//! The main flows on three NATS nodes, where every stream and durable consumer is a Raft group, and a client's node
//! is seldom the one that leads it.

use std::fs;

use futures::future::join_all;
use sandfleet_bus::Client;
use serde_json::json;

use crate::harness::{
    Cluster, Http, NATS_PASSWORD, Process, QUICK_POOL, SMALL_GROUP, assert_has, assert_says, eventually,
    json_of, outcome, repository, until,
};

const DECISIONS: &str = "SANDFLEET_local_DECISIONS";

/// It logs in to NATS with a token of its own.
async fn start_executor(cluster: &Cluster, options: &str) -> Process {
    let mut command = cluster.cli(&format!("executor --interval 200ms {options}"));
    command.current_dir(cluster.home.path());
    command.env("SANDFLEET_NATS", cluster.nats_url_with(&cluster.token(json!({"role": "executor"})).await));
    command.env("SANDFLEET_JOIN_TOKEN", cluster.token(json!({"role": "join"})).await);
    Process::start(command, cluster.home.path().join("executor.log"))
}

#[tokio::test]
async fn a_lone_executor_reads_each_of_twenty_scale_outs_without_starting_over() {
    scale_out_twenty_times(&Cluster::start_on_three(&format!("{QUICK_POOL}{SMALL_GROUP}")).await).await;
}

pub async fn scale_out_twenty_times(cluster: &Cluster) {
    let (http, cloud) = (&cluster.http, cluster.home.path().join("cloud"));
    let programs = r#"
        create = ["sh", "-c", 'echo "$1 $2 booting" >>cloud', "-", "{id}", "{group}"]
        delete = ["false", "{id}"]
        list = ["cat", "cloud"]"#;
    fs::write(cluster.home.path().join("programs.toml"), programs).unwrap();
    fs::write(&cloud, "").unwrap();
    let executor = start_executor(cluster, "--provider command --config programs.toml").await;
    let (bus, mut first_consumer) = (cluster.bus().await, None);
    let stream = bus.jetstream().get_stream(DECISIONS).await.unwrap();
    for wanted in 1..=20 {
        assert_eq!(
            http.put("pools/default", json!({"min_machines": wanted, "max_machines": 20})).await.0,
            200
        );
        until("it is created", async || fs::read_to_string(&cloud).unwrap().lines().count() == wanted).await;
        // To start over, an executor has its consumer replaced, and each replacement costs an election.
        let consumer = stream.consumer_info("executor-default").await.unwrap();
        assert_eq!(*first_consumer.get_or_insert(consumer.created), consumer.created, "{}", executor.log());
    }
    assert!(!executor.log().contains("only one executor"), "{}", executor.log());
    until("each was delivered once, and is acknowledged", async || {
        let consumer = stream.consumer_info("executor-default").await.unwrap();
        (consumer.delivered.consumer_sequence, consumer.num_ack_pending) == (20, 0)
    })
    .await;

    // A decision that does go elsewhere is noticed, and read again.
    executor.signal(rustix::process::Signal::STOP);
    let rival = bus.open_decisions(&Default::default()).await.unwrap();
    http.put("pools/default", json!({"min_machines": 21, "max_machines": 21})).await;
    eventually("the rival takes it", async || {
        futures::StreamExt::next(&mut rival.batch().max_messages(1).messages().await.ok()?).await?.ok()
    })
    .await;
    executor.signal(rustix::process::Signal::CONT);
    until("it is created all the same", async || fs::read_to_string(&cloud).unwrap().lines().count() == 21)
        .await;
    assert_says(&executor.log(), "only one executor");
}

#[tokio::test]
async fn the_example_agent_joins_and_doctor_asks_every_node_whether_it_syncs() {
    let mut cluster = Cluster::start_on_three("").await;
    let mut command = tokio::process::Command::new(repository().join(".tools/venv/bin/python"));
    command.arg(repository().join("examples/agent.py")).arg("py").env("SANDFLEET_NATS", cluster.nats_url());
    let _agent = Process::start(command, cluster.home.path().join("python.log"));
    assert_has(&cluster.http.claim(json!({})).await, json!({"status": {"worker": "py"}}));

    let config = cluster.home.path().join("n2.conf");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace(", sync_interval: always", "")).unwrap();
    cluster.other_nats[1].kill().await;
    cluster.other_nats[1].start_again();
    let of_first_node =
        format!("doctor --json --nats-system nats://system:{NATS_PASSWORD}@{}:4222", cluster.host);
    until("it is named", async || {
        outcome(&mut cluster.cli(&of_first_node)).await.1.contains("on disk, on n2:")
    })
    .await;
}

#[tokio::test]
async fn machines_join_with_tokens_and_a_pool_scales_out_and_in_through_the_loss_of_a_node() {
    let mut cluster = Cluster::start_on_three(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    let options = format!("--provider local --data {}", cluster.home.path().join("executor").display());
    let (_executor, http) = (start_executor(&cluster, &options).await, cluster.http.clone());
    join_all(["a", "b", "c"].map(|id| http.claim(json!({"id": id})))).await;
    assert_eq!(http.shell("c", "echo joined").await["stdout"], "joined\n");
    let agents = async || http.list("tokens?").await.iter().filter(|token| token["role"] == "agent").count();
    assert_eq!(agents().await, 2);

    let stream = cluster.bus().await.jetstream().get_stream(DECISIONS).await.unwrap();
    let leader = stream.consumer_info("executor-default").await.unwrap().cluster.unwrap().leader.unwrap();
    cluster.nats_nodes().nth(leader[1..].parse().unwrap()).unwrap().kill().await;
    until("all are released", async || http.delete("sandboxes?pool=default").await.0 == 200).await;
    http.until("pools/default/plan", json!({"desired": 0, "machines": []})).await;
    http.until("workers", json!({"items": []})).await;
    assert_eq!(agents().await, 0);
    cluster.check_log().await;
}

#[tokio::test]
async fn a_tenant_claims_runs_copies_queues_and_follows_and_its_state_is_backed_up_and_audited() {
    let cluster =
        Cluster::start_on_three("[snapshots]\ninterval = '500ms'\n[images]\nkeep_unused = '200ms'").await;
    let (admin, _agent, home) = (&cluster.http, cluster.real_worker().await, cluster.home.path());
    let secret = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let (second_server, standby) = cluster.another_server();
    standby.until("workers/w1", json!({"id": "w1"})).await;
    let acme = Http::new(&standby.url, &secret);
    let mut feed = acme.feed("from=0", &[]).await;

    // Claims, commands and files.
    acme.claim(json!({"id": "a", "env": {"KEY": "value"}})).await;
    assert_eq!(acme.post("sandboxes/a/renew", json!({"ttl_seconds": 900})).await.0, 200);
    feed.until(json!({"type": "SandboxRenewed", "sandbox": "a"})).await;
    let bytes: Vec<u8> = (0..60_000).flat_map(|_| rand::random::<[u8; 32]>()).collect();
    fs::write(home.join("data"), &bytes).unwrap();
    let copy = async |words: &str| {
        let mut command = cluster.cli(&format!("sandbox cp {words}"));
        let (code, _, stderr) = outcome(command.current_dir(home).env("SANDFLEET_TOKEN", &secret)).await;
        assert_eq!(code, 0, "{stderr}");
    };
    copy("data a:data").await;
    assert_eq!(acme.shell("a", "echo $KEY; wc -c <data").await["stdout"], "value\n1920000\n");

    // Requests over NATS, and the work queue.
    let client = Client::connect(&cluster.nats_url_with(&secret), Default::default()).await.unwrap();
    let client = client.as_tenant("acme".parse().unwrap());
    let claim =
        |id: &str| serde_json::from_value(json!({"id": id, "cpu_millis": 100, "memory_mib": 64})).unwrap();
    client.claim(claim("asked")).await.unwrap();
    for id in ["q1", "q2", "q3"] {
        client.enqueue(claim(id)).await.unwrap();
        feed.until(json!({"type": "SandboxStarted", "sandbox": id})).await;
    }
    let bus = cluster.bus().await;
    until("the queue is empty", async || {
        bus.jetstream().get_stream("SANDFLEET_local_CLAIMS").await.unwrap().cached_info().state.messages == 0
    })
    .await;

    // Templates, whose blobs are read from any replica, and collected.
    assert_eq!(acme.post("sandboxes/a/snapshot", json!({"name": "saved"})).await.0, 201);
    acme.claim(json!({"id": "b", "template": "saved"})).await;
    copy("b:data back").await;
    assert!(fs::read(home.join("back")).unwrap() == bytes);
    assert_eq!(acme.delete("sandboxes/b").await.0, 200);
    assert_eq!(acme.delete("templates/saved").await.0, 200);
    until("its blobs are collected", async || bus.blob_bytes().await.unwrap() == 0).await;

    // Snapshots, a backup and the audit.
    until("a snapshot is stored", async || !bus.snapshots().await.unwrap().is_empty()).await;
    json_of(cluster.cli("operator snapshot save").arg(home.join("backup"))).await;
    admin.put("pools/later", json!({"max_machines": 7})).await;
    let restored = json_of(cluster.cli("operator snapshot restore --force").arg(home.join("backup"))).await;
    assert_has(&restored, json!({"workers": 1, "sandboxes": 5}));
    standby.until("pools/later", json!({"error": {"code": "not_found"}})).await;
    assert_eq!(acme.shell("a", "wc -c <data").await["stdout"], "1920000\n");
    let auditor = cluster.nats_url_with(&cluster.token(json!({"role": "auditor"})).await);
    let verdict = json_of(cluster.cli("audit verify").env("SANDFLEET_NATS", auditor)).await;
    assert_has(&verdict, json!({"trimmed_through": 0}));

    // A revoked token loses its connection, on whichever node that is.
    let id = sandfleet_events::TokenId::in_secret(&secret).unwrap();
    json_of(&mut cluster.cli(&format!("token revoke {id}"))).await;
    until("its connection is closed", async || {
        [&cluster.server, &second_server]
            .iter()
            .any(|server| server.log().contains(&format!("connection of token.local.{id}")))
    })
    .await;
    admin.delete("sandboxes?tenant=acme").await;
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}
