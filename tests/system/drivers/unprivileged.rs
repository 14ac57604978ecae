//! A worker whose user is not root, and so can make no cgroups.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use serde_json::{Value, json};
use tokio::process::Command;

use super::snapshots;
use crate::harness::{
    Cluster, Home, Http, Process, SANDFLEET, assert_has, assert_says, dev_file, dev_options, guest_pid,
    in_clean_environment, is_alive, nats_server, processes_with, signal, until,
};

const USER: u32 = 64_998;
/// Each keeps 700 MiB in its own way, until it is killed.
const HOGS: [&str; 5] = [
    "kept = b'x' * (700 << 20)",
    "kept = mmap.mmap(-1, 700 << 20)\nfor _ in range(700): kept.write(b'x' * (1 << 20))",
    "kept = os.memfd_create('kept')\nfor _ in range(700): os.write(kept, b'x' * (1 << 20))",
    "c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p; id = c.shmget(0, 700 << 20, 0o600)\n\
     at = c.shmat(id, None, 0); c.shmctl(id, 0, None); ctypes.memset(at, 1, 700 << 20)",
    "for _ in range(35):\n  if not os.fork(): kept = b'x' * (20 << 20); time.sleep(600)\nos.wait(); os.kill(0, 9)",
];
/// Each makes a socket or a pipe that nobody reads, and gives the end to write to.
const CHANNELS: [&str; 4] = [
    "a, b = socket.socketpair(); kept.append(b); return a.detach()",
    "a, b = socket.socketpair(type=socket.SOCK_DGRAM); kept.append(b); return a.detach()",
    "s = socket.create_server(('127.0.0.1', 0)); kept.append(s); return socket.create_connection(s.getsockname()).detach()",
    "return os.pipe()[1]",
];
/// It reserves address space as Java and Go do, and forks with half of its memory in use.
const ORDINARY: &str = "
reserved = mmap.mmap(-1, 64 << 30, flags=mmap.MAP_PRIVATE, prot=0)
kept = b'x' * (30 << 20)
for _ in range(5):
    if not os.fork(): time.sleep(1.5); os._exit(0)
assert [os.wait()[1] for _ in range(5)] == [0] * 5
sys.exit(0)
";

fn python(script: &str) -> Value {
    json!(["python3", "-IS", "-c", format!("import ctypes, mmap, os, sys, time\n{script}\ntime.sleep(600)")])
}

/// Leaves 30 MiB in such channels, beside `own_mib`, and exits with 0 if it is not killed within `seconds`.
fn filling(channel: &str, own_mib: u32, seconds: u32) -> Value {
    python(&format!(
        "import socket
kept, written = [b'x' * ({own_mib} << 20)], 0
def channel(): {channel}
while written < 30 << 20:
    end = channel(); os.set_blocking(end, False)
    try:
        while written < 30 << 20: written += os.write(end, b'x' * 32768)
    except BlockingIOError: pass
time.sleep({seconds}); sys.exit(0)"
    ))
}

/// That user may have no way to the programs' own folders.
pub(crate) fn as_user(home: &Path, data: &Path) -> Command {
    fs::create_dir_all(data).unwrap();
    fs::set_permissions(home, PermissionsExt::from_mode(0o755)).unwrap();
    chown(data, Some(USER), Some(USER)).unwrap();
    let [sandfleet, nats] = [Path::new(SANDFLEET), &nats_server()].map(|program| {
        let copy = home.join(program.file_name().unwrap());
        assert!(std::process::Command::new("cp").arg(program).arg(&copy).status().unwrap().success());
        copy
    });
    let mut command = in_clean_environment(sandfleet.to_str().unwrap(), data);
    command.env("SANDFLEET_NATS_SERVER", nats).uid(USER).gid(USER).current_dir("/");
    command
}

async fn exec(http: &Http, sandbox: &str, command: Value) -> Value {
    http.post(&format!("sandboxes/{sandbox}/exec"), json!({"command": command, "timeout_seconds": 40}))
        .await
        .1
}

async fn until_its_status_says(http: &Http, sandbox: &str, words: &str) {
    let message = async || http.get(&format!("sandboxes/{sandbox}")).await.1["status"]["message"].to_string();
    until(&format!("the status of {sandbox} says {words:?}"), async || message().await.contains(words)).await;
}

