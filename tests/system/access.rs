//! Shells, copies and ports.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::harness::{
    Cluster, Http, SANDFLEET, TOKEN, assert_has, assert_says, json_of, outcome, refusal_of, soon, until,
};

/// Answers with the head of the request, or after an upgrade with what it reads, in capitals.
const SERVER: &str = r#"
import socketserver, time
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        if b"upgrade: websocket" in head.lower():
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            for line in self.rfile:
                self.wfile.write(line.upper())
        else:
            self.wfile.write(b"HTTP/1.0 200 OK\r\nX-From: inside\r\n\r\n" + head)
            if b"/unfinished" in head:
                time.sleep(999)
socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

/// Types into a shell on a real terminal, resizes it, and prints all that it showed and its exit code.
const TYPIST: &str = r#"
import fcntl, os, pty, struct, sys, termios
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])
shown = b""
def say(keys, until):
    global shown
    os.write(terminal, keys)
    while until not in shown:
        shown += os.read(terminal, 4096)
say(b"", b"$ ")
say(b"echo up-$((1+1)); until [ \"$(stty size)\" = '31 97' ]; do sleep 0.02; done; sh -c 'echo size-$((1+1)); exec sleep 999'\r", b"up-2")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
say(b"", b"size-2")
say(b"\x03", b"^C")
say(b"echo $TERM-$?; exit 7\r", b"xterm-256color-130")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;

