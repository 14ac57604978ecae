//! `env` values and keys are in nothing that NATS or a backup stores, and only the right key starts a sandbox.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;
use sandfleet_bus::Client;
use sandfleet_bus::internal::{Bus, EventLog, ensure_streams, unpack};
use sandfleet_events::frame::{FrameBuilder, Head};
use sandfleet_events::{Claim, Digest, Env, Event, SandboxChange, StoredEnv, Timestamp};
use serde_json::{Value, from_value, json};
use tokio::process::Command;

use crate::harness::{
    Cluster, Http, Nodes, Process, Regions, TOKEN, assert_has, assert_says, eventually, json_of, outcome,
    refusal_of, until,
};

pub const OFTEN: &str = "[snapshots]\ninterval = '100ms'";

pub fn random() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

/// Any third of it counts, since compression can break a text where it repeats an earlier one.
pub fn holds(bytes: &[u8], secret: &str) -> bool {
    let text = String::from_utf8_lossy(bytes);
    secret.as_bytes().chunks(16).any(|part| text.contains(str::from_utf8(part).unwrap()))
}

pub fn is_under(path: &Path, secret: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| is_under(&entry.path(), secret)),
        Err(_) => path.is_file() && holds(&fs::read(path).unwrap_or_default(), secret),
    }
}

/// The log and the snapshots, as whoever reads them from NATS gets them once they are decompressed.
pub async fn stored(bus: &Bus) -> [Vec<u8>; 2] {
    let log = EventLog::open(bus).await.unwrap();
    let frames =
        log.read(log.sequence_range().await.unwrap()).await.unwrap().map_ok(|entry| entry.bytes.to_vec());
    let (frames, mut snapshots) = (frames.try_concat().await.unwrap(), Vec::new());
    for name in bus.snapshots().await.unwrap() {
        let pieces = bus.read_snapshot(name).map_ok(|piece| unpack(piece.into()).to_vec());
        snapshots.extend(pieces.try_concat().await.unwrap());
    }
    [frames, snapshots]
}

/// Gives a secret that one sandbox runs with, and another waits with. A label shows that the search finds what is there.
async fn assert_nothing_leaks(http: &Http, bus: &Bus, cli: impl Fn(&str) -> Command, home: &Path) -> String {
    let (secret, label) = (random(), random());
    let env = json!({"KEY": secret, "LARGE": "enough to have its frame compressed ".repeat(200)});
    http.claim(json!({"id": "runs", "env": env})).await;
    let waiting = json!({"id": "waits", "pool": "later", "env": env, "labels": {"seen": label}});
    assert_eq!(http.post("sandboxes?wait=none", waiting.clone()).await.0, 201);
    assert_eq!(http.post("sandboxes?wait=none", waiting.clone()).await.0, 200);
    let mut other = waiting;
    other["env"]["KEY"] = "another".into();
    assert_eq!(http.post("sandboxes?wait=none", other).await.0, 409);

    let has_it = |all: &[Vec<u8>; 2]| all.iter().all(|bytes| holds(bytes, &label));
    let read = eventually("a snapshot has the claim", async || Some(stored(bus).await).filter(has_it)).await;
    assert!(!read.iter().any(|bytes| holds(bytes, &secret)));
    json_of(cli("operator snapshot save").arg(home.join("backup"))).await;
    fs::write(home.join("export"), outcome(&mut cli("audit export")).await.1).unwrap();
    assert!(["backup", "export"].iter().all(|file| is_under(&home.join(file), &label)));
    json_of(cli("audit verify --file").arg(home.join("export"))).await;
    assert!(!is_under(home, &secret));
    secret
}

async fn enqueue(nats_url: &str, http: &Http, secret: &str) {
    let client = Client::connect(nats_url, Default::default()).await.unwrap();
    client.enqueue(from_value(json!({"id": "queued", "env": {"KEY": secret}})).unwrap()).await.unwrap();
    http.until("sandboxes/queued", json!({"status": {"state": "running"}})).await;
}

