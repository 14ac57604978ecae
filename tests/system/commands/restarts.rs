use std::process::Stdio;

use rustix::process::Signal;
use sandfleet_bus::Client;
use sandfleet_events::{Exec, e2b_key_of};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::{numbered, stream};
use crate::guest::client::shell;
use crate::harness::{Cluster, Process, assert_has, in_clean_environment, repository, soon, until};

#[derive(Clone, Copy, Debug)]
enum Part {
    Server,
    Nats,
    Agent,
}

fn processes_of<'a>(part: Part, cluster: &'a mut Cluster, agent: &'a mut Process) -> Vec<&'a mut Process> {
    match part {
        Part::Server => vec![&mut cluster.server],
        Part::Nats => cluster.nats_nodes().collect(),
        Part::Agent => vec![agent],
    }
}

/// Kills the part, and starts it again after `meanwhile`.
async fn restart(
    part: Part,
    cluster: &mut Cluster,
    agent: &mut Process,
    meanwhile: impl Future<Output = ()>,
) {
    let mut processes = processes_of(part, cluster, agent);
    for process in &mut processes {
        process.kill().await;
    }
    meanwhile.await;
    processes.into_iter().for_each(Process::start_again);
}

/// A program whose input the test writes, and whose output it reads.
struct Piped {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    shown: String,
}

impl Piped {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        Self { child, input, output, shown: String::new() }
    }

    async fn write(&mut self, text: &str) {
        soon("the input is taken", self.input.write_all(text.as_bytes())).await.unwrap();
    }

    async fn until_line(&mut self, line: impl std::fmt::Display) {
        let (line, mut last) = (format!("{line}\n"), String::new());
        while last != line {
            last.clear();
            let length = soon(&format!("{line:?} comes"), self.output.read_line(&mut last)).await.unwrap();
            assert_ne!(length, 0, "it ended before {line:?}");
            self.shown += &last;
        }
    }

    /// All that it has shown, and its exit code.
    async fn finish(mut self) -> (String, Option<i32>) {
        drop(self.input);
        soon("the output ends", self.output.read_to_string(&mut self.shown)).await.unwrap();
        (self.shown, soon("it exits", self.child.wait()).await.unwrap().code())
    }
}

async fn each_line_comes_once_through_kills(cluster: &mut Cluster) -> Process {
    let mut agent = cluster.real_worker().await;
    let main = "echo 1; until [ -e /tmp/go ]; do sleep 0.05; done; echo 2; exec sleep 600";
    cluster.http.claim(json!({"id": "a", "ttl_seconds": 900, "command": ["sh", "-c", main]})).await;

    let mut run =
        Piped::start(cluster.cli("run -- sh -c").arg("while read line; do echo $line; done; exit 7"));
    // More than the guest keeps, so the command must wait while nobody reads.
    let mut flood = Piped::start(cluster.cli("sandbox exec a -- sh -c").arg("seq 1500000; exit 8"));
    let mut logs = Piped::start(&mut cluster.cli("sandbox logs a --follow"));
    let client = Client::connect(&cluster.nats_url(), Default::default()).await.unwrap();
    let mut exec = Exec::new([
        "sh",
        "-c",
        "echo >> /tmp/runs; until [ -e /tmp/go ]; do sleep 0.05; done; wc -l < /tmp/runs; cat; exit 9",
    ]);
    exec.stdin = Some("input".into());
    exec.timeout_seconds = Some(600);
    let exec = tokio::spawn(async move { client.exec(&"a".parse().unwrap(), exec).await });
    cluster.http.shell("a", "until [ -e /tmp/runs ]; do sleep 0.05; done").await;
    logs.until_line(1).await;

    for (round, part) in (0..).zip([Part::Server, Part::Nats, Part::Agent]) {
        let before = round * 3000;
        run.write(&numbered(before + 1..=before + 1000)).await;
        run.until_line(before + 1).await;
        flood.until_line(1 + round * 200_000).await;
        run.write(&numbered(before + 1001..=before + 2000)).await;
        restart(part, cluster, &mut agent, run.write(&numbered(before + 2001..=before + 3000))).await;
    }
    run.write(&numbered(9001..=10_000)).await;
    let (shown, exit_code) = run.finish().await;
    assert!(
        shown == numbered(1..=10_000) && exit_code == Some(7),
        "{exit_code:?} after {} bytes",
        shown.len()
    );
    let (shown, exit_code) = flood.finish().await;
    assert!(
        shown == numbered(1..=1_500_000) && exit_code == Some(8),
        "{exit_code:?} after {} bytes",
        shown.len()
    );

    cluster.http.shell("a", "touch /tmp/go").await;
    let result = soon("the exec ends", exec).await.unwrap().unwrap();
    assert_eq!((&*result.stdout, result.exit_code), ("1\ninput", 9));
    logs.until_line(2).await;
    assert_eq!(logs.shown, "1\n2\n");
    agent
}

