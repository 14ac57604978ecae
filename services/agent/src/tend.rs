//! Sees one sandbox through its life, and freezes it at its deadline with no word from the server.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::Uid;
use sandfleet_events::agent::Cause;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::driver::{Driver, Exit, Sandbox};
use crate::lease::Lease;
use crate::metrics::METRICS;

/// Timers stand still while a machine is suspended, so the uptime is read again this often.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const STRAIN_PERIOD: Duration = Duration::from_secs(2);
const REPEATED_EVERY_POLLS: u32 = 5;
/// Longer than the server's longest pause between two changes.
const REPEATED_FOR_POLLS: u32 = 180;

/// What the latest order wants of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wish {
    Run(Lease),
    Stop,
}

#[derive(Debug)]
pub(crate) enum News {
    /// Its start is slow, and goes on.
    Starting,
    /// This lease is in force.
    Holds(Lease),
    Strained(Option<String>),
    Exited(Box<Exit>),
    Failed(String),
}

/// Each sandbox sends one for each order, one at its end, and at most one each second, which bounds the channel.
pub(crate) type Newswire = mpsc::UnboundedSender<(Uid, News)>;

/// Tells of a sandbox's strain when it changes, and again for a while, since the server may not have taken it.
#[derive(Default)]
struct StrainWatch {
    last: Option<String>,
    /// None until it first changes.
    polls_since_change: Option<u32>,
}

impl StrainWatch {
    fn is_worth_telling(&mut self, strain: Option<String>) -> bool {
        let polls = if strain == self.last {
            self.polls_since_change.map(|polls| polls.saturating_add(1))
        } else {
            Some(0)
        };
        (self.last, self.polls_since_change) = (strain, polls);
        polls.is_some_and(|polls| polls <= REPEATED_FOR_POLLS && polls.is_multiple_of(REPEATED_EVERY_POLLS))
    }
}

pub(crate) async fn tend<D: Driver>(
    driver: Arc<D>,
    uid: Uid,
    mut sandbox: D::Sandbox,
    mut lease: Lease,
    mut wishes: watch::Receiver<Wish>,
    wire: Newswire,
) {
    let _ = wire.send((uid, News::Holds(lease)));
    METRICS.sandboxes.inc();
    let (mut is_expired, mut strain) = (false, StrainWatch::default());
    let mut next_poll = Instant::now() + STRAIN_PERIOD;
    loop {
        // This comes before any renewal, because by now the guest may be ending the sandbox itself.
        let uptime = driver.uptime();
        if lease.time_to_keep(uptime).is_zero() {
            is_expired = true;
            break;
        }
        let Wish::Run(wanted) = *wishes.borrow_and_update() else { break };
        let wanted = wanted.as_of(uptime);
        let mut delay = wanted.time_to_next_step(uptime).min(LONGEST_SLEEP);
        if wanted != lease {
            match sandbox.set_lease(wanted).await {
                Ok(()) => {
                    if std::mem::replace(&mut lease, wanted).version != wanted.version {
                        let _ = wire.send((uid, News::Holds(lease)));
                    }
                    continue;
                }
                // A slow guest must not cost the sandbox its time.
                Err(error) => {
                    tracing::warn!(%uid, "cannot change a lease: {error}");
                    lease.kept_until = lease.kept_until.max(wanted.kept_until);
                    delay = RETRY_DELAY;
                }
            }
        }
        tokio::select! {
            biased;
            () = sandbox.ended() => break,
            changed = wishes.changed() => if changed.is_err() { return },
            () = sleep(delay) => {}
            () = sleep_until(next_poll), if D::HAS_GUEST => {
                next_poll = Instant::now() + STRAIN_PERIOD;
                if strain.is_worth_telling(sandbox.strain()) {
                    let _ = wire.send((uid, News::Strained(strain.last.clone())));
                }
            }
        }
    }
    let mut exit = sandbox.remove().await;
    if is_expired && exit.exit_code.is_none() {
        (exit.cause, exit.message) = (Some(Cause::Expired), None);
    }
    METRICS.note_exit(exit.cause);
    let _ = wire.send((uid, News::Exited(Box::new(exit))));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strain_is_told_at_each_change_and_repeated_only_for_a_while() {
        let mut watch = StrainWatch::default();
        let mut told = |strain: Option<&str>, polls| {
            (0..polls).filter(|_| watch.is_worth_telling(strain.map(str::to_owned))).count()
        };
        assert_eq!(
            [told(None, 500), told(Some("full"), 1), told(Some("full"), 5), told(None, 500)],
            [0, 1, 1, 37]
        );
    }
}
