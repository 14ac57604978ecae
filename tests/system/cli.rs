//! The command line, and `sandfleet dev`.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

use crate::harness::{
    Cluster, Home, Process, assert_has, assert_says, dev_file, dev_options, is_alive, outcome, refusal_of,
    sandbox_folders, sandfleet, signal, soon, until,
};

fn start_dev(home: &Home, options: &str) -> Process {
    let mut command = sandfleet(home.path());
    command.args(dev_options(home.path(), options));
    Process::start(command, home.path().join("dev.log"))
}

fn pid(value: &Value) -> u32 {
    value.as_u64().unwrap().try_into().unwrap()
}

#[tokio::test]
async fn commands_find_dev_which_restarts_its_children_takes_them_with_it_and_keeps_its_data() {
    let home = Home::new();
    let cli = async |words: &[&str]| outcome(sandfleet(home.path()).args(words)).await;
    assert_says(&cli(&["worker", "list"]).await.2, "start `sandfleet dev`");
    let mut dev = start_dev(&home, "");
    let (mut file, http) = dev_file(home.path(), &Value::Null).await;
    assert_eq!(std::fs::metadata(home.path().join("dev.json")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(cli(&["run", "--", "python3", "-c", "print(6*7)"]).await, (0, "42\n".into(), "".into()));
    assert_says(&cli(&["dev", "--data", home.path().to_str().unwrap()]).await.2, "another `sandfleet dev`");
    let (code, checks, _) = cli(&["doctor"]).await;
    assert!(code == 0 && checks.contains("NATS syncs every write"), "{checks}");

    http.claim(json!({"id": "kept"})).await;
    http.shell("kept", "echo here > note").await;
    for child in ["/server_pid", "/nats_pid", "/agent_pids/0"] {
        signal(pid(file.pointer(child).unwrap()), Signal::KILL);
        file = dev_file(home.path(), &file).await.0;
    }
    until("the sandbox is reached", async || {
        cli(&["sandbox", "exec", "kept", "cat", "note"]).await.1 == "here\n"
    })
    .await;

    dev.kill().await;
    let children = [&file["server_pid"], &file["nats_pid"], &file["agent_pids"][0]].map(pid);
    until("the children are gone", async || !children.into_iter().any(is_alive)).await;
    dev.start_again();
    let (again, http) = dev_file(home.path(), &file).await;
    assert_eq!(again["token"], file["token"]);
    assert_eq!(http.shell("kept", "cat note").await["stdout"], "here\n");
    http.delete("sandboxes/kept").await;
    until("the agent is clean", async || sandbox_folders(&home.path().join("agents/w1")).is_empty()).await;
    dev.signal(Signal::INT);
    assert_eq!(dev.exit_code().await, Some(0));
    assert!(!home.path().join("dev.json").exists() && !is_alive(pid(&again["nats_pid"])));
}

#[tokio::test]
async fn a_command_that_is_pointed_at_another_fleet_never_falls_back_to_dev() {
    let home = Home::new();
    let _dev = start_dev(&home, "--driver simulated --workers 1");
    let file = dev_file(home.path(), &Value::Null).await.0;
    let (other, _unused) = closed_port();
    for (variable, own, command, fix) in [
        ("SANDFLEET_URL", "url", ["audit", "verify"], "set SANDFLEET_NATS too"),
        ("SANDFLEET_NATS", "nats_url", ["worker", "list"], "set SANDFLEET_URL and SANDFLEET_TOKEN too"),
    ] {
        assert_says(&refusal_of(sandfleet(home.path()).args(command).env(variable, &other)).await, fix);
        let own = file[own].as_str().unwrap();
        let (code, _, errors) = outcome(sandfleet(home.path()).args(command).env(variable, own)).await;
        assert_eq!(code, 0, "{errors}");
    }
}

#[tokio::test]
async fn dev_is_ready_only_with_this_runs_workers_and_bench_measures_them() {
    let home = Home::new();
    for (workers, epoch) in [(3, 1), (2, 2)] {
        let mut dev = start_dev(&home, &format!("--driver simulated --workers {workers}"));
        let listed = dev_file(home.path(), &Value::Null).await.1.list("workers?").await;
        assert!(
            listed.len() == workers && listed.iter().all(|worker| worker["epoch"] == epoch),
            "{listed:?}"
        );
        dev.signal(Signal::TERM);
        dev.exit_code().await;
    }
    let ways = [("http", 2, ""), ("nats", 2, " --connections 3"), ("bare-bus", 0, " --sandboxes 128")];
    for (over, workers, more) in ways {
        let words = format!("bench --json --workers 2 --clients 8 --rounds 1 --over {over}{more}");
        let (code, figures, errors) = outcome(sandfleet(home.path()).args(words.split(' '))).await;
        assert_eq!(code, 0, "{errors}");
        let figures: Value = serde_json::from_str(&figures).unwrap();
        assert_has(&figures, json!({"over": over, "driver": "simulated", "workers": workers, "placed": 128}));
        assert!(figures["placed_per_s"].as_u64() > Some(0));
    }
}

#[tokio::test]
async fn run_passes_input_both_outputs_and_the_exit_status_through() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    let mut command = cluster.cli("run -- sh -c");
    command
        .arg("cat; echo oops >&2; exit 7")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let (mut child, input): (_, Vec<u8>) =
        (command.spawn().unwrap(), (0..3_000_000).map(|number| (number % 251) as u8).collect());
    let mut stdin = child.stdin.take().unwrap();
    let writing = async {
        stdin.write_all(&input).await.unwrap();
        drop(stdin);
    };
    let output = soon("it ends", async { tokio::join!(child.wait_with_output(), writing).0.unwrap() }).await;
    assert!(output.stdout == input);
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(7), &b"oops\n"[..]));

    let (code, _, said) = outcome(&mut cluster.cli("run -- nothing")).await;
    assert_eq!((code, said.contains("cannot run \"nothing\"")), (127, true));
    let (code, _, said) = outcome(&mut cluster.cli("run --ttl 1s -- sleep 600")).await;
    assert_eq!((code, said.contains("expired")), (125, true), "{said}");
    assert_eq!(cluster.http.list("sandboxes?").await, [Value::Null; 0]);
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn run_renews_its_lease_passes_ctrl_c_on_and_gives_up_at_the_second() {
    let cluster = Cluster::start("[leases]\ndefault_ttl = '6s'").await;
    let _agent = cluster.real_worker().await;
    let cases = [
        ("polite", "exit 9", &[Signal::INT][..], &[9][..]),
        ("stubborn", "", &[Signal::INT, Signal::TERM], &[130, 143]),
    ];
    for (id, trap, signals, expected) in cases {
        let script = format!("trap '{trap}' INT TERM; echo ready; while :; do sleep 0.1; done");
        let mut child = cluster
            .cli(&format!("run --id {id} -- sh -c"))
            .arg(script)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        soon("the trap is set", child.stdout.as_mut().unwrap().read_u8()).await.unwrap();
        cluster
            .http
            .feed(&format!("from=0&type=SandboxRenewed&sandbox={id}"), &[])
            .await
            .next()
            .await
            .unwrap();
        signals.iter().for_each(|&which| signal(child.id().unwrap(), which));
        let code = soon("it ends", child.wait()).await.unwrap().code().unwrap();
        assert!(expected.contains(&code), "{id} gave {code}");
        assert_has(
            &cluster.http.get(&format!("sandboxes/{id}")).await.1,
            json!({"status": {"reason": "released"}}),
        );
    }
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn a_waiting_run_says_why_and_ctrl_c_releases_its_claim() {
    let cluster = Cluster::start("").await;
    let mut run = Process::start(cluster.cli("run --id a -- true"), cluster.home.path().join("run.log"));
    run.until_it_says("sandbox a waits: pool default has no workers").await;
    run.signal(Signal::INT);
    assert_eq!(run.exit_code().await, Some(130));
    assert_has(&cluster.http.get("sandboxes/a").await.1, json!({"status": {"reason": "released"}}));
}

#[tokio::test]
async fn tables_say_why_and_show_users_text_as_text_and_json_is_the_apis() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    let cli = async |words: &str| outcome(&mut cluster.cli(words)).await.1;
    let events =
        Process::start(cluster.cli("events --from 0 --sandbox a"), cluster.home.path().join("events.log"));
    cli("sandbox create --id a --label note=\x1b[2J -- false").await;
    let ended = cluster.http.until("sandboxes/a", json!({"status": {"state": "ended"}})).await;
    assert_says(&cli("sandbox list --all").await, "exited with code 1");
    assert_says(&cli("sandbox get a").await, "note=\\u{1b}[2J");
    assert_eq!(serde_json::from_str::<Value>(&cli("sandbox get a --json").await).unwrap(), ended);
    events.until_it_says("reason=exited exit_code=1").await;

    cli("worker update w1 --label a=1 --label b=2").await;
    let worker: Value = serde_json::from_str(&cli("worker update w1 --remove-label a --json").await).unwrap();
    assert_eq!(worker["labels"], json!({"b": "2"}));
    assert_says(&cli("worker list").await, "bubblewrap");
    assert_says(&cli("completions bash").await, "uncordon");
    assert_eq!(outcome(&mut cluster.cli("sandbox get nobody")).await.0, 1);
}

