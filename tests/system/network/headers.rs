//! Secrets that an uplink adds to requests, and that the sandbox never sees.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};

use super::assert_release_leaves_nothing;
use super::sites::{ELSEWHERE, SITES, Sites, assert_web, run, set_egress};
use super::world::on_stand_in_host;
use crate::harness::{Cluster, Http, guest_pid, json_of, processes_with, sandbox_folders, until};

/// The API echoes it in capitals, so only a response can have brought those into a sandbox.
const MARKER: &str = "only-in-responses";
/// A Node.js that calls the API for each connection to its port 8000, and keeps every response in its memory.
const SERVICE: &str = "
const kept = [];
require('net').createServer(async (client) => {
  const called = fetch('https://api.test/', { headers: { 'X-Marker': process.argv[1], Connection: 'close' } });
  kept.push(await called.then((response) => response.text(), (error) => String(error.cause)));
  client.end(kept.at(-1));
}).listen(8000, '127.0.0.1', () => require('fs').writeFileSync('listens', ''));";
const ASK_SERVICE: &str = "until [ -e listens ]; do sleep 0.02; done; bash -c 'cat </dev/tcp/127.0.0.1/8000'";
/// Reads all writable memory of the processes that its arguments name, and prints which words of its
/// input are in any.
const SEARCH: &str = "
import os, sys
def contents(pid):
    with open(f'/proc/{pid}/mem', 'rb', 0) as memory:
        for place, mode, *_ in map(str.split, open(f'/proc/{pid}/maps')):
            start, end = (int(bound, 16) for bound in place.split('-'))
            if mode.startswith('rw') and end - start < 256 << 20:
                yield os.pread(memory.fileno(), end - start, start)
words = input().split()
print(*sorted({word for pid in sys.argv[1:] for part in contents(pid) for word in words if word.encode() in part}))";

struct Secret(String);

impl Secret {
    async fn store(http: &Http) -> Self {
        let value = format!("sk-{}", hex::encode(rand::random::<[u8; 16]>()));
        let (code, reply) = http.put("secrets/key", json!({"value": value})).await;
        assert!(matches!(code, 200 | 201), "{reply}");
        Self(value)
    }

    fn header(&self) -> String {
        format!("Bearer {}", self.0)
    }

    /// The header as a sandbox sees it echoed.
    fn masked(&self) -> String {
        format!("Bearer {}", "*".repeat(self.0.len()))
    }

    /// Every request for one of `hosts` had it, and no other did.
    #[track_caller]
    fn assert_went_only_to(&self, hosts: &[&str], seen: &[Value]) {
        let requests: Vec<_> = seen.iter().filter_map(|it| Some((it["host"].as_str()?, it))).collect();
        for (host, request) in &requests {
            let is_meant = hosts.contains(host);
            assert_eq!(request["key"], if is_meant { self.header() } else { String::new() }, "{request}");
            assert!(!is_meant || request["at"] == SITES, "{request}");
        }
        assert!(hosts.iter().all(|host| requests.iter().any(|(seen, _)| seen == host)), "{seen:?}");
    }
}

fn headers_for(hosts: &[&str]) -> Value {
    let header =
        |host| json!({"host": host, "header": "Authorization", "secret": "key", "prefix": "Bearer "});
    hosts.iter().map(header).collect()
}

fn is_under(folder: &Path, text: &str) -> bool {
    let found =
        Command::new("grep").args(["-rqsF", "--exclude=disk", "-D", "skip", text]).arg(folder).status();
    found.unwrap().success()
}

