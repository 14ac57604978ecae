use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http_body_util::BodyExt;
use serde_json::json;

use crate::harness::{Cluster, Http, Process, soon};

/// The most memory that it has held so far.
fn peak_mib(process: &Process) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn answers_that_are_never_read_take_bounded_memory_and_fail_no_neighbour() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    let neighbour = Http::new(&http.url, &cluster.token(json!({"role": "tenant", "tenant": "t"})).await);
    neighbour.claim(json!({"id": "own"})).await;
    for id in ["a", "b", "c"] {
        http.claim(json!({"id": id})).await;
    }
    http.shell("b", "truncate -s 1G sparse").await;

    // In JSON each of these bytes takes six.
    let command = ["sh", "-c", "head -c 1M /dev/zero; head -c 1M /dev/zero >&2"];
    let exec = json!({"command": command, "timeout_seconds": 600}).to_string();
    let mut execs: FuturesUnordered<_> =
        (0..200).map(|_| http.send("POST", "sandboxes/a/exec", &[], exec.clone())).collect();
    let downloads = futures::future::join_all(
        (0..60).map(|_| http.send("GET", "sandboxes/b/files?path=sparse", &[], "")),
    );
    let bus = cluster.bus().await;
    for _ in 0..100 {
        let request = json!({"id": "c", "command": command}).to_string();
        bus.nats
            .publish_with_reply("sandfleet.local.api.default.exec", "_INBOX.nobody", request.into())
            .await
            .unwrap();
    }

    // More than the tenant has room for, so some have had to make way.
    let (unread, downloads) = tokio::join!(execs.by_ref().take(20).collect::<Vec<_>>(), downloads);
    assert!(unread.iter().chain(&downloads).all(|answer| answer.as_ref().unwrap().status() == 200));
    let result = neighbour.shell("own", "seq 100000").await;
    assert!(result["stdout"] == super::numbered(1..=100_000));
    let peak = peak_mib(&cluster.server);
    assert!(peak < 320, "the server held {peak} MiB");

    drop((execs, downloads));
    let first = unread.into_iter().flatten().next().unwrap();
    assert!(
        soon("the answer ends", first.into_body().collect()).await.is_err(),
        "a cut answer must not look whole"
    );
}
