//! CPU, memory and process limits, with cgroups v2 or v1. Groups are made only beneath the agent's own,
//! or beneath the one that `--cgroup` names.

mod group;
mod mounts;
mod scope;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process};
use sandfleet_events::Uid;

use group::{AGENT_LEAF, about, set};
pub(crate) use group::{Cgroup, MAX_TASKS, Switch};
use mounts::Mounts;

pub(crate) const MOUNT: &str = "/sys/fs/cgroup";
const OWN_MEMBERSHIP: &str = "/proc/self/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const NOT_MOUNTED: &str = "the cpu, memory and pids cgroup controllers are not all mounted";
const NAME_PREFIX: &str = "sandfleet-";
/// A younger group may be empty because another agent is still starting its sandbox.
const ABANDONED_AFTER: Duration = Duration::from_mins(1);

/// Where this process makes its sandboxes' groups.
pub struct Cgroups(Cgroup);

impl Cgroups {
    /// Checks that limits can be set, or says why not. If this process's group will not do, it asks systemd for
    /// another. A parent of agents calls it before it starts them.
    pub fn prepare() -> Result<Self, String> {
        Self::prepare_own().or_else(|why| {
            let may_leave = matches!(Cgroup::own(), Some(Cgroup::V2(own)) if scope::may_leave(&own));
            let Some(busctl) = which::which("busctl").ok().filter(|_| may_leave) else { return Err(why) };
            let membership = || fs::read_to_string(OWN_MEMBERSHIP).unwrap_or_default();
            match scope::enter(&busctl, rustix::process::geteuid().is_root(), membership) {
                Ok(()) => Self::prepare_own(),
                Err(error) => Err(format!("{why}. systemd gave it none: {error:#}")),
            }
        })
    }

    fn prepare_own() -> Result<Self, String> {
        let own = Cgroup::own().ok_or(NOT_MOUNTED)?;
        // A group that has process 1 is a container's, unless it is the machine's root, which has no type.
        let is_root = matches!(&own, Cgroup::V2(folder) if !folder.join("cgroup.type").exists());
        let is_ours = |members: &[&str]| {
            members == [std::process::id().to_string()] || members.contains(&"1") && !is_root
        };
        Self::try_out(own, is_ours).map_err(|error| {
            format!(
                "{error}. Give the agent a cgroup of its own, as `systemd-run --user --scope -p Delegate=yes sandfleet …` does, \
                 or make its container privileged"
            )
        })
    }

    /// Likewise for a group that was set aside for the sandboxes, and that some other process keeps in being.
    pub(crate) fn prepare_named(path: &Path) -> Result<Self, String> {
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

    fn try_out(mut parent: Cgroup, may_move: impl FnOnce(&[&str]) -> bool) -> io::Result<Self> {
        match &mut parent {
            Cgroup::V2(folder) => delegate(folder, may_move)?,
            Cgroup::V1 { cpuacct, freezer, .. } => {
                for optional in [cpuacct, freezer] {
                    optional.take_if(|folder| access(&*folder, Access::WRITE_OK).is_err());
                }
            }
        }
        let cgroups = Self(parent);
        let trial = cgroups.for_sandbox(Uid(rand::random()));
        let created = trial.create(64, MAX_TASKS).and_then(|()| trial.limit_cpu(Some(1)));
        trial.folders().into_iter().for_each(|folder| drop(fs::remove_dir(folder)));
        created.map(|()| cgroups)
    }

    pub(crate) fn can_freeze(&self) -> bool {
        self.0.switch().is_some()
    }

    /// Memory and processes are limited in any case. An error says why CPU is not.
    pub(crate) fn check_cpu_limit(prepared: &Result<Self, String>) -> Result<(), String> {
        match prepared {
            Ok(cgroups) if cgroups.limits_cpu() => Ok(()),
            Ok(_) => {
                Err("sandboxes get no CPU limit: delegate the cpu controller to the agent's cgroup"
                    .to_owned())
            }
            Err(why) => Err(format!(
                "sandboxes get no CPU limit, and a monitor limits their memory and processes: {why}"
            )),
        }
    }

    fn limits_cpu(&self) -> bool {
        let Cgroup::V2(folder) = &self.0 else { return true };
        let controllers = fs::read_to_string(folder.join("cgroup.subtree_control")).unwrap_or_default();
        controllers.split_whitespace().any(|name| name == "cpu")
    }

    pub(crate) fn version(&self) -> &'static str {
        match self.0 {
            Cgroup::V2(_) => "cgroup-v2",
            Cgroup::V1 { .. } => "cgroup-v1",
        }
    }

    pub(crate) fn for_sandbox(&self, uid: Uid) -> Cgroup {
        let name = format!("{NAME_PREFIX}{uid}");
        match &self.0 {
            Cgroup::V2(folder) => Cgroup::V2(folder.join(name)),
            Cgroup::V1 { cpu, memory, pids, cpuacct, freezer } => {
                let [cpu, memory, pids] = [cpu, memory, pids].map(|folder| folder.join(&name));
                let [cpuacct, freezer] = [cpuacct, freezer].map(|folder| Some(folder.as_ref()?.join(&name)));
                Cgroup::V1 { cpu, memory, pids, cpuacct, freezer }
            }
        }
    }

