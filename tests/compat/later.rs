//! This release among later ones: what it tells them, and what its client makes of their words.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandfleet_bus::Client;
use sandfleet_bus::internal::EventLog;
use sandfleet_events::{
    Digest, Encoding, FeedFilter, Network, REVISION, Reason, RegionId, SandboxState, Timestamp,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::harness::{Cluster, assert_says, eventually, refusal_of, soon};

#[tokio::test]
async fn a_server_says_which_revision_it_reads_to_servers_regions_and_operators() {
    let cluster = Cluster::start("").await;
    let bus = cluster.bus().await;
    for subject in [bus.subjects.beacons(), bus.subjects.presence()] {
        let mut messages = bus.nats.subscribe(subject).await.unwrap();
        let message = soon("it speaks", messages.next()).await.unwrap().payload;
        assert_eq!(Encoding::MessagePack.decode::<Value>(&message).unwrap()["reads_revision"], REVISION);
    }
    let server = eventually("it is listed", async || {
        let health = cluster.http.get("operator/autopilot/health").await.1;
        health["servers"].as_array()?.iter().find(|peer| peer["kind"] == "sandfleet").cloned()
    });
    assert_eq!(server.await["reads_revision"], REVISION);
}

#[tokio::test]
async fn the_client_reads_a_later_servers_reply() {
    let mut cluster = Cluster::start("").await;
    let mut sandbox = cluster.http.post("sandboxes?wait=none", json!({"id": "a"})).await.1;
    cluster.server.kill().await;
    (sandbox["new"], sandbox["spec"]["network"], sandbox["status"]["reason"]) =
        (json!({"field": 1}), json!("inbound"), json!("migrated"));
    let bus = cluster.bus().await;
    let mut requests = bus.nats.subscribe(bus.subjects.api("default", "get")).await.unwrap();
    bus.nats.flush().await.unwrap();
    let answering = async {
        let inbox = soon("it asks", requests.next()).await.unwrap().reply.unwrap();
        bus.nats.publish(inbox, Encoding::MessagePack.encode(&sandbox).into()).await.unwrap();
    };
    let (client, id) =
        (Client::connect(&cluster.nats_url(), RegionId::default()).await.unwrap(), "a".parse().unwrap());
    let read = tokio::join!(client.get(&id), answering).0.unwrap();
    assert_eq!(
        (read.spec.network, read.status.reason, read.status.state),
        (Network::Unknown, Some(Reason::Unknown), SandboxState::Pending)
    );
}

#[tokio::test]
async fn the_client_follows_a_log_past_a_later_kind_of_event_at_which_an_audit_stops() {
    #[derive(Serialize)]
    struct Envelope {
        format: u32,
        hash: Digest,
        body: Bytes,
        env: [(); 0],
    }
    let mut cluster = Cluster::start("").await;
    cluster.server.kill().await;
    let log = EventLog::open(&cluster.bus().await).await.unwrap();
    let sequence = log.last_sequence().await.unwrap();
    let last = log.entry(sequence).await.unwrap().unwrap().frame.unwrap();
    let (index, at) = (last.indexed().last().unwrap().0, Timestamp::MAX);
    let about = |worker, change| json!({"worker": {"worker": worker, "uid": "0000000000000001", "pool": "default", "change": change}});
    let events = [
        json!({"region": {"Renamed": {"name": "eu", "digest": "a secret"}}}),
        about("w1", json!({"Cloned": {"copies": 2}})),
        about("w2", json!({"Cloned": {"copies": 3}})),
        about("w2", json!({"Ready": {}})),
    ];
    let body = json!({"term": last.term, "first_index": index + 1, "at": at, "previous": last.hash, "events": events});
    let body = Encoding::MessagePack.encode(&body);
    let frame = Envelope { format: 1, hash: Digest::of(&[&body]), body: body.into(), env: [] };
    log.append(sequence, Encoding::MessagePack.encode(&frame).into()).await.unwrap();

    let client = Client::connect(&cluster.nats_url(), RegionId::default()).await.unwrap();
    let follow = async |worker: &str, count| {
        let mut filter = FeedFilter::default();
        filter.worker = worker.parse().ok();
        let items = client.events(index, filter).await.unwrap().take(count).try_collect::<Vec<_>>();
        json!(soon("the events come", items).await.unwrap())
    };
    assert_eq!(follow("", 1).await, json!([{"index": index + 1, "at": at, "type": "Renamed", "name": "eu"}]));
    let items = follow("w2", 2).await;
    assert_eq!([&items[0]["type"], &items[1]["type"]], ["WorkerCloned", "WorkerReady"]);
    assert_eq!([&items[0]["index"], &items[0]["copies"]], [index + 3, 3]);
    assert_says(&refusal_of(&mut cluster.cli("audit verify")).await, "upgrade sandfleet");
}
