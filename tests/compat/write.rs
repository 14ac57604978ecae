//! `make fixtures`: the real programs write the set of the present revision.

use std::fs::{self, File};
use std::path::Path;

use rustix::process::Signal;
use sandfleet_bus::internal::{EventLog, ensure_streams};
use sandfleet_events::{Digest, REVISION, Timestamp, TokenId};
use sandfleet_guest_protocol::lease::Lease;
use serde_json::{Value, json};

use super::folders::{told_by_agent, told_by_executor};
use super::region::{CONFIG, LAYER, STORE, nats_with, served};
use super::story::{self, ADMIN_TOKEN, LATER, secret_of};
use super::{copy_folder, read_json, set_of, write_json};
use crate::harness::{
    Cluster, Home, Process, QUICK_POOL, SMALL_GROUP, assert_has, dev_file, dev_options, eventually, json_of,
    outcome, processes_with, sandbox_folders, sandfleet, signal, until,
};

const NO_SECRET: &str = "not-a-secret";

#[tokio::test]
#[ignore = "it writes into the repository"]
async fn fixtures() {
    let set = set_of(REVISION);
    assert!(
        !set.exists(),
        "{set:?} exists, and a release's fixtures never change: raise REVISION for a new set"
    );
    let draft = Home::new();
    let draft = draft.path();
    tokio::join!(region(draft), dev(draft), agent(draft), executor(draft), init(draft));
    copy_folder(draft, &set);
}

/// A real server leads the story, stores an image, and takes a snapshot and a backup of where that ends.
async fn region(set: &Path) {
    let mut cluster = nats_with(&format!("{CONFIG}[snapshots]\nafter_events = 1"), None).await;
    let bus = cluster.bus().await;
    ensure_streams(&bus, None).await.unwrap();
    let log = EventLog::open(&bus).await.unwrap();
    for (after, frame) in (0..).zip(story::frames()) {
        log.append(after, frame.into()).await.unwrap();
    }
    cluster.server.start_again();
    let http = cluster.http.clone();
    http.until_leading().await;
    let digest = Digest::of(&[LAYER]);
    assert_eq!(http.raw("PUT", &format!("blobs/{digest}"), LAYER).await.0, 201);
    let image =
        json!({"layers": [{"digest": digest, "bytes": LAYER.len()}], "env": {"LANG": "C"}, "user": "root"});
    assert_eq!(http.put("templates/shared", json!({"image": image, "source": "a tar file"})).await.0, 201);

    let snapshot = eventually("a snapshot has the whole log", async || {
        let (name, last) = (bus.snapshots().await.unwrap().pop()?, log.last_sequence().await.unwrap());
        (name.sequence == last && cluster.server.log().contains(&format!("took snapshot {name}")))
            .then_some(name)
    })
    .await;
    write_json(set.join("expected/served.json"), &served(&http).await);
    json_of(
        cluster.cli("operator snapshot save").arg(set.join("backup")).env("SANDFLEET_TOKEN", ADMIN_TOKEN),
    )
    .await;
    cluster.server.kill().await;
    assert_eq!(log.last_sequence().await.unwrap(), snapshot.sequence, "the story leaves a leader work to do");
    for name in bus.snapshots().await.unwrap().into_iter().filter(|name| *name != snapshot) {
        bus.delete_snapshot(name).await.unwrap();
    }
    for (file, words) in [("state", "audit state"), ("verdict", "audit verify")] {
        write_json(set.join(format!("expected/{file}.json")), &json_of(&mut cluster.cli(words)).await);
    }
    export(&cluster, &set.join("export.jsonl")).await;

    cluster.nats.signal(Signal::TERM);
    cluster.nats.exit_code().await;
    copy_folder(&cluster.home.path().join("store/jetstream"), &set.join(STORE));
    cluster.nats.start_again();
    EventLog::open(&cluster.bus().await).await.unwrap().trim_to(snapshot.sequence).await.unwrap();
    export(&cluster, &set.join("trimmed-export.jsonl")).await;
}

async fn export(cluster: &Cluster, file: &Path) {
    let (code, lines, stderr) = outcome(&mut cluster.cli("audit export")).await;
    assert_eq!(code, 0, "{stderr}");
    fs::write(file, lines).unwrap();
}

/// Its streams are those of `region`.
async fn dev(set: &Path) {
    let home = Home::new();
    let (data, mut command) = (home.path().join("dev"), sandfleet(home.path()));
    command.args(dev_options(&data, "--workers 0"));
    let mut dev = Process::start(command, home.path().join("dev.log"));
    dev_file(&data, &Value::Null).await;
    dev.signal(Signal::TERM);
    dev.exit_code().await;
    assert!(home.path().join(STORE).is_dir());
    let mut secrets = read_json(data.join("secrets.json"));
    secrets.as_object_mut().unwrap().values_mut().for_each(|secret| *secret = NO_SECRET.into());
    secrets["token"] = ADMIN_TOKEN.into();
    write_json(set.join("dev/secrets.json"), &secrets);
}

