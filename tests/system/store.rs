//! NATS's store never fills, and usage outlives the history that goes.

use std::fs;

use futures::future::join_all;
use rustix::process::Signal;
use sandfleet_bus::Client;
use sandfleet_bus::internal::EventLog;
use sandfleet_events::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    Cluster, Http, Nodes, Process, Regions, assert_has, assert_says, eventually, json_of, nats_server,
    outcome, refusal_of, until,
};

/// No power of two, which a probe would hit at its first try.
pub const STORE_MIB: usize = 14;
/// Of a claim's `env`, which no compression shrinks once it is encrypted.
const CLAIM_BYTES: usize = 60 << 10;

/// Starts NATS again, with a small store.
async fn limit_store(cluster: &mut Cluster, mib: usize) {
    let (home, host) = (cluster.home.path(), &cluster.host);
    let config = format!(
        "listen: '{host}:4222'\njetstream {{ store_dir: '{}', max_file_store: {mib}MB }}\n\
         accounts {{ SANDFLEET {{ jetstream: enabled, users: [{{user: sandfleet, password: '{1}'}}] }}\n\
         SYSTEM {{ users: [{{user: system, password: '{1}'}}] }} }}\nsystem_account: SYSTEM\n",
        home.join("store").display(),
        crate::harness::NATS_PASSWORD
    );
    fs::write(home.join("small.conf"), config).unwrap();
    cluster.nats.kill().await;
    let mut command = Command::new(nats_server());
    command.arg("--config").arg(home.join("small.conf"));
    cluster.nats = Process::start(command, home.join("nats.log"));
}

pub async fn small_cluster(config: &str) -> Cluster {
    let mut cluster = Cluster::start(config).await;
    limit_store(&mut cluster, STORE_MIB).await;
    cluster.http.until("operator/store", json!({"limit_bytes": STORE_MIB << 20})).await;
    cluster.http.until_leading().await;
    cluster
}

pub fn large_claim() -> Value {
    json!({"cpu_millis": 1, "memory_mib": 1, "env": {"KEY": "x".repeat(CLAIM_BYTES)}})
}

/// Claims and releases sandboxes of this many MiB in all.
pub async fn churn(http: &Http, mib: usize) {
    let client = async |_| {
        for _ in 0..(mib << 20) / CLAIM_BYTES / 4 {
            let sandbox = http.claim(large_claim()).await;
            assert_eq!(http.delete(&format!("sandboxes/{}", sandbox["id"].as_str().unwrap())).await.0, 200);
        }
    };
    join_all((0..4).map(client)).await;
}

/// Twice the store passes through it, with no failed call and no election.
async fn assert_it_never_fills(http: &Http, cli: impl Fn(&str) -> Command) {
    let since = http.claim(json!({"id": "kept"})).await["created_at"].as_str().unwrap().to_owned();
    let (leader, mut feed) = (http.get("status").await.1["server"].clone(), http.feed("", &[]).await);
    let told = async {
        let mut kinds = Vec::new();
        while kinds.last().is_none_or(|kind| kind != "LogTrimmed") {
            kinds.push(feed.next().await.unwrap()["type"].clone());
        }
        kinds
    };
    let (kinds, ()) = tokio::join!(told, churn(http, 2 * STORE_MIB));
    assert!(kinds.contains(&json!("StoreFilling")) && !kinds.contains(&json!("LeaderElected")));
    assert_eq!(http.post("sandboxes/kept/renew?timeout=60s", json!({})).await.0, 200);
    assert_eq!(http.get("status").await.1["leader"], leader);
    let settled =
        async || Some(http.get("operator/store").await.1).filter(|store| store["takes_claims"] == true);
    let store = eventually("the store takes claims", settled).await;
    assert!(store["first_index"].as_u64() > Some(1), "{store}");
    assert!(store["log_bytes"].as_u64() > Some(2 << 20), "only the oldest history goes: {store}");
    let usage = eventually("no trim overtakes the audit", async || {
        serde_json::from_str::<Value>(
            &outcome(&mut cli(&format!("audit usage --json --from {since}"))).await.1,
        )
        .ok()
    });
    assert_eq!(usage.await["tenants"][0]["sandboxes"], 1 + ((2 * STORE_MIB) << 20) / CLAIM_BYTES / 4 * 4);
}

