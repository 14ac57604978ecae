use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::harness::{Cluster, Http, Process, TOKEN, soon};

/// The most memory that it has held so far.
fn peak_mib(process: &Process) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

/// Reads only the status. Its buffer is small, so the kernel takes little of the answer off the server.
async fn unread_answer(http: &Http, line: &str, body: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    let mut stream = socket.connect(http.url.trim_start_matches("http://").parse().unwrap()).await.unwrap();
    let headers = format!(
        "host: a\r\nauthorization: Bearer {TOKEN}\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    stream.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes()).await.unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    stream
}

#[tokio::test]
async fn answers_that_are_never_read_take_bounded_memory_and_fail_no_neighbour() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    let neighbour = Http::new(&http.url, &cluster.token(json!({"role": "tenant", "tenant": "t"})).await);
    neighbour.claim(json!({"id": "own"})).await;
    for id in ["a", "b", "c"] {
        http.claim(json!({"id": id})).await;
    }
    http.shell("b", "truncate -s 1G sparse").await;

    // In JSON each of these bytes takes six.
    let command = ["sh", "-c", "head -c 1M /dev/zero; exec head -c 1M /dev/zero >&2"];
    let exec = json!({"command": command, "timeout_seconds": 600}).to_string();
    let mut execs: FuturesUnordered<_> =
        (0..200).map(|_| unread_answer(http, "POST /v1/sandboxes/a/exec", &exec)).collect();
    let mut downloads = Vec::new();
    for _ in 0..16 {
        downloads.push(
            soon("a download begins", unread_answer(http, "GET /v1/sandboxes/b/files?path=sparse", "")).await,
        );
    }
    let bus = cluster.bus().await;
    for _ in 0..20 {
        let request = json!({"id": "c", "command": command}).to_string();
        bus.nats
            .publish_with_reply("sandfleet.local.api.default.exec", "_INBOX.nobody", request.into())
            .await
            .unwrap();
    }

    // More than the tenant has room for, so some have had to make way.
    let mut unread = Vec::new();
    while unread.len() < 20 {
        unread.push(soon("another answer begins", execs.next()).await.unwrap());
    }
    let result = neighbour.shell("own", "seq 100000").await;
    assert!(result["stdout"] == super::numbered(1..=100_000));
    let peak = peak_mib(&cluster.server);
    assert!(peak < 320, "the server held {peak} MiB");

    drop((execs, downloads));
    for mut stream in unread {
        let mut rest = Vec::new();
        let outcome = soon("the answer ends", stream.read_to_end(&mut rest)).await;
        if outcome.is_err() || !rest.ends_with(b"\r\n0\r\n\r\n") {
            return;
        }
        assert!(rest.len() > 12 << 20, "a cut answer looks whole");
    }
    panic!("no answer has made way");
}
