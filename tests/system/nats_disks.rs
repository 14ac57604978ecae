//! NATS nodes from `sandfleet init` whose disks fill up, under a supervisor that only starts again what has exited.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::harness::{
    Home, Process, eventually, in_clean_environment, json_of, outcome, private_host, shell, until,
};

const DISK_BYTES: usize = 48 << 20;

/// A small file system, which is mounted only where its holder runs.
struct Disk {
    path: PathBuf,
    _holder: Process,
}

impl Disk {
    async fn new(home: &Home, number: usize) -> Self {
        let place = home.path().join(format!("disk{number}"));
        fs::create_dir(&place).unwrap();
        let mut command = in_clean_environment("bwrap", home.path());
        command.args([
            "--dev-bind",
            "/",
            "/",
            "--die-with-parent",
            "--size",
            &DISK_BYTES.to_string(),
            "--tmpfs",
        ]);
        command.arg(&place).args(["sh", "-c", "echo $$ holds it; exec sleep infinity"]);
        let holder = Process::start(command, place.with_extension("log"));
        let pid =
            eventually("it is mounted", async || Some(holder.log().split_once(" holds")?.0.to_owned())).await;
        Self { path: format!("/proc/{pid}/root{}", place.display()).into(), _holder: holder }
    }

    fn fill(&self) {
        assert!(fs::write(self.path.join("filler"), vec![1; DISK_BYTES]).is_err());
    }

    fn make_room(&self) {
        fs::remove_file(self.path.join("filler")).unwrap();
    }
}

struct Region {
    nodes: Vec<Process>,
    server: Process,
    disks: Vec<Disk>,
    /// The workers whose creation was acknowledged.
    written: Vec<String>,
    home: Home,
}

impl Region {
    async fn start(count: usize) -> Self {
        let (home, hosts) = (Home::new(), (0..count).map(|_| private_host()).collect::<Vec<_>>());
        let init = format!("sandfleet init c --node {} --server {}", hosts.join(","), hosts[0]);
        let folders = json_of(&mut shell(home.path(), &init)).await["folders"].clone();
        let start = |number: usize| shell(home.path(), &format!("exec {}/start", folders[number]));
        let (mut nodes, mut disks) = (Vec::new(), Vec::new());
        for number in 0..count {
            let (disk, mut command) = (Disk::new(&home, number).await, start(number));
            command.env("SANDFLEET_NATS_DATA", &disk.path);
            nodes.push(Process::start(command, home.path().join(format!("n{number}.log"))));
            disks.push(disk);
        }
        let server = Process::start(start(count), home.path().join("server.log"));
        let mut region = Self { nodes, server, disks, written: Vec::new(), home };
        region.until_it_is_whole().await;
        region
    }

    /// None if the command fails.
    async fn ask(&self, words: &str) -> Option<Value> {
        let script = format!(". c/admin.env; exec sandfleet --json {words}");
        let (code, stdout, _) = outcome(&mut shell(self.home.path(), &script)).await;
        (code == 0).then(|| serde_json::from_str(&stdout).unwrap())
    }

    /// Large enough to need a new page of each node's disk.
    fn creation(id: &str) -> String {
        let labels =
            (0..16).map(|key| format!(" --label k{key}={}", hex::encode(rand::random::<[u8; 100]>())));
        format!("worker create {id}{}", labels.collect::<String>())
    }

    async fn write(&mut self) -> bool {
        let id = format!("w{}", rand::random::<u64>());
        let is_stored = self.ask(&Self::creation(&id)).await.is_some();
        self.written.extend(is_stored.then_some(id));
        is_stored
    }

    async fn until_it_is_whole(&mut self) {
        until("it takes a write, and every node is healthy", async || {
            self.nodes.iter_mut().for_each(Process::start_again_if_it_has_exited);
            self.ask("operator autopilot health").await.is_some() && self.write().await
        })
        .await;
    }

    /// Writes until one of the first `count` nodes has failed to.
    async fn fill(&mut self, count: usize) {
        let failures = |nodes: &[Process]| -> usize {
            nodes[..count].iter().map(|node| node.log().matches("could not write to").count()).sum()
        };
        let before = failures(&self.nodes);
        self.disks[..count].iter().for_each(Disk::fill);
        until("a write fails", async || {
            self.write().await;
            failures(&self.nodes) > before
        })
        .await;
    }

    /// A new server knows only what NATS has.
    async fn assert_nothing_is_lost(&mut self) {
        self.server.kill().await;
        self.server.start_again();
        let listed = eventually("a server answers", async || self.ask("worker list").await).await.to_string();
        assert!(self.written.iter().all(|id| listed.contains(id)), "{:?} in {listed}", self.written);
    }
}

#[tokio::test]
async fn a_lone_node_takes_writes_again_by_itself_once_its_disk_has_room() {
    let mut region = Region::start(1).await;
    region.fill(1).await;
    region.disks[0].make_room();
    region.until_it_is_whole().await;
    region.assert_nothing_is_lost().await;
}

#[tokio::test]
async fn nodes_that_are_restarted_on_full_disks_lose_nothing_and_spread_no_loss() {
    let mut region = Region::start(3).await;
    region.fill(3).await;
    region.nodes[0].kill().await;
    region.nodes[0].start_again();
    assert_eq!(region.nodes[0].exit_code().await, Some(1));
    region.nodes[0].until_it_says("less than 8 MiB free: make room").await;
    region.disks.iter().for_each(Disk::make_room);
    region.until_it_is_whole().await;

    // The node that was restarted on its full disk is now one of only two that have the log.
    region.nodes[1].kill().await;
    until("two nodes take a write", async || region.write().await).await;
    region.assert_nothing_is_lost().await;
}
