//! CPU, memory and process limits, with cgroups v2 or v1. Groups are made only beneath the agent's own,
//! or beneath the one that `--cgroup` names.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandfleet_events::{Resources, Uid};
use serde::{Deserialize, Serialize};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const NOT_MOUNTED: &str = "the cpu, memory and pids cgroup controllers are not all mounted";
/// Under v2 a group with limited children can hold no process itself, so the agent moves into this child.
const AGENT_LEAF: &str = "sandfleet-agent";
/// Processes and threads in one sandbox.
const MAX_TASKS: u32 = 1024;
const CPU_PERIOD_MICROS: u64 = 100_000;
const LEAST_CPU_QUOTA_MICROS: u64 = 1000;
/// A group stays busy for a moment after its last process is killed.
const REMOVE_ATTEMPTS: u64 = 100;
const NAME_PREFIX: &str = "sandfleet-";
/// A younger group may be empty because another agent is still starting its sandbox.
const ABANDONED_AFTER: Duration = Duration::from_mins(1);

/// A group of either version: the agent's own, or a sandbox's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cgroup {
    V2(PathBuf),
    V1 { cpu: PathBuf, memory: PathBuf, pids: PathBuf },
}

/// Where this process makes its sandboxes' groups.
pub struct Cgroups(Cgroup);

impl Cgroups {
    /// Checks that limits can be set, or says why not. A parent of agents calls it before it starts them.
    pub fn prepare() -> Result<Self, String> {
        let own = Cgroup::own().ok_or(NOT_MOUNTED)?;
        Self::try_out(own, |members| members == [std::process::id().to_string()]).map_err(|error| {
            format!(
                "{error}. Give the agent a cgroup of its own, as `systemd-run --user --scope -p Delegate=yes sandfleet …` does"
            )
        })
    }

    /// Likewise for a group that was set aside for the sandboxes, and that some other process keeps in being.
    pub(super) fn prepare_named(path: &Path) -> Result<Self, String> {
        let named = Cgroup::named(path).ok_or(NOT_MOUNTED)?;
        if let Some(missing) = named.folders().into_iter().find(|folder| !folder.is_dir()) {
            return Err(format!(
                "there is no {}: start the unit that has it, or correct --cgroup",
                missing.display()
            ));
        }
        Self::try_out(named, |_| true).map_err(|error| {
            format!("{error}. Delegate the cpu, memory and pids controllers to it, or correct --cgroup")
        })
    }

    fn try_out(parent: Cgroup, may_move: impl FnOnce(&[&str]) -> bool) -> io::Result<Self> {
        if let Cgroup::V2(folder) = &parent {
            delegate(folder, may_move)?;
        }
        let cgroups = Self(parent);
        let trial = cgroups.for_sandbox(Uid(rand::random()));
        let created = trial.create(Resources { cpu_millis: 1, memory_mib: 64, slots: 1 });
        trial.folders().into_iter().for_each(|folder| drop(fs::remove_dir(folder)));
        created.map(|()| cgroups)
    }

