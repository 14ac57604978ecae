use sandfleet_bus::internal::TunnelStream;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::client::Guest;
use super::files::{FORM, form};
use crate::harness::soon;

/// An upload that has sent half of the body that it declares.
struct Stalled(TunnelStream);

impl Stalled {
    async fn begin(guest: &Guest, line: &str, content_type: &str, body: &[u8]) -> Self {
        let mut socket = guest.connect().await;
        let head = format!(
            "{line} HTTP/1.1\r\ncontent-type: {content_type}\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        socket.write_all(&[head.as_bytes(), &body[..body.len() / 2]].concat()).await.unwrap();
        Self(socket)
    }

    /// Returns once the guest is done with it.
    async fn break_off(mut self) {
        self.0.shutdown().await.unwrap();
        let mut answer = String::new();
        soon("the guest answers", self.0.read_to_string(&mut answer)).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
    }
}

async fn break_off(guest: &Guest, line: &str, content_type: &str, body: &[u8]) {
    Stalled::begin(guest, line, content_type, body).await.break_off().await;
}

fn archive_of(name: &str, content: &str) -> Vec<u8> {
    let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    header.set_mode(0o600);
    builder.append_data(&mut header, name, content.as_bytes()).unwrap();
    builder.into_inner().unwrap()
}

pub async fn one_that_fails_leaves_the_old_file(guest: &Guest) {
    guest.run("mkdir kept; cd kept; seq 1000 > old; ln -s old link; ln -s nowhere dangling").await;
    let describe = "ls -lA --full-time kept; cksum kept/old";
    let (before, bytes) = (guest.run(describe).await, "application/octet-stream");
    for content in [10_000, 2_000_000].map(|length| "x".repeat(length)) {
        for name in ["old", "link", "dangling", "new"] {
            break_off(guest, &format!("POST /files?path=kept/{name}"), bytes, content.as_bytes()).await;
            break_off(guest, "POST /files", FORM.1, form(&[(&format!("kept/{name}"), &content)]).as_bytes())
                .await;
            break_off(guest, "PUT /archive?path=kept", bytes, &archive_of(name, &content)).await;
        }
    }
    let too_large = "x".repeat(60 << 20);
    assert_eq!(guest.bytes("PUT /archive?path=kept", &[], archive_of("old", &too_large)).await.0, 507);
    assert_eq!(guest.bytes("POST /files?path=kept/old", &[], too_large.clone()).await.0, 507);
    assert_eq!(
        guest.bytes("POST /files?path=kept/old", &[("content-encoding", "gzip")], "not so").await.0,
        400
    );
    assert_eq!(guest.run(describe).await, before);

    // It fits once, and not twice.
    assert_eq!(guest.bytes("POST /files?path=kept/old", &[], too_large[..30 << 20].to_owned()).await.0, 200);
    assert_eq!(guest.run("wc -c < kept/old; rm -r kept").await, (30 << 20).to_string());
}

pub async fn one_that_stalls_and_fails_spares_its_repeat(guest: &Guest) {
    let ways = |content: &str| {
        [
            ("POST /files?path=/tmp/again", content.as_bytes().to_vec()),
            ("PUT /archive?path=/tmp", archive_of("again", content)),
        ]
    };
    for (first_line, first) in ways(&"x".repeat(600_000)) {
        for (line, body) in ways("whole") {
            let stalled = Stalled::begin(guest, first_line, "application/octet-stream", &first).await;
            guest.run("until [ -s /tmp/again ]; do sleep 0.02; done").await;
            assert!(guest.bytes(line, &[], body).await.0 < 300);
            stalled.break_off().await;
            assert_eq!(
                guest.run("head -c 100 /tmp/again && rm /tmp/again").await,
                "whole",
                "{first_line}, {line}"
            );
        }
    }
}

pub async fn one_that_succeeds_keeps_the_mode_and_the_links(guest: &Guest) {
    let make =
        "mkdir /tmp/same; cd /tmp/same; echo old > file; chmod 750 file; ln file hard; ln -s file soft";
    guest.run(make).await;
    let watcher = guest.filesystem("CreateWatcher", json!({"path": "/tmp/same"})).await;
    for length in [1_000_000, 300_000, 700_001, 5, 0] {
        let content: Vec<u8> = (0..length).map(|position| (position % 251) as u8).collect();
        assert_eq!(guest.bytes("POST /files?path=/tmp/same/soft", &[], content.clone()).await.0, 200);
        assert!(guest.bytes("GET /files?path=/tmp/same/file", &[], "").await.1 == content, "of {length}");
    }
    assert_eq!(guest.run("stat -c %h /tmp/same/file").await, "2");
    let entry = guest.filesystem("Stat", json!({"path": "/tmp/same/soft"})).await;
    assert_eq!(
        (&entry["entry"]["mode"], &entry["entry"]["symlinkTarget"]),
        (&json!(0o750), &json!("/tmp/same/file"))
    );
    let events = guest.filesystem("GetWatcherEvents", watcher).await;
    let events = events["events"].as_array().unwrap();
    assert!(!events.is_empty() && events.iter().all(|event| event["name"] == "file"), "{events:?}");
}
