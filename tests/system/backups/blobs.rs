//! Backups that hold the layers of templates and snapshots.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::BodyExt;
use sandfleet_events::Digest;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::client::{SNAPSHOT, exchange};
use crate::harness::{
    Cluster, Fault, Http, S3, TOKEN, assert_has, assert_says, json_of, outcome, refusal_of, until,
};

const QUICK_COLLECTOR: &str = "[images]\nkeep_unused = '200ms'\n";

/// Gives the blob's route.
async fn upload(http: &Http, bytes: usize) -> String {
    let mut blob = vec![0u8; bytes];
    rand::fill(&mut blob[..]);
    let route = format!("blobs/{}", Digest::of(&[&blob]));
    assert_eq!(http.raw("PUT", &route, blob).await.0, 201);
    route
}

/// A template of one layer, which nothing can run. Gives the layer's route.
async fn add_template(http: &Http, name: &str, bytes: usize) -> String {
    let route = upload(http, bytes).await;
    let image = json!({"image": {"layers": [{"digest": route.strip_prefix("blobs/"), "bytes": bytes}]}});
    assert_eq!(http.put(&format!("templates/{name}"), image).await.0, 201);
    route
}

async fn save(cluster: &Cluster, options: &str, file: &Path) -> Value {
    json_of(cluster.cli(&format!("operator snapshot save {options}")).arg(file)).await
}

async fn restore(cluster: &Cluster, options: &str, file: &Path) -> Value {
    json_of(cluster.cli(&format!("operator snapshot restore {options}")).arg(file)).await
}

async fn stored_bytes(cluster: &Cluster) -> u64 {
    cluster.bus().await.blob_bytes().await.unwrap()
}

/// Takes a snapshot in one region, which is then gone, and starts it in another.
async fn assert_a_snapshot_starts_after_a_restore(old_config: &str, new: &Cluster) {
    let file = new.home.path().join("backup");
    let old = Cluster::start(old_config).await;
    let agent = old.real_worker().await;
    let token = old.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let acme = Http::new(&old.http.url, &token);
    acme.claim(json!({"id": "a"})).await;
    let sum = acme.shell("a", "head -c 5000000 /dev/urandom >data; sha256sum data").await["stdout"].clone();
    assert_eq!(acme.post("sandboxes/a/snapshot", json!({"name": "deps"})).await.0, 201);
    acme.delete("sandboxes/a").await;
    old.until_worker_is_clean().await;
    assert_has(&save(&old, "", &file).await, json!({"blobs": 2, "missing_blobs": []}));
    drop((agent, old));

    assert_has(&json_of(new.cli("operator snapshot inspect").arg(&file)).await, json!({"blobs": 2}));
    assert_has(&restore(new, "", &file).await, json!({"blobs": 2, "missing_blobs": []}));
    let _agent = new.start_agent("w2", "--cpu-millis 16000 --memory-mib 16000");
    new.http.delete("workers/w1").await;
    json_of(&mut new.cli("operator held approve --all-tokens")).await;
    let acme = Http::new(&new.http.url, &token);
    acme.claim(json!({"id": "b", "template": "deps"})).await;
    assert_eq!(acme.shell("b", "sha256sum data").await["stdout"], sum);
    acme.delete("sandboxes/b").await;
    assert!(new.http.list("blobs?").await.iter().all(|blob| blob["tenant"] == "acme"));
    new.check_log().await;
}

#[tokio::test]
async fn a_snapshot_starts_after_a_restore_into_a_new_nats() {
    assert_a_snapshot_starts_after_a_restore("", &Cluster::start(QUICK_COLLECTOR).await).await;
}

#[tokio::test]
async fn with_s3_it_starts_after_a_restore_into_a_new_nats_and_a_new_bucket() {
    let (old_s3, new_s3) = tokio::join!(S3::start(), S3::start());
    let new = Cluster::start(&format!("{QUICK_COLLECTOR}{}", new_s3.config())).await;
    assert_a_snapshot_starts_after_a_restore(&old_s3.config(), &new).await;
    assert!(stored_bytes(&new).await < 10_000, "NATS holds a layer");
}

#[tokio::test]
async fn a_bad_file_leaves_no_blob_behind_and_a_restore_names_the_blobs_that_are_nowhere() {
    let (old, new) = tokio::join!(Cluster::start(""), Cluster::start(QUICK_COLLECTOR));
    let layer = add_template(&old.http, "base", 1 << 20).await;
    let (head, body) = old.http.send("GET", SNAPSHOT, &[], "").await.unwrap().into_parts();
    let backup = body.collect().await.unwrap().to_bytes();
    assert_eq!(
        head.headers["digest"],
        format!("sha-256={}", BASE64_STANDARD.encode(Sha256::digest(&backup)))
    );

    let file = new.home.path().join("backup");
    let mut flipped = backup.to_vec();
    flipped[backup.len() / 2] ^= 1;
    for bad in [flipped, backup[..backup.len() / 2].to_vec(), backup[..backup.len() - 1].to_vec()] {
        fs::write(&file, &bad).unwrap();
        assert_says(
            &refusal_of(new.cli("operator snapshot restore").arg(&file)).await,
            "cut short or altered",
        );
        let (status, refusal) = new.http.raw("PUT", SNAPSHOT, bad).await;
        assert_eq!(status, 400, "{refusal}");
    }
    assert!(
        new.http.history("type=Restored").await.is_empty() && new.http.list("templates?").await.is_empty()
    );
    until("the blobs are collected", async || stored_bytes(&new).await == 0).await;

    let (_, _, warning) = outcome(old.cli("operator snapshot save --no-blobs").arg(&file)).await;
    assert_says(&warning, "this backup has no layers");
    assert_says(&restore(&new, "", &file).await["missing_blobs"].to_string(), "template base cannot start");
    let earlier = fs::read(&file).unwrap();
    let refusal = refusal_of(new.cli("operator snapshot save").arg(&file)).await;
    assert_says(&refusal, "template base is not in the backup");
    assert_eq!(fs::read(&file).unwrap(), earlier);
    json_of(new.cli("operator snapshot inspect").arg(file.with_extension("incomplete"))).await;

    let (_standby, standby) = new.another_server();
    standby.until("templates/base", json!({"name": "base"})).await;
    assert_has(&standby.raw("PUT", SNAPSHOT, backup).await.1, json!({"blobs": 2, "missing_blobs": []}));
    assert_eq!(new.http.get(&layer).await.0, 200);
}

