//! What a sandbox finds in a virtual machine: a root that is root, and files that are served from outside.

use std::fs;

use serde_json::{Value, json};

use super::{Bench, static_root};
use crate::guest::client::{Guest, base64};
use crate::harness::{Cluster, assert_has, assert_says, guest_pid, is_alive, json_of, until};

const FILES: &str = include_str!("machine_files.py");
/// The container's root is an overlay, whose folders are ordinary ones of the sandbox's.
const CONTAINER: &str = "set -e; mkdir /c; cd /c; mkdir -p lower/bin lower/old upper work rootfs
cp $(command -v busybox) lower/bin/sh; touch lower/gone lower/old/file
mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work rootfs
mv /tmp/config.json .; runc run one
busybox stat -c %F upper/gone; ls -A rootfs/old
ip link add bridge type bridge; ip link add near master bridge type veth peer name far; ls /sys/class/net/bridge/brif";
const IN_CONTAINER: &str =
    "rm -r /gone /old; mkdir /old; echo $$ $(hostname) $(cat /sys/fs/cgroup/memory.max)";

impl Bench {
    async fn run_as_root(&self, sandbox: &str, script: &str) -> String {
        let (guest, root) = (Guest::of(&self.cluster, sandbox).await, format!("Basic {}", base64("root:")));
        let start = json!({"process": {"cmd": "sh", "args": ["-c", format!("exec 2>&1; {script}")]}});
        guest.follow("Start", &[("authorization", &root)], start).await.1.rest().await.0.trim().to_owned()
    }

    async fn order(&self, route: &str, body: Value) -> Value {
        let (status, sandbox) = self.cluster.http.post(&format!("sandboxes/{route}"), body).await;
        assert_eq!(status, 200, "{route}: {sandbox}");
        sandbox
    }
}

#[tokio::test]
async fn root_runs_containers_and_defeats_no_limit_and_busy_files_outlast_a_restore() {
    let cluster = Cluster::start("[heartbeats]\nnot_ready_after = '1m'\n[leases]\nmax_outage = '1s'").await;
    let shared = cluster.home.path().join("shared");
    fs::create_dir(&shared).unwrap();
    let agent = cluster.worker_with(&format!("qemu --volumes {}", shared.display())).await;
    let mut bench = Bench { driver: "qemu", agent, cluster };
    for name in ["data", "fixed"] {
        assert_eq!(bench.cluster.http.post("volumes", json!({"name": name})).await.0, 201);
    }
    a_build_keeps_what_root_has_made(&bench).await;
    busy_files_outlast_a_restore(&bench).await;
    let volumes = json!([{"name": "fixed", "path": "/fixed", "read_only": true}]);
    let folder = bench.claim_as_is(json!({"id": "a", "cpu_max_millis": 1000, "volumes": volumes})).await;
    let command = ["python3", "-IS", "-c", FILES, "calls"];
    let (_, result) = bench.cluster.http.post("sandboxes/a/exec", json!({"command": command})).await;
    assert_has(&result, json!({"stdout": "done\n", "stderr": ""}));
    root_runs_a_container(&bench).await;
    root_changes_nothing_of_the_workers(&bench).await;

    // With no agent, and after all that root can do to its guest, the lease still ends.
    let deeds =
        "umount -l /dev/.sandfleet; date -s 2001-01-01 >/dev/null; (sleep 1; kill -STOP 1) >&- 2>&- &";
    assert_eq!(bench.run_as_root("a", deeds).await, "");
    let qemu = guest_pid(&folder);
    bench.order("a/renew?timeout=60s", json!({"ttl_seconds": 2})).await;
    bench.agent.kill().await;
    until("its machine has ended", async || !is_alive(qemu)).await;
    bench.agent.start_again();
    bench.cluster.http.until("sandboxes/a", json!({"status": {"reason": "expired"}})).await;
    bench.release_all_and_find_nothing_left().await;
}

