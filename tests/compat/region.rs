//! A region's log, snapshot, backup and exports, opened by a real NATS, a real server and `audit`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use futures::StreamExt;
use sandfleet_bus::internal::{EventLog, StreamKind};
use sandfleet_events::{Digest, Event, REVISION};
use serde_json::{Value, json};

use super::story::{ADMIN_TOKEN, secret_of};
use super::{assert_keeps, copy_folder, read_json, set_of, sets};
use crate::harness::{Cluster, Home, Http, Process, dev_file, dev_options, eventually, json_of, sandfleet};

/// No worker of the fixtures has an agent, and none may be missed while a test runs.
pub const CONFIG: &str = "[heartbeats]\nnot_ready_after = '1h'\nlost_after = '2h'\n";
pub const STORE: &str = "dev/nats/jetstream";
pub const LAYER: &[u8] = b"the bytes of a layer";

/// What the API shows of the state.
pub async fn served(http: &Http) -> Value {
    let states = ["pending", "starting", "running", "paused", "crashed", "ended"].join("&state=");
    let mut sandboxes = http.list(&format!("sandboxes?state={states}")).await;
    // Each leader may put the reason for a wait in its own words.
    for pending in sandboxes.iter_mut().filter(|sandbox| sandbox["status"]["state"] == "pending") {
        (pending["version"], pending["status"]["message"]) = Default::default();
    }
    let mut state = json!({"sandboxes": sandboxes});
    for path in ["workers", "workers/w1/sandboxes", "pools", "tenants", "tokens", "templates"] {
        state[path] = http.list(&format!("{path}?")).await.into();
    }
    for path in ["operator/scheduler/configuration", "operator/autopilot/configuration"] {
        state[path] = http.get(path).await.1;
    }
    state
}

/// NATS runs on the set's streams, or on none, and no server does.
pub async fn nats_with(config: &str, store: Option<&Path>) -> Cluster {
    let mut cluster = Cluster::start(config).await;
    cluster.server.kill().await;
    cluster.nats.kill().await;
    let own = cluster.home.path().join("store/jetstream");
    fs::remove_dir_all(&own).unwrap();
    store.inspect(|store| copy_folder(store, &own));
    cluster.nats.start_again();
    cluster.http = Http::new(&cluster.http.url, ADMIN_TOKEN);
    cluster
}

/// What no list shows is still there: secrets, revocations, tombstones and `env` values.
async fn assert_remembers(cluster: &Cluster) {
    let http = &cluster.http;
    let status_with = async |token| Http::new(&http.url, &secret_of(token)).get("whoami").await.0;
    assert_eq!((status_with("00000000000000a1").await, status_with("00000000000000a2").await), (200, 401));
    assert_eq!(http.post("workers", json!({"id": "m1", "pool": "fleet"})).await.0, 409);
    let claim = async |value| {
        let claim = json!({"id": "pending", "selector": {"gpu": "none"}, "env": {"KEY": value}});
        http.post("sandboxes?wait=none", claim).await.0
    };
    assert_eq!((claim("after-the-restore").await, claim("another").await), (200, 409));

    let bus = cluster.bus().await;
    let mut orders = bus.nats.subscribe(bus.subjects.orders("w1")).await.unwrap();
    let capacity = json!({"cpu_millis": 32_000, "memory_mib": 65_536, "slots": 128});
    let beat = json!({"worker": "w1", "instance": "i-w1", "epoch": 2, "capacity": capacity, "sandboxes": 2});
    let start = eventually("the start is ordered again", async || {
        bus.nats.publish(bus.subjects.heartbeats("w1"), beat.to_string().into()).await.unwrap();
        let message: Value = serde_json::from_slice(&orders.next().await?.payload).unwrap();
        message["orders"].as_array()?.iter().find(|order| order["kind"] == "start").cloned()
    });
    assert_eq!(start.await["spec"]["env"], json!({"KEY": "from-the-restore"}));
}

async fn assert_opens(set: &Path, cluster: &mut Cluster) {
    assert_keeps(
        set,
        &read_json(set.join("expected/state.json")),
        &json_of(&mut cluster.cli("audit state")).await,
    );
    cluster.server.start_again();
    cluster.http.until_leading().await;
    assert_keeps(set, &read_json(set.join("expected/served.json")), &served(&cluster.http).await);
    let layer = cluster.http.get(&format!("blobs/{}", Digest::of(&[LAYER]))).await.1;
    assert_eq!(layer["bytes"], LAYER.len());
    assert_remembers(cluster).await;
}

