//! How checkpoints are stored. Most of it is the same for files as for memory, so these tests mostly use bubblewrap.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hyper::Method;
use sandfleet_bus::internal::{Bus, ChunkCall, ChunkReader, Found};
use sandfleet_events::{ChunkId, Digest, ErrorCode, PartId};
use serde_json::{Value, json};

use super::Fleet;
use crate::harness::{Cluster, Fault, S3, assert_has, assert_says, json_of, refusal_of, until};

/// Whatever is unused goes at once, so a test notices if something in use is not kept.
const QUICK_COLLECTION: &str = "[images]\nkeep_unused = '200ms'\n";
const FILE_BYTES: u64 = 4 << 20;

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let found = Command::new("find").arg(folder).args(["-type", "f"]).output().unwrap().stdout;
    String::from_utf8(found).unwrap().lines().map(PathBuf::from).collect()
}

async fn stored_parts(bus: &Bus) -> BTreeSet<PartId> {
    bus.stored_parts(None).await.unwrap()
}

async fn objects_of_parts(s3: &S3) -> Vec<String> {
    s3.objects().await.into_iter().map(|(key, _)| key).filter(|key| key.contains("/parts/")).collect()
}

impl Fleet {
    /// With one worker.
    async fn storing(config: &str) -> Self {
        Self::start("bubblewrap", 1, &format!("{QUICK_COLLECTION}{config}")).await
    }

    /// Gives the checksum of its file of random bytes.
    async fn sandbox_with_file(&self, id: &str) -> String {
        self.cluster.http.claim(json!({"id": id})).await;
        self.run(id, &format!("head -c {FILE_BYTES} /dev/urandom >file; cksum file")).await
    }

    /// Gives the parts that the log then names.
    async fn hibernate_and_list(&self, id: &str) -> Vec<Value> {
        assert_has(&self.order(id, "pause?wait=hibernated", json!({})).await, json!({"worker": null}));
        let mut blobs = self.cluster.http.list("blobs?page_size=1").await;
        blobs.retain(|blob| blob["kind"] == "checkpoint");
        blobs
    }

    async fn checksum_after_resume(&self, id: &str) -> String {
        self.order(id, "resume", json!({"memory": false})).await;
        self.run(id, "cksum file").await
    }

    fn cached_chunks(&self) -> Vec<PathBuf> {
        files_under(&self.cluster.agent_folder("w1").join("chunks/parts"))
    }

    fn empty_the_cache(&self) {
        let chunks = self.cached_chunks();
        assert!(!chunks.is_empty());
        chunks.into_iter().for_each(|chunk| fs::remove_file(chunk).unwrap());
    }

    async fn until_history_says(&self, kind: &str, words: &str) {
        until(&format!("a {kind} says {words:?}"), async || {
            json!(self.cluster.http.history(&format!("type={kind}")).await).to_string().contains(words)
        })
        .await;
    }

    async fn restart_server_with(&mut self, config: &str) {
        self.cluster.server.kill().await;
        let config = format!("[heartbeats]\ninterval = '200ms'\n{QUICK_COLLECTION}{config}");
        fs::write(self.cluster.home.path().join("config.toml"), config).unwrap();
        self.cluster.server.start_again();
        self.cluster.http.until_leading().await;
    }
}

#[tokio::test]
async fn a_second_pause_stores_what_has_changed_and_what_the_log_no_longer_names_is_deleted() {
    let fleet = Fleet::storing("").await;
    let bus = fleet.cluster.bus().await;
    fleet.sandbox_with_file("a").await;
    assert_eq!(fleet.hibernate_and_list("a").await.len(), 1);
    let first = stored_parts(&bus).await;

    fleet.order("a", "resume", json!({"memory": false})).await;
    let scatter =
        "for page in $(seq 0 20 1000); do printf x | dd of=file bs=4096 seek=$page conv=notrunc; done";
    let sum = fleet.run("a", &format!("echo earlier >a; ({scatter}) 2>/dev/null; cksum file")).await;
    let mut sizes: Vec<_> =
        fleet.hibernate_and_list("a").await.iter().flat_map(|part| part["bytes"].as_u64()).collect();
    sizes.sort_unstable();
    assert!(matches!(sizes[..], [second, first] if first > FILE_BYTES && second < first / 10), "{sizes:?}");
    fleet.empty_the_cache();
    assert_eq!(fleet.checksum_after_resume("a").await, sum);

    let sum = fleet.run("a", "head -c 100000 /dev/urandom >file; cksum file").await;
    fleet.hibernate_and_list("a").await;
    until("the first part is gone", async || stored_parts(&bus).await.is_disjoint(&first)).await;
    fleet.empty_the_cache();
    assert_eq!(fleet.checksum_after_resume("a").await, sum);
    fleet.finish().await;
    until("no part is left", async || stored_parts(&bus).await.is_empty()).await;
}

