//! The code interpreter's server with E2B's client, and what it needs of a sandbox.

use serde_json::json;

use crate::harness::{Cluster, Home, in_clean_environment, repository};

#[tokio::test]
async fn the_server_gives_the_real_client_results_charts_errors_contexts_and_interrupts() {
    let home = Home::new();
    let python = repository().join("tests/e2b/.venvs/interpreter/bin/python");
    assert!(python.exists(), "{} is missing: run tests/e2b/setup.sh", python.display());
    let mut command = in_clean_environment(python.to_str().unwrap(), home.path());
    let output = command.arg(repository().join("tests/e2b/interpreter.py")).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn the_programs_of_a_copy_can_read_its_own_env_and_no_snapshot_of_its_files_has_that() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.worker_with("runc").await;
    let http = &cluster.http;
    let snapshot = async |id: &str, body| {
        let (status, template) = http.post(&format!("sandboxes/{id}/snapshot"), body).await;
        assert_eq!(status, 201, "{template}");
    };
    http.claim(json!({"id": "source", "env": {"WHOSE": "source"}})).await;
    snapshot("source", json!({"name": "running", "memory": true})).await;
    http.claim(json!({"id": "copy", "template": "running", "env": {"WHOSE": "copy"}})).await;
    let read = "stat -c '%a %U' /dev/shm/sandfleet-env.json && cat /dev/shm/sandfleet-env.json";
    assert_eq!(http.shell("copy", read).await["stdout"], "600 user\n{\"WHOSE\":\"copy\"}");

    snapshot("copy", json!({"name": "files"})).await;
    http.claim(json!({"id": "later", "template": "files"})).await;
    assert_eq!(http.shell("later", read).await["exit_code"], 1);
    http.delete("sandboxes?pool=default").await;
    cluster.until_worker_is_clean().await;
}
