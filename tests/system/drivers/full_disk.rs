//! A worker whose data folder is on a small file system, which sandboxes and other programs fill.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::json;

use super::Bench;
use crate::harness::{Cluster, assert_has, assert_says, cgroups_of, until};

/// The guest's program, as a debug build has it, takes a quarter of this.
const HOST_MIB: u64 = 704;
const MEMORY_MIB: u64 = 128;
/// `write NAME COUNT KIB` prints how many files it wrote, and `check` how many read back as they were written.
const FILES: &str = "
import errno, sys
verb, name, count, kib = sys.argv[1:3] + list(map(int, sys.argv[3:]))
done = 0
for number in range(count):
    content = b'%015d\\n' % number * 64 * kib
    try:
        with open(f'{name}-{number}', verb == 'write' and 'wb' or 'rb') as file:
            is_done = file.write(content) > 0 if verb == 'write' else file.read() == content
        done += is_done
    except OSError as error:
        if verb == 'write':
            assert error.errno == errno.ENOSPC, error
            break
print(done)
";

fn shell(script: &str, folder: &Path) {
    assert!(
        Command::new("sh").args(["-ec", script]).current_dir(folder).status().unwrap().success(),
        "{script}"
    );
}

/// The file system is mounted only for this thread, and for the processes that it starts.
#[expect(unsafe_code, reason = "there is no safe unshare")]
fn on_a_small_disk(driver: &'static str, test: impl AsyncFnOnce(Bench) + Send) {
    let home = tempfile::tempdir().unwrap();
    let run = || {
        // SAFETY: only `FILES` would be unsound.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("run as root to test a full disk");
        let make = format!("truncate -s {HOST_MIB}M image; mkfs.ext4 -q -m 0 image; mkdir data");
        shell(&format!("mount --make-rprivate /; {make}; mount -o loop image data"), home.path());
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let cluster = Cluster::start("[heartbeats]\ninterval = '100ms'\nnot_ready_after = '1m'").await;
            fs::create_dir(cluster.home.path().join("agents")).unwrap();
            symlink(home.path().join("data"), cluster.agent_folder("w1")).unwrap();
            test(Bench { driver, agent: cluster.worker_with(driver).await, cluster }).await;
        });
    };
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

impl Bench {
    async fn claim_small(&self, id: &str) -> PathBuf {
        self.claim_as_is(json!({"id": id, "memory_mib": MEMORY_MIB, "cpu_millis": 2000})).await
    }

    async fn files(&self, sandbox: &str, words: &str) -> u64 {
        let command: Vec<_> = ["python3", "-IS", "-c", FILES].into_iter().chain(words.split(' ')).collect();
        let result =
            self.cluster.http.post(&format!("sandboxes/{sandbox}/exec"), json!({"command": command})).await.1;
        result["stdout"]
            .as_str()
            .and_then(|count| count.trim().parse().ok())
            .unwrap_or_else(|| panic!("{result}"))
    }

    /// Writes files of 1 MiB until the worker has no more to give. Gives their number under each name.
    async fn fill(&self, sandbox: &str) -> Vec<u64> {
        let mut counts = Vec::new();
        until("the worker's disk is full", async || {
            counts.push(self.files(sandbox, &format!("write fill{} 100000 1024", counts.len())).await);
            let status = self.cluster.http.get(&format!("sandboxes/{sandbox}")).await.1;
            let message = status["status"]["message"].to_string();
            counts.last() == Some(&0) && message.contains("its worker's disk is full")
        })
        .await;
        counts
    }

    async fn assert_fill_reads_back(&self, sandbox: &str, counts: &[u64]) {
        for (round, count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            assert_eq!(self.files(sandbox, &format!("check fill{round} {count} 1024")).await, *count);
        }
    }

    fn host_free_mib(&self) -> u64 {
        let disk = rustix::fs::statvfs(self.cluster.agent_folder("w1")).unwrap();
        (disk.f_bavail * disk.f_frsize) >> 20
    }

    /// As another program on the worker would, to the last block.
    fn fill_the_host(&self) {
        let script = "sync -f .; for size in 1M 1k; do dd if=/dev/zero bs=$size >>filler 2>/dev/null || sync -f .; done";
        // A running agent takes back what disks have borrowed, which frees some again.
        let is_full = (0..100).any(|_| {
            shell(script, &self.cluster.agent_folder("w1"));
            self.host_free_mib() == 0
        });
        assert!(is_full, "{} MiB stay free", self.host_free_mib());
    }

    async fn restart_agent(&mut self) {
        let starts = |bench: &Self| bench.agent.log().matches("connected as").count();
        let before = starts(self);
        self.agent.start_again();
        until("the agent has started again", async || starts(self) > before).await;
        let http = &self.cluster.http;
        for sandbox in http.list("sandboxes?state=running").await {
            let usage = format!("sandboxes/{}/usage", sandbox["id"].as_str().unwrap());
            until("the agent answers", async || http.get(&usage).await.0 == 200).await;
        }
    }
}

