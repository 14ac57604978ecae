//! Stands in for a guest that is frozen, or that its sandbox can tamper with. A keeper runs outside the sandbox, and
//! holds the sandbox to its lease.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process, pidfd_send_signal};
use sandfleet_guest_protocol::handover::{
    KEPT_FD, KILLED, LEASE_FD, OUTCOME_FD, OUTPUT_FD, Outcome, SWITCH_FD, inherit,
};
use sandfleet_guest_protocol::lease::Lease;
use sandfleet_guest_protocol::to_json;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Far more than a guest writes to either of its files, which are on the host's disk.
const MAX_FILE_BYTES: u64 = 4 << 20;
const BYTES_PER_BLOCK: u64 = 512;

/// A dump of the sandbox's memory locks its lease, and has the freezer to itself until it ends.
fn is_being_dumped(lease: &File) -> bool {
    let is_locked = matches!(lease.try_lock_shared(), Err(TryLockError::WouldBlock));
    let _ = lease.unlock();
    is_locked
}

/// They would otherwise run from the thaw until the guest has died, though the sandbox may be running elsewhere by now.
/// A frozen process cannot end, so each pid is still its own.
fn kill_frozen_members() -> io::Result<()> {
    let list = fs::read_link(format!("/proc/self/fd/{SWITCH_FD}"))?.with_file_name("cgroup.procs");
    for pid in fs::read_to_string(list)?.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
        let _ = kill_process(pid, Signal::KILL);
    }
    Ok(())
}

/// `freeze` and `thaw` are the words that the freezer's switch takes.
pub(super) fn run(freeze: &[u8], thaw: &[u8]) -> io::Result<()> {
    let guest = inherit(KEPT_FD)?;
    let [lease, output, mut outcome, mut switch] =
        [inherit(LEASE_FD)?, inherit(OUTPUT_FD)?, inherit(OUTCOME_FD)?, inherit(SWITCH_FD)?].map(File::from);
    let is_too_large =
        |file: &File| file.metadata().is_ok_and(|file| file.blocks() * BYTES_PER_BLOCK > MAX_FILE_BYTES);
    let interval = Timespec::try_from(POLL_INTERVAL).map_err(io::Error::other)?;
    let mut has_frozen = false;
    let mut seems_dismissed = false;
    let verdict = loop {
        let is_gone = poll(&mut [PollFd::new(&guest, PollFlags::IN)], Some(&interval)) == Ok(1);
        // The agent dismisses a keeper by removing the file that is its standard input. If the lease's file is gone
        // too, by the next poll, someone has deleted the folder, and only the keeper can still end the sandbox.
        let is_dismissed = rustix::fs::fstat(io::stdin())?.st_nlink == 0 && lease.metadata()?.nlink() > 0;
        if is_gone || (is_dismissed && seems_dismissed) {
            return Ok(());
        }
        seems_dismissed = is_dismissed;
        if is_dismissed || is_being_dumped(&lease) {
            continue;
        }
        let lease = Lease::read(&lease)?;
        if lease.is_over() {
            break Outcome::Expired;
        }
        // The freezer is the agent's to set once the lease says that the sandbox is frozen.
        let must_freeze = !lease.is_frozen && lease.time_to_run().is_zero();
        if must_freeze || (has_frozen && !lease.is_frozen) {
            switch.write_all(if must_freeze { freeze } else { thaw })?;
        }
        has_frozen = must_freeze;
        if is_too_large(&output) || is_too_large(&outcome) {
            let _ = output.set_len(0);
            let message = Some("it was killed for flooding its guest's own files".to_owned());
            break Outcome::Exited { exit_code: KILLED, message };
        }
    };
    // A full disk on the host must not keep the sandbox alive.
    let _ = outcome.set_len(0).and_then(|()| outcome.write_all(&to_json(&verdict)));
    if Lease::read(&lease).is_ok_and(|lease| lease.is_frozen) {
        let _ = kill_frozen_members();
    }
    let _ = pidfd_send_signal(&guest, Signal::KILL);
    // Under cgroups v1 a frozen process cannot die.
    switch.write_all(thaw)
}
