//! Warm pools of real sandboxes, and what a living sandbox's status says of its limits.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use http_body_util::BodyExt;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Http, assert_has, assert_says, cgroups_of, eventually, guest_pid, is_alive, json_of, signal,
    until,
};

const QUICK_BEATS: &str = "[heartbeats]\ninterval = '200ms'\n";

fn prepared_folders(cluster: &Cluster) -> Vec<PathBuf> {
    let folders = fs::read_dir(cluster.agent_folder("w1").join("blanks")).into_iter().flatten();
    folders.map(|entry| entry.unwrap().path()).collect()
}

/// The pids of the waiting guests, once the plan has `count` ready and none of them is among `gone`.
async fn until_ready(cluster: &Cluster, count: usize, gone: &BTreeSet<u32>) -> BTreeSet<u32> {
    let pid_of = |folder: &PathBuf| fs::read_to_string(folder.join("pid")).ok()?.trim().parse().ok();
    eventually(&format!("{count} are warm"), async || {
        let pids: BTreeSet<u32> = prepared_folders(cluster).iter().map(pid_of).collect::<Option<_>>()?;
        let is_full = pids.len() == count && pids.is_disjoint(gone);
        // A heartbeat from before they were replaced may have made the plan.
        let is_known = cluster.http.get("pools/default/plan").await.1["warm"][0]["ready"] == count;
        let gauge = format!("sandfleet_agent_warm_sandboxes{{region=\"local\"}} {count}\n");
        (is_full && is_known && agent_metrics(cluster).await.contains(&gauge)).then_some(pids)
    })
    .await
}

async fn text_of(http: &Http, path: &str) -> String {
    let Some(answer) = http.send("GET", path, &[], "").await else { return String::new() };
    String::from_utf8(answer.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

async fn agent_metrics(cluster: &Cluster) -> String {
    text_of(&Http::new(&format!("http://{}:7431", cluster.host), ""), "/metrics").await
}

/// Adds template `t`, which has one file and is kept warm twice.
async fn add_template(cluster: &Cluster, greeting: &str) {
    let root = cluster.home.path().join("root");
    fs::create_dir_all(&root).unwrap();
    fs::write(root.join("greeting"), greeting).unwrap();
    json_of(cluster.cli("template add t --warm 2 --image").arg(root)).await;
}

/// The pid of the new sandbox's guest.
async fn claim(cluster: &Cluster, body: Value, greeting: &str) -> u32 {
    let sandbox = cluster.http.claim(body).await;
    let path = format!("sandboxes/{}/files?path=/greeting", sandbox["id"].as_str().unwrap());
    assert_eq!(text_of(&cluster.http, &path).await, greeting);
    guest_pid(&cluster.agent_folder("w1").join("sandboxes").join(sandbox["uid"].as_str().unwrap()))
}

#[tokio::test]
async fn each_warm_sandbox_is_given_out_once_and_none_outlasts_its_use() {
    assert!(rustix::process::geteuid().is_root(), "run as root to test runc");
    let cluster = Cluster::start(QUICK_BEATS).await;
    let (http, host) = (&cluster.http, &cluster.host);
    let options = format!("--driver runc --cpu-millis 3000 --memory-mib 8000 --metrics-listen {host}:7431");
    let mut agent = cluster.start_agent("w1", &options);
    add_template(&cluster, "one").await;
    let first = until_ready(&cluster, 2, &BTreeSet::new()).await;

    assert_eq!(http.post("sandboxes", json!({"template": "t", "priority": 0})).await.0, 400);
    let cold = claim(&cluster, json!({"template": "t", "memory_mib": 256}), "one").await;
    let same = claim(&cluster, json!({"template": "t"}), "one").await;
    let other_cpu = claim(&cluster, json!({"template": "t", "cpu_millis": 100}), "one").await;
    assert!(!first.contains(&cold));
    assert_eq!(BTreeSet::from([same, other_cpu]), first);
    let refilled = until_ready(&cluster, 2, &first).await;
    for (outcome, count) in [("hit", 2), ("miss", 1)] {
        assert_says(
            &agent_metrics(&cluster).await,
            &format!("warm=\"{outcome}\",region=\"local\"}} {count}\n"),
        );
    }

    let killed = *refilled.first().unwrap();
    signal(killed, Signal::KILL);
    let replaced = until_ready(&cluster, 2, &[killed].into()).await;
    add_template(&cluster, "two").await;
    let changed = until_ready(&cluster, 2, &replaced).await;
    assert!(changed.contains(&claim(&cluster, json!({"template": "t"}), "two").await));

    http.claim(json!({"id": "large", "cpu_millis": 1400})).await;
    until("they have given way", async || prepared_folders(&cluster).is_empty()).await;
    assert_eq!(http.delete("sandboxes?pool=default").await.1["released"], 5);
    let before_the_rise = until_ready(&cluster, 2, &changed).await;
    let mut worker = http.get("workers/w1").await.1;
    worker["epoch"] = json!(9);
    assert_eq!(http.put("workers/w1", worker).await.0, 200);
    let before_the_crash = until_ready(&cluster, 2, &before_the_rise).await;

    let mut cgroups: Vec<_> =
        prepared_folders(&cluster).iter().flat_map(|folder| cgroups_of(folder)).collect();
    agent.kill().await;
    until("they die with their agent", async || !before_the_crash.iter().any(|&pid| is_alive(pid))).await;
    agent.start_again();
    let last = until_ready(&cluster, 2, &before_the_crash).await;
    cgroups.extend(prepared_folders(&cluster).iter().flat_map(|folder| cgroups_of(folder)));
    http.post("workers/w1/drain", json!({})).await;
    http.until("workers/w1", json!({"status": {"state": "retired", "warm": 0}})).await;
    assert_eq!(prepared_folders(&cluster), [] as [PathBuf; 0]);
    assert!(!last.iter().any(|&pid| is_alive(pid)) && !cgroups.iter().any(|cgroup| cgroup.exists()));
    cluster.check_log().await;
}

#[tokio::test]
async fn a_status_names_the_limit_that_was_hit_and_a_plan_the_template_that_cannot_be_warm() {
    let cluster = Cluster::start(QUICK_BEATS).await;
    let http = &cluster.http;
    let mut agent = cluster.start_agent("w1", "--driver bubblewrap --drain-on-stop 1ms");
    http.claim(json!({"id": "origin", "memory_mib": 64})).await;
    assert_has(&http.post("sandboxes/origin/snapshot", json!({"name": "t"})).await.1, json!({"name": "t"}));

    http.shell("origin", "head -c 100M /dev/zero >/tmp/filler").await;
    let message = eventually("its status says why", async || {
        http.get("sandboxes/origin").await.1["status"]["message"].as_str().map(str::to_owned)
    });
    assert_says(&message.await, "disk");
    assert_eq!(http.get("sandboxes/origin").await.1["status"]["state"], "running");

    json_of(&mut cluster.cli("template set t --warm 1 --memory-mib 1")).await;
    until("the plan warns", async || {
        http.get("pools/default/plan").await.1["warnings"].to_string().contains("fail to start on worker w1")
    })
    .await;
    json_of(&mut cluster.cli("template set t --memory-mib 64")).await;
    http.until("pools/default/plan", json!({"warnings": []})).await;
    until("one is warm", async || http.get("pools/default/plan").await.1["warm"][0]["ready"] == 1).await;

    agent.signal(Signal::TERM);
    assert_eq!((agent.exit_code().await, prepared_folders(&cluster)), (Some(0), vec![]));
}
