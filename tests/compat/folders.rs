//! The data folders of an agent, an executor and `init`, opened by the real programs.

use std::fs::{self, File};
use std::path::Path;

use futures::StreamExt;
use sandfleet_events::Encoding;
use sandfleet_guest_protocol::tail::Tail;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{assert_keeps, copy_folder, read_json, sets, write_json};
use crate::harness::{Cluster, Home, eventually, outcome, sandbox_folders, sandfleet, soon};

async fn next_message(messages: &mut async_nats::Subscriber) -> Value {
    let message = soon("a message comes", messages.next()).await.unwrap().payload;
    Encoding::of(&message).decode(&message).unwrap()
}

/// What an agent that starts on a copy of `folder` says, to a test that stands for the leader of `log`.
///
/// No process can be committed, so a `sleep` and a lock stand for each guest that has no outcome yet.
pub async fn told_by_agent(folder: &Path, log: &Value) -> Value {
    let mut cluster = Cluster::start("").await;
    cluster.server.kill().await;
    let data = cluster.agent_folder("w1");
    copy_folder(folder, &data);
    let (mut guests, mut ended, mut outputs) = (Vec::new(), Vec::new(), json!({}));
    for sandbox in sandbox_folders(&data) {
        let uid = sandbox.file_name().unwrap().to_str().unwrap().to_owned();
        let output = Tail::read(&File::open(sandbox.join("output")).unwrap()).unwrap();
        outputs[&uid] = String::from_utf8(output.bytes).unwrap().into();
        let outcome = File::open(sandbox.join("outcome")).unwrap();
        if outcome.metadata().unwrap().len() > 0 {
            ended.push(uid);
            continue;
        }
        let guest = Command::new("sleep").arg("600").kill_on_drop(true).spawn().unwrap();
        write_json(sandbox.join("bwrap.json"), &json!({"child-pid": guest.id()}));
        outcome.lock().unwrap();
        guests.push((guest, outcome));
    }

    let bus = cluster.bus().await;
    let mut heartbeats = bus.nats.subscribe(bus.subjects.heartbeats("w1")).await.unwrap();
    let mut reports = bus.nats.subscribe(bus.subjects.reports("w1")).await.unwrap();
    bus.nats.flush().await.unwrap();
    let _agent = cluster.start_agent("w1", "--driver bubblewrap --cpu-millis 16000 --memory-mib 16000");
    let heartbeat = next_message(&mut heartbeats).await;
    let order = json!({"kind": "roster", "nonce": "0000000000000001", "expected": ended});
    let orders = json!({"instance": heartbeat["instance"], "log": log, "orders": [order]});
    let mut exits = json!({});
    // A sandbox is on the roster only once the agent has put its lease in force.
    let mut roster = eventually("each living sandbox is on the roster", async || {
        bus.nats.publish(bus.subjects.orders("w1"), orders.to_string().into()).await.unwrap();
        loop {
            let message = next_message(&mut reports).await;
            for exit in
                message["reports"].as_array().unwrap().iter().filter(|report| report["state"] == "exited")
            {
                exits[exit["id"].as_str().unwrap()] = exit.clone();
            }
            if let Some(roster) = message["roster"]["sandboxes"].as_array() {
                return (roster.len() == guests.len()).then(|| roster.clone());
            }
        }
    })
    .await;
    roster.sort_by_key(|entry| entry["id"].to_string());
    json!({
        "log": log, "instance": heartbeat["instance"], "epoch": heartbeat["epoch"],
        "roster": roster, "exits": exits, "outputs": outputs,
        "tokens": read_json(data.join("identity.json"))["tokens"],
    })
}

#[tokio::test]
async fn each_agents_folder_keeps_its_identity_its_sandboxes_and_their_exits() {
    for set in sets() {
        let expected = read_json(set.join("expected/agent.json"));
        assert_keeps(&set, &expected, &told_by_agent(&set.join("agent"), &expected["log"]).await);
    }
}

/// The first inventory of an executor that starts on a copy of `folder`.
pub async fn told_by_executor(folder: &Path) -> Value {
    let cluster = Cluster::start("").await;
    copy_folder(folder, &cluster.home.path().join("executor"));
    let bus = cluster.bus().await;
    let mut inventories = bus.nats.subscribe(bus.subjects.machines("default")).await.unwrap();
    bus.nats.flush().await.unwrap();
    let _executor = cluster.start_executor("--driver simulated");
    next_message(&mut inventories).await
}

#[tokio::test]
async fn each_executors_folder_keeps_its_machines() {
    for set in sets() {
        let told = told_by_executor(&set.join("executor")).await;
        assert_keeps(&set, &read_json(set.join("expected/executor.json")), &told);
    }
}

#[tokio::test]
async fn each_folder_of_init_keeps_its_hosts_and_secrets() {
    for set in sets() {
        let home = Home::new();
        let (folder, mut authority) = (home.path().join("init"), read_json(set.join("init/authority.json")));
        // No private key is committed.
        authority["key"] = rcgen::KeyPair::generate().unwrap().serialize_pem().into();
        write_json(folder.join("authority.json"), &authority);
        let (code, _, stderr) = outcome(sandfleet(home.path()).arg("init").arg(&folder)).await;
        assert_eq!(code, 0, "{stderr}");
        assert_keeps(&set, &authority, &read_json(folder.join("authority.json")));
        assert!(fs::read_dir(folder).unwrap().count() > 3, "each host has a folder");
    }
}
