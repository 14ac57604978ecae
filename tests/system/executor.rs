//! The executor with both providers, on real agents.

use std::fs;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Process, QUICK_POOL, SMALL_GROUP, assert_says, eventually, outcome, processes_with, repository,
    until,
};

fn agents(cluster: &Cluster) -> Vec<u32> {
    processes_with(&format!("--data\0{}/executor/machines", cluster.home.path().display()))
}

/// Ten sandboxes, which need five machines.
async fn burst(cluster: &Cluster) {
    let claims = (0..10).map(|number| {
        cluster
            .http
            .post("sandboxes?wait=none", json!({"id": format!("s{number}"), "command": ["sleep", "600"]}))
    });
    assert!(join_all(claims).await.iter().all(|(status, _)| *status == 201));
}

async fn until_all_run(cluster: &Cluster) {
    until("all run", async || cluster.http.list("sandboxes?state=running").await.len() == 10).await;
}

async fn until_all_is_gone(cluster: &Cluster) {
    cluster.http.until("pools/default/plan", json!({"desired": 0, "machines": []})).await;
    assert_eq!((agents(cluster), cluster.http.list("workers?").await), (vec![], vec![]));
    let ended = cluster.http.list("sandboxes?state=ended,crashed").await;
    assert_eq!(ended.iter().filter(|sandbox| sandbox["status"]["reason"] == "released").count(), 10);
    cluster.check_log().await;
}

/// The log has an event of this type.
async fn until_logged(cluster: &Cluster, kind: &str) {
    cluster.http.feed(&format!("from=0&type={kind}"), &[]).await.next().await.unwrap();
}

async fn kill_both(cluster: &mut Cluster, executor: &mut Process) {
    executor.kill().await;
    cluster.server.kill().await;
    executor.start_again();
    cluster.server.start_again();
    cluster.http.until_leading().await;
}

#[tokio::test]
async fn a_pool_grows_to_five_real_agents_and_back_though_server_and_executor_are_killed_at_every_step() {
    for way in ["", "--http"] {
        let mut cluster = Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
        let mut executor = cluster.start_executor(way);
        burst(&cluster).await;
        for step in ["PoolScaledOut", "WorkerRegistered", "SandboxStarted"] {
            until_logged(&cluster, step).await;
            kill_both(&mut cluster, &mut executor).await;
        }
        until_all_run(&cluster).await;
        assert_eq!(
            (agents(&cluster).len(), cluster.http.history("type=WorkerRegistered").await.len()),
            (5, 5)
        );
        assert_eq!(cluster.http.shell("s9", "echo alive").await["stdout"], "alive\n");

        cluster.http.delete("sandboxes?pool=default").await;
        for step in ["WorkerCordoned", "PoolScaledIn", "PoolMachineGone"] {
            until_logged(&cluster, step).await;
            kill_both(&mut cluster, &mut executor).await;
        }
        until_all_is_gone(&cluster).await;

        let logged = cluster.http.history("type=PoolScaledOut,WorkerCordoned,PoolScaledIn").await;
        let index =
            |(_, decision): &(String, Value)| decision["id"].as_str().unwrap()[17..].parse::<u64>().unwrap();
        until("every decision is in the stream", async || {
            let published: Vec<_> = cluster.decisions().await.iter().map(index).collect();
            logged.iter().all(|event| published.contains(&event["index"].as_u64().unwrap()))
        })
        .await;
    }
}

#[tokio::test]
async fn a_roll_replaces_a_real_machine_once_its_sandbox_has_ended() {
    let cluster =
        Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}").replace("min_machines = 0", "min_machines = 1"))
            .await;
    let _executor = cluster.start_executor("");
    let old = cluster.http.claim(json!({"id": "a"})).await["status"]["worker"].as_str().unwrap().to_owned();
    let mut roll =
        Process::start(cluster.cli("pool roll default --wait"), cluster.home.path().join("roll.log"));
    cluster.http.until(&format!("workers/{old}"), json!({"status": {"cordoned_by": "planner"}})).await;
    assert_ne!(cluster.http.claim(json!({})).await["status"]["worker"], old);
    assert_eq!(cluster.http.shell("a", "echo alive").await["stdout"], "alive\n");
    cluster.http.delete("sandboxes/a").await;
    assert_eq!((roll.exit_code().await, agents(&cluster).len()), (Some(0), 1));
}

