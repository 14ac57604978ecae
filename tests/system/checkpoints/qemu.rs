//! Virtual machines as their hosts have them: confined, restored from one booted image, saved and moved. They are
//! emulated, which is slow, so one fleet serves all.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Fleet, Keeper};
use crate::harness::{
    Cluster, assert_has, assert_says, eventually, guest_pid, is_alive, json_of, refusal_of, shell, until,
};
use crate::network::world::{OTHER_PUBLIC, PORT, PRIVATE, PUBLIC, on_stand_in_host};

/// What no two sandboxes may have in common.
const IDENTITY: &str = "head -c 16 /dev/urandom | od -An -tx1; grep stack /proc/self/maps";
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
/// An emulated boot on a busy host takes longer than any other wait may.
const BOOT_TIMEOUT: Duration = Duration::from_mins(6);

#[test]
fn machines_are_confined_share_nothing_and_keep_their_memory_wherever_they_go() {
    on_stand_in_host(async || {
        let mut fleet = start_fleet().await;
        let http = fleet.cluster.http.clone();
        let (_, worker) = http.get("workers/w1").await;
        assert_eq!(
            worker["status"]["labels"]["sandfleet/checkpoints"],
            "true",
            "{}",
            fleet.agent("w1").log()
        );
        nothing_is_emulated_unasked(&fleet).await;
        fleet.add_image().await;
        let egress = json!({"deny": [OTHER_PUBLIC]});
        let claim = json!({"id": "a", "template": "busybox", "cpu_millis": 1000, "network": "outbound", "egress": egress});
        let mut keeper = fleet.keeper(claim).await;
        assert_is_confined(&fleet.folders()[0]);
        its_network_has_its_rules(&fleet).await;
        a_warm_one_shares_nothing_and_ends_with_its_agent(&mut fleet).await;
        it_is_saved_moved_and_copied(&fleet, &mut keeper).await;
        fleet.finish().await;
    });
}

async fn start_fleet() -> Fleet {
    let cluster = Cluster::start("[heartbeats]\ninterval = '200ms'").await;
    let options = "--driver qemu --cpu-millis 16000 --memory-mib 16000 --slots 16";
    let agents = ["w1", "w2"].map(|name| cluster.start_agent(name, options));
    for (name, agent) in ["w1", "w2"].into_iter().zip(&agents) {
        let starting = async {
            while !agent.log().contains("connected as") {
                assert!(is_alive(agent.pid()), "{}", agent.log());
                sleep(Duration::from_millis(100)).await;
            }
        };
        timeout(BOOT_TIMEOUT, starting).await.expect("the agent starts");
        cluster.http.until(&format!("workers/{name}"), json!({"status": {"ready": true}})).await;
    }
    Fleet { agents: agents.into(), cluster }
}

async fn nothing_is_emulated_unasked(fleet: &Fleet) {
    let script = "unshare -m sh -ec '[ ! -e /dev/kvm ] || mount --bind -o nodev /dev/kvm /dev/kvm
                  exec sandfleet agent --id w9 --driver qemu --data w9'";
    for (accelerator, words) in
        [("", "needs KVM, and cannot open /dev/kvm"), ("kvm:tcg", "write kvm, or tcg")]
    {
        let mut agent = shell(fleet.cluster.home.path(), script);
        agent.env("SANDFLEET_NATS", fleet.cluster.nats_url()).env("SANDFLEET_QEMU_ACCEL", accelerator);
        assert_says(&refusal_of(&mut agent).await, words);
    }
}