#[tokio::test]
async fn commands_give_each_line_once_and_their_exit_codes_through_kills() {
    let mut cluster = Cluster::start("").await;
    let _agent = each_line_comes_once_through_kills(&mut cluster).await;
    cluster.http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn commands_outlast_kills_on_three_nodes_and_need_no_quorum() {
    let mut cluster = Cluster::start_on_three("").await;
    let _agent = each_line_comes_once_through_kills(&mut cluster).await;
    for node in &mut cluster.other_nats {
        node.kill().await;
    }
    until("reads fail", async || cluster.http.get("sandboxes/a").await.0 == 503).await;
    assert_eq!(cluster.http.shell("a", "echo still").await["stdout"], "still\n");
}

#[tokio::test]
async fn the_server_carries_streams_and_calls_over_kills_of_nats_and_the_agent() {
    let mut cluster = Cluster::start("").await;
    let mut agent = cluster.real_worker().await;
    cluster.http.claim(json!({"id": "a"})).await;
    let mut flood = stream(&cluster.http, "Start", json!({"process": shell("seq 1500000; exit 8")})).await;
    flood.next().await;
    let key = e2b_key_of(&cluster.token(json!({"role": "tenant", "tenant": "acme"})).await);
    let python = repository().join("tests/e2b/.venvs/new/bin/python");
    let mut sdk = in_clean_environment(python.to_str().unwrap(), cluster.home.path());
    let url = &cluster.http.url;
    sdk.arg(repository().join("tests/e2b/restarts.py"));
    let mut sdk =
        Piped::start(sdk.envs([("E2B_API_URL", url), ("E2B_SANDBOX_URL", url), ("E2B_API_KEY", &key)]));
    sdk.until_line("ready").await;

    for part in [Part::Nats, Part::Agent] {
        restart(part, &mut cluster, &mut agent, async {
            sdk.write(&format!("{part:?}\n")).await;
            sdk.until_line("calling").await;
        })
        .await;
        sdk.until_line("called").await;
    }
    let (shown, exit_code) = sdk.finish().await;
    assert!(shown.ends_with("passed\n") && exit_code == Some(0), "{shown}");
    let (output, last) = flood.rest().await;
    assert!(output == numbered(1..=1_500_000), "{last} after {} bytes", output.len());
    assert_has(&last, json!({"event": {"end": {"exitCode": 8}}}));
}

#[tokio::test]
async fn a_server_that_is_asked_to_stop_lets_commands_finish() {
    let mut cluster = Cluster::start("").await;
    let (http, _agent) = (cluster.http.clone(), cluster.real_worker().await);
    http.claim(json!({"id": "a"})).await;
    let script = "touch began; until [ -e go ]; do sleep 0.05; done; echo done";
    let mut streamed =
        stream(&http, "Start", json!({"process": shell("until [ -e go ]; do sleep 0.05; done; exit 3")}))
            .await;
    streamed.next().await;
    let stopping = async {
        http.shell("a", "until [ -e began ]; do sleep 0.05; done").await;
        cluster.server.signal(Signal::TERM);
        cluster.server.until_it_says("stopping once the open calls").await;
        assert_eq!(http.post("sandboxes/a/renew?timeout=60s", json!({})).await.0, 200);
        http.shell("a", "touch go").await;
    };
    assert_eq!(tokio::join!(http.shell("a", script), stopping).0["stdout"], "done\n");
    assert_has(&streamed.rest().await.1, json!({"event": {"end": {"exitCode": 3}}}));
    assert_eq!(cluster.server.exit_code().await, Some(0));
}
