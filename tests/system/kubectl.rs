//! The Kubernetes API's conventions, as the real kubectl and a plain client meet them in `dev`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    Home, Http, Process, assert_has, assert_says, dev_file, dev_options, in_clean_environment, outcome,
    refusal_of, repository, sandfleet, signal, soon, until,
};

const GROUP: &str = "/apis/agents.x-k8s.io/v1beta1";
const MERGE: &str = "application/merge-patch+json";

struct Dev {
    file: Value,
    fleet: Http,
    /// The Kubernetes API, with the admin's token.
    api: Http,
    _process: Process,
    home: Home,
}

struct Watch {
    body: Incoming,
    unread: Vec<u8>,
}

fn sandbox(name: &str, labels: Value) -> Value {
    json!({
        "apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox",
        "metadata": {"name": name, "labels": labels, "annotations": {"sandfleet/network": "none"}},
        "spec": {"podTemplate": {"spec": {"containers": [{"name": "main", "image": "base"}]}}},
    })
}

fn sandboxes(namespace: &str, rest: &str) -> String {
    format!("{GROUP}/namespaces/{namespace}/sandboxes{rest}")
}

fn names(list: &Value) -> Vec<&str> {
    list["items"].as_array().unwrap().iter().map(|item| item["metadata"]["name"].as_str().unwrap()).collect()
}

impl Dev {
    async fn start() -> Self {
        let home = Home::new();
        let data = home.path().join("data");
        let mut command = sandfleet(home.path());
        command.args(dev_options(&data, "--driver simulated --workers 2"));
        let process = Process::start(command, home.path().join("dev.log"));
        let (file, fleet) = dev_file(&data, &Value::Null).await;
        let api = Http::new(file["kubernetes_router"].as_str().unwrap(), file["token"].as_str().unwrap());
        Self { file, fleet, api, _process: process, home }
    }

    fn kubeconfig(&self) -> PathBuf {
        self.file["kubeconfig"].as_str().unwrap().into()
    }

    /// `words` are split at spaces.
    fn kubectl(&self, words: &str) -> Command {
        let program = repository().join(".tools/kubernetes/bin/kubectl");
        assert!(program.exists(), "kubectl is missing: run `make test`");
        let mut command = in_clean_environment(program.to_str().unwrap(), self.home.path());
        command
            .current_dir(self.home.path())
            .env("KUBECONFIG", self.kubeconfig())
            .args(words.split_whitespace());
        command
    }

    /// What it prints, with single spaces.
    async fn run(&self, words: &str) -> String {
        let (code, stdout, stderr) = outcome(&mut self.kubectl(words)).await;
        assert_eq!((code, stderr.as_str()), (0, ""), "kubectl {words}: {stdout}");
        stdout.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    async fn refusal(&self, words: &str) -> String {
        refusal_of(&mut self.kubectl(words)).await
    }

    fn write(&self, name: &str, object: &Value) {
        fs::write(self.home.path().join(name), object.to_string()).unwrap();
    }

    async fn token(&self, body: Value) -> (String, String) {
        let (_, issued) = self.fleet.post("tokens", body).await;
        (issued["id"].as_str().unwrap().to_owned(), issued["token"].as_str().unwrap().to_owned())
    }

    async fn create(&self, namespace: &str, name: &str, labels: Value) -> Value {
        let (status, created) = self.api.post(&sandboxes(namespace, ""), sandbox(name, labels)).await;
        assert_eq!(status, 201, "{created}");
        created
    }

    async fn send(&self, method: &str, path: &str, media_type: &str, body: String) -> (u16, Value) {
        let answer = self.api.send(method, path, &[("content-type", media_type)], body).await.unwrap();
        let status = answer.status().as_u16();
        (status, serde_json::from_slice(&answer.into_body().collect().await.unwrap().to_bytes()).unwrap())
    }

    async fn patch(&self, namespace: &str, name: &str, metadata: Value) {
        let patch = json!({"metadata": metadata}).to_string();
        let (status, answer) =
            self.send("PATCH", &sandboxes(namespace, &format!("/{name}")), MERGE, patch).await;
        assert_eq!(status, 200, "{answer}");
    }

    async fn metric(&self, name: &str) -> u64 {
        let body = self.api.send("GET", "/metrics", &[], "").await.unwrap().into_body();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        let start = format!("sandfleet_kubernetes_{name} ");
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }
}

impl Watch {
    async fn open(api: &Http, namespace: &str, query: &str) -> Self {
        let answer =
            api.send("GET", &sandboxes(namespace, &format!("?watch=true&{query}")), &[], "").await.unwrap();
        assert_eq!(answer.status(), 200);
        Self { body: answer.into_body(), unread: Vec::new() }
    }

