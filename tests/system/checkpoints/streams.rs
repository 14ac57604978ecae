//! Calls that wake a sandbox, and calls and streams that outlast its move.

use std::process::Stdio;

use futures::future::join_all;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::Fleet;
use crate::guest::client::{Stream, base64, envelope, shell};
use crate::harness::{Http, assert_has, assert_says, soon, until};

/// It counts in three parts, and waits for a file before each of the last two.
const COUNTER: &str = "seq 1 3; until [ -e /tmp/one ]; do sleep 0.05; done; seq 4 5000
until [ -e /tmp/two ]; do sleep 0.05; done; seq 5001 6000; exec sleep 600";

macro_rules! with_memory {
    ($($driver:ident),*) => {$(
        mod $driver {
            #[tokio::test]
            async fn commands_terminals_logs_and_watches_carry_on_across_moves() {
                super::streams_carry_on(stringify!($driver)).await;
            }

            #[tokio::test]
            async fn calls_of_every_kind_to_any_server_make_one_wake_from_hibernation() {
                super::calls_make_one_wake(stringify!($driver)).await;
            }
        }
    )*};
}

with_memory!(runc, runsc);

/// Such as `process/Start`, in sandbox `a`. The stream has begun.
async fn open(http: &Http, method: &str, request: Value) -> Stream {
    let answer = http.send("POST", &format!("sandboxes/a/{method}"), &[], envelope(&request)).await.unwrap();
    assert_eq!(answer.status(), 200);
    let mut stream = Stream::of(answer.into_body());
    assert_says(&stream.next().await.to_string(), "start");
    stream
}

