//! The network `outbound` through a checkpoint, on a stand-in host.

use std::net::UdpSocket;

use serde_json::json;

use super::Fleet;
use crate::harness::{assert_says, json_of, until};
use crate::network::world::{HOST_PRIVATE, OTHER_PUBLIC, PORT, PRIVATE, PUBLIC, on_stand_in_host};
use crate::network::{assert_outcomes, both, name_is, over};

/// Prints what a sandbox's own port 8000 says.
pub const ASK_PORT: &str = "python3 -IS -c 'import socket; print(socket.create_connection((\"127.0.0.1\", 8000)).recv(64).decode())'";

/// Hears the numbers that `holder.py` counts.
struct Counter {
    socket: UdpSocket,
    last: Option<u64>,
}

impl Counter {
    /// Whether any number has come since the last call. One that comes twice was sent after the sandbox was saved.
    fn has_gone_on(&mut self) -> bool {
        let (before, mut datagram) = (self.last, [0; 32]);
        while let Ok(length) = self.socket.recv(&mut datagram) {
            let number = str::from_utf8(&datagram[..length]).unwrap().parse().unwrap();
            assert!(Some(number) > self.last, "{number} after {:?}", self.last);
            self.last = Some(number);
        }
        self.last != before
    }

    async fn until_it_goes_on(&mut self) {
        self.has_gone_on();
        until("the sandbox counts", async || self.has_gone_on()).await;
    }
}

async fn until_it_holds(fleet: &Fleet, id: &str, connections: &str) {
    until(&format!("{id} holds {connections}"), async || fleet.run(id, ASK_PORT).await == connections).await;
}

fn only_connections_to_the_outside_end_and_the_rules_hold(driver: &str) {
    on_stand_in_host(async || {
        let options = format!("--driver {driver} --allow-outbound {HOST_PRIVATE}");
        let mut fleet = Fleet::start_with(&options, 2, "").await;
        let mut counter = Counter { socket: UdpSocket::bind((HOST_PRIVATE, 0)).unwrap(), last: None };
        counter.socket.set_nonblocking(true).unwrap();
        let port = counter.socket.local_addr().unwrap().port().to_string();
        let command =
            ["python3", "-IS", "-c", include_str!("../network/holder.py"), PUBLIC, HOST_PRIVATE, &port];
        let egress = json!({"deny": [OTHER_PUBLIC]});
        let claim = json!({"id": "a", "cpu_millis": 2000, "network": "outbound", "egress": egress, "command": command});
        fleet.cluster.http.claim(claim).await;
        until_it_holds(&fleet, "a", "inside and outside").await;
        counter.until_it_goes_on().await;

        fleet.order("a", "move", json!({})).await;
        until_it_holds(&fleet, "a", "inside alone").await;
        counter.until_it_goes_on().await;
        let closed = both(&[OTHER_PUBLIC, PRIVATE], "refused");
        let attempts = [both(&[PUBLIC], "open"), over(&["bulk"], &[PUBLIC], "open"), name_is(PUBLIC), closed];
        assert_outcomes(&fleet.cluster.http, "a", &attempts).await;

        // A second checkpoint has the sockets that the first has restored.
        fleet.order("a", "pause?wait=hibernated", json!({})).await;
        fleet.order("a", "resume", json!({})).await;
        counter.until_it_goes_on().await;
        let worker = fleet.worker_of("a").await;
        fleet.agent(&worker).kill().await;
        counter.until_it_goes_on().await;
        fleet.agent(&worker).start_again();
        fleet.agent(&worker).until_it_says("adopted=1").await;
        until_it_holds(&fleet, "a", "inside alone").await;
        fleet.finish().await;
    });
}

