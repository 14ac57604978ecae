//! Too many connections to NATS, and messages that its client library cannot parse.

use futures::future::try_join_all;
use sandfleet_bus::Client;
use sandfleet_bus::internal::StreamKind;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Tenant, hurts_nobody};
use crate::harness::{Cluster, NATS_PASSWORD, soon, until};

const BAD_HEADERS: [&[u8]; 5] = [
    b"NATS/1.0\r\nX: \xff\r\n\r\n",
    b"NATS/1.0\r\nno colon\r\n\r\n",
    b"NATS/1.0 abc\r\n\r\n",
    b"NATS/1.0 404\r\n\r\n",
    b"junk\r\n\r\n",
];

/// Returns once NATS has taken them all.
async fn publish_bad_messages(cluster: &Cluster, mut login: Value, subjects: &[&[u8]]) {
    login["headers"] = true.into();
    login["verbose"] = false.into();
    let mut bytes = format!("CONNECT {login}\r\n").into_bytes();
    for subject in subjects {
        for headers in BAD_HEADERS {
            let rest = format!(" _INBOX.none {0} {0}\r\n", headers.len());
            bytes.extend([b"HPUB sandfleet.local.", *subject, rest.as_bytes(), headers, b"\r\n"].concat());
        }
        bytes.extend([b"PUB sandfleet.local.", *subject, b" _INBOX.\xff 0\r\n\r\n"].concat());
    }
    let mut socket = BufReader::new(TcpStream::connect((cluster.host.as_str(), 4222)).await.unwrap());
    socket.write_all(&[&bytes[..], b"PING\r\n"].concat()).await.unwrap();
    let mut lines = socket.split(b'\n');
    while soon("NATS answers", lines.next_segment()).await.unwrap().unwrap() != b"PONG\r" {}
}

#[tokio::test]
async fn bad_headers_and_subjects_cost_no_election_and_no_other_tenants_request() {
    let cluster = Cluster::start("").await;
    let (loud, _agent) = (Tenant::create(&cluster, "loud").await, cluster.simulated_workers(1).await);
    let queueing = Tenant::create(&cluster, "third").await.client(&cluster).await;
    hurts_nobody(&cluster, async |rounds| {
        let as_tenant =
            [&b"api.loud.claim"[..], b"api.loud.caf\xe9", "api.loud.a\u{2003}b".as_bytes(), b"claims.loud"];
        // What an agent or an executor may publish on.
        let as_others = [
            "heartbeats.w",
            "reports.w",
            "epochs.w",
            "pieces.w",
            "join.t",
            "leader",
            "machines.p",
            "executors.p",
        ];
        let misusing = async {
            loop {
                publish_bad_messages(&cluster, json!({"auth_token": loud.token}), &as_tenant).await;
                let login = json!({"user": "sandfleet", "pass": NATS_PASSWORD});
                publish_bad_messages(&cluster, login, &as_others.map(str::as_bytes)).await;
            }
        };
        let going_on = async {
            cluster.server.until_it_says("its subject or headers are malformed").await;
            queueing.enqueue(serde_json::from_value(json!({"id": "queued"})).unwrap()).await.unwrap();
            cluster
                .http
                .until("sandboxes/queued?tenant=third", json!({"status": {"state": "running"}}))
                .await;
            rounds.two_more().await;
        };
        tokio::select! {
            () = misusing => {}
            () = going_on => {}
        }
    })
    .await;
    let bus = cluster.bus().await;
    let queue = bus.jetstream().get_stream(StreamKind::Claims.name(&bus.subjects)).await.unwrap();
    until("the queue is empty", async || queue.get_info().await.unwrap().state.messages == 0).await;
}

/// Whether a claim is taken while more claims than the leader has places for wait for their image in front of it.
async fn overtakes_claims_that_wait() -> bool {
    let mut cluster = Cluster::start("").await;
    let loud = Tenant::create(&cluster, "loud").await.client(&cluster).await;
    let quiet = Tenant::create(&cluster, "quiet").await.client(&cluster).await;
    // They gather with no server. With no worker either, the pull never begins.
    cluster.server.kill().await;
    let enqueue = async |client: &Client, claim| client.enqueue(serde_json::from_value(claim).unwrap()).await;
    // NATS syncs each to disk in turn, so if all were sent at once the last would time out.
    for batch in 0..22 {
        let claim = |number| json!({"id": format!("a{batch}-{number}"), "image": "app:v1"});
        try_join_all((0..50).map(|number| enqueue(&loud, claim(number)))).await.unwrap();
    }
    enqueue(&quiet, json!({"id": "b"})).await.unwrap();
    cluster.server.start_again();
    cluster.http.until_leading().await;
    let mut feed = cluster.http.feed("from=0&type=SandboxClaimed", &[]).await;
    feed.until(json!({"type": "SandboxClaimed", "tenant": "quiet"})).await;
    let events = cluster.http.history("type=SandboxClaimed,ClaimRefused").await;
    events.iter().take_while(|event| event["tenant"] != "quiet").all(|event| event["type"] != "ClaimRefused")
}

#[tokio::test]
async fn queued_claims_that_wait_for_their_image_hold_up_no_other_tenants() {
    // On a busy machine their wait may be over before the leader has read them all.
    until("another tenant's claim overtakes them", overtakes_claims_that_wait).await;
}

#[tokio::test]
async fn a_tenant_at_its_max_connections_cannot_log_in_to_nats_until_it_closes_one() {
    let cluster = Cluster::start("").await;
    let url = cluster.nats_url_with(&Tenant::create(&cluster, "loud").await.token);
    cluster.http.put("tenants/loud", json!({"max_connections": 2})).await;
    let mut open = Vec::new();
    until("a login is refused", async || {
        Client::connect(&url, Default::default()).await.map(|client| open.push(client)).is_err()
    })
    .await;
    assert!(open.len() >= 2);
    cluster.server.until_it_says("max_connections of 2").await;
    Tenant::create(&cluster, "quiet").await.client(&cluster).await;
    drop(open);
    until("it can log in again", async || Client::connect(&url, Default::default()).await.is_ok()).await;
}