/// A joined agent is killed while one sandbox runs and one is paused. A third exits after that.
async fn agent(set: &Path) {
    let cluster = Cluster::start("").await;
    let (http, data, copy) = (&cluster.http, cluster.agent_folder("w1"), set.join("agent"));
    let mut command =
        cluster.cli("agent --id w1 --driver bubblewrap --cpu-millis 16000 --memory-mib 16000 --data");
    command
        .arg(&data)
        .env("SANDFLEET_NATS", format!("nats://{}", cluster.host))
        .env_remove("SANDFLEET_TOKEN");
    command.env("SANDFLEET_JOIN_TOKEN", cluster.token(json!({"role": "join"})).await);
    let mut agent = Process::start(command, cluster.home.path().join("agent.log"));
    http.claim(json!({"id": "running", "cpu_millis": 1500, "memory_mib": 256})).await;
    http.claim(json!({"id": "paused", "on_deadline": "pause"})).await;
    assert_eq!(http.post("sandboxes/paused/pause", json!({})).await.0, 200);
    let seconds = rand::random_range(1_000_000..9_000_000).to_string();
    let script = format!("echo hello; exec 2>/dev/null; sleep {seconds}; exit 7");
    let exited = http.claim(json!({"id": "exited", "command": ["sh", "-c", script]})).await;
    let sleeper = eventually("it sleeps", async || processes_with(&format!("sleep\0{seconds}")).pop()).await;
    agent.kill().await;
    signal(sleeper, Signal::KILL);
    let outcome = data.join(format!("sandboxes/{}/outcome", exited["uid"].as_str().unwrap()));
    until("it has exited", async || File::open(&outcome).unwrap().try_lock().is_ok()).await;
    copy_folder(&data, &copy);
    agent.start_again();
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;

    edit(&copy.join("identity.json"), |identity| {
        let secret = &mut identity["tokens"][0]["secret"];
        *secret = secret_of(TokenId::in_secret(secret.as_str().unwrap()).unwrap().as_str()).into();
    });
    for sandbox in sandbox_folders(&copy) {
        edit(&sandbox.join("sandbox.json"), |record| point_nowhere(&mut record["cgroup"]));
        let file = File::options().read(true).write(true).open(sandbox.join("lease")).unwrap();
        let deadline_millis = LATER.parse::<Timestamp>().unwrap().as_millis();
        // No machine that opens the fixture has been up for this long.
        let never = std::time::Duration::from_millis(deadline_millis);
        Lease { deadline_millis, runs_until: never, kept_until: never, ..Lease::read(&file).unwrap() }
            .write(&file)
            .unwrap();
    }
    let told = told_by_agent(&copy, &json_of(&mut cluster.cli("audit state")).await["log"]).await;
    assert_has(&told["exits"], json!({"exited": {"exit_code": 7}}));
    assert_has(&told["roster"][0], json!({"id": "paused", "is_paused": true}));
    assert_has(&told["roster"][1], json!({"id": "running", "deadline": LATER}));
    write_json(set.join("expected/agent.json"), &told);
}

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut value = read_json(path);
    change(&mut value);
    write_json(path, &value);
}

/// An agent empties and removes the cgroups that a record names.
fn point_nowhere(paths: &mut Value) {
    match paths {
        Value::String(path) => *path = "/nonexistent/cgroup".to_owned(),
        Value::Object(fields) => fields.values_mut().for_each(point_nowhere),
        _ => {}
    }
}

async fn executor(set: &Path) {
    let cluster = Cluster::start(&format!("{QUICK_POOL}{SMALL_GROUP}")).await;
    let (_executor, copy) = (cluster.start_executor("--driver simulated"), set.join("executor"));
    let machine = cluster.http.claim(json!({})).await["status"]["worker"].take();
    let folder = format!("machines/{}", machine.as_str().unwrap());
    copy_folder(&cluster.home.path().join("executor").join(&folder), &copy.join(&folder));
    fs::remove_file(copy.join(folder).join("agent.log")).unwrap();
    let told = told_by_executor(&copy).await;
    assert_has(&told["machines"][0], json!({"id": machine, "group": "small"}));
    write_json(set.join("expected/executor.json"), &told);
}

async fn init(set: &Path) {
    let home = Home::new();
    let (folder, nodes) = (home.path().join("init"), "192.0.2.1@a,192.0.2.2@b,192.0.2.3:4300@c");
    let (code, _, stderr) =
        outcome(sandfleet(home.path()).args(["init", "--region", "eu", "--node", nodes]).arg(&folder)).await;
    assert_eq!(code, 0, "{stderr}");
    let mut authority = read_json(folder.join("authority.json"));
    // It repeats the secrets, and names this folder.
    authority.as_object_mut().unwrap().remove("generated");
    for (name, value) in authority.as_object_mut().unwrap() {
        if value.is_string() && name != "region" {
            *value = format!("{NO_SECRET}-{name}").into();
        }
    }
    write_json(set.join("init/authority.json"), &authority);
}
