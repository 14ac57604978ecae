//! The `grpc` expander against the example server, which Python's grpcio serves.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{Cluster, Home, Process, QUICK_POOL, eventually, private_host, repository};

fn write_certificate(folder: &Path, name: &str, host: &str) {
    let made = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    fs::write(folder.join(format!("{name}.pem")), made.cert.pem()).unwrap();
    fs::write(folder.join(format!("{name}.key")), made.signing_key.serialize_pem()).unwrap();
}

/// Makes a claim that needs a new machine, and gives the group that is chosen. No executor runs.
async fn chosen_for(cluster: &Cluster, cpu_millis: u32) -> Value {
    let before = cluster.http.history("type=PoolScaledOut").await.len();
    cluster.http.post("sandboxes?wait=none", json!({"cpu_millis": cpu_millis, "memory_mib": 1024})).await;
    eventually("it scales out", async || {
        Some(cluster.http.history("type=PoolScaledOut").await.get(before)?["group"].clone())
    })
    .await
}

#[tokio::test]
async fn the_example_server_chooses_over_mutual_tls_and_scaling_goes_on_however_it_fails() {
    let (files, host) = (Home::new(), private_host());
    let folder = files.path().display();
    write_certificate(files.path(), "server", &host);
    write_certificate(files.path(), "client", "sandfleet");
    let mut python = Command::new(repository().join(".tools/venv/bin/python"));
    python.arg(repository().join("examples/expander.py")).current_dir(files.path());
    python.args(
        format!("--listen {host}:7000 --cert server.pem --key server.key --client-ca client.pem").split(' '),
    );
    let mut expander = Process::start(python, files.path().join("expander.log"));
    expander.until_it_says("listening").await;

    let shape = "cpu_millis = 2000, memory_mib = 1024";
    let cluster = Cluster::start(&format!(
        "{QUICK_POOL}expanders = ['grpc', 'priority']
         groups.plain = {{ {shape}, priority = 1 }}
         groups.spot = {{ {shape}, labels = {{ capacity = 'spot' }} }}
         [expander.grpc]
         url = 'https://{host}:7000'
         ca_file = '{folder}/ca.pem'
         cert_file = '{folder}/client.pem'
         key_file = '{folder}/client.key'"
    ))
    .await;
    let fails_open = async |cpu_millis, why: &str| {
        assert_eq!(chosen_for(&cluster, cpu_millis).await, "plain");
        cluster.server.until_it_says(why).await;
    };
    fails_open(2000, "cannot read ca_file").await;
    write_certificate(files.path(), "ca", &host);
    fails_open(2000, "invalid peer certificate").await;

    fs::copy(files.path().join("server.pem"), files.path().join("ca.pem")).unwrap();
    assert_eq!([chosen_for(&cluster, 1500).await, chosen_for(&cluster, 500).await], ["plain", "spot"]);
    expander.until_it_says("kept ['plain']").await;
    expander.signal(Signal::STOP);
    fails_open(500, "did not answer in 5s").await;
    expander.kill().await;
    fails_open(500, "Connection refused").await;
}
