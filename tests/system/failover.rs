//! Two servers on three NATS nodes, under load.

use std::time::Duration;

use rustix::process::Signal;
use sandfleet_bus::internal::{Bus, EventLog, System};
use serde_json::json;

use crate::harness::{Load, Nodes, Process, assert_has, assert_says, eventually, json_of, until};

#[tokio::test]
async fn through_the_loss_of_the_leader_and_of_each_nats_node_nothing_is_lost_and_no_sandbox_ends() {
    let mut nodes = Nodes::start(&["a", "b", "c"]);
    let (mut servers, https): (Vec<_>, Vec<_>) =
        (0..2).map(|number| nodes.start_server(number, &nodes.with_system())).unzip();
    let agent = nodes.cli("agent --id sim --driver simulated --count 400");
    let (_agent, load) = (Process::start(agent, nodes.home.path().join("agent.log")), Load::default());
    let leader = async || {
        eventually("one leads and the other stands by", async || {
            let (first, second) = (https[0].get("status").await.1, https[1].get("status").await.1);
            (first["leader"].is_string() && first["leader"] == second["leader"])
                .then_some(usize::from(second["is_leader"] == true))
        })
        .await
    };
    https[0].until("workers/sim-400", json!({"status": {"ready": true}})).await;
    let faults = async {
        for signal in [Signal::KILL, Signal::TERM, Signal::STOP] {
            load.makes_progress().await;
            let old = leader().await;
            servers[old].signal(signal);
            https[1 - old].until_leading().await;
            load.makes_progress().await;
            if signal == Signal::STOP {
                servers[old].signal(Signal::CONT);
            } else {
                assert_eq!(servers[old].exit_code().await, (signal == Signal::TERM).then_some(0));
                json_of(&mut nodes.cli("sandbox create --ttl 1h")).await;
                servers[old].start_again();
            }
        }
        for node in 0..3 {
            https[leader().await]
                .until_peers("every node has caught up", |health, _| health["failure_tolerance"] == 1)
                .await;
            nodes.nats[node].kill().await;
            // The first claims may have been answered before the kill.
            for _ in 0..2 {
                load.makes_progress().await;
            }
            nodes.nats[node].start_again();
        }
    };
    load.during(&https, faults).await;
    let http = &https[leader().await];
    http.until_peers("every node has caught up", |health, _| health["failure_tolerance"] == 1).await;
    load.assert_nothing_is_lost(http).await;
    assert!(http.list("sandboxes?state=ended,crashed").await.is_empty());
    assert_has(&json_of(&mut nodes.cli("audit verify")).await, json!({"trimmed_through": 0}));
}

/// It goes on answering for up to 20 s, while the others may have elected a leader and taken writes.
#[tokio::test]
async fn a_nats_leader_that_hears_no_follower_is_not_believed() {
    let nodes = Nodes::start(&["a", "b", "c"]);
    let (_server, http) = nodes.start_server(0, &nodes.with_system());
    let health = http.until_healthy().await;
    let leader = (0..3).find(|&node| health["servers"][node]["leader"] == true).unwrap();
    let url = nodes.url_as("sandfleet").split(',').nth(leader).unwrap().parse().unwrap();
    let log = EventLog::open(&Bus::connect(&url, Default::default(), "test").await.unwrap()).await.unwrap();
    until("it is believed", async || log.last_sequence().await.is_ok()).await;
    (0..3).filter(|&node| node != leader).for_each(|node| nodes.nats[node].signal(Signal::STOP));
    let refusal = eventually("it is not believed", async || log.last_sequence().await.err()).await;
    assert_says(&refusal.to_string(), "has lost touch with the others");
}

/// The follower that is away could have won an election with the other's vote, just after the leader last heard that.
#[tokio::test]
async fn while_a_nats_follower_is_away_a_read_needs_the_other_ones_word() {
    let mut nodes = Nodes::start(&["a", "b", "c"]);
    let (_server, http) = nodes.start_server(0, &nodes.with_system());
    let health = http.until_healthy().await;
    let leader = (0..3).find(|&node| health["servers"][node]["leader"] == true).unwrap();
    let connect = async |user| {
        let url = nodes.url_as(user).split(',').nth(leader).unwrap().parse().unwrap();
        Bus::connect(&url, Default::default(), "test").await.unwrap()
    };
    let (bus, system) = (connect("sandfleet").await, System(connect("system").await));
    let log = EventLog::open(&bus).await.unwrap();
    nodes.nats[(leader + 1) % 3].kill().await;
    until("the leader misses it", async || {
        let followers = bus.log_replicas(None).await.map(|log| log.group.replicas).unwrap_or_default();
        followers.iter().any(|peer| peer.last_contact() > Some(Duration::from_secs(3)))
    })
    .await;
    let group = bus.log_replicas(None).await.unwrap().group;
    let other = group.replicas.iter().min_by_key(|peer| peer.last_contact()).unwrap();
    assert_eq!(system.log_leader_known_to(&other.name).await, Some(group.leader));
    until("the other vouches", async || log.confirmed_last_sequence(Some(&system)).await.is_ok()).await;

    // With no answer from the system account, the follower's next contact is the proof.
    let deaf = System(bus.clone());
    until("it is heard again", async || log.confirmed_last_sequence(Some(&deaf)).await.is_ok()).await;

    nodes.nats[(leader + 2) % 3].signal(Signal::STOP);
    // What it had sent before it stopped is at the leader once this is answered.
    let _ = log.last_sequence().await;
    let refusal = log.confirmed_last_sequence(Some(&system)).await.unwrap_err();
    assert_says(&refusal.to_string(), "has lost touch with the others");
}
