//! Metrics as a real Prometheus reads them, the alerts and the Grafana dashboard, and logs.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    Cluster, Http, Process, QUICK_POOL, SMALL_GROUP, assert_says, eventually, outcome, repository, until,
};

fn tool(name: &str) -> Command {
    let path = which::which(repository().join(".tools").join(name)).or_else(|_| which::which(name));
    let mut command = Command::new(path.unwrap_or_else(|_| panic!("{name} is missing: run `make test`")));
    command.env_clear();
    command
}

fn shipped(name: &str) -> PathBuf {
    repository().join("deploy/monitoring").join(name)
}

fn metrics_named_in(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'))
        .filter(|word| word.starts_with("sandfleet_"))
        .collect()
}

async fn scrape(http: &Http) -> String {
    let body = http.send("GET", "/metrics", &[], "").await.unwrap().into_body().collect().await.unwrap();
    String::from_utf8(body.to_bytes().into()).unwrap()
}

/// The values of the series that `query` gives, or None while Prometheus is not up.
async fn ask(prometheus: &Http, query: &str) -> Option<Vec<String>> {
    let path = format!("/api/v1/query?{}", serde_urlencoded::to_string([("query", query)]).unwrap());
    let (status, answer) = prometheus.get(&path).await;
    assert_ne!(status, 400, "{query}: {answer}");
    Some(
        answer["data"]["result"]
            .as_array()?
            .iter()
            .map(|series| series["value"][1].as_str().unwrap().to_owned())
            .collect(),
    )
}

#[tokio::test]
async fn every_alert_is_tested_by_promtool() {
    let (code, stdout, stderr) =
        outcome(tool("promtool").args(["test", "rules"]).arg(shipped("alerts-test.yaml"))).await;
    assert_eq!(code, 0, "{stdout}{stderr}");
    let [alerts, tests] =
        ["alerts.yaml", "alerts-test.yaml"].map(|name| fs::read_to_string(shipped(name)).unwrap());
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert_says(&tests, &format!("alertname: {alert}\n"));
    }
}

#[tokio::test]
async fn prometheus_finds_every_metric_that_the_alerts_the_dashboard_and_the_docs_name() {
    let cluster = Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    let (http, host, home) = (&cluster.http, &cluster.host, cluster.home.path());
    let (_standby, _) = cluster.another_server();
    let _agent =
        cluster.start_agent("w1", &format!("--pool other --driver simulated --metrics-listen {host}:7431"));
    let _executor = cluster.start_executor(&format!("--driver simulated --metrics-listen {host}:7423"));
    let id = http.claim(json!({})).await["id"].as_str().unwrap().to_owned();
    for route in ["pause?wait=saved", "pause?wait=hibernated", "resume"] {
        assert_eq!(http.post(&format!("sandboxes/{id}/{route}"), json!({})).await.0, 200, "{route}");
    }
    http.claim(json!({"pool": "other"})).await;
    http.delete("workers/w1").await;
    for number in 0..3 {
        http.post("sandboxes?wait=none", json!({"pool": format!("typo-{number}")})).await;
    }

    let config =
        [("10.0.0.1:7420", 7420), ("10.0.0.2:7420", 7421), ("10.0.0.11:7421", 7431), ("10.0.0.3:7423", 7423)]
            .iter()
            .fold(fs::read_to_string(shipped("prometheus.yaml")).unwrap(), |text, (example, port)| {
                text.replace(example, &format!("{host}:{port}"))
            });
    let config = config.replace("15s", "500ms").replace("https", "http").replace("{ca_file: ca.pem}", "{}");
    fs::write(home.join("prometheus.yaml"), config).unwrap();
    fs::write(home.join("token"), cluster.token(json!({"role": "viewer"})).await).unwrap();
    fs::copy(shipped("alerts.yaml"), home.join("alerts.yaml")).unwrap();
    let mut command = tool("prometheus");
    command.current_dir(home).args(["--config.file=prometheus.yaml", "--storage.tsdb.path=series"]);
    command.arg(format!("--web.listen-address={host}:9090"));
    let _prometheus = Process::start(command, home.join("prometheus.log"));
    let prometheus = Http::new(&format!("http://{host}:9090"), "");
    for (query, value) in [
        ("sum(up)", "4"),
        ("sum(sandfleet_claims_total{outcome='accepted', region='local'})", "5"),
        ("sum(sandfleet_claim_duration_seconds_count{wait='running'})", "2"),
        ("sum(sandfleet_claims_waiting)", "3"),
        ("sum(sandfleet_placement_wait_seconds_count)", "2"),
        ("sum(sandfleet_pauses_total{cause='request'})", "1"),
        ("sum(sandfleet_saves_total{keeps='memory'}) + sum(sandfleet_save_duration_seconds_count)", "2"),
        ("sum(sandfleet_resume_duration_seconds_count)", "1"),
        ("count(sandfleet_claims_waiting{pool=~'typo.*'}) or vector(0)", "0"),
        ("sum(sandfleet_sandboxes_crashed_total{reason='worker_deleted'})", "1"),
        ("sum(sandfleet_machines_desired) + sum(sandfleet_machines{standing='serving'})", "2"),
        ("sum(sandfleet_agent_start_duration_seconds_count)", "1"),
        ("sum(sandfleet_executor_call_duration_seconds_count{call='create', pool='default'})", "1"),
        ("sum(sandfleet_commit_duration_seconds_count) > bool 0", "1"),
    ] {
        until(&format!("{query} is {value}"), async || {
            ask(&prometheus, query).await == Some(vec![value.to_owned()])
        })
        .await;
    }

    let [alerts, dashboard] =
        ["alerts.yaml", "grafana.json"].map(|name| fs::read_to_string(shipped(name)).unwrap());
    let docs = fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
    for name in [&alerts, &dashboard].into_iter().flat_map(|text| metrics_named_in(text)) {
        until(&format!("{name} exists"), async || {
            ask(&prometheus, name).await.is_some_and(|found| !found.is_empty())
        })
        .await;
    }
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten()
    {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$region", ".*")
            .replace("$pool", ".*");
        until(&format!("{query} has data"), async || {
            ask(&prometheus, &query).await.is_some_and(|found| !found.is_empty())
        })
        .await;
    }
    let mut offered = BTreeSet::new();
    for port in [7420, 7431, 7423] {
        let text = scrape(&Http::new(&format!("http://{host}:{port}"), crate::harness::TOKEN)).await;
        offered.extend(
            text.lines().filter_map(|line| Some(line.strip_prefix("# TYPE ")?.split(' ').next()?.to_owned())),
        );
        fs::write(home.join("metrics"), text).unwrap();
        let linted = outcome(
            tool("promtool").args(["check", "metrics"]).stdin(fs::File::open(home.join("metrics")).unwrap()),
        )
        .await;
        assert_eq!(linted.0, 0, "{linted:?}");
    }
    // It has a series only once a message has been dropped.
    offered.insert("sandfleet_dropped_messages_total".to_owned());
    assert_eq!(offered.iter().map(String::as_str).collect::<BTreeSet<_>>(), metrics_named_in(&docs));
    let tenant = cluster.token(json!({"role": "viewer", "tenant": "a"})).await;
    assert_eq!(Http::new(&http.url, &tenant).get("/metrics").await.0, 403);
}

