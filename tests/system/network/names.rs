//! Lists that name hosts: what they open and close, how they change, and what is recorded.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::sites::{ELSEWHERE, SITES, Sites, assert_web, run, set_egress};
use super::world::{PUBLIC, host_processes_with, on_stand_in_host};
use super::{UPLINK, assert_release_leaves_nothing};
use crate::harness::{Cluster, Http, has, signal, until};

fn all_of(seen: &[Value], field: &str) -> BTreeSet<String> {
    seen.iter().filter_map(|it| Some(it[field].as_str()?.to_owned())).collect()
}

async fn assert_refused(http: &Http, sandbox: &str, expected: &[Value]) {
    let (_, status) = http.get(&format!("sandboxes/{sandbox}/egress")).await;
    let refused = status["refused"].as_array().unwrap_or_else(|| panic!("{status}"));
    for part in expected {
        assert!(refused.iter().any(|refusal| has(refusal, part)), "no {part} in {status:#}");
    }
}

async fn until_just_these_are_held(http: &Http, sandbox: &str, marks: &str) {
    until(&format!("{marks:?} are held"), async || run(http, sandbox, "ls").await == marks).await;
}

#[test]
fn an_allowed_name_opens_its_own_site_on_any_port_and_nothing_else_leaves() {
    on_stand_in_host(async || {
        let (sites, cluster) = tokio::join!(Sites::start(), Cluster::start(""));
        let (http, _agent) = (&cluster.http, sites.worker(&cluster, "w1", "bubblewrap").await);
        let egress = json!({"allow": ["open.test", "*.wild.test"]});
        http.claim(json!({"id": "a", "cpu_millis": 2000, "network": "outbound", "egress": egress})).await;
        let [unasked, nameless, nameless_tls] =
            [format!("plain {SITES} open.test"), format!("plain {SITES}"), format!("https {SITES}")];
        let attempts = [
            (unasked.as_str(), "refused"),
            ("name Open.Test.", SITES),
            ("plain open.test", "ok"),
            ("https open.test", "ok"),
            // The sandbox sees the site's own certificate, whose authority it does not know.
            ("trust open.test", "untrusted"),
            ("raw open.test 8080 GET_/_HTTP/1.1|Host:_open.test||", "HTTP/1.1 200"),
            ("raw open.test 7007 SSH-2.0-x|", "SSH-2.0-x\r\n"),
            ("raw a.b.wild.test 7007 hello", "hello"),
            ("bulk open.test", "whole"),
            ("letters open.test", "whole"),
            ("raw open.test 9 hello", "refused"),
            ("datagram open.test", "refused"),
            // Other sites at the same address.
            ("plain open.test open.test other.test", "reset"),
            ("https open.test other.test", "reset"),
            (&nameless, "reset"),
            (&nameless_tls, "reset"),
            ("raw open.test 8080 GET_http://other.test/_HTTP/1.1|Host:_open.test||", "reset"),
            ("raw open.test 8080 GET_/|Host:_other.test||", "reset"),
            ("raw open.test 8080 1_/_HTTP/1.1|Host:_other.test||", "reset"),
            (&format!("raw open.test 80 SSH-{}_/_HTTP/1.1|Host:_other.test||", "A".repeat(80)), "reset"),
            ("method open.test other.test", "reset"),
            ("raw open.test 80 hello|", "reset"),
            ("raw open.test 80 CONNECT_open.test:80_HTTP/1.1|Host:_open.test||", "reset"),
            // The name decides where a request goes, and never leads to what the worker has closed.
            ("plain elsewhere.wild.test open.test", "ok"),
            ("name private.wild.test", "unresolved"),
            ("name worker.wild.test", "unresolved"),
            ("name loopback.wild.test", "unresolved"),
            ("plain open.test private.wild.test", "reset"),
            ("name rebound.wild.test", SITES),
            ("raw rebound.wild.test 7007 hello", "unresolved"),
            ("name wild.test", "unresolved"),
            ("name data.other.test", "unresolved"),
            ("ask data.other.test 1 tcp", "3/0"),
            ("ask data.other.test 16 udp", "3/0"),
            ("ask data.wild.test 16 udp", "0/0"),
            ("ask da+ta.wild.test 1 udp", "3/0"),
            ("ask oPeN.test 1 tcp", "0/1"),
            (&format!("raw {SITES} 53 data"), "refused"),
            (&format!("raw {PUBLIC} 7007 hello"), "refused"),
        ];
        assert_web(http, "a", &attempts).await;

        let seen = sites.take_seen();
        let under_wildcard = ["a.b", "elsewhere", "loopback", "private", "rebound", "worker"]
            .map(|it| format!("{it}.wild.test"));
        assert_eq!(all_of(&seen, "query"), under_wildcard.into_iter().chain(["open.test".into()]).collect());
        let mut queries = seen.iter().filter(|it| it["query"].is_string());
        assert!(queries.all(|query| has(query, &json!({"kind": 1, "more": 0}))), "{seen:?}");
        for (field, only) in [("host", "open.test"), ("handshake", "open.test"), ("at", SITES)] {
            assert_eq!(all_of(&seen, field), [only.to_owned()].into());
        }
        let refusals = [
            json!({"host": "data.other.test", "protocol": "dns", "address": null}),
            json!({"host": "other.test", "protocol": "tcp", "address": SITES, "port": 443, "count": 1}),
            json!({"host": "private.wild.test", "reason": "the worker keeps the address closed"}),
            json!({"host": null, "protocol": "tcp", "address": PUBLIC, "port": 7007}),
            json!({"protocol": "udp", "address": SITES}),
        ];
        assert_refused(http, "a", &refusals).await;
        assert_web(http, "a", &[("flood wild.test", "bounded"), ("plain open.test", "ok")]).await;

        // The proxy is confined, and the next one knows the addresses that it gave out.
        let is_confined = |pid: &u32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            status.contains("Seccomp:\t2") && !status.contains("Uid:\t0\t")
        };
        let proxies: Vec<_> = host_processes_with(UPLINK).into_iter().filter(is_confined).collect();
        assert_eq!(proxies.len(), 1);
        assert_web(http, "a", &[("hold open.test", "held")]).await;
        signal(proxies[0], Signal::KILL);
        until_just_these_are_held(http, "a", "").await;
        let call = format!("curl -sf --resolve open.test:80:{SITES} http://open.test/ && echo ok");
        until("another proxy runs", async || run(http, "a", &call).await == "ok").await;
        assert_release_leaves_nothing(&cluster, &["w1"]).await;
    });
}