async fn download(http: &Http, route: &str) -> (u16, String) {
    let (head, body) = http.send("GET", &format!("sandboxes/a/{route}"), &[], "").await.unwrap().into_parts();
    (head.status.as_u16(), String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
}

fn numbered(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

async fn count_of(http: &Http, event: &str) -> usize {
    http.history(&format!("type={event}")).await.len()
}

async fn streams_carry_on(driver: &str) {
    let fleet = Fleet::start(driver, 2, "").await;
    let (_server, standby) = fleet.cluster.another_server();
    let http = &fleet.cluster.http;
    http.claim(json!({"id": "a", "memory_mib": 256, "command": ["sh", "-c", COUNTER]})).await;
    standby.until("sandboxes/a", json!({"id": "a"})).await;
    fleet.run("a", "mkdir /tmp/watched").await;

    // More than the guest keeps, so much is in flight at each move.
    let flood = open(&standby, "process/Start", json!({"process": shell("seq 1000000; exit 8")})).await;
    let on_terminal = json!({"process": shell("read word; echo got $word; exit 3"), "tag": "t",
                             "pty": {"size": {"cols": 80, "rows": 24}}});
    let terminal = open(http, "process/Start", on_terminal).await;
    let mut watch = open(http, "filesystem/WatchDir", json!({"path": "/tmp/watched"})).await;
    let piped =
        |words| fleet.cluster.cli(words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut cat = piped("sandbox exec a -- cat");
    let mut logs = piped("sandbox logs a --follow");
    let mut log_lines = BufReader::new(logs.stdout.take().unwrap()).lines();
    assert_eq!(soon("a line is logged", log_lines.next_line()).await.unwrap().unwrap(), "1");
    let mut input = cat.stdin.take().unwrap();
    input.write_all(b">").await.unwrap();
    soon("cat runs", cat.stdout.as_mut().unwrap().read_u8()).await.unwrap();

    let mut calls = 0;
    for (moves, name) in [(1, "one"), (2, "two")] {
        let calling = async {
            while http.get("sandboxes/a").await.1["status"]["moves"] != moves {
                calls += 1;
                let result = standby.shell("a", "echo >> /tmp/calls; wc -l < /tmp/calls").await;
                assert_eq!(result["stdout"], format!("{calls}\n"));
                assert_eq!(http.get("sandboxes/a/usage").await.0, 200);
            }
        };
        input.write_all(name.as_bytes()).await.unwrap();
        tokio::join!(fleet.order("a", "move", json!({})), calling);
        fleet.run("a", &format!("mkdir /tmp/watched/{name}; touch /tmp/{name}")).await;
        let mut event = watch.next().await;
        while event.get("keepalive").is_some() {
            event = watch.next().await;
        }
        assert_has(&event, json!({"filesystem": {"name": name, "type": "EVENT_TYPE_CREATE"}}));
    }

    let (output, last) = flood.rest().await;
    assert!(output == numbered(1_000_000), "{last} after {} bytes", output.len());
    assert_has(&last, json!({"event": {"end": {"exitCode": 8}}}));
    let keys = json!({"process": {"tag": "t"}, "input": {"pty": base64("there\n")}});
    assert_eq!(http.post("sandboxes/a/process/SendInput", keys).await.0, 200);
    let (output, last) = terminal.rest().await;
    assert_eq!((&*output, &last["event"]["end"]["exitCode"]), ("there\r\ngot there\r\n", &json!(3)));
    drop(input);
    let ended = soon("cat ends", cat.wait_with_output()).await.unwrap();
    assert_eq!((ended.status.code(), &*ended.stdout), (Some(0), &b"onetwo"[..]));
    for number in 2..=6000 {
        assert_eq!(
            soon("a line is logged", log_lines.next_line()).await.unwrap().unwrap(),
            number.to_string()
        );
    }
    fleet.finish().await;
}

async fn calls_make_one_wake(driver: &str) {
    let fleet = Fleet::start(driver, 1, "").await;
    let (_server, standby) = fleet.cluster.another_server();
    let leader = &fleet.cluster.http;
    let serve = "cd /tmp; echo hello | tee note; exec busybox httpd -f -p 127.0.0.1:8000";
    let claim =
        json!({"id": "a", "memory_mib": 256, "idle_pause_seconds": 600, "command": ["sh", "-c", serve]});
    leader.claim(claim).await;
    until("the port is open", async || download(leader, "ports/8000/note").await.0 == 200).await;
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;
    let waiting = open(
        leader,
        "process/Start",
        json!({"process": shell("until [ -e /tmp/go ]; do sleep 0.05; done; echo on")}),
    )
    .await;

    // Neither an open command nor a look from outside undoes a pause that was asked for.
    fleet.order("a", "pause?wait=hibernated", json!({})).await;
    assert_eq!(standby.get("sandboxes/a/logs").await.1["output"], "hello\n");
    assert_eq!(standby.get("sandboxes/a/usage").await.1["memory_bytes"], 0);
    assert_eq!(count_of(leader, "SandboxWoken").await, 0);

    let calls = [leader, &standby].repeat(4).into_iter().map(|http| async move {
        let (command, file, port) = tokio::join!(
            http.shell("a", "cat /tmp/note"),
            download(http, "files?path=/tmp/note"),
            download(http, "ports/8000/note"),
        );
        assert_eq!(command["stdout"], "hello\n");
        assert_eq!([file, port], [(200, "hello\n".to_owned()), (200, "hello\n".to_owned())]);
    });
    join_all(calls).await;
    assert_eq!(count_of(leader, "SandboxWoken").await, 1);
    fleet.run("a", "touch /tmp/go").await;
    assert_eq!(waiting.rest().await.0, "on\n");
    fleet.finish().await;
}

#[tokio::test]
async fn an_idle_pause_that_races_with_a_call_is_undone() {
    let fleet = Fleet::start("bubblewrap", 1, "").await;
    let http = &fleet.cluster.http;
    http.claim(json!({"id": "a", "idle_pause_seconds": 600})).await;
    let command = open(
        http,
        "process/Start",
        json!({"process": shell("until [ -e go ]; do sleep 0.05; done; echo on")}),
    )
    .await;
    fleet.report_idle("a").await;
    until("the open command has woken it", async || count_of(http, "SandboxResumed").await == 1).await;
    fleet.run("a", "touch go").await;
    assert_eq!(command.rest().await.0, "on\n");
    fleet.finish().await;
}

#[tokio::test]
async fn a_pause_without_memory_ends_open_commands_and_no_call_starts_the_sandbox_afresh() {
    let fleet = Fleet::start("bubblewrap", 1, "").await;
    let http = &fleet.cluster.http;
    http.claim(json!({"id": "a", "idle_pause_seconds": 600})).await;
    let command = open(http, "process/Start", json!({"process": shell("sleep 600")})).await;
    fleet.order("a", "pause?wait=hibernated", json!({"memory": false})).await;
    assert_says(&command.rest().await.1.to_string(), "has kept only its files");
    let (status, refusal) = http.post("sandboxes/a/exec", json!({"command": ["true"]})).await;
    assert_eq!(status, 409, "{refusal}");
    assert_says(&refusal.to_string(), "memory is gone");
    fleet.finish().await;
}

#[tokio::test]
async fn a_follower_of_logs_goes_on_with_the_new_log_of_a_fresh_start() {
    let fleet = Fleet::start("bubblewrap", 1, "").await;
    let script = "[ -e ran ] && echo again || echo the first of two starts; touch ran; exec sleep 600";
    fleet.cluster.http.claim(json!({"id": "a", "command": ["sh", "-c", script]})).await;
    let mut logs = fleet.cluster.cli("sandbox logs a --follow").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(logs.stdout.take().unwrap()).lines();
    assert_says(&soon("a line is logged", lines.next_line()).await.unwrap().unwrap(), "the first");
    fleet.run("a", "touch ran").await;
    fleet.order("a", "pause?wait=hibernated", json!({"memory": false})).await;
    assert_says(&fleet.cluster.http.get("sandboxes/a/logs").await.1.to_string(), "the first");
    fleet.order("a", "resume", json!({"memory": false})).await;
    assert_eq!(soon("a line is logged", lines.next_line()).await.unwrap().unwrap(), "again");
    fleet.finish().await;
}