    pub(super) fn version(&self) -> &'static str {
        match self.0 {
            Cgroup::V2(_) => "cgroup-v2",
            Cgroup::V1 { .. } => "cgroup-v1",
        }
    }

    pub(super) fn for_sandbox(&self, uid: Uid) -> Cgroup {
        let name = format!("{NAME_PREFIX}{uid}");
        match &self.0 {
            Cgroup::V2(folder) => Cgroup::V2(folder.join(name)),
            Cgroup::V1 { cpu, memory, pids } => {
                Cgroup::V1 { cpu: cpu.join(&name), memory: memory.join(&name), pids: pids.join(name) }
            }
        }
    }

    /// Removes the empty groups of sandboxes whose agent never returned. The kernel refuses to remove one in use.
    pub(super) fn sweep(&self) {
        let entries = self.0.folders().into_iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries {
            let name = entry.file_name();
            let is_ours =
                name.to_str().and_then(|name| name.strip_prefix(NAME_PREFIX)?.parse::<Uid>().ok()).is_some();
            let age = entry
                .metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if is_ours && age > Some(ABANDONED_AFTER) {
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    /// The tightest memory limit on that group, or else on this process, in bytes.
    pub(crate) fn memory_limit(named: Option<&Path>) -> Option<u64> {
        let (folder, file) = match named.map_or_else(Cgroup::own, Cgroup::named)? {
            Cgroup::V2(folder) => (folder, "memory.max"),
            Cgroup::V1 { memory, .. } => (memory, "memory.limit_in_bytes"),
        };
        folder
            .ancestors()
            .filter_map(|folder| fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok())
            .min()
    }
}

/// Lets the children of `folder` be limited. Its own processes must first move into a child.
fn delegate(folder: &Path, may_move: impl FnOnce(&[&str]) -> bool) -> io::Result<()> {
    let members = fs::read_to_string(folder.join("cgroup.procs"))?;
    let members: Vec<_> = members.lines().collect();
    if !members.is_empty() && may_move(&members) {
        let leaf = folder.join(AGENT_LEAF);
        fs::create_dir_all(&leaf).map_err(about(&leaf))?;
        members.iter().try_for_each(|pid| set(&leaf, "cgroup.procs", pid))?;
    }
    set(folder, "cgroup.subtree_control", CONTROLLERS.map(|name| format!("+{name}")).join(" "))
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}

fn set(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    fs::write(&path, value.to_string()).map_err(about(&path))
}

/// Swap is accounted only on some kernels.
fn set_if_present(folder: &Path, file: &str, value: u64) -> io::Result<()> {
    if folder.join(file).exists() { set(folder, file, value) } else { Ok(()) }
}

impl Cgroup {
    fn own() -> Option<Self> {
        Self::from_membership(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new(MOUNT))
    }

    /// In the version that this process is under.
    fn named(path: &Path) -> Option<Self> {
        let (mount, path) = (Path::new(MOUNT), path.strip_prefix("/").ok()?);
        let [cpu, memory, pids] = CONTROLLERS.map(|name| mount.join(name).join(path));
        Some(match Self::own()? {
            Self::V2(_) => Self::V2(mount.join(path)),
            Self::V1 { .. } => Self::V1 { cpu, memory, pids },
        })
    }

    /// Reads lines such as `4:memory:/a` and `0::/a`.
    fn from_membership(membership: &str, mount: &Path) -> Option<Self> {
        let path_of = |controller: &str| {
            let mut lines = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) = lines.find(|(names, _)| names.split(',').any(|name| name == controller))?;
            Some(path.trim_start_matches('/'))
        };
        if let [Some(cpu), Some(memory), Some(pids)] =
            CONTROLLERS.map(|name| Some(mount.join(name).join(path_of(name)?)))
        {
            return Some(Self::V1 { cpu, memory, pids });
        }
        let own = mount.join(path_of("")?);
        Some(Self::V2(if own.ends_with(AGENT_LEAF) { own.parent()?.to_owned() } else { own }))
    }

    fn folders(&self) -> Vec<&Path> {
        match self {
            Self::V2(folder) => vec![folder],
            Self::V1 { cpu, memory, pids } => vec![cpu, memory, pids],
        }
    }

    pub fn create(&self, size: Resources) -> io::Result<()> {
        for folder in self.folders() {
            fs::create_dir_all(folder).map_err(about(folder))?;
        }
        let bytes = u64::from(size.memory_mib) << 20;
        let quota = (u64::from(size.cpu_millis) * CPU_PERIOD_MICROS / 1000).max(LEAST_CPU_QUOTA_MICROS);
        match self {
            Self::V2(folder) => {
                set(folder, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
                set(folder, "memory.max", bytes)?;
                set_if_present(folder, "memory.swap.max", 0)?;
                set(folder, "pids.max", MAX_TASKS)
            }
            Self::V1 { cpu, memory, pids } => {
                set(cpu, "cpu.cfs_quota_us", quota)?;
                set(memory, "memory.limit_in_bytes", bytes)?;
                set_if_present(memory, "memory.memsw.limit_in_bytes", bytes)?;
                set(pids, "pids.max", MAX_TASKS)
            }
        }
    }

    /// A process joins by writing `0` to each. Under v1, `tasks` avoids a lock that costs milliseconds.
    pub fn doors(&self) -> io::Result<Vec<File>> {
        let door = if matches!(self, Self::V2(_)) { "cgroup.procs" } else { "tasks" };
        self.folders().into_iter().map(|folder| File::options().write(true).open(folder.join(door))).collect()
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let counters = match self {
            Self::V2(folder) => folder.join("memory.events"),
            Self::V1 { memory, .. } => memory.join("memory.oom_control"),
        };
        let counters = fs::read_to_string(counters).unwrap_or_default();
        counters.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|kills| kills != "0")
    }

    pub async fn remove(&self) -> io::Result<()> {
        for folder in self.folders() {
            let mut pauses = (1..REMOVE_ATTEMPTS).map(Duration::from_millis);
            while let Err(error) = fs::remove_dir(folder) {
                match (error.kind(), pauses.next()) {
                    (ErrorKind::NotFound, _) => break,
                    (ErrorKind::ResourceBusy, Some(pause)) => tokio::time::sleep(pause).await,
                    _ => return Err(error),
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_finds_its_own_group_under_either_version() {
        let own = |membership| Cgroup::from_membership(membership, Path::new("/m"));
        let (cpu, memory, pids) = ("/m/cpu/a".into(), "/m/memory/b:c".into(), "/m/pids".into());
        assert_eq!(
            own("3:cpu,cpuacct:/a\n2:memory:/b:c\n1:pids:/\n0::/x\n"),
            Some(Cgroup::V1 { cpu, memory, pids })
        );
        assert_eq!(own("0::/a.scope\n"), Some(Cgroup::V2("/m/a.scope".into())));
        assert_eq!(own("0::/a.scope/sandfleet-agent\n"), Some(Cgroup::V2("/m/a.scope".into())));
        assert_eq!(own("2:memory:/b\n"), None);
    }
}
