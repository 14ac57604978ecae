//! Keeps free space ahead of what a sandbox writes, and gives the host back what the sandbox does not need.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::disk::Disk;
use crate::space::{Account, Resize, Usage};

/// A disk is measured again before a writer of this speed could have filled it.
const FASTEST_BYTES_PER_SECOND: f64 = (4_u64 << 30) as f64;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
/// A disk counts as being written for this long after it grew fuller by `WRITTEN_BYTES`.
const WRITING_FOR: Duration = Duration::from_secs(10);
const WRITTEN_BYTES: u64 = 1 << 20;

/// Has the host allocate all that the sandbox can write, and keeps it so for as long as the disk has an owner. If the
/// host lacks the space, the sandbox is left none until it has. This blocks.
pub(super) fn start(disk: &Arc<Disk>, account: &Arc<Account>) -> io::Result<()> {
    let secured = secure(disk, account);
    if secured.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Unsupported) {
        // No new sandbox starts on such a host. One that runs already goes on as it did.
        disk.balloon().remove()?;
    } else {
        tokio::spawn(supervise(Arc::downgrade(disk), Arc::downgrade(account)));
    }
    secured
}

fn secure(disk: &Disk, account: &Account) -> io::Result<()> {
    let balloon = disk.balloon();
    let mut outcome = Ok(());
    for free_bytes in [account.wanted_bytes(disk.usage()?), account.promised_bytes()] {
        balloon.inflate(disk.usage()?.free_bytes.saturating_sub(free_bytes))?;
        outcome = back(disk, account);
        if outcome.is_ok() {
            account.settle(disk.usage()?.free_bytes);
            return outcome;
        }
    }
    balloon.inflate(disk.usage()?.free_bytes)?;
    let _ = back(disk, account);
    account.settle(0);
    outcome
}

fn back(disk: &Disk, account: &Account) -> io::Result<()> {
    let unbacked_bytes = disk.balloon().unbacked_bytes()?;
    if !account.set_aside(unbacked_bytes) {
        return Err(io::Error::new(io::ErrorKind::StorageFull, "the worker's disk is full"));
    }
    match disk.balloon().back_the_rest() {
        // A full XFS refuses even what it has allocated already.
        Err(error) if error.kind() == io::ErrorKind::StorageFull && unbacked_bytes == 0 => Ok(()),
        backed => backed,
    }
}

async fn supervise(disk: Weak<Disk>, account: Weak<Account>) {
    let mut writing = Writing::default();
    let mut interval = SHORTEST_INTERVAL;
    let mut has_failed = false;
    let mut last_usage = Usage::default();
    let mut next_plan = Instant::now();
    loop {
        sleep(interval).await;
        let Some((disk, account)) = disk.upgrade().zip(account.upgrade()) else { return };
        let Ok(mut usage) = disk.usage() else { continue };
        usage.is_writing = writing.is_on(usage.used_bytes);
        let until_full = Duration::from_secs_f64(usage.free_bytes as f64 / FASTEST_BYTES_PER_SECOND);
        interval = match usage.withheld_bytes {
            0 => LONGEST_INTERVAL,
            _ => until_full.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
        };
        if std::mem::replace(&mut last_usage, usage) == usage && Instant::now() < next_plan {
            continue;
        }
        next_plan = Instant::now() + LONGEST_INTERVAL;
        let outcome = adjust(disk, account, usage).await;
        if !has_failed && let Err(error) = &outcome {
            tracing::warn!("cannot set space aside for a sandbox's disk: {error}");
        }
        has_failed = outcome.is_err();
    }
}

async fn adjust(disk: Arc<Disk>, account: Arc<Account>, usage: Usage) -> io::Result<()> {
    if disk.balloon().unbacked_bytes()? > 0 {
        return spawn_blocking(move || secure(&disk, &account)).await?;
    }
    let Some(resize) = account.plan(usage) else { return Ok(()) };
    let resizing = spawn_blocking(move || {
        let resized = match resize {
            // What the host allocated before it ran out is given back.
            Resize::Grow(bytes) => {
                disk.balloon().deflate(bytes).inspect_err(|_| drop(disk.balloon().inflate(0)))
            }
            Resize::Shrink(bytes) => {
                // The sandbox may have written since it was measured, and keeps its promise.
                let lent_bytes = disk.usage()?.free_bytes.saturating_sub(usage.free_bytes - bytes);
                disk.balloon().inflate(bytes.min(lent_bytes))
            }
        };
        account.settle(disk.usage()?.free_bytes);
        resized
    });
    resizing.await?
}

#[derive(Default)]
struct Writing {
    least_used_bytes: Option<u64>,
    until: Option<Instant>,
}

impl Writing {
    fn is_on(&mut self, used_bytes: u64) -> bool {
        let least = self.least_used_bytes.get_or_insert(used_bytes);
        if used_bytes >= *least + WRITTEN_BYTES {
            *least = used_bytes;
            self.until = Some(Instant::now() + WRITING_FOR);
        }
        *least = used_bytes.min(*least);
        self.until.is_some_and(|until| Instant::now() < until)
    }
}
