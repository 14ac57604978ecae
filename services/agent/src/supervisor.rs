//! Holds a running sandbox to the latest order, and freezes it at its deadline with no word from the server.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sandfleet_events::WorkerId;
use sandfleet_events::agent::{Cause, EgressReport};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{Instrument, info_span};

use crate::driver::Driver;
use crate::idle::{IdleWatch, Sample};
use crate::instances::Instances;
use crate::lease::Lease;
use crate::metrics::METRICS;
use crate::resident::{Access, Resident};
use crate::runtime::{Allocation, Exit, Instance};
use crate::save::{Save, Saver};
use crate::status::{Attempt, DesiredEgress, DesiredState, EgressOrders, StatusSender, StatusUpdate};
use crate::turns::Turns;

/// Timers stand still while a machine is suspended, so the uptime is read again this often.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const LIMIT_POLL_INTERVAL: Duration = Duration::from_secs(2);
const REPEATED_EVERY_POLLS: u32 = 5;
/// Longer than the longest that the server waits between two changes.
const REPEATED_FOR_POLLS: u32 = 180;
/// Restores have turns of their own, so that none waits behind saves.
const RESTORES_AT_ONCE: usize = 4;

/// What the tasks of one worker's sandboxes share.
pub(crate) struct Supervisor<D> {
    pub driver: Arc<D>,
    pub instances: Arc<Instances>,
    pub saver: Arc<Saver<D>>,
    pub restores: Turns,
    updates: StatusSender,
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
    pub fn new(driver: Arc<D>, worker: WorkerId, updates: StatusSender) -> Self {
        Self {
            saver: Arc::new(Saver::new(Arc::clone(&driver), worker)),
            restores: Turns::new(RESTORES_AT_ONCE),
            instances: Arc::default(),
            driver,
            updates,
        }
    }

    pub fn send(&self, attempt: Attempt, update: StatusUpdate) {
        // A node that has stopped leaves its sandboxes to the agent's next run.
        let _ = self.updates.send((attempt, update));
    }

    /// From now on tunnels find the sandbox.
    pub fn admit(&self, allocation: Allocation, instance: Arc<dyn Instance>, lease: Lease) -> Arc<Resident> {
        let sandbox = Arc::new(Resident::new(allocation, instance, lease));
        if D::HAS_GUEST {
            self.instances.insert(&sandbox);
        }
        sandbox
    }

    /// Keeps the output of a sandbox that has ended, for its logs.
    pub fn retire(&self, attempt: Attempt, exit: &mut Exit) {
        if D::HAS_GUEST {
            self.instances.retire(attempt.uid, std::mem::take(&mut exit.output));
        }
    }

    /// Returns once the sandbox has ended and is removed, or its node has stopped.
    pub async fn supervise(
        &self,
        sandbox: Arc<Resident>,
        lease: Lease,
        mut desired: watch::Receiver<DesiredState>,
        mut egress: EgressOrders,
    ) {
        let attempt = Attempt::of(&sandbox.allocation);
        let mut life =
            Life { supervisor: self, sandbox: &sandbox, lease, save: None, idle: None, is_unsure: false };
        life.announce_lease();
        METRICS.sandboxes.inc();
        let Some(ending) = life.follow(&mut desired, &mut egress).await else { return };
        sandbox.set_access(Access::Gone);
        life.cancel_save().await;
        let mut exit = sandbox.instance.end().instrument(info_span!("end_sandbox", uid = %attempt.uid)).await;
        if ending == Ending::Expired && exit.exit_code.is_none() {
            exit.cause = Some(Cause::Expired);
            exit.message = None;
        }
        METRICS.note_exit(exit.cause);
        self.retire(attempt, &mut exit);
        self.send(attempt, StatusUpdate::Exited(Box::new(exit)));
    }
}

#[derive(PartialEq)]
enum Ending {
    Expired,
    /// By an order, or by itself.
    Stopped,
}

/// One sandbox under supervision.
struct Life<'a, D> {
    supervisor: &'a Supervisor<D>,
    sandbox: &'a Arc<Resident>,
    /// The lease in force.
    lease: Lease,
    /// A change of the lease has failed, perhaps halfway.
    is_unsure: bool,
    save: Option<Save>,
    /// Only while the sandbox runs.
    idle: Option<IdleWatch>,
}

