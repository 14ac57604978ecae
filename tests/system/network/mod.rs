//! The network `outbound`, on a stand-in host. These tests need root.

mod headers;
mod names;
pub mod sites;
pub mod world;

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, chown};

use futures::future::join_all;
use rustix::process::Signal;
use sandfleet_bus::internal::AddressReport;
use serde_json::{Value, json};
use tokio::net::UdpSocket;

use crate::harness::{
    Cluster, Http, Process, Regions, SANDFLEET, assert_says, in_clean_environment, sandbox_folders, signal,
    soon, until,
};
use world::*;

const DRIVERS: [&str; 3] = ["bubblewrap", "runc", "runsc"];
const GATEWAY: &str = "198.19.0.2";
const RESOLVER: &str = "198.19.0.3";
const ROOM: &str = "--cpu-millis 16000 --memory-mib 16000";
const UPLINK: &str = "sandfleet\0uplink";
const SLIRP: &str = "--target-type=bess";
const UNPRIVILEGED: u32 = 64_999;

/// Pairs of an attempt, as `probe.py` reads it, and what must come of it.
pub type Attempts = Vec<(String, &'static str)>;

pub fn over(protocols: &[&str], addresses: &[&str], outcome: &'static str) -> Attempts {
    let each = |address| protocols.iter().map(move |protocol| (format!("{protocol}:{address}"), outcome));
    addresses.iter().flat_map(each).collect()
}

pub fn both(addresses: &[&str], outcome: &'static str) -> Attempts {
    over(&["tcp", "udp"], addresses, outcome)
}

pub fn name_is(outcome: &'static str) -> Attempts {
    over(&["name"], &["example.test"], outcome)
}

pub async fn assert_outcomes(http: &Http, sandbox: &str, attempts: &[Attempts]) {
    let attempts = attempts.concat();
    let mut command = vec!["python3", "-IS", "-c", include_str!("probe.py")];
    command.extend(attempts.iter().map(|(attempt, _)| attempt.as_str()));
    let (_, result) = http.post(&format!("sandboxes/{sandbox}/exec"), json!({"command": command})).await;
    let expected: String =
        attempts.iter().map(|(attempt, outcome)| format!("{attempt} {outcome}\n")).collect();
    assert_eq!(
        result["stdout"],
        expected,
        "in {sandbox}: {}",
        result["stderr"].as_str().unwrap_or("no answer")
    );
}

/// Its label `name` is its id.
async fn worker(cluster: &Cluster, id: &str, options: &str) -> Process {
    let agent = cluster.start_agent(id, &format!("{ROOM} --label name={id} {options}"));
    cluster.http.until(&format!("workers/{id}"), json!({"status": {"ready": true}})).await;
    agent
}

async fn claim(http: &Http, worker: &str, id: &str, mut claim: Value) {
    let common = json!({"id": id, "cpu_millis": 2000, "selector": {"name": worker}});
    claim.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    claim.as_object_mut().unwrap().entry("network").or_insert("outbound".into());
    http.claim(claim).await;
}

async fn assert_release_leaves_nothing(cluster: &Cluster, workers: &[&str]) {
    cluster.http.delete("sandboxes?pool=default").await;
    let is_clean = |worker: &&str| sandbox_folders(&cluster.agent_folder(worker)).is_empty();
    until("no sandbox folder is left", async || workers.iter().all(is_clean)).await;
    until("no uplink is left", async || [UPLINK, SLIRP].map(host_processes_with).concat().is_empty()).await;
}

#[test]
fn on_every_driver_a_sandbox_reaches_public_addresses_and_only_what_else_is_allowed() {
    on_stand_in_host(async || {
        let cluster = Cluster::start("").await;
        let http = &cluster.http;
        let (others, hosts) =
            ([PRIVATE, CARRIER, LINK_LOCAL, NAME_SERVER], [HOST_PUBLIC, HOST_PRIVATE, HOST_LATER]);
        let allowed = [&others[..], &hosts, &["127.0.0.1"]].concat().join(",");
        let _control =
            worker(&cluster, "control", &format!("--driver bubblewrap --allow-outbound {allowed}")).await;
        let start = async |driver| worker(&cluster, driver, &format!("--driver {driver}")).await;
        let _agents = join_all(DRIVERS.map(start)).await;

        // Until the host takes this address it is a public one, behind a route.
        shell(&format!("ip route add {HOST_LATER} dev wire0"));
        let workers = [&DRIVERS[..], &["control"]].concat();
        for worker in &workers {
            claim(http, worker, worker, json!({})).await;
        }
        shell(&format!("ip address add {HOST_LATER} dev wire0"));
        echo_at(HOST_LATER);
        assert_outcomes(http, "control", &[both(&[&others[..], &hosts, &[GATEWAY]].concat(), "open")]).await;

        let check = async |driver| {
            let attempts = [
                both(&[PUBLIC, OTHER_PUBLIC], "open"),
                over(&["bulk"], &[PUBLIC], "open"),
                name_is(PUBLIC),
                both(&[&others[..], &hosts, &[GATEWAY, RESOLVER, "127.0.0.1"]].concat(), "refused"),
                over(&["tcp"], &["2001:db8::1"], "unreachable"),
            ];
            assert_outcomes(http, driver, &attempts).await;

            let (narrow, none) = (format!("{driver}-narrow"), format!("{driver}-none"));
            let egress = json!({"deny": ["0.0.0.0/0"], "allow": [PUBLIC, PRIVATE, HOST_PUBLIC]});
            claim(http, driver, &narrow, json!({"egress": egress})).await;
            let closed = both(&[OTHER_PUBLIC, PRIVATE, HOST_PUBLIC], "refused");
            assert_outcomes(http, &narrow, &[both(&[PUBLIC], "open"), closed, name_is("unresolved")]).await;

            claim(http, driver, &none, json!({"network": "none"})).await;
            assert_outcomes(http, &none, &[both(&[PUBLIC], "unreachable")]).await;
        };
        join_all(DRIVERS.map(check)).await;

        let helpers = [UPLINK, SLIRP].map(host_processes_with);
        assert!(helpers.iter().all(|pids| pids.len() >= 2 * DRIVERS.len()), "{helpers:?}");
        for pid in helpers.concat() {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            assert!(
                !status.contains("Uid:\t0\t") && status.contains("CapEff:\t0000000000000000"),
                "{status}"
            );
            let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
            assert!(groups.contains("/sandfleet-") && !groups.contains("/sandfleet-agent\n"), "{groups}");
        }
        assert_release_leaves_nothing(&cluster, &workers).await;
    });
}

#[test]
fn an_uplink_outlives_its_agent_and_its_slirp_but_not_its_sandbox() {
    on_stand_in_host(async || {
        let cluster = Cluster::start("").await;
        let options = format!("--driver bubblewrap --allow-outbound {HOST_PRIVATE}");
        let (http, mut agent) = (&cluster.http, worker(&cluster, "w1", &options).await);
        claim(http, "w1", "kept", json!({})).await;
        assert_outcomes(http, "kept", &[both(&[PRIVATE], "refused")]).await;
        assert_eq!(host_processes_with(SLIRP), [0; 0], "only a permitted packet starts slirp");
        assert_outcomes(http, "kept", &[both(&[PUBLIC], "open")]).await;
        host_processes_with(SLIRP).into_iter().for_each(|pid| signal(pid, Signal::KILL));

        // It speaks as soon as it starts, and ends once it has echoed one datagram.
        let socket = UdpSocket::bind((HOST_PRIVATE, 0)).await.unwrap();
        let script = format!(
            "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.sendto(b'up', ('{HOST_PRIVATE}', {})); \
             s.sendto(*s.recvfrom(16))",
            socket.local_addr().unwrap().port()
        );
        claim(http, "w1", "brief", json!({"command": ["python3", "-c", script]})).await;
        let mut heard = [0; 16];
        let (_, slirp) = soon("the sandbox speaks", socket.recv_from(&mut heard)).await.unwrap();
        agent.kill().await;
        assert_eq!(host_processes_with(UPLINK).len(), 2);
        let stranger = UdpSocket::bind((HOST_PUBLIC, 0)).await.unwrap();
        stranger.send_to(b"unasked", slirp).await.unwrap();
        socket.send_to(b"asked", slirp).await.unwrap();
        let length = tokio::select! {
            length = soon("the sandbox answers", socket.recv(&mut heard)) => length.unwrap(),
            _ = stranger.readable() => panic!("the sandbox heard from an address that is closed to it"),
        };
        assert_eq!(&heard[..length], b"asked");
        let are_gone =
            async || host_processes_with(UPLINK).len() == 1 && host_processes_with(SLIRP).is_empty();
        until("the uplink ends with its sandbox", are_gone).await;

        agent.start_again();
        http.until("sandboxes/brief", json!({"status": {"exit_code": 0}})).await;
        let retry = format!("import socket; socket.create_connection(('{PUBLIC}', {PORT}))");
        let connect = json!({"command": ["python3", "-c", retry]});
        until("slirp is started again", async || {
            http.post("sandboxes/kept/exec", connect.clone()).await.1["exit_code"] == 0
        })
        .await;
        assert_outcomes(http, "kept", &[name_is(PUBLIC), both(&[PRIVATE], "refused")]).await;
        assert_release_leaves_nothing(&cluster, &["w1"]).await;
    });
}

#[test]
fn the_fleets_machines_are_closed_as_they_join_also_to_a_sandbox_that_runs() {
    const WORKER: &str = "203.0.113.21";
    const SERVER: &str = "203.0.113.22";
    const NATS: &str = "203.0.113.23";
    const GKE_SERVICE: &str = "34.118.224.10";
    on_stand_in_host(async || {
        let machines = [(4, WORKER), (5, SERVER), (6, NATS), (7, GKE_SERVICE)];
        let [of_worker, of_server, of_nats, _service] =
            machines.map(|(number, it)| add_machine(number, &[it]));
        let cluster = Cluster::start("").await;
        let (http, mut agent) = (&cluster.http, worker(&cluster, "w1", "--driver bubblewrap").await);
        let _control = worker(
            &cluster,
            "control",
            &format!("--driver bubblewrap --allow-outbound {SERVER},{GKE_SERVICE}"),
        )
        .await;
        claim(http, "w1", "a", json!({})).await;
        claim(http, "control", "control", json!({})).await;
        assert_outcomes(http, "a", &[both(&[WORKER, SERVER, NATS], "open"), both(&[GKE_SERVICE], "refused")])
            .await;

        // The new worker has a token of its own, and reaches NATS at a public address.
        shell("cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 1 >conf/all/proxy_arp");
        on_machine(&of_nats, &cluster.host, || ());
        let mut joining = cluster.cli("agent --id w2 --driver bubblewrap --allow-plaintext --data");
        joining.arg(cluster.agent_folder("w2")).env("SANDFLEET_NATS", format!("nats://{NATS}:4222"));
        joining.env("SANDFLEET_JOIN_TOKEN", cluster.token(json!({"role": "join"})).await);
        let log = cluster.home.path().join("agent-w2.log");
        let _worker = on_machine(&of_worker, &cluster.host, || Process::start(joining, log));
        let _server = on_machine(&of_server, &cluster.host, || cluster.another_server());
        for address in [WORKER, SERVER, NATS] {
            let probe = json!({"command": ["python3", "-IS", "-c", include_str!("probe.py"), format!("tcp:{address}")]});
            let outcome = async || http.post("sandboxes/a/exec", probe.clone()).await.1["stdout"].to_string();
            until(&format!("{address} is closed"), async || outcome().await.contains("refused")).await;
        }

        agent.kill().await;
        agent.start_again();
        agent.until_it_says("adopted=1").await;
        claim(http, "w1", "b", json!({})).await;
        for sandbox in ["a", "b"] {
            assert_outcomes(
                http,
                sandbox,
                &[both(&[WORKER, SERVER, NATS], "refused"), both(&[PUBLIC], "open")],
            )
            .await;
        }
        let list = cluster.agent_folder("control").join("network/fleet-addresses");
        until("every worker has the list", async || fs::read_to_string(&list).unwrap().contains(SERVER))
            .await;
        assert_outcomes(http, "control", &[both(&[SERVER, GKE_SERVICE], "open")]).await;
        assert_release_leaves_nothing(&cluster, &["w1", "control"]).await;
    });
}

#[tokio::test]
async fn another_region_learns_only_the_public_addresses_of_workers() {
    let regions = Regions::start("--workers 0", "").await;
    let eu = regions.bus("eu", "/regions/eu/nats_url").await;
    let us = regions.bus("us", "/regions/us/nats_url").await;
    let [public, private]: [Ipv4Addr; 2] = [PUBLIC, PRIVATE].map(|address| address.parse().unwrap());
    let worker = "w1".parse().unwrap();
    until("us has the public address", async || {
        eu.report_addresses(&worker, &AddressReport { addresses: vec![public, private], known: None }).await;
        let list = us.report_addresses(&worker, &AddressReport { addresses: Vec::new(), known: None }).await;
        let addresses = list.and_then(|list| list.addresses).unwrap_or_default();
        assert!(!addresses.contains(&private));
        addresses.contains(&public)
    })
    .await;
}

#[test]
fn an_agent_that_is_not_root_follows_its_operators_variables() {
    on_stand_in_host(async || {
        let cluster = Cluster::start("").await;
        let (http, home, data) = (&cluster.http, cluster.home.path(), cluster.agent_folder("w1"));
        fs::create_dir_all(&data).unwrap();
        fs::set_permissions(home, PermissionsExt::from_mode(0o755)).unwrap();
        chown(&data, Some(UNPRIVILEGED), Some(UNPRIVILEGED)).unwrap();
        // That user may have no way to the program's folder.
        let mut command = in_clean_environment("/proc/self/fd/0", &data);
        command.stdin(File::open(SANDFLEET).unwrap()).uid(UNPRIVILEGED).gid(UNPRIVILEGED).current_dir("/");
        command.args(format!("agent --id w1 --label name=w1 {ROOM} --data").split(' ')).arg(&data);
        command.env("SANDFLEET_NATS", cluster.nats_url()).env("SANDFLEET_DNS", NAME_SERVER);
        command.env("SANDFLEET_ALLOW_OUTBOUND", "10.0.0.0/8,169.254.7.0/24");
        command.env("SANDFLEET_DENY_OUTBOUND", OTHER_PUBLIC);
        let _agent = Process::start(command, home.join("agent-w1.log"));
        let off = worker(&cluster, "off", "--driver bubblewrap --no-outbound").await;
        http.until(
            "workers/w1",
            json!({"status": {"ready": true, "labels": {"sandfleet/outbound": "true"}}}),
        )
        .await;
        assert_eq!(http.get("workers/off").await.1["status"]["labels"]["sandfleet/outbound"], Value::Null);
        assert_says(&off.log(), "--no-outbound");

        claim(http, "w1", "a", json!({"egress": {"deny": [LINK_LOCAL]}})).await;
        let closed = both(&[OTHER_PUBLIC, CARRIER, LINK_LOCAL, HOST_PRIVATE, NAME_SERVER], "refused");
        assert_outcomes(http, "a", &[both(&[PUBLIC, PRIVATE], "open"), closed, name_is(OTHER_PUBLIC)]).await;
        claim(http, "w1", "b", json!({"egress": {"deny": ["0.0.0.0/0"], "allow": [RESOLVER, LINK_LOCAL]}}))
            .await;
        assert_outcomes(
            http,
            "b",
            &[both(&[LINK_LOCAL], "open"), both(&[PUBLIC], "refused"), name_is(OTHER_PUBLIC)],
        )
        .await;
        // With a denied name, all TCP goes through the proxy.
        claim(http, "w1", "c", json!({"egress": {"deny": ["denied.test"]}})).await;
        let denied = over(&["name"], &["denied.test"], "unresolved");
        assert_outcomes(http, "c", &[both(&[PUBLIC], "open"), name_is(OTHER_PUBLIC), denied]).await;
        assert_release_leaves_nothing(&cluster, &["w1"]).await;
    });
}
