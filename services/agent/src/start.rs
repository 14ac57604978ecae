//! From a `start` or a `restore` order to a sandbox: a warm one, a new one, or one from a checkpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use sandfleet_events::agent::{Cause, RestoreOrder};
use sandfleet_events::{Env, Network, OnDeadline, RequestId, SandboxSpec};
use sandfleet_telemetry::mark_failed;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, Span, info_span};

use crate::driver::{Driver, Loaded};
use crate::lease::Lease;
use crate::ledger::Hold;
use crate::metrics::METRICS;
use crate::recorder::Recorder;
use crate::runtime::{Allocation, BootSpec, Exit, Instance, Prepared, Purpose};
use crate::status::{Attempt, DesiredState, EgressOrders, StatusUpdate};
use crate::supervisor::Supervisor;
use crate::turns::Queue;
use crate::warm::Taken;

/// The server is told of a slow start, so that it neither lets the ttl run out nor takes the agent for deaf.
const FIRST_PROGRESS_DELAY: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Start<D> {
    pub supervisor: Arc<Supervisor<D>>,
    pub allocation: Allocation,
    pub request_id: Option<RequestId>,
    pub restore: Option<Arc<RestoreOrder>>,
}

enum Outcome {
    Running(Arc<dyn Instance>, Lease),
    /// The sandbox was stopped, or its lease ran out, before it ran.
    Dropped(Option<Cause>),
}

/// Gives the latest lease once `is_awaited` holds of it. None once the sandbox is to stop, or can be kept no longer.
async fn await_lease(
    desired: &mut watch::Receiver<DesiredState>,
    uptime: impl Fn() -> Duration,
    is_awaited: fn(Lease) -> bool,
) -> Option<Lease> {
    loop {
        let lease = desired.borrow_and_update().lease()?;
        let (lease, left) = (lease.as_of(uptime()), lease.time_to_keep(uptime()));
        if is_awaited(lease) {
            return Some(lease);
        }
        if left.is_zero() || matches!(timeout(left, desired.changed()).await, Ok(Err(_))) {
            return None;
        }
    }
}

fn check_understood(spec: &SandboxSpec) -> anyhow::Result<()> {
    let driver = spec.pin.as_ref().and_then(|pin| pin.driver);
    ensure!(
        spec.network != Network::Unknown
            && spec.on_deadline != OnDeadline::Unknown
            && driver != Some(sandfleet_events::Driver::Unknown),
        "its network, on_deadline or driver is from a later release: upgrade this worker's agent"
    );
    Ok(())
}

/// The spec names the variables, and the checkpoint has their values.
fn with_values(spec: &SandboxSpec, values: &Env) -> SandboxSpec {
    let mut whole = spec.clone();
    whole.env = values.expose().iter().filter(|(name, _)| spec.env.expose().contains_key(*name)).collect();
    whole
}

impl<D: Driver> Start<D> {
    /// Starts the sandbox in a task of its own, which then supervises it.
    pub fn spawn(self, spec: Arc<SandboxSpec>, warm: Taken, hold: Hold) {
        let Allocation { id, uid, .. } = &self.allocation;
        let span = info_span!("start_sandbox", sandbox = %id, %uid, is_warm = warm.prepared.is_some(), is_restore = self.restore.is_some());
        tokio::spawn(self.run(spec, warm, hold, span));
    }

