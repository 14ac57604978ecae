//! Volumes, on a folder that all the workers share. The tests need root.

mod clients;
mod files;
mod mounts;

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::PathBuf;

use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::harness::{Cluster, Http, Process, until};

struct Fleet {
    agents: Vec<Process>,
    cluster: Cluster,
}

impl Fleet {
    /// Workers `w1`, `w2` and so on.
    async fn start(drivers: &str, workers: usize) -> Self {
        let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'\nnot_ready_after = '1m'").await;
        let mut fleet = Self { agents: Vec::new(), cluster };
        fs::create_dir(fleet.shared()).unwrap();
        let options = format!("--driver {drivers} --volumes {}", fleet.shared().display());
        let names: Vec<_> = (1..=workers).map(|number| format!("w{number}")).collect();
        fleet.agents = names.iter().map(|name| fleet.start_agent(name, &options)).collect();
        for name in &names {
            fleet.until_ready(name).await;
        }
        fleet
    }

    fn start_agent(&self, name: &str, options: &str) -> Process {
        self.cluster.start_agent(
            name,
            &format!("--cpu-millis 16000 --memory-mib 16000 --label name={name} {options}"),
        )
    }

    async fn until_ready(&self, worker: &str) {
        self.cluster.http.until(&format!("workers/{worker}"), json!({"status": {"ready": true}})).await;
    }

    fn shared(&self) -> PathBuf {
        self.cluster.home.path().join("shared")
    }

    /// Gives the folder that sandboxes mount, which exists from the volume's first use.
    async fn create(&self, name: &str, size_mib: u32) -> PathBuf {
        let (status, volume) =
            self.cluster.http.post("volumes", json!({"name": name, "size_mib": size_mib})).await;
        assert_eq!(status, 201, "{volume}");
        self.shared().join(volume["uid"].as_str().unwrap()).join("files")
    }

    /// A root folder with all of BusyBox's commands.
    fn busybox_root(&self) -> PathBuf {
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
        root
    }

    async fn finish(&self) {
        self.cluster.http.delete("sandboxes?pool=default").await;
        let agents = (1..=self.agents.len()).map(|number| self.cluster.agent_folder(&format!("w{number}")));
        let agents: Vec<_> = agents.collect();
        let is_clean = |agent: &PathBuf| crate::harness::sandbox_folders(agent).is_empty();
        until("no sandbox is left", async || agents.iter().all(is_clean)).await;
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(self.shared().to_str().unwrap()), "{mounts}");
        self.cluster.check_log().await;
    }
}

/// What the script prints, on both outputs.
async fn run(http: &Http, sandbox: &str, script: &str) -> String {
    http.shell(sandbox, &format!("exec 2>&1; {script}")).await["stdout"].as_str().unwrap().trim().to_owned()
}

/// A sandbox that runs.
async fn start(http: &Http, claim: Value) -> Value {
    let sandbox = http.claim(claim).await;
    assert_eq!(sandbox["status"]["state"], "running", "{sandbox}");
    sandbox
}

async fn read(http: &Http, volume: &str, path: &str) -> (u16, Bytes) {
    let answer = http.send("GET", &format!("volumes/{volume}/files?path={path}"), &[], "").await.unwrap();
    (answer.status().as_u16(), answer.into_body().collect().await.unwrap().to_bytes())
}

async fn write(http: &Http, volume: &str, path: &str, bytes: impl Into<Bytes>) -> (u16, Value) {
    http.raw("PUT", &format!("volumes/{volume}/files?path={path}"), bytes).await
}
