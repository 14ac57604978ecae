//! Pause, resume and move as callers see them: over HTTP, over NATS and in the CLI.

use sandfleet_bus::{Client, ClientError};
use sandfleet_events::{
    ErrorCode, MoveOptions, PauseOptions, PauseWait, Renewal, ResumeOptions, SandboxState, Saved,
};
use serde_json::{Value, json};

use super::Fleet;
use crate::harness::{Http, assert_has, assert_says, json_of, outcome, refusal_of, until};

#[track_caller]
fn assert_refused((status, answer): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{answer}");
    assert_says(answer["error"]["message"].as_str().unwrap(), words);
}

fn code_of<T: std::fmt::Debug>(answer: Result<T, ClientError>) -> ErrorCode {
    match answer {
        Err(ClientError::Api(error)) => error.code,
        other => panic!("{other:?}"),
    }
}

fn other_than(worker: &str) -> &'static str {
    if worker == "w1" { "w2" } else { "w1" }
}

#[tokio::test]
async fn a_pause_gets_as_far_as_it_is_asked_to_and_a_hibernated_sandbox_answers_every_route() {
    let fleet = Fleet::start("simulated", 1, "").await;
    let http = &fleet.cluster.http;
    let tenant = Http::new(&http.url, &fleet.cluster.token(json!({"role": "tenant", "tenant": "t"})).await);
    for id in ["a", "b"] {
        assert_has(&http.claim(json!({"id": id})).await["status"], json!({"saved": null, "moves": 0}));
    }
    let saved = fleet.order("a", "pause?wait=saved", json!({})).await;
    assert_has(&saved, json!({"state": "paused", "saved": "memory", "worker": "w1"}));
    for _ in 0..2 {
        let hibernated = fleet.order("a", "pause?wait=hibernated", json!({})).await;
        assert_has(&hibernated, json!({"state": "paused", "saved": "memory", "worker": null}));
    }
    assert_eq!(http.list("sandboxes?state=paused").await.len(), 1);
    assert_eq!(http.list("sandboxes?worker=w1").await.len(), 1);
    assert_has(
        &http.get("sandboxes/a/usage").await.1,
        json!({"memory_bytes": 0, "memory_limit_bytes": 512 << 20}),
    );
    assert_has(&http.get("sandboxes/a/logs").await.1, json!({"output": "", "written": 0}));
    assert_has(
        &http.get("sandboxes/a/logs?follower=f&offset=7").await.1,
        json!({"output": "", "written": 7}),
    );
    for (route, body, status, words) in [
        ("exec", json!({"command": ["true"]}), 409, "resume it first"),
        ("renew", json!({}), 409, "resume it"),
        ("move", json!({}), 409, "hibernated"),
        ("pause?wait=asleep", json!({}), 400, "`frozen`, `saved`, `hibernated`"),
        ("pause", json!({"memory": "yes"}), 400, "memory"),
        ("resume?timeout=2h", json!({}), 400, "at most 1h"),
    ] {
        assert_refused(http.post(&format!("sandboxes/a/{route}"), body).await, status, words);
    }
    let resumed = fleet.order("a", "resume", json!({"ttl_seconds": 99})).await;
    assert_has(
        &resumed,
        json!({"state": "running", "saved": null, "worker": "w1", "confirmed": true, "moves": 0}),
    );

    let files = fleet.order("b", "pause?wait=hibernated", json!({"memory": false})).await;
    assert_has(&files, json!({"saved": "files", "worker": null}));
    assert_refused(http.post("sandboxes/b/resume", json!({})).await, 409, "memory is gone");
    assert_has(&fleet.order("b", "resume", json!({"memory": false})).await, json!({"state": "running"}));

    // A hibernated sandbox is live: it keeps its tenant, and a release of many finds it.
    tenant.claim(json!({"id": "own"})).await;
    assert_eq!(tenant.post("sandboxes/own/pause?wait=hibernated", json!({})).await.0, 200);
    assert_refused(tenant.post("sandboxes/own/pause", json!({"memory": false})).await, 409, "saved already");
    assert_has(&http.get("tenants/t").await.1, json!({"usage": {"sandboxes": 1, "memory_mib": 0}}));
    assert_eq!(http.delete("tenants/t").await.0, 409);
    assert_eq!(tenant.delete("sandboxes?state=paused").await, (200, json!({"released": 1})));
    fleet.finish().await;
}

