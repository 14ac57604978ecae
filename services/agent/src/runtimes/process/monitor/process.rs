//! The life of a monitor: `sandfleet monitor PID MEMORY_MIB`, which only an agent starts.
//!
//! A monitor limits no address space, of which Node, Java and Go reserve far more than they use. It measures what the
//! sandbox holds, and kills as the kernel would.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use backon::BlockingRetryable;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, pidfd_send_signal, prlimit};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use sandfleet_bus::internal::retry_policy;
use sandfleet_guest_protocol::handover::inherit;

use super::memory::Meter;
use super::table::{self, GUEST};
use super::{GUEST_FD, HOLD_WORD, READINGS_FD, Readings, stop};
use crate::cgroups::MAX_TASKS;
use crate::child::say_ready;
use crate::host_users::become_user_of;

/// A sandbox is measured again before it could have reached its limit at this speed.
const FASTEST_BYTES_PER_SECOND: f64 = (4_u64 << 30) as f64;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(15);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
const EXIT_RETRY_DELAY: Duration = Duration::from_millis(1);
const READINGS_INTERVAL: Duration = Duration::from_secs(1);
/// A process whose fork was refused often exits before the next measurement.
const NEAR_TASK_LIMIT: u64 = MAX_TASKS as u64 - 8;

/// Returns when the sandbox has ended. Call it before any thread is started or file is opened.
pub fn run_monitor() -> anyhow::Result<()> {
    const MISUSED: &str = "only an agent starts a monitor";
    let words: Vec<_> = std::env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned()).collect();
    let [pid, task] = &words[..] else { bail!(MISUSED) };
    let pid = pid.parse().ok().filter(|pid| *pid > 1).and_then(Pid::from_raw).context(MISUSED)?;
    let guest = inherit(GUEST_FD).context(MISUSED)?;
    let readings = (task != HOLD_WORD).then(|| inherit(READINGS_FD)).transpose().context(MISUSED)?;

    become_user_of(pid.as_raw_pid()).context("cannot become the sandbox's user")?;
    let root = format!("/proc/{}/root", pid.as_raw_pid());
    let in_memory = [File::open(&root)?, File::open(format!("{root}/dev/shm"))?];
    // `table` and `memory` read the sandbox's own `/proc` from here.
    std::env::set_current_dir(format!("{root}/proc"))?;
    // If the guest still lives, the pid was its own.
    ensure!(!has_ended(&guest, Duration::ZERO), "its guest has ended");
    let Some(readings) = readings else { return stop::run(say_ready) };

    limit_tasks(pid).context("cannot limit its processes")?;
    // Only from inside can its System V memory and its sockets be seen. Linux before 5.8 refuses.
    let namespaces = ThreadNameSpaceType::USER
        | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION
        | ThreadNameSpaceType::NETWORK;
    let is_inside = move_into_thread_name_spaces(guest.as_fd(), namespaces).is_ok();
    let meter = Meter::new(task.parse::<u64>().context(MISUSED)? << 20, in_memory, is_inside);
    // An agent that has died meanwhile is no reason to leave.
    let _ = say_ready();
    watch(&guest, meter, &File::from(readings));
    Ok(())
}

fn has_ended(guest: &OwnedFd, wait: Duration) -> bool {
    poll(&mut [PollFd::new(guest, PollFlags::IN)], Some(&Timespec::try_from(wait).unwrap_or_default()))
        == Ok(1)
}

/// Commands inherit the guest's limit. Before Linux 5.14 it would count the user's processes outside the sandbox too.
fn limit_tasks(guest: Pid) -> io::Result<()> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    if version < vec![5, 14] {
        return Ok(());
    }
    let most = Some(getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(MAX_TASKS.into()));
    match prlimit(Some(guest), Resource::Nproc, Rlimit { current: most, maximum: most }) {
        // The guest has a lower one already.
        Ok(_) | Err(rustix::io::Errno::PERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Until the process has gone, what it holds would be taken for a reason to kill another.
fn kill_and_wait(pid: u32) {
    table::signal(pid, Signal::KILL);
    let has_gone = || if table::is_running(pid) { Err(()) } else { Ok(()) };
    let policy = retry_policy(EXIT_RETRY_DELAY, EXIT_RETRY_DELAY).with_total_delay(Some(EXIT_TIMEOUT));
    let _ = has_gone.retry(policy).call();
}

fn watch(guest: &OwnedFd, mut meter: Meter, file: &File) {
    let (mut readings, mut next_write) = (Readings::read(file), Instant::now());
    loop {
        let (began, processes) = (Instant::now(), table::processes());
        let measured = meter.measure(&processes);
        readings.memory_bytes = measured.bytes;
        readings.tasks = processes.iter().map(|process| process.threads).sum();
        readings.times_at_task_limit += u64::from(readings.tasks >= NEAR_TASK_LIMIT);
        let is_over = measured.bytes > meter.limit_bytes;
        readings.kills_for_memory += u64::from(is_over);
        // The agent reads why as soon as the sandbox ends. A full disk must not lift the limits.
        if is_over || began >= next_write {
            readings.cpu_millis = processes.iter().map(|process| table::cpu_millis(process.pid)).sum();
            let _ = readings.write(file);
            next_write = began + READINGS_INTERVAL;
        }
        if is_over {
            match measured.largest {
                Some(pid) => kill_and_wait(pid),
                None => drop(pidfd_send_signal(guest, Signal::KILL)),
            }
        }
        // Processes that began before the monitor, or on an old kernel, have no limit of their own.
        let mut tasks = readings.tasks;
        for process in processes.iter().rev().filter(|process| process.pid != GUEST) {
            if tasks <= MAX_TASKS.into() {
                break;
            }
            table::signal(process.pid, Signal::KILL);
            tasks -= process.threads;
        }
        let room = meter.limit_bytes.saturating_sub(measured.bytes) as f64;
        let until_full = Duration::from_secs_f64(room / FASTEST_BYTES_PER_SECOND);
        // With many processes, measuring takes at most a third of a core.
        if has_ended(guest, until_full.max(2 * began.elapsed()).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)) {
            return;
        }
    }
}
