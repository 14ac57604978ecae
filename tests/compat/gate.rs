//! A log of revision 1 stays readable by the first release for as long as one of its servers or regions is heard.
//! `make check-upgrade` does the same with that release itself.

use std::time::Duration;

use sandfleet_events::{Encoding, REVISION};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::region::{CONFIG, STORE, nats_with};
use super::set_of;
use super::story::ADMIN_TOKEN;
use crate::harness::{Cluster, S3, assert_says, json_of, refusal_of, until};

async fn until_held_by(cluster: &Cluster, reader: &str) {
    until(&format!("health names {reader}"), async || {
        let warnings = cluster.http.get("operator/autopilot/health").await.1["warnings"].to_string();
        warnings.contains("stays at revision 1") && warnings.contains(reader)
    })
    .await;
}

/// Says what `message` holds, as often as a server would.
async fn keep_saying(cluster: &Cluster, subject: &str, message: Value) -> watch::Sender<Value> {
    let (bus, subject, (said, latest)) = (cluster.bus().await, subject.to_owned(), watch::channel(message));
    tokio::spawn(async move {
        while latest.has_changed().is_ok() {
            let payload = Encoding::MessagePack.encode(&*latest.borrow());
            let _ = bus.nats.publish(subject.clone(), payload.into()).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    });
    said
}

async fn first_line_of_a_backup(cluster: &Cluster, name: &str) -> Vec<u8> {
    let file = cluster.home.path().join(name);
    json_of(cluster.cli("operator snapshot save").env("SANDFLEET_TOKEN", ADMIN_TOKEN).arg(&file)).await;
    std::fs::read(file).unwrap()[..20].to_vec()
}

#[tokio::test]
async fn an_older_server_holds_the_revision_until_it_is_upgraded() {
    let mut cluster = nats_with(CONFIG, Some(&set_of(1).join(STORE))).await;
    let beacon = json!({"id": "before", "name": "s2", "address": "127.0.0.1:1", "reads_revision": 1});
    let beacon = keep_saying(&cluster, "sandfleet.local.beacons", beacon).await;
    cluster.server.start_again();
    cluster.http.until_leading().await;
    until_held_by(&cluster, "server s2").await;
    let led_at = tokio::time::Instant::now();
    until("the leader has listened for long enough", async || led_at.elapsed() > Duration::from_secs(4))
        .await;
    assert_eq!(cluster.http.get("status").await.1["revision"], 1);
    assert_eq!(first_line_of_a_backup(&cluster, "before").await, b"sandfleet snapshot 1");
    let mut restore = cluster.cli("operator snapshot restore --force");
    restore.env("SANDFLEET_TOKEN", ADMIN_TOKEN);
    assert_says(&refusal_of(restore.arg(set_of(REVISION).join("backup"))).await, "finish the upgrade");

    beacon.send_modify(|beacon| (beacon["id"], beacon["reads_revision"]) = (json!("after"), json!(REVISION)));
    cluster.http.until("status", json!({"revision": REVISION})).await;
    assert_eq!(cluster.http.history("type=RevisionRaised").await.len(), 1);
    assert_eq!(first_line_of_a_backup(&cluster, "after").await, b"sandfleet snapshot 2");
}

#[tokio::test]
async fn an_older_region_holds_the_revision() {
    let mut cluster = nats_with(CONFIG, Some(&set_of(1).join(STORE))).await;
    let presence = json!({"server": "a", "leads": true, "log": null, "index": 0, "reads_revision": 1});
    let _presence = keep_saying(&cluster, "sandfleet.eu.presence", presence).await;
    cluster.server.start_again();
    until_held_by(&cluster, "region eu").await;
}

#[tokio::test]
async fn at_revision_1_a_snapshot_goes_to_jetstream_and_logs_no_job() {
    let s3 = S3::start().await;
    let mut cluster = nats_with(&format!("{CONFIG}\n{}", s3.config()), Some(&set_of(1).join(STORE))).await;
    let presence = json!({"server": "a", "leads": true, "log": null, "index": 0, "reads_revision": 1});
    let _presence = keep_saying(&cluster, "sandfleet.eu.presence", presence).await;
    cluster.server.start_again();
    until_held_by(&cluster, "region eu").await;
    let _agent = cluster.start_agent("real", "--driver bubblewrap --label real=true");
    let http = &cluster.http;
    http.put("operator/scheduler/configuration", json!({"pause_placement": false})).await;
    http.claim(json!({"id": "source", "selector": {"real": "true"}})).await;
    http.shell("source", "echo saved >note").await;
    let (status, answer) = http.post("sandboxes/source/snapshot", json!({"name": "saved"})).await;
    assert_eq!(status, 201, "{answer}");
    http.claim(json!({"id": "copy", "template": "saved", "selector": {"real": "true"}})).await;
    assert_eq!(http.shell("copy", "cat note").await["stdout"], "saved\n");
    assert_eq!(http.get("status").await.1["revision"], 1);
    assert!(
        http.history("type=UploadStarted,SnapshotStarted").await.is_empty() && s3.objects().await.is_empty()
    );
}

#[tokio::test]
async fn a_new_log_begins_in_the_newest_revision() {
    let cluster = Cluster::start("").await;
    assert_eq!(cluster.http.history("").await[1]["revision"], REVISION);
}
