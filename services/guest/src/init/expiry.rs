//! Holds a sandbox to its lease where no agent does: it is stopped at its deadline, and ended a while later.

use std::io;
use std::time::Duration;

use tokio::time::sleep;

use crate::processes::{Processes, procfs};

/// A lease can be shortened, so it is read again at least this often.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// While the sandbox is overdue, so that a renewal wakes it soon.
const OVERDUE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A timer can undo `SIGSTOP`. An overdue sandbox that is found awake this often, or that takes this many
/// clock ticks of CPU, will not stand still, and is ended.
const MOST_POLLS_AWAKE: u32 = 20;
const MOST_CPU_TICKS: u64 = 100;

struct Overdue {
    polls_awake: u32,
    cpu_ticks_before: u64,
}

/// Returns when the sandbox is to end as expired.
pub(super) async fn until_over(processes: &Processes) -> io::Result<()> {
    let mut overdue: Option<Overdue> = None;
    loop {
        if let Some(overdue) = &mut overdue {
            overdue.polls_awake += u32::from(procfs::is_any_awake());
            let cpu_ticks = procfs::cpu_ticks().saturating_sub(overdue.cpu_ticks_before);
            if overdue.polls_awake > MOST_POLLS_AWAKE || cpu_ticks > MOST_CPU_TICKS {
                return Ok(());
            }
        }
        let lease = processes.follow_lease()?;
        if processes.has_keeper() {
            sleep(POLL_INTERVAL).await;
        } else if lease.is_over() {
            return Ok(());
        } else if lease.time_to_run().is_zero() {
            overdue.get_or_insert_with(|| Overdue { polls_awake: 0, cpu_ticks_before: procfs::cpu_ticks() });
            sleep(OVERDUE_POLL_INTERVAL).await;
        } else {
            overdue = None;
            sleep(lease.time_to_run().min(POLL_INTERVAL)).await;
        }
    }
}
