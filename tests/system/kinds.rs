//! What the four kinds of the Kubernetes API mean, with real sandboxes, kubectl and Python client against `dev`.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use http_body_util::BodyExt;
use sandfleet_events::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    Home, Http, Process, assert_has, assert_says, dev_file, dev_options, eventually, in_clean_environment,
    json_of, outcome, refusal_of, repository, sandfleet, until,
};
use crate::secrets::{is_under, random};
use crate::templates::registry::{Registry, busybox_layer};

const TTL: &str = "sandbox.cocoonstack.io/ttl-seconds";
const DEADLINE: &str = "sandbox.cocoonstack.io/deadline";

struct Dev {
    file: Value,
    fleet: Http,
    api: Http,
    _process: Process,
    home: Home,
}

fn path(namespace: &str, plural: &str, rest: &str) -> String {
    let group = if plural == "sandboxes" { "agents.x-k8s.io" } else { "extensions.agents.x-k8s.io" };
    format!("/apis/{group}/v1beta1/namespaces/{namespace}/{plural}{rest}")
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    let group = if kind == "Sandbox" { "agents.x-k8s.io" } else { "extensions.agents.x-k8s.io" };
    json!({"apiVersion": format!("{group}/v1beta1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// `container` and `spec` have whatever differs from the least that works.
fn with_pod(kind: &str, name: &str, mut container: Value, mut spec: Value) -> Value {
    container["name"] = "main".into();
    container.as_object_mut().unwrap().entry("image").or_insert("base".into());
    spec["podTemplate"]["spec"]["containers"] = json!([container]);
    let mut object = object(kind, name, spec);
    object["metadata"]["annotations"]["sandfleet/network"] = "none".into();
    object
}

fn sandbox(name: &str, spec: Value) -> Value {
    with_pod("Sandbox", name, json!({}), spec)
}

fn with_ttl(mut sandbox: Value, ttl: &str) -> Value {
    sandbox["metadata"]["annotations"][TTL] = ttl.into();
    sandbox
}

fn seconds_ahead(seconds: u64) -> Timestamp {
    let now = UNIX_EPOCH.elapsed().unwrap();
    (Timestamp::MIN + now + Duration::from_secs(seconds)).rounded_up_to_second()
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap_or_else(|| panic!("{value} is no time")).parse().unwrap()
}

fn deadline(object: &Value) -> Timestamp {
    time(&object["metadata"]["annotations"][DEADLINE])
}

impl Dev {
    async fn start(options: &str) -> Self {
        let home = Home::new();
        let (data, config) = (home.path().join("data"), home.path().join("config.toml"));
        fs::write(&config, "[heartbeats]\ninterval = '200ms'\n").unwrap();
        let mut command = sandfleet(home.path());
        command.args(dev_options(&data, options)).arg("--config").arg(config);
        command.env("SANDFLEET_ALLOW_OUTBOUND", "127.0.0.1");
        let process = Process::start(command, home.path().join("dev.log"));
        let (file, fleet) = dev_file(&data, &Value::Null).await;
        let api = Http::new(file["kubernetes_router"].as_str().unwrap(), file["token"].as_str().unwrap());
        Self { file, fleet, api, _process: process, home }
    }

    fn tool(&self, program: &str) -> Command {
        let program = repository().join(".tools").join(program);
        assert!(program.exists(), "{} is missing: run `make test`", program.display());
        let mut command = in_clean_environment(program.to_str().unwrap(), self.home.path());
        command.current_dir(self.home.path()).env("KUBECONFIG", self.file["kubeconfig"].as_str().unwrap());
        command
    }

    /// `words` are split at spaces.
    fn kubectl(&self, words: &str) -> Command {
        let mut command = self.tool("kubernetes/bin/kubectl");
        command.args(words.split_whitespace());
        command
    }

    async fn run(&self, words: &str) -> String {
        let (code, stdout, stderr) = outcome(&mut self.kubectl(words)).await;
        assert_eq!(code, 0, "kubectl {words}: {stderr}");
        stdout
    }

    fn cli(&self, words: &str) -> Command {
        let mut command = sandfleet(self.home.path());
        command
            .env("SANDFLEET_URL", &self.fleet.url)
            .env("SANDFLEET_TOKEN", self.file["token"].as_str().unwrap());
        command.env("SANDFLEET_NATS", self.file["nats_url"].as_str().unwrap());
        command.current_dir(self.home.path()).args(words.split_whitespace());
        command
    }

    async fn post(&self, namespace: &str, object: Value) -> (u16, Value) {
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        let plural = if kind == "sandbox" { "sandboxes".to_owned() } else { kind + "s" };
        self.api.post(&path(namespace, &plural, ""), object).await
    }

    async fn create(&self, object: Value) -> Value {
        let (status, created) = self.post("default", object).await;
        assert_eq!(status, 201, "{created}");
        created
    }

    async fn get(&self, plural: &str, name: &str) -> (u16, Value) {
        self.api.get(&path("default", plural, &format!("/{name}"))).await
    }

    async fn patch(&self, plural: &str, name: &str, patch: Value) -> (u16, Value) {
        let (path, merge) =
            (path("default", plural, &format!("/{name}")), ("content-type", "application/merge-patch+json"));
        let answer = self.api.send("PATCH", &path, &[merge], patch.to_string()).await.unwrap();
        let status = answer.status().as_u16();
        (status, serde_json::from_slice(&answer.into_body().collect().await.unwrap().to_bytes()).unwrap())
    }

    /// The object, once one of its conditions has this reason.
    async fn until_reason(&self, plural: &str, name: &str, reason: &str) -> Value {
        let mut last = Value::Null;
        eventually(&format!("{name} has the reason {reason}"), async || {
            let (_, object) = self.get(plural, name).await;
            if object["status"] != last {
                last = object["status"].clone();
                eprintln!("{name}: {last}");
            }
            let conditions = object["status"]["conditions"].as_array()?;
            conditions.iter().any(|condition| condition["reason"] == reason).then(|| object.clone())
        })
        .await
    }

    async fn until_gone(&self, plural: &str, name: &str) {
        until(&format!("{name} is gone"), async || self.get(plural, name).await.0 == 404).await;
    }

    async fn claims(&self) -> usize {
        self.fleet.history("type=SandboxClaimed").await.len()
    }
}

#[track_caller]
fn assert_refused((status, answer): (u16, Value), expected: u16, words: &str) {
    assert_eq!(status, expected, "{answer}");
    assert_says(answer["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn a_lease_is_granted_as_asked_renewed_by_a_patch_and_met_also_in_a_pause() {
    let dev = Dev::start("--driver simulated").await;
    for ttl in ["banana", "-1", "1.5", "", "99999999999999999999"] {
        assert_refused(dev.post("default", with_ttl(sandbox("a", json!({})), ttl)).await, 400, TTL);
    }
    let past = json!({"shutdownTime": "2020-01-01T00:00:00Z"});
    assert_refused(dev.post("default", sandbox("a", past.clone())).await, 400, "has passed");
    let on_host = sandbox("a", json!({"podTemplate": {"spec": {"hostNetwork": true}}}));
    assert_refused(dev.post("default", on_host).await, 422, "spec.podTemplate.spec.hostNetwork");
    let on_runc = sandbox("a", json!({"podTemplate": {"spec": {"runtimeClassName": "runc"}}}));
    assert_refused(dev.post("default", on_runc).await, 422, "shares its worker's kernel");
    let mut misspelt = sandbox("a", json!({}));
    misspelt["metadata"]["annotations"] = json!({"sandfleet/netwrok": "none"});
    assert_refused(dev.post("default", misspelt).await, 422, "annotations[sandfleet/netwrok]");
    let misplaced = json!({"podTemplate": {"metadata": {"annotations": {"sandfleet/network": "none"}}}});
    assert_refused(
        dev.post("default", sandbox("a", misplaced)).await,
        422,
        "podTemplate.metadata.annotations",
    );
    let mut unreadable = sandbox("a", json!({}));
    unreadable["metadata"]["managedFields"] = json!([{"manager": "m", "time": "2030-01-31 12:00:00Z"}]);
    assert_refused(dev.post("default", unreadable).await, 422, "metadata.managedFields");
    assert_eq!(
        dev.api.post(&path("default", "sandboxes", "?dryRun=All"), sandbox("a", json!({}))).await.0,
        201
    );
    assert_eq!((dev.claims().await, dev.get("sandboxes", "a").await.0), (0, 404));

    let soon = || seconds_ahead(3);
    dev.create(sandbox("kept", json!({"shutdownTime": soon()}))).await;
    dev.create(sandbox("dropped", json!({"shutdownTime": soon(), "shutdownPolicy": "Delete"}))).await;
    dev.create(sandbox("never", json!({"shutdownTime": soon(), "operatingMode": "Suspended"}))).await;
    dev.create(sandbox("paused", json!({}))).await;
    assert_eq!(
        dev.patch("sandboxes", "paused", json!({"spec": {"operatingMode": "Suspended"}})).await.0,
        200
    );
    dev.until_reason("sandboxes", "paused", "PodTerminated").await;
    assert_eq!(dev.patch("sandboxes", "paused", json!({"spec": {"shutdownTime": soon()}})).await.0, 200);

    let written = with_ttl(sandbox("a", json!({})), "600");
    let created = dev.create(written.clone()).await;
    assert_eq!(
        (&created["spec"], &created["status"]["conditions"][0]["status"]),
        (&written["spec"], &json!("False"))
    );
    let bound = &dev.fleet.history("sandbox=a&type=SandboxBound").await[0];
    assert_eq!(time(&bound["deadline"]).since(time(&bound["bound_at"])), Duration::from_secs(600));
    assert!(time(&bound["deadline"]).distance(deadline(&created)) < Duration::from_secs(1), "{created}");
    dev.run("wait --for=condition=Ready sandbox/a").await;

    let later = seconds_ahead(900);
    let (status, renewed) = dev.patch("sandboxes", "a", json!({"spec": {"shutdownTime": later}})).await;
    assert_eq!(
        (status, deadline(&renewed), &renewed["metadata"]["generation"]),
        (200, later, &json!(2)),
        "{renewed}"
    );
    assert_eq!(time(&dev.fleet.get("sandboxes/a").await.1["status"]["deadline"]), later);
    assert_refused(dev.patch("sandboxes", "a", json!({"spec": past})).await, 400, "has passed");
    let other_image =
        json!({"spec": {"podTemplate": {"spec": {"containers": [{"name": "main", "image": "x"}]}}}});
    assert_refused(dev.patch("sandboxes", "a", other_image).await, 422, "containers[0].image");
    let stale = json!({"metadata": {"resourceVersion": created["metadata"]["resourceVersion"], "labels": {"a": "b"}}});
    assert_eq!(dev.patch("sandboxes", "a", stale).await.0, 409);

    dev.run(r#"patch sandbox a --type merge -p {"spec":{"operatingMode":"Suspended"}}"#).await;
    assert_eq!(deadline(&dev.until_reason("sandboxes", "a", "PodTerminated").await), later);
    assert_eq!(dev.fleet.get("sandboxes/a").await.1["status"]["state"], "paused");
    dev.run(r#"patch sandbox a --type merge -p {"spec":{"operatingMode":"Running"}}"#).await;
    assert_eq!(deadline(&dev.until_reason("sandboxes", "a", "DependenciesReady").await), later);
    let far = dev.create(sandbox("far", json!({"shutdownTime": "2099-01-01T00:00:00+02:00"}))).await;
    assert!(deadline(&far) <= seconds_ahead(86_400), "{far}");
    assert_eq!(far["spec"]["shutdownTime"], "2099-01-01T00:00:00+02:00");

    dev.until_gone("sandboxes", "dropped").await;
    for name in ["kept", "never", "paused"] {
        dev.until_reason("sandboxes", name, "SandboxExpired").await;
    }
    assert_eq!(dev.fleet.get("sandboxes/kept").await.1["status"]["reason"], "expired");
    dev.fleet.until("sandboxes/paused", json!({"status": {"state": "ended"}})).await;
    assert_eq!(
        (dev.fleet.get("sandboxes/never").await.0, dev.get("sandboxes", "paused").await.0),
        (404, 200)
    );
    assert_refused(
        dev.patch("sandboxes", "kept", json!({"spec": {"shutdownTime": later}})).await,
        422,
        "has ended",
    );

    // A name is taken until it is deleted, and no longer.
    assert_refused(dev.post("default", sandbox("kept", json!({}))).await, 409, "already exists");
    assert_eq!(dev.fleet.post("sandboxes", json!({"id": "never"})).await.0, 409);
    assert_eq!(dev.post("other", sandbox("a", json!({}))).await.0, 201);
    let long = ["x".repeat(63), "y".repeat(63), "z".repeat(63), "w".repeat(61)].join(".");
    for name in ["a.b", &long] {
        assert_eq!(dev.create(sandbox(name, json!({}))).await["metadata"]["name"], name);
    }
    dev.run(&format!("delete sandbox a kept {long}")).await;
    let (_, released) = dev.fleet.get("sandboxes/a").await;
    assert_eq!(released["status"]["reason"], "released");
    assert_ne!(dev.create(written).await["metadata"]["uid"], created["metadata"]["uid"]);
    dev.until_reason("sandboxes", "a", "DependenciesReady").await;
    // What was meant for the earlier one does not reach it.
    let earlier = released["uid"].as_str().unwrap();
    for verb in ["renew", "pause", "resume"] {
        assert_eq!(dev.fleet.post(&format!("sandboxes/a/{verb}?uid={earlier}"), json!({})).await.0, 404);
    }
    assert_eq!(dev.fleet.delete(&format!("sandboxes/a?uid={earlier}")).await.0, 404);
    assert_eq!(dev.fleet.get("sandboxes/a").await.1["status"]["state"], "running");

    // Sandboxes are the same from either side.
    dev.fleet.claim(json!({"id": "Native_1", "labels": {"team": "red", "not a label": "x"}})).await;
    assert_eq!(dev.run("get sandboxes -l team=red -o name").await, "sandbox.agents.x-k8s.io/Native_1\n");
    let (status, renewed) =
        dev.patch("sandboxes", "Native_1", json!({"spec": {"shutdownTime": later}})).await;
    assert_eq!((status, deadline(&renewed)), (200, later), "{renewed}");
    for (id, name) in [("Native_1", "Native_1"), ("a_b", "a.b")] {
        assert_eq!(dev.fleet.delete(&format!("sandboxes/{id}")).await.0, 200);
        dev.until_gone("sandboxes", name).await;
    }
    json_of(&mut dev.cli("audit verify")).await;
}

#[tokio::test]
async fn a_pod_runs_as_written_and_its_env_values_are_read_only_by_who_could_read_them_inside() {
    let (dev, secret) = (Dev::start("--driver bubblewrap").await, random());
    assert_eq!(dev.fleet.post("volumes", json!({"name": "cache"})).await.0, 201);
    let container = json!({
        "command": ["sh", "-c"], "args": ["echo \"$0 $PWD\" > seen; exec sleep 600", "<$(KEY)>"], "workingDir": "/tmp/app",
        "env": [{"name": "KEY", "value": secret}], "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "resources": {"requests": {"cpu": "0.1"}, "limits": {"cpu": 1, "memory": "0.125Gi"}},
    });
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "cache"}}]);
    let mut written =
        with_pod("Sandbox", "a", container, json!({"podTemplate": {"spec": {"volumes": volumes}}}));
    written["metadata"]["annotations"]["example.com/original"] = written.to_string().into();
    let file = dev.home.path().join("a.json");
    fs::write(&file, written.to_string()).unwrap();
    dev.run("apply -f a.json").await;
    assert_says(&dev.run("apply -f a.json").await, "unchanged");
    fs::remove_file(file).unwrap();
    assert_eq!(dev.until_reason("sandboxes", "a", "DependenciesReady").await["spec"], written["spec"]);
    let spec = json!({"cpu_millis": 100, "cpu_max_millis": 1000, "memory_mib": 128, "network": "none"});
    assert_has(&dev.fleet.get("sandboxes/a").await.1["spec"], spec);
    let script = "until [ -s seen ]; do sleep 0.05; done; cat seen; rm seen; touch /data/x && echo mounted";
    assert_eq!(dev.fleet.shell("a", script).await["stdout"], format!("<{secret}> /tmp/app\nmounted\n"));

    let (_, viewer) = dev.fleet.post("tokens", json!({"role": "viewer"})).await;
    let viewer = Http::new(&dev.api.url, viewer["token"].as_str().unwrap());
    let (status, seen) = viewer.get(&path("default", "sandboxes", "")).await;
    assert_eq!((status, &seen["items"][0]["metadata"]["name"]), (200, &json!("a")), "{seen}");
    let (_, export, _) = outcome(&mut dev.cli("audit export")).await;
    assert_says(&export, "ManifestSaved");
    json_of(&mut dev.cli("operator snapshot save backup")).await;
    for text in [seen.to_string(), export, json!(dev.fleet.history("").await).to_string()] {
        assert!(!text.contains(&secret), "{text}");
    }
    assert!(is_under(&dev.home.path().join("backup"), "claimName"));
    assert!(!is_under(dev.home.path(), &secret));

    for (name, code, reason) in [("good", 0, "PodSucceeded"), ("bad", 3, "PodFailed")] {
        dev.create(with_pod(
            "Sandbox",
            name,
            json!({"command": ["sh", "-c", format!("exit {code}")]}),
            json!({}),
        ))
        .await;
        let finished = dev.until_reason("sandboxes", name, reason).await;
        assert_says(&finished["status"].to_string(), &format!("exited with code {code}"));
    }
    let as_root = with_pod("Sandbox", "root", json!({"securityContext": {"runAsUser": 0}}), json!({}));
    assert_refused(dev.post("default", as_root).await, 422, "only as user 1000");
}

#[tokio::test]
async fn a_pool_keeps_a_pulled_image_warm_within_its_quota_and_a_claim_may_come_before_it() {
    let (dev, registry) = (Dev::start("--driver runc").await, Registry::start().await);
    registry.publish("v1", &[&busybox_layer(dev.home.path())], json!({"Env": ["FROM_IMAGE=yes"]}));
    let image = format!("{}/public:v1", registry.address);
    let missing =
        with_pod("Sandbox", "a", json!({"image": format!("{}/public:none", registry.address)}), json!({}));
    assert_refused(dev.post("default", missing).await, 422, "containers[0].image");

    dev.create(object("SandboxClaim", "early", json!({"warmPoolRef": {"name": "my.pool"}}))).await;
    dev.until_reason("sandboxclaims", "early", "WarmPoolNotFound").await;
    dev.create(object(
        "SandboxWarmPool",
        "my.pool",
        json!({"replicas": 2, "sandboxTemplateRef": {"name": "t"}}),
    ))
    .await;
    dev.until_reason("sandboxclaims", "early", "TemplateNotFound").await;
    let container = json!({"image": image, "securityContext": {"runAsUser": 7, "runAsGroup": 8},
                           "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}}});
    dev.create(with_pod("SandboxTemplate", "t", container, json!({}))).await;
    assert_eq!(
        dev.until_reason("sandboxclaims", "early", "DependenciesReady").await["status"]["sandbox"]["name"],
        "early"
    );
    assert_eq!(dev.fleet.shell("early", "echo $FROM_IMAGE $(id -u):$(id -g)").await["stdout"], "yes 7:8\n");

    dev.run("wait --for=jsonpath={.status.readyReplicas}=2 sandboxwarmpool/my.pool").await;
    let waiting = || {
        let agents = fs::read_dir(dev.home.path().join("data/agents")).unwrap().flatten();
        agents
            .flat_map(|agent| fs::read_dir(agent.path().join("blanks")))
            .flatten()
            .map(|entry| entry.unwrap().path())
    };
    let before: Vec<_> = waiting().collect();
    assert_eq!(before.len(), 2);
    let lifecycle = json!({"shutdownTime": seconds_ahead(600), "shutdownPolicy": "Delete"});
    let claim = dev
        .create(object(
            "SandboxClaim",
            "c",
            json!({"warmPoolRef": {"name": "my.pool"}, "lifecycle": lifecycle}),
        ))
        .await;
    let sandbox = dev.until_reason("sandboxes", "c", "DependenciesReady").await;
    assert_eq!(sandbox["metadata"]["ownerReferences"][0]["uid"], claim["metadata"]["uid"]);
    assert_eq!(
        before.iter().filter(|folder| folder.exists()).count(),
        1,
        "the claim has taken a warm sandbox"
    );
    let sooner = json!({"spec": {"lifecycle": {"shutdownTime": seconds_ahead(3)}}});
    assert_eq!(dev.patch("sandboxclaims", "c", sooner).await.0, 200);

    assert_eq!(dev.fleet.put("tenants/default", json!({"max_sandboxes": 4})).await.0, 200);
    assert_says(
        &refusal_of(&mut dev.kubectl("scale sandboxwarmpool my.pool --replicas 5")).await,
        "max_sandboxes",
    );
    dev.run("scale sandboxwarmpool my.pool --replicas 1").await;
    dev.run("wait --for=jsonpath={.status.readyReplicas}=1 sandboxwarmpool/my.pool").await;
    dev.run("delete sandboxwarmpool my.pool").await;
    until("nothing is kept warm", async || waiting().count() == 0).await;
    assert_eq!(dev.fleet.list("templates?").await, [Value::Null; 0]);
    dev.until_gone("sandboxclaims", "c").await;
    assert_eq!((dev.get("sandboxes", "c").await.0, dev.get("sandboxes", "early").await.0), (404, 200));
}

#[tokio::test]
async fn the_unmodified_python_client_claims_a_sandbox_and_uses_its_router() {
    let dev = Dev::start("--driver bubblewrap").await;
    let (_, issued) = dev.fleet.post("tokens", json!({"role": "tenant", "tenant": "acme"})).await;
    let mut client = dev.tool("agent-sandbox/bin/python");
    client.arg(repository().join("tests/kubernetes/python_client.py"));
    client.args([&dev.api.url, issued["token"].as_str().unwrap(), "acme", "base"]);
    let (code, stdout, stderr) = outcome(&mut client).await;
    assert_eq!((code, stdout.as_str()), (0, "the Python client works\n"), "{stderr}");
}
