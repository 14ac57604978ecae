//! From a `start` order to a running sandbox: a warm one if there is one, and otherwise a new one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::OptionFuture;
use sandfleet_events::agent::Cause;
use sandfleet_events::{Network, OnDeadline, RequestId, SandboxSpec};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::driver::{Blank, Driver, Exit, Prepared, Tag};
use crate::lease::Lease;
use crate::metrics::METRICS;
use crate::tend::{News, Newswire, Wish, tend};

/// The server is told of a start that takes longer than the first, and again after each of the second, so that
/// it neither lets the ttl run out nor takes the agent for deaf.
const FIRST_WORD: Duration = Duration::from_millis(250);
const LATER_WORD: Duration = Duration::from_secs(2);

pub(crate) struct Start<D: Driver> {
    pub driver: Arc<D>,
    pub tag: Tag,
    pub request_id: Option<RequestId>,
    pub wire: Newswire,
}

enum Outcome<S> {
    Running(S, Lease),
    /// It was stopped, or its lease ran out, before it ran.
    Dropped(Option<Cause>),
}

/// Gives the latest lease once `is_awaited` holds of it. None once the sandbox is to stop, or can be kept no longer.
async fn await_lease(
    wishes: &mut watch::Receiver<Wish>,
    uptime: impl Fn() -> Duration,
    is_awaited: fn(Lease) -> bool,
) -> Option<Lease> {
    loop {
        let Wish::Run(lease) = *wishes.borrow_and_update() else { return None };
        let (lease, left) = (lease.as_of(uptime()), lease.time_to_keep(uptime()));
        if is_awaited(lease) {
            return Some(lease);
        }
        if left.is_zero() || matches!(timeout(left, wishes.changed()).await, Ok(Err(_))) {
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

impl<D: Driver> Start<D> {
    /// Starts the sandbox, and tends it. `token` is dropped once the start is over.
    pub async fn run(
        self,
        spec: Arc<SandboxSpec>,
        (warm, token): (Option<D::Prepared>, Arc<()>),
        mut wishes: watch::Receiver<Wish>,
    ) {
        let (uid, began) = (self.tag.uid, Instant::now());
        // In a box, so that the task of a running sandbox does not keep the room that its start took.
        let outcome = Box::pin(async {
            tokio::select! {
                biased;
                outcome = self.start(&spec, warm, &mut wishes) => outcome,
                never = self.say_it_is_starting(), if spec.pin.is_some() => match never {},
            }
        })
        .await;
        drop((token, spec));
        let news = match outcome {
            Ok(Outcome::Running(sandbox, lease)) => {
                METRICS.start_duration.observe(began.elapsed().as_secs_f64());
                self.say("a sandbox has started");
                tend(Arc::clone(&self.driver), uid, sandbox, lease, wishes, self.wire.clone()).await;
                return self.say("a sandbox has ended");
            }
            Ok(Outcome::Dropped(cause)) => News::Exited(Box::new(Exit { cause, ..Exit::default() })),
            Err(error) => {
                // It may now be tried elsewhere. If this fails too, the disk is the likely cause of both.
                let _ = self.driver.note_attempt(uid);
                METRICS.failed_starts.inc();
                tracing::warn!(request_id = %self.request_id(), sandbox = %self.tag.id, %uid, "a sandbox failed to start: {error:#}");
                News::Failed(format!("{error:#}"))
            }
        };
        let _ = self.wire.send((uid, news));
    }

    async fn start(
        &self,
        spec: &Arc<SandboxSpec>,
        warm: Option<D::Prepared>,
        wishes: &mut watch::Receiver<Wish>,
    ) -> anyhow::Result<Outcome<D::Sandbox>> {
        if let Err(error) = check_understood(spec) {
            OptionFuture::from(warm.map(Prepared::discard)).await;
            return Err(error);
        }
        if let Some(prepared) = warm {
            match self.activate(spec, prepared, wishes).await {
                Ok(outcome) => {
                    METRICS.note_template_start(true);
                    return Ok(outcome);
                }
                Err(error) => {
                    tracing::warn!(uid = %self.tag.uid, "a warm sandbox failed, so a new one is started: {error:#}")
                }
            }
        }
        let blank = Blank::of(&self.tag, spec);
        if blank.pin.is_some() {
            METRICS.note_template_start(false);
        }
        tokio::select! {
            biased;
            fetched = self.driver.fetch(&blank) => fetched?,
            _ = wishes.wait_for(|wish| *wish == Wish::Stop) => return Ok(Outcome::Dropped(None)),
        }
        let prepared = self.driver.prepare(&blank).await?;
        self.activate(spec, prepared, wishes).await
    }

    /// It goes by the latest order, since the first may be minutes old.
    async fn activate(
        &self,
        spec: &Arc<SandboxSpec>,
        mut prepared: D::Prepared,
        wishes: &mut watch::Receiver<Wish>,
    ) -> anyhow::Result<Outcome<D::Sandbox>> {
        let uptime = || self.driver.uptime();
        let is_unpacked = tokio::select! {
            biased;
            () = self.driver.unpack(&mut prepared, &self.tag, spec) => true,
            _ = await_lease(wishes, uptime, |_| false) => false,
        };
        // A lease that has run out in an outage may yet be renewed.
        let Some(lease) = await_lease(wishes, uptime, |lease| !lease.is_lapsed).await.filter(|_| is_unpacked)
        else {
            let cause = (*wishes.borrow() != Wish::Stop).then_some(Cause::Expired);
            prepared.discard().await;
            return Ok(Outcome::Dropped(cause));
        };
        if let Err(error) = self.driver.note_attempt(self.tag.uid) {
            prepared.discard().await;
            return Err(error);
        }
        let sandbox = self.driver.activate(prepared, &self.tag, lease, Arc::clone(spec)).await?;
        Ok(Outcome::Running(sandbox, lease))
    }

    async fn say_it_is_starting(&self) -> std::convert::Infallible {
        sleep(FIRST_WORD).await;
        loop {
            let _ = self.wire.send((self.tag.uid, News::Starting));
            sleep(LATER_WORD).await;
        }
    }

    /// The log follows a sandbox by its claim's request id, or else by its uid.
    fn request_id(&self) -> RequestId {
        self.request_id.clone().unwrap_or_else(|| self.tag.uid.into())
    }

    fn say(&self, what: &str) {
        let Tag { id, uid, .. } = &self.tag;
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
        for (last, outcome) in
            [(Wish::Run(renewed), Some(renewed)), (Wish::Stop, None), (Wish::Run(over), None)]
        {
            let (wish, mut wishes) = watch::channel(Wish::Run(Lease { kept_until: at(900), ..over }));
            let mut waiting = std::pin::pin!(await_lease(&mut wishes, || at(100), |lease| !lease.is_lapsed));
            assert_eq!(waiting.as_mut().now_or_never(), None);
            wish.send_replace(last);
            assert_eq!(waiting.now_or_never(), Some(outcome));
        }
    }
}
