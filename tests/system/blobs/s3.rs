//! Layers in S3, and who may read, write and delete them.

use hyper::Method;
use sandfleet_blobs::UrlClient;
use sandfleet_events::{Digest, ErrorCode};
use serde_json::json;

use super::steps::{
    LARGE, Layer, QUICK_COLLECTION, checksum, cluster_on, fetch_by_pieces, restart_with, sandbox_with_file,
    snapshot, standby, until_health_warns,
};
use crate::harness::{
    Cluster, Process, S3, assert_says, eventually, in_clean_environment, json_of, refusal_of, until,
};
use crate::upgrade::last_release;

#[tokio::test]
async fn agents_write_and_read_by_signed_urls_and_nats_holds_no_layer() {
    let s3 = S3::start().await;
    let cluster = cluster_on(&s3).await;
    let bus = cluster.bus().await;
    let (_standby, http) = standby(&cluster).await;
    let _agent = cluster.real_worker().await;
    let sum = sandbox_with_file(&http, "a", LARGE).await;
    snapshot(&http, "a", "saved").await;
    http.claim(json!({"id": "b", "template": "saved"})).await;
    assert_eq!(checksum(&http, "b").await, sum);
    assert!(bus.uploads().await.unwrap().is_empty() && bus.blob_bytes().await.unwrap() < 2000);
    let writes = s3.signed_urls(Method::PUT);
    assert_eq!((writes.len(), s3.signed_urls(Method::GET).len()), (2, 3));

    // The URL that wrote an object cannot give it other bytes.
    let url = format!("{}{}", s3.endpoint(), writes[0]);
    for declared in [Digest::of(&[b"other"]), Digest::of(&[&s3.get(key_in(&writes[0])).await])] {
        let refusal = UrlClient::default().put(&url, "other".into(), declared).await.unwrap_err();
        assert_says(&refusal.message, "answered 40");
    }

    // An earlier agent gets the bytes from a server, and no agent gets what its sandboxes do not need.
    let blobs = http.list("blobs?page_size=1").await;
    let layer = blobs.iter().max_by_key(|blob| blob["bytes"].as_u64()).unwrap();
    let digest = layer["digest"].as_str().unwrap().parse().unwrap();
    let bytes = layer["bytes"].as_u64().unwrap() as usize;
    assert_eq!((blobs.len(), &layer["bucket"], &layer["tenant"]), (2, &json!(s3.url()), &json!("default")));
    assert_eq!(Digest::of(&[&fetch_by_pieces(&bus, "w1", digest, bytes).await.unwrap()]), digest);
    assert_eq!(fetch_by_pieces(&bus, "w2", digest, bytes).await.unwrap_err().code, ErrorCode::Forbidden);

    // Recovered without its seal, the layer still counts against its tenant.
    assert!(bus.break_seal(&bus.seal_state(digest).await.unwrap()).await.unwrap());
    let recovered = eventually("the layer is recovered", async || bus.seal_of(digest).await.unwrap()).await;
    assert_eq!(recovered.tenant, Some(Default::default()));

    // The same object, as another region and another log of this one would have it.
    let key = key_in(&writes[0]);
    let log = key.split('/').nth(2).unwrap();
    let mut others =
        [key.replace("/local/", "/eu/"), key.replace(log, "00000000000000ff")].map(|key| (key, 1));
    others.sort();
    for (key, _) in &others {
        s3.put(key, vec![1]).await;
    }
    http.delete("templates/saved").await;
    http.delete("sandboxes/b").await;
    until("only the others' objects are left", async || s3.objects().await == others).await;
    until("no seal is left", async || bus.blob_bytes().await.unwrap() == 0).await;
    http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn an_agent_of_the_last_release_sends_and_gets_layers_through_a_server() {
    let s3 = S3::start().await;
    let cluster = cluster_on(&s3).await;
    let http = &cluster.http;
    let mut command = in_clean_environment(last_release().to_str().unwrap(), cluster.home.path());
    command.args(["agent", "--id", "w1", "--driver", "bubblewrap", "--data"]).arg(cluster.agent_folder("w1"));
    command.env("SANDFLEET_NATS", format!("nats://{}:4222", cluster.host));
    command.env("SANDFLEET_JOIN_TOKEN", cluster.token(json!({"role": "join"})).await);
    let _agent = Process::start(command, cluster.home.path().join("agent.log"));
    let sum = sandbox_with_file(http, "a", LARGE).await;
    snapshot(http, "a", "saved").await;
    http.claim(json!({"id": "b", "template": "saved"})).await;
    assert_eq!(checksum(http, "b").await, sum);
    assert_eq!(s3.objects().await.len(), 3);
    assert!(s3.signed_urls(Method::GET).is_empty() && s3.signed_urls(Method::PUT).is_empty());
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}

fn key_in(url: &str) -> &str {
    url.trim_start_matches("/bucket/").split('?').next().unwrap()
}

#[tokio::test]
async fn an_empty_or_restored_log_leaves_the_bucket_alone_and_blobs_that_lose_their_seals_come_back() {
    let s3 = S3::start().await;
    let cluster = cluster_on(&s3).await;
    let layer = Layer::random(1000);
    layer.add_as_template(&cluster.http, "kept").await;
    let kept = s3.objects().await;

    let empty = cluster_on(&s3).await;
    Layer::random(1000).add_as_template(&empty.http, "passing").await;
    empty.http.delete("templates/passing").await;
    until("the other log has collected its own", async || s3.objects().await == kept).await;

    // A backup with no blobs gets copies of its own, and never collects those of the first log.
    let backup = cluster.home.path().join("backup");
    json_of(cluster.cli("operator snapshot save --no-blobs").arg(&backup)).await;
    json_of(empty.cli("operator snapshot restore --force").arg(&backup)).await;
    until("both blobs are copied", async || empty.http.list("blobs?").await.len() == 2).await;
    assert_eq!(s3.objects().await.len(), 2 * kept.len());
    empty.http.delete("templates/kept").await;
    until("the copies are collected", async || s3.objects().await == kept).await;

    let stream = cluster.bus().await.jetstream().get_stream("SANDFLEET_local_BLOBS").await.unwrap();
    stream.purge().await.unwrap();
    until("both blobs are stored anew", async || {
        let objects = s3.objects().await;
        objects.len() == kept.len() && objects.iter().all(|object| !kept.contains(object))
    })
    .await;
    assert_eq!(cluster.http.list("blobs?").await.len(), 2);
    assert_eq!(cluster.http.get(&format!("blobs/{}", layer.digest)).await.0, 200);
}

#[tokio::test]
async fn health_names_a_blob_that_is_in_no_store_until_it_is_added_again() {
    let mut cluster = Cluster::start(QUICK_COLLECTION).await;
    let layer = Layer::random(1000);
    layer.add_as_template(&cluster.http, "kept").await;
    let stream = cluster.bus().await.jetstream().get_stream("SANDFLEET_local_BLOBS").await.unwrap();
    stream.purge().await.unwrap();
    restart_with(&mut cluster, "").await;
    until_health_warns(&cluster.http, "are in no store").await;
    layer.add_as_template(&cluster.http, "again").await;
    until("the warning has gone", async || {
        !cluster.http.get("operator/autopilot/health").await.1.to_string().contains("in no store")
    })
    .await;
}

#[tokio::test]
async fn a_table_that_cannot_work_stops_the_server_with_its_key() {
    let home = tempfile::tempdir().unwrap();
    for (table, words) in [
        ("url = 'bucket'\nendpoint = 'http://127.0.0.1:1'", "blobs.url is"),
        ("url = 's3://bucket'\nendpoint = '127.0.0.1:1'", "blobs.endpoint"),
        ("endpoint = 'http://127.0.0.1:1'", "missing field `url`"),
    ] {
        std::fs::write(home.path().join("config.toml"), format!("[blobs]\n{table}")).unwrap();
        let mut server = crate::harness::sandfleet(home.path());
        server.args([
            "server",
            "--listen",
            "127.0.0.1:0",
            "--nats",
            "nats://127.0.0.1:1",
            "--config",
            "config.toml",
        ]);
        assert_says(&refusal_of(server.current_dir(home.path()).envs(S3::KEYS)).await, words);
    }
}
