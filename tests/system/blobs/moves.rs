//! An operator turns S3 on, and off again.

use serde_json::json;

use super::steps::{
    LARGE, Layer, QUICK_COLLECTION, fetch_by_pieces, restart_with, standby, until_health_warns,
};
use crate::harness::{Cluster, Fault, S3, assert_has, assert_says, json_of, refusal_of, until};

#[tokio::test]
async fn blobs_are_copied_to_s3_and_back_and_servers_that_disagree_say_so() {
    let s3 = S3::start().await;
    let mut cluster = Cluster::start(QUICK_COLLECTION).await;
    let bus = cluster.bus().await;
    let layer = Layer::random(LARGE);
    let is_whole_in_jetstream =
        async || fetch_by_pieces(&bus, "w1", layer.digest, layer.bytes.len()).await.unwrap() == layer.bytes;
    layer.add_as_template(&cluster.http, "kept").await;
    assert_says(&refusal_of(&mut cluster.cli("operator blobs copy --to s3")).await, "has no [blobs]");

    restart_with(&mut cluster, &s3.config()).await;
    until_health_warns(&cluster.http, "2 blobs are still in JetStream").await;
    s3.set_fault(Fault::Wrong);
    assert_says(&refusal_of(&mut cluster.cli("operator blobs copy --to s3")).await, "wrong digest");
    s3.set_fault(Fault::None);
    assert!(is_whole_in_jetstream().await);
    for copied in [2, 0] {
        let summary = json_of(&mut cluster.cli("operator blobs copy --to s3")).await;
        assert_has(&summary, json!({"copied": copied, "already_there": 2 - copied}));
    }
    until("NATS holds no layer", async || bus.uploads().await.unwrap().is_empty()).await;
    until("the failed copies are gone", async || s3.objects().await.len() == 3).await;

    std::fs::write(cluster.home.path().join("config.toml"), QUICK_COLLECTION).unwrap();
    let (mut without, http) = standby(&cluster).await;
    until_health_warns(&http, "has no [blobs], and the leader has blobs in s3://").await;
    assert_says(&http.get(&format!("blobs/{}", layer.digest)).await.1.to_string(), "has no [blobs]");
    without.kill().await;
    restart_with(&mut cluster, "").await;
    until_health_warns(&cluster.http, "the leader has no [blobs] to read them").await;
    until_health_warns(&cluster.http, "unused blobs are not collected").await;

    restart_with(&mut cluster, &format!("{}drain = true\n", s3.config())).await;
    assert_has(&json_of(&mut cluster.cli("operator blobs copy --to jetstream")).await, json!({"copied": 2}));
    Layer::random(1000).add_as_template(&cluster.http, "new").await;
    until("the bucket is empty", async || s3.objects().await.is_empty()).await;
    let listed = json_of(&mut cluster.cli("operator blobs list")).await;
    let stores: Vec<_> = listed["items"].as_array().unwrap().iter().map(|blob| &blob["store"]).collect();
    assert_eq!(stores, ["jetstream"; 4]);
    assert!(is_whole_in_jetstream().await);
}