#[tokio::test]
async fn run_never_takes_over_a_sandbox_and_waits_on_pipes_that_do_not_block() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    outcome(&mut cluster.cli("sandbox create --id taken")).await;
    let (code, _, said) = outcome(&mut cluster.cli("run --id taken -- true")).await;
    assert_eq!((code, said.contains("use another id")), (125, true), "{said}");
    assert_has(&cluster.http.get("sandboxes/taken").await.1, json!({"status": {"state": "running"}}));

    let (mut ours, theirs) = tokio::net::UnixStream::pair().unwrap();
    let theirs = std::os::fd::OwnedFd::from(theirs.into_std().unwrap());
    let mut command = cluster.cli("sandbox exec taken -- sh -c");
    command
        .arg("echo >&1; wc -c; head -c 1000000 /dev/zero")
        .stdin(theirs.try_clone().unwrap())
        .stdout(theirs);
    let mut child = command.spawn().unwrap();
    drop(command);
    soon("the command runs", ours.read_u8()).await.unwrap();
    ours.write_all(b"12345").await.unwrap();
    ours.shutdown().await.unwrap();
    let mut output = Vec::new();
    soon("it ends", ours.read_to_end(&mut output)).await.unwrap();
    assert_eq!(
        (&output[..2], output.len(), child.wait().await.unwrap().code()),
        (&b"5\n"[..], 1_000_002, Some(0))
    );
    cluster.http.delete("sandboxes/taken").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn input_that_comes_during_a_pause_is_there_after_it() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    let mut command = cluster.cli("run --id a -- sh -c");
    let mut child = command.arg("echo; cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    soon("the command runs", child.stdout.as_mut().unwrap().read_u8()).await.unwrap();
    assert_eq!(cluster.http.post("sandboxes/a/pause?timeout=60s", json!({})).await.0, 200);
    // More than a pipe holds, so the write ends only once `run` has read some and passed it on.
    soon("it is taken", child.stdin.take().unwrap().write_all(&[b'x'; 100_000])).await.unwrap();
    cluster.http.post("sandboxes/a/resume", json!({})).await;
    assert_eq!(soon("it ends", child.wait_with_output()).await.unwrap().stdout.len(), 100_000);
    cluster.until_worker_is_clean().await;
}

