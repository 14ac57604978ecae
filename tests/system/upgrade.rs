//! What the last release's real binary has made and started works under this build.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use http_body_util::BodyExt;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    Cluster, Home, Http, Process, SANDFLEET, assert_has, assert_says, dev_file, dev_options, eventually,
    in_clean_environment, json_of, refusal_of, repository, sandbox_folders, until,
};

const DRIVERS: [&str; 3] = ["bubblewrap", "runc", "runsc"];
/// The main command: it serves /tmp, and prints each word that is left for it there.
const MAIN: &str = "echo started; busybox httpd -p 127.0.0.1:8000 -h /tmp; \
                    while busybox sleep 0.1; do [ -e /tmp/say ] && busybox cat /tmp/say && busybox rm /tmp/say; done";

pub fn last_release() -> PathBuf {
    let built = || repository().join(".tools/release/bin/sandfleet");
    let path = std::env::var_os("SANDFLEET_PREVIOUS")
        .filter(|path| !path.is_empty())
        .map_or_else(built, PathBuf::from);
    assert!(path.exists(), "{} is missing: run `make test`, or set SANDFLEET_PREVIOUS", path.display());
    path
}

/// A command of that binary, which finds the `dev` of `home` by itself.
fn command(binary: &Path, home: &Home, words: &str) -> Command {
    let mut command = in_clean_environment(binary.to_str().unwrap(), home.path());
    let path = format!("{}:{}", repository().join(".tools").display(), std::env::var("PATH").unwrap());
    command.env("PATH", path).args(words.split_whitespace());
    command
}

fn dev(binary: &Path, home: &Home) -> Command {
    let mut command = command(binary, home, "");
    command.args(dev_options(home.path(), &format!("--driver {}", DRIVERS.join(","))));
    command
}