    async fn run(
        mut self,
        spec: Arc<SandboxSpec>,
        Taken { prepared, start_token }: Taken,
        Hold { mut desired, egress, earlier }: Hold,
        span: Span,
    ) {
        let (attempt, began) = (Attempt::of(&self.allocation), Instant::now());
        let runtime = self.supervisor.driver.runtime_for(&BootSpec::of(&self.allocation, &spec));
        let may_be_slow = runtime.is_ok_and(|runtime| runtime.may_start_slowly())
            || spec.pin.is_some()
            || self.restore.is_some();
        // In a box, so that the task of a running sandbox does not keep the room that its start took.
        let starting = Box::pin(async {
            let launching = async {
                if let Some(earlier) = earlier {
                    earlier.closed().await;
                }
                self.start(&spec, prepared, &mut desired, &egress).await
            };
            tokio::select! {
                biased;
                outcome = launching => outcome,
                never = self.report_progress(), if may_be_slow => match never {},
            }
        });
        let outcome = starting.instrument(span.clone()).await;
        if outcome.is_err() {
            mark_failed(&span, "start_failed");
        }
        drop((start_token, spec, span));
        let restore = self.restore.take();
        let update = match outcome {
            Ok(Outcome::Running(instance, lease)) => {
                let (durations, what) = match restore {
                    Some(_) => (&METRICS.restore_duration, "a sandbox has been restored"),
                    None => (&METRICS.start_duration, "a sandbox has started"),
                };
                drop(restore);
                durations.observe(began.elapsed().as_secs_f64());
                self.log(what);
                let sandbox = self.supervisor.admit(self.allocation.clone(), instance, lease);
                self.supervisor.supervise(sandbox, lease, desired, egress).await;
                return self.log("a sandbox has left this worker");
            }
            Ok(Outcome::Dropped(cause)) => {
                let never_ran = restore.is_some_and(|order| !order.is_copy);
                let mut exit = Exit { cause, never_ran, ..Exit::default() };
                // The sandbox has not ended, and its checkpoint has its output.
                if !never_ran {
                    self.supervisor.retire(attempt, &mut exit);
                }
                StatusUpdate::Exited(Box::new(exit))
            }
            Err(error) => {
                // The claim may now be tried elsewhere. If this fails too, the disk is the likely cause of both.
                let _ = self.supervisor.driver.note_attempt(attempt);
                let failures =
                    if restore.is_some() { &METRICS.failed_restores } else { &METRICS.failed_starts };
                failures.inc();
                tracing::warn!(request_id = %self.request_id(), sandbox = %self.allocation.id, uid = %attempt.uid, "a sandbox failed to start: {error:#}");
                StatusUpdate::Failed(format!("{error:#}"))
            }
        };
        self.supervisor.send(attempt, update);
    }

    async fn start(
        &self,
        spec: &SandboxSpec,
        warm: Option<Box<dyn Prepared>>,
        desired: &mut watch::Receiver<DesiredState>,
        egress: &EgressOrders,
    ) -> anyhow::Result<Outcome> {
        if let Err(error) = check_understood(spec) {
            if let Some(prepared) = warm {
                prepared.discard().await;
            }
            return Err(error);
        }
        if let Some(order) = &self.restore {
            return self.restore(order, spec, desired, egress).await;
        }
        if let Some(prepared) = warm {
            match self.activate(spec, prepared, desired, egress).await {
                Ok(outcome) => {
                    METRICS.note_template_start(true);
                    return Ok(outcome);
                }
                Err(error) => {
                    tracing::warn!(uid = %self.allocation.uid, "a warm sandbox failed, so a new one is started: {error:#}")
                }
            }
        }
        let (driver, boot) = (&self.supervisor.driver, BootSpec::of(&self.allocation, spec));
        if boot.pin.is_some() {
            METRICS.note_template_start(false);
        }
        tokio::select! {
            biased;
            fetched = driver.fetch(&boot) => fetched?,
            _ = desired.wait_for(|state| *state == DesiredState::Stop) => return Ok(Outcome::Dropped(None)),
        }
        let prepared = driver.runtime_for(&boot)?.start(boot, Purpose::Claim).await?;
        self.activate(spec, prepared, desired, egress).await
    }

    async fn restore(
        &self,
        order: &RestoreOrder,
        spec: &SandboxSpec,
        desired: &mut watch::Receiver<DesiredState>,
        egress: &EgressOrders,
    ) -> anyhow::Result<Outcome> {
        let Supervisor { driver, restores, .. } = &*self.supervisor;
        let loading = async {
            // An image can take minutes, so it takes no turn.
            driver.fetch(&BootSpec::of(&self.allocation, spec)).await?;
            let turn = restores.take(Queue::of(&self.allocation, true)).await;
            anyhow::Ok((turn, driver.load(&self.allocation, order).await?))
        };
        let (turn, Loaded { content, env, history }) = tokio::select! {
            biased;
            _ = await_lease(desired, || driver.uptime(), |_| false) => return Ok(Outcome::Dropped(None)),
            loaded = loading => loaded?,
        };
        let spec = if order.keeps_env { with_values(spec, &env) } else { spec.clone() };
        let prepared = driver.restore(content, order, &self.allocation, &spec).await?;
        drop(turn);
        let outcome = self.activate(&spec, prepared, desired, egress).await?;
        if let Outcome::Running(instance, _) = &outcome
            && !order.is_copy
        {
            Recorder::carry_over(&**instance, history);
        }
        Ok(outcome)
    }

