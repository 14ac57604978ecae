//! Sandboxes that outlive their workers. The tests of runc and runsc need root.

mod api;
mod copies;
mod faults;
mod hibernation;
mod network;
mod precopy;
mod qemu;
mod runsc;
mod runtimes;
mod storage;
mod streams;
mod transfers;

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Http, Process, cgroups_of, guest_pid, is_alive, json_of, sandbox_folders, signal, until,
};

/// It draws a secret, which it writes nowhere until a signal asks for it, and counts those signals. It uses no CPU.
const KEEPER: &str = "
secret=$(head -c 16 /dev/urandom | od -An -tx1 | tr -d ' \\n'); asked=0
trap 'asked=$((asked + 1)); echo $secret $asked > told' USR1
sleep 1000000 & echo $$ > pid
while :; do wait; done";
const ASK: &str = "until [ -s pid ]; do sleep 0.02; done; kill -USR1 $(cat pid)
until [ -s told ]; do sleep 0.02; done; cat told; rm told";

/// Workers `w1`, `w2` and so on, all with one driver.
struct Fleet {
    agents: Vec<Process>,
    cluster: Cluster,
}

/// A sandbox whose main process has a secret only in its memory.
#[derive(Clone)]
struct Keeper {
    id: String,
    uid: String,
    secret: String,
    /// How often it has been asked. An older copy of its memory would give a lower count.
    asked: u32,
}

impl Fleet {
    async fn start(driver: &str, workers: usize, config: &str) -> Self {
        Self::start_with(&format!("--driver {driver}"), workers, config).await
    }

    /// `options` are those of each agent. Settings of `[heartbeats]` may come first in `config`.
    async fn start_with(options: &str, workers: usize, config: &str) -> Self {
        let cluster = Cluster::start(&format!("[heartbeats]\ninterval = '200ms'\n{config}")).await;
        let options = format!("--cpu-millis 16000 --memory-mib 16000 {options}");
        let names: Vec<_> = (1..=workers).map(|number| format!("w{number}")).collect();
        let agents: Vec<_> = names.iter().map(|name| cluster.start_agent(name, &options)).collect();
        for name in &names {
            cluster.http.until(&format!("workers/{name}"), json!({"status": {"ready": true}})).await;
        }
        Self { agents, cluster }
    }

    fn agent(&mut self, worker: &str) -> &mut Process {
        &mut self.agents[worker[1..].parse::<usize>().unwrap() - 1]
    }