#[tokio::test]
async fn a_small_store_is_trimmed_in_time_and_a_new_server_starts_from_what_is_left() {
    let cluster = small_cluster("").await;
    let _agent = cluster.simulated_workers(1).await;
    assert_it_never_fills(&cluster.http, |words| cluster.cli(words)).await;
    let (_server, second) = cluster.another_server();
    second.until("sandboxes/kept", json!({"status": {"state": "running"}})).await;
}

#[tokio::test]
async fn so_is_that_of_three_nodes_whose_limit_the_server_is_not_told() {
    let mut nodes = Nodes::start(&["a", "b", "c"]);
    let home = nodes.home.path().to_owned();
    for (number, node) in nodes.nats.iter_mut().enumerate() {
        node.kill().await;
        let path = home.join(format!("n{number}.conf"));
        let limit = format!("max_file_store: {STORE_MIB}MB");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("sync_interval: always", &limit))
            .unwrap();
        node.start_again();
    }
    let (_server, http) = nodes.start_server(0, "");
    http.until_leading().await;
    let mut agent = nodes.cli("agent --id sim --driver simulated --data");
    agent.arg(home.join("agent"));
    let _agent = Process::start(agent, home.join("agent.log"));
    let limit =
        eventually("the limit is found", async || http.get("operator/store").await.1["limit_bytes"].as_u64())
            .await;
    assert!((13 << 20..15 << 20).contains(&limit), "{limit}");
    assert_it_never_fills(&http, |words| nodes.cli(words)).await;
}

#[tokio::test]
async fn where_all_history_is_kept_claims_images_and_the_queue_stop_and_leases_go_on() {
    let cluster = small_cluster("[snapshots]\nkeep_all_history = true").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    http.claim(json!({"id": "kept"})).await;
    let mut fills = 0..2 * (STORE_MIB << 20) / CLAIM_BYTES;
    let refusal = loop {
        assert!(fills.next().is_some(), "no claim was refused");
        match http.post("sandboxes", large_claim()).await {
            (201, sandbox) => http.delete(&format!("sandboxes/{}", sandbox["id"].as_str().unwrap())).await,
            (_, refusal) => break refusal,
        };
    };
    assert_has(&refusal, json!({"error": {"code": "quota"}}));
    assert_says(&refusal.to_string(), "keep_all_history");
    let blob = vec![7u8; 1 << 20];
    let refusal = http.raw("PUT", &format!("blobs/{}", sandfleet_events::Digest::of(&[&blob])), blob).await.1;
    assert_says(&refusal.to_string(), "keep_all_history");

    let client = Client::connect(&cluster.nats_url(), Default::default()).await.unwrap();
    let mut queued = 0;
    loop {
        let mut claim = large_claim();
        claim["id"] = format!("queued-{queued}").into();
        match client.enqueue(serde_json::from_value(claim).unwrap()).await {
            Ok(()) => queued += 1,
            Err(_) => break,
        }
    }
    assert!((1..40).contains(&queued), "{queued}");
    assert_eq!(http.post("sandboxes", json!({"id": "kept"})).await.0, 200);
    assert_eq!(http.post("sandboxes/kept/renew?timeout=60s", json!({})).await.0, 200);
    until("snapshots, which log their steps, are refused too", async || {
        http.post("sandboxes/kept/snapshot", json!({})).await.1.to_string().contains("keep_all_history")
    })
    .await;
    assert_eq!(http.delete("sandboxes/kept").await.0, 200);
    assert_has(&json_of(&mut cluster.cli("operator store show")).await, json!({"first_index": 1}));
    assert_says(&http.get("operator/autopilot/health").await.1["warnings"].to_string(), "claims are refused");

    // The store is too small for the files to be emptied too, and the command says so.
    assert_says(&refusal_of(&mut cluster.cli("operator store trim --force")).await, "the log is trimmed");
    http.until(&format!("sandboxes/queued-{}", queued - 1), json!({"status": {"state": "running"}})).await;
}

