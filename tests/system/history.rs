//! The fleet now and in the past, its series, its decisions and a sandbox's timeline.

use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_bus::internal::EventLog;
use sandfleet_events::Timestamp;
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, assert_has, assert_says, eventually, until};

/// A 429 means that the server is still reading the log.
async fn recall(http: &Http, path: &str) -> (u16, Value) {
    eventually("the log is read", async || Some(http.get(path).await).filter(|(status, _)| *status != 429))
        .await
}

/// Without what moves with events that change nothing shown.
async fn fleet(http: &Http, query: &str) -> Value {
    let (status, mut census) = recall(http, &format!("fleet?{query}")).await;
    assert_eq!(status, 200, "{census}");
    census.as_object_mut().unwrap().retain(|name, _| name != "index" && name != "at");
    census
}

/// The fleet as it is, and a time that is earlier than any change to come.
async fn moment(http: &Http) -> (Timestamp, Value) {
    let (census, now) = (fleet(http, "").await, SystemClock.now());
    until("the clock moves on", async || SystemClock.now() > now).await;
    (now, census)
}

fn column<'a>(items: &'a Value, name: &str) -> Vec<&'a Value> {
    items.as_array().unwrap().iter().map(|item| &item[name]).collect()
}

#[tokio::test]
async fn the_fleet_has_each_workers_fill_and_why_claims_wait() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(2).await);
    http.post("workers/sim-1/cordon", json!({})).await;
    http.post("workers", json!({"id": "silent", "pool": "other"})).await;
    http.claim(json!({"cpu_millis": 2000})).await;
    for id in ["older", "newer"] {
        http.post("sandboxes?wait=none", json!({"id": id, "selector": {"gpu": "yes"}})).await;
    }
    let why = eventually("the claim has a reason", async || {
        Some(http.get("sandboxes/newer").await.1["status"]["message"].clone()).filter(Value::is_string)
    })
    .await;

    let census = fleet(http, "").await;
    let totals = json!({"workers": 2, "waiting": 2, "capacity": {"cpu_millis": 64_000},
                        "allocated": {"cpu_millis": 2000}, "demand": {"cpu_millis": 3000, "slots": 3}});
    assert_has(&census["totals"], totals);
    let default = json!({"pool": "default", "ids": ["sim-1", "sim-2"], "conditions": ["cordoned", "active"],
                         "shapes": [0, 0], "cpu_millis": [0, 2000], "memory_mib": [0, 512], "slots": [0, 1]});
    assert_eq!(census["pools"][0], default);
    assert_has(&census["pools"][1], json!({"ids": ["silent"], "conditions": ["not_ready"], "shapes": [1]}));
    assert_has(&census["shapes"][0], json!({"slots": 128}));
    assert_has(&census["waiting_reasons"][0], json!({"count": 2, "message": why}));
    assert_eq!(column(&census["waiting_claims"], "id"), ["older", "newer"]);
}

