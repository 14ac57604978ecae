//! The real agent: restarts, deadlines, and what it leaves behind.

use std::path::{Path, PathBuf};

use futures::StreamExt;
use rustix::process::Signal;
use sandfleet_bus::internal::Bus;
use sandfleet_events::Encoding;
use sandfleet_events::agent::{Order, Orders, Reports};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, assert_has, assert_says, cgroups_of, eventually, guest_pid, is_alive, outcome, processes_with,
    sandbox_folders, signal, soon, until,
};

const BRISK: &str = "[heartbeats]\ninterval = '100ms'\nnot_ready_after = '1m'";

fn folder(cluster: &Cluster, sandbox: &Value) -> PathBuf {
    cluster.agent_folder("w1").join("sandboxes").join(sandbox["uid"].as_str().unwrap())
}

async fn kill_guest(folder: &Path) {
    let guest = guest_pid(folder);
    signal(guest, Signal::KILL);
    until("the guest is gone", async || !is_alive(guest)).await;
}

#[tokio::test]
async fn a_killed_agent_adopts_the_sandboxes_that_live_and_reports_those_that_do_not() {
    let cluster = Cluster::start(BRISK).await;
    let (http, mut agent) = (&cluster.http, cluster.real_worker().await);
    http.claim(json!({"id": "lives"})).await;
    http.shell("lives", "echo kept > note").await;
    let dies = http.claim(json!({"id": "dies"})).await;
    let marker = format!("600.{}", rand::random::<u32>());
    let exits = http.claim(json!({"id": "exits", "command": ["sleep", marker]})).await;
    until("the command runs", async || !processes_with(&marker).is_empty()).await;

    agent.kill().await;
    kill_guest(&folder(&cluster, &dies)).await;
    signal(processes_with(&marker)[0], Signal::TERM);
    until("the command's sandbox ends", async || !is_alive(guest_pid(&folder(&cluster, &exits)))).await;
    agent.start_again();

    http.until("sandboxes/dies", json!({"status": {"state": "crashed", "reason": "vanished"}})).await;
    http.until("sandboxes/exits", json!({"status": {"reason": "exited", "exit_code": 143}})).await;
    assert_eq!(http.shell("lives", "cat note").await["stdout"], "kept\n");
    assert_has(
        &http.post("sandboxes/lives/renew?timeout=60s", json!({})).await.1,
        json!({"status": {"confirmed": true, "epoch": 1}}),
    );
    http.delete("sandboxes/lives").await;
    cluster.until_worker_is_clean().await;
    assert_eq!(http.history("type=WorkerEpochRaised").await, [Value::Null; 0]);
    cluster.check_log().await;
}

#[tokio::test]
async fn a_start_that_is_repeated_after_a_restart_runs_nothing() {
    let cluster = Cluster::start(BRISK).await;
    let (http, bus, mut agent) = (&cluster.http, cluster.bus().await, cluster.real_worker().await);
    http.claim(json!({"id": "keeps-the-epoch"})).await;
    // It ends by itself, since a `stop` that is repeated would tell the next agent of it.
    let start = overhear_start(&cluster, &bus, json!({"id": "once", "command": ["true"]})).await;
    http.until("sandboxes/once", json!({"status": {"exit_code": 0}})).await;
    agent.kill().await;
    agent.start_again();
    let renewed = http.post("sandboxes/keeps-the-epoch/renew?timeout=60s", json!({})).await.1;
    assert_has(&renewed, json!({"status": {"confirmed": true, "epoch": 1}}));

    assert_has(&answer_to(&bus, &start, "once").await, json!({"state": "exited", "exit_code": 0}));
    assert_eq!(agent.log().matches("a sandbox has started").count(), 2, "{}", agent.log());
}

#[tokio::test]
async fn a_start_with_a_word_from_a_later_release_is_reported_as_failed() {
    let cluster = Cluster::start(BRISK).await;
    let (bus, _agent) = (cluster.bus().await, cluster.real_worker().await);
    let mut message = overhear_start(&cluster, &bus, json!({"id": "known", "command": ["true"]})).await;
    let start =
        message["orders"].as_array_mut().unwrap().iter_mut().find(|order| order["id"] == "known").unwrap();
    (start["id"], start["uid"], start["spec"]["network"]) =
        ("later".into(), "00000000000000aa".into(), "inbound".into());
    let answer = answer_to(&bus, &message, "later").await;
    assert_has(&answer, json!({"state": "failed"}));
    assert!(answer["message"].as_str().unwrap().contains("upgrade this worker's agent"), "{answer}");
}