#[tokio::test]
async fn no_store_or_cache_shows_a_secret_and_the_guests_program_goes_with_the_last_memory() {
    let fleet = Fleet::start("runc", 1, QUICK_COLLECTION).await;
    let http = &fleet.cluster.http;
    let bus = fleet.cluster.bus().await;
    let value = "a-value-of-env-that-is-secret";
    let mut keeper = fleet.keeper(json!({"id": "a", "env": {"KEY": value}})).await;
    fleet.hibernate_and_list("a").await;
    fleet.until_copies(&keeper.uid, 0).await;
    let kinds: Vec<_> = http.list("blobs?").await.iter().map(|blob| blob["kind"].clone()).collect();
    assert_eq!(kinds, ["checkpoint", "file"]);
    let backup = fleet.cluster.home.path().join("backup");
    assert_has(&json_of(fleet.cluster.cli("operator snapshot save").arg(&backup)).await, json!({"blobs": 2}));

    let mut search = Command::new("grep");
    search.args(["-rlF", "-D", "skip", "-e", value, "-e", &keeper.secret]).arg(fleet.cluster.home.path());
    until("no file has a secret", async || search.output().unwrap().status.code() == Some(1)).await;
    fleet.order("a", "resume", json!({})).await;
    keeper.check(http).await;
    fleet.finish().await;
    until("the store is empty", async || bus.blob_bytes().await.unwrap() < 1000).await;
}

#[tokio::test]
async fn a_tenant_at_its_limit_is_told_so_and_loses_nothing() {
    let fleet = Fleet::storing("max_tenant_mib = 6").await;
    let http = &fleet.cluster.http;
    let bus = fleet.cluster.bus().await;
    let sums = [fleet.sandbox_with_file("a").await, fleet.sandbox_with_file("b").await];
    fleet.hibernate_and_list("a").await;
    let kept = stored_parts(&bus).await;
    fleet.order("b", "pause", json!({})).await;
    fleet.until_history_says("SandboxSaveFailed", "images.max_tenant_mib").await;
    fleet.until_history_says("SandboxSaveFailed", "\"quota\"").await;
    fleet.order("b", "resume", json!({})).await;
    assert_eq!(fleet.run("b", "cksum file").await, sums[1]);
    until("the refused part is gone", async || stored_parts(&bus).await == kept).await;

    assert!(http.put("tenants/default", json!({"max_stored_mib": 10})).await.0 < 300);
    assert_eq!(fleet.hibernate_and_list("b").await.len(), 2);
    assert_eq!([fleet.checksum_after_resume("a").await, fleet.checksum_after_resume("b").await], sums);
    fleet.finish().await;
}

#[tokio::test]
async fn pauses_leave_a_quarter_of_the_regions_room_to_moves_and_drains() {
    let fleet = Fleet::storing("max_mib = 10").await;
    fleet.sandbox_with_file("a").await;
    fleet.sandbox_with_file("b").await;
    fleet.hibernate_and_list("a").await;
    fleet.order("b", "pause", json!({})).await;
    fleet.until_history_says("SandboxSaveFailed", "kept for moves").await;
    fleet.finish().await;
}