#[tokio::test]
async fn a_resume_with_no_room_waits_like_a_claim_and_loses_nothing() {
    let fleet = Fleet::start("simulated", 1, "[leases]\nmax_wait = '2s'").await;
    let http = &fleet.cluster.http;
    http.claim(json!({"id": "a", "cpu_millis": 16000})).await;
    fleet.order("a", "pause?wait=hibernated", json!({})).await;
    http.claim(json!({"id": "b", "cpu_millis": 16000})).await;

    let (status, waiting) = http.post("sandboxes/a/resume?timeout=0s", json!({})).await;
    assert_eq!((status, &waiting["status"]["state"]), (202, &json!("pending")), "{waiting}");
    let refusal = http.post("sandboxes/a/resume", json!({})).await;
    assert_eq!(refusal.1["error"]["code"], "no_capacity");
    assert_refused(refusal, 503, "has lost nothing");
    fleet.until_status("a", json!({"state": "paused", "saved": "memory", "worker": null})).await;
    http.delete("sandboxes/b").await;
    assert_has(&fleet.order("a", "resume", json!({})).await, json!({"state": "running"}));
    fleet.finish().await;
}

#[tokio::test]
async fn a_tenant_may_move_its_sandbox_and_only_an_admin_says_where() {
    let fleet = Fleet::start("simulated", 2, "").await;
    let admin = &fleet.cluster.http;
    let token = fleet.cluster.token(json!({"role": "tenant", "tenant": "default"})).await;
    let tenant = Http::new(&admin.url, &token);
    let before = tenant.claim(json!({"id": "a"})).await["status"].clone();
    let first = before["worker"].as_str().unwrap();
    let second = other_than(first);

    let (status, moved) = tenant.post("sandboxes/a/move", json!({})).await;
    assert_eq!(status, 200, "{moved}");
    let expected = json!({"state": "running", "worker": second, "moves": 1, "deadline": before["deadline"]});
    assert_has(&moved["status"], expected);
    assert_refused(tenant.post("sandboxes/a/move", json!({"worker": first})).await, 403, "only an admin");
    let client = Client::connect(&fleet.cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let mut back = MoveOptions::default();
    back.worker = Some(first.parse().unwrap());
    assert_eq!(code_of(client.move_sandbox(&"a".parse().unwrap(), back).await), ErrorCode::Forbidden);
    for _ in 0..2 {
        assert_has(
            &fleet.order("a", "move", json!({"worker": first})).await,
            json!({"worker": first, "moves": 2}),
        );
    }

    assert_refused(admin.post("sandboxes/a/move", json!({"worker": "w9"})).await, 409, "no worker w9");
    admin.claim(json!({"id": "fixed", "movable": false})).await;
    assert_refused(admin.post("sandboxes/fixed/move", json!({})).await, 409, "movable");
    admin.post(&format!("workers/{second}/cordon"), json!({})).await;
    assert_refused(admin.post("sandboxes/a/move", json!({})).await, 409, "no other worker");
    fleet.finish().await;
}

#[tokio::test]
async fn the_rust_client_and_the_cli_pause_resume_and_move_alike() {
    let fleet = Fleet::start("simulated", 2, "").await;
    let cli = |words: &str| fleet.cluster.cli(&format!("sandbox {words}"));
    let made = json_of(&mut cli("create --id a --idle-pause 10m")).await;
    assert_has(&made["spec"], json!({"idle_pause_seconds": 600}));
    assert_has(&json_of(&mut cli("create --id b --movable false")).await["spec"], json!({"movable": false}));

    let client = Client::connect(&fleet.cluster.nats_url(), Default::default()).await.unwrap();
    let id = &"a".parse().unwrap();
    assert_eq!(client.move_sandbox(id, MoveOptions::default()).await.unwrap().status.moves, 1);
    let status = client.pause_with(id, PauseOptions::default(), PauseWait::Hibernated).await.unwrap().status;
    assert_eq!(
        (status.state, status.saved, status.worker),
        (SandboxState::Paused, Some(Saved::Memory), None)
    );
    let table = outcome(&mut cli("list")).await.1;
    let row: Vec<_> = table.lines().find(|row| row.starts_with("a ")).unwrap().split_whitespace().collect();
    assert_eq!((row[3], &row[row.len() - 2..]), ("(hibernated)", &["memory", "1"][..]), "{table}");
    assert_eq!(client.resume(id, Renewal::default()).await.unwrap().status.state, SandboxState::Running);

    let paused = json_of(&mut cli("pause a --no-memory --wait hibernated")).await;
    assert_has(&paused["status"], json!({"saved": "files", "worker": null}));
    assert_says(&refusal_of(&mut cli("resume a")).await, "memory is gone");
    assert_eq!(code_of(client.resume(id, Renewal::default()).await), ErrorCode::Conflict);
    let mut afresh = ResumeOptions::default();
    afresh.memory = Some(false);
    let worker = client.resume_with(id, afresh).await.unwrap().status.worker.unwrap();

    let wanted = other_than(worker.as_str());
    assert_has(
        &json_of(&mut cli(&format!("move a --worker {wanted}"))).await["status"],
        json!({"worker": wanted}),
    );
    assert_says(&refusal_of(&mut cli("move b")).await, "movable");
    // A sandbox that is still on its worker is hibernated first.
    json_of(&mut cli("pause a")).await;
    let (code, resumed, said) = outcome(&mut cli("resume a --no-memory --ttl 5m --json")).await;
    assert_eq!(code, 0, "{said}");
    assert_has(&serde_json::from_str(&resumed).unwrap(), json!({"status": {"state": "running"}}));
    assert_says(&said, "dropping the memory, processes and output of sandbox a");
    let wakes = fleet.cluster.http.history("type=SandboxWoken").await;
    assert_has(wakes.last().unwrap(), json!({"resumption": {"keeps": "files", "ttl_seconds": 300}}));
    fleet.finish().await;
}

#[tokio::test]
async fn a_tenant_at_its_storage_limit_is_told_so_at_once_and_loses_nothing() {
    let fleet = Fleet::start("bubblewrap", 1, "").await;
    let http = &fleet.cluster.http;
    assert_eq!(http.put("tenants/default", json!({"max_stored_mib": 1})).await.0, 200);
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    fleet.run("a", "head -c 3000000 /dev/urandom > noise").await;
    let refusal = http.post("sandboxes/a/pause?wait=saved", json!({})).await;
    assert_eq!(refusal.1["error"]["code"], "quota");
    assert_refused(refusal, 429, "max_stored_mib");
    fleet.until_status("a", json!({"state": "paused", "saved": null, "worker": "w1"})).await;

    // A new request does not wait for the next retry.
    http.put("tenants/default", json!({"max_stored_mib": 10})).await;
    assert_has(&fleet.order("a", "pause?wait=saved", json!({})).await, json!({"saved": "files"}));
    let stored = async || http.get("tenants/default").await.1["checkpoint_bytes"].as_u64().unwrap();
    assert!((3_000_000..4_000_000).contains(&stored().await));
    fleet.order("a", "resume", json!({})).await;
    keeper.check(http).await;
    fleet.finish().await;
    until("nothing counts against the tenant", async || stored().await == 0).await;
}
