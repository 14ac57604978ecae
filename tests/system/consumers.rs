//! An executor's consumer that NATS has lost, or left with no leader.

use async_nats::jetstream::consumer::pull;
use futures::StreamExt;
use sandfleet_bus::internal::{Bus, StreamKind};
use sandfleet_events::{PoolId, Timestamp};
use serde_json::{Value, json};

use crate::harness::{Cluster, Nodes, Regions, assert_has, eventually, until};

const STREAM: &str = "SANDFLEET_local_DECISIONS";
const CONSUMER: &str = "executor-default";

#[tokio::test]
async fn a_lost_consumer_starts_at_the_first_decision_that_is_needed_and_not_at_the_oldest() {
    let cluster = Cluster::start("").await;
    let (bus, pool) = (cluster.bus().await, PoolId::default());
    let stream = bus.jetstream().get_stream(STREAM).await.unwrap();
    let mut times = Vec::new();
    until("decisions are stored at five times", async || {
        let sent = bus.jetstream().publish(bus.subjects.decisions(&pool, "scale_out"), "{}".into()).await;
        let stored = stream.get_raw_message(sent.unwrap().await.unwrap().sequence).await.unwrap();
        let nanos = stored.time.unix_timestamp_nanos() as u64;
        times.push(Timestamp::from_millis(nanos.div_ceil(1_000_000)));
        times.chunk_by(|a, b| a == b).count() == 5
    })
    .await;
    stream.delete_message(2).await.unwrap();
    times.remove(1);
    for &since in times.iter().chain(&[Timestamp::MIN, Timestamp::MAX]) {
        bus.rewind_decisions(&pool, since).await.unwrap();
        let needed = times.iter().filter(|&&time| time >= since).count() as u64;
        assert_eq!(stream.consumer_info(CONSUMER).await.unwrap().num_pending, needed, "since {since}");
        bus.delete_consumer(StreamKind::Decisions, CONSUMER).await.unwrap();
    }
}

async fn until_it_has_a_leader(bus: &Bus) {
    until("the consumer is there, and is not taken for leaderless", async || {
        bus.rewind_decisions(&PoolId::default(), Timestamp::MIN).await.is_ok()
            && bus.leaderless_consumers(StreamKind::Decisions).await.is_ok_and(|names| names.is_empty())
    })
    .await;
}

#[tokio::test]
async fn a_lone_nats_has_no_leaderless_consumer_with_a_hub_or_without() {
    until_it_has_a_leader(&Cluster::start("").await.bus().await).await;
    let regions = Regions::start("--driver simulated", "").await;
    until_it_has_a_leader(&regions.bus("eu", "/nats_url").await).await;
}

#[tokio::test]
async fn a_consumer_that_has_no_leader_is_replaced_and_gives_what_is_still_to_do() {
    let mut nodes = Nodes::start(&["a", "b", "c"]);
    let (server, http) = nodes.start_server(0, "");
    http.until_healthy().await;
    let pool = json!({"min_machines": 1, "groups": {"small": {"cpu_millis": 1000, "memory_mib": 1024}}});
    assert_eq!(http.put("pools/default", pool).await.0, 200);
    let url = nodes.url_as("sandfleet").parse().unwrap();
    let bus = Bus::connect(&url, Default::default(), "test").await.unwrap();

    // With one replica, it loses its quorum while its stream keeps one.
    let config =
        pull::Config { durable_name: Some(CONSUMER.to_owned()), num_replicas: 1, ..Default::default() };
    let node = eventually("it is made", async || {
        let consumer = bus.jetstream().create_consumer_on_stream(config.clone(), STREAM).await.ok()?;
        consumer.cached_info().cluster.clone()?.leader
    })
    .await;
    until_it_has_a_leader(&bus).await;
    nodes.nats[node[1..].parse::<usize>().unwrap()].kill().await;
    until("it is missed", async || {
        bus.leaderless_consumers(StreamKind::Decisions).await.is_ok_and(|names| names == [CONSUMER])
    })
    .await;
    server.until_it_says(&format!("consumer {CONSUMER} of stream {STREAM} has had no leader")).await;

    // As an executor does, it opens again after any error: the deletion may still be under way.
    let first = eventually("a decision comes", async || {
        let consumer = bus.open_decisions(&PoolId::default()).await.ok()?;
        consumer.fetch().max_messages(1).messages().await.ok()?.next().await?.ok()
    })
    .await;
    assert_has(&serde_json::from_slice::<Value>(&first.payload).unwrap(), json!({"kind": "scale_out"}));
}
