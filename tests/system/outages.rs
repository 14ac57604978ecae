//! What happens while an agent cannot be heard reaches the server afterwards.

use serde_json::json;

use crate::harness::{Cluster, sandbox_folders, until};

#[tokio::test]
async fn an_exit_that_nobody_heard_outlasts_a_restart_of_its_agent() {
    // With a neighbour the epoch stays, and the roster brings the exit. With none, the new epoch does.
    for neighbours in [1, 0] {
        let mut cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
        let mut agent = cluster.real_worker().await;
        let script = "until [ -e go ]; do sleep 0.02; done; sleep 2; exit 7";
        cluster.http.claim(json!({"id": "exits", "command": ["sh", "-c", script]})).await;
        for _ in 0..neighbours {
            cluster.http.claim(json!({})).await;
        }
        cluster.http.shell("exits", "touch go").await;
        cluster.server.kill().await;
        let folder = cluster.agent_folder("w1");
        until("the agent has noted the exit", async || folder.join("exits").exists()).await;
        assert_eq!(sandbox_folders(&folder).len(), neighbours);
        agent.kill().await;
        agent.start_again();
        cluster.server.start_again();
        cluster.http.until("sandboxes/exits", json!({"status": {"reason": "exited", "exit_code": 7}})).await;
    }
}

#[tokio::test]
async fn a_lease_that_runs_out_while_its_server_is_stopped_can_be_renewed_when_that_goes_on() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    cluster.http.claim(json!({"id": "a"})).await;
    assert_eq!(cluster.http.post("sandboxes/a/renew?timeout=60s", json!({"ttl_seconds": 4})).await.0, 200);
    cluster.server.signal(rustix::process::Signal::STOP);
    let lease = std::fs::File::open(sandbox_folders(&cluster.agent_folder("w1"))[0].join("lease")).unwrap();
    until("it is frozen", async || sandfleet_guest_protocol::lease::Lease::read(&lease).unwrap().is_frozen)
        .await;
    cluster.server.signal(rustix::process::Signal::CONT);
    until("its status says so", async || {
        cluster.http.get("sandboxes/a").await.1["status"]["message"].to_string().contains("is frozen")
    })
    .await;
    until("it is renewed", async || {
        let (status, answer) = cluster.http.post("sandboxes/a/renew?timeout=60s", json!({})).await;
        assert_ne!(status, 409, "{answer}");
        status == 200
    })
    .await;
    assert_eq!(cluster.http.shell("a", "echo thawed").await["stdout"], "thawed\n");
}

#[tokio::test]
async fn a_claim_that_is_bound_while_its_agent_is_down_runs_once_that_is_back() {
    let cluster = Cluster::start("[heartbeats]\nnot_ready_after = '2m'").await;
    let (mut agent, http) = (cluster.real_worker().await, &cluster.http);
    agent.kill().await;
    // So many failed starts would set the worker aside.
    let ids = ["a", "b", "c", "d"];
    for id in ids {
        let claim = json!({"id": id, "cpu_millis": 100, "memory_mib": 64, "command": ["sh", "-c", "exit 7"]});
        assert_eq!(http.post("sandboxes?wait=placed", claim).await.1["status"]["state"], "starting");
    }
    agent.start_again();
    for id in ids {
        let ran = json!({"status": {"reason": "exited", "exit_code": 7, "epoch": 2}});
        http.until(&format!("sandboxes/{id}"), ran).await;
    }
    assert!(http.history("type=WorkerSetAside").await.is_empty());
    cluster.check_log().await;
}
