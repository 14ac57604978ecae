//! One cgroup: its limits, its counters and its freezer.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::Retryable;
use sandfleet_bus::internal::retry_policy;
use serde::{Deserialize, Serialize};

use crate::procfs;

/// Processes and threads in one sandbox.
pub(crate) const MAX_TASKS: u32 = 1024;
/// Under v2 a group with limited children can hold no process itself, so the agent moves into this child.
pub(super) const AGENT_LEAF: &str = "sandfleet-agent";
/// Among the flags in a thread's `stat`.
const KERNEL_THREAD_FLAG: u32 = 0x0020_0000;
const CPU_PERIOD_MICROS: u64 = 100_000;
const LEAST_CPU_QUOTA_MICROS: u64 = 1000;
/// A promise of this much gets the kernel's default weight, which the agent and other programs have.
const CPU_MILLIS_OF_DEFAULT_WEIGHT: u64 = 500;
/// A group stays busy for a moment after its last process is killed.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A group of either version: the agent's own, or a sandbox's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cgroup {
    V2(PathBuf),
    /// `cpuacct` is set only where it is mounted apart from `cpu`.
    V1 {
        cpu: PathBuf,
        memory: PathBuf,
        pids: PathBuf,
        cpuacct: Option<PathBuf>,
        freezer: Option<PathBuf>,
    },
}

/// The file that freezes a group, and the words that it takes.
pub(crate) struct Switch {
    pub path: PathBuf,
    pub freeze: &'static str,
    pub thaw: &'static str,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub total: u64,
    /// Files that can be dropped.
    pub cache: u64,
    /// Files that are nowhere else.
    pub shared: u64,
}

impl Memory {
    /// What the kernel could not simply drop.
    pub fn used(&self) -> u64 {
        self.total.saturating_sub(self.cache)
    }
}

pub(super) fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}

pub(super) fn set(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    fs::write(&path, value.to_string()).map_err(about(&path))
}

/// Swap is accounted only on some kernels, and the CPU controller is not always delegated.
fn set_if_present(folder: &Path, file: &str, value: u64) -> io::Result<()> {
    if folder.join(file).exists() { set(folder, file, value) } else { Ok(()) }
}

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

/// The number after `key`, on the first line that starts so.
fn number(text: &str, key: &str) -> u64 {
    text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
}

/// Before Linux 6.13, KVM puts a thread of the kernel's into its machine's group, which v2 then never calls frozen. A
/// freeze wakes each other thread as a signal does, so one that sleeps after it has halted.
fn is_frozen_but_for_the_kernel(folder: &Path) -> bool {
    let mut has_kernel_thread = false;
    let is_still = |thread: &str| {
        let stat = procfs::read(format!("/proc/{thread}/task/{thread}/stat"));
        let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let (state, flags) = (fields.next(), fields.nth(5).and_then(|flags| flags.parse::<u32>().ok()));
        // In a container it has no number.
        let is_kernels = thread == "0" || flags.is_some_and(|flags| flags & KERNEL_THREAD_FLAG != 0);
        has_kernel_thread |= is_kernels;
        is_kernels || state == Some("S")
    };
    read(folder, "cgroup.freeze").trim() == "1"
        && read(folder, "cgroup.threads").lines().all(is_still)
        && has_kernel_thread
}

impl Cgroup {
    pub(super) fn folders(&self) -> Vec<&Path> {
        match self {
            Self::V2(folder) => vec![folder],
            Self::V1 { cpu, memory, pids, cpuacct, freezer } => {
                [cpu, memory, pids].into_iter().chain(cpuacct).chain(freezer).map(PathBuf::as_path).collect()
            }
        }
    }

    fn pids(&self) -> &Path {
        let (Self::V2(folder) | Self::V1 { pids: folder, .. }) = self;
        folder
    }

    pub fn create(&self, memory_mib: u32, tasks: u32) -> io::Result<()> {
        for folder in self.folders() {
            fs::create_dir_all(folder).map_err(about(folder))?;
        }
        self.limit_memory(memory_mib)?;
        set(self.pids(), "pids.max", tasks)
    }

