use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::client::{Guest, base64, shell};
use crate::harness::{Http, assert_has, assert_says, soon, until};

fn exit(code: i32) -> Value {
    json!({"event": {"end": {"exitCode": code}}})
}

async fn is_listed(guest: &Guest, process: &Value) -> bool {
    let listed = guest.process("List", json!({})).await;
    listed["processes"].as_array().unwrap().iter().any(|listed| listed["pid"] == process["pid"])
}

pub async fn a_command_has_its_user_folder_and_environment(guest: &Guest) {
    assert_eq!(guest.bytes("GET /health", &[], "").await.0, 204);
    assert_eq!(guest.json("GET /envs", &[], "").await.1, json!({"FROM_CLAIM": "1"}));
    guest.run("mkdir here").await;
    let start = async |user: &str, cwd: &str| {
        let script = "echo $USER $HOME $PWD $FROM_CLAIM $OWN; cat; exit 3";
        let process = json!({"cmd": "bash", "args": ["-c", script], "cwd": cwd, "envs": {"OWN": "2"}});
        let authorization = format!("Basic {}", base64(&format!("{user}:")));
        guest
            .stream(
                "Start",
                &[("authorization", &authorization)],
                &[json!({"process": process, "stdin": false})],
            )
            .await
    };
    let mut stream = start("user", "~/here").await;
    stream.next().await;
    let (output, last) = stream.rest().await;
    assert_eq!(output, "user /home/user /home/user/here 1 2\n");
    assert_has(&last["event"]["end"], json!({"exitCode": 3, "exited": true, "error": "exit status 3"}));
    assert_eq!(guest.run("echo \"[$OWN]\"").await, "[]");

    for (user, cwd, code, words) in [
        ("root", "", "unauthenticated", "its only user is \"user\""),
        ("ann", "", "unauthenticated", "\"ann\""),
        ("user", "gone", "invalid_argument", "/home/user/gone"),
    ] {
        let error = &start(user, cwd).await.next().await["error"];
        assert_eq!(error["code"], code);
        assert_says(error["message"].as_str().unwrap(), words);
    }
}

pub async fn a_command_outlives_its_client_and_is_found_again(guest: &Guest) {
    let (process, _) = guest.follow("Start", &[], json!({"process": {"cmd": "cat"}, "tag": "echo"})).await;
    let listed = guest.process("List", json!({})).await;
    assert_has(
        &listed["processes"][0],
        json!({"pid": process["pid"], "tag": "echo", "config": {"cmd": "cat"}}),
    );

    let by_tag = json!({"process": {"tag": "echo"}});
    let (found, first) = guest.follow("Connect", &[], by_tag.clone()).await;
    let (_, second) = guest.follow("Connect", &[], json!({"process": process})).await;
    assert_eq!(found, process);
    guest.process("SendInput", json!({"process": process, "input": {"stdin": base64("a")}})).await;
    let data = |text| json!({"data": {"input": {"stdin": base64(text)}}});
    let messages = [json!({"start": by_tag}), data("b"), json!({"keepalive": {}}), data("c")];
    let mut answer = guest.stream("StreamInput", &[], &messages).await;
    assert_eq!([answer.next().await, answer.next().await], [json!({}), json!({})]);
    let too_much = json!({"process": process, "input": {"stdin": "A".repeat(17 << 20)}});
    assert_says(guest.process("SendInput", too_much).await["message"].as_str().unwrap(), "send it in parts");
    guest.process("CloseStdin", by_tag.clone()).await;
    for listener in [first, second] {
        let (output, last) = listener.rest().await;
        assert_eq!(output, "abc");
        assert_has(&last, exit(0));
    }
    assert_eq!(guest.stream("Connect", &[], &[by_tag]).await.next().await["error"]["code"], "not_found");

    let (process, stream) = guest.follow("Start", &[], json!({"process": shell("sleep 600")})).await;
    let kill = json!({"process": process, "signal": "SIGNAL_SIGKILL"});
    assert_eq!(guest.process("SendSignal", kill.clone()).await, json!({}));
    assert_eq!(guest.process("SendSignal", kill).await["code"], "not_found");
    assert_has(&stream.rest().await.1, exit(137));
}

pub async fn a_terminal_takes_keys_and_changes_size(guest: &Guest) {
    let size = |cols| json!({"size": {"cols": cols, "rows": 30}});
    let start = json!({"process": {"cmd": "bash", "args": ["-i"]}, "pty": size(90)});
    let (process, mut screen) = guest.follow("Start", &[], start).await;
    let press = async |keys: &str| {
        guest.process("SendInput", json!({"process": process, "input": {"pty": base64(keys)}})).await
    };
    // The shell sets the size that it has read whenever it prompts, so it is changed while a job runs.
    press("sh -c 'trap \"stty size\" WINCH; echo $TERM $(stty size); while :; do sleep 0.05; done'\n").await;
    screen.until_it_says("xterm-256color 30 90").await;
    guest.process("Update", json!({"process": process, "pty": size(120)})).await;
    screen.until_it_says("30 120").await;
    assert_eq!(guest.process("CloseStdin", json!({"process": process})).await["code"], "failed_precondition");
    press("\x03").await;
    screen.until_it_says("$ ").await;
    press("echo last$?; exit 4\n").await;
    let (output, last) = screen.rest().await;
    assert_says(&output, "last130");
    assert_has(&last, exit(4));
}

