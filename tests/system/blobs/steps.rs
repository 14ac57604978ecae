//! What the tests of blobs have in common.

use sandfleet_bus::internal::{Bus, PIECE_BYTES, Piece, PieceRequest};
use sandfleet_events::{ApiError, Digest};
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, Process, S3, assert_has, until};

/// Whatever is unused goes at once, so a test notices if something in use is not kept.
pub const QUICK_COLLECTION: &str = "[images]\nkeep_unused = '200ms'\n";
/// Two objects of S3.
pub const LARGE: usize = 5 << 20;

pub async fn cluster_on(s3: &S3) -> Cluster {
    Cluster::start(&format!("{}{QUICK_COLLECTION}", s3.config())).await
}

pub async fn restart_with(cluster: &mut Cluster, blobs: &str) {
    cluster.server.kill().await;
    std::fs::write(cluster.home.path().join("config.toml"), format!("{blobs}{QUICK_COLLECTION}")).unwrap();
    cluster.server.start_again();
    cluster.http.until_leading().await;
}

pub async fn standby(cluster: &Cluster) -> (Process, Http) {
    let (server, http) = cluster.another_server();
    until("the standby is ready", async || http.get("/readyz").await.0 == 200).await;
    (server, http)
}

pub struct Layer {
    pub bytes: Vec<u8>,
    pub digest: Digest,
}

impl Layer {
    pub fn random(length: usize) -> Self {
        let bytes = rand::random::<[u8; 31]>().repeat(length / 31);
        Self { digest: Digest::of(&[&bytes]), bytes }
    }

    pub async fn upload(&self, http: &Http) -> (u16, Value) {
        http.raw("PUT", &format!("blobs/{}", self.digest), self.bytes.clone()).await
    }

    pub async fn add_as_template(&self, http: &Http, name: &str) {
        let (status, answer) = self.upload(http).await;
        assert_eq!(status, 201, "{answer}");
        let image = json!({"image": {"layers": [{"digest": self.digest, "bytes": self.bytes.len()}]}});
        let (status, answer) = http.put(&format!("templates/{name}"), image).await;
        assert_eq!(status, 201, "{answer}");
    }
}

/// Claims a sandbox, and gives it a file of random bytes. Returns what [`checksum`] gives for it.
pub async fn sandbox_with_file(http: &Http, id: &str, bytes: usize) -> Value {
    http.claim(json!({"id": id, "env": {"KEY": id}})).await;
    http.shell(id, &format!("head -c {bytes} /dev/urandom >file")).await;
    checksum(http, id).await
}

pub async fn checksum(http: &Http, id: &str) -> Value {
    let result = http.shell(id, "sha256sum file").await;
    assert_has(&result, json!({"exit_code": 0}));
    result["stdout"].clone()
}

pub async fn snapshot(http: &Http, id: &str, name: &str) -> Value {
    let (status, template) = http.post(&format!("sandboxes/{id}/snapshot"), json!({"name": name})).await;
    assert_eq!(status, 201, "{template}");
    template
}

/// As an agent of revision 1 does, which takes no URL.
pub async fn fetch_by_pieces(
    bus: &Bus,
    worker: &str,
    digest: Digest,
    bytes: usize,
) -> Result<Vec<u8>, ApiError> {
    let mut blob = Vec::new();
    for number in 0..bytes.div_ceil(PIECE_BYTES) as u64 {
        let request = PieceRequest { digest, number, takes_url: false };
        let Piece::Bytes(piece) = bus.ask_for_piece(&worker.parse().unwrap(), request).await? else {
            panic!("it got a URL")
        };
        blob.extend_from_slice(&piece);
    }
    Ok(blob)
}

pub async fn until_health_warns(http: &Http, words: &str) {
    until(&format!("health says {words:?}"), async || {
        http.get("operator/autopilot/health").await.1["warnings"].to_string().contains(words)
    })
    .await;
}
