//! What a node needs beside its driver: a way to the server, and an identity that lasts.

use std::sync::Arc;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::BoxStream;
use sandfleet_bus::internal::Bus;
use sandfleet_events::agent::{Heartbeat, Orders, Reports};
use sandfleet_events::{Encoding, Epoch, InstanceId, SandboxUid, WorkerId, tolerantly};
use sandfleet_telemetry::{START_TRACES_HEADER, StartTraces, TraceParent};
use tokio::sync::watch;

use crate::identity::Identity;
use crate::metrics::METRICS;

pub enum Incoming {
    Orders(Orders),
    ConnectionChanged,
}

/// Any message may be lost. An error means that the link has closed for good.
pub trait Link: Send + 'static {
    fn instance(&self) -> InstanceId;

    fn epoch(&self) -> Epoch;

    /// Once this returns, no restart can reuse an earlier epoch.
    fn keep_epoch(&self, epoch: Epoch) -> anyhow::Result<()>;

    /// Safe to cancel.
    fn receive(&mut self) -> impl Future<Output = anyhow::Result<Incoming>> + Send;

    /// The span of the claim behind a `start` in the last orders that were received.
    fn trace_of(&self, _: SandboxUid) -> Option<TraceParent> {
        None
    }

    fn send_heartbeat(&mut self, heartbeat: Heartbeat) -> impl Future<Output = anyhow::Result<()>> + Send;

    fn send_reports(&mut self, reports: Reports) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Returns once what was sent has left.
    fn flush(&mut self) -> impl Future<Output = anyhow::Result<()>> + Send;
}

pub(crate) struct NatsLink {
    bus: Bus,
    worker: WorkerId,
    identity: Arc<Identity>,
    orders: BoxStream<'static, (bytes::Bytes, StartTraces)>,
    traces: StartTraces,
    connection: watch::Receiver<bool>,
}

impl NatsLink {
    pub async fn open(bus: Bus, worker: WorkerId, identity: Arc<Identity>) -> anyhow::Result<Self> {
        let messages = bus.nats.subscribe(bus.subjects.orders(&worker)).await?;
        let orders = messages.map(|message| {
            let traces = message.headers.as_ref().and_then(|headers| headers.get(START_TRACES_HEADER));
            (message.payload, traces.map(|value| StartTraces::parse(value.as_str())).unwrap_or_default())
        });
        Ok(Self {
            connection: bus.is_connected.clone(),
            bus,
            worker,
            identity,
            orders: orders.boxed(),
            traces: StartTraces::default(),
        })
    }

    /// While NATS is away a message is dropped, so that none arrives long after it was true.
    async fn publish(&mut self, subject: String, message: Vec<u8>) -> anyhow::Result<()> {
        if *self.connection.borrow() {
            self.bus.nats.publish(subject, message.into()).await?;
        }
        Ok(())
    }
}

impl Link for NatsLink {
    fn instance(&self) -> InstanceId {
        self.identity.instance()
    }

    fn epoch(&self) -> Epoch {
        self.identity.epoch()
    }

    fn keep_epoch(&self, epoch: Epoch) -> anyhow::Result<()> {
        self.identity.raise_epoch(epoch)
    }

    async fn receive(&mut self) -> anyhow::Result<Incoming> {
        loop {
            let (message, traces) = tokio::select! {
                message = self.orders.next() => message.context("the connection to NATS has closed")?,
                Ok(()) = self.connection.changed() => return Ok(Incoming::ConnectionChanged),
            };
            self.traces = traces;
            // A later word must cost only its own `start`, and not the other orders in the message.
            match tolerantly(|| Encoding::of(&message).decode(&message)) {
                Ok(orders) => return Ok(Incoming::Orders(orders)),
                Err(error) => self.bus.drops.note("orders", &error.message),
            }
        }
    }

    fn trace_of(&self, sandbox: SandboxUid) -> Option<TraceParent> {
        self.traces.of(sandbox)
    }

    async fn send_heartbeat(&mut self, heartbeat: Heartbeat) -> anyhow::Result<()> {
        METRICS.is_connected.set((*self.connection.borrow()).into());
        let subject = self.bus.subjects.heartbeats(&self.worker);
        self.publish(subject, Encoding::MessagePack.encode(&heartbeat)).await
    }

    async fn send_reports(&mut self, reports: Reports) -> anyhow::Result<()> {
        let subject = self.bus.subjects.reports(&self.worker);
        self.publish(subject, Encoding::MessagePack.encode(&reports)).await
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        Ok(self.bus.nats.flush().await?)
    }
}