    async fn activate(
        &self,
        spec: &SandboxSpec,
        mut prepared: Box<dyn Prepared>,
        desired: &mut watch::Receiver<DesiredState>,
        egress: &EgressOrders,
    ) -> anyhow::Result<Outcome> {
        match self.make_ready(spec, &mut *prepared, desired).await {
            Ok(Some(lease)) => {
                if let Some(latest) = &*egress.borrow() {
                    prepared.set_egress(Arc::clone(&latest.order));
                }
                Ok(Outcome::Running(prepared.activate(&self.allocation, lease, spec).await?, lease))
            }
            not_ready => {
                let cause = (*desired.borrow() != DesiredState::Stop).then_some(Cause::Expired);
                prepared.discard().await;
                not_ready.map(|_| Outcome::Dropped(cause))
            }
        }
    }

    /// Gives the lease of the latest order, since the first may be minutes old. None if the sandbox is not to run.
    async fn make_ready(
        &self,
        spec: &SandboxSpec,
        prepared: &mut dyn Prepared,
        desired: &mut watch::Receiver<DesiredState>,
    ) -> anyhow::Result<Option<Lease>> {
        let driver = &self.supervisor.driver;
        let uptime = || driver.uptime();
        let unpacking = async {
            match driver.archive_for(&BootSpec::of(&self.allocation, spec)).await? {
                Some(archive) => {
                    prepared.unpack(archive, &self.allocation, spec).instrument(info_span!("restore")).await
                }
                None => Ok(()),
            }
        };
        // A checkpoint has all the files already.
        if self.restore.is_none() {
            tokio::select! {
                biased;
                unpacked = unpacking => unpacked?,
                _ = await_lease(desired, uptime, |_| false) => return Ok(None),
            }
        }
        // A lease that has run out in an outage may yet be renewed.
        let Some(lease) = await_lease(desired, uptime, |lease| !lease.is_lapsed).await else {
            return Ok(None);
        };
        driver.note_attempt(Attempt::of(&self.allocation))?;
        Ok(Some(lease))
    }

    async fn report_progress(&self) -> std::convert::Infallible {
        sleep(FIRST_PROGRESS_DELAY).await;
        loop {
            self.supervisor.send(Attempt::of(&self.allocation), StatusUpdate::Starting);
            sleep(PROGRESS_INTERVAL).await;
        }
    }

    /// The log follows a sandbox by its claim's request id, or else by its uid.
    fn request_id(&self) -> RequestId {
        self.request_id.clone().unwrap_or_else(|| self.allocation.uid.plain().into())
    }

    fn log(&self, what: &str) {
        let Allocation { id, uid, .. } = &self.allocation;
        // The simulated driver starts thousands a second.
        if D::HAS_GUEST || self.request_id.is_some() {
            tracing::info!(request_id = %self.request_id(), sandbox = %id, %uid, "{what}");
        } else {
            tracing::debug!(request_id = %self.request_id(), sandbox = %id, %uid, "{what}");
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_start_whose_lease_has_lapsed_waits_for_a_renewal_a_stop_or_the_end_of_its_keeping() {
        let at = Duration::from_secs;
        let (renewed, over) = (Lease::until(at(200)), Lease::until(at(50)));
        for (last, outcome) in [
            (DesiredState::Run(renewed), Some(renewed)),
            (DesiredState::Stop, None),
            (DesiredState::Run(over), None),
        ] {
            let (sender, mut desired) =
                watch::channel(DesiredState::Run(Lease { kept_until: at(900), ..over }));
            let mut waiting = std::pin::pin!(await_lease(&mut desired, || at(100), |lease| !lease.is_lapsed));
            assert_eq!(waiting.as_mut().now_or_never(), None);
            sender.send_replace(last);
            assert_eq!(waiting.now_or_never(), Some(outcome));
        }
    }
}
