//! Stands in for a frozen guest: it runs outside the sandbox, and ends it after its deadline.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};

use super::{LEASE_POLL, inherit, time_left};
use crate::handover::{KEPT_FD, LEASE_FD, Lease, OUTCOME_FD, Outcome, SWITCH_FD};
use crate::protocol::to_json;

/// `thaw` is the word that the freezer's switch takes.
pub(super) fn run(thaw: &str) -> io::Result<()> {
    let guest = inherit(KEPT_FD)?;
    let [lease, mut switch, mut outcome] =
        [inherit(LEASE_FD)?, inherit(SWITCH_FD)?, inherit(OUTCOME_FD)?].map(File::from);
    // The agent dismisses it by removing the file that is its standard input.
    while rustix::fs::fstat(io::stdin())?.st_nlink > 0 {
        let left = time_left(Lease::read(&lease)?);
        if left == Duration::ZERO {
            // A full disk on the host must not keep the sandbox alive.
            let _ = outcome.write_all(&to_json(&Outcome::Expired));
            let _ = pidfd_send_signal(&guest, Signal::KILL);
            // Under cgroups v1 a frozen process cannot die.
            return switch.write_all(thaw.as_bytes());
        }
        let wait = Timespec::try_from(left.min(LEASE_POLL)).map_err(io::Error::other)?;
        if poll(&mut [PollFd::new(&guest, PollFlags::IN)], Some(&wait)) == Ok(1) {
            break;
        }
    }
    Ok(())
}
