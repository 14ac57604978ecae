//! The end that opens a tunnel. Its pump runs on the threads of its connection.

use std::sync::Arc;

use async_nats::StatusCode;
use futures::StreamExt;
use sandfleet_events::{Encoding, InstanceId, ServerId, Uid, WorkerId};
use serde::Serialize;
use tokio::task::JoinHandle;

use super::pump::{Meter, Peer, SEGMENT_BYTES, Unmetered, WINDOW, pump_within};
use super::request::TunnelRequest;
use super::segment::{Segment, TunnelError};
use super::stream::TunnelStream;
use crate::connection::Bus;
use crate::error::BusError;

/// The server's end.
pub struct Tunnel {
    pub stream: TunnelStream,
    /// Says why the stream ended early, if it did.
    pub outcome: JoinHandle<Result<(), TunnelError>>,
}

impl Tunnel {
    /// `id` must be unique among the worker's tunnels. The tunnel breaks once `cut` gives a reason.
    pub async fn open(
        bus: &Bus,
        worker: &WorkerId,
        instance: &InstanceId,
        id: Uid,
        request: TunnelRequest,
        meter: impl Meter + 'static,
        cut: impl Future<Output = String> + Send + 'static,
    ) -> Result<Self, BusError> {
        let down = bus.subjects.tunnel_to_agent(worker, instance, id);
        let up = bus.subjects.tunnel_to_server(worker, id);
        Self::between(bus, down, up, &request, meter, cut).await
    }

    /// [`TunnelError::NoAgent`] then means that this server is gone, and has been sent nothing.
    pub async fn open_to_server(
        bus: &Bus,
        server: &ServerId,
        id: Uid,
        request: &impl Serialize,
    ) -> Result<Self, BusError> {
        let [down, up] = ["down", "up"].map(|way| bus.subjects.forwarding(server, way, id));
        Self::between(bus, down, up, request, Unmetered, std::future::pending()).await
    }

    async fn between(
        bus: &Bus,
        down: String,
        up: String,
        request: &impl Serialize,
        meter: impl Meter + 'static,
        cut: impl Future<Output = String> + Send + 'static,
    ) -> Result<Self, BusError> {
        let request = Encoding::MessagePack.encode(request).into();
        let messages =
            bus.nats.subscribe(up.clone()).await.map_err(BusError::while_doing("open a tunnel"))?;
        // With a reply subject, NATS says at once if no agent listens.
        let opening = bus.nats.publish_with_reply(down.clone(), up, Segment::Open(request).encode());
        opening.await.map_err(BusError::while_doing("open a tunnel"))?;
        let inbound = messages.map(|message| match message.status {
            Some(StatusCode::NO_RESPONDERS) => Err(TunnelError::NoAgent),
            _ => Segment::decode(message.payload),
        });
        // The buffers behind it grow to the size of its reads, and a metered tunnel is one of thousands.
        let (pipe, mut far) = tokio::io::duplex(SEGMENT_BYTES.min(meter.window() as usize));
        let outbound = Outbound { nats: bus.nats.clone(), subject: down.into() };
        let stream = TunnelStream { pipe, failure: Arc::default() };
        let failure = Arc::clone(&stream.failure);
        let outcome = bus.runtime.spawn(async move {
            let outcome = tokio::select! {
                outcome = pump_within(WINDOW, &meter, &mut far, inbound, &outbound) => outcome,
                why = cut => {
                    let _ = outbound.send(Segment::Reset(why.clone())).await;
                    Err(TunnelError::Broken(why))
                }
            };
            outcome.map_err(|error| failure.get_or_init(|| error).clone())
        });
        Ok(Self { stream, outcome })
    }
}

pub(super) struct Outbound {
    pub nats: async_nats::Client,
    pub subject: async_nats::Subject,
}

impl Peer for Outbound {
    async fn send(&self, segment: Segment) -> Result<(), TunnelError> {
        let sent = self.nats.publish(self.subject.clone(), segment.encode()).await;
        sent.map_err(|error| TunnelError::Broken(error.to_string()))
    }
}
