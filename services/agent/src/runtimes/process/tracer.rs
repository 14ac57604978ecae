//! Under the freezer of cgroups v1, a tracer that attaches to a stopped thread waits for ever, since the thread cannot
//! wake to acknowledge it. A dump meets that in any sandbox with a suspended job.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use backon::BlockingRetryable;
use sandfleet_bus::internal::retry_policy;

use crate::cgroups::Cgroup;
use crate::procfs;

const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_micros(200);

/// If `tracer` waits so, this thaws that one thread for a moment. It is traced by now, and runs none of its own code.
pub(crate) fn unblock(cgroup: &Cgroup, tracer: u32) {
    let Some(thread) = awaited_by(tracer).filter(|&thread| tracer_of(thread) == Some(tracer)) else { return };
    let has_gone_on = || if awaited_by(tracer) == Some(thread) { Err(()) } else { Ok(()) };
    let policy = retry_policy(RETRY_DELAY, RETRY_DELAY).with_total_delay(Some(ACKNOWLEDGE_TIMEOUT));
    if let Err(error) = cgroup.with_thread_thawed(thread, || has_gone_on.retry(policy).call().unwrap_or(())) {
        tracing::warn!("cannot thaw a stopped thread for its dump: {error}");
    }
}

/// For a dump that an earlier run of the agent began.
pub(super) fn unblock_any(cgroup: &Cgroup) {
    let members = cgroup.members();
    let tracers: BTreeSet<_> = members.iter().filter_map(|pid| tracer_of(pid.cast_unsigned())).collect();
    let outsiders = tracers.into_iter().filter(|tracer| !members.contains(&tracer.cast_signed()));
    outsiders.for_each(|tracer| unblock(cgroup, tracer));
}

/// The file has the number and the arguments of the call that a process is blocked in.
fn awaited_by(tracer: u32) -> Option<u32> {
    let call = fs::read_to_string(format!("/proc/{tracer}/syscall")).ok()?;
    let rest = call.strip_prefix(&format!("{} {:#x} 0x", libc::SYS_ptrace, libc::PTRACE_SEIZE))?;
    u32::from_str_radix(rest.split(' ').next()?, 16).ok()
}

fn tracer_of(thread: u32) -> Option<u32> {
    procfs::number(&procfs::read(format!("/proc/{thread}/status")), "TracerPid:").filter(|&pid| pid != 0)
}
