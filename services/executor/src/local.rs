//! Provider `local`: a machine is an agent process on this host, with a folder of its own.
//!
//! Like machines, the agents outlive the executor. Each has its machine's file as standard input, which finds
//! it again with no pid that could have been reused.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};
use sandfleet_events::agent::MAX_ROSTER;
use sandfleet_events::executor::{Machine, MachineState};
use sandfleet_events::{Creation, Resources, WorkerId};
use tokio::process::Command;

use crate::joining::JoinToken;
use crate::provider::Provider;

/// Holds the machine's group.
const MACHINE_FILE: &str = "machine";
/// Tells an agent that has died from one that a dying executor never started.
const STARTED_FILE: &str = "started";
const TRASH_FOLDER: &str = "trash";
const LOG_FILE: &str = "agent.log";
const STOP_CHECKS: u32 = 100;
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What the provider needs to know of the agent's program.
pub trait Agents: Send + Sync + 'static {
    /// The command for an agent of the pool, without what differs between machines.
    fn command(&self) -> Command;

    /// Ends the sandboxes that a stopped agent has left in its data folder.
    fn remove_sandboxes(&self, data: &Path) -> impl Future<Output = anyhow::Result<()>> + Send;
}

pub struct LocalProvider<A> {
    machines: PathBuf,
    agents: A,
    join_token: JoinToken,
}

fn create_private(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

impl<A: Agents> LocalProvider<A> {
    /// The caller must keep other executors out of `data`.
    pub fn new(data: &Path, join_token: JoinToken, agents: A) -> io::Result<Self> {
        let machines = data.join("machines");
        create_private(&machines)?;
        Ok(Self { machines: machines.canonicalize()?, agents, join_token })
    }

    fn folder(&self, id: &WorkerId) -> PathBuf {
        self.machines.join(id.as_str())
    }

    fn empty_trash(&self) {
        let _ = fs::remove_dir_all(self.machines.with_file_name(TRASH_FOLDER));
    }

    /// By their machine's folder.
    fn agent_pids(&self) -> io::Result<HashMap<PathBuf, Pid>> {
        let agent = |process: fs::DirEntry| {
            let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
            let input = fs::read_link(process.path().join("fd/0")).ok()?;
            let folder = input
                .parent()
                .filter(|_| input.starts_with(&self.machines) && input.ends_with(MACHINE_FILE))?;
            Some((folder.to_owned(), pid))
        };
        Ok(fs::read_dir("/proc")?.flatten().filter_map(agent).collect())
    }

    async fn stop_agent(&self, folder: &Path) -> anyhow::Result<()> {
        for check in 0..2 * STOP_CHECKS {
            let Some(&pid) = self.agent_pids()?.get(folder) else { return Ok(()) };
            let _ = kill_process(pid, if check < STOP_CHECKS { Signal::TERM } else { Signal::KILL });
            tokio::time::sleep(STOP_CHECK_INTERVAL).await;
        }
        bail!("its agent does not stop")
    }
}

impl<A: Agents> Provider for LocalProvider<A> {
    async fn create(&self, machine: &Creation) -> anyhow::Result<()> {
        let folder = self.folder(&machine.id);
        create_private(&folder)?;
        fs::write(folder.join(MACHINE_FILE), machine.group.as_str())?;
        let log = File::create(folder.join(LOG_FILE))?;
        let mut agent = self.agents.command();
        self.join_token.hand_to(&mut agent)?;
        agent.args(["--id", machine.id.as_str(), "--group", machine.group.as_str(), "--data"]).arg(&folder);
        let Resources { cpu_millis, memory_mib, slots, .. } = machine.capacity;
        let sizes =
            [("cpu-millis", cpu_millis), ("memory-mib", memory_mib), ("slots", slots.min(MAX_ROSTER as u32))];
        agent.args(
            sizes.into_iter().filter(|&(_, size)| size > 0).map(|(name, size)| format!("--{name}={size}")),
        );
        agent.args(machine.labels.iter().map(|(key, value)| format!("--label={key}={value}")));
        // A group of its own, so that Ctrl-C stops only the executor.
        agent
            .stdin(File::open(folder.join(MACHINE_FILE))?)
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0);
        agent.spawn().context("cannot start its agent")?;
        Ok(fs::write(folder.join(STARTED_FILE), "")?)
    }

    async fn delete(&self, machine: &Machine) -> anyhow::Result<()> {
        let folder = self.folder(&machine.id);
        if machine.state == MachineState::Failed {
            let log = fs::read_to_string(folder.join(LOG_FILE)).unwrap_or_default();
            tracing::warn!(last_line = ?log.lines().last().unwrap_or_default(), "the agent of machine {} had died", machine.id);
        }
        self.stop_agent(&folder).await?;
        // A lost machine may still run sandboxes, which would end with a real machine.
        self.agents.remove_sandboxes(&folder).await?;
        if !folder.exists() {
            return Ok(());
        }
        // A crash must not leave half a folder, which no list would show.
        self.empty_trash();
        fs::rename(&folder, self.machines.with_file_name(TRASH_FOLDER))?;
        self.empty_trash();
        Ok(())
    }

    async fn list(&self) -> anyhow::Result<Vec<Machine>> {
        let agents = self.agent_pids()?;
        let machine = |folder: fs::DirEntry| {
            let id = folder.file_name().to_str()?.parse().ok()?;
            let folder = folder.path();
            let state = match agents.contains_key(&folder) {
                true => MachineState::Running,
                false => folder.join(STARTED_FILE).exists().then_some(MachineState::Failed)?,
            };
            Some(Machine::new(id, fs::read_to_string(folder.join(MACHINE_FILE)).ok()?.parse().ok()?, state))
        };
        let folders = fs::read_dir(&self.machines)
            .with_context(|| format!("cannot read {}", self.machines.display()))?;
        Ok(folders.flatten().filter_map(machine).collect())
    }
}