#[tokio::test]
async fn a_worker_reads_only_its_own_sandboxes_parts_and_writes_to_no_closed_one() {
    let fleet = Fleet::storing("").await;
    let bus = fleet.cluster.bus().await;
    let mut parts = Vec::new();
    let mut uids = Vec::new();
    for id in ["a", "b"] {
        uids.push(
            fleet.cluster.http.claim(json!({"id": id})).await["uid"].as_str().unwrap().parse().unwrap(),
        );
        fleet.order(id, "pause?wait=saved", json!({})).await;
        parts.push(stored_parts(&bus).await.into_iter().find(|part| !parts.contains(part)).unwrap());
    }
    let name = bus.chunks_of(parts[0]).await.unwrap()[0];
    let get = |reader| ChunkCall::Get { reader, part: parts[0], name, place: 0 };
    let own = get(ChunkReader::Sandbox(uids[0]));
    let chunk = bus.ask_about_chunks::<Found>(&"w1".parse().unwrap(), &own, &[]).await.unwrap().chunk;
    assert!(!chunk.is_empty());
    let direct = async |worker: &str| {
        let named = ChunkId { part: parts[0], name };
        bus.ask_for_direct_chunk(&worker.parse().unwrap(), ChunkReader::Sandbox(uids[0]), named).await
    };
    until("NATS sends the chunk itself", async || direct("w1").await.as_ref() == Some(&chunk)).await;
    assert_eq!(direct("w2").await, None);
    for (worker, call) in [
        ("w2", own),
        ("w1", get(ChunkReader::Sandbox(uids[1]))),
        ("w1", get(ChunkReader::Save(parts[0]))),
        ("w1", get(ChunkReader::Move(parts[0]))),
        ("w1", ChunkCall::Forward { part: parts[0], chunks: Vec::new() }),
        ("w1", ChunkCall::Put { part: parts[0], name: Digest::default() }),
        ("w1", ChunkCall::OfferGuest { part: PartId::new(1), digest: name, bytes: 1 }),
    ] {
        let refusal = bus.ask_about_chunks::<()>(&worker.parse().unwrap(), &call, &chunk).await.err();
        assert_eq!(refusal.map(|refusal| refusal.code), Some(ErrorCode::Forbidden), "{worker}: {call:?}");
    }
    fleet.finish().await;
}

#[tokio::test]
async fn a_damaged_chunk_is_fetched_again_or_named_and_a_backup_mends_it() {
    let s3 = S3::start().await;
    let fleet = Fleet::storing(&s3.config()).await;
    let sum = fleet.sandbox_with_file("a").await;
    assert_has(&fleet.hibernate_and_list("a").await[0], json!({"store": "s3", "tenant": "default"}));
    assert!(stored_parts(&fleet.cluster.bus().await).await.is_empty());
    assert_eq!(s3.signed_urls(Method::PUT).len(), objects_of_parts(&s3).await.len());
    fs::write(&fleet.cached_chunks()[0], "torn").unwrap();
    assert_eq!(fleet.checksum_after_resume("a").await, sum);

    fleet.hibernate_and_list("a").await;
    let backup = fleet.cluster.home.path().join("backup");
    json_of(fleet.cluster.cli("operator snapshot save").arg(&backup)).await;
    for key in objects_of_parts(&s3).await {
        let mut chunk = s3.get(&key).await.to_vec();
        chunk[5] ^= 1;
        s3.put(&key, chunk).await;
    }
    let mut another = fleet.cluster.cli("operator snapshot save");
    assert_says(&refusal_of(another.arg(backup.with_extension("2"))).await, "is damaged in s3://");
    fleet.empty_the_cache();
    let (_, answer) =
        fleet.cluster.http.post("sandboxes/a/resume?timeout=30s", json!({"memory": false})).await;
    assert_says(&answer.to_string(), "damaged in the blob store");

    json_of(fleet.cluster.cli("operator snapshot restore --force").arg(&backup)).await;
    assert_eq!(fleet.checksum_after_resume("a").await, sum);
    fleet.finish().await;
    until("the bucket is empty", async || s3.objects().await.is_empty()).await;
}

#[tokio::test]
async fn an_outage_of_s3_fails_a_save_with_its_cause_and_loses_nothing() {
    let s3 = S3::start().await;
    let fleet = Fleet::storing(&s3.config()).await;
    let sum = fleet.sandbox_with_file("a").await;
    s3.set_fault(Fault::Down);
    fleet.order("a", "pause", json!({})).await;
    fleet.until_history_says("SandboxSaveFailed", "cannot be reached from the worker").await;
    s3.set_fault(Fault::None);
    fleet.hibernate_and_list("a").await;
    fleet.empty_the_cache();
    assert_eq!(fleet.checksum_after_resume("a").await, sum);
    fleet.finish().await;
}