#[tokio::test]
async fn memory_and_processes_are_limited_and_snapshots_are_whole() {
    let cluster = Cluster::start("[heartbeats]\nnot_ready_after = '1m'").await;
    let (http, data) = (&cluster.http, cluster.agent_folder("w1"));
    let mut command = as_user(cluster.home.path(), &data);
    command.args("agent --id w1 --cpu-millis 16000 --memory-mib 16000 --data".split(' ')).arg(&data);
    command.env("SANDFLEET_NATS", cluster.nats_url());
    let mut agent = Process::start(command, cluster.home.path().join("agent-w1.log"));
    http.until("workers/w1", json!({"status": {"ready": true, "labels": {"sandfleet/limits": "monitor"}}}))
        .await;

    let small = http.claim(json!({"id": "small", "memory_mib": 64})).await;
    assert_has(&exec(http, "small", python(ORDINARY)).await, json!({"exit_code": 0}));
    if Path::new("/usr/bin/node").exists() {
        let script = "new WebAssembly.Memory({initial: 1}); setTimeout(() => console.log('up'), 300)";
        assert_has(&exec(http, "small", json!(["node", "-e", script])).await, json!({"stdout": "up\n"}));
    }
    for hog in HOGS {
        assert_eq!(exec(http, "small", python(hog)).await["exit_code"], 137, "{hog}");
    }
    for channel in CHANNELS {
        assert_eq!(exec(http, "small", filling(channel, 10, 1)).await["exit_code"], 0, "{channel}");
        assert_eq!(exec(http, "small", filling(channel, 40, 20)).await["exit_code"], 137, "{channel}");
    }
    until_its_status_says(http, "small", "64 MiB").await;
    // Its files are memory too.
    assert_has(&http.shell("small", "head -c 40M /dev/zero > file").await, json!({"exit_code": 0}));
    assert_eq!(exec(http, "small", python("kept = b'x' * (30 << 20)")).await["exit_code"], 137);

    http.claim(json!({"id": "forks", "memory_mib": 1024})).await;
    let forks = http.shell("forks", "while :; do sleep 600 >/dev/null 2>&1 & done").await;
    assert_says(forks["stderr"].as_str().unwrap(), "fork");
    until_its_status_says(http, "forks", "1024 processes").await;
    assert_has(&http.shell("small", "rm file").await, json!({"exit_code": 0}));
    http.delete("sandboxes/forks").await;

    snapshots::one_without_an_image_is_of_one_instant(http).await;

    // The limit holds while the agent is dead. A sandbox with no monitor, as from an earlier release, gets one.
    let late_hog = python("while not os.path.exists('go'): time.sleep(0.02)\nkept = b'x' * (700 << 20)");
    let main = http.claim(json!({"id": "main", "memory_mib": 64, "command": late_hog})).await;
    let [small, main] =
        [small, main].map(|it| guest_pid(&data.join("sandboxes").join(it["uid"].as_str().unwrap())));
    agent.kill().await;
    let [monitor] = processes_with(&format!("sandfleet\0monitor\0{small}\0"))[..] else {
        panic!("no one monitor")
    };
    signal(monitor, rustix::process::Signal::KILL);
    let mut touch = Command::new("touch");
    assert!(
        touch
            .arg(format!("/proc/{main}/root/home/user/go"))
            .uid(USER)
            .gid(USER)
            .status()
            .await
            .unwrap()
            .success()
    );
    until("the main command is killed", async || !is_alive(main)).await;
    agent.start_again();
    http.until("sandboxes/main", json!({"status": {"state": "crashed", "reason": "out_of_memory"}})).await;
    until("the agent answers", async || http.get("sandboxes/small/usage").await.0 == 200).await;
    assert_eq!(exec(http, "small", python(HOGS[0])).await["exit_code"], 137);

    http.delete("sandboxes?pool=default").await;
    cluster.until_worker_is_clean().await;
    until("no monitor is left", async || {
        processes_with(&format!("sandfleet\0monitor\0{small}\0")).is_empty()
    })
    .await;
}

#[tokio::test]
async fn dev_runs_and_limits_memory() {
    let home = Home::new();
    let data = home.path().join("dev");
    let mut command = as_user(home.path(), &data);
    command.args(dev_options(&data, ""));
    let _dev = Process::start(command, home.path().join("dev.log"));
    let (_, http) = dev_file(&data, &Value::Null).await;
    http.claim(json!({"id": "hog", "memory_mib": 64, "command": python(HOGS[0])})).await;
    http.until("sandboxes/hog", json!({"status": {"state": "crashed", "reason": "out_of_memory"}})).await;
}