    pub fn limit_memory(&self, mib: u32) -> io::Result<()> {
        let bytes = u64::from(mib) << 20;
        match self {
            Self::V2(folder) => {
                set(folder, "memory.max", bytes)?;
                set_if_present(folder, "memory.swap.max", 0)
            }
            Self::V1 { memory, .. } => {
                // The limit with swap may never be the lower, so it rises first and falls last.
                let limit = || set(memory, "memory.limit_in_bytes", bytes);
                let limited = limit();
                set_if_present(memory, "memory.memsw.limit_in_bytes", bytes)?;
                limited.or_else(|_| limit())
            }
        }
    }

    /// Busy groups share the CPU in proportion to what each is promised.
    pub fn promise_cpu(&self, millis: u32) -> io::Result<()> {
        let weight = |default: u64| u64::from(millis) * default / CPU_MILLIS_OF_DEFAULT_WEIGHT;
        match self {
            Self::V2(folder) => set_if_present(folder, "cpu.weight", weight(100).clamp(1, 10_000)),
            Self::V1 { cpu, .. } => set_if_present(cpu, "cpu.shares", weight(1024).clamp(2, 262_144)),
        }
    }

    /// None lifts the limit.
    pub fn limit_cpu(&self, millis: Option<u32>) -> io::Result<()> {
        let quota = millis.map(|millis| {
            (u64::from(millis) * CPU_PERIOD_MICROS / 1000).max(LEAST_CPU_QUOTA_MICROS).to_string()
        });
        match self {
            Self::V2(folder) if !folder.join("cpu.max").exists() => Ok(()),
            Self::V2(folder) => {
                set(folder, "cpu.max", format!("{} {CPU_PERIOD_MICROS}", quota.as_deref().unwrap_or("max")))
            }
            Self::V1 { cpu, .. } => match set(cpu, "cpu.cfs_quota_us", quota.as_deref().unwrap_or("-1")) {
                // v1 refuses more than a parent has, such as a container, whose own limit then holds.
                Err(error) if error.kind() == ErrorKind::InvalidInput => set(cpu, "cpu.cfs_quota_us", "-1"),
                outcome => outcome,
            },
        }
    }

    /// A process joins by writing `0` to each. Under v1, `tasks` avoids a lock that costs milliseconds.
    pub fn join_files(&self) -> Vec<PathBuf> {
        let file = if matches!(self, Self::V2(_)) { "cgroup.procs" } else { "tasks" };
        self.folders().into_iter().map(|folder| folder.join(file)).collect()
    }

    pub fn members(&self) -> Vec<i32> {
        read(self.pids(), "cgroup.procs").lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    pub fn switch(&self) -> Option<Switch> {
        Some(match self {
            Self::V2(folder) => Switch { path: folder.join("cgroup.freeze"), freeze: "1", thaw: "0" },
            Self::V1 { freezer, .. } => {
                Switch { path: freezer.as_ref()?.join("freezer.state"), freeze: "FROZEN", thaw: "THAWED" }
            }
        })
    }

    /// [`Self::is_frozen`] tells when a freeze has taken hold.
    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        let Switch { path, freeze, thaw } = self.switch().ok_or(ErrorKind::Unsupported)?;
        fs::write(&path, if is_frozen { freeze } else { thaw }).map_err(about(&path))
    }

    /// Moves a process out of the freezer's reach. That can take tens of milliseconds.
    pub fn release(&self, pid: u32) -> io::Result<()> {
        let switch = self.switch().ok_or(ErrorKind::Unsupported)?;
        let parent = switch.path.ancestors().nth(2).ok_or(ErrorKind::NotFound)?;
        let leaf = parent.join(AGENT_LEAF);
        set(if leaf.is_dir() { &leaf } else { parent }, "cgroup.procs", pid)
    }

