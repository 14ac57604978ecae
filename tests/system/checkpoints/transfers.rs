//! Uploads, downloads and connections to ports, which could not be taken up again, meet moves and idle pauses.

use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Fleet;
use crate::harness::{Http, TOKEN, soon, until};

/// A server keeps no copy of a body of this size.
const UPLOAD_BYTES: usize = 2 << 20;
/// It is more than the buffers on its way hold.
const DOWNLOAD_BYTES: usize = 24 << 20;

/// An upload to sandbox `a`, of which the guest has had the first half.
struct HalfUpload(TcpStream);

impl HalfUpload {
    async fn begin(http: &Http) -> Self {
        let mut socket = TcpStream::connect(http.url.trim_start_matches("http://")).await.unwrap();
        let head = format!(
            "PUT /v1/sandboxes/a/files?path=/tmp/in/file HTTP/1.1\r\nhost: test\r\n\
             authorization: Bearer {TOKEN}\r\ncontent-length: {UPLOAD_BYTES}\r\n\r\n"
        );
        socket.write_all(&[head.as_bytes(), &vec![1; UPLOAD_BYTES / 2]].concat()).await.unwrap();
        http.shell("a", "until [ -d /tmp/in ]; do sleep 0.02; done").await;
        Self(socket)
    }

    async fn finish(mut self, fleet: &Fleet) {
        self.0.write_all(&vec![2; UPLOAD_BYTES / 2]).await.unwrap();
        let mut status = [0; 12];
        soon("the upload is answered", self.0.read_exact(&mut status)).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&status), "HTTP/1.1 200");
        assert_eq!(fleet.run("a", "wc -c < /tmp/in/file").await, UPLOAD_BYTES.to_string());
    }
}

async fn serving_fleet() -> Fleet {
    let fleet = Fleet::start("runc", 2, "").await;
    let http = &fleet.cluster.http;
    let serve = format!(
        "cd /tmp; head -c {DOWNLOAD_BYTES} /dev/zero > large; echo 1 > one; exec busybox httpd -f -p 127.0.0.1:8000"
    );
    http.claim(json!({"id": "a", "memory_mib": 256, "command": ["sh", "-c", serve]})).await;
    until("the port is open", async || http.get("sandboxes/a/ports/8000/one").await.0 == 200).await;
    fleet
}

#[tokio::test]
async fn a_move_on_request_lets_open_transfers_end_and_holds_those_that_come_meanwhile() {
    let fleet = serving_fleet().await;
    let http = &fleet.cluster.http;
    let upload = HalfUpload::begin(http).await;
    let download = http.send("GET", "sandboxes/a/ports/8000/large", &[], "").await.unwrap();
    let mut feed = http.feed("", &[]).await;
    assert_eq!(http.post("sandboxes/a/move?timeout=0s", json!({})).await.0, 202);
    feed.until(json!({"type": "SandboxSaveStarted"})).await;
    assert_eq!(fleet.run("a", "echo commands go on").await, "commands go on");

    // They overlap, so the sandbox is never without one unless new ones are held.
    let body = Bytes::from(vec![3; UPLOAD_BYTES]);
    let keep_calling = async |name: &str| {
        let path = format!("sandboxes/a/files?path=/tmp/{name}");
        while http.get("sandboxes/a").await.1["status"]["moves"] == 0 {
            let (written, read) =
                tokio::join!(http.raw("PUT", &path, body.clone()), http.get("sandboxes/a/ports/8000/one"));
            assert_eq!([written, read], [(200, json!({})), (200, json!(1))]);
        }
    };
    let finishing = async {
        assert_eq!(download.collect().await.unwrap().to_bytes().len(), DOWNLOAD_BYTES);
        upload.finish(&fleet).await;
    };
    tokio::join!(keep_calling("x"), keep_calling("y"), finishing);
    assert_eq!(fleet.run("a", "cat /tmp/x /tmp/y | wc -c").await, (2 * UPLOAD_BYTES).to_string());
    fleet.finish().await;
}

#[tokio::test]
async fn a_drain_waits_for_a_connection_to_a_port_until_its_deadline_is_near() {
    let fleet = serving_fleet().await;
    let http = &fleet.cluster.http;
    let _download = http.send("GET", "sandboxes/a/ports/8000/large", &[], "").await.unwrap();
    let drain = format!("workers/{}/drain", fleet.worker_of("a").await);
    let mut feed = http.feed("", &[]).await;
    http.post(&drain, json!({"deadline_seconds": 600})).await;
    feed.until(json!({"type": "SandboxSaveFailed", "failure": {"cause": "busy"}})).await;
    http.post(&drain, json!({"deadline_seconds": 120})).await;
    fleet.until_status("a", json!({"state": "running", "moves": 1})).await;
    fleet.finish().await;
}

#[tokio::test]
async fn an_idle_pause_that_races_with_an_upload_does_not_cut_it() {
    let fleet = Fleet::start("runc", 1, "[leases]\nhibernate_after = '0s'").await;
    let http = &fleet.cluster.http;
    http.claim(json!({"id": "a", "idle_pause_seconds": 600})).await;
    let upload = HalfUpload::begin(http).await;
    fleet.report_idle("a").await;
    until("the upload has woken it", async || !http.history("type=SandboxResumed").await.is_empty()).await;
    upload.finish(&fleet).await;
    assert_eq!(http.history("type=SandboxSaveStarted").await[0]["save"]["waits_for_transfers"], true);
    assert!(http.history("type=SandboxSaved").await.is_empty());
    fleet.finish().await;
}
