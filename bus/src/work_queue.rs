//! Takes messages from a work queue. Anyone may have published them, so they come over a [`RawConnection`].

use std::time::Duration;

use async_nats::jetstream::consumer::pull;
use async_nats::{Message, Subject};
use bytes::Bytes;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::connection::Bus;
use crate::consumers::QUEUE_CONSUMER;
use crate::error::BusError;
use crate::raw::{Delivery, Outgoing, RawConnection};
use crate::streams::{MAX_QUEUED, StreamKind};

/// What a dead leader had taken is delivered again after this long.
const REDELIVERY_DELAY: Duration = Duration::from_secs(5);
const BATCH_MESSAGES: usize = 256;
/// The largest message must fit.
const BATCH_BYTES: usize = 4 << 20;
/// NATS ends a pull after this long.
const PULL_EXPIRY: Duration = Duration::from_secs(4);
const PULL_TIMEOUT: Duration = Duration::from_secs(5);
/// After NATS has broken a pull off, as it does when the consumer's leader changes.
const PULL_RETRY_DELAY: Duration = Duration::from_millis(20);
const EXPIRED: u16 = 408;
const CONFLICT: u16 = 409;

pub struct WorkQueue {
    next_subject: Subject,
    inbox: Subject,
    outbox: mpsc::Sender<Outgoing>,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    /// How many more messages the open pull may bring.
    due: usize,
}

enum Arrival {
    Message(Box<Queued>),
    PullEnded,
    PullBrokenOff,
    Refusal(u16),
}

pub struct Queued {
    pub message: Message,
    /// Whether the message's subject and headers can be read.
    pub is_well_formed: bool,
    pub ack: Ack,
}

/// The way to take a message off its queue, and what NATS says of it.
pub struct Ack {
    subject: Subject,
    outbox: mpsc::Sender<Outgoing>,
    pub sequence: u64,
    pub is_redelivered: bool,
    /// Since 1970, by NATS's clock.
    pub stored_at: Duration,
}

impl Ack {
    /// The subject is `$JS.ACK.[domain.account.]stream.consumer.deliveries.sequence.consumer_sequence.time.pending`.
    fn new(subject: &str, outbox: &mpsc::Sender<Outgoing>) -> Option<Self> {
        let tokens: Vec<_> = subject.strip_prefix("$JS.ACK.")?.split('.').collect();
        let first = if tokens.len() == 7 { 2 } else { 4 };
        let number = |offset: usize| tokens.get(first + offset)?.parse::<u64>().ok();
        Some(Self {
            subject: subject.into(),
            outbox: outbox.clone(),
            is_redelivered: number(0)? > 1,
            sequence: number(1)?,
            stored_at: Duration::from_nanos(number(3)?),
        })
    }

    /// Puts off the message's redelivery anew.
    pub async fn extend(&self) {
        // The reader hears of a closed connection anyway.
        let _ = self.outbox.send(Outgoing::new(self.subject.clone(), Bytes::from_static(b"+WPI"))).await;
    }

    pub async fn send(self) -> Result<(), BusError> {
        let sent = self.outbox.send(Outgoing::new(self.subject, Bytes::new())).await;
        sent.map_err(BusError::while_doing("acknowledge a queued message"))
    }
}

impl WorkQueue {
    /// Messages come only while the future runs.
    pub async fn open(
        bus: &Bus,
        queue: StreamKind,
    ) -> Result<(Self, impl Future<Output = BusError> + use<>), BusError> {
        let config = pull::Config {
            durable_name: Some(QUEUE_CONSUMER.to_owned()),
            ack_wait: REDELIVERY_DELAY,
            // The reader bounds what it takes. A bound here could be filled by one sender's messages that wait.
            max_ack_pending: MAX_QUEUED,
            ..Default::default()
        };
        let stream = queue.name(&bus.subjects);
        let inbox = bus.nats.new_inbox();
        let created = bus.jetstream().create_consumer_on_stream(config, &stream).await;
        created.map_err(BusError::while_doing("open a work queue"))?;
        let connection = RawConnection::open(bus, &stream, vec![inbox.clone()]).await?;
        // NATS sends only what has been pulled, which bounds the channel.
        let (arrived, arrivals) = mpsc::unbounded_channel();
        let outbox = connection.outbox();
        let queue = Self {
            next_subject: format!("{}.CONSUMER.MSG.NEXT.{stream}.{QUEUE_CONSUMER}", bus.api_prefix()).into(),
            inbox: inbox.into(),
            outbox: outbox.clone(),
            arrivals,
            due: 0,
        };
        let reading = connection.serve(move |delivery: Delivery<'_>| {
            // A stored message may have a status line too, but only it has a subject to acknowledge it on.
            let arrival = match delivery.reply.and_then(|reply| Ack::new(reply, &outbox)) {
                Some(ack) => Arrival::Message(Box::new(Queued {
                    message: delivery.to_message(),
                    is_well_formed: delivery.is_well_formed(),
                    ack,
                })),
                None => match delivery.status().unwrap_or_default() {
                    // The count has shown that already, and the next pull may be open by now.
                    (CONFLICT, "Batch Completed") => return,
                    (EXPIRED, _) | (CONFLICT, "Message Size Exceeds MaxBytes") => Arrival::PullEnded,
                    (CONFLICT, _) => Arrival::PullBrokenOff,
                    (code, _) => Arrival::Refusal(code),
                },
            };
            let _ = arrived.send(arrival);
        });
        Ok((queue, reading))
    }

    /// Pulls another batch only once the last has been taken. After an error, open the queue again.
    pub async fn next(&mut self) -> Result<Queued, BusError> {
        const WHAT: &str = "read a work queue";
        loop {
            if self.due == 0 && self.arrivals.is_empty() {
                self.pull().await?;
            }
            let arrival = timeout(PULL_TIMEOUT, self.arrivals.recv()).await;
            match arrival.ok().flatten().ok_or_else(|| BusError::while_doing(WHAT)("NATS does not answer"))? {
                Arrival::Message(queued) => {
                    self.due = self.due.saturating_sub(1);
                    return Ok(*queued);
                }
                Arrival::PullEnded => self.due = 0,
                Arrival::PullBrokenOff => {
                    self.due = 0;
                    sleep(PULL_RETRY_DELAY).await;
                }
                Arrival::Refusal(code) => {
                    return Err(BusError::while_doing(WHAT)(format!("NATS answered with status {code}")));
                }
            }
        }
    }

    async fn pull(&mut self) -> Result<(), BusError> {
        let expires = PULL_EXPIRY.as_nanos() as u64;
        let request = json!({"batch": BATCH_MESSAGES, "max_bytes": BATCH_BYTES, "expires": expires});
        let mut pull = Outgoing::new(self.next_subject.clone(), request.to_string().into());
        pull.reply = Some(self.inbox.clone());
        self.due = BATCH_MESSAGES;
        self.outbox.send(pull).await.map_err(BusError::while_doing("read a work queue"))
    }
}
