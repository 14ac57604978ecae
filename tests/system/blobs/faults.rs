//! An S3 service that fails costs only the work that needs it, and says why.

use sandfleet_bus::internal::Upload;
use sandfleet_events::Uid;
use serde_json::{Value, json};

use super::steps::{
    Layer, checksum, cluster_on, restart_with, sandbox_with_file, snapshot, until_health_warns,
};
use crate::harness::{Fault, Http, S3, assert_says, until};

#[track_caller]
fn assert_refused((status, answer): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{answer}");
    assert_says(answer["error"]["message"].as_str().unwrap(), words);
}

/// Why the first start of a claim fails.
async fn first_failure(http: &Http, id: &str) -> String {
    let mut feed = http.feed(&format!("sandbox={id}"), &[]).await;
    http.post("sandboxes?wait=none", json!({"id": id, "template": "saved"})).await;
    let failure = feed.until(json!({"type": "SandboxRequeued"})).await;
    http.delete(&format!("sandboxes/{id}")).await;
    failure["message"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_wrong_or_short_object_is_never_unpacked_and_gets_no_layer_collected() {
    let s3 = S3::start().await;
    let mut cluster = cluster_on(&s3).await;
    let http = &cluster.http.clone();
    let _agent = cluster.real_worker().await;
    let sum = sandbox_with_file(http, "a", 100_000).await;
    snapshot(http, "a", "saved").await;
    let stored = s3.objects().await;

    s3.set_fault(Fault::Short);
    assert_says(&first_failure(http, "short").await, "returned a short object");
    s3.set_fault(Fault::Wrong);
    assert_says(&first_failure(http, "wrong").await, "is damaged in S3");
    http.shell("a", "echo changed >other").await;
    assert_refused(http.post("sandboxes/a/snapshot", json!({})).await, 500, "wrong digest");

    // A new leader cannot tell which layers the template has, so it keeps all that there are.
    restart_with(&mut cluster, &s3.config()).await;
    until_health_warns(http, "unused blobs are not collected").await;
    until_health_warns(http, "template saved of tenant default").await;
    // What is stored after that cannot be one of them.
    let later = Layer::random(1000);
    let bus = cluster.bus().await;
    let upload = Upload { digest: later.digest, id: Uid(1) };
    bus.add_piece(upload, 0, later.bytes.into()).await.unwrap();
    until("a later upload is collected", async || bus.uploads().await.unwrap().is_empty()).await;
    let objects = s3.objects().await;
    assert!(stored.iter().all(|object| objects.contains(object)), "{objects:?}");
    s3.set_fault(Fault::None);

    // Only the layer is damaged, and in the bucket itself.
    let (key, _) = stored.iter().max_by_key(|(_, bytes)| bytes).unwrap();
    let whole = s3.get(key).await.to_vec();
    s3.put(key, whole.iter().map(|byte| byte ^ 1).collect()).await;
    assert_says(&first_failure(http, "damaged").await, "wrong digest");
    let parts = cluster.agent_folder("w1").join("images/parts").read_dir().unwrap();
    assert_eq!(parts.count(), 1, "more than the manifest is on the worker");
    s3.put(key, whole).await;
    http.claim(json!({"id": "b", "template": "saved"})).await;
    assert_eq!(checksum(http, "b").await, sum);
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}

async fn only_the_work_that_needs_s3_fails(fault: Fault, cause: &str) {
    let s3 = S3::start().await;
    let cluster = cluster_on(&s3).await;
    let http = &cluster.http;
    let _agent = cluster.real_worker().await;
    sandbox_with_file(http, "a", 1000).await;
    snapshot(http, "a", "saved").await;
    http.shell("a", "echo changed >other").await;

    s3.set_fault(fault);
    let layer = Layer::random(1000);
    let (start, upload, saving, _) = tokio::join!(
        first_failure(http, "needy"),
        layer.upload(http),
        http.post("sandboxes/a/snapshot", json!({"name": "later"})),
        sandbox_with_file(http, "plain", 1),
    );
    assert_says(&start, &format!("S3 at {}", s3.endpoint()));
    assert_says(&start, cause);
    assert_says(&upload.1.to_string(), &s3.url());
    assert_refused(upload, 503, cause);
    assert_refused(saving, 503, cause);

    s3.set_fault(Fault::None);
    assert_eq!(layer.upload(http).await.0, 201);
    snapshot(http, "a", "later").await;
    http.claim(json!({"template": "later"})).await;
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn an_s3_that_is_down_fails_only_the_work_that_needs_it() {
    only_the_work_that_needs_s3_fails(Fault::Down, "onnection").await;
}

#[tokio::test]
async fn an_s3_that_does_not_answer_fails_only_the_work_that_needs_it() {
    only_the_work_that_needs_s3_fails(Fault::Silent, "timed out").await;
}
