//! Connections that are idle, that stall, that do not read, or that promise too much.

use futures::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Tenant, connect, hurts_nobody, large_claim, read_answer};
use crate::harness::{
    Cluster, Http, Process, SANDFLEET, assert_says, eventually, in_clean_environment, soon, until,
};

#[tokio::test]
async fn more_idle_connections_than_a_server_takes_lock_nobody_out() {
    let cluster = Cluster::start("").await;
    let mut quiet = Tenant::create(&cluster, "quiet").await;
    // With so few descriptors, it takes 256 connections.
    let (mut command, address) =
        (in_clean_environment("sh", cluster.home.path()), format!("{}:7421", cluster.host));
    command.args(["-c", "ulimit -n 512 && exec \"$@\"", "sh", SANDFLEET, "server", "--listen", &address]);
    command.env("SANDFLEET_NATS", cluster.nats_url());
    let _server = Process::start(command, cluster.home.path().join("small.log"));
    quiet.http = Http::new(&format!("http://{address}"), &quiet.token);
    quiet.http.until("whoami", json!({"tenant": "quiet"})).await;
    let mut kept = quiet.send_head("GET /v1/whoami", "\r\n").await;
    assert_eq!(read_answer(&mut kept).await.0, 200);

    for start in ["", "GET /v1/sandboxes HTTP/1.1\r\nHost:", "GET /healthz HTTP/1.1\r\n\r\n"] {
        let mut idle = Vec::new();
        for _ in 0..600 {
            let mut socket = connect(&quiet.http).await;
            let _ = socket.write_all(start.as_bytes()).await;
            idle.push(socket);
        }
        assert_eq!(quiet.http.post("sandboxes?wait=none", json!({})).await.0, 201);
        let again = format!("GET /v1/whoami HTTP/1.1\r\nAuthorization: Bearer {}\r\n\r\n", quiet.token);
        kept.write_all(again.as_bytes()).await.unwrap();
        assert_eq!(read_answer(&mut kept).await.0, 200);
    }
}

#[tokio::test]
async fn a_tenant_at_its_max_connections_is_refused_but_can_still_renew() {
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    loud.http.claim(json!({"id": "own"})).await;
    cluster.http.put("tenants/loud", json!({"max_connections": 3})).await;
    let feeds = join_all((0..3).map(|_| loud.http.feed("", &[]))).await;
    let (status, refusal) = loud.http.get("sandboxes/own").await;
    assert_eq!(status, 429);
    assert_says(&refusal.to_string(), "max_connections of 3");
    assert_eq!(loud.http.post("sandboxes/own/renew?timeout=60s", json!({})).await.0, 200);
    drop(feeds);
    loud.http.until("sandboxes/own", json!({"id": "own"})).await;
}

#[tokio::test]
async fn a_body_that_is_declared_too_large_is_refused_before_it_is_sent() {
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    loud.http.claim(json!({"id": "own"})).await;
    for route in ["POST /v1/sandboxes", "POST /sandboxes", "PUT /v1/sandboxes/own/files?path=a"] {
        let (status, refusal) = read_answer(&mut loud.stall(route, 10_000_000_000).await).await;
        assert_eq!(status, 413, "{route}: {refusal}");
    }
}

/// One test, since each of the two takes the 30 s after which a client counts as stalled.
#[tokio::test]
async fn stalled_uploads_and_unread_answers_are_bounded_and_ended() {
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.real_worker().await);
    loud.http.claim(json!({"id": "own"})).await;
    let mut declared = loud.stall("PUT /v1/sandboxes/own/files?path=/tmp/a", 1000).await;
    let chunked = "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n";
    let mut chunked = loud.send_head("PUT /v1/sandboxes/own/files?path=/tmp/b", chunked).await;
    for _ in 0..140 {
        let mut claim = large_claim();
        claim["pool"] = "empty".into();
        assert_eq!(loud.http.post("sandboxes?wait=none", claim).await.0, 201);
    }
    let mut unread: Vec<TcpStream> = Vec::new();
    hurts_nobody(&cluster, async |rounds| {
        eventually("its lists are refused", async || {
            let mut socket = loud.send_head("GET /v1/sandboxes", "\r\n").await;
            let mut start = [0; 12];
            socket.read_exact(&mut start).await.unwrap();
            unread.push(socket);
            start.ends_with(b"429").then_some(())
        })
        .await;
        rounds.two_more().await;
    })
    .await;
    for upload in [&mut declared, &mut chunked] {
        let (status, refusal) = read_answer(upload).await;
        assert_eq!(status, 400, "{refusal}");
        assert_says(&refusal.to_string(), "no more of the body arrived");
    }
    until("its share is free again", async || {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        loud.http.get("sandboxes").await.0 == 200
    })
    .await;
    soon("the server has hung up", unread[0].read_to_end(&mut Vec::new())).await.ok();
    loud.http.delete("sandboxes/own").await;
}