    /// Removes the empty groups of sandboxes whose agent never returned. The kernel refuses to remove one in use.
    pub(crate) fn sweep(&self) {
        let entries = self.0.folders().into_iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries {
            let age = entry
                .metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if is_of_a_sandbox(&entry.path()) && age > Some(ABANDONED_AFTER) {
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    /// Kills and thaws the sandboxes in this process's pid namespace, since under v1 what is frozen cannot die. A group
    /// lists no process of another namespace.
    pub(crate) fn end_visible_sandboxes() {
        let Some(Cgroup::V1 { freezer: Some(own), .. }) = Cgroup::own() else { return };
        let groups = fs::read_dir(own).into_iter().flatten().flatten().map(|entry| entry.path());
        for group in groups.filter(|group| is_of_a_sandbox(group)) {
            let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
            let pids = members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
            if pids.filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count() > 0 {
                let _ = set(&group, "freezer.state", "THAWED");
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

fn is_of_a_sandbox(folder: &Path) -> bool {
    folder
        .file_name()
        .and_then(|name| name.to_str()?.strip_prefix(NAME_PREFIX)?.parse::<Uid>().ok())
        .is_some()
}

/// Lets the children of `folder` be limited. Its own processes must first move into a child.
fn delegate(folder: &Path, may_move: impl FnOnce(&[&str]) -> bool) -> io::Result<()> {
    let members = fs::read_to_string(folder.join("cgroup.procs"))?;
    let members: Vec<_> = members.lines().collect();
    if !members.is_empty() && may_move(&members) {
        let leaf = folder.join(AGENT_LEAF);
        fs::create_dir_all(&leaf).map_err(about(&leaf))?;
        // In a container others may come and go meanwhile, such as a health check.
        for pid in members.iter().filter(|pid| **pid != "0") {
            set(&leaf, "cgroup.procs", pid)
                .or_else(|error| if Path::new("/proc").join(pid).exists() { Err(error) } else { Ok(()) })?;
        }
    }
    // Before version 252, systemd gives a user only the last two.
    set(folder, "cgroup.subtree_control", "+cpu +memory +pids")
        .or_else(|_| set(folder, "cgroup.subtree_control", "+memory +pids"))
}

impl Cgroup {
    fn own() -> Option<Self> {
        Self::from_membership(&fs::read_to_string(OWN_MEMBERSHIP).ok()?, Path::new(MOUNT), &Mounts::read())
    }

    /// The group of the sandbox in which process `pid` runs. It is never a group that other processes share.
    pub(crate) fn of_sandbox_with(pid: i32) -> Option<Self> {
        let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let mut cgroup = Self::from_membership(&membership, Path::new(MOUNT), &Mounts::read())?;
        if let Self::V1 { cpuacct, freezer, .. } = &mut cgroup {
            for optional in [cpuacct, freezer] {
                optional.take_if(|folder: &mut PathBuf| !is_of_a_sandbox(folder));
            }
        }
        cgroup.folders().into_iter().all(is_of_a_sandbox).then_some(cgroup)
    }

    /// The group at `path`, in the version that this process is under.
    fn named(path: &Path) -> Option<Self> {
        let (mount, path) = (Path::new(MOUNT), path.strip_prefix("/").ok()?);
        let [cpu, memory, pids] = CONTROLLERS.map(|name| mount.join(name).join(path));
        Some(match Self::own()? {
            Self::V2(_) => Self::V2(mount.join(path)),
            // systemd makes no groups for a unit in these two.
            Self::V1 { cpuacct, freezer, .. } => Self::V1 { cpu, memory, pids, cpuacct, freezer },
        })
    }

    /// Reads lines such as `4:memory:/a` and `0::/a`.
    fn from_membership(membership: &str, mount: &Path, mounts: &Mounts) -> Option<Self> {
        let line_of = |controller: &str| {
            let mut lines = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            lines.find(|(names, _)| names.split(',').any(|name| name == controller))
        };
        let folder_of = |controller| Some(mounts.folder(&mount.join(controller), line_of(controller)?.1));
        if let [Some(cpu), Some(memory), Some(pids)] = CONTROLLERS.map(folder_of) {
            let cpuacct = folder_of("cpuacct").filter(|_| line_of("cpuacct") != line_of("cpu"));
            return Some(Self::V1 { cpu, memory, pids, cpuacct, freezer: folder_of("freezer") });
        }
        let own = mounts.folder(mount, line_of("")?.1);
        Some(Self::V2(if own.ends_with(AGENT_LEAF) { own.parent()?.to_owned() } else { own }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_finds_its_own_group_under_either_version() {
        let own = |membership| Cgroup::from_membership(membership, Path::new("/m"), &Mounts::default());
        let (cpu, memory, pids) = ("/m/cpu/a".into(), "/m/memory/b:c".into(), "/m/pids".into());
        assert_eq!(
            own("3:cpu,cpuacct:/a\n2:memory:/b:c\n1:pids:/\n4:freezer:/f\n0::/x\n"),
            Some(Cgroup::V1 { cpu, memory, pids, cpuacct: None, freezer: Some("/m/freezer/f".into()) })
        );
        assert_eq!(own("0::/a.scope\n"), Some(Cgroup::V2("/m/a.scope".into())));
        assert_eq!(own("0::/a.scope/sandfleet-agent\n"), Some(Cgroup::V2("/m/a.scope".into())));
        assert_eq!(own("2:memory:/b\n"), None);
    }
}
