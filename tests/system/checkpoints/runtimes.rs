//! What of a sandbox's processes and of its guest comes through a save and a restore.

use std::fs;

use rustix::ioctl::{Getter, Opcode, ioctl};
use serde_json::{Value, json};

use super::Fleet;
use crate::guest::client::{Guest, Stream, base64};
use crate::harness::{assert_says, guest_pid, until};

/// It holds one of each thing that is hard to save, and tries them all whenever a client connects.
const HOLDER: &str = "
import ctypes, fcntl, os, socket, threading, time
server = socket.create_server(('127.0.0.1', 8000))
near = socket.create_connection(('127.0.0.1', 8000)); far, _ = server.accept()
local = socket.socket(socket.AF_UNIX); local.bind('local.sock'); local.listen()
deleted = open('deleted', 'w+'); os.unlink('deleted'); deleted.write('deleted'); deleted.flush()
locked = open('locked', 'w'); fcntl.flock(locked, fcntl.LOCK_EX)
with open('/dev/shm/shared', 'w') as shared: shared.write('shared')
libc = ctypes.CDLL(None); watch = libc.inotify_init(); os.mkdir('watched'); libc.inotify_add_watch(watch, b'watched', 0x100)
thread = threading.Thread(target=time.sleep, args=[1e6], daemon=True); thread.start()
began, count = time.monotonic(), 0
print('ready', flush=True)
while True:
    client, _ = local.accept(); count += 1
    if client.recv(4) == b'exit': raise SystemExit(7)
    near.send(b'tcp'); os.mkdir(f'watched/{count}'); deleted.seek(0)
    try: fcntl.flock(open('locked'), fcntl.LOCK_EX | fcntl.LOCK_NB); lock = 'free'
    except OSError: lock = 'locked'
    words = [count, far.recv(3).decode(), deleted.read(), open('/dev/shm/shared').read(), lock]
    print(*words, len(os.read(watch, 99)) > 0, thread.is_alive(), time.monotonic() > began, flush=True)
    client.close()
";
const CLIENT: &str = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('local.sock'); \
                      s.send(sys.argv[1].encode()); s.recv(1)";

impl Fleet {
    async fn hibernate_and_resume(&self, id: &str) {
        let hibernated = self.order(id, "pause?wait=hibernated", json!({})).await;
        assert_eq!(hibernated["saved"], "memory", "{hibernated}");
        self.order(id, "resume", json!({})).await;
    }

    async fn until_logs(&self, id: &str, output: &str) {
        self.cluster.http.until(&format!("sandboxes/{id}/logs"), json!({"output": output})).await;
    }
}

#[tokio::test]
async fn runc_keeps_what_processes_hold_and_their_output_limits_and_exit_status() {
    keeps_what_processes_hold("runc").await;
}

#[tokio::test]
#[ignore = "emulation is slow: run `make check-qemu`"]
async fn qemu_keeps_what_processes_hold_and_their_output_limits_and_exit_status() {
    keeps_what_processes_hold("qemu").await;
}

async fn keeps_what_processes_hold(driver: &str) {
    let mut fleet = Fleet::start(driver, 1, "").await;
    let claim = json!({"id": "a", "memory_mib": 128, "command": ["python3", "-IS", "-c", HOLDER]});
    fleet.cluster.http.claim(claim).await;
    let confinement = "grep -E '^(Cap|Seccomp|NoNewPrivs|Uid)' /proc/self/status; cut -d: -f3 /proc/self/cgroup; \
                       cut -d' ' -f5,6 /proc/self/mountinfo | sort; cat /proc/cmdline; ls /proc/fs";
    let confined = fleet.run("a", confinement).await;
    let mut output = "ready\n".to_owned();
    fleet.until_logs("a", &output).await;
    for count in 1..=2 {
        fleet.hibernate_and_resume("a").await;
        fleet.run("a", &format!("python3 -IS -c \"{CLIENT}\" try")).await;
        output += &format!("{count} tcp deleted shared locked True True True\n");
        fleet.until_logs("a", &output).await;
    }
    assert_eq!(fleet.run("a", confinement).await, confined);
    assert_eq!(
        fleet.run("a", "python3 -IS -c 'b\"x\" * (150 << 20)' 2>&-; echo $?").await.lines().last(),
        Some("137")
    );
    assert!(driver != "runc" || namespace_owner(guest_pid(&fleet.folders()[0])) >= 0x7100_0000);

    fleet.agent("w1").kill().await;
    fleet.agent("w1").start_again();
    fleet.run("a", &format!("(sleep 0.1; python3 -IS -c \"{CLIENT}\" exit) >&- 2>&- &")).await;
    fleet.until_status("a", json!({"exit_code": 7})).await;
    fleet.finish().await;
}