#[tokio::test]
async fn checkpoints_are_read_from_either_store_and_copied_between_them() {
    let s3 = S3::start().await;
    let mut fleet = Fleet::storing("").await;
    let bus = fleet.cluster.bus().await;
    let sum = fleet.sandbox_with_file("a").await;
    fleet.hibernate_and_list("a").await;

    fleet.restart_server_with(&s3.config()).await;
    fleet.empty_the_cache();
    assert_eq!(fleet.checksum_after_resume("a").await, sum);
    let stores = fleet.hibernate_and_list("a").await;
    assert!(stores.len() == 2 && stores[0]["store"] != stores[1]["store"], "{stores:?}");
    let copied = json_of(&mut fleet.cluster.cli("operator blobs copy --to s3")).await;
    assert_has(&copied, json!({"copied": 1, "already_there": 1}));
    assert!(stored_parts(&bus).await.is_empty());
    assert_says(
        &refusal_of(&mut fleet.cluster.cli("operator blobs copy --to jetstream")).await,
        "set blobs.drain",
    );

    fleet.restart_server_with(&format!("{}drain = true\n", s3.config())).await;
    assert_has(
        &json_of(&mut fleet.cluster.cli("operator blobs copy --to jetstream")).await,
        json!({"copied": 2}),
    );
    assert!(objects_of_parts(&s3).await.is_empty());
    fleet.empty_the_cache();
    assert_eq!(fleet.checksum_after_resume("a").await, sum);
    fleet.finish().await;
}

#[tokio::test]
async fn a_worker_may_get_an_image_from_s3_before_its_sandbox_moves_there() {
    let s3 = S3::start().await;
    let fleet = Fleet::start("runc", 2, &s3.config()).await;
    fleet.add_image().await;
    let mut keeper = fleet.keeper(json!({"id": "a", "template": "busybox"})).await;
    assert_has(&fleet.order("a", "move", json!({})).await, json!({"moves": 1}));
    keeper.check(&fleet.cluster.http).await;
    assert!(fleet.agents.iter().all(|agent| !agent.log().contains("cannot prefetch")));
    fleet.finish().await;
}

/// Hibernates a sandbox in a region that is then gone, and resumes it in another.
async fn assert_it_resumes_after_a_restore(old_config: &str, save_options: &str, new_config: &str) {
    let old = Fleet::storing(old_config).await;
    let sum = old.sandbox_with_file("a").await;
    old.hibernate_and_list("a").await;
    let config = format!("[heartbeats]\nnot_ready_after = '3s'\n{QUICK_COLLECTION}{new_config}");
    let cluster = Cluster::start(&config).await;
    let backup = cluster.home.path().join("backup");
    json_of(old.cluster.cli(&format!("operator snapshot save {save_options}")).arg(&backup)).await;
    // The old region's collector passes over what the backup has pinned.
    old.cluster.http.delete("sandboxes/a").await;
    old.sandbox_with_file("later").await;
    old.hibernate_and_list("later").await;
    old.cluster.http.delete("sandboxes/later").await;
    let later =
        old.cluster.http.history("type=SandboxSaved").await.pop().unwrap()["checkpoint"]["id"].clone();
    old.until_history_says("PartsCollected", later.as_str().unwrap()).await;
    drop(old);

    let restored = json_of(cluster.cli("operator snapshot restore").arg(&backup)).await;
    assert_has(&restored, json!({"blobs": u8::from(save_options.is_empty()), "missing_blobs": []}));
    cluster.http.delete("workers/w1").await;
    let new =
        Fleet { agents: vec![cluster.start_agent("w2", "--cpu-millis 16000 --memory-mib 16000")], cluster };
    new.cluster.http.until("workers/w2", json!({"status": {"ready": true}})).await;
    until("the restore has waited for the agents", async || {
        new.cluster.http.post("sandboxes/a/resume?timeout=50s", json!({"memory": false})).await.0 == 200
    })
    .await;
    assert_eq!(new.run("a", "cksum file").await, sum);
    new.cluster.http.delete("sandboxes/a").await;
    new.cluster.check_log().await;
}

#[tokio::test]
async fn a_backup_holds_its_checkpoints_and_restores_them_into_the_other_store() {
    let s3 = S3::start().await;
    assert_it_resumes_after_a_restore(&s3.config(), "", "").await;
}

#[tokio::test]
async fn a_new_log_finds_checkpoints_in_the_folder_of_the_old_one_and_never_deletes_them() {
    let s3 = S3::start().await;
    assert_it_resumes_after_a_restore(&s3.config(), "--no-blobs", &s3.config()).await;
    assert!(!objects_of_parts(&s3).await.is_empty());
}

