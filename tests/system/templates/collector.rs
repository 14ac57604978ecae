//! A blob that comes into use while it is being collected.

use rustix::process::Signal;
use sandfleet_bus::internal::{Bus, Seal, Upload};
use sandfleet_events::{Digest, LogId, Uid};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{digest, noise};
use crate::harness::{Cluster, private_host, soon, until};

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Open,
    /// From the first step of a deletion on, what the server sends on that connection waits.
    Stalled,
    Released,
    /// NATS has been sent the step that waited.
    Delivered,
}

async fn relay(server: TcpStream, nats: String, link: watch::Sender<Link>) -> std::io::Result<()> {
    let (mut from_nats, mut to_nats) = TcpStream::connect(nats).await?.into_split();
    let (mut from_server, mut to_server) = server.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut from_nats, &mut to_server).await });
    let mut buffer = vec![0; 1 << 20];
    while let length @ 1.. = from_server.read(&mut buffer).await? {
        let text = String::from_utf8_lossy(&buffer[..length]);
        let deletes =
            text.contains("PURGE.SANDFLEET_local_BLOBS") || text.contains("PUB sandfleet.local.blobs.");
        let stalls = deletes && *link.borrow() == Link::Open;
        if stalls {
            link.send_replace(Link::Stalled);
            link.subscribe().wait_for(|link| *link == Link::Released).await.unwrap();
        }
        to_nats.write_all(&buffer[..length]).await?;
        if stalls {
            link.send_replace(Link::Delivered);
        }
    }
    Ok(())
}

/// As an earlier leader would have left it.
async fn store_unused(bus: &Bus, bytes: &[u8]) -> Upload {
    let upload = Upload { digest: Digest::of(&[bytes]), id: Uid(rand::random()) };
    bus.add_piece(upload, 0, bytes.to_vec().into()).await.unwrap();
    let state = bus.seal_state(upload.digest).await.unwrap();
    assert!(bus.write_seal(&state, &Seal::new(upload, bytes.len() as u64, None)).await.unwrap());
    upload
}

fn image_of(layer: &[u8]) -> Value {
    json!({"image": {"layers": [{"digest": digest(layer), "bytes": layer.len()}]}})
}

#[tokio::test]
async fn a_deletion_that_arrives_after_the_next_leader_has_used_the_layer_does_nothing() {
    let mut cluster = Cluster::start("[images]\nkeep_unused = '200ms'").await;
    cluster.server.kill().await;
    let (bus, layer) = (cluster.bus().await, noise(1000));
    let upload = store_unused(&bus, &layer).await;
    let (host, nats, link) =
        (private_host(), format!("{}:4222", cluster.host), watch::Sender::new(Link::Open));
    let (listener, relays_link) = (TcpListener::bind((&*host, 4222)).await.unwrap(), link.clone());
    tokio::spawn(async move {
        while let Ok((server, _)) = listener.accept().await {
            tokio::spawn(relay(server, nats.clone(), relays_link.clone()));
        }
    });
    let (old_leader, deposed) = cluster.server_on(&host);
    let reaches = async |state| {
        soon("the link changes", link.subscribe().wait_for(|link| *link == state)).await.is_ok()
    };
    assert!(reaches(Link::Stalled).await);
    // Only the connection for blobs is stalled, so the server would go on leading.
    old_leader.signal(Signal::STOP);

    std::fs::write(cluster.home.path().join("config.toml"), "").unwrap();
    cluster.server.start_again();
    cluster.http.until_leading().await;
    assert_eq!(cluster.http.put("templates/late", image_of(&layer)).await.0, 201);
    link.send_replace(Link::Released);
    assert!(reaches(Link::Delivered).await);
    old_leader.signal(Signal::CONT);
    deposed.until("templates/late", json!({"name": "late"})).await;
    assert_eq!(cluster.http.get(&format!("blobs/{}", digest(&layer))).await.0, 200);
    assert_eq!(bus.read_piece(upload, 0).await.unwrap().unwrap(), layer);
}

#[tokio::test]
async fn a_layer_that_awaits_its_template_is_kept_though_its_last_user_goes() {
    let cluster = Cluster::start("[images]\nkeep_unused = '200ms'").await;
    let (http, bus, shared) = (&cluster.http, cluster.bus().await, noise(1000));
    let until_rounds_have_passed = async || {
        let unused = store_unused(&bus, &noise(1000)).await;
        until("it is collected", async || bus.read_piece(unused, 0).await.unwrap().is_none()).await;
    };
    let path = format!("blobs/{}", digest(&shared));
    assert_eq!(http.raw("PUT", &path, shared.clone()).await.0, 201);
    assert_eq!(http.put("templates/old", image_of(&shared)).await.0, 201);
    // `template add` asks this, and then uploads only the other layers.
    assert_eq!(http.get(&path).await.0, 200);
    until_rounds_have_passed().await;
    assert_eq!(http.delete("templates/old").await.0, 200);
    for _ in 0..2 {
        until_rounds_have_passed().await;
    }
    assert_eq!(http.put("templates/new", image_of(&shared)).await.0, 201);
}

#[tokio::test]
async fn what_a_lost_log_has_left_in_jetstream_waits_for_its_restore() {
    let cluster = Cluster::start("[images]\nkeep_unused = '200ms'").await;
    let bus = cluster.bus().await;
    let layer = noise(1000);
    let upload = Upload { digest: Digest::of(&[&layer]), id: Uid(1) };
    let seal = Seal { log: Some(LogId::new(1)), ..Seal::new(upload, 1000, None) };
    assert!(bus.write_seal(&bus.seal_state(upload.digest).await.unwrap(), &seal).await.unwrap());
    bus.add_piece(upload, 0, layer.clone().into()).await.unwrap();
    until("the collector has come to it", async || {
        bus.seal_of(upload.digest).await.unwrap().expect("it was deleted").kept_until.is_some()
    })
    .await;
    assert_eq!(bus.read_piece(upload, 0).await.unwrap().unwrap(), layer);
}
