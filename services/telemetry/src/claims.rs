//! The leader's table from a sandbox to the trace of its claim, so that neither the actors nor the log carry traces.
//!
//! A sandbox gets its uid in the actors. The reply that tells the uid and the `start` order leave at the same commit,
//! on different tasks, so the order waits a moment for the claims that are still being answered.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use sandfleet_events::SandboxUid;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tracing::Span;

use crate::starts::StartTraces;
use crate::trace_parent::TraceParent;

/// The oldest are forgotten. An entry stays after its order, which may be sent again, or to another worker.
const MAX_CLAIMS: usize = 65_536;
/// The longest that orders are held after their commit.
const MAX_ORDER_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct ClaimTraces(watch::Sender<Table>);

#[derive(Default)]
struct Table {
    by_sandbox: HashMap<SandboxUid, TraceParent>,
    oldest_first: VecDeque<SandboxUid>,
    /// How many claims have begun, which numbers them.
    begun: u64,
    pending: BTreeSet<u64>,
}

/// A claim that is with the actors. Dropping it says that the claim was refused, or that its caller has left.
pub struct PendingClaim<'a> {
    traces: &'a ClaimTraces,
    number: u64,
    parent: TraceParent,
    sandbox: Option<SandboxUid>,
}

impl ClaimTraces {
    /// None unless spans are exported.
    pub fn begin(&self, claim: &Span) -> Option<PendingClaim<'_>> {
        TraceParent::of(claim).map(|parent| self.begin_under(parent))
    }

    fn begin_under(&self, parent: TraceParent) -> PendingClaim<'_> {
        let mut number = 0;
        self.0.send_modify(|table| {
            table.begun += 1;
            number = table.begun;
            table.pending.insert(number);
        });
        PendingClaim { traces: self, number, parent, sandbox: None }
    }

    pub fn is_in_use(&self) -> bool {
        self.0.borrow().begun > 0
    }

    /// The traces of those `starts` whose claims this server took.
    pub async fn of_starts(&self, starts: &[SandboxUid], committed_at: Instant) -> StartTraces {
        let mut changes = self.0.subscribe();
        let begun = changes.borrow().begun;
        let is_settled = |table: &Table| {
            table.pending.first().is_none_or(|&oldest| oldest > begun)
                || starts.iter().all(|uid| table.by_sandbox.contains_key(uid))
        };
        drop(timeout_at(committed_at + MAX_ORDER_DELAY, changes.wait_for(is_settled)).await);
        let table = self.0.borrow();
        starts.iter().filter_map(|&uid| Some((uid, *table.by_sandbox.get(&uid)?))).collect()
    }
}

impl PendingClaim<'_> {
    /// A repeat of a claim leaves the sandbox in the trace of the first.
    pub fn accept(mut self, sandbox: SandboxUid) {
        self.sandbox = Some(sandbox);
    }
}

impl Drop for PendingClaim<'_> {
    fn drop(&mut self) {
        self.traces.0.send_modify(|table| {
            table.pending.remove(&self.number);
            if let Some(sandbox) = self.sandbox.filter(|sandbox| !table.by_sandbox.contains_key(sandbox)) {
                table.by_sandbox.insert(sandbox, self.parent);
                table.oldest_first.push_back(sandbox);
            }
            if table.oldest_first.len() > MAX_CLAIMS
                && let Some(oldest) = table.oldest_first.pop_front()
            {
                table.by_sandbox.remove(&oldest);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: SandboxUid = SandboxUid::new(0);

    fn parent(span: u8) -> TraceParent {
        TraceParent::parse(&format!("00-{:032x}-{span:016x}-01", 1)).unwrap()
    }

    async fn parent_of_first(traces: &ClaimTraces) -> Option<TraceParent> {
        traces.of_starts(&[FIRST], Instant::now()).await.of(FIRST)
    }

    #[tokio::test(start_paused = true)]
    async fn an_order_that_overtakes_its_reply_still_gets_the_trace_of_the_first_claim() {
        let traces = ClaimTraces::default();
        let claim = traces.begin_under(parent(1));
        let (found, ()) = tokio::join!(biased; parent_of_first(&traces), async { claim.accept(FIRST) });
        assert_eq!(found, Some(parent(1)));
        traces.begin_under(parent(2)).accept(FIRST);
        assert_eq!(parent_of_first(&traces).await, Some(parent(1)));
    }

    #[tokio::test(start_paused = true)]
    async fn an_order_waits_only_for_pending_claims_and_not_for_long() {
        let traces = ClaimTraces::default();
        let began = Instant::now();
        drop(traces.begin_under(parent(1)));
        assert_eq!((parent_of_first(&traces).await, began.elapsed()), (None, Duration::ZERO));
        let _stuck = traces.begin_under(parent(2));
        assert_eq!((parent_of_first(&traces).await, began.elapsed()), (None, MAX_ORDER_DELAY));
    }

    #[tokio::test]
    async fn the_oldest_claim_is_forgotten_and_nothing_is_kept_with_no_exporter() {
        let traces = ClaimTraces::default();
        assert!(traces.begin(&tracing::info_span!("claim")).is_none() && !traces.is_in_use());
        (0..=MAX_CLAIMS as u64)
            .for_each(|number| traces.begin_under(parent(1)).accept(SandboxUid::new(number)));
        assert_eq!(parent_of_first(&traces).await, None);
        assert_eq!(traces.0.borrow().by_sandbox.len(), MAX_CLAIMS);
    }
}
