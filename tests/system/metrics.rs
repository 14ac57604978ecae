//! A sandbox's history of metrics.

use sandfleet_bus::Client;
use sandfleet_events::Timestamp;
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, assert_has, eventually, json_of};

const HELD_BYTES: u64 = 20 << 20;

async fn samples(http: &Http, sandbox: &str, query: &str) -> Vec<Value> {
    let (status, metrics) = http.get(&format!("sandboxes/{sandbox}/metrics?{query}")).await;
    assert_eq!(status, 200, "{metrics}");
    metrics["items"].as_array().unwrap().clone()
}

fn time_of(sample: &Value) -> Timestamp {
    sample["at"].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn metrics_outlast_a_restart_of_the_agent_a_hibernation_and_a_move_and_a_copy_starts_afresh() {
    let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
    let (http, mut first) = (&cluster.http, cluster.worker_with("runc").await);
    let work = "head -c 20M /dev/zero | tee /tmp/held > /dev/shm/held; while [ ! -e /tmp/stop ]; do :; done; sleep 600";
    let made = http.claim(json!({"id": "a", "cpu_millis": 200, "command": ["sh", "-c", work]})).await;
    let _second = cluster.start_agent("w2", "--driver runc --cpu-millis 16000 --memory-mib 16000");
    let present = samples(http, "a", "").await.pop().unwrap();
    assert_has(&present, json!({"memory_limit_bytes": 512 << 20}));

    let is_busy = |sample: &&Value| {
        ["memory_bytes", "disk_bytes"].iter().all(|name| sample[name].as_u64() >= Some(HELD_BYTES))
            && (1..=250).contains(&sample["cpu_millis"].as_u64().unwrap())
    };
    let busy = eventually("the work is in the past", async || {
        samples(http, "a", "").await.split_last()?.1.iter().find(is_busy).cloned()
    })
    .await;
    assert!(time_of(&busy) > made["created_at"].as_str().unwrap().parse().unwrap());
    http.shell("a", "touch /tmp/stop; rm /tmp/held /dev/shm/held").await;
    let only_then = format!("from={0}&to={0}", time_of(&busy));
    let is_kept = async || assert_eq!(samples(http, "a", &only_then).await, std::slice::from_ref(&busy));

    first.kill().await;
    first.start_again();
    http.shell("a", "true").await;
    is_kept().await;
    assert_eq!(http.post("sandboxes/a/pause?wait=hibernated", json!({})).await.0, 200);
    is_kept().await;
    let paused = samples(http, "a", "").await;
    assert_has(&http.get("sandboxes/a").await.1, json!({"status": {"state": "paused", "worker": null}}));
    assert_eq!(http.post("sandboxes/a/resume", json!({})).await.0, 200);
    http.until("workers/w2", json!({"status": {"ready": true}})).await;
    assert_eq!(http.post("sandboxes/a/move", json!({})).await.0, 200);
    is_kept().await;
    let all = samples(http, "a", "").await;
    assert!(
        all.starts_with(&paused) && all.is_sorted_by(|a, b| time_of(a) < time_of(b)),
        "{paused:?} {all:?}"
    );
    assert!(all.last().unwrap()["memory_bytes"].as_u64() < Some(HELD_BYTES), "{all:?}");

    let (_, forks) = http.post("sandboxes/a/fork", json!({"memory": true})).await;
    assert_eq!(
        samples(http, forks["items"][0]["sandbox"]["id"].as_str().unwrap(), &only_then).await.len(),
        0
    );

    let at = time_of(&busy);
    let shown = json_of(&mut cluster.cli(&format!("sandbox metrics a --from {at} --to {at}"))).await;
    assert_eq!(shown, json!({"items": [busy]}));
    let client = Client::connect(&cluster.nats_url(), Default::default()).await.unwrap();
    assert_eq!(json!(client.metrics(&"a".parse().unwrap(), Some(at), Some(at)).await.unwrap()), shown);
    assert_eq!(http.get(&format!("sandboxes/a/metrics?from={at}&to={}", Timestamp::MIN)).await.0, 400);

    let (uid, second) = (made["uid"].as_str().unwrap(), at.as_millis() / 1000);
    let (_, of_e2b) = http.get(&format!("/sandboxes/{uid}/metrics?start={second}&end={second}")).await;
    assert_has(&of_e2b[0], json!({"timestampUnix": second, "memUsed": busy["memory_bytes"], "cpuCount": 1}));
    assert_eq!(http.get(&format!("/sandboxes/{uid}/metrics?end=1")).await, (200, json!([])));
    let (_, latest) = http.get(&format!("/sandboxes/metrics?sandbox_ids={uid},unknown")).await;
    assert_has(&latest["sandboxes"], json!({uid: {"memTotal": 512 << 20}, "unknown": null}));
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}