#[tokio::test]
async fn any_past_moment_is_as_it_was_in_any_order_on_any_server_and_across_a_restore() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(30).await);
    let mut moments = vec![moment(http).await];
    let backup = http.send("GET", "operator/snapshot", &[], "").await.unwrap();
    let backup = backup.into_body().collect().await.unwrap().to_bytes();
    let worker = http.claim(json!({"id": "first"})).await["status"]["worker"].as_str().unwrap().to_owned();
    moments.push(moment(http).await);
    // Enough events for several checkpoints, and for several stretches of mentions.
    for _ in 0..4 {
        stream::iter(0..450).for_each_concurrent(50, async |_| drop(http.claim(json!({})).await)).await;
        moments.push(moment(http).await);
    }
    http.delete("sandboxes/first").await;
    http.delete("sandboxes?state=running").await;
    http.post("workers", json!({"id": "later"})).await;
    http.post("workers/sim-1/cordon", json!({})).await;
    moments.push(moment(http).await);
    assert_eq!(http.raw("PUT", "operator/snapshot", backup).await.0, 200);
    http.until("workers/sim-1", json!({"status": {"state": "active"}})).await;
    moments.push(moment(http).await);

    let (_server, standby) = cluster.another_server();
    standby.until("status", json!({"leader": http.get("status").await.1["server"]})).await;
    for server in [http, &standby] {
        for (at, census) in moments.iter().rev().chain(&moments) {
            assert_eq!(&fleet(server, &format!("at={at}")).await, census, "at {at}");
        }
    }
    let (_, report) = recall(http, &format!("fleet/workers/{worker}?at={}", moments[1].0)).await;
    assert_eq!(column(&report["sandboxes"], "id"), ["first"]);
    assert_eq!(recall(http, &format!("fleet/workers/later?at={}", moments[1].0)).await.0, 404);
    let (_, timeline) = recall(http, "sandboxes/first/timeline").await;
    let life = ["SandboxClaimed", "SandboxBound", "SandboxStarted", "SandboxEnded"];
    assert_eq!(column(&timeline["events"], "type"), life);
    let peak = recall(http, "history?points=1").await.1["points"][0].clone();
    assert_has(
        &peak,
        json!({"workers": 30, "allocated": {"slots": 1801}, "demand": {"cpu_millis": 900_500}}),
    );
    eventually("the series ends as the fleet is", async || {
        let mut point = recall(http, "history?span=0s").await.1["points"][0].clone();
        point.as_object_mut()?.remove("at");
        (point == moments.last()?.1["totals"]).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_timeline_outlasts_its_sandbox_keeps_to_its_tenant_and_has_no_env_value() {
    let cluster = Cluster::start("[leases]\nkeep_ended = '1s'").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    let tenant = Http::new(&http.url, &cluster.token(json!({"role": "tenant", "tenant": "t"})).await);
    http.claim(json!({"id": "a"})).await;
    http.claim(json!({"id": "hidden"})).await;
    tenant.claim(json!({"id": "a", "env": {"KEY": "hunter2"}})).await;
    tenant.delete("sandboxes/a").await;
    tenant.until("sandboxes/a", json!({"error": {"code": "not_found"}})).await;

    let (_, timeline) = recall(&tenant, "sandboxes/a/timeline").await;
    assert_eq!(timeline, json!({"events": tenant.history("sandbox=a").await, "cut_at": null}));
    assert_has(&timeline["events"][0], json!({"tenant": "t", "spec": {"env": {"KEY": "<redacted>"}}}));
    assert!(!timeline.to_string().contains("hunter2"));
    assert_eq!(recall(http, "sandboxes/a/timeline?tenant=t").await.1, timeline);
    assert_eq!(recall(&tenant, "sandboxes/hidden/timeline").await.0, 404);
    assert_eq!(tenant.get("sandboxes/hidden/timeline?tenant=default").await.0, 403);

    for _ in 0..250 {
        assert_eq!(http.post("sandboxes/a/renew", json!({"ttl_seconds": 600})).await.0, 200);
    }
    let (_, long) = recall(http, "sandboxes/a/timeline").await;
    assert_eq!(long["events"].as_array().unwrap()[..], http.history("sandbox=a&tenant=default").await[3..]);
    assert_eq!(long["cut_at"], long["events"][0]["at"]);
}

#[tokio::test]
async fn decisions_come_newest_first_by_pages_and_up_to_a_time() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    http.post("workers/sim-1/cordon", json!({})).await;
    let (between, _) = moment(http).await;
    http.post("workers/sim-1/uncordon", json!({})).await;
    let groups = json!({"small": {"cpu_millis": 1000, "memory_mib": 1024}});
    http.put("pools/ci", json!({"min_machines": 10, "groups": groups})).await;
    let grown = eventually("the pool grows", async || {
        recall(http, "history/decisions?pool=ci").await.1["items"].get(0).cloned()
    })
    .await;
    assert_has(&grown, json!({"kind": "scale_out", "group": "small", "machine_count": 10, "asked_by": null}));
    assert_eq!(grown["machines"].as_array().unwrap().len(), 8);

    let all = Value::from(http.list("history/decisions?page_size=1").await);
    assert_eq!(column(&all, "kind"), ["scale_out", "uncordon", "cordon"]);
    assert_has(&all[2], json!({"machines": ["sim-1"], "reason": "an operator asked"}));
    assert_eq!(all[2]["asked_by"], http.get("whoami").await.1["id"]);
    assert_eq!(http.list(&format!("history/decisions?to={between}")).await, [all[2].clone()]);
}

#[tokio::test]
async fn a_trimmed_log_answers_from_its_snapshot_and_says_what_is_gone() {
    let cluster = Cluster::start("[snapshots]\ninterval = '100ms'\nlog_retention = '1s'").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    http.claim(json!({"id": "old"})).await;
    let (early, _) = moment(http).await;
    assert_eq!(recall(http, "history").await.0, 200);
    let log = EventLog::open(&cluster.bus().await).await.unwrap();
    http.post("workers", json!({"id": "w"})).await;
    let past_early = log.last_sequence().await.unwrap();
    until("the log is trimmed", async || {
        http.post("workers", json!({"id": format!("w{}", SystemClock.now().as_millis())})).await;
        *log.sequence_range().await.unwrap().start() > past_early
    })
    .await;

    // The first server has read what is now gone, and the second never can.
    let ((now, census), (_server, second)) = (moment(http).await, cluster.another_server());
    second.until("status", json!({"leader": http.get("status").await.1["server"]})).await;
    for server in [http, &second] {
        // The log may be trimmed further under a question, which is then a 503.
        let settled = async |path: &str| {
            eventually("an answer", async || {
                Some(recall(server, path).await).filter(|answer| answer.0 != 503)
            })
            .await
        };
        let (status, refusal) = settled(&format!("fleet?at={early}")).await;
        assert_eq!(status, 400);
        assert_says(&refusal.to_string(), "has been trimmed up to");
        assert_eq!(settled(&format!("fleet?at={now}")).await.1["pools"], census["pools"]);
        let (_, series) = settled("history").await;
        assert_eq!(series["is_trimmed"], true);
        assert_has(&series["points"][0], json!({"workers": 1, "allocated": {"slots": 1}}));
        assert_says(&settled("sandboxes/old/timeline").await.1.to_string(), "trimmed");
    }
}

#[tokio::test]
async fn bad_questions_are_refused_by_name_and_extreme_ones_are_answered() {
    let cluster = Cluster::start("").await;
    for (path, words) in [
        ("fleet?at=yesterday", "RFC 3339"),
        ("fleet?at=2001-01-01T00:00:00Z", "the log begins at"),
        ("history?points=0", "use 1 to 2000"),
        ("history?points=2001", "use 1 to 2000"),
        ("history?span=long", "span"),
        ("history/decisions?page_token=x", "page_token"),
        ("sandboxes/a.b/timeline", "not a valid sandbox id"),
    ] {
        let (status, refusal) = recall(&cluster.http, path).await;
        assert_eq!(status, 400, "{path}");
        assert_says(&refusal.to_string(), words);
    }
    assert_eq!(recall(&cluster.http, "history?to=1970-01-01T00:00:00Z").await.1["points"], json!([]));
    let (_, series) = recall(&cluster.http, "history?to=9999-01-01T00:00:00Z&span=9999years&points=1").await;
    assert_eq!(series["points"].as_array().unwrap().len(), 1);
    assert_eq!(fleet(&cluster.http, "at=9999-01-01T00:00:00Z").await, fleet(&cluster.http, "").await);
}