/// What was written must then come from the disk.
fn drop_cached_files(sandbox: &Path) {
    let device = fs::read_to_string(sandbox.join("device")).unwrap();
    let view = tempfile::tempdir().unwrap();
    shell(&format!("mount {device} .; sync -f \"$PWD\" || true; umount \"$PWD\""), view.path());
    for cgroup in cgroups_of(sandbox) {
        for file in ["memory.force_empty", "memory.reclaim"].map(|name| cgroup.join(name)) {
            // It fails once only what cannot be dropped is left.
            let _ = File::options().write(true).open(&file).and_then(|_| fs::write(&file, "1G"));
        }
    }
}

async fn nothing_that_was_written_is_lost(mut bench: Bench) {
    let (http, data) = (bench.cluster.http.clone(), bench.cluster.agent_folder("w1"));
    let folders = [bench.claim_small("neighbour").await, bench.claim_small("hog").await];
    assert!(bench.host_free_mib() > HOST_MIB / 3, "idle sandboxes leave most of the disk free");
    let filled = bench.fill("hog").await;
    assert!(filled.iter().sum::<u64>() > HOST_MIB / 2, "one sandbox can use most of the disk: {filled:?}");
    assert!(bench.host_free_mib() >= 16, "the agent has its reserve");
    assert_eq!(bench.files("neighbour", "write early 200 16").await, 200);

    http.until("workers/w1", json!({"status": {"capacity": {"slots": 2}}})).await;
    let waiting = http.post("sandboxes?wait=none", json!({"id": "late", "memory_mib": MEMORY_MIB})).await.1;
    assert_has(&waiting, json!({"status": {"state": "pending"}}));

    bench.agent.kill().await;
    fs::remove_file(data.join("ballast")).unwrap();
    bench.fill_the_host();
    bench.restart_agent().await;
    assert_says(&bench.agent.log(), "adopted=2");
    assert_eq!(bench.files("neighbour", "write later 200 16").await, 200);
    folders.iter().for_each(|folder| drop_cached_files(folder));
    for name in ["early", "later"] {
        assert_eq!(bench.files("neighbour", &format!("check {name} 200 16")).await, 200);
    }
    bench.assert_fill_reads_back("hog", &filled).await;

    // Files that a sandbox deletes make room for others.
    assert_has(&http.get("sandboxes/late").await.1, json!({"status": {"state": "pending"}}));
    bench.run("hog", "rm fill*").await;
    http.until("sandboxes/late", json!({"status": {"state": "running"}})).await;
    assert!(!bench.agent.log().contains("failed to start"), "{}", bench.agent.log());
    bench.release_all_and_find_nothing_left().await;
}

#[test]
fn runc_loses_no_write_and_takes_no_claim_that_it_has_no_room_for() {
    on_a_small_disk("runc", nothing_that_was_written_is_lost);
}

#[test]
fn runsc_loses_no_write_and_takes_no_claim_that_it_has_no_room_for() {
    on_a_small_disk("runsc", nothing_that_was_written_is_lost);
}

#[test]
fn a_sparse_disk_of_an_earlier_release_is_made_safe_when_it_is_adopted() {
    on_a_small_disk("runc", async |mut bench| {
        let folder = bench.claim_small("old").await;
        assert_eq!(bench.files("old", "write before 200 16").await, 200);
        bench.agent.kill().await;
        // Such a disk has no balloon, and its free blocks are holes.
        let script =
            "mkdir view; mount $(cat device) view; rm view/balloon; fstrim view; umount view; rmdir view";
        shell(script, &folder);
        bench.restart_agent().await;

        bench.fill_the_host();
        let filled = bench.fill("old").await;
        assert!(filled[0] > 0);
        drop_cached_files(&folder);
        bench.assert_fill_reads_back("old", &filled).await;
        assert_eq!(bench.files("old", "check before 200 16").await, 200);
        bench.release_all_and_find_nothing_left().await;
    });
}

#[test]
fn a_full_disk_loses_no_output_or_exit_code_and_the_agent_starts_on_it() {
    on_a_small_disk("bubblewrap", async |mut bench| {
        let (http, data) = (bench.cluster.http.clone(), bench.cluster.agent_folder("w1"));
        let script = "until [ -e go ]; do sleep 0.02; done; seq 10000; exit 7";
        bench.claim_as_is(json!({"id": "a", "command": ["sh", "-c", script]})).await;
        bench.fill_the_host();
        http.raw("PUT", "sandboxes/a/files?path=go", "").await;
        http.until("sandboxes/a", json!({"status": {"reason": "exited", "exit_code": 7}})).await;
        let lines: String = (1..=10_000).map(|number| format!("{number}\n")).collect();
        assert!(http.get("sandboxes/a/logs").await.1["output"] == lines);

        // With no sandbox left it must also store a new epoch.
        bench.cluster.until_worker_is_clean().await;
        bench.agent.kill().await;
        fs::remove_file(data.join("ballast")).unwrap();
        bench.fill_the_host();
        bench.restart_agent().await;
        http.until("workers/w1", json!({"epoch": 2, "status": {"capacity": {"slots": 0}}})).await;
        fs::remove_file(data.join("filler")).unwrap();
        bench.claim_as_is(json!({"id": "b"})).await;
        bench.release_all_and_find_nothing_left().await;
    });
}
