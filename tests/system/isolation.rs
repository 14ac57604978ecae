//! What a program in a real sandbox can use and say. What differs by driver is in `drivers`.

use serde_json::json;

use crate::harness::{Cluster, assert_has, assert_says, until};

#[tokio::test]
async fn a_sandbox_that_takes_too_much_harms_only_itself() {
    let cluster = Cluster::start("").await;
    let (http, agent) = (&cluster.http, cluster.real_worker().await);
    http.claim(json!({"id": "a", "memory_mib": 64})).await;
    assert_says(
        http.shell("a", "cat /dev/zero > big; rm big").await["stderr"].as_str().unwrap(),
        "No space left",
    );

    let hog = ["python3", "-c", "import time; x = b'x' * (300 << 20); time.sleep(1)"];
    assert_eq!(http.post("sandboxes/a/exec", json!({"command": hog})).await.1["exit_code"], 137);
    assert_eq!(http.shell("a", "true").await["exit_code"], 0);
    http.claim(json!({"id": "hog", "memory_mib": 64, "command": hog})).await;
    let crashed =
        http.until("sandboxes/hog", json!({"status": {"state": "crashed", "reason": "out_of_memory"}})).await;
    assert_says(crashed["status"]["message"].as_str().unwrap(), "raise memory_mib");
    http.put("operator/scheduler/configuration", json!({"memory_oversubscription": true})).await;
    for (memory_max_mib, reason) in [(512, "exited"), (128, "out_of_memory")] {
        let id = format!("up-to-{memory_max_mib}");
        http.claim(json!({"id": id, "memory_mib": 64, "memory_max_mib": memory_max_mib, "command": hog}))
            .await;
        http.until(&format!("sandboxes/{id}"), json!({"status": {"reason": reason}})).await;
    }

    if http.get("workers/w1").await.1["status"]["labels"]["sandfleet/limits"] == "monitor" {
        assert!(std::env::var_os("CI").is_none(), "CI must run where the agent can make cgroups");
        assert_says(&agent.log(), "sandboxes get no CPU limit");
    } else {
        let busy = http.claim(json!({"cpu_millis": 1500})).await;
        let record = cluster
            .agent_folder("w1")
            .join(format!("sandboxes/{}/sandbox.json", busy["uid"].as_str().unwrap()));
        let cgroup =
            &serde_json::from_slice::<serde_json::Value>(&std::fs::read(record).unwrap()).unwrap()["cgroup"];
        let quota = match cgroup["v2"].as_str() {
            Some(folder) => format!("{folder}/cpu.max"),
            None => format!("{}/cpu.cfs_quota_us", cgroup["v1"]["cpu"].as_str().unwrap()),
        };
        assert!(std::fs::read_to_string(quota).unwrap().starts_with("150000"));
    }
    http.delete("sandboxes?pool=default").await;
    cluster.until_worker_is_clean().await;
    assert_has(&http.get("workers/w1").await.1, json!({"status": {"ready": true, "set_aside_until": null}}));
    cluster.check_log().await;
}

#[tokio::test]
async fn exec_takes_input_bounds_output_and_says_how_a_command_ended() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    http.claim(json!({"id": "a"})).await;
    let exec = async |body| http.post("sandboxes/a/exec", body).await.1;
    let input = "é\n".repeat(200_000);
    assert!(exec(json!({"command": ["cat"], "stdin": input})).await["stdout"] == input);
    assert_has(&exec(json!({"command": ["true"], "stdin": input})).await, json!({"exit_code": 0}));
    assert_has(&exec(json!({"command": ["echo", "$HOME;", "*"]})).await, json!({"stdout": "$HOME; *\n"}));
    assert_has(
        &http.shell("a", "echo e >&2; printf '\\377'; exit 3").await,
        json!({"exit_code": 3, "stderr": "e\n", "stdout": "\u{fffd}"}),
    );
    let through_a_helper = json!({"command": ["bash", "-c", "exec > >(sleep 0.05; cat); echo hello"]});
    until("a helper's output is kept", async || exec(through_a_helper.clone()).await["stdout"] == "hello\n")
        .await;
    let flood = http.shell("a", "yes | head -c 3000000").await;
    assert_eq!((flood["stdout"].as_str().unwrap().len(), &flood["truncated"]), (1 << 20, &json!(true)));
    assert_has(
        &exec(json!({"command": ["sleep", "600"], "timeout_seconds": 1})).await,
        json!({"exit_code": 124, "timed_out": true}),
    );
    assert_has(&exec(json!({"command": ["nothing"]})).await, json!({"exit_code": 127, "timed_out": false}));
    assert_has(&exec(json!({"command": ["/usr"]})).await, json!({"exit_code": 126}));

    let releasing = async {
        http.shell("a", "until [ -e began ]; do sleep 0.02; done").await;
        http.delete("sandboxes/a").await
    };
    let (cut_short, _) =
        tokio::join!(exec(json!({"command": ["sh", "-c", "touch began; sleep 600"]})), releasing);
    assert_has(&cut_short, json!({"error": {"code": "conflict"}}));
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn a_main_command_ends_its_sandbox_and_its_output_outlasts_it() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    http.claim(json!({"id": "a", "command": ["sh", "-c", "seq 49998; echo 49999 >&2; echo 50000; exit 7"]}))
        .await;
    http.until("sandboxes/a", json!({"status": {"state": "ended", "reason": "exited", "exit_code": 7}}))
        .await;
    let logs = http.get("sandboxes/a/logs").await.1;
    let output = logs["output"].as_str().unwrap();
    assert!(logs["truncated"] == true && output.len() == 64 << 10 && output.ends_with("49999\n50000\n"));

    for number in 0..4 {
        http.claim(json!({"id": format!("typo{number}"), "command": ["nothing"]})).await;
        let ended =
            http.until(&format!("sandboxes/typo{number}"), json!({"status": {"exit_code": 127}})).await;
        assert_says(ended["status"]["message"].as_str().unwrap(), "cannot run \"nothing\"");
    }
    assert_has(&http.get("workers/w1").await.1, json!({"status": {"set_aside_until": null}}));
    cluster.check_log().await;
}
