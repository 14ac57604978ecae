//! Too many claims, feeds and ended sandboxes, and tenants' rates.

use futures::StreamExt;
use futures::future::join_all;
use sandfleet_bus::ClientError;
use sandfleet_events::{ErrorCode, e2b_key_of};
use serde_json::{Value, json};

use super::{Tenant, hurts_nobody, large_claim};
use crate::harness::{Cluster, Http, assert_has, assert_says, eventually, soon, until};

#[tokio::test]
async fn many_replaying_feeds_depose_no_leader_and_each_misses_nothing() {
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    for _ in 0..100 {
        let mut claim = large_claim();
        claim["pool"] = "empty".into();
        assert_eq!(loud.http.post("sandboxes?wait=none", claim).await.0, 201);
    }
    hurts_nobody(&cluster, async |rounds| {
        let opening = (0..100).map(|_| loud.http.feed("from=0&follow=false&type=SandboxClaimed", &[]));
        let mut feeds = join_all(opening).await;
        rounds.two_more().await;
        let replayed = cluster.http.history("tenant=loud&type=SandboxClaimed").await;
        assert_eq!(replayed.len(), 100);
        feeds.truncate(2);
        for feed in feeds {
            assert_eq!(feed.rest().await, replayed);
        }
    })
    .await;
}