pub async fn a_stalled_listener_holds_up_no_other(guest: &Guest) {
    let start = json!({"process": shell("read; head -c 6000000 /dev/zero")});
    let (process, stalled) = guest.follow("Start", &[], start).await;
    let (_, keen) = guest.follow("Connect", &[], json!({"process": process})).await;
    guest.process("CloseStdin", json!({"process": process})).await;
    let (output, last) = keen.rest().await;
    assert_eq!(output.len(), 6_000_000);
    assert_has(&last, exit(0));
    assert_eq!(stalled.rest().await.1["error"]["code"], "resource_exhausted");
}

pub async fn a_deadline_kills_without_a_client(guest: &Guest) {
    let (limit, start) = ([("connect-timeout-ms", "300")], json!({"process": shell("sleep 600")}));
    let (abandoned, _) = guest.follow("Start", &limit, start.clone()).await;
    let (_, followed) = guest.follow("Start", &limit, start).await;
    assert_eq!(followed.rest().await.1["error"]["code"], "deadline_exceeded");
    until("it is killed", async || !is_listed(guest, &abandoned).await).await;
}

pub async fn an_idle_stream_is_kept_alive(guest: &Guest) {
    let start = json!({"process": {"cmd": "cat"}});
    let (process, mut stream) = guest.follow("Start", &[("keepalive-ping-interval", "1")], start).await;
    assert_eq!(stream.next().await, json!({"event": {"keepalive": {}}}));
    // A listener's own deadline ends only its stream.
    let (_, brief) =
        guest.follow("Connect", &[("connect-timeout-ms", "1")], json!({"process": process})).await;
    assert_eq!(brief.rest().await.1["error"]["code"], "deadline_exceeded");
    assert!(is_listed(guest, &process).await);
}

pub async fn a_port_is_joined_if_it_is_open(guest: &Guest) {
    let upgrade = [("connection", "upgrade"), ("upgrade", "tcp")];
    let (status, refusal) = guest.json("GET /ports/8000", &upgrade, "").await;
    assert_eq!(status, 502);
    assert_says(refusal["message"].as_str().unwrap(), "port is not open");
    assert_eq!(guest.json("GET /ports/0", &upgrade, "").await.0, 400);

    let server = "import socket; s = socket.create_server(('127.0.0.1', 8000)); print('up', flush=True); \
                  c = s.accept()[0]; c.sendall(c.makefile('rb').read().upper())";
    let start = json!({"process": {"cmd": "python3", "args": ["-c", server]}});
    guest.follow("Start", &[], start).await.1.until_it_says("up").await;
    let upgraded = hyper::upgrade::on(guest.send("GET /ports/8000", &upgrade, "").await).await.unwrap();
    let (mut socket, mut answer) = (TokioIo::new(upgraded), String::new());
    socket.write_all(b"half closed").await.unwrap();
    socket.shutdown().await.unwrap();
    soon("the server answers", socket.read_to_string(&mut answer)).await.unwrap();
    assert_eq!(answer, "HALF CLOSED");
}

pub async fn a_pause_costs_no_time_and_wakes_nothing_that_was_stopped(guest: &Guest, http: &Http) {
    http.claim(json!({"id": "clock"})).await;
    let (stopped, _) =
        guest.follow("Start", &[], json!({"process": shell("kill -STOP $$; sleep 600")})).await;
    let state = format!("cut -d' ' -f3 /proc/{}/stat", stopped["pid"]);
    until("it stops", async || guest.run(&state).await == "T").await;
    let (process, stream) =
        guest.follow("Start", &[("connect-timeout-ms", "3000")], json!({"process": {"cmd": "cat"}})).await;

    http.post("sandboxes/a/pause", json!({})).await;
    http.until("sandboxes/a", json!({"status": {"state": "paused"}})).await;
    let same_limit = json!({"command": ["sleep", "600"], "timeout_seconds": 3});
    assert_eq!(http.post("sandboxes/clock/exec", same_limit).await.1["timed_out"], true);
    http.post("sandboxes/a/resume?timeout=60s", json!({})).await;

    guest.process("CloseStdin", json!({"process": process})).await;
    assert_has(&stream.rest().await.1, exit(0));
    assert_eq!(guest.run(&state).await, "T");
    http.delete("sandboxes/clock").await;
}
