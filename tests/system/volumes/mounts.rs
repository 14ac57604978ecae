//! Volumes in sandboxes, under each driver.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::{Value, json};

use super::{Fleet, read, run, start, write};
use crate::harness::{Http, assert_says, eventually, guest_pid, json_of, sandbox_folders, until};

/// It keeps a file of the volume open, and appends a count that only its memory has.
const APPENDER: &str = "exec 3>>/data/log 4</data/seed; count=0
trap 'count=$((count + 1)); echo $count >&3' USR1; sleep 1000000 3>&- 4<&- & echo $$ > /tmp/pid; while :; do wait; done";

fn mount(name: &str, path: &str) -> Value {
    json!({"name": name, "path": path})
}

async fn order(http: &Http, id: &str, route: &str, body: Value) -> Value {
    let (status, answer) = http.post(&format!("sandboxes/{id}/{route}"), body).await;
    assert!([200, 201].contains(&status), "{route}: {answer}");
    answer
}

async fn until_appended(http: &Http, id: &str, expected: &str) {
    run(http, id, "until [ -s /tmp/pid ]; do sleep 0.02; done; kill -USR1 $(cat /tmp/pid)").await;
    until(&format!("the log is {expected:?}"), async || read(http, "data", "log").await.1 == expected).await;
}

#[tokio::test]
async fn runc_shares_limits_and_keeps_volumes() {
    Box::pin(with_driver("runc")).await;
}

#[tokio::test]
async fn runsc_shares_limits_and_keeps_volumes() {
    Box::pin(with_driver("runsc")).await;
}

#[tokio::test]
#[ignore = "emulation is slow: run `make check-qemu`"]
async fn qemu_shares_limits_and_keeps_volumes() {
    Box::pin(with_driver("qemu")).await;
}

async fn with_driver(driver: &str) {
    let mut fleet = Fleet::start(&format!("bubblewrap,{driver}"), 2).await;
    let http = &fleet.cluster.http.clone();
    json_of(
        fleet.cluster.cli("template add busybox --disk-mib 192 --warm 1 --image").arg(fleet.busybox_root()),
    )
    .await;
    until("one is warm", async || http.get("pools/default/plan").await.1["warm"][0]["ready"] == 1).await;
    shared_with_bubblewrap(&fleet).await;

    fleet.create("small", 4).await;
    start(http, json!({"id": "filler", "template": "busybox", "volumes": [mount("small", "/data")]})).await;
    let worker = http.get("sandboxes/filler").await.1["status"]["worker"].as_str().unwrap().to_owned();
    let agent = &mut fleet.agents[usize::from(worker == "w2")];
    agent.kill().await;
    agent.start_again();
    held_to_the_size(http, "filler", "small").await;

    kept_through_checkpoints(&fleet).await;
    fleet.finish().await;
}

async fn shared_with_bubblewrap(fleet: &Fleet) {
    let http = &fleet.cluster.http;
    let top = fleet.create("both", 64).await;
    let blanks =
        ["w1", "w2"].map(|worker| fs::read_dir(fleet.cluster.agent_folder(worker).join("blanks")).unwrap());
    let warm: Vec<_> = blanks.into_iter().flatten().map(|blank| guest_pid(&blank.unwrap().path())).collect();
    let claim =
        json!({"id": "image", "template": "busybox", "volumes": [mount("both", "/home/user/my work/v")]});
    let worker = start(http, claim).await["status"]["worker"].as_str().unwrap().to_owned();
    assert_eq!(
        warm,
        [guest_pid(&sandbox_folders(&fleet.cluster.agent_folder(&worker))[0])],
        "it was the warm one"
    );
    start(http, json!({"id": "bare", "volumes": [mount("both", "/mnt/v")]})).await;
    let reader = json!({"id": "reader", "template": "busybox", "volumes": [{"name": "both", "path": "/v", "read_only": true}]});
    start(http, reader).await;

    let private =
        "cd '/home/user/my work' && touch beside && umask 077 && mkdir v/own && echo one > v/own/file; id -u";
    assert_eq!(run(http, "image", private).await, "1000");
    assert_eq!(run(http, "bare", "echo two >> /mnt/v/own/file; stat -c %u /mnt/v/own/file").await, "1000");
    assert_eq!(run(http, "reader", "cat /v/own/file").await, "one\ntwo");
    write(http, "both", "own/file", "three").await;
    assert_eq!(run(http, "reader", "cat /v/own/file").await, "three");
    assert_eq!(
        run(http, "reader", "(touch /v/new; rm -f /v/own/file; chmod 0 /v/own) 2>&1 | grep -c Read-only")
            .await,
        "3"
    );
    assert_eq!(
        run(http, "bare", "ln -s / /mnt/v/root; ls /mnt/v/../ /mnt/v/root/mnt | grep -c '^v$'").await,
        "2"
    );

    // A program runs from a volume, and gains nothing by its owner.
    let program = top.join("id");
    fs::copy(which::which("busybox").unwrap(), &program).unwrap();
    let sandbox_root = fs::metadata(&top).unwrap().uid() - 1000;
    std::os::unix::fs::chown(&program, Some(sandbox_root), Some(sandbox_root)).unwrap();
    fs::set_permissions(&program, PermissionsExt::from_mode(0o4755)).unwrap();
    let (kind, null) = (rustix::fs::FileType::CharacterDevice, rustix::fs::makedev(1, 3));
    rustix::fs::mknodat(rustix::fs::CWD, top.join("null"), kind, 0o666.into(), null).unwrap();
    fs::set_permissions(top.join("null"), PermissionsExt::from_mode(0o666)).unwrap();
    for (sandbox, path) in [("reader", "/v"), ("bare", "/mnt/v")] {
        assert_eq!(
            run(http, sandbox, &format!("{path}/id -u; cat {path}/null 2>/dev/null || echo closed")).await,
            "1000\nclosed"
        );
    }
    assert_eq!(
        fs::metadata(top.parent().unwrap()).unwrap().mode() & 0o77,
        0,
        "no user of the host can reach them"
    );

    // Files alone are saved without the volume's, and a fresh start has the volume again.
    order(http, "bare", "pause?wait=hibernated", json!({"memory": false})).await;
    http.delete("volumes/both/files?path=own").await;
    order(http, "bare", "resume", json!({"memory": false})).await;
    assert_eq!(run(http, "bare", "ls /mnt/v").await, "id\nnull\nroot");
    order(http, "bare", "snapshot", json!({"name": "files"})).await;
    start(http, json!({"id": "plain", "template": "files"})).await;
    assert_eq!(run(http, "plain", "find /mnt -mindepth 2").await, "");
}

