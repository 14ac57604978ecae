//! The commands of docs/hibernation.md work as they stand. They need root, runc and CRIU.

use std::fs;

use serde_json::json;

use crate::harness::{Cluster, TOKEN, eventually, outcome, repository, sandbox_folders, shell, until};

#[tokio::test]
async fn the_page_on_hibernation_can_be_followed_from_top_to_bottom() {
    let page = fs::read_to_string(repository().join("docs/hibernation.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let script: String = ["set -ex\n"].into_iter().chain(blocks).collect();

    let cluster = Cluster::start("").await;
    let (http, workers) = (&cluster.http, ["w1", "w2"]);
    let _agents = workers.map(|id| cluster.start_agent(id, "--driver runc --cpu-millis 4000"));
    for id in workers {
        http.until(&format!("workers/{id}"), json!({"status": {"ready": true}})).await;
    }
    let mut command = shell(cluster.home.path(), &script);
    let (code, stdout, stderr) =
        outcome(command.env("SANDFLEET_URL", &http.url).env("SANDFLEET_TOKEN", TOKEN)).await;
    assert!(code == 0 && stdout.lines().any(|line| line == "awake"), "{stdout}{stderr}");

    http.until("workers/w1", json!({"status": {"state": "retired"}})).await;
    http.until("sandboxes/chat", json!({"status": {"state": "running", "worker": "w2", "confirmed": true}}))
        .await;
    let logs =
        async || Some(outcome(&mut cluster.cli("sandbox logs chat")).await.1).filter(|text| !text.is_empty());
    let count = eventually("it has counted", logs).await;
    assert!(count.lines().zip(1..).all(|(line, number)| line.parse() == Ok(number)), "{count}");
    http.delete("sandboxes?pool=default").await;
    let is_clean = |id: &&str| sandbox_folders(&cluster.agent_folder(id)).is_empty();
    until("no sandbox is left", async || workers.iter().all(is_clean)).await;
}
