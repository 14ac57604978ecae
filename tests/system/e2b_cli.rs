//! What E2B's CLI and test suites ask of sandfleet, and what else a key made for them opens.

use sandfleet_events::TokenId;
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, assert_has, assert_says, eventually, json_of, outcome, refusal_of};

fn messages(entries: &Value) -> Vec<&str> {
    entries.as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap()).collect()
}

async fn key_for(cluster: &Cluster, options: &str) -> String {
    let issued = json_of(&mut cluster.cli(&format!("token create --e2b {options}"))).await;
    issued["token"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_key_works_on_the_native_api_the_cli_and_nats_until_it_is_revoked() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.simulated_workers(1).await;
    let key = key_for(&cluster, "--role tenant --tenant acme").await;
    assert!(key.starts_with("e2b_"), "{key}");
    let http = Http::new(&cluster.http.url, &key);
    assert_eq!(http.claim(json!({"id": "native"})).await["tenant"], "acme");
    assert_eq!(http.get("tokens").await.0, 403);
    let shown = json_of(cluster.cli("sandbox get native").env("SANDFLEET_TOKEN", &key)).await;
    assert_eq!(shown["tenant"], "acme");

    let auditor = key_for(&cluster, "--role auditor").await;
    let mut audit = cluster.cli("audit verify");
    let (code, _, stderr) = outcome(audit.env("SANDFLEET_NATS", cluster.nats_url_with(&auditor))).await;
    assert_eq!(code, 0, "{stderr}");

    cluster.http.delete(&format!("tokens/{}", TokenId::in_secret(&key).unwrap())).await;
    assert_eq!(http.get("sandboxes/native").await.0, 401);
    assert_says(&refusal_of(cluster.cli("sandbox list").env("SANDFLEET_TOKEN", &key)).await, "revoked");
}

#[tokio::test]
async fn logs_have_a_sandboxs_events_and_commands_and_can_be_followed() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    let http = Http::new(&cluster.http.url, &key_for(&cluster, "--role tenant --tenant acme").await);
    let sandbox =
        http.claim(json!({"id": "job", "command": ["sh", "-c", "echo from-main; exec sleep 600"]})).await;
    let path = format!("/sandboxes/{}/logs", sandbox["uid"].as_str().unwrap());
    http.shell("job", "printf 'one\\n\"two\"\\n'; exit 3").await;
    let logs = eventually("the main command has written", async || {
        let (status, logs) = http.get(&path).await;
        assert_eq!(status, 200, "{logs}");
        messages(&logs["logEntries"]).contains(&"from-main").then_some(logs)
    })
    .await;
    let all = messages(&logs["logEntries"]);
    assert_eq!(all[0], "SandboxClaimed");
    let wanted = ["one", "\"two\"", "exit status 3"];
    assert_eq!(all.iter().copied().filter(|message| wanted.contains(message)).collect::<Vec<_>>(), wanted);
    let place = all.iter().position(|&message| message == "\"two\"").unwrap();
    let line: Value = serde_json::from_str(logs["logs"][place]["line"].as_str().unwrap()).unwrap();
    assert_has(
        &line,
        json!({"level": "info", "logger": "process", "event_type": "stdout", "message": "\"two\""}),
    );

    let last = logs["logs"][all.len() - 1]["timestamp"].as_str().unwrap();
    let next = last.parse::<sandfleet_events::Timestamp>().unwrap().as_millis() + 1;
    http.shell("job", "sleep 0.01; echo later >&2").await;
    let news = http.get(&format!("{path}?start={next}")).await.1;
    let news = messages(&news["logEntries"]);
    assert!(news.contains(&"later") && !news.contains(&"one"), "{news:?}");
    let found = http.get(&format!("/v2{path}?search=later&direction=backward&limit=1")).await.1;
    assert_has(&found["logs"][0], json!({"message": "later", "fields": {"event_type": "stderr"}}));
    assert_eq!(http.get(&format!("/v2{path}?level=error")).await, (200, json!({"logs": []})));
    assert_eq!(http.get(&format!("/v2{path}?level=loud")).await.0, 400);

    for (options, status) in [("--role tenant --tenant other", 404), ("--role viewer --tenant acme", 403)] {
        assert_eq!(Http::new(&http.url, &key_for(&cluster, options).await).get(&path).await.0, status);
    }
    http.post("sandboxes/job/pause", json!({})).await;
    let paused = http.get(&path).await.1;
    let paused = messages(&paused["logEntries"]);
    assert!(paused.contains(&"SandboxPaused") && paused.contains(&"from-main"), "{paused:?}");
    http.delete("sandboxes/job").await;
    assert!(messages(&http.get(&path).await.1["logEntries"]).contains(&"SandboxEnded"));
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn a_boot_id_is_the_sandboxs_own_and_changes_only_when_its_processes_are_lost() {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let cluster = Cluster::start("").await;
    let _agent = cluster.worker_with("runc").await;
    let http = &cluster.http;
    http.claim(json!({"id": "a"})).await;
    let read = async || http.shell("a", &format!("cat {PATH}")).await["stdout"].as_str().unwrap().to_owned();
    let first = read().await;
    assert!(first.len() == 37 && first != std::fs::read_to_string(PATH).unwrap(), "{first}");
    for memory in [true, false] {
        assert_eq!(http.post("sandboxes/a/pause?wait=hibernated", json!({"memory": memory})).await.0, 200);
        assert_eq!(http.post("sandboxes/a/resume", json!({"memory": memory})).await.0, 200);
        assert_eq!(read().await == first, memory);
    }
    http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}
