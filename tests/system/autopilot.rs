//! NATS's peers, and the servers' health.

use sandfleet_bus::internal::{Bus, System};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Nodes, assert_has, assert_says, eventually, json_of, outcome, refusal_of, until,
};

const CONFIGURATION: &str = "operator/autopilot/configuration";

/// For a while after a node has gone, the refusal may be for want of a leader.
async fn until_refused(nodes: &Nodes, peer: &str, why: &str) {
    let words = format!("operator raft remove-peer --id {peer}");
    until(why, async || refusal_of(&mut nodes.cli(&words)).await.contains(why)).await;
}

fn voters(peers: &[&Value]) -> Vec<String> {
    peers
        .iter()
        .filter(|peer| peer["voter"] == true)
        .map(|peer| peer["name"].as_str().unwrap().to_owned())
        .collect()
}

#[tokio::test]
async fn a_dead_peer_is_replaced_replicas_move_apart_and_no_removal_costs_the_quorum() {
    let mut nodes = Nodes::start(&["a", "a", "b"]);
    let (_server, http) = nodes.start_server(0, &nodes.with_system());
    let health = http.until_healthy().await;
    assert_has(&health, json!({"failure_tolerance": 1, "warnings": []}));
    let address = format!("{}:4300", nodes.host);
    assert_has(
        &health["servers"][0],
        json!({"kind": "nats", "name": "n0", "address": address, "voter": true, "zone": "a"}),
    );
    assert_has(
        &health["servers"][3],
        json!({"kind": "sandfleet", "name": "s0", "leader": true, "voter": false}),
    );
    assert!(
        ["id", "version", "last_contact", "term", "index", "stable_since"]
            .iter()
            .all(|key| !health["servers"][0][key].is_null())
    );

    let zones =
        "operator autopilot set enable_redundancy_zones=true server_stabilization_time=1s min_quorum=3";
    assert_says(&refusal_of(&mut nodes.cli(zones)).await, "are in 2 zones");
    nodes.add("c");
    http.until_peers("the fourth is seen", |_, peers| peers.len() == 4).await;
    json_of(&mut nodes.cli(zones)).await;
    let is_spread = |peers: &[&Value]| voters(peers).len() == 3 && voters(peers)[1..] == ["n2", "n3"];
    let health = http
        .until_peers("a replica has moved", |health, peers| health["healthy"] == true && is_spread(&peers))
        .await;

    // NATS can lose a stream, which must not keep a dead peer in its place.
    let url = nodes.url_as("sandfleet").parse().unwrap();
    let jetstream = Bus::connect(&url, Default::default(), "test").await.unwrap().jetstream();
    let keys = "SANDFLEET_local_KEYS";
    until("it is lost", async || {
        drop(jetstream.delete_stream(keys).await);
        jetstream.get_stream(keys).await.is_err_and(|error| error.to_string().contains("not found"))
    })
    .await;

    let dead = usize::from(health["servers"][1]["voter"] == true);
    nodes.nats[dead].kill().await;
    let spare = format!("n{}", 1 - dead);
    http.until_peers("the spare has taken over", |health, peers| {
        health["healthy"] == true && peers.len() == 3 && voters(&peers)[0] == spare
    })
    .await;
    until_refused(&nodes, "n2", "min_quorum is 3").await;

    nodes.nats[2].kill().await;
    http.until_peers("it is missed", |health, _| {
        health["failure_tolerance"] == 0 && health["servers"][1]["healthy"] == false
    })
    .await;
    until("writes resume", async || http.put(CONFIGURATION, json!({"min_quorum": 0})).await.0 == 200).await;
    assert_eq!(http.get("operator/autopilot/health").await.0, 429);
    until_refused(&nodes, "n3", "no quorum").await;

    nodes.nats[3].kill().await;
    http.until("operator/raft/configuration", json!({"error": {"code": "no_leader"}})).await;
    assert_eq!(http.get("operator/raft/configuration?stale").await.1["servers"].as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn a_newer_server_takes_over_once_it_may_and_of_two_removals_at_once_only_one_is_allowed() {
    let mut nodes = Nodes::start(&["a", "b", "c"]);
    let (_old, old) = nodes.start_server(0, &format!("{} --upgrade-version 1.9", nodes.with_system()));
    old.until_healthy().await;
    let (mut server, new) = nodes.start_server(1, "--upgrade-version 1.10");
    assert_says(new.until_healthy().await["warnings"][0].as_str().unwrap(), "SANDFLEET_NATS_SYSTEM");
    let settings = json!({"cleanup_dead_servers": false, "server_stabilization_time": "500ms"});
    assert_eq!(new.put(CONFIGURATION, settings).await.0, 200);

    let index = old.get(CONFIGURATION).await.1["modify_index"].clone();
    let custom = json!({"enable_custom_upgrades": true});
    assert_eq!(old.put(&format!("{CONFIGURATION}?cas=1"), custom.clone()).await.0, 409);
    assert_eq!(old.put(&format!("{CONFIGURATION}?cas={index}"), custom).await.0, 200);
    new.until_leading().await;
    assert_says(
        &new.put(CONFIGURATION, json!({"cleanup_dead_servers": true})).await.1.to_string(),
        "system account",
    );

    server.kill().await;
    old.until_peers("the dead server is missed", |health, _| health["servers"][4]["healthy"] == false).await;
    old.until_leading().await;
    assert_eq!(old.delete("operator/raft/peer?id=s1").await.0, 200);
    old.until_healthy().await;

    nodes.add("d");
    old.until_peers("the fourth is seen", |_, peers| peers.len() == 4).await;
    old.put(CONFIGURATION, json!({"min_quorum": 3})).await;
    let remove = async |port| {
        outcome(&mut nodes.cli(&format!("operator raft remove-peer --address {}:{port}", nodes.host))).await.0
    };
    let (first, second) = tokio::join!(remove(4301), remove(4302));
    assert_eq!(first + second, 1, "only one of the two may go");
    let left = ["n0", if first == 0 { "n2" } else { "n1" }, "n3"];
    old.until_peers("it has taken over", |health, peers| health["healthy"] == true && voters(&peers) == left)
        .await;
}

#[tokio::test]
async fn with_no_spare_the_node_that_leads_nats_is_removed_and_the_next_to_join_gets_its_replica() {
    let mut nodes = Nodes::start(&["a", "b", "c"]);
    let (_server, http) = nodes.start_server(0, &nodes.with_system());
    http.until_healthy().await;
    let system = Bus::connect(&nodes.url_as("system").parse().unwrap(), Default::default(), "test").await;
    let system = System(system.unwrap());
    let leader = eventually("a node leads the cluster", async || {
        system.nodes().await.ok()?.into_iter().find(|node| node.cluster.is_some())
    });
    let leader = leader.await.name;
    json_of(&mut nodes.cli(&format!("operator raft remove-peer --id {leader}"))).await;
    http.until_peers("it has left the log", |_, peers| peers.len() == 2 && voters(&peers).len() == 2).await;
    nodes.nats[leader[1..].parse::<usize>().unwrap()].kill().await;
    nodes.add("d");
    http.until_peers("the new node votes", |health, peers| {
        health["healthy"] == true && voters(&peers).contains(&"n3".to_owned())
    })
    .await;
}

#[tokio::test]
async fn a_lone_nats_is_healthy_and_what_it_cannot_do_is_refused() {
    let cluster = Cluster::start("").await;
    let (http, health) = (&cluster.http, cluster.http.until_healthy().await);
    assert_has(&health, json!({"failure_tolerance": 0}));
    let (mut server, _) = cluster.another_server();
    http.until_peers("the second is seen", |health, _| health["servers"][2].is_object()).await;
    server.kill().await;
    http.put(CONFIGURATION, json!({"server_stabilization_time": "100ms"})).await;
    http.until_peers("it is forgotten", |health, _| health["servers"][2].is_null()).await;
    let only = format!("id={}", health["servers"][0]["id"].as_str().unwrap());
    for (query, status) in [("", 400), ("id=a&address=b", 400), ("id=nobody", 404), (&only, 409)] {
        assert_eq!(http.delete(&format!("operator/raft/peer?{query}")).await.0, status, "{query}");
    }
    for bad in [json!({"enable_redundancy_zones": true}), json!({"min_quorum": -1}), json!({"quorum": 1})] {
        assert_eq!(http.put(CONFIGURATION, bad).await.0, 400);
    }
}
