//! Uploads and snapshots whose leader is killed midway.

use serde_json::{Value, json};

use super::steps::{LARGE, Layer, checksum, cluster_on, sandbox_with_file, standby};
use crate::harness::{Fault, Http, S3, assert_has, until};

async fn until_logged(http: &Http, kind: &str, count: usize) -> Vec<Value> {
    let filter = format!("type={kind}");
    until(&format!("{count} of {kind} are logged"), async || http.history(&filter).await.len() >= count)
        .await;
    http.history(&filter).await
}

#[tokio::test]
async fn the_next_leader_finishes_a_snapshot_and_a_fork_and_rolls_back_an_upload_that_has_lost_its_caller() {
    let s3 = S3::start().await;
    let mut cluster = cluster_on(&s3).await;
    let leader = cluster.http.clone();
    let (_standby, http) = standby(&cluster).await;
    let _agent = cluster.real_worker().await;
    let sums = [sandbox_with_file(&http, "a", 1000).await, sandbox_with_file(&http, "b", 1000).await];
    let (lost, kept) = (Layer::random(LARGE), Layer::random(LARGE));

    // Each job gets as far as its first object.
    s3.set_fault(Fault::Silent);
    let killing = async {
        until_logged(&http, "UploadStarted", 4).await;
        cluster.server.kill().await;
        s3.set_fault(Fault::None);
    };
    let (saving, forking, through_leader, through_standby, ()) = tokio::join!(
        leader.post("sandboxes/a/snapshot", json!({"name": "saved"})),
        leader.post("sandboxes/b/fork", json!({"id": "copy", "count": 2})),
        lost.upload(&leader),
        kept.upload(&http),
        killing,
    );
    assert_eq!([saving.0, forking.0, through_leader.0, through_standby.0], [0, 0, 0, 201]);

    for ended in until_logged(&http, "SnapshotEnded", 2).await {
        assert_has(&ended, json!({"error": null}));
    }
    assert_eq!(http.history("type=SnapshotTakenOver").await.len(), 2);
    http.claim(json!({"id": "c", "template": "saved"})).await;
    assert_eq!(checksum(&http, "c").await, sums[0]);
    // The caller's repeat finds the copies.
    let forks = http.post("sandboxes/b/fork", json!({"id": "copy", "count": 2})).await.1;
    assert_has(&forks["items"][1], json!({"sandbox": {"id": "copy-2", "status": {"state": "running"}}}));
    assert_eq!(checksum(&http, "copy-2").await, sums[1]);
    assert_eq!(http.shell("copy-1", "echo $KEY").await["stdout"], "b\n");
    assert_eq!(http.history("type=SnapshotStarted").await.len(), 2);

    let rolled_back =
        http.history("type=UploadEnded").await.into_iter().filter(|ended| !ended["error"].is_null());
    assert_eq!(rolled_back.count(), 3);
    assert_eq!(http.get(&format!("blobs/{}", lost.digest)).await.0, 404);
    // The layer that awaits its template has two objects. The snapshot and the fork each have a layer and a manifest.
    until("nothing else is left in the bucket", async || s3.objects().await.len() == 6).await;
    assert_eq!(http.get(&format!("blobs/{}", kept.digest)).await.0, 200);
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn a_standby_answers_for_a_snapshot_though_the_leader_dies_and_takes_an_upload_during_the_election() {
    let s3 = S3::start().await;
    let mut cluster = cluster_on(&s3).await;
    let (_standby, http) = standby(&cluster).await;
    let _agent = cluster.real_worker().await;
    let sum = sandbox_with_file(&http, "a", 1000).await;

    s3.set_fault(Fault::Silent);
    let freezing = async {
        until_logged(&http, "UploadStarted", 1).await;
        // A frozen leader is replaced only after a timeout, so the upload begins while nobody leads.
        cluster.server.signal(rustix::process::Signal::STOP);
        s3.set_fault(Fault::None);
        Layer::random(1000).upload(&http).await
    };
    let (saving, upload) =
        tokio::join!(http.post("sandboxes/a/snapshot", json!({"name": "saved"})), freezing);
    assert_eq!([saving.0, upload.0], [201, 201], "{saving:?} {upload:?}");
    cluster.server.kill().await;
    assert!(http.history("type=SnapshotTakenOver").await.is_empty());
    http.claim(json!({"id": "b", "template": "saved"})).await;
    assert_eq!(checksum(&http, "b").await, sum);
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}