impl<D: Driver> Life<'_, D> {
    fn send(&self, update: StatusUpdate) {
        self.supervisor.send(Attempt::of(&self.sandbox.allocation), update);
    }

    fn announce_lease(&self) {
        let saves = self.supervisor.driver.saves(self.sandbox);
        self.send(StatusUpdate::LeaseInForce(self.lease, saves));
    }

    /// None if the node has stopped.
    async fn follow(
        &mut self,
        desired: &mut watch::Receiver<DesiredState>,
        egress: &mut EgressOrders,
    ) -> Option<Ending> {
        let (supervisor, sandbox) = (self.supervisor, self.sandbox);
        let mut limits = LimitReporter::default();
        let mut next_poll = Instant::now() + LIMIT_POLL_INTERVAL;
        loop {
            // This comes before any thaw.
            let ordered_egress = {
                let latest = egress.borrow_and_update();
                latest.clone().filter(|_| latest.has_changed())
            };
            if let Some(ordered) = ordered_egress {
                self.set_egress(ordered).await;
            }
            // This comes before any renewal, because by now the guest may be ending the sandbox itself.
            let uptime = supervisor.driver.uptime();
            if self.lease.time_to_keep(uptime).is_zero() {
                return Some(Ending::Expired);
            }
            let latest = desired.borrow_and_update().clone();
            let Some(ordered) = latest.lease() else { return Some(Ending::Stopped) };
            if self.save.as_ref().map(Save::id) != latest.save().map(|order| order.id) {
                self.cancel_save().await;
                let is_frozen = self.lease.is_frozen() || self.is_unsure;
                let begin = |order| Save::begin(&supervisor.saver, sandbox, order, is_frozen);
                self.save = latest.save().cloned().map(begin);
            }
            if let Some((save, order)) = self.save.as_ref().zip(latest.save()) {
                save.note_order(order);
            }
            let wanted = self.save.as_ref().map_or(ordered, |save| save.adjust(ordered)).as_of(uptime);
            let mut delay = wanted.time_to_next_step(uptime).min(LONGEST_SLEEP);
            // This comes before a save, so that the checkpoint has the last sample.
            let now = self.lease.time_at(uptime);
            if let Some(next_sample) =
                sandbox.recorder.sample(&*sandbox.instance, now, self.lease.is_frozen())
            {
                delay = delay.min(next_sample);
            }
            if wanted != self.lease {
                if self.set_lease(wanted).await {
                    continue;
                }
                delay = RETRY_DELAY;
            } else if let Some(save) = &mut self.save {
                save.note_frozen(&supervisor.saver, sandbox);
            }
            self.idle = match self.lease.is_frozen() || self.save.is_some() {
                true => None,
                false => self.idle.take().or_else(|| IdleWatch::begin(sandbox)),
            };
            let idle_poll = self.idle.as_ref().map(IdleWatch::next_poll);
            tokio::select! {
                biased;
                () = sandbox.instance.ended() => return Some(Ending::Stopped),
                changed = desired.changed() => changed.ok()?,
                Ok(()) = egress.changed() => egress.mark_changed(),
                Some(outcome) = OptionFuture::from(self.save.as_mut().map(Save::advance)) => {
                    if let Some(outcome) = outcome {
                        self.send(StatusUpdate::SaveEnded(Box::new(outcome)));
                    }
                }
                () = sleep(delay) => {}
                Some(()) = OptionFuture::from(idle_poll.map(sleep_until)) => {
                    if self.idle.as_mut().is_some_and(|idle| idle.is_idle(Sample::of(sandbox))) {
                        self.send(StatusUpdate::Idle);
                    }
                }
                () = sleep_until(next_poll), if D::HAS_GUEST => {
                    next_poll = Instant::now() + LIMIT_POLL_INTERVAL;
                    if limits.should_report(sandbox.instance.limit_message()) {
                        self.send(StatusUpdate::LimitReached(limits.last.clone()));
                    }
                }
            }
        }
    }

    /// A failure gets no answer, so the order comes again.
    async fn set_egress(&self, DesiredEgress { order, asked }: DesiredEgress) {
        let uid = self.sandbox.allocation.uid;
        match self.sandbox.instance.set_egress(&order).await {
            Ok(policy) => {
                self.send(StatusUpdate::EgressInForce(EgressReport::new(uid.plain(), asked, &policy)))
            }
            Err(error) => tracing::warn!(%uid, "cannot change a sandbox's egress: {error:#}"),
        }
    }

    async fn cancel_save(&mut self) {
        if let Some(save) = self.save.take() {
            save.cancel().await;
        }
    }

    /// False if it has failed.
    async fn set_lease(&mut self, wanted: Lease) -> bool {
        let Resident { allocation, instance, .. } = &**self.sandbox;
        let (uid, is_frozen) = (allocation.uid, wanted.is_frozen());
        if wanted.is_paused {
            self.sandbox.set_access(Access::Paused);
        }
        let setting = if is_frozen { instance.freeze(wanted) } else { instance.run(wanted) };
        let set =
            setting.instrument(info_span!("set_lease", %uid, version = wanted.version, is_frozen)).await;
        self.is_unsure = set.is_err();
        if let Err(error) = set {
            tracing::warn!(%uid, "cannot change a lease: {error}");
            // A slow guest must not cost the sandbox its time.
            self.lease.kept_until = self.lease.kept_until.max(wanted.kept_until);
            if let Some(outcome) = self.save.as_mut().and_then(|save| save.note_failed_freeze(&error)) {
                self.send(StatusUpdate::SaveEnded(Box::new(outcome)));
            }
            return false;
        }
        self.sandbox.set_access(Access::under(wanted));
        let was = std::mem::replace(&mut self.lease, wanted);
        if was.version != wanted.version || was.is_paused != wanted.is_paused {
            self.announce_lease();
        }
        true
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
