//! Two servers on three NATS nodes, under load.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Load, Nodes, Process, assert_has, eventually, json_of};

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