    /// Adds the template `busybox`, whose image has all of that program's commands.
    async fn add_image(&self) {
        let root = self.cluster.home.path().join("busybox");
        for folder in ["bin", "etc", "home/user"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        chown(root.join("home/user"), Some(1000), Some(1000)).unwrap();
        fs::write(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n")
            .unwrap();
        let busybox = which::which("busybox").expect("install busybox-static");
        fs::copy(&busybox, root.join("bin/busybox")).unwrap();
        let commands = std::process::Command::new(busybox).arg("--list").output().unwrap().stdout;
        for command in String::from_utf8(commands).unwrap().lines().filter(|&name| name != "busybox") {
            symlink("busybox", root.join("bin").join(command)).unwrap();
        }
        json_of(self.cluster.cli("template add busybox --disk-mib 192 --image").arg(root)).await;
    }

    /// `claim` must have an `id`.
    async fn keeper(&self, mut claim: Value) -> Keeper {
        claim["command"] = json!(["sh", "-c", KEEPER]);
        let sandbox = self.cluster.http.claim(claim).await;
        let [id, uid] = ["id", "uid"].map(|field| sandbox[field].as_str().unwrap().to_owned());
        let told = ask(&self.cluster.http, &id).await;
        let secret = told.strip_suffix(" 1").unwrap().to_owned();
        assert_eq!(secret.len(), 32);
        Keeper { id, uid, secret, asked: 1 }
    }

    /// Posts to a route of the sandbox, such as `pause?wait=saved`, which must succeed. Gives the status.
    async fn order(&self, id: &str, route: &str, body: Value) -> Value {
        let joint = if route.contains('?') { '&' } else { '?' };
        let (code, sandbox) =
            self.cluster.http.post(&format!("sandboxes/{id}/{route}{joint}timeout=50s"), body).await;
        assert_eq!(code, 200, "{route}: {sandbox}");
        sandbox["status"].clone()
    }

    async fn until_status(&self, id: &str, status: Value) -> Value {
        self.cluster.http.until(&format!("sandboxes/{id}"), json!({"status": status})).await["status"].clone()
    }

    async fn worker_of(&self, id: &str) -> String {
        let (_, sandbox) = self.cluster.http.get(&format!("sandboxes/{id}")).await;
        sandbox["status"]["worker"].as_str().unwrap_or_else(|| panic!("{sandbox}")).to_owned()
    }

    /// What the script prints, on both outputs.
    async fn run(&self, id: &str, script: &str) -> String {
        let result = self.cluster.http.shell(id, &format!("exec 2>&1; {script}")).await;
        result["stdout"].as_str().unwrap().trim().to_owned()
    }

    /// Sends the report that the agent of `w1` would have sent just before a call came.
    async fn report_idle(&self, id: &str) {
        let http = &self.cluster.http;
        self.order(id, "renew", json!({})).await;
        let renewed = http.history("type=SandboxRenewed").await.pop().unwrap();
        let worker = http.get("workers/w1").await.1;
        let report = json!({"id": id, "uid": renewed["uid"], "version": renewed["version"], "state": "running",
                            "is_idle": true});
        let reports =
            json!({"instance": worker["status"]["instance"], "epoch": worker["epoch"], "reports": [report]});
        let bus = self.cluster.bus().await;
        bus.nats.publish(bus.subjects.reports("w1"), reports.to_string().into()).await.unwrap();
        bus.nats.flush().await.unwrap();
    }

    fn folders(&self) -> Vec<PathBuf> {
        let agents = (1..=self.agents.len()).map(|number| self.cluster.agent_folder(&format!("w{number}")));
        agents.flat_map(|agent| sandbox_folders(&agent)).collect()
    }

    /// Waits until just so many workers have a copy of the sandbox.
    async fn until_copies(&self, uid: &str, count: usize) {
        let copies = || self.folders().iter().filter(|folder| folder.ends_with(uid)).count();
        until(&format!("{count} workers have {uid}"), async || copies() == count).await;
    }

    /// Kills the agent and its sandboxes, as a power cut would.
    async fn cut_power(&mut self, worker: &str) {
        self.agent(worker).kill().await;
        for folder in sandbox_folders(&self.cluster.agent_folder(worker)) {
            let guest = guest_pid(&folder);
            signal(guest, Signal::KILL);
            for cgroup in cgroups_of(&folder) {
                // Under v1 what is frozen cannot die.
                let _ = fs::write(cgroup.join("freezer.state"), "THAWED");
            }
            until("the guest is gone", async || !is_alive(guest)).await;
        }
    }

    /// Releases every sandbox, finds that the workers keep nothing of them in the clear, and checks the log.
    async fn finish(&self) {
        self.cluster.http.delete("sandboxes?pool=default").await;
        until("no sandbox folder is left", async || self.folders().is_empty()).await;
        let mut find = std::process::Command::new("find");
        find.arg(self.cluster.home.path().join("agents")).args([
            "-name",
            "files.tar",
            "-o",
            "-name",
            "memory",
        ]);
        until("no scratch file is left", async || find.output().unwrap().stdout.is_empty()).await;
        self.cluster.check_log().await;
    }
}

/// The secret of a keeper or of its copy, a space, and how often it has been asked.
async fn ask(http: &Http, id: &str) -> String {
    let result = http.shell(id, ASK).await;
    result["stdout"].as_str().unwrap().trim().to_owned()
}

impl Keeper {
    /// Fails unless the sandbox has the very memory that it had when it was last asked.
    async fn check(&mut self, http: &Http) {
        self.asked += 1;
        assert_eq!(ask(http, &self.id).await, format!("{} {}", self.secret, self.asked), "in {}", self.id);
    }
}