/// Gives QEMU's user.
fn assert_is_confined(sandbox: &Path) -> String {
    let process = PathBuf::from(format!("/proc/{}", guest_pid(sandbox)));
    let read = |name: &str| fs::read_to_string(process.join(name)).unwrap();
    let status = read("status");
    let field =
        |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned();
    for ids in ["Uid:", "Gid:"] {
        assert!(field(ids).split('\t').all(|id| id.parse::<u32>().unwrap() >= 0x7100_0000), "{status}");
    }
    for (name, value) in [
        ("Groups:", ""),
        ("CapPrm:", "0000000000000000"),
        ("CapAmb:", "0000000000000000"),
        ("NoNewPrivs:", "1"),
        ("Seccomp:", "2"),
    ] {
        assert_eq!(field(name), value, "{name}");
    }
    assert!(
        field("Seccomp_filters:").parse::<u32>().unwrap() >= 2 && field("NSpid:").ends_with("\t1"),
        "{status}"
    );
    for kind in ["mnt", "net", "pid", "ipc", "uts", "cgroup"] {
        let namespace = |process: &Path| fs::read_link(process.join("ns").join(kind)).unwrap();
        assert_ne!(namespace(&process), namespace(Path::new("/proc/thread-self")));
    }
    assert!(read("net/route").lines().count() <= 1, "it has a route");

    let mounts = read("mountinfo");
    for mount in mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
        let is_expected = ["/", "/ram", "/run", "/qemu-system-x86_64"].contains(&mount[4])
            || mount[4].starts_with("/firmware/")
            || (mount[4].starts_with("/lib") && mount[4].contains(".so"));
        assert!(is_expected && mount[5].starts_with("ro,nosuid"), "{mount:?}");
    }
    for descriptor in fs::read_dir(process.join("fd")).unwrap().flatten() {
        let (file, name) =
            (fs::metadata(descriptor.path()).unwrap(), fs::read_link(descriptor.path()).unwrap());
        let is_a_file_of_the_hosts = name.is_absolute() && (file.is_dir() || file.is_file());
        assert!(!is_a_file_of_the_hosts || name.ends_with("ram"), "{name:?}");
    }
    let words = read("cmdline");
    let words: Vec<_> = words.split('\0').collect();
    let devices =
        words.windows(2).filter(|pair| pair[0] == "-device").map(|pair| pair[1].split(',').next().unwrap());
    let expected = ["isa-serial", "virtio-net-pci", "virtio-serial-pci", "virtserialport", "vmgenid"];
    assert!(
        words.contains(&"-nodefaults") && devices.collect::<BTreeSet<_>>() == BTreeSet::from(expected),
        "{words:?}"
    );
    field("Uid:")
}

async fn its_network_has_its_rules(fleet: &Fleet) {
    let script = format!(
        "for peer in {PUBLIC} {OTHER_PUBLIC} {PRIVATE}; do echo open | nc -w 20 $peer {PORT} 2>/dev/null || echo closed; done
         head -c 500000 /dev/zero | nc -w 20 a.example {PORT} | wc -c"
    );
    assert_eq!(fleet.run("a", &script).await, "open\nclosed\nclosed\n500000");
}

async fn assert_has_the_hosts_time(fleet: &Fleet, id: &str) {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, told) = (now(), fleet.run(id, "date +%s").await);
    assert!((before - 1..=now() + 1).contains(&told.parse().unwrap()), "{told}, after {before}");
}

async fn assert_differ(fleet: &Fleet, ids: [&str; 2], script: &str) {
    let (first, second) = tokio::join!(fleet.run(ids[0], script), fleet.run(ids[1], script));
    assert!(!first.is_empty() && first.lines().all(|line| !second.contains(line)), "{first}\n{second}");
}

/// Gives the worker that has a warm machine which answers, and that machine's pid.
async fn until_one_is_warm(fleet: &Fleet) -> (&'static str, u32) {
    let http = &fleet.cluster.http;
    eventually("one is warm", async || {
        let is_ready = http.get("pools/default/plan").await.1["warm"][0]["ready"] == 1;
        ["w1", "w2"].into_iter().filter(|_| is_ready).find_map(|worker| {
            let blank = fs::read_dir(fleet.cluster.agent_folder(worker).join("blanks")).ok()?.next()?.ok()?;
            let pid = fs::read_to_string(blank.path().join("pid")).ok()?;
            Some((worker, pid.parse().ok()?))
        })
    })
    .await
}