/// The message in which w1 is told to start this claim.
async fn overhear_start(cluster: &Cluster, bus: &Bus, claim: Value) -> Value {
    let mut messages = bus.nats.subscribe(bus.subjects.orders("w1")).await.unwrap();
    bus.jetstream().query_account().await.unwrap();
    cluster.http.post("sandboxes?wait=placed", claim.clone()).await;
    let is_wanted =
        |order: &Order| matches!(order, Order::Start { target, .. } if claim["id"] == target.id.as_str());
    loop {
        let message = soon("the start", messages.next()).await.unwrap();
        let message: Orders = Encoding::MessagePack.decode(&message.payload).unwrap();
        if message.orders.iter().any(is_wanted) {
            return json!(message);
        }
    }
}

/// What w1 next reports of sandbox `id`, once it has been sent `orders`.
async fn answer_to(bus: &Bus, orders: &Value, id: &str) -> Value {
    let mut messages = bus.nats.subscribe(bus.subjects.reports("w1")).await.unwrap();
    bus.nats.publish(bus.subjects.orders("w1"), orders.to_string().into()).await.unwrap();
    loop {
        let message = soon("the answer", messages.next()).await.unwrap();
        let Reports { reports, .. } = Encoding::MessagePack.decode(&message.payload).unwrap();
        if let Some(report) = reports.iter().find(|report| report.id.as_str() == id) {
            return json!(report);
        }
    }
}

#[tokio::test]
async fn an_agent_that_drains_on_stop_takes_nothing_new_and_waits_for_what_runs() {
    let cluster = Cluster::start(BRISK).await;
    let (http, mut agent) =
        (&cluster.http, cluster.start_agent("w1", "--driver bubblewrap --drain-on-stop 1h"));
    let draining = json!({"status": {"labels": {"sandfleet/draining": "true"}}});
    http.claim(json!({"id": "early"})).await;

    agent.signal(Signal::TERM);
    http.until("workers/w1", draining.clone()).await;
    let (_, late) = http.post("sandboxes?wait=placed&timeout=200ms", json!({"id": "late"})).await;
    assert_has(&late, json!({"status": {"state": "pending"}}));
    assert_eq!(http.shell("early", "echo still here").await["stdout"], "still here\n");
    http.delete("sandboxes/early").await;
    assert_eq!(agent.exit_code().await, Some(0));

    agent.start_again();
    http.until("sandboxes/late", json!({"status": {"state": "running", "worker": "w1"}})).await;
    agent.signal(Signal::TERM);
    http.until("workers/w1", draining).await;
    agent.signal(Signal::TERM);
    assert_eq!(agent.exit_code().await, Some(0));
    assert!(is_alive(guest_pid(&folder(&cluster, &late))), "a second signal ends no sandbox");
    cluster.check_log().await;
}

#[tokio::test]
async fn a_sandbox_that_outlasts_its_agents_drain_is_ended_and_told_why() {
    let cluster = Cluster::start(BRISK).await;
    let (http, mut agent) =
        (&cluster.http, cluster.start_agent("w1", "--driver bubblewrap --drain-on-stop 100ms"));
    let guest = guest_pid(&folder(&cluster, &http.claim(json!({"id": "long"})).await));
    agent.signal(Signal::TERM);
    assert_eq!((agent.exit_code().await, is_alive(guest)), (Some(0), false));
    http.until("sandboxes/long", json!({"status": {"state": "crashed"}})).await;
    assert_says(&http.get("sandboxes/long").await.1["status"]["message"].to_string(), "--drain-on-stop");
}

