//! An agent in what an engine makes of a privileged container: it is process 1, its `/dev` is a bare copy, and it sees
//! only its own part of the cgroups. These tests need root. `make check-containers` uses a real engine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;

use crate::drivers::static_root;
use crate::harness::{
    Cluster, Process, SANDFLEET, assert_says, cgroups_of, in_clean_environment, json_of, sandbox_folders,
    signal, until,
};
use crate::network::world::{PORT, PUBLIC, on_stand_in_host};

const BARE_DEV: &str =
    "mount -t tmpfs -o mode=755 dev /dev; mkdir /dev/pts /dev/shm; ln -s /proc/self/fd /dev/fd
    mount -t devpts -o newinstance,ptmxmode=666 pts /dev/pts; ln -s pts/ptmx /dev/ptmx
    for node in 'null c 1 3' 'zero c 1 5' 'full c 1 7' 'random c 1 8' 'urandom c 1 9' 'tty c 5 0'; do
        mknod -m 666 /dev/$node
    done";

/// For each hierarchy, where it is mounted and the container's group in it.
struct Groups(Vec<(PathBuf, PathBuf)>);

impl Groups {
    fn create() -> Self {
        let (top, name) = (Path::new("/sys/fs/cgroup"), format!("container-{:x}", rand::random::<u64>()));
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let is_used = |name: &str| ["cpu", "cpuacct", "freezer", "memory", "pids"].contains(&name);
        let lines = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let mut groups: Vec<_> = lines
            .filter(|(names, _)| names.split(',').any(is_used))
            .map(|(names, own)| (top.join(names), top.join(names).join(own).join(&name)))
            .collect();
        if groups.is_empty() {
            groups.push((top.to_owned(), top.join(name)));
        }
        groups.iter().for_each(|(_, group)| fs::create_dir(group).unwrap());
        Self(groups)
    }

    fn script(&self) -> String {
        let enter = |(mount, group): &(PathBuf, PathBuf)| {
            format!("echo $$ >{group:?}/cgroup.procs; mount --bind {group:?} {mount:?}\n")
        };
        self.0.iter().map(enter).collect()
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        let mut find = std::process::Command::new("find");
        find.args(self.0.iter().map(|(_, group)| group)).args(["-depth", "-type", "d", "-delete"]);
        let _ = find.status();
    }
}

fn in_container(cluster: &Cluster, groups: &Groups) -> Command {
    let mut command = in_clean_environment("unshare", cluster.home.path());
    command.args(["--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-ec"]);
    command.arg(format!("{}{BARE_DEV}\numask 077; exec \"$0\" \"$@\"", groups.script())).arg(SANDFLEET);
    command.args(["agent", "--id", "w1", "--driver", "runc,bubblewrap", "--cpu-millis", "16000", "--data"]);
    command.arg(cluster.agent_folder("w1")).env("SANDFLEET_NATS", cluster.nats_url());
    command
}

fn children_of(pid: u32) -> Vec<u32> {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

#[test]
fn an_agent_in_a_container_makes_its_devices_finds_its_cgroups_reaps_and_stops() {
    on_stand_in_host(async || {
        let (cluster, groups) = (Cluster::start("").await, Groups::create());
        let http = &cluster.http;
        let mut container =
            Process::start(in_container(&cluster, &groups), cluster.home.path().join("agent.log"));
        container.until_it_says("connected as").await;
        http.until("workers/w1", json!({"status": {"ready": true}})).await;
        let first = children_of(container.pid())[0];

        let image = static_root(cluster.home.path());
        symlink("sh", image.join("bin/nc")).unwrap();
        json_of(cluster.cli("template add static --disk-mib 64 --image").arg(image)).await;
        let claim = |id| json!({"id": id, "template": "static", "network": "outbound", "memory_mib": 96});
        http.claim(claim("a")).await;
        let script = format!("cat /etc/motd; echo echoed | nc {PUBLIC} {PORT} | head -1");
        let result = http.shell("a", &script).await;
        assert_eq!(result["stdout"], "from the image\nechoed\n", "{result}");

        // Its groups are right beneath the container's, which is all that the container sees.
        let own = cgroups_of(&sandbox_folders(&cluster.agent_folder("w1"))[0]);
        assert!(!own.is_empty());
        for group in own {
            let parent = group.parent().unwrap().canonicalize().unwrap();
            assert!(groups.0.iter().any(|(mount, _)| *mount == parent), "{group:?}");
        }

        // runc leaves each guest to process 1.
        assert!(children_of(first).len() > 1);
        http.delete("sandboxes/a").await;
        until("only the agent is left", async || children_of(first).len() == 1).await;

        // Under cgroup v1 a frozen sandbox would keep the container from ending.
        http.claim(claim("b")).await;
        assert_eq!(http.post("sandboxes/b/pause", json!({})).await.0, 200);
        signal(first, Signal::TERM);
        assert_eq!(container.exit_code().await, Some(0));

        container.start_again();
        until("it is back", async || container.log().matches("connected as").count() == 2).await;
        http.claim(claim("c")).await;
        assert_says(http.shell("c", "cat /etc/motd").await["stdout"].as_str().unwrap(), "from the image");

        // The container ends as its agent did. Process 1's first child is that.
        let first = children_of(container.pid())[0];
        signal(children_of(first)[0], Signal::KILL);
        assert_eq!(container.exit_code().await, Some(137));
    });
}
