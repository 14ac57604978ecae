//! The E2B routes, and the real SDKs.

use std::fs;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use sandfleet_events::e2b_key_of;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    Cluster, Home, Http, Process, TOKEN, assert_has, assert_says, dev_file, dev_options, eventually,
    in_clean_environment, outcome, repository, sandbox_folders, sandfleet, until,
};

/// Answers with the head of the request.
const ECHO_SERVER: &str = r#"
import re, socketserver
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        head = re.sub(rb"(?m)^[\w-]+:", lambda name: name[0].lower(), head)
        self.wfile.write(b"HTTP/1.0 200 OK\r\nSet-Cookie: a=b\r\n\r\n" + head)
socketserver.TCPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

fn installed(path: &str) -> PathBuf {
    let path = repository().join(path);
    assert!(path.exists(), "{} is missing: run tests/e2b/setup.sh", path.display());
    path
}

fn python(age: &str, home: &Path) -> Command {
    in_clean_environment(installed(&format!("tests/e2b/.venvs/{age}/bin/python")).to_str().unwrap(), home)
}

/// The test's client adds a bearer token, which a key overrides and the data plane ignores.
async fn send(http: &Http, route: &str, headers: &[(&str, &str)], body: Value) -> (u16, HeaderMap, String) {
    let (method, path) = route.split_once(' ').unwrap();
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let (head, body) = http.send(method, path, headers, body).await.unwrap().into_parts();
    let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
    (head.status.as_u16(), head.headers, text)
}

async fn call(http: &Http, route: &str, headers: &[(&str, &str)], body: Value) -> (u16, Value) {
    let (status, _, text) = send(http, route, headers, body).await;
    (status, serde_json::from_str(&text).unwrap_or_default())
}