fn exported_events(set: &Path) -> Vec<Value> {
    let export = fs::read_to_string(set.join("export.jsonl")).unwrap();
    export.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_newest_log_has_every_kind_of_event() {
    let events = exported_events(&set_of(REVISION));
    let logged: BTreeSet<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    let missing: Vec<_> = Event::kinds().filter(|kind| !logged.contains(kind)).collect();
    assert!(
        missing.is_empty(),
        "no fixture has {missing:?}: raise REVISION, add to tests/compat/story.txt, and run `make fixtures`"
    );
}

#[tokio::test]
async fn each_log_replays_from_its_first_frame() {
    for set in sets() {
        let mut cluster = nats_with(CONFIG, Some(&set.join(STORE))).await;
        let bus = cluster.bus().await;
        for name in bus.snapshots().await.unwrap() {
            bus.delete_snapshot(name).await.unwrap();
        }
        let stream = bus.jetstream().get_stream(StreamKind::Log.name(&bus.subjects)).await.unwrap();
        let mut first_bytes = BTreeSet::new();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            first_bytes.insert(stream.get_raw_message(sequence).await.unwrap().payload[0]);
        }
        assert!(
            first_bytes.contains(&0xC1) && first_bytes.len() > 1,
            "some frames are compressed, and some not"
        );
        let verdict = json_of(&mut cluster.cli("audit verify")).await;
        assert_keeps(&set, &read_json(set.join("expected/verdict.json")), &verdict);
        assert_opens(&set, &mut cluster).await;

        // The feed is written from what was decoded, so a field that is no longer read is missed here.
        let (mut exported, feed) = (exported_events(&set), cluster.http.history("").await);
        for event in exported.iter_mut().filter_map(Value::as_object_mut) {
            event.retain(|name, _| !["frame", "end", "digest", "data"].contains(&name.as_str()));
        }
        assert_keeps(&set, &json!(exported), &json!(feed[..exported.len()]));
    }
}

#[tokio::test]
async fn each_snapshot_stands_for_a_trimmed_log() {
    for set in sets() {
        let mut cluster = nats_with(CONFIG, Some(&set.join(STORE))).await;
        let bus = cluster.bus().await;
        let name = bus.snapshots().await.unwrap().pop().unwrap();
        EventLog::open(&bus).await.unwrap().trim_to(name.sequence).await.unwrap();
        assert_opens(&set, &mut cluster).await;
        cluster.server.until_it_says(&format!("going on from snapshot {name}")).await;
    }
}

#[tokio::test]
async fn a_whole_log_is_replayed_in_place_of_a_snapshot_that_has_no_usage() {
    let mut cluster = nats_with(CONFIG, Some(&set_of(1).join(STORE))).await;
    cluster.server.start_again();
    cluster.http.until_leading().await;
    let backup = cluster.http.send("GET", "operator/snapshot", &[], "").await.unwrap().into_body();
    let mut decoder = sandfleet_model::Decoder::default();
    decoder.push(&http_body_util::BodyExt::collect(backup).await.unwrap().to_bytes());
    let (view, end) = (sandfleet_model::View::default(), sandfleet_events::Timestamp::MAX);
    view.load(decoder.finish().unwrap());
    view.meter_usage(sandfleet_events::Timestamp::MIN..end);
    assert_eq!(view.metered_usage(None, end).unwrap().gaps, []);
}

#[tokio::test]
async fn each_backup_restores_into_an_empty_region() {
    for set in sets() {
        let (cluster, backup) = (Cluster::start(CONFIG).await, set.join("backup"));
        let inspected = json_of(cluster.cli("operator snapshot inspect").arg(&backup)).await;
        assert_keeps(&set, &read_json(set.join("expected/state.json")), &inspected);
        json_of(cluster.cli("operator snapshot restore").arg(&backup)).await;
        json_of(&mut cluster.cli("operator held approve --all-tokens")).await;
        let mut expected = read_json(set.join("expected/served.json"));
        // It may have come back since the backup.
        for worker in expected["workers"].as_array_mut().unwrap() {
            worker["status"]["lost"] = false.into();
        }
        let (mut found, own_token) = (served(&cluster.http).await, cluster.http.get("whoami").await.1);
        found["tokens"].as_array_mut().unwrap().retain(|token| token["id"] != own_token["id"]);
        assert_keeps(&set, &expected, &found);
        assert_remembers(&cluster).await;
    }
}

#[tokio::test]
async fn each_export_verifies_to_the_same_head_and_state() {
    let home = Home::new();
    for set in sets() {
        for file in ["export.jsonl", "trimmed-export.jsonl"] {
            let audit = async |verb| {
                json_of(sandfleet(home.path()).args(["audit", verb, "--file"]).arg(set.join(file))).await
            };
            assert_eq!(audit("verify").await["head"], read_json(set.join("expected/verdict.json"))["head"]);
            assert_keeps(&set, &read_json(set.join("expected/state.json")), &audit("state").await);
        }
    }
}

#[tokio::test]
async fn each_folder_of_dev_starts_the_same_fleet() {
    for set in sets() {
        let home = Home::new();
        let (data, config) = (home.path().join("dev"), home.path().join("config.toml"));
        copy_folder(&set.join("dev"), &data);
        fs::write(&config, CONFIG).unwrap();
        let mut command = sandfleet(home.path());
        command.args(dev_options(&data, "--workers 0")).arg("--config").arg(config);
        let mut dev = Process::start(command, home.path().join("dev.log"));
        let (file, http) = dev_file(&data, &Value::Null).await;
        assert_eq!(file["token"], ADMIN_TOKEN);
        // `dev` adds a key for E2B's SDKs, and its tenant.
        let mut found = served(&http).await;
        found["tokens"].as_array_mut().unwrap().retain(|token| token["name"] != "e2b");
        found["tenants"].as_array_mut().unwrap().retain(|tenant| tenant["id"] != "default");
        assert_keeps(&set, &read_json(set.join("expected/served.json")), &found);
        dev.signal(rustix::process::Signal::TERM);
        dev.exit_code().await;
    }
}