#[tokio::test]
async fn a_backup_with_no_blobs_pins_its_checkpoints_through_a_change_of_leader_until_keep_pinned() {
    let mut fleet = Fleet::storing("").await;
    let bus = fleet.cluster.bus().await;
    let backup = fleet.cluster.home.path().join("backup");
    for id in ["a", "b"] {
        fleet.sandbox_with_file(id).await;
        fleet.hibernate_and_list(id).await;
        let saved = json_of(fleet.cluster.cli("operator snapshot save --no-blobs").arg(&backup)).await;
        assert!(saved["pinned_until"].is_string(), "{saved}");
        fleet.cluster.http.delete(&format!("sandboxes/{id}")).await;
    }
    let pinned = stored_parts(&bus).await;
    assert_eq!((pinned.len(), bus.pin_pages().await.unwrap().len()), (2, 1));
    assert_eq!(
        fleet.cluster.http.get("tenants/default").await.1["checkpoint_bytes"].as_u64().unwrap_or(0),
        0
    );

    fleet.restart_server_with("").await;
    fleet.sandbox_with_file("later").await;
    fleet.hibernate_and_list("later").await;
    fleet.cluster.http.delete("sandboxes/later").await;
    until("only the pinned parts are left", async || stored_parts(&bus).await == pinned).await;

    // They go along when the operator moves to another store.
    let s3 = S3::start().await;
    fleet.restart_server_with(&s3.config()).await;
    let listed = fleet.cluster.http.list("blobs?page_size=1").await;
    assert_eq!(listed.len(), 2, "{listed:?}");
    assert!(listed.iter().all(|blob| blob["bytes"].as_u64() > Some(FILE_BYTES) && blob["tenant"].is_null()));
    assert_has(&json_of(&mut fleet.cluster.cli("operator blobs copy --to s3")).await, json!({"copied": 2}));
    assert!(stored_parts(&bus).await.is_empty() && !objects_of_parts(&s3).await.is_empty());

    fleet.restart_server_with(&format!("keep_pinned = '1s'\n{}", s3.config())).await;
    until("the bucket has no part", async || objects_of_parts(&s3).await.is_empty()).await;
    until("the store is empty", async || bus.blob_bytes().await.unwrap() < 1000).await;
    assert!(bus.pin_pages().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_hibernated_sandbox_shows_its_logs_and_its_disk_with_no_agent_and_keeps_its_logs_elsewhere() {
    let s3 = S3::start().await;
    let mut fleet = Fleet::start("runc", 2, &s3.config()).await;
    let http = fleet.cluster.http.clone();
    let script = "head -c 3000000 /dev/urandom >file; seq 20000; until [ -e go ]; do sleep 0.05; done; echo on; sleep 600";
    http.claim(json!({"id": "a", "command": ["sh", "-c", script]})).await;
    let written = (1..=20_000).map(|number: u32| number.to_string().len() + 1).sum::<usize>();
    let logs = http.until("sandboxes/a/logs", json!({"written": written, "truncated": true})).await;
    let limit = http.get("sandboxes/a/usage").await.1["disk_limit_bytes"].clone();
    let worker = fleet.worker_of("a").await;
    fleet.order("a", "pause?wait=hibernated", json!({})).await;
    until("its folder has gone", async || fleet.folders().is_empty()).await;
    http.post(&format!("workers/{worker}/cordon"), json!({})).await;
    fleet.agent(&worker).kill().await;

    s3.set_fault(Fault::Down);
    let (status, refusal) = http.get("sandboxes/a/logs").await;
    assert_eq!(status, 503, "{refusal}");
    s3.set_fault(Fault::None);
    assert!(http.get("sandboxes/a/logs").await.1 == logs);
    let following = format!("sandboxes/a/logs?follower=f&offset={}", written - 6);
    assert_has(&http.get(&following).await.1, json!({"output": "20000\n", "truncated": false}));
    let usage = http.get("sandboxes/a/usage").await.1;
    assert_has(&usage, json!({"memory_bytes": 0, "disk_limit_bytes": limit}));
    assert!(usage["disk_bytes"].as_u64().unwrap() >= 3_000_000, "{usage}");

    assert_has(&fleet.order("a", "resume", json!({})).await, json!({"moves": 1}));
    fleet.run("a", "touch go").await;
    http.until(&following, json!({"output": "20000\non\n"})).await;
    fleet.finish().await;
}
