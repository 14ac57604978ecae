//! Decisions that the log has, and that their stream may lack.

use sandfleet_events::executor::Decision;
use sandfleet_events::{Event, Timestamp};

use super::View;

/// Past this the oldest is dropped. The planner repeats a `scale_in` and times out a `scale_out` that has no effect.
const MAX_UNPUBLISHED: usize = 100_000;
const MAX_AT_ONCE: usize = 256;

impl View {
    pub(super) fn keep_if_decision(&self, index: u64, at: Timestamp, event: &Event) {
        let Some(decision) = self.log_id().and_then(|log| Decision::of(log, index, at, event)) else {
            return;
        };
        self.outbox.send_modify(|outbox| {
            outbox.drain(..outbox.len().saturating_sub(MAX_UNPUBLISHED - 1));
            outbox.push_back((index, decision));
        });
    }

    pub(super) fn drop_decisions(&self, through: u64) {
        self.outbox.send_modify(|outbox| {
            drop(outbox.drain(..outbox.partition_point(|&(index, _)| index <= through)))
        });
    }

    /// The oldest decisions that are not known to be published, once there is one.
    pub async fn unpublished_decisions(&self) -> Vec<(u64, Decision)> {
        let mut outbox = self.outbox.subscribe();
        let outbox = outbox.wait_for(|outbox| !outbox.is_empty()).await.expect("the view holds the sender");
        outbox.iter().take(MAX_AT_ONCE).cloned().collect()
    }
}