#[tokio::test]
async fn one_request_id_follows_a_claim_through_the_json_logs_of_server_and_agent() {
    let mut cluster = Cluster::start("").await;
    cluster.server.kill().await;
    let start = |name: &str, words: &str| {
        Process::start(
            cluster.cli(&format!("{name} {words} --log-format json")),
            cluster.home.path().join(format!("{name}.json")),
        )
    };
    let server = start("server", &format!("--listen {}:7420", cluster.host));
    let agent = start("agent", "--id w1 --driver simulated");
    cluster.http.until("workers/w1", json!({"status": {"ready": true}})).await;
    let claim =
        async |headers| cluster.http.send("POST", "sandboxes", headers, r#"{"id": "a"}"#).await.unwrap();
    assert_eq!(claim(&[("x-request-id", "two words")]).await.status(), 400);
    assert_eq!(claim(&[("x-request-id", "trace-7")]).await.headers()["x-request-id"], "trace-7");
    let uid = cluster.http.delete("sandboxes/a").await.1["uid"].clone();
    assert_eq!(claim(&[]).await.headers()["x-request-id"], uid.as_str().unwrap());

    let messages = async |process: &Process, count: usize| {
        let followed = async || {
            let log = process.log();
            let lines = log
                .split_inclusive('\n')
                .filter(|line| line.ends_with('\n'))
                .map(|line| serde_json::from_str::<Value>(line).unwrap());
            let messages: Vec<_> = lines
                .filter(|line| line["request_id"] == "trace-7")
                .map(|line| line["message"].clone())
                .collect();
            (messages.len() == count).then_some(messages)
        };
        eventually("the claim is logged", followed).await
    };
    assert_eq!(
        messages(&server, 4).await,
        ["SandboxClaimed", "SandboxBound", "SandboxStarted", "SandboxEnded"]
    );
    assert_eq!(messages(&agent, 2).await, ["a sandbox has started", "a sandbox has left this worker"]);
    let refusal = outcome(&mut cluster.cli("agent --count 2 --log-format json")).await.2;
    assert_eq!(serde_json::from_str::<Value>(&refusal).unwrap()["level"], "ERROR");
}

#[tokio::test]
async fn a_move_is_counted_by_its_reason_and_a_hibernated_sandbox_is_on_no_worker() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(2).await);
    http.claim(json!({"id": "a"})).await;
    for route in ["move", "pause?wait=hibernated"] {
        assert_eq!(http.post(&format!("sandboxes/a/{route}"), json!({})).await.0, 200, "{route}");
    }
    let text = scrape(http).await;
    let sum = |name: &str, label: &str| -> f64 {
        let series = text
            .lines()
            .filter(|line| line.starts_with(&format!("sandfleet_{name}{{")) && line.contains(label));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    assert_eq!([sum("moves_total", "request"), sum("move_stall_seconds_count", "")], [1.0; 2], "{text}");
    assert_eq!([sum("hibernated_sandboxes", "default"), sum("sandboxes", "")], [1.0, 0.0], "{text}");
}
