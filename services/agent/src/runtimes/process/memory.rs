//! Saves a sandbox's memory and processes, by its runtime's checkpointer.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use sandfleet_events::Platform;
use tokio::task::spawn_blocking;

use super::cancellable::Interest;
use super::checkpointer::{Dump, check_room};
use super::files::Standstill;
use super::handles::{GONE, Handles};
use super::launcher::Profile;
use super::pagemap::{Process, pid_namespace_of};
use super::pidfd::is_alive;
use super::volumes::MountNamespace;
use super::{platform, resident_pages};
use crate::cgroups::Cgroup;
use crate::network::{EgressFiles, OpenConnections};
use crate::runtime::SaveError;

/// A dump or a restore works within the sandbox's cgroup, and must not push it over its limit.
pub(super) const EXTRA_MEMORY_MIB: u32 = 64;
/// An empty file in the memory of a sandbox that had an uplink. Its sockets can be restored only with that device.
pub(super) const HAD_UPLINK: &str = "uplink";
const PRECOPIED_PAGES: &str = "pages";

pub(super) struct Dumped {
    /// The sandbox has not run since.
    pub standstill: Standstill,
    pub platform: Platform,
    /// About how much was written.
    pub bytes: u64,
}

pub(super) async fn save(
    profile: &'static Profile,
    sandbox: &Handles,
    standstill: Standstill,
    into: PathBuf,
    room_bytes: u64,
) -> Result<Dumped, SaveError> {
    let cannot = |why: &'static str| SaveError::Memory(anyhow!(why));
    let checkpointer = profile.checkpointer.ok_or_else(|| cannot("its driver keeps files, and no memory"))?;
    let program =
        sandbox.program.ok_or_else(|| cannot("an earlier release started it, which saved no memory"))?;
    let (freezer, cgroup) = sandbox.freezer.as_ref().zip(sandbox.cgroup.clone()).context(GONE)?;
    let (guest, pid) = sandbox.guest.clone().zip(sandbox.folder.read_pid()).context(GONE)?;
    let memory = cgroup.memory();
    let bytes = memory.used();
    check_room(bytes, room_bytes)?;
    if !sandbox.volumes.is_empty() {
        MountNamespace::open(profile, &sandbox.folder, Some(&cgroup))?.save(&sandbox.volumes, &into)?;
    }

    let (folder, spec, has_uplink) = (sandbox.folder.clone(), sandbox.spec, sandbox.has_uplink);
    let (memory_mib, cpu_millis, loan) = (sandbox.host_memory_mib, sandbox.cpu_millis, freezer.lend());
    let dump = move || -> Result<Platform, SaveError> {
        let own = platform::describe(profile.driver, checkpointer).map_err(SaveError::Memory)?;
        let dump = Dump { lock: folder.lock_for_dump()?, folder, spec, pid, cgroup, into, room_bytes };
        set_limits(&dump.cgroup, memory_mib.saturating_add(EXTRA_MEMORY_MIB), None);
        let connections = OpenConnections::read(dump.folder.path());
        // If the guest still lives, the pid is its own.
        let dumped = if is_alive(&guest) { checkpointer.dump(&dump) } else { Ok(()) };
        set_limits(&dump.cgroup, memory_mib, cpu_millis);
        if !is_alive(&guest) {
            return Err(anyhow!(GONE).into());
        }
        dumped?;
        dump.folder.save_results(&dump.into)?;
        EgressFiles(dump.folder.path()).carry_to(&dump.into)?;
        if has_uplink {
            File::create(dump.into.join(HAD_UPLINK))?;
            connections.save(dump.folder.path(), &dump.into)?;
        }
        Ok(Platform { guest: Some(program), host: own.host.filter(|_| !spec.needs_image()), ..own })
    };
    let held_writes = sandbox.hold_writes();
    let dumping = spawn_blocking(move || {
        let platform = dump();
        drop(loan);
        drop(held_writes);
        platform.map(|platform| Dumped { standstill, platform, bytes })
    });
    let dumped = dumping.await.map_err(io::Error::from)??;
    freezer.until_still().await?;
    Ok(dumped)
}

/// Writes the pages that a dump of the running sandbox would have now.
pub(super) async fn precopy(
    profile: &'static Profile,
    sandbox: &Handles,
    into: PathBuf,
    room_bytes: u64,
) -> anyhow::Result<()> {
    let is_dumped = profile.checkpointer.context("its driver keeps no memory")?.dumped_mappings();
    let (guest, pid) = sandbox.guest.as_ref().zip(sandbox.folder.read_pid()).context(GONE)?;
    let cgroup = sandbox.cgroup.clone().context(GONE)?;
    let namespace = pid_namespace_of(pid)?;
    // If the guest still lives, the pid was its own.
    ensure!(is_alive(guest), GONE);
    let interest = Interest::default();
    let out = interest.in_writes_to(File::create_new(into.join(PRECOPIED_PAGES))?);
    let max_bytes = (u64::from(sandbox.host_memory_mib) << 20).min(room_bytes);
    let copying = spawn_blocking(move || {
        let processes = cgroup.members().into_iter().filter_map(|pid| Process::open(pid, &namespace));
        resident_pages::copy(processes, is_dumped, max_bytes, out)
    });
    Ok(copying.await??)
}

/// For a sandbox whose agent may have died during a dump.
pub(super) fn reimpose_limits(sandbox: &Handles) {
    if let Some(cgroup) = sandbox.cgroup.as_ref().filter(|_| sandbox.program.is_some()) {
        set_limits(cgroup, sandbox.host_memory_mib, sandbox.cpu_millis);
    }
}

fn set_limits(cgroup: &Cgroup, memory_mib: u32, cpu_millis: Option<u32>) {
    let outcomes = [cgroup.limit_memory(memory_mib), cgroup.limit_cpu(cpu_millis)];
    // A sandbox that has ended has no cgroup.
    for error in
        outcomes.into_iter().filter_map(Result::err).filter(|error| error.kind() != io::ErrorKind::NotFound)
    {
        tracing::warn!("cannot set a sandbox's limits around a dump: {error}");
    }
}