#[tokio::test]
async fn a_random_env_value_is_in_no_file_of_a_lone_nats_and_no_backup() {
    let cluster = Cluster::start(OFTEN).await;
    let (_agent, home) = (cluster.simulated_workers(1).await, cluster.home.path());
    let secret =
        assert_nothing_leaks(&cluster.http, &cluster.bus().await, |words| cluster.cli(words), home).await;
    enqueue(&cluster.nats_url(), &cluster.http, &secret).await;
    until("the queued claim is erased", async || !is_under(home, &secret)).await;
}

#[tokio::test]
async fn a_random_env_value_is_in_no_file_of_three_nats_nodes_and_no_backup() {
    let nodes = Nodes::start(&["a", "b", "c"]);
    let home = nodes.home.path();
    fs::write(home.join("config.toml"), OFTEN).unwrap();
    let (_server, http) = nodes.start_server(0, &format!("--config {}", home.join("config.toml").display()));
    http.until_leading().await;
    let mut agent = nodes.cli("agent --id sim --driver simulated --data");
    agent.arg(home.join("agent"));
    let _agent = Process::start(agent, home.join("agent.log"));
    let url = nodes.url_as("sandfleet");
    let bus = Bus::connect(&url.parse().unwrap(), Default::default(), "test").await.unwrap();
    let secret = assert_nothing_leaks(&http, &bus, |words| nodes.cli(words), home).await;

    // The queue's Raft log has the claim until NATS next compacts that, which takes minutes.
    enqueue(&url, &http, &secret).await;
    let streams = [0, 1, 2].map(|node| home.join(format!("store{node}/jetstream/SANDFLEET/streams")));
    assert!(streams.iter().all(|folder| folder.is_dir()));
    until("the queued claim is erased", async || !streams.iter().any(|folder| is_under(folder, &secret)))
        .await;
}

/// Replaces the server by one that has only these variables for secrets.
async fn restart_with(cluster: &mut Cluster, variables: &[(&str, &str)]) {
    cluster.server.kill().await;
    let mut command = cluster.cli(&format!("server --listen {}:7420", cluster.host));
    command.arg("--config").arg(cluster.home.path().join("config.toml"));
    command.envs(variables.iter().map(|(name, value)| (format!("SANDFLEET_{name}"), value)));
    cluster.server = Process::start(command, cluster.home.path().join(format!("server-{:.8}.log", random())));
    cluster.http.until_leading().await;
}

async fn claim_that_waits(http: &Http, id: &str, secret: &str) {
    assert_eq!(http.post("sandboxes?wait=none", json!({"id": id, "env": {"KEY": secret}})).await.0, 201);
}

async fn assert_runs_with(http: &Http, id: &str, secret: &str) {
    http.until(&format!("sandboxes/{id}"), json!({"status": {"state": "running"}})).await;
    assert_eq!(http.shell(id, "printf %s \"$KEY\"").await["stdout"], secret);
}

