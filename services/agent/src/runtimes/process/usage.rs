//! What a sandbox uses, and which of its limits it has hit.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hyper::Method;
use sandfleet_events::SandboxUsage;
use sandfleet_guest_protocol::usage_history::Figures;
use sandfleet_guest_protocol::{DISK_PATH, Disk as DiskSize};
use tokio::time::sleep;

use super::handles::Handles;
use super::monitor::Readings;
use super::virtual_machine::Inside;
use crate::cgroups::MAX_TASKS;
use crate::runtime::Meter;

/// One period of the CPU limit.
const CPU_SAMPLE: Duration = Duration::from_millis(100);
const REMEMBER_FOR: Duration = Duration::from_mins(1);
/// A disk with less room counts as full.
const LEAST_FREE_BYTES: u64 = 1 << 20;

/// In the sandbox's folder.
const HISTORY_FILE: &str = "metrics.json";

/// gVisor's timers take 3 to 7% of a core while nothing runs in it, so its own time counts only as this part of itself.
const KERNEL_TIME_DIVISOR: u32 = 5;

impl Meter for Handles {
    fn total_cpu_time(&self) -> Duration {
        match &self.cgroup {
            Some(cgroup) => cgroup.cpu_time(),
            None => Duration::from_millis(Readings::of(&self.folder).cpu_millis),
        }
    }

    fn levels(&self) -> Figures {
        let disk = Figures { disk_bytes: disk_size(self).used, ..Figures::default() };
        if let Some(Inside { memory_bytes, cache_bytes, tasks, .. }) = self.look_inside() {
            let most_bytes = self.spec.memory_bytes();
            return Figures {
                memory_bytes: memory_bytes.min(most_bytes),
                cache_bytes: cache_bytes.min(most_bytes),
                tasks: tasks.min(MAX_TASKS.into()),
                ..disk
            };
        }
        match &self.cgroup {
            Some(cgroup) => {
                let memory = cgroup.memory();
                Figures {
                    memory_bytes: memory.used(),
                    cache_bytes: memory.cache,
                    tasks: cgroup.tasks(),
                    ..disk
                }
            }
            None => {
                let Readings { memory_bytes, tasks, .. } = Readings::of(&self.folder);
                Figures { memory_bytes, tasks, ..disk }
            }
        }
    }

    fn history_path(&self) -> PathBuf {
        self.folder.path().join(HISTORY_FILE)
    }
}

/// A count that rises with the work of the sandbox's processes.
pub(super) fn cpu_time(sandbox: &Handles, has_own_kernel: bool) -> Duration {
    // A machine that lies only gets itself paused.
    if let Some(inside) = sandbox.look_inside() {
        return inside.cpu_time;
    }
    let total = sandbox.total_cpu_time();
    let kernel =
        has_own_kernel.then(|| cpu_time_of(sandbox.folder.read_pid()?)).flatten().unwrap_or_default();
    total.saturating_sub(kernel - kernel / KERNEL_TIME_DIVISOR)
}

/// Of all the threads of a process. The ticks in `/proc` are too coarse for half a second.
#[expect(unsafe_code, reason = "rustix cannot read the clock of another process")]
fn cpu_time_of(pid: i32) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call only writes to the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &raw mut clock) == 0 && libc::clock_gettime(clock, &raw mut time) == 0
    };
    is_read.then_some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
}

pub(super) async fn measure(sandbox: &Handles) -> SandboxUsage {
    let mut usage = SandboxUsage::default();
    usage.memory_limit_bytes = sandbox.spec.memory_bytes();
    if let Some(cgroup) = &sandbox.cgroup {
        let (began, before) = (Instant::now(), cgroup.cpu_time());
        sleep(CPU_SAMPLE).await;
        usage.cpu_millis =
            (cgroup.cpu_time().saturating_sub(before).div_duration_f64(began.elapsed()) * 1000.0) as u32;
    }
    let levels = sandbox.levels();
    usage.memory_bytes = levels.memory_bytes;
    usage.cache_bytes = levels.cache_bytes;
    usage.tasks = levels.tasks.try_into().unwrap_or(u32::MAX);
    let DiskSize { used, total } = measure_disk(sandbox).await;
    usage.disk_bytes = used;
    usage.disk_limit_bytes = total;
    usage
}

pub(super) async fn measure_disk(sandbox: &Handles) -> DiskSize {
    ask_for_disk(sandbox).await.unwrap_or_else(|| disk_size(sandbox))
}

async fn ask_for_disk(sandbox: &Handles) -> Option<DiskSize> {
    if sandbox.disk().is_some() || sandbox.freezer.as_ref().is_some_and(|freezer| freezer.is_paused()) {
        return None;
    }
    serde_json::from_slice(&sandbox.ask_guest(Method::GET, DISK_PATH).await.ok()?).ok()
}

/// The disk as the host sees it. Of a root in memory the host knows only the sum with `/dev/shm`.
fn disk_size(sandbox: &Handles) -> DiskSize {
    if let Some(disk) = sandbox.disk() {
        return disk.size().unwrap_or_default();
    }
    let total = sandbox.spec.memory_disk_bytes();
    DiskSize { used: sandbox.cgroup.as_ref().map_or(0, |cgroup| cgroup.memory().shared).min(total), total }
}

/// The kernel only counts how often a limit was hit, so this remembers when each count last rose.
#[derive(Default)]
pub(super) struct LimitsHit {
    forks: Counter,
    kills: Counter,
}

#[derive(Default)]
struct Counter {
    count: u64,
    rose_at: Option<Instant>,
}

impl Counter {
    fn rose_lately(&mut self, count: u64) -> bool {
        if count > self.count {
            *self = Self { count, rose_at: Some(Instant::now()) };
        }
        self.rose_at.is_some_and(|time| time.elapsed() < REMEMBER_FOR)
    }
}

impl LimitsHit {
    pub fn message(&mut self, sandbox: &Handles) -> Option<String> {
        let (refused_forks, kills_for_memory) = match (sandbox.look_inside(), &sandbox.cgroup) {
            (Some(inside), _) => (inside.refused_forks, inside.kills_for_memory),
            (None, Some(cgroup)) => (cgroup.refused_forks(), cgroup.kills_for_memory()),
            (None, None) => {
                let readings = Readings::of(&sandbox.folder);
                (readings.times_at_task_limit, readings.kills_for_memory)
            }
        };
        let mut causes = Vec::new();
        if self.forks.rose_lately(refused_forks) {
            causes.push(format!("it reached its limit of {MAX_TASKS} processes and threads"));
        }
        if self.kills.rose_lately(kills_for_memory) {
            let limit = sandbox.spec.limits.memory_mib;
            causes.push(format!("a process was killed because it ran out of its {limit} MiB of memory"));
        }
        let DiskSize { used, total } = disk_size(sandbox);
        if used > 0 && total.saturating_sub(used) < LEAST_FREE_BYTES {
            causes.push(format!("its disk of {} MiB is full", total >> 20));
        } else if let Some(Ok(usage)) = sandbox.disk().map(|disk| disk.usage())
            && usage.free_bytes < LEAST_FREE_BYTES
        {
            causes.push("its worker's disk is full".to_owned());
        }
        causes.extend(sandbox.volume_messages().values().cloned());
        (!causes.is_empty()).then(|| causes.join("; "))
    }
}
