//! One suite that every real driver must pass. All but bubblewrap's need root.

mod channel;
mod full_disk;
mod isolation;
mod life;
mod limits;
mod machine;
mod outages;
mod snapshots;
pub(crate) mod unprivileged;

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{
    Cluster, Process, assert_has, assert_says, cgroups_of, json_of, refusal_of, sandbox_folders, until,
};

const DISK_MIB: u64 = 192;

macro_rules! on_every_driver {
    ($($variant:ident $driver:ident),*) => { $(suite!($driver);)* };
}

macro_rules! suite {
    (qemu) => { suite!(qemu, #[ignore = "emulation is slow: run `make check-qemu`"]); };
    ($driver:ident $(, #[$slow:meta])?) => {
        mod $driver {
            use super::*;

            #[tokio::test]
            $(#[$slow])?
            async fn isolates_and_limits_its_sandboxes() {
                let bench = Bench::start(stringify!($driver), "").await;
                isolation::without_an_image(&bench).await;
                isolation::with_an_image(&bench).await;
                limits::harm_only_their_own_sandbox(&bench).await;
                bench.release_all_and_find_nothing_left().await;
            }

            #[tokio::test]
            $(#[$slow])?
            async fn keeps_its_sandboxes_through_pauses_and_restarts() {
                let mut bench = Bench::start(stringify!($driver), "").await;
                life::a_paused_sandbox_cannot_wake_itself_and_is_adopted(&mut bench).await;
                bench.release_all_and_find_nothing_left().await;
                snapshots::one_without_an_image_is_of_one_instant(&bench.cluster.http).await;
                life::a_damaged_record_leaves_no_frozen_sandbox(&mut bench).await;
                life::an_agent_killed_in_the_middle_of_starts_leaves_nothing(&mut bench).await;
            }

            #[tokio::test]
            $(#[$slow])?
            async fn keeps_its_guests_channel_through_stalls_and_breaks() {
                let mut bench = Bench::start(stringify!($driver), "").await;
                channel::no_stream_holds_up_another_and_a_new_agent_takes_the_channel_up(&mut bench).await;
                bench.release_all_and_find_nothing_left().await;
            }

            #[tokio::test]
            $(#[$slow])?
            async fn freezes_and_keeps_its_sandboxes_through_outages() {
                let mut bench = Bench::start(stringify!($driver), "").await;
                outages::the_agent_freezes_what_runs_out(&mut bench).await;
                outages::what_runs_out_stands_still_with_no_agent_either(&mut bench).await;
                bench.release_all_and_find_nothing_left().await;
            }

            #[tokio::test]
            $(#[$slow])?
            async fn ends_its_sandboxes_while_the_agent_is_dead() {
                let mut bench = Bench::start(stringify!($driver), "[leases]\nmax_paused = '2s'\nmax_outage = '1s'").await;
                life::leases_end_while_the_agent_is_dead(&mut bench).await;
                bench.release_all_and_find_nothing_left().await;
            }
        }
    };
}

sandfleet_events::for_each_driver!(on_every_driver);

/// A fleet with one worker of one driver. If that runs images, there is a template `static`.
struct Bench {
    driver: &'static str,
    agent: Process,
    cluster: Cluster,
}

impl Bench {
    async fn start(driver: &'static str, config: &str) -> Self {
        let cluster =
            Cluster::start(&format!("[heartbeats]\ninterval = '100ms'\nnot_ready_after = '1m'\n{config}"))
                .await;
        let bench = Self { driver, agent: cluster.worker_with(driver).await, cluster };
        if bench.runs_images() {
            let mut add = bench.cluster.cli(&format!("template add static --disk-mib {DISK_MIB} --image"));
            json_of(add.arg(static_root(bench.cluster.home.path()))).await;
        }
        bench
    }

    fn runs_images(&self) -> bool {
        self.driver != "bubblewrap"
    }

    /// With the image, if the driver runs one. Gives the sandbox's folder on the host.
    async fn claim(&self, mut body: Value) -> PathBuf {
        if self.runs_images() {
            body["template"] = json!("static");
        }
        self.claim_as_is(body).await
    }

    async fn claim_as_is(&self, body: Value) -> PathBuf {
        let sandbox = self.cluster.http.claim(body).await;
        assert_has(&sandbox, json!({"status": {"state": "running"}}));
        self.cluster.agent_folder("w1").join("sandboxes").join(sandbox["uid"].as_str().unwrap())
    }

    /// What the script prints, on both outputs.
    async fn run(&self, sandbox: &str, script: &str) -> String {
        let result = self.cluster.http.shell(sandbox, &format!("exec 2>&1; {script}")).await;
        result["stdout"].as_str().unwrap().trim().to_owned()
    }

    fn folders(&self) -> Vec<PathBuf> {
        let prepared = fs::read_dir(self.cluster.agent_folder("w1").join("blanks")).unwrap();
        prepared
            .map(|entry| entry.unwrap().path())
            .chain(sandbox_folders(&self.cluster.agent_folder("w1")))
            .collect()
    }

    async fn release_all_and_find_nothing_left(&self) {
        self.release_all_and_find_none_of(
            self.folders().iter().flat_map(|folder| cgroups_of(folder)).collect(),
        )
        .await;
    }

    async fn release_all_and_find_none_of(&self, cgroups: Vec<PathBuf>) {
        self.cluster.http.delete("sandboxes?pool=default").await;
        until("no folder is left", async || self.folders().is_empty()).await;
        assert!(!cgroups.iter().any(|cgroup| cgroup.exists()), "{cgroups:?}");
        let data = self.cluster.agent_folder("w1");
        let entries =
            |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_ours =
            |file: PathBuf| fs::read_to_string(file).is_ok_and(|text| text.contains(data.to_str().unwrap()));
        assert!(!is_ours("/proc/self/mountinfo".into()));
        until("no loop device is left", async || {
            !entries(Path::new("/sys/block")).any(|device| is_ours(device.join("loop/backing_file")))
        })
        .await;
        // A stranded runtime, guest or keeper would still hold a file of its sandbox open.
        until("no process is left", async || {
            let open = entries(Path::new("/proc")).flat_map(|process| entries(&process.join("fd")));
            let mut open = open.filter_map(|descriptor| fs::read_link(descriptor).ok());
            !open
                .any(|file| file.starts_with(data.join("sandboxes")) || file.starts_with(data.join("blanks")))
        })
        .await;
        self.cluster.check_log().await;
    }
}

/// An image with no libc, in which `user` becomes root with `su`. It asks that a library of its own be preloaded.
pub(crate) fn static_root(home: &Path) -> PathBuf {
    let (root, busybox) = (home.join("static"), which::which("busybox").expect("install busybox-static"));
    for folder in ["bin", "etc", "home/user", "root"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    chown(root.join("home/user"), Some(1000), Some(1000)).unwrap();
    fs::copy(&busybox, root.join("bin/sh")).unwrap();
    fs::copy(&busybox, root.join("bin/su")).unwrap();
    fs::set_permissions(root.join("bin/su"), PermissionsExt::from_mode(0o4755)).unwrap();
    for program in
        "cat cut dd grep head id ip ls mknod mount poweroff rm seq sleep stat touch unshare xargs yes"
            .split(' ')
    {
        symlink("sh", root.join("bin").join(program)).unwrap();
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    fs::copy(
        maps.split_whitespace().find(|word| word.contains("/libm.so")).unwrap(),
        root.join("planted.so"),
    )
    .unwrap();
    for (file, text) in [
        ("etc/passwd", "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n"),
        ("etc/shadow", "root::1::::::\n"),
        ("etc/group", "root:x:0:\nuser:x:1000:\n"),
        ("etc/ld.so.preload", "/planted.so\n"),
        ("etc/motd", "from the image\n"),
    ] {
        fs::write(root.join(file), text).unwrap();
    }
    root
}

#[tokio::test]
async fn an_agent_offers_its_drivers_in_order_and_refuses_a_list_that_it_cannot_keep() {
    let cluster = Cluster::start("").await;
    for (drivers, words) in
        [("runc,simulated", "name it alone"), ("bubblewrap,bubblewrap", "twice"), ("runv", "runsc")]
    {
        assert_says(&refusal_of(&mut cluster.cli(&format!("agent --id w2 --driver {drivers}"))).await, words);
    }
    let mut without_runsc = cluster.cli("agent --id w2 --driver runsc");
    assert_says(&refusal_of(without_runsc.env("PATH", "/nonexistent")).await, "install the runsc package");

    let _agent = cluster.worker_with("runc,bubblewrap").await;
    let labels = json!({
        "sandfleet/driver": "runc",
        "sandfleet/driver.bubblewrap": "true",
        "sandfleet/driver.runc": "true",
        "sandfleet/driver.runsc": null,
        "sandfleet/images": "true",
    });
    assert_has(&cluster.http.get("workers/w1").await.1["status"]["labels"], labels);
    cluster.http.claim(json!({"id": "a"})).await;
    assert_eq!(cluster.http.shell("a", "stat -f -c %T /").await["stdout"], "ext2/ext3\n");
    cluster.http.delete("sandboxes/a").await;
    cluster.until_worker_is_clean().await;
}
