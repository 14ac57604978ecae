//! `/v1/usage` agrees with the log's own events and with `audit`, whatever happens to the servers and the log.

use std::time::Duration;

use http_body_util::BodyExt;
use sandfleet_bus::Client;
use sandfleet_events::{Timestamp, UsageQuery};
use serde_json::{Map, Value, json};

use crate::harness::{Cluster, Http, assert_has, assert_says, json_of, outcome};

const FORMULA: &str = "=SUM(A1),\"x\"";

async fn usage(http: &Http, query: &str) -> Value {
    let (status, summary) = http.get(&format!("usage?{query}")).await;
    assert_eq!(status, 200, "{query}: {summary}");
    summary
}

/// When the sandbox's first event of this type took effect.
async fn time_of(http: &Http, sandbox: &str, kind: &str) -> Timestamp {
    let event = http.history(&format!("sandbox={sandbox}&type={kind}")).await.remove(0);
    let time = ["bound_at", "ended_at", "at"].into_iter().find_map(|field| event[field].as_str());
    time.unwrap().parse().unwrap()
}

fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.since(from).as_millis() as f64 / 1000.0
}

#[tokio::test]
async fn usage_is_exact_and_the_same_everywhere_and_outlives_a_failover_a_trim_and_a_restore() {
    let (mut cluster, new) = tokio::join!(Cluster::start(""), Cluster::start(""));
    let (_agent, (_standby, standby)) = (cluster.simulated_workers(1).await, cluster.another_server());
    let token = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let (http, acme) = (cluster.http.clone(), Http::new(&cluster.http.url, &token));
    acme.claim(json!({"id": "a", "cpu_millis": 2000, "labels": {"team": FORMULA}})).await;
    assert_eq!(acme.post("sandboxes/a/pause?wait=hibernated", json!({})).await.0, 200);
    http.claim(json!({"id": "b", "ttl_seconds": 1, "labels": {"team": "ops"}})).await;
    http.until("sandboxes/b", json!({"status": {"reason": "expired"}})).await;
    assert_eq!(acme.delete("sandboxes/a").await.0, 200);
    let bound = time_of(&acme, "a", "SandboxBound").await;
    let paused = time_of(&acme, "a", "SandboxPaused").await;
    let ended = time_of(&acme, "a", "SandboxEnded").await;

    let by_team = usage(&http, "by=label.team").await;
    let running = seconds(bound, paused);
    let row = json!({
        "key": FORMULA,
        "running_seconds": running,
        "cpu_millis_seconds": (running * 2000.0).round(),
        "paused_seconds": seconds(paused, ended),
    });
    assert_has(&by_team["items"][0], row);
    assert_has(&by_team["items"][1], json!({"key": "ops", "paused_seconds": 0.0}));
    let within =
        format!("from={}&to={}", ended - Duration::from_millis(700), ended - Duration::from_millis(450));
    let part = usage(&acme, &within).await;
    assert_has(&part["items"][0], json!({"key": "acme", "running_seconds": 0.0, "paused_seconds": 0.25}));

    let own = usage(&acme, "by=label.team").await;
    assert_eq!(own["items"], json!([by_team["items"][0]]), "a tenant sees only its own");
    assert_eq!(acme.get("usage?tenant=default").await.0, 403);
    let client = Client::connect(&cluster.nats_url_with(&token), Default::default()).await.unwrap();
    let mut query = UsageQuery::default();
    query.by = "label.team".parse().unwrap();
    assert_eq!(json!(client.as_tenant("acme".parse().unwrap()).usage(&query).await.unwrap()), own);
    for bad in ["by=pool", "by=label.", "from=yesterday", "format=xml", &format!("from={ended}&to={bound}")] {
        assert_eq!(http.get(&format!("usage?{bad}")).await.0, 400, "{bad}");
    }

    let csv = http.send("GET", "usage?by=label.team", &[("accept", "text/csv")], "").await.unwrap();
    let csv = String::from_utf8(csv.into_body().collect().await.unwrap().to_bytes().into()).unwrap();
    assert_says(&csv, &format!("stored_mib_seconds\r\n\"'=SUM(A1),\"\"x\"\"\",{running},"));
    assert_eq!(outcome(&mut cluster.cli("usage --by label.team --csv")).await.1, csv);
    assert_eq!(json_of(&mut cluster.cli("usage --by label.team")).await, by_team);
    assert_eq!(json_of(&mut cluster.cli("audit usage --by label.team")).await, by_team);
    let (by_tenant, audited) = (usage(&http, "").await, json_of(&mut cluster.cli("audit usage")).await);
    let figure = |row: &Value, name: &str| row[name].as_f64().unwrap();
    let never_paused = &audited["tenants"][1];
    assert!(
        (figure(never_paused, "sandbox_hours") * 3600.0 - figure(&by_tenant["items"][1], "running_seconds"))
            .abs()
            < 1e-6
    );
    assert_eq!(audited["tenants"][0]["paused_seconds"], by_tenant["items"][0]["paused_seconds"]);

    // More keys than the ledger keeps. The log still has them.
    for id in ["c", "d", "e"] {
        let labels: Map<_, _> = (0..60).map(|number| (format!("{id}{number}"), json!(id))).collect();
        http.claim(json!({"id": id, "labels": labels})).await;
        http.delete(&format!("sandboxes/{id}")).await;
    }
    let keys = ["c9", "d9", "e0"];
    for key in keys {
        let (replayed, id) = (usage(&http, &format!("by=label.{key}")).await, &key[..1]);
        let lived =
            seconds(time_of(&http, id, "SandboxBound").await, time_of(&http, id, "SandboxEnded").await);
        assert_has(&replayed["items"][0], json!({"key": id, "running_seconds": lived}));
        assert_eq!(replayed, json_of(&mut cluster.cli(&format!("audit usage --by label.{key}"))).await);
    }

    let (by_team, backup) = (usage(&http, "by=label.team").await, cluster.home.path().join("backup"));
    standby.until("usage?by=label.team", by_team.clone()).await;
    json_of(&mut cluster.cli("operator store trim --force")).await;
    json_of(cluster.cli("operator snapshot save").arg(&backup)).await;
    cluster.server.kill().await;
    standby.until_leading().await;
    cluster.server.start_again();
    for http in [&standby, &http] {
        http.until("usage?by=label.team", by_team.clone()).await;
        assert_eq!(usage(http, &format!("{within}&tenant=acme")).await, part);
    }
    let mut abridged = 0;
    for key in keys {
        abridged += usize::from(usage(&http, &format!("by=label.{key}")).await["is_abridged"] == true);
    }
    assert!(abridged > 0, "what is no longer known is said");
    json_of(new.cli("operator snapshot restore").arg(&backup)).await;
    let restored = usage(&new.http, "by=label.team").await;
    assert!(restored["items"] == by_team["items"] && restored["gaps"].is_array(), "{restored}");

    let id = acme.get("whoami").await.1["id"].clone();
    assert_eq!(standby.delete(&format!("tokens/{}", id.as_str().unwrap())).await.0, 200);
    assert_eq!(standby.delete("tenants/acme").await.0, 200);
    let namesake = Http::new(&standby.url, &cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
    assert_eq!(usage(&namesake, "").await["items"], json!([]));
    assert_eq!(
        usage(&standby, "by=label.team&tenant=acme").await,
        own,
        "an admin can still bill the earlier one"
    );
}