#[tokio::test]
async fn a_server_with_a_wrong_or_no_key_serves_on_and_holds_only_the_claims_that_it_cannot_read() {
    let (mut cluster, secret) = (Cluster::start("").await, random());
    let http = cluster.http.clone();
    restart_with(&mut cluster, &[("ADMIN_TOKEN", TOKEN)]).await;
    claim_that_waits(&http, "held", &secret).await;

    restart_with(&mut cluster, &[("ADMIN_TOKEN", "a-token-that-has-replaced-it")]).await;
    let _agent = cluster.real_worker().await;
    for (id, advice) in [("changed", "SANDFLEET_OLD_REGION_KEYS"), ("none", "has no region key")] {
        http.claim(json!({"id": id, "env": {"KEY": id}})).await;
        assert_runs_with(&http, id, id).await;
        let status = http.get("sandboxes/held").await.1["status"].clone();
        assert_has(&status, json!({"state": "pending"}));
        assert_says(status["message"].as_str().unwrap(), "operator keys list");
        assert_says(&outcome(&mut cluster.cli("operator keys list")).await.1, advice);
        assert_says(&http.get("operator/autopilot/health").await.1["warnings"].to_string(), advice);
        restart_with(&mut cluster, &[]).await;
    }
    restart_with(
        &mut cluster,
        &[("ADMIN_TOKEN", "a-token-that-has-replaced-it"), ("OLD_REGION_KEYS", TOKEN)],
    )
    .await;
    assert_runs_with(&http, "held", &secret).await;
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn after_a_rotation_the_new_key_alone_opens_an_older_backup() {
    let (mut cluster, [old, new, secret]) =
        (Cluster::start("[leases]\nkeep_ended = '1s'").await, [(); 3].map(|()| random()));
    let (http, backup) = (cluster.http.clone(), cluster.home.path().join("backup"));
    restart_with(&mut cluster, &[("REGION_KEY", &old)]).await;
    claim_that_waits(&http, "a", &secret).await;
    json_of(cluster.cli("operator snapshot save").arg(&backup)).await;
    http.delete("sandboxes/a").await;

    restart_with(&mut cluster, &[("REGION_KEY", &new), ("OLD_REGION_KEYS", &old)]).await;
    until("the data keys are wrapped anew", async || {
        let keys = http.get("operator/keys").await.1;
        let mut open = keys["data_keys"].as_array().unwrap().iter().filter(|key| key["is_open"] == true);
        open.all(|key| key["region_key"] == keys["region_key"])
    })
    .await;
    let (other, _) = cluster.another_server();
    let differs =
        async || http.get("operator/autopilot/health").await.1.to_string().contains("another region key");
    until("a server with another key is noticed", differs).await;
    assert_says(&refusal_of(&mut cluster.cli("operator keys rotate")).await, "another region key");
    drop(other);

    let newer = cluster.home.path().join("newer");
    until("the sandbox is forgotten", async || http.get("sandboxes/a").await.0 == 404).await;
    json_of(cluster.cli("operator snapshot save").arg(&newer)).await;

    // An empty NATS has the backup's data key only under the old region key, until it gets the newer ring.
    let mut empty = Cluster::start("").await;
    restart_with(&mut empty, &[("REGION_KEY", &new)]).await;
    let (code, _, notes) = outcome(empty.cli("operator snapshot restore").arg(&backup)).await;
    assert_eq!(code, 0, "{notes}");
    assert_says(&notes, "SANDFLEET_OLD_REGION_KEYS");
    json_of(empty.cli("operator snapshot restore --force").arg(&newer)).await;
    json_of(&mut empty.cli("operator held approve --all-claims")).await;
    let _agent = empty.real_worker().await;
    assert_runs_with(&empty.http, "a", &secret).await;
    empty.http.delete("sandboxes/a").await;
    empty.until_worker_is_clean().await;
}

/// Replaces the log by one of revision 1, in which claim `old` waits.
async fn log_of_revision_1(bus: &Bus, secret: &str) {
    for stream in ["LOG", "SNAPSHOTS"] {
        bus.jetstream().delete_stream(format!("SANDFLEET_local_{stream}")).await.unwrap();
    }
    ensure_streams(bus, None).await.unwrap();
    let now = Timestamp::from_millis(std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64);
    let claim = from_value::<Claim>(json!({"env": {"KEY": secret}})).unwrap().validate().unwrap();
    let values = StoredEnv::Clear { salt: [7; 16], values: claim.env };
    let claimed = json!({"created_at": now, "spec": claim.spec, "env_digest": values.digest()});
    let mut builder = FrameBuilder::default();
    for event in [
        json!({"region": {"LeaderElected": {"server": "s", "term": 1, "log": "00000000000000aa"}}}),
        json!({"region": {"TokenSeeded": {"digest": Digest::of_token(TOKEN)}}}),
        json!({"sandbox": {"sandbox": "old", "tenant": "default", "uid": "00000000000000bb", "pool": "default",
                           "version": 1, "change": {"Claimed": claimed}}}),
    ] {
        let mut event = from_value(event).unwrap();
        if let Event::Sandbox(about) = &mut event
            && let SandboxChange::Claimed { env, .. } = &mut about.change
        {
            *env = Some(Arc::new(values.clone()));
        }
        builder.push(event);
    }
    let frame = builder.finish(&Head::default(), 1, now).1;
    EventLog::open(bus).await.unwrap().append(0, frame.into()).await.unwrap();
}

#[tokio::test]
async fn an_upgraded_log_gets_a_key_by_itself_and_a_trim_leaves_nothing_clear_in_its_files() {
    let (mut cluster, secret, access_key) = (Cluster::start(OFTEN).await, random(), random());
    let (http, bus, store) = (cluster.http.clone(), cluster.bus().await, cluster.home.path().join("store"));
    cluster.server.kill().await;
    log_of_revision_1(&bus, &secret).await;
    let access_key = &access_key[..32];
    bus.offer_clear_access_key(access_key.as_bytes().try_into().unwrap()).await.unwrap();
    let digest = Env::from_iter([("KEY", secret.as_str())]).salted_digest([7; 16]).to_string();
    let clear = [secret.as_str(), &digest, access_key];
    assert_eq!(clear.map(|text| is_under(&store, text)), [true; 3]);

    cluster.server.start_again();
    until("the access key has left its stream", async || !is_under(&store, access_key)).await;
    let backup = cluster.home.path().join("backup");
    json_of(cluster.cli("operator snapshot save").arg(&backup)).await;
    assert_eq!(clear.map(|text| is_under(&backup, text)), [false; 3]);
    assert_says(&refusal_of(&mut cluster.cli("operator store trim")).await, "--force");
    assert!(json_of(&mut cluster.cli("operator store trim --force")).await["first_index"].as_u64() > Some(3));
    until("no file has them", async || !clear.iter().any(|text| is_under(&store, text))).await;

    cluster.server.kill().await;
    cluster.server.start_again();
    http.until_leading().await;
    let _agent = cluster.real_worker().await;
    assert_runs_with(&http, "old", &secret).await;
    json_of(&mut cluster.cli("audit verify")).await;

    // The access token that revision 1 gave out is good until one of the tenant's keys is revoked.
    let sign = "import hmac, sys; print(hmac.digest(sys.argv[1].encode(), b'envd' + (0xbb).to_bytes(8), 'sha256').hex())";
    let token = outcome(Command::new("python3").args(["-c", sign, access_key])).await.1;
    let headers = [("e2b-sandbox-id", "00000000000000bb"), ("x-access-token", token.trim())];
    let read = async || http.send("GET", "/files?path=/etc/passwd", &headers, "").await.unwrap().status();
    for (tenant, status) in [("other", 200), ("default", 401)] {
        let issued: Value = http.post("tokens", json!({"role": "tenant", "tenant": tenant})).await.1;
        http.delete(&format!("tokens/{}", issued["id"].as_str().unwrap())).await;
        assert_eq!(read().await, status);
    }
    http.delete("sandboxes/old").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn no_copy_has_an_env_value_and_an_operators_trim_reaches_the_files_of_every_copy() {
    let regions = Regions::start("--driver simulated", "").await;
    let (secret, history, data) = (random(), random(), regions.data());
    regions.us.claim(json!({"id": "a", "env": {"KEY": secret}})).await;
    let token = regions.us.post("tokens", json!({"role": "viewer", "name": history})).await.1;
    regions.us.delete(&format!("tokens/{}", token["id"].as_str().unwrap())).await;
    let stores = ["regions/us", "hub", "regions/eu"].map(|home| data.join(home).join("nats"));
    until("every copy has it", async || stores.iter().all(|store| is_under(store, &history))).await;
    assert!(!is_under(&data, &secret));
    let (eu, us) = (regions.eu.get("operator/keys").await.1, regions.us.get("operator/keys").await.1);
    assert_has(&eu, json!({"source": "SANDFLEET_REGION_KEY"}));
    assert_ne!(eu["region_key"], us["region_key"]);

    assert_eq!(regions.us.raw("POST", "operator/store/trim", "").await.0, 200);
    until("no copy has it", async || !is_under(&data, &history)).await;
    let mut audit = regions.cli("audit state --region us");
    audit.env("SANDFLEET_NATS", regions.file["nats_url"].as_str().unwrap()).env("SANDFLEET_JSON", "1");
    until("the copy has started again", async || outcome(&mut audit).await.1.contains("\"a\"")).await;
}