/// Such a server takes a connection from hyper after each answer.
#[tokio::test]
async fn a_crowded_server_keeps_each_connections_requests_whole_and_in_order() {
    let cluster = Cluster::start("").await;
    let (own, _agent) = (Tenant::create(&cluster, "own").await, cluster.real_worker().await);
    own.http.claim(json!({"id": "a"})).await;
    let _crowd = join_all((0..600).map(|_| connect(&own.http))).await;
    let request = |route: &str, body: &str| {
        let (token, length) = (&own.token, body.len());
        format!("{route} HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n{body}")
    };
    let file = "~".repeat(300_000);
    let last = request("GET /v1/sandboxes/a", "").replace("Content-Length: 0", "Connection: close");
    let requests = [
        request("PUT /v1/sandboxes/a/files?path=large", &file),
        request("POST /v1/sandboxes/a/renew", "no JSON"),
        request("GET /v1/sandboxes/a/files?path=large", ""),
        request("GET /v1/sandboxes/b", ""),
        last.clone(),
    ];
    for piece in [97, usize::MAX] {
        let ((mut reader, mut writer), mut answers) = (connect(&own.http).await.into_split(), String::new());
        let sending = async {
            for piece in requests.concat().as_bytes().chunks(piece) {
                writer.write_all(piece).await.unwrap();
                tokio::task::yield_now().await;
            }
        };
        tokio::join!(sending, soon("all are answered", reader.read_to_string(&mut answers))).1.unwrap();
        let statuses: Vec<_> = answers.split("HTTP/1.1 ").skip(1).map(|answer| &answer[..3]).collect();
        assert_eq!(
            (statuses, answers.matches('~').count()),
            (vec!["200", "400", "200", "404", "200"], file.len())
        );
    }

    // A body that comes after its request was refused must not be taken for a request.
    let release = request("DELETE /v1/sandboxes/a", "");
    for route in ["POST /v1/sandboxes/a/renew?unknown=1", "POST /v1/nowhere", "GET /healthz"] {
        let mut socket = connect(&own.http).await;
        let whole = request(route, &release);
        socket.write_all(whole.strip_suffix(&release).unwrap().as_bytes()).await.unwrap();
        read_answer(&mut socket).await;
        let _ = socket.write_all(format!("{release}{last}").as_bytes()).await;
        let _ = soon("the server hangs up", socket.read_to_end(&mut Vec::new())).await;
        assert_eq!(own.http.get("sandboxes/a").await.1["status"]["state"], "running", "{route}");
    }
    own.http.delete("sandboxes/a").await;
}

#[tokio::test]
async fn a_pool_of_connections_that_are_opened_ahead_of_their_requests_is_kept() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let cluster = Cluster::start("").await;
    let own = Tenant::create(&cluster, "own").await;
    let mut pool = Vec::new();
    // More than may be open with a request and no token.
    for _ in 0..4200 {
        pool.push(connect(&own.http).await);
    }
    let request = format!("GET /v1/whoami HTTP/1.1\r\nAuthorization: Bearer {}\r\n\r\n", own.token);
    for socket in pool.iter_mut().rev().step_by(13) {
        socket.write_all(request.as_bytes()).await.unwrap();
        assert_eq!(read_answer(socket).await.0, 200);
    }
}
