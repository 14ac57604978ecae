//! Holds a running sandbox to the latest order, and freezes it at its deadline with no word from the server.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::SandboxUid;
use sandfleet_events::agent::Cause;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, info_span};

use crate::driver::Driver;
use crate::instances::Instances;
use crate::lease::Lease;
use crate::metrics::METRICS;
use crate::runtime::Instance;
use crate::status::{DesiredState, StatusSender, StatusUpdate};

/// Timers stand still while a machine is suspended, so the uptime is read again this often.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const LIMIT_POLL_INTERVAL: Duration = Duration::from_secs(2);
const REPEATED_EVERY_POLLS: u32 = 5;
/// Longer than the longest that the server waits between two changes.
const REPEATED_FOR_POLLS: u32 = 180;

/// What the tasks of one worker's sandboxes share.
pub(crate) struct Supervisor<D> {
    pub driver: Arc<D>,
    pub instances: Arc<Instances>,
    pub updates: StatusSender,
}

/// A limit message is reported when it changes, and again for a while, since the server may not have taken it.
#[derive(Default)]
struct LimitReporter {
    last: Option<String>,
    /// None until the message first changes.
    polls_since_change: Option<u32>,
}

impl LimitReporter {
    fn should_report(&mut self, message: Option<String>) -> bool {
        let polls = if message == self.last {
            self.polls_since_change.map(|polls| polls.saturating_add(1))
        } else {
            Some(0)
        };
        self.last = message;
        self.polls_since_change = polls;
        polls.is_some_and(|polls| polls <= REPEATED_FOR_POLLS && polls.is_multiple_of(REPEATED_EVERY_POLLS))
    }
}

impl<D: Driver> Supervisor<D> {
    pub fn send(&self, uid: SandboxUid, update: StatusUpdate) {
        // A node that has stopped leaves its sandboxes to the agent's next run.
        let _ = self.updates.send((uid, update));
    }

    /// Returns once the sandbox has ended and is removed, or its node has stopped.
    pub async fn supervise(
        &self,
        uid: SandboxUid,
        instance: Arc<dyn Instance>,
        mut lease: Lease,
        mut desired: watch::Receiver<DesiredState>,
    ) {
        if D::HAS_GUEST {
            self.instances.insert(uid, &instance);
        }
        self.send(uid, StatusUpdate::LeaseInForce(lease));
        METRICS.sandboxes.inc();
        let mut limits = LimitReporter::default();
        let mut next_poll = Instant::now() + LIMIT_POLL_INTERVAL;
        let is_expired = loop {
            // This comes before any renewal, because by now the guest may be ending the sandbox itself.
            let uptime = self.driver.uptime();
            if lease.time_to_keep(uptime).is_zero() {
                break true;
            }
            let DesiredState::Run(wanted) = *desired.borrow_and_update() else { break false };
            let wanted = wanted.as_of(uptime);
            let mut delay = wanted.time_to_next_step(uptime).min(LONGEST_SLEEP);
            if wanted != lease {
                let is_frozen = wanted.is_frozen();
                let setting = if is_frozen { instance.freeze(wanted) } else { instance.run(wanted) };
                match setting
                    .instrument(info_span!("set_lease", %uid, version = wanted.version, is_frozen))
                    .await
                {
                    Ok(()) => {
                        if std::mem::replace(&mut lease, wanted).version != wanted.version {
                            self.send(uid, StatusUpdate::LeaseInForce(lease));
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
                () = instance.ended() => break false,
                changed = desired.changed() => if changed.is_err() { return },
                () = sleep(delay) => {}
                () = sleep_until(next_poll), if D::HAS_GUEST => {
                    next_poll = Instant::now() + LIMIT_POLL_INTERVAL;
                    if limits.should_report(instance.limit_message()) {
                        self.send(uid, StatusUpdate::LimitReached(limits.last.clone()));
                    }
                }
            }
        };
        let mut exit = instance.end().instrument(info_span!("end_sandbox", %uid)).await;
        if is_expired && exit.exit_code.is_none() {
            exit.cause = Some(Cause::Expired);
            exit.message = None;
        }
        METRICS.note_exit(exit.cause);
        self.send(uid, StatusUpdate::Exited(Box::new(exit)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_reported_at_each_change_and_repeated_only_for_a_while() {
        let mut reporter = LimitReporter::default();
        let mut told = |message: Option<&str>, polls| {
            (0..polls).filter(|_| reporter.should_report(message.map(str::to_owned))).count()
        };
        assert_eq!(
            [told(None, 500), told(Some("full"), 1), told(Some("full"), 5), told(None, 500)],
            [0, 1, 1, 37]
        );
    }
}