#[tokio::test]
async fn a_store_that_is_over_its_limit_already_is_trimmed_with_no_leader() {
    let mut cluster = Cluster::start("[snapshots]\ninterval = '200ms'").await;
    let (http, bus, _agent) = (cluster.http.clone(), cluster.bus().await, cluster.simulated_workers(1).await);
    http.claim(json!({"id": "kept"})).await;
    churn(&http, 6).await;
    let last = EventLog::open(&bus).await.unwrap().last_sequence().await.unwrap();
    until("a snapshot is taken", async || {
        bus.snapshots().await.unwrap().pop().is_some_and(|name| name.sequence >= last)
    })
    .await;
    cluster.server.kill().await;
    // An earlier release reserved nothing for the queues.
    bus.bound_queues(4 << 20).await.unwrap();
    assert!(bus.account_use().await.unwrap().log_bytes > 5 << 20);
    limit_store(&mut cluster, 5).await;
    cluster.server.start_again();
    http.until_leading().await;
    assert_eq!(http.post("sandboxes/kept/renew?timeout=60s", json!({})).await.0, 200);
}

#[tokio::test]
async fn a_copy_that_a_trim_has_overtaken_starts_again_from_a_snapshot() {
    let config = "[snapshots]\ninterval = '100ms'\nkeep = 2\nlog_retention = '1s'";
    let regions = Regions::start("--driver simulated", config).await;
    let log = EventLog::open(&regions.bus("us", "/regions/us/nats_url").await).await.unwrap();
    regions.us.claim(json!({"id": "before"})).await;
    regions.dev.signal(Signal::STOP);
    regions.signal("/hub_pid", Signal::KILL);
    regions.us.claim(json!({"id": "apart"})).await;
    let missed = log.last_sequence().await.unwrap();
    until("the log is trimmed past what the copies have", async || {
        regions.us.post("sandboxes/apart/renew", json!({})).await;
        *log.sequence_range().await.unwrap().start() > missed
    })
    .await;
    regions.dev.signal(Signal::CONT);
    let head = regions.head("us", "/regions/us/nats_url").await;
    let mut audit = regions.cli("audit verify --json --region us");
    audit.env("SANDFLEET_NATS", regions.file["nats_url"].as_str().unwrap());
    until("the copy is whole again", async || outcome(&mut audit).await.1.contains(head.as_str().unwrap()))
        .await;
}

#[tokio::test]
async fn usage_outlives_a_trim_and_a_lost_quorum_and_what_is_not_known_is_said() {
    let (old, new) = (Cluster::start("").await, Cluster::start("").await);
    let (_agent, backup) = (old.simulated_workers(1).await, old.home.path().join("backup"));
    let claimed = old.http.claim(json!({"id": "a", "ttl_seconds": 1})).await;
    let ended = old.http.until("sandboxes/a", json!({"status": {"reason": "expired"}})).await;
    let time = |text: &Value| text.as_str().unwrap().parse::<Timestamp>().unwrap();
    let (from, within) = (
        time(&claimed["created_at"]),
        time(&ended["status"]["deadline"]) - std::time::Duration::from_millis(500),
    );
    let since = |time: Timestamp| format!("audit usage --from {time}");
    let whole = json_of(&mut old.cli(&since(from))).await;
    assert!(whole["tenants"][0]["sandbox_hours"].as_f64() > Some(0.9 / 3600.0), "{whole}");
    let is_whole = |usage: &Value| {
        let hours = |usage: &Value| usage["tenants"][0]["sandbox_hours"].as_f64().unwrap();
        (hours(usage) - hours(&whole)).abs() < 1e-9
    };

    json_of(&mut old.cli("operator store trim --force")).await;
    assert!(is_whole(&json_of(&mut old.cli(&since(from))).await));
    assert_says(&refusal_of(&mut old.cli(&since(within))).await, "only the total is known");

    json_of(old.cli("operator snapshot save").arg(&backup)).await;
    json_of(new.cli("operator snapshot restore").arg(&backup)).await;
    assert_says(&refusal_of(&mut new.cli(&since(from))).await, "between a backup and its restore");
    let known = json_of(&mut new.cli(&format!("{} --allow-gaps", since(from)))).await;
    let gap = known["gaps"][0]["from"].as_str().unwrap();
    assert!(
        is_whole(&known) && is_whole(&json_of(&mut new.cli(&format!("{} --to {gap}", since(from)))).await)
    );
    assert_says(&outcome(&mut new.cli("audit usage")).await.2, "incomplete");
    assert_has(&new.http.get("history").await.1, json!({"is_trimmed": true}));
    assert_eq!(new.http.get(&format!("history/decisions?to={from}")).await.0, 400);
}