    async fn next(&mut self) -> Option<Value> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=searched + end).collect();
                return Some(serde_json::from_slice(&line).unwrap());
            }
            searched = self.unread.len();
            let frame = soon("the watch has an event", self.body.frame()).await?;
            self.unread.extend_from_slice(&frame.unwrap().into_data().unwrap());
        }
    }

    /// Such as `ADDED a`. It passes over changes of status.
    async fn next_arrival_or_departure(&mut self) -> String {
        loop {
            let event = self.next().await.unwrap();
            if event["type"] != "MODIFIED" {
                let name = event["object"]["metadata"]["name"].as_str().unwrap_or_else(|| panic!("{event}"));
                return format!("{} {name}", event["type"].as_str().unwrap());
            }
        }
    }

    async fn last(mut self) -> Value {
        let mut last = Value::Null;
        while let Some(event) = self.next().await {
            last = event;
        }
        last
    }
}

#[tokio::test]
async fn kubectl_manages_sandboxes_with_no_cluster_and_prints_each_refusal() {
    let dev = Dev::start().await;
    assert_eq!(fs::metadata(dev.kubeconfig()).unwrap().permissions().mode() & 0o077, 0);
    assert_says(
        &dev.run("api-resources").await,
        "sandboxwarmpools swp extensions.agents.x-k8s.io/v1beta1 true",
    );
    assert_says(&dev.run("explain sandbox.spec").await, "shutdownTime <string>");
    assert_says(&dev.run("version").await, "+sandfleet");

    dev.write("a.json", &sandbox("a", json!({"team": "x", "old": "1"})));
    assert_says(&dev.run("create -f a.json --dry-run=server").await, "created (server dry run)");
    assert_eq!(dev.fleet.list("sandboxes?").await.len(), 0);
    assert_eq!(dev.run("apply -f a.json").await, "sandbox.agents.x-k8s.io/a created");
    assert_says(&dev.refusal("create -f a.json").await, "(AlreadyExists)");
    assert_says(&dev.run("wait --for=condition=Ready sandbox/a").await, "condition met");
    assert_says(&dev.run("get sandboxes").await, "NAME READY REASON AGE a True");
    assert_says(
        &dev.run("get sandboxes -A -o wide").await,
        "NAMESPACE NAME READY REASON AGE NODE DEADLINE default a",
    );
    assert_says(&dev.run("describe sandbox a").await, "Events: <none>");
    assert_says(&dev.run("get namespaces").await, "default");
    assert_says(&dev.refusal("get sandbox b -n other").await, r#"sandboxes.agents.x-k8s.io "b" not found"#);

    let watching =
        Process::start(dev.kubectl("get sandboxes -w --output-watch-events"), dev.home.path().join("w.log"));
    watching.until_it_says("ADDED").await;
    assert_eq!(dev.run("apply -f a.json").await, "sandbox.agents.x-k8s.io/a unchanged");
    dev.write("a.json", &sandbox("a", json!({"team": "y"})));
    assert_eq!(dev.run("apply -f a.json").await, "sandbox.agents.x-k8s.io/a configured");
    watching.until_it_says("MODIFIED").await;
    dev.run(r#"patch sandbox a --type=json -p [{"op":"add","path":"/metadata/labels/j","value":"1"}]"#).await;
    assert_eq!(dev.run("get sandbox a -o jsonpath={.metadata.labels['team','j','old']}").await, "y 1");
    assert_says(&dev.refusal(r#"patch sandbox a -p {"spec":{}}"#).await, "merge-patch+json");
    assert_says(
        &dev.refusal(r#"patch sandbox a --type=merge -p {"metadata":{"resourceVersion":"1"}}"#).await,
        "(Conflict)",
    );

    dev.write("b.json", &sandbox("b", json!({"team": "x", "old": "1"})));
    assert_says(&dev.run("apply --server-side -f b.json").await, "serverside-applied");
    dev.run("label sandbox b own=1").await;
    dev.write("b.json", &sandbox("b", json!({"team": "x", "own": "2"})));
    assert_says(
        &dev.refusal("apply --server-side -f b.json").await,
        r#"conflict with "kubectl-label": .metadata.labels.own"#,
    );
    dev.run("apply --server-side --force-conflicts -f b.json").await;
    assert_eq!(
        dev.api.get(&sandboxes("default", "/b")).await.1["metadata"]["labels"],
        json!({"team": "x", "own": "2"})
    );

    let mut bad = sandbox("bad", json!({}));
    bad["spec"]["shutdownTyme"] = "soon".into();
    dev.write("bad.json", &bad);
    assert_says(&dev.refusal("create -f bad.json").await, r#"unknown field "spec.shutdownTyme""#);
    let (_, _, warning) =
        outcome(&mut dev.kubectl("create -f bad.json --validate=warn --dry-run=server")).await;
    assert_says(&warning, r#"Warning: unknown field "spec.shutdownTyme""#);
    dev.write("bad.json", &sandbox("Bad", json!({})));
    assert_says(&dev.refusal("create -f bad.json").await, r#"The Sandbox "Bad" is invalid: metadata.name"#);
    dev.write("c.json", &sandbox("c", json!({})));
    for reserved in ["sandfleet-builds", "lost-and-found"] {
        assert_says(&dev.refusal(&format!("create -f c.json -n {reserved}")).await, "(Forbidden)");
    }

    let extension = |kind: &str, spec: Value| json!({"apiVersion": "extensions.agents.x-k8s.io/v1beta1", "kind": kind, "metadata": {"name": "p"}, "spec": spec});
    let template = extension("SandboxTemplate", sandbox("p", json!({}))["spec"].take());
    let pool = extension("SandboxWarmPool", json!({"replicas": 0, "sandboxTemplateRef": {"name": "p"}}));
    dev.write("list.json", &json!({"apiVersion": "v1", "kind": "List", "items": [template, pool]}));
    dev.run("create -f list.json").await;
    for (words, replicas) in [("--replicas=2", 2), ("--current-replicas=2 --replicas=0", 0)] {
        dev.run(&format!("scale swp p {words}")).await;
        assert_eq!(dev.run("get swp p -o jsonpath={.spec.replicas}").await, replicas.to_string());
    }

    let (_, tenant) = dev.token(json!({"role": "tenant", "tenant": "acme"})).await;
    let (_, viewer) = dev.token(json!({"role": "viewer"})).await;
    dev.run(&format!("create -f c.json -n acme --token {tenant}")).await;
    assert_eq!(
        dev.run(&format!("get sandboxes -A -o name --token {tenant}")).await,
        "sandbox.agents.x-k8s.io/c"
    );
    assert_says(&dev.refusal(&format!("get sandboxes --token {tenant}")).await, "it is for namespace acme");
    assert_says(&dev.run(&format!("get sandboxes -n acme --token {viewer}")).await, "AGE c ");
    assert_says(
        &dev.refusal(&format!("delete sandbox a --dry-run=server --token {viewer}")).await,
        "its role is viewer",
    );
    assert_says(&dev.refusal("get sandboxes --token wrong").await, "You must be logged in");

    assert_says(&dev.run("delete sandbox a").await, "deleted");
    watching.until_it_says("DELETED").await;
    dev.run("delete sandboxes --all -A").await;
    assert_eq!(dev.fleet.list("sandboxes?").await.len(), 0);

    let renewed = rcgen::generate_simple_self_signed(["renewed".to_owned()]).unwrap();
    let folder = dev.home.path().join("data/kubernetes");
    fs::write(folder.join("cert.pem"), renewed.cert.pem()).unwrap();
    fs::write(folder.join("key.pem"), renewed.signing_key.serialize_pem()).unwrap();
    let trusting =
        "get --raw /readyz --tls-server-name renewed --certificate-authority data/kubernetes/cert.pem";
    until("the renewed certificate is in use", async || outcome(&mut dev.kubectl(trusting)).await.0 == 0)
        .await;
}

#[tokio::test]
async fn lists_are_paged_and_selected_and_bad_requests_change_nothing() {
    let dev = Dev::start().await;
    for (name, team) in [("e", "x"), ("d", "y"), ("c", "x"), ("b", "z"), ("a", "x")] {
        dev.create("one", name, json!({"team": team})).await;
    }
    for (query, expected) in [
        ("", "a b c d e"),
        ("labelSelector=team+notin+(x)", "b d"),
        ("labelSelector=team%3Dx&fieldSelector=metadata.name!%3Dc", "a e"),
        ("fieldSelector=metadata.name%3Dd", "d"),
    ] {
        assert_eq!(names(&dev.api.get(&sandboxes("one", &format!("?{query}"))).await.1).join(" "), expected);
    }
    let first = dev.api.get(&sandboxes("one", "?limit=2&labelSelector=team%3Dx")).await.1;
    let rest = format!(
        "?limit=2&labelSelector=team%3Dx&continue={}",
        first["metadata"]["continue"].as_str().unwrap()
    );
    let second = dev.api.get(&sandboxes("one", &rest)).await.1;
    let mut all = [names(&first), names(&second)].concat();
    all.sort_unstable();
    assert_eq!((names(&first).len(), all), (2, vec!["a", "c", "e"]));
    assert_eq!(second["metadata"], json!({"resourceVersion": first["metadata"]["resourceVersion"]}));

    let mut generated = sandbox("", json!({}));
    generated["metadata"]["generateName"] = "job-".into();
    let name = dev.api.post(&sandboxes("two", ""), generated).await.1["metadata"]["name"].take();
    assert!(name.as_str().is_some_and(|name| name.starts_with("job-") && name.len() == 9), "{name}");
    // Patches that race each other all hold.
    let label =
        async |number: usize| dev.patch("one", "a", json!({"labels": {format!("k{number}"): "1"}})).await;
    futures::future::join_all((0..8).map(label)).await;
    let labels = dev.api.get(&sandboxes("one", "/a")).await.1["metadata"]["labels"].take();
    assert_eq!(labels.as_object().unwrap().len(), 9, "{labels}");

    let json = "application/json";
    let doubling =
        vec![json!({"op": "copy", "from": "/spec", "path": "/spec/podTemplate/spec/containers/-"}); 40];
    let with = |pointer: &str, value: Value| {
        let mut object = sandbox("new", json!({}));
        *object.pointer_mut(pointer).unwrap() = value;
        object.to_string()
    };
    for (method, rest, media_type, body, code) in [
        ("GET", "?labelSelector=a+b", json, String::new(), 400),
        ("GET", "?fieldSelector=spec.x%3D1", json, String::new(), 400),
        ("GET", "?continue=nonsense", json, String::new(), 400),
        ("GET", "?watch=1&resourceVersion=x", json, String::new(), 400),
        ("GET", "/..%2F..%2Ftokens", json, String::new(), 404),
        ("POST", "", json, "{".to_owned(), 400),
        ("POST", "", json, "[".repeat(100_000), 400),
        ("POST", "", json, " ".repeat(2 << 20), 413),
        ("POST", "", "text/plain", with("/kind", "Sandbox".into()), 415),
        ("POST", "", json, with("/kind", "Pod".into()), 400),
        ("POST", "", json, with("/metadata", json!({"name": "new", "namespace": "two"})), 400),
        ("POST", "", json, with("/metadata/labels", json!({"a": 1})), 400),
        ("POST", "", json, with("/metadata/labels", json!({"a b": "1"})), 422),
        ("POST", "?dryRun=true", json, with("/kind", "Sandbox".into()), 400),
        ("PUT", "/new", json, with("/kind", "Sandbox".into()), 404),
        ("PATCH", "/a", MERGE, r#"{"metadata": {"name": "z"}}"#.to_owned(), 400),
        ("PATCH", "/a", MERGE, r#"{"metadata": {"finalizers": ["a/b"]}}"#.to_owned(), 422),
        ("PATCH", "/a", MERGE, "7".to_owned(), 400),
        ("PATCH", "/a", "application/json-patch+json", json!(doubling).to_string(), 413),
        ("DELETE", "/a", json, r#"{"preconditions": {"uid": "another"}}"#.to_owned(), 409),
        ("DELETE", "/a", json, r#"{"propagationPolicy": "Orphan"}"#.to_owned(), 400),
        ("DELETE", "?dryRun=All", json, String::new(), 200),
    ] {
        let (status, answer) = dev.send(method, &sandboxes("one", rest), media_type, body).await;
        assert_eq!((status, answer["kind"].as_str()), (code, Some("Status")), "{method} {rest}: {answer}");
    }
    let stranger = Http::new(&dev.api.url, "");
    let named = [("x-remote-user", "admin"), ("x-remote-group", "system:masters")];
    assert_eq!(stranger.send("GET", &sandboxes("one", ""), &named, "").await.unwrap().status(), 401);

    assert_eq!(dev.api.delete(&sandboxes("one", "?labelSelector=team%3Dx")).await.0, 200);
    assert_eq!(
        names(&dev.api.get(&format!("{GROUP}/sandboxes")).await.1),
        ["b", "d", name.as_str().unwrap()]
    );
}

#[tokio::test]
async fn watches_miss_nothing_share_one_feed_and_outlast_a_restart_but_not_their_token() {
    let dev = Dev::start().await;
    dev.create("one", "gone", json!({"team": "x"})).await;
    dev.create("one", "kept", json!({"team": "x"})).await;
    let listed = dev.api.get(&sandboxes("one", "")).await.1["metadata"]["resourceVersion"].take();
    let since = format!("resourceVersion={}", listed.as_str().unwrap());
    dev.api.delete(&sandboxes("one", "/gone")).await;
    dev.create("one", "other", json!({})).await;
    dev.create("one", "new", json!({"team": "x"})).await;

    // Nobody was watching when those happened.
    let mut selected = Watch::open(&dev.api, "one", &format!("{since}&labelSelector=team")).await;
    assert_eq!(selected.next_arrival_or_departure().await, "DELETED gone");
    assert_eq!(selected.next_arrival_or_departure().await, "ADDED new");
    dev.patch("one", "other", json!({"labels": {"team": "y"}})).await;
    assert_eq!(selected.next_arrival_or_departure().await, "ADDED other");
    dev.patch("one", "kept", json!({"labels": null})).await;
    assert_eq!(selected.next_arrival_or_departure().await, "DELETED kept");

    let streamed =
        "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true&timeoutSeconds=1";
    let mut informer = Watch::open(&dev.api, "one", streamed).await;
    for _ in 0..3 {
        assert_has(&informer.next().await.unwrap(), json!({"type": "ADDED"}));
    }
    let end = json!({"type": "BOOKMARK", "object": {"metadata": {"annotations": {"k8s.io/initial-events-end": "true"}}}});
    assert_has(&informer.next().await.unwrap(), end);
    let bookmark = informer.last().await;
    assert_has(&bookmark, json!({"type": "BOOKMARK", "object": {"kind": "Sandbox"}}));

    let unheard_of = Watch::open(&dev.api, "one", "resourceVersion=999999").await;
    assert_has(&unheard_of.last().await, json!({"type": "ERROR", "object": {"code": 410}}));

    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let resumed =
        format!("resourceVersion={}", bookmark["object"]["metadata"]["resourceVersion"].as_str().unwrap());
    let mut watches = Vec::new();
    for _ in 0..1000 {
        watches.push(Watch::open(&dev.api, "one", &resumed).await);
    }
    assert_eq!((dev.metric("watches").await, dev.metric("feeds").await), (1001, 1));
    signal(dev.file["server_pid"].as_u64().unwrap().try_into().unwrap(), Signal::KILL);
    let create = async || dev.api.post(&sandboxes("one", ""), sandbox("later", json!({}))).await.0 != 503;
    until("the server leads again", create).await;
    for watch in &mut watches {
        assert_eq!(watch.next_arrival_or_departure().await, "ADDED later");
    }
    drop(watches);
    until("closed watches are let go", async || dev.metric("watches").await == 1).await;

    let (id, token) = dev.token(json!({"role": "tenant", "tenant": "one"})).await;
    let revoked = Watch::open(&Http::new(&dev.api.url, &token), "one", "").await;
    dev.fleet.delete(&format!("tokens/{id}")).await;
    assert_has(&revoked.last().await, json!({"type": "ERROR", "object": {"code": 401}}));
}

#[tokio::test]
async fn a_watch_that_is_not_read_gets_410_and_holds_up_no_other() {
    let dev = Dev::start().await;
    dev.create("one", "a", json!({})).await;
    let stalled = Watch::open(&dev.api, "one", "").await;
    let mut reader = Watch::open(&dev.api, "one", "").await;
    let filler = "x".repeat(60_000);
    // Enough to fill the sockets, and then the changes that are kept.
    for round in (0..95).map(|round| round.to_string()) {
        dev.patch("one", "a", json!({"annotations": {"filler": filler, "round": round}})).await;
        while reader.next().await.unwrap()["object"]["metadata"]["annotations"]["round"] != round {}
    }
    // A burst is kept whole for less time than this watch lasts.
    Watch::open(&dev.api, "two", "timeoutSeconds=3").await.last().await;
    assert_has(&stalled.last().await, json!({"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}));
    assert_eq!(dev.metric("expired_watches_total").await, 1);
}
