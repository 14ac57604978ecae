//! Emptying a worker whose sandboxes cannot stay: before its agent's container stops, or its machine is taken away.
//!
//! The agent offers no slots, says when it will stop, and waits while the server moves or hibernates what can be saved.
//! That takes no right beyond its own heartbeats, leaves an operator's cordon as it is, and is undone by
//! the next agent's first heartbeat.

use std::time::Duration;

use sandfleet_events::Labels;
use sandfleet_events::agent::DRAINING_LABEL;
use tokio::sync::watch;
use tokio::time::Instant;

/// How long an empty worker waits to hear that no start is on its way, and for its last messages to leave.
pub(crate) const SERVER_TIMEOUT: Duration = Duration::from_secs(5);

/// The sandboxes have `limit` to leave or end, and the agent then ends the rest.
#[derive(Clone, Copy, Debug)]
pub struct DrainOrder {
    since: Instant,
    limit: Duration,
    /// Whether the agent returns once it is empty.
    stops: bool,
}

impl DrainOrder {
    fn left(&self) -> Duration {
        self.limit.saturating_sub(self.since.elapsed())
    }
}

pub type DrainRequest = watch::Receiver<Option<DrainOrder>>;

/// Asks an agent to drain. Of two limits, the earlier holds.
#[derive(Clone)]
pub struct Drainer(watch::Sender<Option<DrainOrder>>);

impl Drainer {
    pub fn channel() -> (Self, DrainRequest) {
        let (sender, request) = watch::channel(None);
        (Self(sender), request)
    }

    pub fn drain_and_stop(&self, limit: Duration) {
        self.order(limit, true);
    }

    /// An agent that stopped before its machine did would only be started again.
    pub(crate) fn drain_and_stay(&self, limit: Duration) {
        self.order(limit, false);
    }

    fn order(&self, limit: Duration, stops: bool) {
        self.0.send_modify(|order| {
            *order = Some(DrainOrder {
                since: Instant::now(),
                limit: order.map_or(limit, |earlier| earlier.left().min(limit)),
                stops: stops || order.is_some_and(|earlier| earlier.stops),
            });
        });
    }
}

pub(crate) async fn next_order(request: &mut DrainRequest) -> DrainOrder {
    match request.changed().await.ok().and_then(|()| *request.borrow_and_update()) {
        Some(order) => order,
        None => std::future::pending().await,
    }
}

pub(crate) async fn stop_requested(request: &mut DrainRequest) {
    if request.wait_for(|order| order.is_some_and(|order| order.stops)).await.is_err() {
        std::future::pending().await
    }
}

/// The planner goes by the mark, so where there is no room for it the operator's labels give way.
pub(crate) fn marked_as_draining(labels: &Labels) -> Labels {
    let mark = [(DRAINING_LABEL, "true")];
    let own = labels.iter().filter(|(key, _)| key.starts_with("sandfleet/"));
    Labels::new(labels.iter().chain(mark))
        .or_else(|_| Labels::new(own.chain(mark)))
        .unwrap_or_else(|_| labels.clone())
}

pub(crate) struct Drain {
    began: Instant,
    order: DrainOrder,
    /// Whether a server has answered a heartbeat without slots. Every start comes before that answer.
    pub is_heard: bool,
}

impl Drain {
    pub fn begin(order: DrainOrder) -> Self {
        Self { began: Instant::now(), order, is_heard: false }
    }

    pub fn left(&self) -> Duration {
        self.order.left()
    }

    pub fn millis_left(&self) -> u64 {
        self.left().as_millis().try_into().unwrap_or(u64::MAX)
    }

    pub fn is_out_of_time(&self) -> bool {
        self.left().is_zero()
    }

    /// Whether the agent returns, if its worker is empty.
    pub fn may_stop(&self) -> bool {
        self.order.stops && (self.is_heard || self.began.elapsed() >= SERVER_TIMEOUT)
    }

    /// Returns when one of those two changes by time alone.
    pub async fn next_change(&self) {
        let waits = [self.left(), SERVER_TIMEOUT.saturating_sub(self.began.elapsed())];
        match waits.into_iter().filter(|wait| !wait.is_zero()).min() {
            Some(wait) => tokio::time::sleep(wait).await,
            None => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn of_a_stop_and_a_notice_the_earlier_limit_holds_and_the_agent_stops() {
        let (drainer, mut request) = Drainer::channel();
        drainer.drain_and_stay(Duration::from_secs(120));
        assert!(!next_order(&mut request).await.stops);
        tokio::time::advance(Duration::from_secs(20)).await;
        drainer.drain_and_stop(Duration::from_secs(900));
        assert_eq!(next_order(&mut request).await.left(), Duration::from_secs(100));
        drainer.drain_and_stay(Duration::from_secs(5));
        let order = next_order(&mut request).await;
        assert_eq!((order.left(), order.stops), (Duration::from_secs(5), true));
    }

    #[test]
    fn a_worker_with_the_most_labels_is_still_marked() {
        let most = (1..64).map(|number| (number.to_string(), "x")).chain([("sandfleet/a".to_owned(), "x")]);
        let marked = marked_as_draining(&Labels::new(most).unwrap());
        assert_eq!(marked.iter().collect::<Vec<_>>(), [("sandfleet/a", "x"), (DRAINING_LABEL, "true")]);
    }
}
