//! Sends the orders of each commit to the agents.

use std::sync::Arc;

use async_nats::HeaderMap;
use sandfleet_actors::Outlet;
use sandfleet_bus::internal::{Bus, BusError, Drops};
use sandfleet_events::agent::{Order, Orders};
use sandfleet_events::frame::Frame;
use sandfleet_events::{Fields, LogId, MAX_MESSAGE_BYTES};
use sandfleet_model::{Addressee, Leases, OrderHeader, View};
use sandfleet_telemetry::{ClaimTraces, START_TRACES_HEADER};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::state::Prefetches;

/// Commits whose orders wait for NATS. Past it they are dropped, and sent again later.
const MAX_UNSENT_COMMITS: usize = 1024;

/// For the rest of a message's headers, beside one value.
const HEADER_OVERHEAD_BYTES: usize = 64;

struct Commit {
    orders: Vec<(Addressee, Vec<Order>)>,
    at: Instant,
}

pub(super) struct BusOutlet {
    unsent: mpsc::Sender<Commit>,
    drops: Arc<Drops>,
    view: Arc<View>,
}

impl BusOutlet {
    /// The future does the sending.
    pub fn new(
        bus: &Bus,
        view: &Arc<View>,
        leases: &Leases,
        traces: &Arc<ClaimTraces>,
        prefetches: Arc<Prefetches>,
    ) -> (Self, impl Future<Output = BusError> + use<>) {
        let (unsent, mut commits) = mpsc::channel::<Commit>(MAX_UNSENT_COMMITS);
        let outlet = Self { unsent, drops: Arc::clone(&bus.drops), view: Arc::clone(view) };
        let bus = bus.clone();
        let view = Arc::clone(view);
        let leases = leases.clone();
        let traces = Arc::clone(traces);
        let sending = async move {
            while let Some((commit, header)) = commits.recv().await.zip(view.order_header()) {
                let merged_logs = view.merged_logs();
                for (to, orders) in commit.orders {
                    prefetches.note(&to.worker, &orders);
                    let traced = trace_header(&traces, &orders, commit.at).await;
                    for message in encode(&to, header, &merged_logs, &leases, orders) {
                        let subject = bus.subjects.orders(&to.worker);
                        let fits = |value: &&String| {
                            message.len() + value.len() + HEADER_OVERHEAD_BYTES <= MAX_MESSAGE_BYTES
                        };
                        let sent = match traced.as_ref().filter(fits) {
                            None => bus.nats.publish(subject, message.into()).await,
                            Some(value) => {
                                let mut headers = HeaderMap::new();
                                headers.insert(START_TRACES_HEADER, value.as_str());
                                bus.nats.publish_with_headers(subject, headers, message.into()).await
                            }
                        };
                        if let Err(error) = sent {
                            bus.drops.note("orders", &error.to_string());
                        }
                    }
                }
            }
            BusError::Unavailable("the actors have stopped".to_owned())
        };
        (outlet, sending)
    }
}

/// None unless spans are exported, and one of `orders` starts a sandbox that was claimed on this server.
async fn trace_header(traces: &ClaimTraces, orders: &[Order], committed_at: Instant) -> Option<String> {
    if !traces.is_in_use() {
        return None;
    }
    let started =
        |order: &Order| if let Order::Start { target, .. } = order { Some(target.uid.into()) } else { None };
    let starts: Vec<_> = orders.iter().filter_map(started).collect();
    let found = traces.of_starts(&starts, committed_at).await;
    (!found.is_empty()).then(|| found.to_string())
}

/// One message if it fits, and otherwise halves until they do. The limits on a claim make one order fit.
fn encode(
    to: &Addressee,
    header: OrderHeader,
    merged_logs: &[LogId],
    leases: &Leases,
    orders: Vec<Order>,
) -> Vec<Vec<u8>> {
    let mut message: Orders = Fields::<Orders> {
        instance: to.instance.clone(),
        log: header.log.plain(),
        merged_logs: merged_logs.iter().map(|log| log.plain()).collect(),
        elected_at: header.term_began,
        sent_at: Some(crate::clock::now()),
        max_outage_seconds: Some(leases.max_outage.as_secs()),
        max_paused_seconds: Some(leases.max_paused.as_secs()),
        orders,
    }
    .into();
    let bytes = to.encoding.encode(&message);
    if bytes.len() <= MAX_MESSAGE_BYTES || message.orders.len() == 1 {
        return vec![bytes];
    }
    drop(bytes);
    let later = message.orders.split_off(message.orders.len() / 2);
    [message.orders, later]
        .into_iter()
        .flat_map(|half| encode(to, header, merged_logs, leases, half))
        .collect()
}

impl Outlet for BusOutlet {
    fn send_orders(&self, orders: Vec<(Addressee, Vec<Order>)>) {
        if let Err(mpsc::error::TrySendError::Full(_)) =
            self.unsent.try_send(Commit { orders, at: Instant::now() })
        {
            self.drops.note("orders", "NATS takes them too slowly");
        }
    }

    fn note_committed(&self, frame: &Frame) {
        super::committed::note(frame, &self.view);
    }

    fn note_dropped(&self, kind: &'static str, why: &str) {
        self.drops.note(kind, why);
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Encoding;
    use sandfleet_events::{Timestamp, Uid};

    use super::*;

    #[test]
    fn orders_too_large_for_one_message_are_split_and_keep_their_order() {
        let to = Addressee { worker: Uid(1).into(), instance: Uid(2).into(), encoding: Encoding::Json };
        let orders: Vec<_> = (0..9).map(|number| Order::notice(number.to_string().repeat(400_000))).collect();
        let messages = encode(
            &to,
            OrderHeader { log: LogId::new(3), term_began: Timestamp::MIN },
            &[],
            &Leases::default(),
            orders.clone(),
        );
        let read =
            messages.iter().flat_map(|message| Encoding::Json.decode::<Orders>(message).unwrap().orders);
        assert!(read.eq(orders));
    }
}