#[tokio::test]
async fn a_flood_of_claims_over_nats_is_refused_and_nothing_else_is() {
    const FLOOD: usize = 30_000;
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    loud.http.claim(json!({"id": "own"})).await;
    let nats = cluster.bus().await.nats;
    let mut answers = nats.subscribe("_INBOX.flood").await.unwrap();
    hurts_nobody(&cluster, async |rounds| {
        rounds.two_more().await;
        for _ in 0..FLOOD {
            let claim = r#"{"pool": "empty", "wait": "none"}"#.into();
            nats.publish_with_reply("sandfleet.local.api.loud.claim", "_INBOX.flood", claim).await.unwrap();
        }
        assert_eq!(loud.http.post("sandboxes/own/renew?timeout=60s", json!({})).await.0, 200);
        let mut refused = 0;
        for _ in 0..FLOOD {
            let answer = soon("each claim is answered", answers.next()).await.unwrap();
            refused += usize::from(String::from_utf8_lossy(&answer.payload).contains(r#""overloaded""#));
        }
        assert!(refused > 0);
    })
    .await;
}

#[tokio::test]
async fn a_tenant_that_fills_its_share_of_the_claims_lane_keeps_its_other_lanes_also_through_a_standby() {
    let cluster = Cluster::start("").await;
    let ((_standby, standby), _agent) = (cluster.another_server(), cluster.simulated_workers(1).await);
    let mut loud = Tenant::create(&cluster, "loud").await;
    loud.http.claim(json!({"id": "own"})).await;
    standby.until("sandboxes/own?tenant=loud", json!({"id": "own"})).await;
    for url in [&cluster.http.url, &standby.url] {
        loud.http = Http::new(url, &loud.token);
        // Smaller and smaller, so that no room is left over.
        let lengths = std::iter::repeat_n(1 << 20, 70).chain([1 << 16; 40]).chain([2; 40]);
        let mut stalled = Vec::new();
        for length in lengths {
            stalled.push(loud.stall("POST /v1/sandboxes", length).await);
        }
        // The server may take those in any order, which can leave some room.
        let key = e2b_key_of(&loud.token);
        let (refusal, created) = eventually("its claims are refused", async || {
            stalled.push(loud.stall("POST /v1/sandboxes", 1 << 12).await);
            stalled.push(loud.stall("POST /v1/sandboxes", 2).await);
            let (status, refusal) = loud.http.raw("POST", "sandboxes", "[]").await;
            let created = loud.http.send("POST", "/sandboxes", &[("x-api-key", &key)], "[]").await?;
            (status == 429 && created.status() == 429).then_some((refusal, created))
        })
        .await;
        assert_says(&refusal.to_string(), "tenant loud has too many");
        assert!(created.headers().contains_key("retry-after"));
        assert_eq!(loud.http.post("sandboxes/own/renew?timeout=60s", json!({})).await.0, 200);
        Http::new(url, &Tenant::create(&cluster, "third").await.token).claim(json!({})).await;
    }
}

#[tokio::test]
async fn renewals_of_a_large_sandbox_count_as_their_answers_and_leave_the_lane_to_others() {
    const RENEWALS: usize = 600;
    let cluster = Cluster::start("").await;
    let (loud, mut agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    let (quiet, mut claim) = (Tenant::create(&cluster, "quiet").await, large_claim());
    claim["id"] = "large".into();
    loud.http.claim(claim).await;
    quiet.http.claim(json!({"id": "own"})).await;
    // With nobody to confirm them, renewals stay open.
    agent.kill().await;
    let nats = cluster.bus().await.nats;
    let mut answers = nats.subscribe("_INBOX.renewals").await.unwrap();
    for _ in 0..RENEWALS {
        let renewal = r#"{"id": "large", "timeout": "5m"}"#.into();
        nats.publish_with_reply("sandfleet.local.api.loud.renew", "_INBOX.renewals", renewal).await.unwrap();
    }
    let first = soon("one is refused", answers.next()).await.unwrap();
    assert_says(&String::from_utf8_lossy(&first.payload), "overloaded");
    let mut open = Vec::new();
    until("one is refused over HTTP too", async || {
        open.push(loud.send_head("POST /v1/sandboxes/large/renew?timeout=5m", "\r\n").await);
        loud.http.post("sandboxes/large/renew?timeout=10ms", json!({})).await.0 == 429
    })
    .await;
    assert_eq!(quiet.http.post("sandboxes/own/renew?timeout=10ms", json!({})).await.0, 202);
}

#[tokio::test]
async fn a_rate_holds_for_its_own_tenant_and_lane_whichever_way_requests_come() {
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    let (_, tenant) = cluster.http.put("tenants/loud", json!({"max_requests_per_second": 1})).await;
    assert_has(
        &tenant,
        json!({"max_requests_per_second": 1, "max_mib_per_second": 128, "max_connections": 8192}),
    );
    assert_eq!(cluster.http.put("tenants/loud", json!({"max_connections": 0})).await.0, 400);
    let (client, key) = (loud.client(&cluster).await, e2b_key_of(&loud.token));
    let claim = |id: u64| {
        serde_json::from_value(json!({"id": id.to_string(), "pool": "empty", "wait": "none"})).unwrap()
    };
    hurts_nobody(&cluster, async |rounds| {
        let refused = async || Some(loud.http.raw("POST", "sandboxes", "[]").await).filter(|answer| answer.0 == 429);
        let (_, refusal) = eventually("HTTP refuses it", refused).await;
        assert_says(&refusal.to_string(), "max_requests_per_second of 1");
        assert_eq!(loud.http.delete("sandboxes/none").await.0, 404);
        until("E2B's routes refuse it", async || {
            loud.http.send("GET", "/v2/sandboxes", &[("x-api-key", &key)], "").await.unwrap().status() == 429
        })
        .await;
        until("NATS refuses it", async || {
            matches!(client.claim(claim(0)).await, Err(ClientError::Api(error)) if error.code == ErrorCode::Overloaded)
        })
        .await;
        let queued = |id: u64| serde_json::from_value(json!({"id": id.to_string(), "pool": "empty"})).unwrap();
        join_all((1..100).map(|id| client.enqueue(queued(id)))).await.into_iter().for_each(Result::unwrap);
        let mut feed = cluster.http.feed("from=0&type=ClaimRefused", &[]).await;
        feed.until(json!({"tenant": "loud", "error": {"code": "overloaded"}})).await;
        rounds.two_more().await;
    })
    .await;
}

#[tokio::test]
async fn large_claims_that_have_ended_lose_their_text_and_no_retry_runs_twice() {
    let mut cluster = Cluster::start("").await;
    let (loud, quiet) = (Tenant::create(&cluster, "loud").await, Tenant::create(&cluster, "quiet").await);
    let large = large_claim();
    let named = |id: usize| json!({"id": format!("s{id}"), "command": large["command"]});
    let claim_and_release = async |tenant: &Tenant, id: usize| {
        assert_eq!(tenant.http.post("sandboxes?wait=none", named(id)).await.0, 201);
        assert_eq!(tenant.http.delete(&format!("sandboxes/s{id}")).await.0, 200);
    };
    claim_and_release(&quiet, 0).await;
    claim_and_release(&loud, 0).await;
    futures::stream::iter(1..580).for_each_concurrent(16, |id| claim_and_release(&loud, id)).await;
    for is_restarted in [false, true] {
        if is_restarted {
            cluster.server.kill().await;
            cluster.server.start_again();
            cluster.http.until_leading().await;
        }
        let [(status, whole), (own_status, short)] =
            [quiet.http.post("sandboxes", named(0)).await, loud.http.post("sandboxes", named(0)).await];
        assert_eq!((status, own_status, &whole["spec"]["command"]), (200, 200, &large["command"]));
        assert_says(&short["spec"]["command"].to_string(), "no longer kept");
        assert_eq!(loud.http.post("sandboxes", json!({"id": "s0", "command": ["other"]})).await.0, 409);
    }
    let (_, page) = loud.http.get("sandboxes?state=ended").await;
    assert!(page["items"].as_array().unwrap().len() < 580 && page["next_page_token"] != Value::Null);
    assert_eq!(loud.http.list("sandboxes?state=ended").await.len(), 580);
}
