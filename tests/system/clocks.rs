//! Wrong and jumping wall clocks, by libfaketime. It leaves the monotonic clocks alone, as a real fault would.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use sandfleet_actors::{Clock, SystemClock};
use sandfleet_events::Timestamp;
use sandfleet_model::CLOCK_TOLERANCE;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{Cluster, Http, Process, assert_has, assert_says, eventually, outcome, until};

/// The wall clock of the processes that it is given to.
struct FakeClock(PathBuf);

impl FakeClock {
    fn new(cluster: &Cluster, name: &str, offset: &str) -> Self {
        let clock = Self(cluster.home.path().join(format!("{name}.clock")));
        clock.set(offset);
        clock
    }

    /// Such as `+10m`.
    fn set(&self, offset: &str) {
        fs::write(self.0.with_extension("new"), offset).unwrap();
        fs::rename(self.0.with_extension("new"), &self.0).unwrap();
    }

    fn start(&self, mut command: Command) -> Process {
        let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        assert!(fs::exists(&library).unwrap(), "libfaketime is missing: run `make test`");
        command.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", &self.0);
        command.envs([("FAKETIME_CACHE_DURATION", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
        Process::start(command, self.0.with_extension("log"))
    }

    fn start_server(&self, cluster: &Cluster) -> (Process, Http) {
        let address = format!("{}:7421", cluster.host);
        let process = self.start(cluster.cli(&format!("server --name wrong --listen {address}")));
        (process, Http::new(&format!("http://{address}"), crate::harness::TOKEN))
    }
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

async fn until_health_warns(http: &Http, words: &str) {
    until(&format!("health says {words:?}"), async || {
        http.get("operator/autopilot/health").await.1["warnings"].to_string().contains(words)
    })
    .await;
}

/// By this machine's true clock, a new lease is dated now, and ends no sooner than it should.
async fn assert_a_lease_is_dated_and_timed_truly(http: &Http) {
    let before = SystemClock.now() - CLOCK_TOLERANCE;
    let sandbox = http.claim(json!({"ttl_seconds": 2})).await;
    let ended = json!({"status": {"reason": "expired"}});
    let ended = http.until(&format!("sandboxes/{}", sandbox["id"].as_str().unwrap()), ended).await;
    let (created_at, ended_at) = (time(&ended["created_at"]), time(&ended["status"]["ended_at"]));
    assert!(before <= created_at && ended_at <= SystemClock.now() + CLOCK_TOLERANCE, "{ended}");
    assert!(ended_at.since(created_at) >= Duration::from_secs(2), "{ended}");
}

#[tokio::test]
async fn a_workers_clock_ends_no_lease_and_health_and_doctor_name_it() {
    let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
    let clock = FakeClock::new(&cluster, "worker", "+10m");
    let mut command = cluster.cli("agent --id w1 --driver bubblewrap --data");
    command.arg(cluster.agent_folder("w1"));
    let mut agent = clock.start(command);
    let (_standby, standby) = cluster.another_server();
    let http = &cluster.http;
    assert_has(&http.claim(json!({"id": "a"})).await, json!({"status": {"state": "running"}}));
    until_health_warns(&standby, "the clock of worker w1 is 10m ahead").await;
    assert_says(&outcome(&mut cluster.cli("doctor")).await.1, "worker w1");

    clock.set("+2d");
    until_health_warns(http, "the clock of worker w1 is 2days ahead").await;
    agent.kill().await;
    agent.start_again();
    agent.until_it_says("adopted=1").await;
    clock.set("-1h");
    until_health_warns(http, "the clock of worker w1 is 1h behind").await;
    assert_eq!(http.shell("a", "echo alive").await["stdout"], "alive\n");
    assert_a_lease_is_dated_and_timed_truly(http).await;
}

#[tokio::test]
async fn a_server_with_a_wrong_clock_leads_by_the_logs_time() {
    let mut cluster = Cluster::start("").await;
    let _agent = cluster.simulated_workers(1).await;
    let deadline = cluster.http.claim(json!({"id": "a"})).await["status"]["deadline"].clone();
    let untouched = json!({"status": {"state": "running", "deadline": deadline}});
    let clock = FakeClock::new(&cluster, "server", "+1h");
    let (mut wrong, http) = clock.start_server(&cluster);
    until_health_warns(&cluster.http, "the clock of server wrong at").await;

    cluster.server.kill().await;
    http.until_leading().await;
    assert_a_lease_is_dated_and_timed_truly(&http).await;

    // It jumps under the leader, which then starts again with nobody to ask.
    clock.set("-3h");
    until_health_warns(&http, "is 3h behind").await;
    assert_a_lease_is_dated_and_timed_truly(&http).await;
    clock.set("+3h");
    wrong.kill().await;
    wrong.start_again();
    http.until_leading().await;
    assert_a_lease_is_dated_and_timed_truly(&http).await;
    assert_has(&http.get("sandboxes/a").await.1, untouched);
    cluster.check_log().await;
}

#[tokio::test]
async fn the_logs_time_follows_most_clocks_only_once_no_sandbox_lives() {
    let mut cluster = Cluster::start("").await;
    let _agent = cluster.simulated_workers(1).await;
    cluster.http.claim(json!({"id": "a", "ttl_seconds": 600})).await;
    let clock = FakeClock::new(&cluster, "servers", "+1h");
    let (_first, http) = clock.start_server(&cluster);
    let _second = clock.start(cluster.cli(&format!("server --name other --listen {}:7422", cluster.host)));
    cluster.server.kill().await;
    until_health_warns(&http, "most clocks disagree").await;
    assert_a_lease_is_dated_and_timed_truly(&http).await;
    assert_has(&http.delete("sandboxes/a").await.1, json!({"status": {"reason": "released"}}));
    eventually("the time is set", async || {
        let logged: Timestamp = http.get("status").await.1["time"].as_str()?.parse().ok()?;
        (logged.since(SystemClock.now()) > Duration::from_mins(59)).then_some(())
    })
    .await;
    until("the new time is in the log", async || {
        http.put("pools/later", json!({"max_machines": 1})).await.0 == 200
    })
    .await;

    http.until("history", json!({"is_trimmed": false})).await;

    // Once the clocks are mended, events have their true dates again, and the past can be asked about.
    clock.set("+0");
    until("the time is set back", async || {
        let (status, sandbox) = http
            .post(
                "sandboxes?wait=none",
                json!({"pool": "none", "shutdown_time": SystemClock.now() + Duration::from_mins(10)}),
            )
            .await;
        status == 201 && http.delete(&format!("sandboxes/{}", sandbox["id"].as_str().unwrap())).await.0 == 200
    })
    .await;
    http.claim(json!({"id": "b"})).await;
    let at = time(&http.history("sandbox=b&type=SandboxStarted").await[0]["at"]);
    assert!(at <= SystemClock.now() + CLOCK_TOLERANCE, "{at}");
    http.delete("sandboxes/b").await;
    http.until(&format!("fleet/workers/sim-1?at={at}"), json!({"worker": {"status": {"sandboxes": 1}}}))
        .await;
    cluster.check_log().await;
}