async fn a_warm_one_shares_nothing_and_ends_with_its_agent(fleet: &mut Fleet) {
    let http = fleet.cluster.http.clone();
    fleet.run("a", "echo mine > /tmp/note; echo mine > note").await;
    json_of(&mut fleet.cluster.cli("template set busybox --warm 1")).await;
    let (_, warm) = until_one_is_warm(fleet).await;
    let claimed = http.claim(json!({"id": "b", "template": "busybox", "cpu_millis": 1000})).await;
    let folders = fleet.folders();
    let own = folders.iter().find(|folder| folder.ends_with(claimed["uid"].as_str().unwrap())).unwrap();
    assert_eq!(guest_pid(own), warm);
    assert_ne!(assert_is_confined(&folders[0]), assert_is_confined(&folders[1]));
    assert_differ(fleet, ["a", "b"], &format!("{IDENTITY}; {BOOT_ID}")).await;
    assert_has_the_hosts_time(fleet, "b").await;
    let script = format!(
        "cat note /tmp/note 2>/dev/null; echo open | nc -w 20 {PUBLIC} {PORT} 2>/dev/null || echo closed"
    );
    assert_eq!(fleet.run("b", &script).await, "closed");

    let (worker, warm) = until_one_is_warm(fleet).await;
    fleet.agent(worker).kill().await;
    until("the warm machine has ended", async || !is_alive(warm)).await;
    assert!(folders.iter().all(|folder| is_alive(guest_pid(folder))));
    json_of(&mut fleet.cluster.cli("template set busybox --warm 0")).await;
    let agent = fleet.agent(worker);
    agent.start_again();
    until("its agent is back", async || agent.log().matches("connected as").count() == 2).await;
    assert_eq!(fleet.run("b", "echo adopted").await, "adopted");
    http.delete("sandboxes/b").await;
}

async fn it_is_saved_moved_and_copied(fleet: &Fleet, keeper: &mut Keeper) {
    let http = &fleet.cluster.http;
    assert_has(&fleet.order("a", "pause?wait=saved", json!({})).await, json!({"saved": "memory"}));
    assert_has(&fleet.order("a", "resume", json!({})).await, json!({"saved": null, "moves": 0}));
    keeper.check(http).await;

    let first = fleet.worker_of("a").await;
    assert_has(
        &fleet.order("a", "pause?wait=hibernated", json!({})).await,
        json!({"saved": "memory", "worker": null}),
    );
    let mut parts = http.list("blobs?").await;
    parts.retain(|blob| blob["kind"] == "checkpoint");
    let mut sizes: Vec<_> = parts.iter().filter_map(|part| part["bytes"].as_u64()).collect();
    sizes.sort_unstable();
    assert!(matches!(sizes[..], [second, first] if second < first / 4), "{parts:?}");
    http.post(&format!("workers/{first}/cordon"), json!({})).await;
    assert_ne!(fleet.order("a", "resume", json!({})).await["worker"], first);
    http.post(&format!("workers/{first}/uncordon"), json!({})).await;
    keeper.check(http).await;
    assert_has_the_hosts_time(fleet, "a").await;

    assert_eq!(fleet.order("a", "move", json!({})).await["worker"], first);
    keeper.check(http).await;
    fleet.until_copies(&keeper.uid, 1).await;
    its_network_has_its_rules(fleet).await;

    for (id, has_memory) in [("with", true), ("without", false)] {
        let (code, forks) =
            http.post("sandboxes/a/fork?timeout=50s", json!({"id": id, "memory": has_memory})).await;
        assert_eq!(
            (code, &forks["items"][0]["sandbox"]["status"]["state"]),
            (200, &json!("running")),
            "{forks}"
        );
        let copy = forks["items"][0]["sandbox"]["id"].as_str().unwrap();
        assert_eq!(fleet.run(copy, "cat note").await, "mine");
        if has_memory {
            Keeper { id: copy.to_owned(), ..keeper.clone() }.check(http).await;
        }
        assert_differ(fleet, ["a", copy], IDENTITY).await;
    }
    keeper.check(http).await;
    fleet.folders().iter().for_each(|folder| drop(assert_is_confined(folder)));

    // With no image, the saved files include the places where the host's own are shown.
    http.claim(json!({"id": "bare", "cpu_millis": 1000})).await;
    fleet.run("bare", "echo mine > /etc/note").await;
    let (_, forks) = http.post("sandboxes/bare/fork?timeout=50s", json!({"id": "copy"})).await;
    let copy = &forks["items"][0]["sandbox"];
    assert_eq!(copy["status"]["state"], "running", "{forks}");
    assert_eq!(fleet.run(copy["id"].as_str().unwrap(), "cat /etc/note").await, "mine");
}