    /// Only under v1, and only for one of the group's own threads.
    pub fn with_thread_thawed(&self, thread: u32, meanwhile: impl FnOnce()) -> io::Result<()> {
        let Self::V1 { freezer: Some(folder), .. } = self else { return Ok(()) };
        if !read(folder, "tasks").lines().any(|own| own.parse() == Ok(thread)) {
            return Ok(());
        }
        set(folder.parent().ok_or(ErrorKind::NotFound)?, "tasks", thread)?;
        meanwhile();
        set(folder, "tasks", thread)
    }

    /// Whether the last of the group's processes has come to a halt.
    pub fn is_frozen(&self) -> bool {
        match self {
            Self::V2(folder) => {
                number(&read(folder, "cgroup.events"), "frozen ") == 1 || is_frozen_but_for_the_kernel(folder)
            }
            Self::V1 { freezer, .. } => {
                freezer.as_ref().is_some_and(|folder| read(folder, "freezer.state").trim() == "FROZEN")
            }
        }
    }

    pub fn kills_for_memory(&self) -> u64 {
        let counters = match self {
            Self::V2(folder) => read(folder, "memory.events"),
            Self::V1 { memory, .. } => read(memory, "memory.oom_control"),
        };
        number(&counters, "oom_kill ")
    }

    pub fn refused_forks(&self) -> u64 {
        number(&read(self.pids(), "pids.events"), "max ")
    }

    pub fn tasks(&self) -> u64 {
        number(&read(self.pids(), "pids.current"), "")
    }

    pub fn cpu_time(&self) -> Duration {
        match self {
            Self::V2(folder) => Duration::from_micros(number(&read(folder, "cpu.stat"), "usage_usec ")),
            Self::V1 { cpu, cpuacct, .. } => {
                Duration::from_nanos(number(&read(cpuacct.as_ref().unwrap_or(cpu), "cpuacct.usage"), ""))
            }
        }
    }

    pub fn memory(&self) -> Memory {
        let (folder, total, files) = match self {
            Self::V2(folder) => (folder, "memory.current", "file "),
            Self::V1 { memory, .. } => (memory, "memory.usage_in_bytes", "cache "),
        };
        let counters = read(folder, "memory.stat");
        let shared = number(&counters, "shmem ");
        let cache = number(&counters, files).saturating_sub(shared);
        Memory { total: number(&read(folder, total), ""), cache, shared }
    }

    pub async fn remove(&self) -> io::Result<()> {
        let policy =
            retry_policy(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY).with_total_delay(Some(REMOVE_TIMEOUT));
        for folder in self.folders() {
            let remove = || async { fs::remove_dir(folder) };
            match remove.retry(policy).when(|error| error.kind() == ErrorKind::ResourceBusy).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_v2_a_thread_of_the_kernels_does_not_keep_a_group_from_being_frozen() {
        let folder = tempfile::tempdir().unwrap();
        let is_frozen = |switch: &str, threads: String| {
            fs::write(folder.path().join("cgroup.freeze"), switch).unwrap();
            fs::write(folder.path().join("cgroup.threads"), threads).unwrap();
            Cgroup::V2(folder.path().to_owned()).is_frozen()
        };
        let mut sleeper = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let (asleep, running) = (sleeper.id(), rustix::thread::gettid().as_raw_pid());
        let has_halted = (0..5000).any(|_| {
            std::thread::sleep(Duration::from_millis(2));
            is_frozen("1", format!("0\n{asleep}"))
        });
        let others =
            [("0", format!("0\n{asleep}")), ("1", format!("0\n{running}")), ("1", asleep.to_string())];
        let others = others.map(|(switch, threads)| is_frozen(switch, threads));
        sleeper.kill().unwrap();
        sleeper.wait().unwrap();
        assert_eq!((has_halted, others), (true, [false; 3]));
    }

    #[test]
    fn under_v2_a_promise_is_a_weight_within_the_kernels_range() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cpu.weight"), "").unwrap();
        let weight = |millis| {
            Cgroup::V2(folder.path().to_owned()).promise_cpu(millis).unwrap();
            read(folder.path(), "cpu.weight")
        };
        assert_eq!([1, 500, 2000, u32::MAX].map(weight), ["1", "100", "400", "10000"]);
    }
}