fn a_copy_has_the_network_of_its_own_claim(driver: &str) {
    on_stand_in_host(async || {
        let fleet = Fleet::start(driver, 1, "").await;
        let http = &fleet.cluster.http;
        let command = ["python3", "-IS", "-c", include_str!("../network/holder.py"), PUBLIC, PRIVATE, "9"];
        http.claim(json!({"id": "online", "cpu_millis": 2000, "network": "outbound", "command": command}))
            .await;
        http.claim(json!({"id": "offline", "cpu_millis": 2000})).await;
        until_it_holds(&fleet, "online", "inside and outside").await;
        for (source, copy, network) in [("online", "closed", "none"), ("offline", "opened", "outbound")] {
            let body = json!({"name": source, "memory": true});
            let (code, template) = http.post(&format!("sandboxes/{source}/snapshot"), body).await;
            assert_eq!(code, 201, "{template}");
            http.claim(json!({"id": copy, "cpu_millis": 2000, "template": source, "network": network})).await;
        }

        let open = [both(&[PUBLIC], "open"), name_is(PUBLIC), both(&[PRIVATE], "refused")];
        assert_outcomes(http, "opened", &open).await;
        assert_outcomes(http, "online", &open).await;
        assert_outcomes(http, "offline", &[both(&[PUBLIC], "unreachable")]).await;
        // gVisor aborts a sandbox's connections as it saves them.
        until_it_holds(
            &fleet,
            "online",
            if driver == "runsc" { "inside alone" } else { "inside and outside" },
        )
        .await;
        until_it_holds(&fleet, "closed", "inside alone").await;
        // The copy still has a socket with the outside's address, which its own checkpoint must restore.
        fleet.order("closed", "pause?wait=hibernated", json!({})).await;
        fleet.order("closed", "resume", json!({})).await;
        assert_outcomes(http, "closed", &[both(&[PUBLIC], "refused"), name_is("unresolved")]).await;
        fleet.finish().await;
    });
}

#[test]
fn on_runc_a_restore_ends_only_connections_to_the_outside_and_the_rules_hold() {
    only_connections_to_the_outside_end_and_the_rules_hold("runc");
}

#[test]
fn on_runsc_a_restore_ends_only_connections_to_the_outside_and_the_rules_hold() {
    only_connections_to_the_outside_end_and_the_rules_hold("runsc");
}

#[test]
#[ignore = "emulation is slow: run `make check-qemu`"]
fn on_qemu_a_restore_ends_only_connections_to_the_outside_and_the_rules_hold() {
    only_connections_to_the_outside_end_and_the_rules_hold("qemu");
}

#[test]
#[ignore = "emulation is slow: run `make check-qemu`"]
fn on_qemu_a_copy_has_the_network_of_its_own_claim() {
    a_copy_has_the_network_of_its_own_claim("qemu");
}

#[test]
fn on_runc_a_copy_has_the_network_of_its_own_claim() {
    a_copy_has_the_network_of_its_own_claim("runc");
}

#[test]
fn on_runsc_a_copy_has_the_network_of_its_own_claim() {
    a_copy_has_the_network_of_its_own_claim("runsc");
}

#[test]
fn on_runsc_a_warm_sandbox_has_the_network_of_its_claim_also_after_a_restore() {
    on_stand_in_host(async || {
        let fleet = Fleet::start("runsc", 1, "").await;
        let http = &fleet.cluster.http;
        fleet.add_image().await;
        json_of(&mut fleet.cluster.cli("template set busybox --warm 2")).await;
        until("two are warm", async || http.get("pools/default/plan").await.1["warm"][0]["ready"] == 2).await;
        let call = format!("echo hello | nc {PUBLIC} {PORT}");
        for (network, outcome) in [("none", "Connection refused"), ("outbound", "hello")] {
            http.claim(json!({"id": network, "template": "busybox", "network": network})).await;
            assert_says(&fleet.run(network, &call).await, outcome);
            fleet.order(network, "pause?wait=hibernated", json!({})).await;
            fleet.order(network, "resume", json!({})).await;
            assert_says(&fleet.run(network, &call).await, outcome);
        }
        json_of(&mut fleet.cluster.cli("template set busybox --warm 0")).await;
        let prepared = fleet.cluster.agent_folder("w1").join("blanks");
        until("none is warm", async || prepared.read_dir().unwrap().next().is_none()).await;
        fleet.finish().await;
    });
}
