//! A call that cannot get all that it asks for is told so.

use serde_json::{Value, json};

use crate::harness::{Cluster, assert_has, assert_says, outcome};

#[track_caller]
fn assert_refused((status, error): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{error}");
    assert_says(error["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn a_second_drain_is_told_which_deadline_holds() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    http.claim(json!({"ttl_seconds": 9000})).await;
    let drain = async |body| http.post("workers/sim-1/drain", body).await.1["status"].clone();
    let first = drain(json!({"deadline_seconds": 600})).await;
    let holds = first["drain_deadline"].as_str().unwrap();
    assert_eq!(first["warning"], Value::Null);
    for later in [json!({"deadline_seconds": 3600}), json!({})] {
        let status = drain(later).await;
        assert_eq!(status["drain_deadline"], holds);
        assert_says(status["warning"].as_str().unwrap(), &format!("still leave it at {holds}"));
    }
    assert_says(&outcome(&mut cluster.cli("worker drain sim-1 --deadline 1h")).await.2, holds);
    let sooner = drain(json!({"deadline_seconds": 300})).await;
    assert!(sooner["warning"].is_null() && sooner["drain_deadline"] != holds, "{sooner}");

    // What the warning advises works.
    http.post("workers/sim-1/uncordon", json!({})).await;
    let longer = drain(json!({"deadline_seconds": 3600})).await;
    assert!(longer["warning"].is_null() && longer["drain_deadline"].as_str() > Some(holds), "{longer}");
}

#[tokio::test]
async fn an_e2b_sandbox_gets_the_internet_that_it_asks_for_or_is_refused() {
    let cluster = Cluster::start("").await;
    let (http, _closed) = (&cluster.http, cluster.start_agent("w1", "--driver bubblewrap --no-outbound"));
    http.until("workers/w1", json!({"status": {"ready": true}})).await;
    for asking in [json!({"allow_internet_access": true}), json!({})] {
        assert_refused(http.post("/sandboxes", asking).await, 400, "allow_internet_access=False");
    }
    assert_eq!(http.post("/sandboxes", json!({"allow_internet_access": false})).await.0, 201);
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;

    // The one worker that offers it is listed behind many that do not.
    for number in 0..40 {
        http.post("workers", json!({"id": format!("a{number}")})).await;
    }
    let _open = cluster.start_agent("z", "--driver simulated --count 1");
    http.until("workers/z-1", json!({"status": {"ready": true}})).await;
    let (status, sandbox) = http.post("/sandboxes", json!({"allow_internet_access": true})).await;
    assert_eq!(status, 201, "{sandbox}");
    let path = format!("/sandboxes/{}", sandbox["sandboxID"].as_str().unwrap());
    assert_has(&http.get(&path).await.1, json!({"allowInternetAccess": true}));
}

#[tokio::test]
async fn an_e2b_timeout_is_granted_in_full_or_the_call_fails() {
    let cluster = Cluster::start("[leases]\nmax_ttl = '2h'\n[pools.default]\nmax_ttl = '1h'").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    let (status, sandbox) = http.post("/sandboxes", json!({"timeout": 3600})).await;
    assert_eq!(status, 201, "{sandbox}");
    let path = |action| format!("/sandboxes/{}/{action}", sandbox["sandboxID"].as_str().unwrap());
    for route in ["/sandboxes".to_owned(), path("timeout"), path("connect"), path("fork")] {
        assert_refused(http.post(&route, json!({"timeout": 3601})).await, 400, "at most 3600");
    }

    // A sandbox that can move outlives a drain.
    assert_eq!(http.post("sandboxes", json!({"id": "fixed", "movable": false})).await.0, 201);
    let draining = http.post("workers/sim-1/drain", json!({"deadline_seconds": 200})).await.1;
    assert_eq!(http.post(&path("timeout"), json!({"timeout": 1000})).await.0, 204);
    let path = |action| format!("/sandboxes/fixed/{action}");
    assert_eq!(http.post(&path("timeout"), json!({"timeout": 100})).await.0, 204);
    for route in [path("timeout"), path("connect")] {
        let deadline = draining["status"]["drain_deadline"].as_str().unwrap();
        assert_refused(http.post(&route, json!({"timeout": 1000})).await, 409, deadline);
    }
    // The SDKs send this when the program names none.
    assert_eq!(http.post(&path("connect"), json!({"timeout": 300})).await.0, 200);
}