/// A cloud that keeps a file for each machine, and notes each call. Group `scarce` fails, and
/// `scarcer` says that it is sold out.
/// Its list fails until the folder `cloud` is made.
fn start_command_executor(cluster: &Cluster, way: &str) -> Process {
    let home = cluster.home.path();
    let programs = r#"
        create = ["sh", "-c", 'echo "create $*" >>calls; [ "$2" != scarcer ] || { echo "error: NO_STOCK of $2" >&2; exit 1; }; [ "$2" != scarce ] && echo "$1 $2 UP" >"cloud/$1"', "-", "{id}", "{group}", "{labels}"]
        delete = ["sh", "-c", 'echo "delete $1" >>calls; rm -f "cloud/$1"', "-", "{id}"]
        list = ["find", "cloud", "-type", "f", "-exec", "cat", "{}", "+"]
        sold_out = ["NO_STOCK"]
        states = {UP = "running"}"#;
    fs::write(home.join("programs.toml"), programs).unwrap();
    let mut command =
        cluster.cli(&format!("executor --provider command --interval 200ms --config programs.toml {way}"));
    command.current_dir(home);
    Process::start(command, home.join("executor.log"))
}

fn calls(cluster: &Cluster) -> Vec<String> {
    fs::read_to_string(cluster.home.path().join("calls"))
        .unwrap_or_default()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[tokio::test]
async fn a_failing_group_is_retried_a_sold_out_one_is_not_both_are_passed_over_and_a_label_is_never_run() {
    let groups = "labels = {note = '$(touch hacked); x'}\n[pools.default.groups.scarce]\ncpu_millis = 1000\nmemory_mib = 1024\npriority = 1\n\
                  [pools.default.groups.scarcer]\ncpu_millis = 1000\nmemory_mib = 1024\npriority = 2";
    let cluster =
        Cluster::start(&format!("{QUICK_POOL}expanders = ['priority']\n{SMALL_GROUP}{groups}")).await;
    fs::create_dir(cluster.home.path().join("cloud")).unwrap();
    let _executor = start_command_executor(&cluster, "--http");
    cluster.http.post("sandboxes?wait=none", json!({})).await;
    let last =
        eventually("it creates", async || calls(&cluster).into_iter().find(|call| call.contains(" small ")))
            .await;
    assert!(last.ends_with(" small note=$(touch hacked); x") && !cluster.home.path().join("hacked").exists());
    assert_eq!(calls(&cluster).iter().filter(|call| call.contains(" scarce ")).count(), 4);
    assert_eq!(calls(&cluster).iter().filter(|call| call.contains(" scarcer ")).count(), 1);
    let plan = outcome(&mut cluster.cli("pool plan")).await.1;
    assert_says(&plan, "group scarce is not tried before");
    assert_says(&plan, "sold out: error: NO_STOCK of scarcer");
}

#[tokio::test]
async fn an_executor_that_was_held_up_does_not_act_on_what_has_been_overtaken() {
    for way in ["", "--http"] {
        let cluster = Cluster::start(&format!("{QUICK_POOL}boot_timeout = '2s'\n{SMALL_GROUP}")).await;
        let _executor = start_command_executor(&cluster, way);
        cluster.http.post("sandboxes?wait=none", json!({"id": "a"})).await;
        until_logged(&cluster, "PoolScaledIn").await;
        cluster.http.delete("sandboxes/a").await;
        let count = async |kind: &str| {
            cluster.decisions().await.iter().filter(|(subject, _)| subject.ends_with(kind)).count()
        };
        until("all has timed out", async || {
            count("scale_in").await > 0 && count("scale_in").await == count("scale_out").await
        })
        .await;

        fs::create_dir(cluster.home.path().join("cloud")).unwrap();
        cluster.http.until("pools/default/plan", json!({"machines": []})).await;
        cluster.http.raw("PUT", "pools/default", r#"{"boot_timeout": "5m", "min_machines": 1}"#).await;
        let wanted = eventually("it is asked for", async || {
            cluster.http.get("pools/default/plan").await.1["machines"][0]["id"].as_str().map(str::to_owned)
        })
        .await;
        until("it creates", async || !calls(&cluster).is_empty()).await;
        assert_eq!(calls(&cluster), [format!("create {wanted} small ")]);
    }
}

#[tokio::test]
async fn the_shipped_example_is_accepted_and_a_list_that_fails_reports_nothing() {
    let cluster = Cluster::start(SMALL_GROUP).await;
    let mut command = cluster.cli("executor --provider command --config");
    command.arg(repository().join("examples/gcloud-executor.toml")).env("PATH", cluster.home.path());
    let executor = Process::start(command, cluster.home.path().join("executor.log"));
    executor.until_it_says("cannot list the machines").await;
    assert_eq!(cluster.http.get("pools/default/plan").await.1["inventory_at"], Value::Null);
}
