//! The HTTP API's contract, on simulated workers.

use sandfleet_actors::{Clock, SystemClock};
use sandfleet_events::Timestamp;
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, assert_has, assert_says};

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_refused((status, body): (u16, Value), expected: u16, code: &str, words: &str) {
    assert_eq!((status, body["error"]["code"].as_str()), (expected, Some(code)), "{body}");
    assert_says(body["error"]["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn every_described_route_but_the_probes_needs_the_token() {
    let cluster = Cluster::start("").await;
    let stranger = Http::new(&cluster.http.url, "wrong");
    let (_, document) = stranger.get("/openapi.json").await;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let (method, path) =
                (method.to_uppercase(), path.replace("{id}", "a").replace("{method}", "Start"));
            let expected = if ["/healthz", "/readyz"].contains(&path.as_str()) { 200 } else { 401 };
            assert_eq!(stranger.raw(&method, &path, "").await.0, expected, "{method} {path}");
            assert_eq!(operation["security"].is_array(), expected == 401, "{method} {path}");
        }
    }
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is not in the document");
    }
}

#[tokio::test]
async fn bad_requests_are_refused_by_name_and_change_nothing() {
    let cluster = Cluster::start("").await;
    let http = &cluster.http;
    let index = http.get("status").await.1["index"].clone();
    for (query, body, words) in [
        ("", r#"{"ttl": 5}"#, "unknown field `ttl`"),
        ("", r#"{"ttl_seconds": -1}"#, "ttl_seconds"),
        ("", r#"{"ttl_seconds": 1.5}"#, "ttl_seconds"),
        ("", r#"{"shutdown_time": "tomorrow"}"#, "RFC 3339"),
        ("", r#"{"id": "a", "shutdown_time": "2001-01-01T00:00:00Z"}"#, "has passed"),
        ("", r#"{"id": "a.b"}"#, "not a valid sandbox id"),
        ("", r#"{"cpu_millis": 18446744073709551615}"#, "cpu_millis"),
        ("", r#"{"network": "inbound"}"#, "network"),
        ("", r#"{"network": "outbound", "egress": {"deny": ["https://example.com"]}}"#, "address range"),
        ("", r#"{"template": "missing"}"#, "template"),
        ("", "[]", "JSON object"),
        ("", "{} x", "trailing"),
        ("?wait=soon", "", "`placed`"),
        ("?timeout=5", "", "250ms"),
        ("?timeout=99years", "", "at most 1h"),
        ("?wiat=none", "", "\"wiat\" is not a parameter"),
    ] {
        assert_refused(http.raw("POST", &format!("sandboxes{query}"), body).await, 400, "invalid", words);
    }
    let padded = |length: usize| format!("{{\"priority\": 0}}{}", " ".repeat(length - 15));
    assert_refused(http.raw("POST", "sandboxes", padded(1 << 20)).await, 400, "invalid", "priority");
    assert_refused(http.raw("POST", "sandboxes", padded((1 << 20) + 1)).await, 413, "too_large", "1 MiB");
    assert_refused(http.get("sandboxes/a").await, 404, "not_found", "no sandbox a");
    assert_refused(http.get("sandboxes?page_token=x").await, 400, "invalid", "page_token");
    assert_refused(http.get("nothing").await, 404, "not_found", "not a route");
    assert_refused(http.raw("PATCH", "sandboxes", "").await, 405, "method_not_allowed", "PATCH");
    assert_refused(http.delete("sandboxes").await, 400, "invalid", "needs a filter");
    assert_refused(http.get("workers?region=mars").await, 503, "region_unreachable", "mars");
    assert_eq!(http.get("status").await.1["index"], index);
}

#[tokio::test]
async fn a_claim_is_safe_to_repeat_and_its_id_belongs_to_its_tenant() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    let first = http.claim(json!({"id": " a ", "ttl_seconds": 600})).await;
    assert_has(
        &first,
        json!({"id": "a", "version": 3, "status": {"state": "running", "worker": "sim-1", "epoch": 1}}),
    );
    assert_has(
        &http.post("sandboxes", json!({"id": "a", "ttl_seconds": 600})).await.1,
        json!({"uid": first["uid"]}),
    );
    assert_eq!(http.post("sandboxes", json!({"id": "a", "ttl_seconds": 600})).await.0, 200);
    assert_refused(http.post("sandboxes", json!({"id": "a"})).await, 409, "already_exists", "another body");
    assert_eq!(http.post("sandboxes?tenant=other", json!({"id": "a"})).await.0, 201);
    assert_eq!(
        (http.list("sandboxes?").await.len(), http.list("sandboxes?tenant=other").await.len()),
        (2, 1)
    );

    let (status, released) = http.delete("sandboxes/a").await;
    assert_has(&released, json!({"status": {"state": "ended", "reason": "released"}}));
    assert_eq!(http.delete("sandboxes/a").await, (status, released));
    assert_eq!(
        http.delete("sandboxes?state=running").await.1,
        json!({"released": 0}),
        "it keeps to one tenant"
    );
    assert_has(&http.get("sandboxes/a?tenant=other").await.1, json!({"status": {"state": "running"}}));
    cluster.check_log().await;
}

#[tokio::test]
async fn leases_are_rounded_clamped_renewed_and_reaped() {
    let cluster = Cluster::start("[leases]\nmax_ttl = '1h'").await;
    let (http, mut agent) = (&cluster.http, cluster.simulated_workers(1).await);
    let whole = (SystemClock.now() + std::time::Duration::from_secs(900)).rounded_up_to_second();
    let just_before = Timestamp::from_millis(whole.as_millis() - 999);
    let timed = http.claim(json!({"id": "a", "shutdown_time": just_before, "ttl_seconds": 1})).await;
    assert_eq!(
        (time(&timed["status"]["deadline"]), time(&timed["spec"]["shutdown_time"])),
        (whole, just_before)
    );

    let (status, renewed) = http.post("sandboxes/a/renew", json!({"ttl_seconds": u64::MAX})).await;
    assert_eq!((status, &renewed["spec"]), (200, &timed["spec"]));
    let left = time(&renewed["status"]["deadline"]).since(SystemClock.now()).as_secs();
    assert!((3500..=3600).contains(&left), "{left}");

    agent.kill().await;
    let (status, unconfirmed) = http.post("sandboxes/a/renew?timeout=10ms", json!({"ttl_seconds": 3})).await;
    assert_eq!((status, &unconfirmed["status"]["confirmed"]), (202, &json!(false)));
    let ended = http.until("sandboxes/a", json!({"status": {"reason": "expired"}})).await;
    assert!(time(&ended["status"]["ended_at"]) >= time(&ended["status"]["deadline"]));
    assert_refused(http.post("sandboxes/a/renew", json!({})).await, 409, "conflict", "expired");
    cluster.check_log().await;
}

#[tokio::test]
async fn a_claim_with_no_room_is_202_then_429_when_the_queue_is_full() {
    let cluster = Cluster::start("[leases]\nmax_waiting = 2").await;
    let http = &cluster.http;
    let (status, waiting) = http.post("sandboxes?timeout=10ms", json!({})).await;
    assert_eq!((status, &waiting["status"]["message"]), (202, &json!("pool default has no workers")));
    assert_eq!(http.post("sandboxes?wait=none", json!({})).await.0, 201);
    let full = http.send("POST", "sandboxes", &[], "").await.unwrap();
    assert_eq!((full.status().as_u16(), full.headers()["retry-after"].to_str().unwrap()), (429, "1"));
    let _agent = cluster.simulated_workers(1).await;
    http.until(
        &format!("sandboxes/{}", waiting["id"].as_str().unwrap()),
        json!({"status": {"state": "running"}}),
    )
    .await;
    cluster.check_log().await;
}

#[tokio::test]
async fn a_claim_that_waits_too_long_is_503_and_frees_its_id() {
    let cluster = Cluster::start("[leases]\nmax_wait = '50ms'").await;
    assert_refused(
        cluster.http.post("sandboxes", json!({"id": "a"})).await,
        503,
        "no_capacity",
        "has no workers",
    );
    let _agent = cluster.simulated_workers(1).await;
    cluster.http.claim(json!({"id": "a", "priority": 1})).await;
    cluster.check_log().await;
}

#[tokio::test]
async fn lists_are_paged_and_filtered_and_a_filter_releases_all_that_match() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(3).await);
    for number in 0..7 {
        http.claim(json!({"id": format!("s{number}"), "labels": {"parity": format!("p={}", number % 2), "all": "y"}})).await;
    }
    let ids = async |query: &str| -> String {
        http.list(&format!("{query}&page_size=2"))
            .await
            .iter()
            .map(|item| item["id"].as_str().unwrap())
            .collect()
    };
    assert_eq!(
        (ids("sandboxes?").await, ids("workers?").await),
        ("s0s1s2s3s4s5s6".into(), "sim-1sim-2sim-3".into())
    );
    assert_eq!(http.delete("sandboxes?label=parity=p=1&label=all=y").await, (200, json!({"released": 3})));
    assert_eq!(
        (ids("sandboxes?").await, ids("sandboxes?state=ended,crashed").await),
        ("s0s2s4s6".into(), "s1s3s5".into())
    );
    let worker = http.get("sandboxes/s0").await.1["status"]["worker"].as_str().unwrap().to_owned();
    assert_eq!(
        (ids(&format!("sandboxes?worker={worker}")).await, ids("sandboxes?pool=x").await),
        ("s0s2s4s6".into(), "".into())
    );
    let bindings = http.list(&format!("workers/{worker}/sandboxes?page_size=3")).await;
    assert!(bindings.len() == 4 && bindings.iter().all(|binding| binding["epoch"] == 1));
    assert_eq!(http.get("workers/nobody/sandboxes").await.0, 404);
    cluster.check_log().await;
}

#[tokio::test]
async fn a_worker_changes_only_under_its_uid_and_version() {
    let cluster = Cluster::start("").await;
    let http = &cluster.http;
    let (status, worker) =
        http.post("workers", json!({"id": "w", "epoch": 4, "status": {"ready": true}})).await;
    assert_eq!(status, 201);
    assert_has(
        &worker,
        json!({"version": 1, "pool": "default", "status": {"ready": false, "observed_epoch": 4}}),
    );
    assert_refused(http.post("workers", json!({"id": "w"})).await, 409, "already_exists", "w exists");
    let put = async |field: &str, value: Value| {
        let mut body = worker.clone();
        body[field] = value;
        http.raw("PUT", "workers/w", body.to_string()).await
    };
    assert_refused(put("uid", Value::Null).await, 400, "invalid", "uid");
    assert_refused(put("uid", json!("other")).await, 409, "conflict", "uid");
    assert_refused(put("pool", json!("other")).await, 400, "invalid", "pool");
    assert_refused(put("epoch", json!(3)).await, 400, "invalid", "cannot fall");
    assert_eq!(put("status", json!("anything")).await, (200, worker.clone()));
    assert_has(&put("labels", json!({"a": "b"})).await.1, json!({"version": 2, "labels": {"a": "b"}}));
    assert_refused(put("epoch", json!(5)).await, 409, "conflict", "version 2, not 1");

    assert_refused(http.post("workers/w/cordon", json!({"uid": "other"})).await, 409, "conflict", "uid");
    for (action, state, version) in [
        ("cordon", "cordoned", 3),
        ("cordon", "cordoned", 3),
        ("drain", "retired", 5),
        ("drain", "retired", 5),
        ("uncordon", "active", 6),
    ] {
        let answer = http.raw("POST", &format!("workers/w/{action}"), "").await.1;
        assert_has(&answer, json!({"version": version, "status": {"state": state}}));
    }
    assert_refused(http.delete("workers/w?version=5").await, 409, "conflict", "version");
    assert_eq!(
        http.delete(&format!("workers/w?version=6&uid={}", worker["uid"].as_str().unwrap())).await.0,
        200
    );
    assert_eq!(http.get("workers/w").await.0, 404);
    cluster.check_log().await;
}