async fn text(http: &Http, path: &str) -> (u16, String) {
    let (head, body) = http.send("GET", path, &[], "").await.unwrap().into_parts();
    (head.status.as_u16(), String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
}

async fn assert_echoes_after_upgrade(address: &str, path: &str) {
    let mut socket = BufReader::new(TcpStream::connect(address).await.unwrap());
    let head = format!(
        "GET {path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {TOKEN}\r\nconnection: Upgrade\r\nupgrade: websocket\r\n\r\n"
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut answer = String::new();
    while !answer.ends_with("\r\n\r\n") {
        assert_ne!(soon("it is upgraded", socket.read_line(&mut answer)).await.unwrap(), 0, "{answer}");
    }
    assert_says(&answer, "HTTP/1.1 101");
    socket.write_all(b"both ways\n").await.unwrap();
    socket.shutdown().await.unwrap();
    answer.clear();
    soon("it is answered", socket.read_to_string(&mut answer)).await.unwrap();
    assert_eq!(answer, "BOTH WAYS\n");
}

#[tokio::test]
async fn a_port_is_reached_through_any_server_with_a_token_and_wakes_its_sandbox() {
    let cluster = Cluster::start("").await;
    let (_agent, (_standby, standby)) = (cluster.real_worker().await, cluster.another_server());
    let claim = json!({"id": "web", "command": ["python3", "-c", SERVER], "on_deadline": "pause", "auto_resume": true});
    cluster.http.claim(claim).await;
    until("it listens", async || text(&cluster.http, "sandboxes/web/ports/8000/").await.0 == 200).await;

    let (_, head) =
        text(&cluster.http, "sandboxes/web/ports/8000/a%20b/c?stale=x&tenant=default&q=%26").await;
    assert_says(&head, "GET /a%20b/c?stale=x&q=%26 HTTP/1.1");
    assert_says(&head, "Host: localhost:8000");
    assert!(!head.contains(TOKEN), "{head}");
    let stranger =
        Http::new(&cluster.http.url, &cluster.token(json!({"role": "tenant", "tenant": "t"})).await);
    for (http, path, status, words) in [
        (&Http::new(&cluster.http.url, "wrong"), "8000/", 401, "token"),
        (&stranger, "8000/", 404, "no sandbox"),
        (&stranger, "8000/?tenant=default", 403, "tenant t"),
        (&cluster.http, "8001/", 503, "not open"),
        (&cluster.http, "0/", 400, "not a port"),
        (&cluster.http, "8000", 400, "Upgrade: tcp"),
    ] {
        let answer = text(http, &format!("sandboxes/web/ports/{path}")).await;
        assert!(answer.0 == status && answer.1.contains(words), "{path}: {answer:?}");
    }

    standby.until("sandboxes/web", json!({"id": "web"})).await;
    for http in [&cluster.http, &standby] {
        assert_eq!(cluster.http.post("sandboxes/web/pause", json!({})).await.0, 200);
        assert_echoes_after_upgrade(
            http.url.trim_start_matches("http://"),
            "/v1/sandboxes/web/ports/8000/ws",
        )
        .await;
    }

    let mut forward =
        cluster.cli("sandbox forward web 0:8000 --json").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(forward.stdout.take().unwrap()).lines();
    let listening: Value =
        serde_json::from_str(&soon("it listens", lines.next_line()).await.unwrap().unwrap()).unwrap();
    assert_echoes_after_upgrade(listening["address"].as_str().unwrap(), "/").await;
    cluster.http.delete("sandboxes/web").await;
    assert_eq!(soon("it ends with the sandbox", forward.wait()).await.unwrap().code(), Some(1));
}

#[tokio::test]
async fn an_answer_with_no_stated_length_that_a_restart_cuts_is_not_taken_for_whole() {
    let cluster = Cluster::start("").await;
    let mut agent = cluster.real_worker().await;
    cluster.http.claim(json!({"id": "web", "command": ["python3", "-c", SERVER]})).await;
    until("it listens", async || text(&cluster.http, "sandboxes/web/ports/8000/").await.0 == 200).await;

    let answer = cluster.http.send("GET", "sandboxes/web/ports/8000/unfinished", &[], "").await.unwrap();
    assert_eq!(answer.status(), 200);
    agent.kill().await;
    agent.start_again();
    assert!(soon("the answer ends", answer.into_body().collect()).await.is_err());
}

#[tokio::test]
async fn files_go_in_and_come_out_with_their_modes_and_links() {
    let cluster = Cluster::start("").await;
    let (_agent, home) = (cluster.real_worker().await, cluster.home.path());
    cluster.http.claim(json!({"id": "a", "memory_mib": 64})).await;
    let bytes: Vec<u8> = (0..3_000_000_u32).map(|number| (number % 251) as u8).collect();
    fs::create_dir_all(home.join("tree/empty")).unwrap();
    fs::write(home.join("tree/run me"), &bytes).unwrap();
    fs::set_permissions(home.join("tree/run me"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("run me", home.join("tree/link")).unwrap();
    let cp = |from: &str, to: &str| {
        let mut command = cluster.cli("sandbox cp");
        command.args([from, to]).current_dir(home);
        command
    };
    for (from, to) in [
        ("tree", "a:"),
        ("tree", "a:/tmp/new/renamed"),
        ("tree/link", "a:/tmp"),
        ("a:/tmp/new/renamed", "back"),
        ("a:tree/.", "back"),
        ("a:/tmp/link", "made/"),
    ] {
        assert_eq!(outcome(&mut cp(from, to)).await, (0, String::new(), String::new()), "{from} {to}");
    }
    for copy in ["back/run me", "made/link"] {
        assert!(fs::read(home.join(copy)).unwrap() == bytes);
        assert_eq!(fs::metadata(home.join(copy)).unwrap().permissions().mode() & 0o777, 0o755);
    }
    assert_eq!(fs::read_link(home.join("back/link")).unwrap().to_str(), Some("run me"));
    assert_eq!(fs::read_dir(home.join("back")).unwrap().count(), 3);

    fs::write(home.join("note"), "piped").unwrap();
    assert_eq!(outcome(cp("-", "a:deep/note").stdin(fs::File::open(home.join("note")).unwrap())).await.0, 0);
    assert_eq!(outcome(&mut cp("a:deep/note", "-")).await.1, "piped");
    assert_says(&refusal_of(&mut cp("a:missing", ".")).await, "missing");
    assert_says(&refusal_of(&mut cp("missing", "a:")).await, "cannot read missing");
    assert_says(&refusal_of(&mut cp("note", "other")).await, "ID:PATH");
    fs::File::create(home.join("large")).unwrap().set_len(100 << 20).unwrap();
    assert_says(&refusal_of(&mut cp("large", "a:")).await, "No space left");

    assert_has(&json_of(&mut cluster.cli("sandbox usage a")).await, json!({"disk_limit_bytes": 48 << 20}));
    cluster.http.shell("a", r"rm large; printf '#!/bin/sh\r\n' >crlf; chmod +x crlf").await;
    assert_says(&refusal_of(&mut cluster.cli("sandbox exec a -- ./crlf")).await, "#! line");
    cluster.http.post("sandboxes/a/pause", json!({})).await;
    assert_says(&refusal_of(&mut cp("a:deep/note", "-")).await, "is paused");
}

#[tokio::test]
async fn a_shell_has_a_terminal_and_logs_are_followed_to_the_end() {
    let cluster = Cluster::start("").await;
    let _agent = cluster.real_worker().await;
    let script = "echo one; until [ -e /tmp/go ]; do sleep 0.02; done; echo two";
    cluster.http.claim(json!({"id": "a", "command": ["sh", "-c", script]})).await;
    let mut typist = Command::new("python3");
    typist.args(["-c", TYPIST, SANDFLEET, "sandbox", "shell", "a"]).kill_on_drop(true);
    typist.env("SANDFLEET_URL", &cluster.http.url).env("SANDFLEET_TOKEN", TOKEN);
    assert_eq!(outcome(&mut typist).await, (0, "7\n".into(), String::new()));

    let mut follower = cluster.cli("sandbox logs a --follow").stdout(Stdio::piped()).spawn().unwrap();
    let (mut shown, mut output) = (String::new(), BufReader::new(follower.stdout.take().unwrap()));
    soon("the first line comes", output.read_line(&mut shown)).await.unwrap();
    // The sandbox may end before it answers.
    cluster.http.raw("PUT", "sandboxes/a/files?path=/tmp/go", "").await;
    soon("the rest comes", output.read_to_string(&mut shown)).await.unwrap();
    assert_eq!((&*shown, follower.wait().await.unwrap().success()), ("one\ntwo\n", true));
}

#[tokio::test]
async fn a_follower_misses_nothing_of_a_burst_and_one_that_has_gone_holds_nothing_back() {
    let cluster = Cluster::start("").await;
    let (_agent, http) = (cluster.real_worker().await, &cluster.http);
    let script = "echo €0; until [ -e /tmp/go ]; do sleep 0.02; done; seq 200000 | sed 's/^/€/'";
    for id in ["followed", "left"] {
        http.claim(json!({"id": id, "command": ["sh", "-c", script]})).await;
    }
    let mut follower = cluster.cli("sandbox logs followed --follow").stdout(Stdio::piped()).spawn().unwrap();
    let (mut shown, mut output) = (String::new(), BufReader::new(follower.stdout.take().unwrap()));
    soon("the first line comes", output.read_line(&mut shown)).await.unwrap();
    let go = async |id: &str| http.raw("PUT", &format!("sandboxes/{id}/files?path=/tmp/go"), "").await;
    go("followed").await;
    // Nobody reads the follower's own output meanwhile.
    http.until("sandboxes/followed", json!({"status": {"exit_code": 0}})).await;
    soon("the rest comes", output.read_to_string(&mut shown)).await.unwrap();
    let lines: String = (0..=200_000).map(|number| format!("€{number}\n")).collect();
    assert!(shown == lines, "{} of {} bytes", shown.len(), lines.len());

    assert_eq!(http.get("sandboxes/left/logs?follower=gone").await.0, 200);
    go("left").await;
    http.until("sandboxes/left", json!({"status": {"exit_code": 0}})).await;
    http.until(
        "sandboxes/left/logs?follower=gone&offset=5",
        json!({"truncated": true, "written": lines.len()}),
    )
    .await;
    for query in ["offset=5", "follower=a&offset=99999999", "follower=a.b"] {
        assert_eq!(http.get(&format!("sandboxes/left/logs?{query}")).await.0, 400, "{query}");
    }
}
