//! The event feed, and where secrets must not show.

use serde_json::json;

use crate::harness::{Cluster, NATS_PASSWORD, TOKEN, assert_has};

#[tokio::test]
async fn following_from_a_lists_index_or_a_last_event_id_misses_nothing() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    http.claim(json!({"id": "before"})).await;
    let index = http.get("sandboxes").await.1["index"].clone();
    let mut from_now = http.feed("type=SandboxClaimed", &[]).await;
    http.claim(json!({"id": "a"})).await;

    let mut feed =
        http.feed(&format!("from={index}&type=SandboxClaimed,SandboxRenewed&type=SandboxEnded"), &[]).await;
    http.post("sandboxes/a/renew", json!({})).await;
    http.delete("sandboxes/a").await;
    let mut seen = Vec::new();
    for kind in ["SandboxClaimed", "SandboxRenewed", "SandboxEnded"] {
        seen.push(feed.next().await.unwrap());
        assert_has(seen.last().unwrap(), json!({"type": kind, "sandbox": "a"}));
    }
    assert_eq!(from_now.next().await.as_ref(), Some(&seen[0]));
    let mut resumed =
        http.feed("from=0&sandbox=a", &[("last-event-id", &seen[0]["index"].to_string())]).await;
    assert_has(&resumed.next().await.unwrap(), json!({"type": "SandboxBound", "worker": "sim-1"}));
    assert_eq!(http.get("events?from=99999").await.0, 400);
}

#[tokio::test]
async fn a_follower_that_falls_far_behind_holds_nobody_up_and_misses_nothing() {
    let cluster = Cluster::start("").await;
    let mut feed = cluster.http.feed("from=0", &[]).await;
    // These fill the socket's buffers, and are many more frames than the server keeps in memory.
    let body = json!({"command": ["x".repeat(60_000)]});
    for _ in 0..300 {
        assert_eq!(cluster.http.post("sandboxes?wait=none", body.clone()).await.0, 201);
    }
    for index in 1..=cluster.http.get("status").await.1["index"].as_u64().unwrap() {
        assert_eq!(feed.next().await.unwrap()["index"], index);
    }
}

#[tokio::test]
async fn secrets_reach_the_sandbox_and_no_reply_event_log_line_file_or_argument() {
    let cluster = Cluster::start("").await;
    let (http, agent) = (&cluster.http, cluster.real_worker().await);
    let secret = format!("secret-{}", rand::random::<u64>());
    let sandbox = http.claim(json!({"id": "a", "env": {"KEY": secret}})).await;
    assert_eq!(http.shell("a", "printf %s \"$KEY\"").await["stdout"], secret);

    let bus = cluster.bus().await;
    let bad = json!({"id": "b", "env": secret}).to_string();
    bus.nats.publish(bus.subjects.claims("default"), bad.clone().into()).await.unwrap();
    http.feed("from=0&type=ClaimRefused", &[]).await.next().await.unwrap();
    let folder = crate::harness::sandbox_folders(&cluster.agent_folder("w1")).remove(0);
    // The guest's pipes are here too, and to open one would block.
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = paths.filter(|path| path.is_file()).flat_map(std::fs::read).flatten().collect();
    assert!(!files.is_empty());
    let arguments = std::fs::read_to_string(format!("/proc/{}/cmdline", cluster.server.pid())).unwrap();
    let replies = json!([
        sandbox,
        http.list("sandboxes?").await,
        http.history("").await,
        http.raw("POST", "sandboxes", bad).await.1
    ]);
    let everything = [
        replies.to_string(),
        cluster.server.log(),
        agent.log(),
        arguments,
        String::from_utf8_lossy(&files).into(),
    ];
    for text in everything {
        assert!([&secret, TOKEN, NATS_PASSWORD].iter().all(|secret| !text.contains(secret)), "{text}");
    }
    assert_eq!(crate::harness::processes_with(&secret), [0; 0]);
    http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}
