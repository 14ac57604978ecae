//! examples/gcloud-executor.toml, with a stand-in for `gcloud` that has the real one's traps.

use std::fs;

use serde_json::Value;

use crate::harness::{Cluster, Process, SMALL_GROUP, assert_says, eventually, outcome, repository, shell};

/// Those of version 1 of Compute Engine's API.
const STATUSES: &str = "DEPROVISIONING PENDING PENDING_STOP PROVISIONING REPAIRING RUNNING STAGING STOPPED STOPPING \
                        SUSPENDED SUSPENDING TERMINATED";
const GCLOUD: &str = r#"#!/bin/sh
cd
case $3 in
list) cat instances || [ "$CLOUDSDK_COMPUTE_ALLOW_PARTIAL_ERROR" != false ] ;;
create)
    case $* in *--metadata*) : >metadata ;; *) echo startup-script >metadata ;; esac
    printf '%s\tsmall\tPROVISIONING\n' "$4" >>instances ;;
add-metadata) echo "$* $(cat)" >>metadata ;;
esac"#;

#[tokio::test]
async fn the_example_keeps_the_startup_script_knows_every_status_and_takes_no_failure_for_an_empty_list() {
    let cluster = Cluster::start(SMALL_GROUP).await;
    let home = cluster.home.path();
    // A child writes the script, since one that this process had open for writing might not run.
    outcome(shell(home, "printf '%s\\n' \"$SCRIPT\" >gcloud; chmod +x gcloud").env("SCRIPT", GCLOUD)).await;
    let token = cluster.token(serde_json::json!({"role": "join"})).await;
    fs::write(home.join("join-token"), &token).unwrap();
    let mut command = cluster.cli("executor --provider command --interval 100ms --config");
    command.arg(repository().join("examples/gcloud-executor.toml"));
    command.arg("--join-token-file").arg(home.join("join-token"));
    command.env("PATH", format!("{}:/usr/bin:/bin", home.display()));
    let executor = Process::start(command, home.join("executor.log"));
    executor.until_it_says("cannot list the machines").await;
    assert_eq!(cluster.http.get("pools/default/plan").await.1["inventory_at"], Value::Null);

    let line = |(number, status)| format!("old-{number}\tother\t{status}\n");
    let instances: String = STATUSES.split_whitespace().enumerate().map(line).collect();
    fs::write(home.join("instances"), instances).unwrap();
    cluster.http.raw("PUT", "pools/default", r#"{"min_machines": 1}"#).await;
    let read =
        async || fs::read_to_string(home.join("metadata")).ok().filter(|text| text.contains("--group"));
    let metadata = eventually("a machine has its metadata", read).await;
    assert!(metadata.starts_with("startup-script\n"), "{metadata}");
    assert_says(
        &metadata,
        &format!("=/dev/stdin SANDFLEET_JOIN_TOKEN={token}\nAGENT_OPTIONS=--id default-small-"),
    );
    assert_says(&metadata, " --pool default --group small\n");
}