#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
fn namespace_owner(pid: u32) -> u32 {
    const NS_GET_OWNER_UID: Opcode = 0xb704;
    let namespace = fs::File::open(format!("/proc/{pid}/ns/user")).unwrap();
    // SAFETY: the kernel writes one user id.
    unsafe { ioctl(namespace, Getter::<NS_GET_OWNER_UID, u32>::new()) }.unwrap()
}

async fn press(guest: &Guest, process: &Value, keys: &str) {
    guest.process("SendInput", json!({"process": process, "input": {"pty": base64(keys)}})).await;
}

async fn watch(guest: &Guest, process: &Value) -> Stream {
    guest.follow("Connect", &[], json!({"process": process})).await.1
}

#[tokio::test]
async fn runc_keeps_interactive_shells_with_their_jobs_and_a_stopped_process() {
    keeps_interactive_shells("runc").await;
}

#[tokio::test]
#[ignore = "emulation is slow: run `make check-qemu`"]
async fn qemu_keeps_interactive_shells_with_their_jobs_and_a_stopped_process() {
    keeps_interactive_shells("qemu").await;
}

async fn keeps_interactive_shells(driver: &str) {
    let fleet = Fleet::start(driver, 1, "").await;
    fleet.cluster.http.claim(json!({"id": "a"})).await;
    let (guest, mut shells) = (Guest::of(&fleet.cluster, "a").await, Vec::new());
    for shell in ["bash", "dash"] {
        let start =
            json!({"process": {"cmd": shell, "args": ["-i"]}, "pty": {"size": {"cols": 90, "rows": 30}}});
        let (process, mut screen) = guest.follow("Start", &[], start).await;
        press(&guest, &process, "kept=4; sh -c 'echo job$((1 + 1)); exec sleep 1000'\n").await;
        screen.until_it_says("job2").await;
        shells.push(process);
    }
    let stopped = fleet.run("a", "setsid sh -c 'kill -STOP $$' >&- 2>&- & until grep -q stopped /proc/$!/status; do sleep 0.02; done; echo $!").await;
    for _ in 0..2 {
        fleet.hibernate_and_resume("a").await;
    }
    assert_eq!(fleet.run("a", &format!("cut -d' ' -f3 /proc/{stopped}/stat")).await, "T");
    for process in shells {
        let mut screen = watch(&guest, &process).await;
        press(&guest, &process, "\x03").await;
        screen.until_it_says("$ ").await;
        press(&guest, &process, "echo status$? $(stty size </dev/tty); exit $kept\n").await;
        let (output, last) = screen.rest().await;
        assert_says(&output, "status130 30 90");
        assert_eq!(last["event"]["end"]["exitCode"], 4);
    }
    fleet.finish().await;
}

#[tokio::test]
async fn runc_keeps_an_images_changes_and_what_is_watched_in_it() {
    keeps_an_images_changes("runc").await;
}

#[tokio::test]
#[ignore = "emulation is slow: run `make check-qemu`"]
async fn qemu_keeps_an_images_changes_and_what_is_watched_in_it() {
    keeps_an_images_changes("qemu").await;
}