#[tokio::test]
async fn an_agent_whose_sandboxes_died_with_it_raises_its_epoch() {
    let cluster = Cluster::start("").await;
    let (http, mut agent) = (&cluster.http, cluster.real_worker().await);
    let sandbox = http.claim(json!({"id": "a"})).await;
    agent.kill().await;
    kill_guest(&folder(&cluster, &sandbox)).await;
    agent.start_again();
    http.until("workers/w1", json!({"epoch": 2, "status": {"observed_epoch": 2, "sandboxes": 0}})).await;
    assert_has(
        &http.get("sandboxes/a").await.1,
        json!({"status": {"state": "crashed", "reason": "worker_restarted"}}),
    );
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn with_the_control_plane_down_a_sandbox_is_kept_only_for_max_outage_and_a_renewal_still_holds() {
    for is_agent_down_too in [false, true] {
        let mut cluster = Cluster::start(&format!("[leases]\nmax_outage = '1s'\n{BRISK}")).await;
        let (http, mut agent) = (cluster.http.clone(), cluster.real_worker().await);
        let renewed = http.claim(json!({"id": "renewed", "ttl_seconds": 6})).await;
        assert_eq!(http.post("sandboxes/renewed/renew", json!({"ttl_seconds": 600})).await.0, 200);
        let lapses = http.claim(json!({"id": "lapses", "ttl_seconds": 7})).await;
        let [renewed, lapses] = [renewed, lapses].map(|sandbox| guest_pid(&folder(&cluster, &sandbox)));
        cluster.server.kill().await;
        cluster.nats.kill().await;
        if is_agent_down_too {
            agent.kill().await;
        }
        until("the lease ends", async || !is_alive(lapses)).await;
        assert!(is_alive(renewed));

        cluster.nats.start_again();
        cluster.server.start_again();
        if is_agent_down_too {
            agent.start_again();
        }
        http.until_leading().await;
        http.until("sandboxes/lapses", json!({"status": {"reason": "expired"}})).await;
        assert_has(&http.delete("sandboxes/renewed").await.1, json!({"status": {"reason": "released"}}));
        cluster.until_worker_is_clean().await;
        cluster.check_log().await;
    }
}

#[tokio::test]
async fn an_exit_while_the_server_is_down_keeps_its_code() {
    let mut cluster = Cluster::start(BRISK).await;
    let (http, _agent) = (cluster.http.clone(), cluster.real_worker().await);
    let marker = format!("600.{}", rand::random::<u32>());
    http.claim(json!({"id": "a", "command": ["sleep", marker]})).await;
    until("the command runs", async || !processes_with(&marker).is_empty()).await;
    cluster.server.kill().await;
    signal(processes_with(&marker)[0], Signal::HUP);
    cluster.until_worker_is_clean().await;
    cluster.server.start_again();
    http.until("sandboxes/a", json!({"status": {"reason": "exited", "exit_code": 129}})).await;
    cluster.check_log().await;
}

#[tokio::test]
async fn no_way_of_ending_leaves_a_process_mount_cgroup_or_folder() {
    let cluster = Cluster::start(BRISK).await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    for way in ["released", "expired", "drained", "worker_restarted", "worker_deleted"] {
        let marker = format!("600.{}", rand::random::<u32>());
        let sandbox = http.claim(json!({"id": way})).await;
        http.shell(way, &format!("trap '' TERM HUP; setsid sleep {marker} & sleep {marker} &")).await;
        until("both run", async || processes_with(&format!("sleep\0{marker}")).len() == 2).await;
        let (uid, guest) = (sandbox["uid"].as_str().unwrap(), guest_pid(&folder(&cluster, &sandbox)));
        let cgroups = cgroups_of(&folder(&cluster, &sandbox));
        assert!(cgroups.iter().all(|cgroup| cgroup.exists()));
        match way {
            "released" => assert_eq!(outcome(&mut cluster.cli("sandbox release released")).await.0, 0),
            "expired" => drop(http.post("sandboxes/expired/renew", json!({"ttl_seconds": 1})).await),
            "drained" => {
                assert_says(
                    &outcome(&mut cluster.cli("worker drain w1 --deadline 0s --wait")).await.1,
                    "retired",
                );
                assert_says(&outcome(&mut cluster.cli("worker uncordon w1")).await.1, "active");
            }
            "worker_restarted" => {
                assert_eq!(outcome(&mut cluster.cli("worker update w1 --epoch 9")).await.0, 0)
            }
            _ => assert_says(&outcome(&mut cluster.cli("worker delete w1")).await.1, "deleted"),
        }
        http.until(&format!("sandboxes/{way}"), json!({"status": {"reason": way}})).await;
        cluster.until_worker_is_clean().await;
        assert!(processes_with(&marker).is_empty() && !is_alive(guest), "{way}");
        assert!(!cgroups.iter().any(|cgroup| cgroup.exists()), "{way}");
        assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(uid), "{way}");
    }
    http.until("workers/w1", json!({"epoch": 9, "status": {"ready": true}})).await;
    cluster.check_log().await;
}

