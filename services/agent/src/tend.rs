//! Sees one sandbox through its life, and ends it at its deadline with no word from the server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sandfleet_events::agent::{Cause, LEASE_GRACE};
use sandfleet_events::{RequestId, SandboxSpec, Uid};
use tokio::sync::{mpsc, watch};

use crate::driver::{Driver, Exit, Lease, Sandbox, Tag};
use crate::metrics::METRICS;
use crate::now;

/// Timers stand still while a machine is suspended, so the wall clock is read again this often.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);

/// What the latest order wants of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wish {
    Run(Lease),
    Stop,
}

#[derive(Debug)]
pub(crate) enum News {
    /// This lease is in force.
    Holds(Lease),
    Exited(Box<Exit>),
    Failed(String),
}

/// Each sandbox sends one for each order and one at its end, which bounds the channel.
pub(crate) type Newswire = mpsc::UnboundedSender<(Uid, News)>;

/// Starts a sandbox, and tends it. The log follows it by the claim's request id, or else by its uid.
pub(crate) async fn start_and_tend<D: Driver>(
    driver: Arc<D>,
    (tag, spec, request_id): (Tag, Arc<SandboxSpec>, Option<RequestId>),
    lease: Lease,
    wishes: watch::Receiver<Wish>,
    wire: Newswire,
) {
    // The simulated driver starts thousands a second.
    let (is_worth_a_line, uid, began) = (D::HAS_GUEST || request_id.is_some(), tag.uid, Instant::now());
    let request_id = || request_id.clone().unwrap_or_else(|| uid.into());
    let say = |what: &str| match is_worth_a_line {
        true => tracing::info!(request_id = %request_id(), sandbox = %tag.id, %uid, "{what}"),
        false => tracing::debug!(request_id = %request_id(), sandbox = %tag.id, %uid, "{what}"),
    };
    match driver.start(&tag, lease, spec).await {
        Ok(sandbox) => {
            METRICS.start_duration.observe(began.elapsed().as_secs_f64());
            say("a sandbox has started");
            tend(uid, sandbox, lease, wishes, wire).await;
            say("a sandbox has ended");
        }
        Err(error) => {
            METRICS.failed_starts.inc();
            tracing::warn!(request_id = %request_id(), sandbox = %tag.id, %uid, "a sandbox failed to start: {error:#}");
            let _ = wire.send((uid, News::Failed(format!("{error:#}"))));
        }
    }
}

pub(crate) async fn tend(
    uid: Uid,
    mut sandbox: impl Sandbox,
    mut lease: Lease,
    mut wishes: watch::Receiver<Wish>,
    wire: Newswire,
) {
    let _ = wire.send((uid, News::Holds(lease)));
    METRICS.sandboxes.inc();
    let mut is_expired = false;
    loop {
        // This comes before any renewal, because by now the guest may be ending the sandbox itself.
        let left = (lease.deadline + LEASE_GRACE).since(now());
        if left.is_zero() {
            is_expired = true;
            break;
        }
        let wish = *wishes.borrow_and_update();
        match wish {
            Wish::Stop => break,
            Wish::Run(wanted) if wanted != lease => match sandbox.set_lease(wanted).await {
                Ok(()) => {
                    lease = wanted;
                    let _ = wire.send((uid, News::Holds(lease)));
                    continue;
                }
                // It stays unconfirmed, so the order comes again. A slow guest must not cost it the time.
                Err(error) => {
                    tracing::warn!(%uid, "cannot change a lease: {error}");
                    lease.deadline = lease.deadline.max(wanted.deadline);
                }
            },
            Wish::Run(_) => {}
        }
        tokio::select! {
            biased;
            () = sandbox.ended() => break,
            changed = wishes.changed() => if changed.is_err() { return },
            () = tokio::time::sleep(left.min(LONGEST_SLEEP)) => {}
        }
    }
    let mut exit = sandbox.remove().await;
    if is_expired && exit.exit_code.is_none() {
        (exit.cause, exit.message) = (Some(Cause::Expired), None);
    }
    METRICS.note_exit(exit.cause);
    let _ = wire.send((uid, News::Exited(Box::new(exit))));
}
