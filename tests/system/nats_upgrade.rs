//! A cluster of NATS 2.10 whose nodes are upgraded one at a time, with their stores.

use std::fs;
use std::path::PathBuf;

use futures::future::join_all;
use sandfleet_bus::internal::{Bus, EventLog};
use serde_json::json;

use crate::harness::{
    Cluster, Home, QUICK_POOL, SMALL_GROUP, assert_says, eventually, nats_server, outcome, repository, shell,
    until,
};
use crate::three_nodes::scale_out_twenty_times;

/// Where the nodes find their program.
struct Package(Home);

impl Package {
    async fn of_nats_2_10() -> Self {
        let (folder, old) = (Home::new(), repository().join(".tools/nats-server-2.10"));
        assert!(old.exists(), "{} is missing: run `make test`", old.display());
        // One Go thread closes a race by which a node of 2.10 can start with its Raft unable to send.
        let script = format!("#!/bin/sh\nGOMAXPROCS=1 exec '{}' \"$@\"", old.display());
        // A file that this process has had open for writing may be busy for a child that another test is starting.
        let mut install = shell(folder.path(), "printf %s \"$SCRIPT\" >nats-server; chmod +x nats-server");
        assert_eq!(outcome(install.env("SCRIPT", script)).await.0, 0);
        Self(folder)
    }

    fn program(&self) -> PathBuf {
        self.0.path().join("nats-server")
    }

    fn upgrade(&self) {
        fs::remove_file(self.program()).unwrap();
        std::os::unix::fs::symlink(nats_server(), self.program()).unwrap();
    }
}

async fn restart_upgraded(cluster: &mut Cluster, number: usize) {
    let node = cluster.nats_nodes().nth(number).unwrap();
    node.signal(rustix::process::Signal::TERM);
    node.exit_code().await;
    node.start_again();
    let http = &cluster.http;
    http.until_peers("it is upgraded", |health, peers| {
        let is_old = peers[number]["version"].as_str().is_none_or(|version| version.starts_with("2.10."));
        health["healthy"] == true && !is_old
    })
    .await;
}

async fn hand_log_to(bus: &Bus, node: &str) {
    until("that node leads the log", async || {
        let Ok(replicas) = bus.log_replicas(None).await else { return false };
        let leader = replicas.group.leader;
        if !leader.is_empty() && leader != node {
            drop(bus.change_log_leader().await);
        }
        leader == node
    })
    .await;
}

/// 2.10 delivers a decision before Raft has counted it.
#[tokio::test]
async fn decisions_reach_their_executor_on_2_10_and_outlast_the_upgrade() {
    let package = Package::of_nats_2_10().await;
    let config = format!("{QUICK_POOL}{SMALL_GROUP}");
    let mut cluster = Cluster::start_on_three_of(&package.program(), &config).await;
    scale_out_twenty_times(&cluster).await;
    let doctor = async |cluster: &Cluster| outcome(&mut cluster.cli("doctor --json")).await.1;
    assert_says(&doctor(&cluster).await, "n0 is NATS 2.10");

    package.upgrade();
    for number in 0..3 {
        restart_upgraded(&mut cluster, number).await;
    }
    let http = &cluster.http;
    until("it takes writes", async || http.put("pools/later", json!({"max_machines": 1})).await.0 == 200)
        .await;
    assert_eq!(cluster.decisions().await.len(), 21);
    assert!(!doctor(&cluster).await.contains("is NATS 2.10"));
    cluster.check_log().await;
}

#[tokio::test]
async fn an_upgraded_replica_stores_no_append_that_an_older_leader_has_refused() {
    let package = Package::of_nats_2_10().await;
    let mut cluster = Cluster::start_on_three_of(&package.program(), "").await;
    package.upgrade();
    restart_upgraded(&mut cluster, 0).await;
    cluster.server.kill().await;
    let bus = cluster.bus().await;
    let log = EventLog::open(&bus).await.unwrap();

    hand_log_to(&bus, "n1").await;
    let mut winners = Vec::new();
    until("five elections have been held", async || {
        let Ok(last) = log.last_sequence().await else { return false };
        let frames = ["a", "b", "c"].map(|server| format!("{server} after {last}"));
        let outcomes = join_all(frames.iter().map(|frame| log.append(last, frame.clone().into()))).await;
        let won: Vec<_> = outcomes.iter().zip(frames).filter(|(outcome, _)| outcome.is_ok()).collect();
        assert!(won.len() <= 1, "{outcomes:?}");
        if let Some((_, frame)) = won.into_iter().next() {
            assert!(log.append(last, "late".into()).await.is_err());
            winners.push((last + 1, frame));
        }
        winners.len() == 5
    })
    .await;

    hand_log_to(&bus, "n0").await;
    for (sequence, frame) in winners {
        let stored = eventually("it is read", async || log.entry(sequence).await.ok()?).await;
        assert_eq!(stored.bytes, frame, "at sequence {sequence}");
    }
}