/// The sandbox has the volume, of 4 MiB, at `/data`.
pub(super) async fn held_to_the_size(http: &Http, id: &str, volume: &str) {
    let pour = "while head -c 262144 /dev/zero; do sleep 0.02; done";
    let flood = format!("sh -c 'exec > /data/flood; {pour}'; echo $?");
    assert_says(&run(http, id, &flood).await, "137");
    until("the mount is read-only", async || run(http, id, "touch /data/more").await.contains("Read-only"))
        .await;
    let message = async || {
        http.get(&format!("sandboxes/{id}")).await.1["status"]["message"].as_str().map(str::to_owned)
    };
    assert_says(&eventually("its status says so", message).await, "is over its 4 MiB");
    assert_eq!(write(http, volume, "more", "x").await.0, 413);
    assert_eq!(http.delete(&format!("volumes/{volume}/files?path=flood")).await.0, 200);
    until("the mount is writable", async || run(http, id, "touch /data/more").await.is_empty()).await;

    // A file with no name takes room too.
    assert_says(
        &run(http, id, &format!("sh -c 'exec > /data/hidden; rm /data/hidden; {pour}'; echo $?")).await,
        "137",
    );
    until("the mount is writable", async || run(http, id, "touch /data/more").await.is_empty()).await;
}

async fn kept_through_checkpoints(fleet: &Fleet) {
    let http = &fleet.cluster.http;
    fleet.create("data", 64).await;
    fleet.create("extra", 64).await;
    write(http, "data", "seed", "seed").await;
    write(http, "extra", "marker", "extra").await;

    start(http, json!({"id": "a", "template": "busybox", "command": ["sh", "-c", APPENDER], "volumes": [mount("data", "/data")]})).await;
    until_appended(http, "a", "1\n").await;
    order(http, "a", "pause?wait=hibernated", json!({})).await;
    write(http, "data", "seed&mode=438", "it has changed meanwhile").await;
    assert_eq!(http.delete("volumes/data").await.0, 409);
    order(http, "a", "resume", json!({})).await;
    until_appended(http, "a", "1\n2\n").await;
    assert_eq!(order(http, "a", "move", json!({})).await["status"]["state"], "running");
    until_appended(http, "a", "1\n2\n3\n").await;
    let forks = order(http, "a", "fork", json!({"id": "f", "memory": true})).await;
    assert_eq!(forks["items"][0]["sandbox"]["status"]["state"], "running", "{forks}");
    until_appended(http, "f-1", "1\n2\n3\n4\n").await;

    // A checkpoint that had none gets volumes, and one that had some keeps only those that its claim names.
    start(http, json!({"id": "none", "template": "busybox"})).await;
    order(http, "none", "snapshot", json!({"name": "without", "memory": true})).await;
    let two = [mount("data", "/data"), mount("extra", "/extra")];
    start(http, json!({"id": "b", "template": "without", "volumes": two})).await;
    assert_eq!(run(http, "b", "cat /extra/marker; touch /data/b").await, "extra");
    order(http, "b", "snapshot", json!({"name": "with", "memory": true})).await;
    let other = json!([{"name": "extra", "path": "/data", "read_only": true}]);
    start(http, json!({"id": "c", "template": "with", "volumes": other})).await;
    assert_says(
        &run(http, "c", "ls /data /extra | xargs; touch /data/c").await,
        "/data: marker /extra:\ntouch: /data/c: Read-only",
    );
    order(http, "c", "snapshot", json!({"name": "read-only", "memory": true})).await;
    start(http, json!({"id": "d", "template": "read-only", "volumes": [mount("extra", "/data")]})).await;
    assert_eq!(run(http, "d", "touch /data/d").await, "");
    order(http, "c", "pause?wait=hibernated", json!({})).await;
    order(http, "c", "resume", json!({})).await;
    assert_says(&run(http, "c", "cat /data/marker; touch /data/c").await, "extratouch: /data/c: Read-only");
}

#[tokio::test]
async fn a_sandbox_whose_writer_cannot_be_stopped_is_ended() {
    let fleet = Fleet::start("bubblewrap", 1).await;
    let http = &fleet.cluster.http;
    fleet.create("small", 4).await;
    start(http, json!({"id": "a", "volumes": [mount("small", "/data")]})).await;
    held_to_the_size(http, "a", "small").await;

    // The guest looks for writers where the volume was.
    let script = "mv /mnt /moved; while head -c 262144 /dev/zero; do sleep 0.05; done > /moved/data/flood";
    http.claim(json!({"id": "b", "command": ["sh", "-c", script], "volumes": [mount("small", "/mnt/data")]}))
        .await;
    let ended = http.until("sandboxes/b", json!({"status": {"state": "ended", "exit_code": 137}})).await;
    assert_says(ended["status"]["message"].as_str().unwrap(), "went on writing");
    fleet.finish().await;
}