fn busybox_root(home: &Home) -> PathBuf {
    let root = home.path().join("root");
    for folder in ["bin", "etc", "root", "tmp"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    fs::copy(which::which("busybox").expect("install busybox-static"), root.join("bin/busybox")).unwrap();
    fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/sh\n").unwrap();
    symlink("busybox", root.join("bin/sh")).unwrap();
    root
}

/// A small sandbox under that driver. Those that run images have a template of their name.
fn claim_of(id: &str, driver: &str) -> Value {
    json!({
        "id": id, "template": (driver != "bubblewrap").then_some(driver), "cpu_millis": 100, "memory_mib": 256,
        "ttl_seconds": 600, "env": {"KEY": "secret"}, "command": ["sh", "-c", MAIN],
    })
}

async fn text(http: &Http, path: &str) -> Option<String> {
    let answer = http.send("GET", path, &[], "").await.filter(|answer| answer.status() == 200)?;
    String::from_utf8(answer.into_body().collect().await.ok()?.to_bytes().to_vec()).ok()
}

async fn post(http: &Http, id: &str, verb: &str, body: Value) {
    let (status, answer) = http.post(&format!("sandboxes/{id}/{verb}"), body).await;
    assert!((200..300).contains(&status), "{verb} of {id}: {answer}");
}

async fn set_paused(http: &Http, id: &str, is_paused: bool) {
    let (verb, state) = if is_paused { ("pause", "paused") } else { ("resume", "running") };
    post(http, id, verb, json!({})).await;
    http.until(&format!("sandboxes/{id}"), json!({"status": {"state": state, "confirmed": true}})).await;
}

/// Commands, files, logs and a port. `word` is new to the sandbox.
async fn assert_it_works(http: &Http, id: &str, word: &str) {
    let route = |rest: &str| format!("sandboxes/{id}/{rest}");
    until("the sandbox is reached", async || {
        http.raw("PUT", &route("files?path=/tmp/word"), word.to_owned()).await.0 / 100 == 2
    })
    .await;
    let result = http.shell(id, "busybox cat /tmp/word; echo \" $KEY\"; busybox cp /tmp/word /tmp/new; busybox mv /tmp/new /tmp/say; exit 3").await;
    assert_has(&result, json!({"stdout": format!("{word} secret\n"), "exit_code": 3}));
    assert_eq!(text(http, &route("files?path=/tmp/word")).await.unwrap(), word);
    let page = eventually("the port answers", async || text(http, &route("ports/8000/word")).await).await;
    assert_eq!(page, word);
    until("the logs have the old output and the new", async || {
        text(http, &route("logs")).await.is_some_and(|logs| logs.contains("started") && logs.contains(word))
    })
    .await;
}

/// The snapshot is of a sandbox whose last word was that.
async fn assert_snapshot_starts(http: &Http, name: &str, word: &str) {
    http.claim(json!({"id": format!("of-{name}"), "template": name})).await;
    assert_eq!(http.shell(&format!("of-{name}"), "busybox cat /tmp/word").await["stdout"], word);
    http.delete(&format!("sandboxes/of-{name}")).await;
}

#[tokio::test]
async fn a_dev_folder_a_backup_and_running_sandboxes_of_the_last_release_work_under_this_build() {
    assert!(rustix::process::geteuid().is_root(), "images need root: run the tests as root");
    let old = &last_release();
    let new = Path::new(SANDFLEET);
    let home = &Home::new();
    let [old_backup, new_backup] = ["old.snap", "new.snap"].map(|name| home.path().join(name));

    let mut old_dev = dev(old, home);
    old_dev.env("SANDFLEET_NATS_SERVER", repository().join(".tools/nats-server-2.10"));
    let mut old_dev = Process::start(old_dev, home.path().join("old.log"));
    let (old_file, http) = &dev_file(home.path(), &Value::Null).await;
    assert_ne!(
        http.get("status").await.1["revision"],
        sandfleet_events::REVISION,
        "it is not the last release"
    );
    let root = busybox_root(home);
    for driver in ["runc", "runsc"] {
        let words = format!("template add {driver} --driver {driver} --disk-mib 64 --image");
        json_of(command(old, home, &words).arg(&root)).await;
    }
    let before_the_upgrade = async |driver: &str| {
        let paused = format!("paused-{driver}");
        for id in [driver, &paused] {
            http.claim(claim_of(id, driver)).await;
            assert_it_works(http, id, "before").await;
        }
        set_paused(http, &paused, true).await;
        post(http, driver, "snapshot", json!({"name": format!("old-{driver}")})).await;
    };
    join_all(DRIVERS.map(before_the_upgrade)).await;
    json_of(command(old, home, "operator snapshot save").arg(&old_backup)).await;
    let head = json_of(&mut command(old, home, "audit verify")).await["head"].clone();
    old_dev.signal(Signal::INT);
    assert_eq!(old_dev.exit_code().await, Some(0));

    let _new_dev = Process::start(dev(new, home), home.path().join("new.log"));
    let (new_file, http) = &dev_file(home.path(), old_file).await;
    assert_eq!(new_file["token"], old_file["token"]);
    http.until("status", json!({"revision": sandfleet_events::REVISION})).await;
    // The folder alone must have brought these, so the backup is restored only afterwards.
    let from_the_folder = async |driver: &str| {
        assert_it_works(http, driver, "upgraded").await;
        assert_snapshot_starts(http, &format!("old-{driver}"), "before").await;
    };
    join_all(DRIVERS.map(from_the_folder)).await;
    let restored = json_of(command(new, home, "operator snapshot restore --force").arg(&old_backup)).await;
    assert_has(&restored, json!({"sandboxes": 2 * DRIVERS.len(), "missing_blobs": []}));
    let after_the_upgrade = async |driver: &str| {
        let paused = format!("paused-{driver}");
        assert_it_works(http, driver, "after").await;
        set_paused(http, &paused, false).await;
        assert_it_works(http, &paused, "resumed").await;
        set_paused(http, driver, true).await;
        set_paused(http, driver, false).await;
        assert_it_works(http, driver, "again").await;
        post(http, driver, "renew?timeout=60s", json!({"ttl_seconds": 3600})).await;
        http.until(&format!("sandboxes/{driver}"), json!({"status": {"confirmed": true}})).await;
        post(http, driver, "snapshot", json!({"name": format!("new-{driver}")})).await;
        assert_snapshot_starts(http, &format!("new-{driver}"), "again").await;
        post(http, &paused, "renew", json!({"ttl_seconds": 1})).await;
        http.until(&format!("sandboxes/{paused}"), json!({"status": {"reason": "expired"}})).await;
        http.delete(&format!("sandboxes/{driver}")).await;
    };
    join_all(DRIVERS.map(after_the_upgrade)).await;
    until("no sandbox is left", async || sandbox_folders(&home.path().join("agents/w1")).is_empty()).await;
    assert!(http.history("type=SandboxCrashed").await.is_empty());
    json_of(&mut command(new, home, &format!("audit verify --head {}", head.as_str().unwrap()))).await;
    json_of(command(new, home, "operator snapshot save").arg(&new_backup)).await;
    assert_says(
        &refusal_of(command(old, home, "operator snapshot inspect").arg(&new_backup)).await,
        "upgrade",
    );

    // In a new NATS, the old backup lacks the layers, and the new one brings them. An old agent then fetches them.
    let cluster = Cluster::start("").await;
    let restored = json_of(cluster.cli("operator snapshot restore").arg(&old_backup)).await;
    assert_says(&restored["missing_blobs"].to_string(), "template old-runc of tenant default cannot start");
    let restored = json_of(cluster.cli("operator snapshot restore --force").arg(&new_backup)).await;
    assert_has(&restored, json!({"missing_blobs": []}));
    cluster.http.delete("workers/w1").await;
    let mut agent =
        command(old, &cluster.home, "agent --id w2 --driver runc --cpu-millis 8000 --memory-mib 8000 --data");
    agent.arg(cluster.agent_folder("w2")).env("SANDFLEET_NATS", cluster.nats_url());
    let _agent = Process::start(agent, cluster.home.path().join("agent.log"));
    cluster.http.until("workers/w2", json!({"status": {"ready": true}})).await;
    cluster.http.claim(claim_of("on-old-agent", "old-runc")).await;
    assert_eq!(cluster.http.shell("on-old-agent", "busybox cat /tmp/word").await["stdout"], "before");
    assert_it_works(&cluster.http, "on-old-agent", "elsewhere").await;
    cluster.http.delete("sandboxes/on-old-agent").await;
    until("no sandbox is left", async || sandbox_folders(&cluster.agent_folder("w2")).is_empty()).await;
}