async fn keeps_an_images_changes(driver: &str) {
    let fleet = Fleet::start(driver, 1, "").await;
    fleet.add_image().await;
    fleet.cluster.http.claim(json!({"id": "a", "template": "busybox"})).await;
    let guest = Guest::of(&fleet.cluster, "a").await;
    fleet.run("a", "mkdir -p watched/deep; echo changed > note").await;
    let files = "stat -c '%n %y %a %u' note watched; cat note; ls /bin/yes";
    guest
        .json(
            "POST /filesystem.Filesystem/Remove",
            &[("authorization", &format!("Basic {}", base64("root:")))],
            r#"{"path": "/bin/yes"}"#,
        )
        .await;
    let before = fleet.run("a", files).await;
    assert_says(&before, "No such file");
    let watcher =
        guest.filesystem("CreateWatcher", json!({"path": "/home/user/watched", "recursive": true})).await;
    fleet.hibernate_and_resume("a").await;
    assert_eq!(fleet.run("a", files).await, before);
    fleet.run("a", "touch watched/deep/new").await;
    assert_says(&guest.filesystem("GetWatcherEvents", watcher).await.to_string(), "deep/new");
    fleet.finish().await;
}

#[tokio::test]
async fn a_dump_that_criu_refuses_leaves_the_sandbox_as_it_was_and_its_files_saved() {
    let fleet = Fleet::start("runc", 1, "").await;
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    let tracer = "import ctypes, os, time\n\
                  if not os.fork(): ctypes.CDLL(None).ptrace(0, 0, 0, 0); open('traced', 'w')\n\
                  time.sleep(1000)";
    let script = format!("python3 -IS -c \"{tracer}\" >&- 2>&- & until [ -e traced ]; do sleep 0.02; done");
    fleet.run("a", &script).await;
    fleet.order("a", "pause", json!({})).await;
    let status = fleet.until_status("a", json!({"saved": "files", "worker": "w1"})).await;
    assert_says(&status.to_string(), "CRIU");
    fleet.order("a", "resume", json!({})).await;
    keeper.check(&fleet.cluster.http).await;
    fleet.finish().await;
}

#[tokio::test]
async fn memory_that_forks_share_is_saved_only_if_a_restore_would_fit_and_its_dump_is_bounded() {
    let fleet = Fleet::start("runc", 1, "").await;
    for (id, children, parent, refusal) in [
        ("family", 5, "time.sleep(1000)", None),
        ("orphans", 5, "os._exit(0)", Some("after a restore")),
        ("crowd", 30, "time.sleep(1000)", Some("in a dump")),
    ] {
        let mut keeper = fleet.keeper(json!({"id": id, "memory_mib": 128})).await;
        let program = format!(
            "import os, time\nheld = b'x' * (40 << 20)\n\
             for _ in range({children}): os.fork() or time.sleep(1000)\nopen('forked', 'w'); {parent}"
        );
        let wait = if id == "orphans" { "wait $!" } else { "until [ -e forked ]; do sleep 0.02; done" };
        fleet.run(id, &format!("python3 -IS -c \"{program}\" >&- 2>&- & {wait}")).await;
        match refusal {
            None => fleet.hibernate_and_resume(id).await,
            Some(words) => {
                fleet.order(id, "pause", json!({})).await;
                assert_says(&fleet.until_status(id, json!({"saved": "files"})).await.to_string(), words);
                fleet.order(id, "resume", json!({})).await;
            }
        }
        keeper.check(&fleet.cluster.http).await;
    }
    fleet.finish().await;
}

#[tokio::test]
async fn a_sandbox_whose_agent_dies_during_its_dump_stays_frozen_and_is_saved_again() {
    let mut fleet = Fleet::start("runc", 1, "").await;
    let mut keeper = fleet.keeper(json!({"id": "a"})).await;
    let log = fleet.folders()[0].join("criu.log");
    fleet.order("a", "pause", json!({})).await;
    until("CRIU has begun", async || log.exists()).await;
    fleet.agent("w1").kill().await;
    fleet.agent("w1").start_again();
    fleet.hibernate_and_resume("a").await;
    keeper.check(&fleet.cluster.http).await;
    fleet.finish().await;
}