#[test]
fn new_lists_hold_for_open_connections_through_a_pause_and_an_agents_restart() {
    on_stand_in_host(async || {
        let (sites, cluster) = tokio::join!(Sites::start(), Cluster::start(""));
        let options = "bubblewrap --allow-outbound 127.0.0.1";
        let (http, mut agent) = (&cluster.http, sites.worker(&cluster, "w1", options).await);
        http.claim(json!({"id": "a", "cpu_millis": 2000, "network": "outbound"})).await;
        let [public, elsewhere] = [PUBLIC, ELSEWHERE].map(|address| format!("hold {address}"));
        assert_web(http, "a", &[(&public, "held"), (&elsewhere, "held")]).await;
        set_egress(http, "a", json!({"allow": [PUBLIC, "open.test", "elsewhere.test"]})).await;
        until_just_these_are_held(http, "a", &format!("{PUBLIC}.open")).await;
        assert_web(http, "a", &[("hold open.test", "held"), ("hold elsewhere.test", "held")]).await;

        agent.kill().await;
        agent.start_again();
        agent.until_it_says("adopted=1").await;
        assert_web(http, "a", &[("plain elsewhere.test", "ok"), ("plain other.test", "unresolved")]).await;
        set_egress(http, "a", json!({"allow": ["open.test", "loopback.test"]})).await;
        assert_web(http, "a", &[("raw loopback.test 7007 hello|", "hello\r\n")]).await;
        until_just_these_are_held(http, "a", "open.test.open").await;

        assert_eq!(http.post("sandboxes/a/pause", json!({})).await.0, 200);
        set_egress(http, "a", json!({"deny": ["open.test", "*.other.test"]})).await;
        assert_refused(http, "a", &[json!({"host": "other.test"})]).await;
        agent.kill().await;
        agent.start_again();
        assert_eq!(http.post("sandboxes/a/resume", json!({})).await.0, 200);
        until_just_these_are_held(http, "a", "").await;
        sites.take_seen();
        let [by_address, to_public] = [format!("plain {SITES}"), format!("raw {PUBLIC} 7007 hello")];
        let attempts = [
            ("name open.test", "unresolved"),
            ("ask a.other.test 16 tcp", "3/0"),
            ("https other.test open.test", "reset"),
            ("plain other.test other.test a.other.test", "reset"),
            ("https other.test", "ok"),
            ("ask other.test 16 udp", "0/0"),
            (&by_address, "ok"),
            (&to_public, "hello"),
            ("datagram other.test", "hello"),
        ];
        assert_web(http, "a", &attempts).await;
        assert_eq!(all_of(&sites.take_seen(), "query"), ["other.test".to_owned()].into());

        set_egress(http, "a", json!({})).await;
        assert_web(http, "a", &[("https open.test", "ok")]).await;
        assert_release_leaves_nothing(&cluster, &["w1"]).await;
    });
}