/// Keeps a link to each file of the checkpoints that are in the clear under `folder`. It never returns.
async fn keep_checkpoints(folder: &Path, into: &Path) {
    fn files_under(folder: &Path) -> Vec<PathBuf> {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
    }
    fs::create_dir(into).unwrap();
    loop {
        for file in files_under(folder) {
            let _ = fs::hard_link(&file, into.join(file.to_string_lossy().replace('/', "-")));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn order(http: &Http, path: &str, body: Value) -> Value {
    let (code, reply) = http.post(&format!("sandboxes/{path}"), body).await;
    assert!(matches!(code, 200 | 201), "{path}: {reply}");
    reply
}

fn claim_of(id: &str, more: Value) -> Value {
    let mut claim = json!({"id": id, "cpu_millis": 2000, "memory_mib": 512, "network": "outbound"});
    claim.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    claim
}

/// Both a program that has run all along and a new one trust the sandbox's authority. Gives that.
async fn assert_calls(http: &Http, sandbox: &str, secret: &Secret) -> String {
    let said = run(http, sandbox, &format!("{ASK_SERVICE}; echo; curl -sS https://api.test/")).await;
    assert_eq!(said, format!("{0}{1}\n{0}", secret.masked(), MARKER.to_uppercase()), "in {sandbox}");
    run(http, sandbox, "cat /etc/sandfleet/authority.pem").await
}

fn a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has(driver: &str) {
    on_stand_in_host(async || {
        let (sites, cluster) = tokio::join!(Sites::start(), Cluster::start(""));
        let (http, home) = (&cluster.http, cluster.home.path());
        let workers = if driver == "bubblewrap" { &["w1"][..] } else { &["w1", "w2"] };
        let _agents = join_all(workers.iter().map(|id| sites.worker(&cluster, id, driver))).await;
        let (secret, hosts) = (Secret::store(http).await, ["git.test", "pypi.test", "api.test"]);
        let egress = json!({"allow": hosts, "headers": headers_for(&hosts)});
        let service = json!(["node", "-e", SERVICE, MARKER]);
        let sandbox = http.claim(claim_of("a", json!({"egress": egress, "command": service}))).await;

        let work = "git clone -q https://git.test/repo && git -C repo log --format=%s
            python3 -m pip -q install --disable-pip-version-check --no-compile -t lib -i https://pypi.test/simple greeting
            python3 lib/greeting.py
            curl -s https://other.test/ || curl -s --connect-to ::api.test: https://other.test/ || echo closed";
        assert_eq!(run(http, "a", work).await, "cloned\ninstalled\nclosed");
        let authority = assert_calls(http, "a", &secret).await;
        let seen = sites.take_seen();
        secret.assert_went_only_to(&hosts, &seen);
        assert!(!json!(seen).to_string().contains("other.test"), "{seen:?}");
        assert!(processes_with(&secret.0).is_empty());

        if driver == "bubblewrap" {
            let guest = guest_pid(&sandbox_folders(&cluster.agent_folder("w1"))[0]);
            let children = fs::read_to_string(format!("/proc/{guest}/task/{guest}/children")).unwrap();
            let search = format!("echo $0 | python3 -IS -c \"$1\" {guest} {children}");
            let words = format!("{} {}", secret.0, MARKER.to_uppercase());
            let found = Command::new("sh").args(["-c", &search, &words, SEARCH]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&found.stdout).trim(), MARKER.to_uppercase(), "{found:?}");
            let root = PathBuf::from(format!("/proc/{guest}/root"));
            assert!(is_under(&root.join("home"), "installed"));
            assert!(
                !["home", "etc", "tmp", "var", "dev/shm"]
                    .iter()
                    .any(|it| is_under(&root.join(it), &secret.0))
            );
        } else {
            let target = if sandbox["status"]["worker"] == "w1" { "w2" } else { "w1" };
            let (chunks, kept) = (cluster.agent_folder(target).join("chunks"), home.join("kept"));
            tokio::select! {
                _ = order(http, "a/move?timeout=50s", json!({})) => {}
                () = keep_checkpoints(&chunks, &kept) => {}
            }
            assert!(is_under(&kept, &MARKER.to_uppercase()) && is_under(&kept, "greeting-1.0.dist-info"));
            // The sandbox may still know the address.
            assert_web(http, "a", &[(&format!("https {SITES} api.test"), &secret.masked())]).await;
            assert_eq!(assert_calls(http, "a", &secret).await, authority);
            assert_ne!(http.get("sandboxes/a/egress").await.1["refused"][0], Value::Null);

            let forked = order(http, "a/fork", json!({"memory": true})).await;
            let fork = forked["items"][0]["sandbox"]["id"].as_str().unwrap_or_else(|| panic!("{forked}"));
            assert_ne!(assert_calls(http, fork, &secret).await, authority);
            // Its chain is longer, and these two read that with other libraries than curl's.
            assert_web(http, fork, &[("trust api.test", "trusted")]).await;
            assert_eq!(run(http, fork, "git -C repo fetch -q; echo $?").await, "0");
            assert_eq!(http.get(&format!("sandboxes/{fork}/egress")).await.1["refused"], json!([]));
            secret.assert_went_only_to(&["api.test", "git.test"], &sites.take_seen());
        }
        assert!(!is_under(home, &secret.0));
        assert_release_leaves_nothing(&cluster, workers).await;
    });
}

#[test]
fn on_bubblewrap_a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has() {
    a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has("bubblewrap");
}

#[test]
fn on_runc_a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has() {
    a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has("runc");
}

#[test]
fn on_runsc_a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has() {
    a_sandbox_clones_installs_and_calls_with_a_secret_that_it_never_has("runsc");
}

#[test]
fn each_request_for_the_host_gets_its_header_and_no_response_or_other_server_has_it() {
    on_stand_in_host(async || {
        let (sites, cluster) = tokio::join!(Sites::start(), Cluster::start(""));
        let (http, mut agent) = (&cluster.http, sites.worker(&cluster, "w1", "bubblewrap").await);
        let secret = Secret::store(http).await;
        http.claim(claim_of("a", json!({"command": ["node", "-e", SERVICE, MARKER]}))).await;
        assert_web(http, "a", &[("trust api.test", "untrusted")]).await;
        // Each of these would beat a program's own settings.
        let variables = "echo $REQUESTS_CA_BUNDLE $CURL_CA_BUNDLE $GIT_SSL_CAINFO";
        assert_eq!(run(http, "a", variables).await, "");
        set_egress(http, "a", json!({"headers": headers_for(&["api.test", "forged.test"])})).await;
        assert_eq!(run(http, "a", variables).await, ["/etc/sandfleet/ca-bundle.pem"; 3].join(" "));
        assert_calls(http, "a", &secret).await;

        let masked = secret.masked();
        let attempts = [
            ("trust api.test", "trusted"),
            ("trust other.test", "untrusted"),
            ("https api.test api.test api.test api.test", &format!("{masked},{masked}")),
            ("plain api.test api.test other.test api.test", &format!("{masked},ok,{masked}")),
            ("https other.test", "ok"),
            ("path api.test / the-sandboxs-own", &masked),
            ("path api.test /gzip", &masked),
            ("path api.test /unsized", &masked),
            ("path api.test /brotli", "502"),
            ("upload api.test", "whole"),
            ("stream api.test", &format!("first,{masked}")),
            ("upgrade api.test", &masked),
            // No other server gets it by the sandbox's choice of an address, a name or a handshake.
            (&format!("plain {ELSEWHERE} api.test"), &masked),
            (&format!("https {ELSEWHERE} api.test"), &masked),
            ("https api.test api.test other.test", "reset"),
            ("https forged.test", "502"),
        ];
        assert_web(http, "a", &attempts).await;
        secret.assert_went_only_to(&["api.test"], &sites.take_seen());

        agent.kill().await;
        agent.start_again();
        agent.until_it_says("adopted=1").await;
        assert_web(http, "a", &[("https api.test", &masked)]).await;
        secret.assert_went_only_to(&["api.test"], &sites.take_seen());
        let last_key = async || {
            run(http, "a", "curl -s https://api.test/").await;
            sites.take_seen().pop().unwrap()["key"].clone()
        };
        let changed = Secret::store(http).await;
        until("the new value is sent", async || last_key().await == changed.header()).await;
        assert!(![secret, changed].iter().any(|it| is_under(cluster.home.path(), &it.0)));
        http.delete("secrets/key").await;
        until("no value is sent", async || {
            run(http, "a", "curl -sk https://api.test/").await;
            sites.take_seen().pop().unwrap()["key"] == ""
        })
        .await;
        assert_release_leaves_nothing(&cluster, &["w1"]).await;
    });
}

#[test]
fn a_sandbox_from_a_template_trusts_its_own_authority_and_no_earlier_one() {
    on_stand_in_host(async || {
        let (sites, cluster) = tokio::join!(Sites::start(), Cluster::start(""));
        let (http, _agent) = (&cluster.http, sites.worker(&cluster, "w1", "runc").await);
        let secret = Secret::store(http).await;
        let egress = json!({"allow": ["api.test"], "headers": headers_for(&["api.test"])});

        // The service starts in a sandbox that has no headers.
        http.claim(claim_of("source", json!({"command": ["node", "-e", SERVICE, MARKER]}))).await;
        run(http, "source", "until [ -e listens ]; do sleep 0.02; done").await;
        order(http, "source/snapshot", json!({"name": "service", "memory": true})).await;
        http.claim(claim_of("copy", json!({"template": "service"}))).await;
        // This one gets its headers while it has no worker.
        assert_eq!(http.post("sandboxes/copy/pause?wait=hibernated&timeout=50s", json!({})).await.0, 200);
        set_egress(http, "copy", egress.clone()).await;
        order(http, "copy/resume?timeout=50s", json!({})).await;
        http.claim(claim_of("twin", json!({"template": "service", "egress": egress}))).await;
        assert_ne!(assert_calls(http, "copy", &secret).await, assert_calls(http, "twin", &secret).await);

        let root = cluster.home.path().join("image");
        ["bin", "etc/ssl/certs"].iter().for_each(|folder| fs::create_dir_all(root.join(folder)).unwrap());
        fs::copy(which::which("busybox").expect("install busybox-static"), root.join("bin/busybox")).unwrap();
        ["sh", "cat", "wget"].iter().for_each(|it| symlink("busybox", root.join("bin").join(it)).unwrap());
        fs::write(root.join("etc/ssl/certs/ca-certificates.crt"), "the image's own").unwrap();
        json_of(cluster.cli("template add image --disk-mib 192 --warm 1 --image").arg(root)).await;
        until("one is warm", async || {
            http.get("pools/default/plan").await.1.to_string().contains("\"ready\":1")
        })
        .await;
        http.claim(json!({"id": "warm", "template": "image", "network": "outbound", "egress": egress})).await;
        assert_eq!(run(http, "warm", "wget -qO- http://api.test/").await, secret.masked());
        let bundle = "cat /etc/ssl/certs/ca-certificates.crt";
        let authority = run(http, "warm", "cat /etc/sandfleet/authority.pem").await;
        assert_eq!(run(http, "warm", bundle).await, format!("the image's own\n{authority}"));
        order(http, "warm/snapshot", json!({"name": "files"})).await;
        http.claim(json!({"id": "later", "template": "files"})).await;
        assert_eq!(run(http, "later", &format!("{bundle}; echo $SSL_CERT_FILE")).await, "the image's own");
        json_of(&mut cluster.cli("template set image --warm 0")).await;
        assert_release_leaves_nothing(&cluster, &["w1"]).await;
    });
}