#[tokio::test]
async fn a_sandbox_that_the_server_has_forgotten_is_recorded_and_stopped() {
    let cluster = Cluster::start(BRISK).await;
    let (http, mut agent) = (&cluster.http, cluster.real_worker().await);
    http.claim(json!({"id": "a"})).await;
    agent.kill().await;
    http.delete("workers/w1").await;
    assert_eq!(sandbox_folders(&cluster.agent_folder("w1")).len(), 1);
    agent.start_again();
    assert_has(
        &http.feed("from=0&type=WorkerStrayFound", &[]).await.next().await.unwrap(),
        json!({"stray": {"id": "a"}}),
    );
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn an_agent_that_meets_another_log_stops_nothing() {
    let mut cluster = Cluster::start(BRISK).await;
    let (http, _agent) = (cluster.http.clone(), cluster.real_worker().await);
    let guest = guest_pid(&folder(&cluster, &http.claim(json!({"ttl_seconds": 120})).await));
    cluster.nats.kill().await;
    std::fs::remove_dir_all(cluster.home.path().join("store/jetstream")).unwrap();
    cluster.nats.start_again();
    cluster.server.until_it_says("NATS has lost data").await;
    cluster.server.kill().await;
    cluster.server.start_again();
    http.until("workers/w1", json!({"status": {"capacity": {"cpu_millis": 15_500}}})).await;
    assert!(is_alive(guest) && http.history("type=WorkerStrayFound").await.is_empty());
    signal(guest, Signal::KILL);
    http.until("workers/w1", json!({"status": {"capacity": {"cpu_millis": 16_000}}})).await;
}

#[tokio::test]
async fn a_second_agent_under_a_live_id_is_told_so_and_starts_nothing() {
    let cluster = Cluster::start(BRISK).await;
    let _agent = cluster.real_worker().await;
    let mut command = cluster.cli("agent --id w1 --driver bubblewrap --data");
    command.arg(cluster.agent_folder("second"));
    let second = crate::harness::Process::start(command, cluster.home.path().join("second.log"));
    second.until_it_says("give each agent its own id").await;
    cluster.http.claim(json!({"id": "a"})).await;
    assert_eq!(cluster.http.shell("a", "true").await["exit_code"], 0);
    assert!(sandbox_folders(&cluster.agent_folder("second")).is_empty());
    cluster.http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn an_agent_that_cannot_isolate_refuses_to_run() {
    let cluster = Cluster::start("").await;
    let (code, _, said) = outcome(cluster.cli("agent --id w1").env("PATH", "/nonexistent")).await;
    assert_eq!((code, cluster.http.list("workers?").await.len()), (1, 0));
    assert_says(&said, "install the bubblewrap package");
}

#[tokio::test]
async fn the_last_sandbox_keeps_its_exit_code_though_the_agent_returns_in_a_new_epoch() {
    let cluster = Cluster::start("").await;
    let (http, mut agent) = (&cluster.http, cluster.real_worker().await);
    let marker = format!("600.{}", rand::random::<u32>());
    let sandbox =
        http.claim(json!({"id": "a", "command": ["sh", "-c", format!("sleep {marker}; exit 255")]})).await;
    let sleeper =
        eventually("the command runs", async || processes_with(&format!("sleep\0{marker}")).pop()).await;
    agent.kill().await;
    signal(sleeper, Signal::TERM);
    until("the sandbox ends", async || !is_alive(guest_pid(&folder(&cluster, &sandbox)))).await;
    agent.start_again();
    http.until("workers/w1", json!({"status": {"observed_epoch": 2}})).await;
    assert_has(&http.get("sandboxes/a").await.1, json!({"status": {"reason": "exited", "exit_code": 255}}));
    cluster.check_log().await;
}
