//! The sandbox's cgroup in its machine. It has the claim's limits, so that a sandbox which reaches one loses a process
//! and is told why, as on any driver. The worker's own cgroup holds the whole machine whatever root does to this one.

use std::fs::{self, File};
use std::io::{self, Read, Write};

use rustix::fs::OFlags;
use rustix::mount::{MountFlags, mount};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use sandfleet_guest_protocol::machine::{MachineSetup, Report};

use super::paths::open_in;

pub(super) const MOUNT_POINT: &str = "/sys/fs/cgroup";
const CONTROLLERS: &str = "cgroup.controllers";
const SUBTREE: &str = "cgroup.subtree_control";

pub(super) struct Cgroup(File);

impl Cgroup {
    pub fn create() -> io::Result<Self> {
        // With this option the sandbox can make cgroups of its own, and cannot raise its limits by mistake.
        mount("cgroup2", MOUNT_POINT, "cgroup2", MountFlags::empty(), c"nsdelegate")?;
        Self(File::open(MOUNT_POINT)?).pass_controllers_down()?;
        fs::create_dir_all(format!("{MOUNT_POINT}/sandbox/guest"))?;
        File::open(format!("{MOUNT_POINT}/sandbox")).map(Self)
    }

    fn read(&self, name: &str) -> String {
        let mut text = String::new();
        let _ = open_in(&self.0, name, OFlags::RDONLY).and_then(|mut file| file.read_to_string(&mut text));
        text
    }

    fn write(&self, name: &str, text: &str) -> io::Result<()> {
        open_in(&self.0, name, OFlags::WRONLY)?.write_all(text.as_bytes())
    }

    fn pass_controllers_down(&self) -> io::Result<()> {
        let all: String =
            self.read(CONTROLLERS).split_whitespace().map(|name| ["+", name, " "].concat()).collect();
        self.write(SUBTREE, &all)
    }

    pub fn limit(&self, setup: &MachineSetup) -> io::Result<()> {
        self.write("memory.max", &setup.memory_bytes.to_string())?;
        self.write("pids.max", &setup.max_tasks.to_string())
    }

    /// Makes this cgroup the top of all that the process sees. The process itself goes one below, since a container's
    /// cgroup gets no controller from a parent that has processes.
    #[expect(unsafe_code, reason = "there is no safe unshare")]
    pub fn join(&self) -> io::Result<()> {
        self.write("cgroup.procs", "0")?;
        // SAFETY: this flag leaves descriptors as they are.
        unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
        self.write("guest/cgroup.procs", "0")?;
        self.pass_controllers_down()
    }

    pub fn measure(&self, report: &mut Report) {
        let number = |name| self.read(name).trim().parse::<u64>().unwrap_or(0);
        let memory = self.read("memory.stat");
        report.cache_bytes = figure_in(&memory, "active_file") + figure_in(&memory, "inactive_file");
        report.memory_bytes = number("memory.current").saturating_sub(report.cache_bytes);
        report.tasks = number("pids.current");
        report.cpu_micros = figure_in(&self.read("cpu.stat"), "usage_usec");
        report.kills_for_memory = figure_in(&self.read("memory.events"), "oom_kill");
        // Before Linux 6.11 a refusal counts for the process's cgroup, and not for the one with the limit.
        let [own, below] =
            ["pids.events", "guest/pids.events"].map(|name| figure_in(&self.read(name), "max"));
        report.refused_forks = own.max(below);
    }
}

fn figure_in(table: &str, key: &str) -> u64 {
    table.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}