#[tokio::test]
async fn no_blob_is_collected_while_a_standby_streams_it_or_a_restore_has_yet_to_log_it() {
    let cluster = Cluster::start(QUICK_COLLECTOR).await;
    let http = &cluster.http;
    let (_standby, standby) = cluster.another_server();
    let until_the_collector_has_run = async || {
        let before = stored_bytes(&cluster).await;
        add_template(http, "passing", 1000).await;
        http.delete("templates/passing").await;
        until("an unused blob is collected", async || stored_bytes(&cluster).await < before + 1000).await;
    };
    // More than the sockets and queues between the store and this test hold.
    let layer = add_template(http, "large", 24 << 20).await;
    standby.until("templates/large", json!({"name": "large"})).await;
    let unread = standby.send("GET", SNAPSHOT, &[("want-digest", "sha-256;q=0")], "").await.unwrap();
    http.delete("templates/large").await;
    until_the_collector_has_run().await;
    let backup = unread.into_body().collect().await.unwrap().to_bytes();
    until("the backup lets its blobs go", async || stored_bytes(&cluster).await == 0).await;

    let mut socket = TcpStream::connect(http.url.trim_start_matches("http://")).await.unwrap();
    let head = format!(
        "PUT /v1/{SNAPSHOT} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {}\r\n\r\n",
        backup.len()
    );
    let (most, last) = backup.split_at(backup.len() - 1);
    socket.write_all(&[head.as_bytes(), most].concat()).await.unwrap();
    let bus = cluster.bus().await;
    until("both blobs are stored", async || bus.uploads().await.unwrap().len() == 2).await;
    until_the_collector_has_run().await;
    assert_says(&exchange(&mut socket, last).await, "200 OK");
    until_the_collector_has_run().await;
    assert_eq!(http.get(&layer).await.0, 200);
    assert_has(&save(&cluster, "", &cluster.home.path().join("backup")).await, json!({"blobs": 2}));
}

#[tokio::test]
async fn a_failing_s3_fails_the_backup_but_not_a_rescue_and_a_restore_mends_a_damaged_layer() {
    let s3 = S3::start().await;
    let cluster = Cluster::start(&s3.config()).await;
    let [file, other] = ["backup", "other"].map(|name| cluster.home.path().join(name));
    let layer = add_template(&cluster.http, "base", 100_000).await;
    save(&cluster, "", &file).await;
    let saved = fs::read(&file).unwrap();

    s3.set_fault(Fault::Down);
    assert_says(&refusal_of(cluster.cli("operator snapshot save").arg(&file)).await, "S3 could not");
    assert_eq!(fs::read(&file).unwrap(), saved);
    assert_says(&save(&cluster, "--stale", &other).await["missing_blobs"].to_string(), "S3 could not");
    assert_says(&refusal_of(cluster.cli("operator snapshot restore").arg(&file)).await, "--no-blobs");
    s3.set_fault(Fault::None);

    let digest = layer.strip_prefix("blobs/").unwrap();
    let objects = s3.objects().await;
    s3.put(&objects.iter().find(|(key, _)| key.contains(digest)).unwrap().0, vec![0; 100_000]).await;
    assert_says(&refusal_of(cluster.cli("operator snapshot save").arg(&file)).await, "--allow-missing");
    assert_eq!(fs::read(&file).unwrap(), saved);
    let damaged = save(&cluster, "--allow-missing", &other).await;
    assert_eq!(damaged["blobs"], 1);
    assert_says(&damaged["missing_blobs"].to_string(), "is damaged");
    assert_says(&outcome(cluster.cli("operator snapshot inspect").arg(&other)).await.2, "is damaged");
    restore(&cluster, "", &file).await;
    assert_has(&save(&cluster, "", &other).await, json!({"blobs": 2, "missing_blobs": []}));
}

#[tokio::test]
async fn a_backup_with_no_blobs_pins_the_layers_of_a_template_that_is_then_deleted() {
    let cluster = Cluster::start("[images]\nkeep_unused = '200ms'\n").await;
    let http = &cluster.http;
    let file = cluster.home.path().join("backup");
    let pinned = add_template(http, "base", 1000).await;
    save(&cluster, "--no-blobs", &file).await;
    add_template(http, "later", 1000).await;
    for name in ["base", "later"] {
        http.delete(&format!("templates/{name}")).await;
    }
    // To ask for a blob itself would keep it for a template.
    until("only the pinned manifest and layer are left", async || http.list("blobs?").await.len() == 2).await;
    assert_has(&restore(&cluster, "", &file).await, json!({"blobs": 0, "missing_blobs": []}));
    http.until("templates/base", json!({"name": "base"})).await;
    assert_eq!(http.get(&pinned).await.0, 200);
}
