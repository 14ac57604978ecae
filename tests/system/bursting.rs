//! Sandboxes that use more CPU than they are promised, and E2B's calls that need more machines than there are.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Cluster, Http, QUICK_POOL, assert_has, assert_says, cgroups_of, json_of, until};

/// What the kernel has been told to promise the sandbox and to allow it, in thousandths of a CPU.
fn cpu_of(cluster: &Cluster, sandbox: &Value) -> [u64; 2] {
    let cgroups =
        cgroups_of(&cluster.agent_folder("w1").join("sandboxes").join(sandbox["uid"].as_str().unwrap()));
    let number = |file| {
        let text = cgroups.iter().find_map(|folder| fs::read_to_string(folder.join(file)).ok())?;
        text.split_whitespace().next()?.parse::<u64>().ok()
    };
    let promise = number("cpu.weight").map(|weight| weight * 5);
    let promise = promise.or(number("cpu.shares").map(|shares| shares * 500 / 1024));
    [promise.unwrap(), number("cpu.max").or(number("cpu.cfs_quota_us")).unwrap() / 100]
}

#[tokio::test]
async fn a_sandbox_keeps_its_promise_and_its_cap_when_it_is_warm_restored_copied_or_adopted() {
    let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
    let (http, mut agent) = (&cluster.http, cluster.worker_with("runc,bubblewrap").await);
    let plain = http.claim(json!({"cpu_millis": 1000})).await;
    assert_eq!(cpu_of(&cluster, &plain), [1000, 1000]);
    let create = "sandbox create --id a --cpu-millis 250 --cpu-max-millis 1500";
    let bursty = json_of(&mut cluster.cli(create)).await;
    assert_eq!(cpu_of(&cluster, &bursty), [250, 1500]);
    assert_has(&http.get("workers/w1").await.1, json!({"status": {"allocated": {"cpu_millis": 1250}}}));
    assert_eq!(http.post("sandboxes", json!({"id": "a", "cpu_millis": 250})).await.0, 409);

    assert_eq!(http.post("sandboxes/a/pause?wait=hibernated", json!({})).await.0, 200);
    assert_eq!(http.post("sandboxes/a/resume", json!({})).await.0, 200);
    assert_eq!(cpu_of(&cluster, &bursty), [250, 1500]);
    let (_, forks) = http.post("sandboxes/a/fork", json!({"memory": true})).await;
    assert_eq!(cpu_of(&cluster, &forks["items"][0]["sandbox"]), [250, 1500], "{forks}");
    agent.kill().await;
    agent.start_again();
    assert_eq!(http.shell("a", "echo adopted").await["stdout"], "adopted\n");
    assert_eq!(cpu_of(&cluster, &bursty), [250, 1500]);

    let (_, snapshot) = http.post("sandboxes/a/snapshot", json!({"name": "t"})).await;
    assert_has(&snapshot, json!({"settings": {"cpu_max_millis": 1500}}));
    json_of(&mut cluster.cli("template set t --driver any --cpu-max-millis 2000 --warm 1")).await;
    until("one is warm", async || http.get("pools/default/plan").await.1["warm"][0]["ready"] == 1).await;
    let from_template = json!({"id": "b", "template": "t"});
    assert_eq!(cpu_of(&cluster, &http.claim(from_template.clone()).await), [250, 2000]);
    json_of(&mut cluster.cli("template set t --cpu-max-millis 3000 --warm 0")).await;
    assert_eq!(http.post("sandboxes", from_template).await.0, 200);

    let through_e2b = async || {
        let (_, made) = http.post("/sandboxes", json!({"allow_internet_access": false})).await;
        cpu_of(&cluster, &json!({"uid": made["sandboxID"]}))
    };
    assert_eq!(through_e2b().await, [500, 1000]);

    // A tenant's limit refuses what a claim asks for, and lowers what it merely gets.
    assert_eq!(http.put("tenants/default", json!({"max_burst_factor": 1})).await.0 / 100, 2);
    let (status, refusal) = http.post("sandboxes", json!({"cpu_max_millis": 501})).await;
    assert!(status == 403 && refusal.to_string().contains("send 500 or less"), "{refusal}");
    assert_eq!(through_e2b().await, [500, 500]);
    http.put("tenants/default", json!({"max_burst_factor": 4})).await;
    assert_eq!(cpu_of(&cluster, &http.claim(json!({"template": "t"})).await), [250, 1000]);
    assert_eq!(http.post("sandboxes", json!({"template": "t", "cpu_max_millis": 100})).await.0, 400);
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}

async fn count(http: &Http, state: &str) -> usize {
    http.list(&format!("sandboxes?state={state}")).await.len()
}

#[tokio::test]
async fn a_fork_through_e2b_waits_for_a_slow_machine_and_a_create_that_none_is_coming_for_does_not() {
    let groups = "[pools.default.groups.usual]\ncpu_millis = 10000\nmemory_mib = 16000\n\
                  [pools.default.groups.sold-out]\ncpu_millis = 32000\nmemory_mib = 16000\nmax_machines = 0";
    let cluster = Cluster::start(&format!("{QUICK_POOL}{groups}")).await;
    let http = &cluster.http;
    let _agent = cluster.start_agent("w1", "--driver bubblewrap --cpu-millis 2000 --memory-mib 16000");
    http.until("workers/w1", json!({"status": {"ready": true}})).await;
    http.claim(json!({"id": "source"})).await;
    http.shell("source", "echo copied > note").await;

    // The first copies' timeout is shorter than their wait for the others.
    let forking = http.post("/sandboxes/source/fork", json!({"count": 20, "timeout": 12}));
    let booting = async {
        until("the other copies wait", async || count(http, "pending").await == 17).await;
        let (status, refusal) =
            http.post("/sandboxes", json!({"cpuCount": 20, "allow_internet_access": false})).await;
        assert_eq!(status, 503, "{refusal}");
        assert_says(&refusal.to_string(), "no worker could take");
        assert_eq!([count(http, "running").await, count(http, "pending").await], [4, 17]);
        cluster.start_executor("--driver bubblewrap")
    };
    let ((status, copies), _executor) = tokio::join!(forking, booting);
    let ids: Vec<_> = copies
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|it| it["sandbox"]["sandboxID"].as_str())
        .collect();
    assert_eq!((status, ids.len(), count(http, "running").await), (201, 20, 21), "{copies}");
    let newest = http.list("sandboxes?state=running").await.pop().unwrap();
    assert_ne!(newest["status"]["worker"], "w1");
    assert_eq!(http.shell(newest["id"].as_str().unwrap(), "cat note").await["stdout"], "copied\n");
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}