async fn a_build_keeps_what_root_has_made(bench: &Bench) {
    let (home, http) = (bench.cluster.home.path(), &bench.cluster.http);
    json_of(bench.cluster.cli("template add static --disk-mib 64 --image").arg(static_root(home))).await;
    let context = home.join("context");
    fs::create_dir(&context).unwrap();
    let step = "rm /etc/motd && mknod /zero c 1 5 && mount -t tmpfs none /root && echo built > /note";
    fs::write(context.join("Dockerfile"), format!("FROM static\nUSER root\nRUN {step}\n")).unwrap();
    json_of(bench.cluster.cli("template build built --network none --cpu-max-millis 1000").arg(context))
        .await;

    bench.claim_as_is(json!({"id": "built", "template": "built"})).await;
    let found = bench.run("built", "cat /note; stat -c '%F %t %T' /zero; ls /etc/motd").await;
    assert!(
        found.starts_with("built\ncharacter special file 1 5\n") && found.contains("No such file"),
        "{found}"
    );
    bench.run_as_root("built", "(sleep 0.5; exec poweroff -f) >&- 2>&- &").await;
    let ended = http.until("sandboxes/built", json!({"status": {"state": "ended"}})).await;
    assert_says(&ended["status"]["message"].to_string(), "shut down from inside");
}

/// It is saved with a request of its own under way.
async fn busy_files_outlast_a_restore(bench: &Bench) {
    let (http, command) = (&bench.cluster.http, ["python3", "-IS", "-c", FILES, "hold", "/tmp", "/data"]);
    let volumes = json!([{"name": "data", "path": "/data"}]);
    bench
        .claim_as_is(json!({"id": "busy", "cpu_max_millis": 1000, "command": command, "volumes": volumes}))
        .await;
    let size = async || http.get("volumes/data/stat?path=log").await.1["bytes"].as_u64().unwrap_or(0);
    for is_last in [false, false, true] {
        let before = size().await;
        until("it writes", async || {
            assert_has(&http.get("sandboxes/busy/logs").await.1, json!({"output": ""}));
            size().await > before
        })
        .await;
        if !is_last {
            let hibernated = bench.order("busy/pause?wait=hibernated&timeout=60s", json!({})).await;
            assert_has(&hibernated, json!({"status": {"saved": "memory"}}));
            bench.order("busy/resume?timeout=60s", json!({})).await;
        }
    }
    http.raw("PUT", "sandboxes/busy/files?path=stop", "").await;
    http.until("sandboxes/busy", json!({"status": {"state": "ended"}})).await;
    assert_has(&http.get("sandboxes/busy/logs").await.1, json!({"output": "done\n"}));
}

async fn root_runs_a_container(bench: &Bench) {
    let mount = |kind, path| json!({"type": kind, "source": kind, "destination": path});
    let namespaces = ["pid", "mount", "network", "uts", "ipc", "cgroup"].map(|kind| json!({"type": kind}));
    let config = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "hostname": "inner",
        "process": {"args": ["/bin/sh", "-c", IN_CONTAINER], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "mounts": [mount("proc", "/proc"), mount("tmpfs", "/dev"), mount("sysfs", "/sys"), mount("cgroup", "/sys/fs/cgroup")],
        "linux": {"namespaces": namespaces, "resources": {"memory": {"limit": 64 << 20}}},
    });
    bench.cluster.http.raw("PUT", "sandboxes/a/files?path=/tmp/config.json", config.to_string()).await;
    assert_eq!(bench.run_as_root("a", CONTAINER).await, "1 inner 67108864\ncharacter special file\nnear");
}

async fn root_changes_nothing_of_the_workers(bench: &Bench) {
    let deeds = "for path in /fixed /dev/.sandfleet; do busybox mount -o remount,bind,rw $path; done
                 touch /fixed/new /dev/.sandfleet/new /usr/new
                 echo max > /sys/fs/cgroup/memory.max || echo refused";
    let said = bench.run_as_root("a", deeds).await;
    assert!(said.matches("Read-only file system").count() == 3 && said.ends_with("refused"), "{said}");
}
