use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{numbered, stream};
use crate::guest::client::{base64, shell};
use crate::harness::{Cluster, Http, assert_has, assert_says, soon, until};

async fn is_running(http: &Http, id: &str) -> bool {
    http.post("sandboxes/a/process/Update", json!({"process": {"id": id}})).await.0 == 200
}

async fn an_exec_runs_once_for_its_id(cluster: &Cluster) {
    let http = &cluster.http;
    let script = "echo >> runs; until [ -e go ]; do sleep 0.02; done; wc -l < runs; cat >&2; exit 3";
    let exec = json!({"id": "once", "command": ["sh", "-c", script], "stdin": "in"});
    tokio::select! {
        answer = http.post("sandboxes/a/exec", exec.clone()) => panic!("{answer:?}"),
        _ = http.shell("a", "until [ -e runs ]; do sleep 0.02; done") => {}
    }
    let expected =
        json!({"exit_code": 3, "stdout": "1\n", "stderr": "in", "truncated": false, "timed_out": false});
    let (joined, _) = tokio::join!(http.post("sandboxes/a/exec", exec.clone()), http.shell("a", "touch go"));
    assert_eq!([joined.1, http.post("sandboxes/a/exec", exec).await.1], [expected.clone(), expected.clone()]);

    let request = json!({"id": "a", "exec_id": "once", "command": ["sh", "-c", script]}).to_string();
    let bus = cluster.bus().await;
    let answer =
        soon("it answers", bus.nats.request("sandfleet.local.api.default.exec", request.into())).await;
    assert_eq!(serde_json::from_slice::<Value>(&answer.unwrap().payload).unwrap(), expected);

    let missing = json!({"id": "early", "command": ["./late"]});
    assert_eq!(http.post("sandboxes/a/exec", missing.clone()).await.1["exit_code"], 127);
    http.shell("a", "cp /bin/true late").await;
    assert_eq!(http.post("sandboxes/a/exec", missing).await.1["exit_code"], 127);
    assert_eq!(http.post("sandboxes/a/exec", json!({"id": "a b", "command": ["true"]})).await.0, 400);
}

async fn output_and_status_are_there_after_the_end(http: &Http) {
    let script = "read; seq 10000; exit 5";
    let process = stream(http, "Start", json!({"id": "gone", "process": shell(script)})).await.next().await["event"]["start"].clone();
    http.post("sandboxes/a/process/CloseStdin", json!({"process": process})).await;
    until("it ends", async || !is_running(http, "gone").await).await;
    let all = numbered(1..=10_000);
    for offset in [0, 7, all.len()] {
        let mut again = stream(http, "Connect", json!({"process": process, "offset": offset})).await;
        assert_eq!(again.next().await["event"]["start"], process);
        let (output, last) = again.rest().await;
        assert!(output == all[offset..], "at {offset}");
        assert_has(&last, json!({"event": {"end": {"exitCode": 5}}}));
    }
}

async fn a_command_runs_freely_once_its_client_hangs_up(http: &Http) {
    let start = json!({"id": "loud", "process": shell("read; head -c 20000000 /dev/zero")});
    stream(http, "Start", start).await.next().await;
    http.post("sandboxes/a/process/CloseStdin", json!({"process": {"id": "loud"}})).await;
    until("it ends", async || !is_running(http, "loud").await).await;
    let refusal = stream(http, "Connect", json!({"process": {"id": "loud"}, "offset": 0})).await.next().await;
    assert_eq!(refusal["error"]["code"], "out_of_range");
    assert_says(refusal["error"]["message"].as_str().unwrap(), "to byte 20000000");
}

async fn input_is_written_once_for_its_call_id(http: &Http) {
    let mut echo = stream(http, "Start", json!({"id": "echo", "process": {"cmd": "cat"}})).await;
    echo.next().await;
    for text in ["a", "a", "b", "a"] {
        let input = json!({"process": {"id": "echo"}, "input": {"stdin": base64(text)}, "callId": text});
        assert_eq!(http.post("sandboxes/a/process/SendInput", input).await, (200, json!({})));
    }
    http.post("sandboxes/a/process/CloseStdin", json!({"process": {"id": "echo"}})).await;
    assert_eq!(echo.rest().await.0, "ab");
}

async fn the_cli_joins_the_first_run_of_its_id(cluster: &Cluster) {
    let exec = || {
        let mut command = cluster.cli("sandbox exec --exec-id cli a -- sh -c");
        command
            .arg("echo >> cli-runs; cat; wc -l < cli-runs; exit 4")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        command.spawn().unwrap()
    };
    let mut first = exec();
    first.stdin.as_mut().unwrap().write_all(b"one ").await.unwrap();
    soon("the input comes back", first.stdout.as_mut().unwrap().read_exact(&mut [0; 4])).await.unwrap();
    first.kill().await.unwrap();
    for _ in 0..2 {
        let mut again = exec();
        // Once the command has ended, the CLI need not wait for its input.
        let _ = again.stdin.take().unwrap().write_all(b"one two ").await;
        let output = soon("it ends", again.wait_with_output()).await.unwrap();
        assert_eq!((&output.stdout[..], output.status.code()), (&b"one two 1\n"[..], Some(4)));
    }
}

#[tokio::test]
async fn what_is_asked_again_is_answered_from_the_guests_record() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    cluster.http.claim(json!({"id": "a"})).await;
    an_exec_runs_once_for_its_id(&cluster).await;
    the_cli_joins_the_first_run_of_its_id(&cluster).await;
    output_and_status_are_there_after_the_end(&cluster.http).await;
    a_command_runs_freely_once_its_client_hangs_up(&cluster.http).await;
    input_is_written_once_for_its_call_id(&cluster.http).await;
}