#[track_caller]
fn assert_refused((status, error): (u16, Value), expected: u16, words: &str) {
    assert_eq!((status, &error["code"]), (expected, &json!(expected)), "{error}");
    assert_says(error["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn the_sdks_of_both_generations_work_through_the_leader_and_through_a_standby() {
    let cluster = Cluster::start("").await;
    let (_agent, (_server, standby)) = (cluster.real_worker().await, cluster.another_server());
    let key = e2b_key_of(&cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;
    installed("tests/e2b/node_modules");

    let mut programs = Vec::new();
    for (age, api, sandboxes) in [("old", &cluster.http, &standby), ("new", &standby, &cluster.http)] {
        let (mut python, mut node) =
            (python(age, cluster.home.path()), in_clean_environment("node", cluster.home.path()));
        python.arg(repository().join("tests/e2b/drive.py"));
        node.arg(repository().join("tests/e2b/drive.js")).arg(age);
        for mut program in [python, node] {
            program.envs([
                ("E2B_API_URL", &api.url),
                ("E2B_SANDBOX_URL", &sandboxes.url),
                ("E2B_API_KEY", &key),
            ]);
            programs.push(program);
        }
    }
    for (code, stdout, stderr) in join_all(programs.iter_mut().map(outcome)).await {
        assert_eq!((code, stdout.as_str()), (0, "passed\n"), "{stderr}");
    }
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn the_sdks_keep_memory_through_hibernation_and_in_copies_that_have_their_own_tokens() {
    let cluster = Cluster::start("[leases]\nhibernate_after = '0s'").await;
    let _agent = cluster.worker_with("runc").await;
    let token = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let url = &cluster.http.url;
    let mut programs = ["old", "new"].map(|age| python(age, cluster.home.path()));
    for program in &mut programs {
        program.arg(repository().join("tests/e2b/memory.py")).env("TOKEN", &token);
        program.envs([("E2B_API_URL", url), ("E2B_SANDBOX_URL", url), ("E2B_API_KEY", &e2b_key_of(&token))]);
    }
    for (code, stdout, stderr) in join_all(programs.iter_mut().map(outcome)).await {
        assert_eq!((code, stdout.as_str()), (0, "passed\n"), "{stderr}");
    }
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn the_readmes_example_runs_on_dev_with_the_variables_that_it_prints() {
    let readme = fs::read_to_string(repository().join("README.md")).unwrap();
    let example = readme.split_once("```python\n").unwrap().1.split_once("```").unwrap().0;
    assert!(example.lines().count() <= 10, "{example}");

    let home = Home::new();
    let mut command = sandfleet(home.path());
    command.args(dev_options(home.path(), ""));
    let mut dev = Process::start(command, home.path().join("dev.log"));
    let (file, http) = dev_file(home.path(), &Value::Null).await;
    let secret = sandfleet_events::secret_in_e2b_key(file["e2b"]["E2B_API_KEY"].as_str().unwrap()).unwrap();
    assert_has(
        &Http::new(&http.url, &secret).get("whoami").await.1,
        json!({"role": "tenant", "tenant": "default"}),
    );
    assert!(file["e2b"]["E2B_DOMAIN"].as_str().unwrap().starts_with("localhost:"));
    let mut python = python("new", home.path());
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY", "E2B_DOMAIN"] {
        let value = file["e2b"][name].as_str().unwrap();
        dev.until_it_says(&format!(" {name}={value}")).await;
        python.env(name, value);
    }
    let (code, stdout, stderr) = outcome(python.args(["-c", example])).await;
    assert_eq!((code, stdout.split_whitespace().collect::<Vec<_>>()), (0, vec!["42", "42"]), "{stderr}");
    until("the sandbox is gone", async || sandbox_folders(&home.path().join("agents/w1")).is_empty()).await;
    dev.signal(rustix::process::Signal::TERM);
    dev.exit_code().await;
}

#[tokio::test]
async fn a_sandbox_opens_only_to_its_own_token_which_outlasts_the_server_and_is_never_logged() {
    let mut cluster = Cluster::start("[e2b]\ndomain = 'sandboxes.test'\nallow_offline = true").await;
    let agent = cluster.start_agent("w1", "--driver bubblewrap --no-outbound");
    let http = cluster.http.clone();
    http.until("workers/w1", json!({"status": {"ready": true}})).await;
    let native = http.claim(json!({"id": "web", "command": ["python3", "-c", ECHO_SERVER]})).await;
    let (status, sandbox) = call(&http, "POST /v2/sandboxes/web/connect", &[], json!({})).await;
    assert_eq!(status, 200);
    assert_has(&sandbox, json!({"sandboxID": native["uid"], "domain": "sandboxes.test"}));
    let [id, token, traffic] =
        ["sandboxID", "envdAccessToken", "trafficAccessToken"].map(|name| sandbox[name].as_str().unwrap());
    let (_, other) =
        call(&http, "POST /sandboxes", &[], json!({"secure": false, "allow_internet_access": true})).await;
    let other_path = format!("GET /sandboxes/{}", other["sandboxID"].as_str().unwrap());
    assert_has(&call(&http, &other_path, &[], Value::Null).await.1, json!({"allowInternetAccess": false}));
    let listed = json!({"network": {"denyOut": ["203.0.113.0/24"]}});
    assert_refused(
        call(&http, "POST /sandboxes", &[], listed).await,
        400,
        "no worker of pool default offers",
    );

    cluster.server.kill().await;
    cluster.server.start_again();
    http.until_leading().await;
    let with = |token| [("e2b-sandbox-id", id), ("x-access-token", token)];
    for wrong in ["", traffic, other["envdAccessToken"].as_str().unwrap()] {
        assert_refused(
            call(&http, "POST /process.Process/List", &with(wrong), json!({})).await,
            401,
            "X-Access-Token",
        );
    }
    assert_eq!(call(&http, "POST /process.Process/List", &with(token), json!({})).await.0, 200);
    assert_refused(
        call(&http, "GET /files?path=/etc/passwd", &[], Value::Null).await,
        401,
        "no sandbox is named",
    );
    assert_refused(call(&http, "GET /archive?path=/", &with(token), Value::Null).await, 501, "not supported");

    http.shell("web", "echo '<script>' > /tmp/page.html").await;
    let (_, headers, page) = send(&http, "GET /files?path=/tmp/page.html", &with(token), Value::Null).await;
    assert_eq!(
        (page.as_str(), headers["content-type"].as_bytes()),
        ("<script>\n", &b"application/octet-stream"[..])
    );
    assert_says(headers["content-security-policy"].to_str().unwrap(), "sandbox");

    let port =
        |token| [("e2b-sandbox-id", id), ("e2b-sandbox-port", "8000"), ("e2b-traffic-access-token", token)];
    assert_refused(call(&http, "GET /ui/", &port(""), Value::Null).await, 403, "port is not public");
    let answered = async || {
        Some(send(&http, "GET /ui/?a=b", &port(traffic), Value::Null).await).filter(|answer| answer.0 == 200)
    };
    let (_, headers, echo) = eventually("the port answers", answered).await;
    assert!(echo.starts_with("GET /ui/?a=b ") && !echo.contains(traffic) && !echo.contains(TOKEN), "{echo}");
    assert!(headers["cache-control"] == "no-store" && !headers.contains_key("set-cookie"), "{headers:?}");
    let mut by_name = Command::new("python3");
    let fetch = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); \
                 c.request('GET', '/v1/status', headers={'Host': sys.argv[2], 'X-Access-Token': sys.argv[3]}); \
                 r = c.getresponse(); print(r.getheader('Set-Cookie'), r.read().decode())";
    by_name.args([
        "-c",
        fetch,
        http.url.trim_start_matches("http://"),
        &format!("8000-{id}.sandboxes.test"),
        token,
    ]);
    assert_says(&outcome(&mut by_name).await.1, "a=b GET /v1/status ");

    let records = format!("{:?}{}{}", http.history("").await, cluster.server.log(), agent.log());
    assert!(records.contains(id) && !records.contains(token) && !records.contains(traffic));
    let auditor = cluster.nats_url_with(&cluster.token(json!({"role": "auditor"})).await);
    let auditor =
        sandfleet_bus::internal::Bus::connect(&auditor.parse().unwrap(), Default::default(), "test")
            .await
            .unwrap();
    let mut jetstream = auditor.jetstream();
    assert!(jetstream.get_stream("SANDFLEET_local_LOG").await.is_ok());
    jetstream.set_timeout(std::time::Duration::from_millis(200));
    assert!(
        jetstream.get_stream_no_info("SANDFLEET_local_KEYS").await.unwrap().get_raw_message(1).await.is_err()
    );
    cluster.nats.until_it_says("STREAM.MSG.GET.SANDFLEET_local_KEYS").await;
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn calls_keep_to_rights_and_tenants_and_what_is_lacking_is_refused_by_name() {
    let cluster = Cluster::start("[leases]\nmax_wait = '2s'").await;
    let (http, acme) = (&cluster.http, cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
    let once = [("x-api-key", acme.as_str()), ("idempotency-key", "once")];
    let (status, headers, text) = send(http, "POST /v2/sandboxes", &once, json!({})).await;
    assert!(
        status == 503 && headers["should-retry"] == "false" && text.contains("no worker could take"),
        "{text}"
    );

    let _agent = cluster.simulated_workers(1).await;
    let (status, sandbox) = call(http, "POST /v2/sandboxes", &once, json!({})).await;
    assert_eq!(status, 201, "{sandbox}");
    assert_eq!(call(http, "POST /v2/sandboxes", &once, json!({})).await, (201, sandbox.clone()));
    assert_refused(call(http, "POST /v2/sandboxes", &once, json!({"timeout": 9})).await, 409, "another body");

    let path = format!("/sandboxes/{}", sandbox["sandboxID"].as_str().unwrap());
    let viewer = cluster.token(json!({"role": "viewer", "tenant": "acme"})).await;
    let stranger = cluster.token(json!({"role": "tenant", "tenant": "other"})).await;
    let as_caller = async |key: &str, method: &str, rest: &str| {
        call(http, &format!("{method} {path}{rest}"), &[("x-api-key", &e2b_key_of(key))], Value::Null).await
    };
    assert_has(&as_caller(&acme, "GET", "").await.1, json!({"envdAccessToken": sandbox["envdAccessToken"]}));
    assert_has(&as_caller(&viewer, "GET", "").await.1, json!({"state": "running", "envdAccessToken": null}));
    for (method, rest) in [("POST", "/connect"), ("POST", "/pause"), ("POST", "/fork"), ("DELETE", "")] {
        assert_refused(as_caller(&viewer, method, rest).await, 403, "role viewer");
        assert_refused(as_caller(&stranger, method, rest).await, 404, "was not found");
        assert_refused(as_caller("unknown", method, rest).await, 401, "not known");
    }
    assert_eq!(
        call(http, "GET /v2/sandboxes", &[("x-api-key", &stranger)], Value::Null).await,
        (200, json!([]))
    );

    let network = json!({"allowOut": ["203.0.113.7"], "denyOut": ["0.0.0.0/0"]});
    let wanted =
        json!({"cpuCount": 2, "memoryMB": 64, "metadata": {"a": "b"}, "autoPause": true, "network": network});
    let (_, made) = call(http, "POST /v2/sandboxes", &[], wanted).await;
    let spec = json!({"cpu_millis": 2000, "memory_mib": 64, "labels": {"a": "b"}, "on_deadline": "pause", "ttl_seconds": 300,
                      "network": "outbound", "egress": {"allow": ["203.0.113.7"], "deny": ["0.0.0.0/0"]}});
    assert_has(
        &http.get(&format!("sandboxes/{}", made["sandboxID"].as_str().unwrap())).await.1["spec"],
        spec,
    );

    for (route, body, status, words) in [
        ("POST /sandboxes", json!({"colour": 1}), 400, "colour"),
        ("POST /sandboxes", json!({"templateID": "nope"}), 400, "no template nope"),
        (
            "POST /sandboxes",
            json!({"volumeMounts": [{"name": "v", "path": "/v"}]}),
            400,
            "there is no volume v",
        ),
        (
            "POST /sandboxes",
            json!({"autoPause": true, "autoPauseMemory": false, "autoResume": {"enabled": true}}),
            400,
            "that no call wakes",
        ),
        ("POST /sandboxes", json!({"network": {"maskRequestHost": "a b"}}), 400, "is not a host"),
        (&format!("POST {path}/connect"), json!({"memoryMB": 1}), 400, "memoryMB is not supported"),
        (&format!("PUT {path}/network"), json!({"allowOut": ["example.com"]}), 400, "put 0.0.0.0/0"),
        ("GET /v2/sandboxes?limit=101", Value::Null, 400, "limit"),
        ("GET /v2/sandboxes?colour=red", Value::Null, 400, "colour"),
        ("PATCH /templates/base", json!({}), 501, "docs/e2b.md"),
        ("GET /teams", Value::Null, 501, "/teams"),
    ] {
        assert_refused(call(http, route, &once[..1], body).await, status, words);
    }

    // This claim would otherwise end as `no_capacity`.
    let too_large = call(http, "POST /sandboxes", &[], json!({"cpuCount": 1000}));
    let waiting = eventually("the claim waits", async || http.list("sandboxes?state=pending").await.pop());
    let claim = tokio::select! {
        answer = too_large => panic!("{answer:?}"),
        claim = waiting => claim,
    };
    let ended = http
        .until(&format!("sandboxes/{}", claim["id"].as_str().unwrap()), json!({"status": {"state": "ended"}}))
        .await;
    assert_eq!(ended["status"]["reason"], "released");
}

#[tokio::test]
async fn access_tokens_and_signed_urls_end_with_their_api_key_and_outlive_a_rotation() {
    use base64::Engine;
    use sha2::Digest;

    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    let wanted = json!({"role": "tenant", "tenant": "acme"});
    let (revoked, kept) = (http.post("tokens", wanted.clone()).await.1, cluster.token(wanted).await);
    let key = [("x-api-key", revoked["token"].as_str().unwrap())];
    let (status, made) =
        call(http, "POST /sandboxes", &key, json!({"templateID": "base", "allow_internet_access": false}))
            .await;
    assert_eq!(status, 201, "{made}");
    let id = made["sandboxID"].as_str().unwrap();
    let joined =
        call(http, &format!("POST /sandboxes/{id}/connect"), &[("x-api-key", &kept)], json!({})).await.1;
    // For a file with the token, for the same by a signed URL, and for a port that nothing listens on.
    let statuses = async |handle: &Value| {
        let [token, traffic] =
            ["envdAccessToken", "trafficAccessToken"].map(|name| handle[name].as_str().unwrap());
        let signature = base64::prelude::BASE64_STANDARD_NO_PAD
            .encode(sha2::Sha256::digest(format!("/etc/passwd:read::{token}")));
        let signed = format!("GET /files?path=/etc/passwd&signature=v1_{}", signature.replace('+', "%2B"));
        let port = [("e2b-sandbox-id", id), ("e2b-sandbox-port", "9"), ("e2b-traffic-access-token", traffic)];
        [
            send(
                http,
                "GET /files?path=/etc/passwd",
                &[("e2b-sandbox-id", id), ("x-access-token", token)],
                Value::Null,
            )
            .await
            .0,
            send(http, &signed, &[], Value::Null).await.0,
            send(http, "GET /", &port, Value::Null).await.0,
        ]
    };
    assert_eq!(http.raw("POST", "operator/keys/rotate", "").await.0, 200);
    assert_eq!([statuses(&made).await, statuses(&joined).await], [[200, 200, 502]; 2]);
    assert_eq!(http.delete(&format!("tokens/{}", revoked["id"].as_str().unwrap())).await.0, 200);
    assert_eq!([statuses(&made).await, statuses(&joined).await], [[401, 401, 403], [200, 200, 502]]);
    http.delete("sandboxes?tenant=acme").await;
    cluster.until_worker_is_clean().await;
}