/// A stand-in for a server, which notes the number of the connection that each request came on.
async fn noting_server(
    answer: impl Fn(&str) -> Response<String> + Send + Sync + 'static,
) -> (String, Arc<Mutex<Vec<usize>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let requests = Arc::<Mutex<Vec<usize>>>::default();
    let shared = Arc::new((answer, Arc::clone(&requests)));
    tokio::spawn(async move {
        for connection in 0..usize::MAX {
            let (socket, _) = listener.accept().await.unwrap();
            let shared = Arc::clone(&shared);
            let service = service_fn(move |request: Request<Incoming>| {
                let (answer, requests) = &*shared;
                requests.lock().unwrap().push(connection);
                std::future::ready(hyper::Result::Ok(answer(request.uri().query().unwrap_or_default())))
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
            );
        }
    });
    (url, requests)
}

/// Nothing listens at the URL for as long as the socket is held.
fn closed_port() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

#[tokio::test]
async fn calls_share_a_connection_and_the_token_goes_to_no_proxy_and_follows_no_redirect() {
    let home = Home::new();
    let (elsewhere, stray_requests) = noting_server(|_| Response::default()).await;
    let list = |url: &str| {
        let mut command = sandfleet(home.path());
        command.args(["worker", "list", "--token", "secret", "--url", url]);
        command.envs(["http_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, &elsewhere)));
        command
    };
    let (url, requests) = noting_server(|query| {
        let next = (!query.contains("page_token")).then_some("2");
        Response::new(json!({"items": [], "index": 1, "next_page_token": next}).to_string())
    })
    .await;
    let (code, _, said) = outcome(&mut list(&url)).await;
    assert_eq!(code, 0, "{said}");
    assert_eq!(*requests.lock().unwrap(), [0, 0]);

    // `pool set` reads and then writes. With a second server, the write must not risk a connection that has died.
    for (servers, connections) in [(url.clone(), [1, 1]), (format!("{url},{url}"), [2, 3])] {
        requests.lock().unwrap().clear();
        let words = ["pool", "set", "default", "min_machines=1", "--token", "secret", "--url", &servers];
        outcome(sandfleet(home.path()).args(words)).await;
        assert_eq!(*requests.lock().unwrap(), connections);
    }

    let location = elsewhere.clone();
    let redirect =
        move |_: &str| Response::builder().status(307).header("location", &location).body(String::new());
    let (redirecting, _) = noting_server(move |query| redirect(query).unwrap()).await;
    assert_says(&refusal_of(&mut list(&redirecting)).await, "307");
    assert!(stray_requests.lock().unwrap().is_empty());

    let (closed, _socket) = closed_port();
    assert_says(&refusal_of(&mut list(&closed)).await, "Connection refused");
    assert_says(&refusal_of(&mut list(&url.replace("http:", "https:"))).await, "cannot use TLS");
}

#[tokio::test]
async fn an_upload_passes_over_a_server_that_is_down_and_loses_no_byte() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    cluster.http.claim(json!({"id": "a"})).await;
    let (closed, _socket) = closed_port();
    let input = cluster.home.path().join("input");
    std::fs::write(&input, vec![b'x'; 1_000_000]).unwrap();
    let mut copy = cluster.cli(&format!("sandbox cp - a:file --url {closed},{}", cluster.http.url));
    let status = copy.stdin(std::fs::File::open(input).unwrap()).status();
    assert!(soon("it is copied", status).await.unwrap().success());
    assert_eq!(cluster.http.shell("a", "wc -c < file").await["stdout"], "1000000\n");
    cluster.http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}
