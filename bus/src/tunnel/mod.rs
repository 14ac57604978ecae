//! A flow-controlled byte stream from a server to an agent, or to another server, over NATS.
//! It never enters the log.
//!
//! The server sends `Open` and its first data without waiting for an answer. A repeated segment is
//! ignored. A lost one breaks the tunnel with an error, and never alters the stream.

mod pump;
mod segment;

use std::collections::HashMap;

use async_nats::StatusCode;
use futures::StreamExt;
use futures::channel::mpsc;
use sandfleet_events::{Encoding, InstanceId, ServerId, Uid, WorkerId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::task::JoinHandle;

use crate::connection::{Bus, BusError};
use crate::subjects::last_token;
pub use pump::{Load, MIN_WINDOW, Meter, Peer, pump};
use pump::{SEGMENT_BYTES, Unmetered, WINDOW, pump_within};
pub use segment::Segment;

/// Open tunnels on one agent. It is more than a server lets one tenant have.
const MAX_TUNNELS: usize = 8192;
/// Requests that a server has open from all others.
const MAX_FORWARDED: usize = 16_384;
/// Segments that have been received and not yet looked at, for each tunnel.
const MAX_UNREAD_SEGMENTS: usize = 1024;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TunnelError {
    #[error("its agent is not connected, or runs no commands")]
    NoAgent,
    #[error("{0}")]
    Broken(String),
}

/// What the far end of a tunnel is joined to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    /// The guest's socket.
    Guest,
    /// The agent writes the sandbox's `Logs` as JSON.
    Logs,
    /// Likewise its `SandboxUsage`.
    Usage,
    /// Likewise the values of its `env`, which only its guest still has.
    Env,
    /// The agent writes a line of JSON, `{"Ok": Layer}` or `{"Err": why}`, and then the layer: the sandbox's files.
    Snapshot { most_bytes: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelRequest {
    pub sandbox: Uid,
    pub service: Service,
    /// What the agent may send before the server has granted more. An agent of release 0.1.0 ignores it.
    #[serde(default)]
    pub window: Option<u64>,
    /// With [`Service::Logs`]. An agent of release 0.1.0 ignores it too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follower: Option<LogFollower>,
}

impl TunnelRequest {
    pub fn new(sandbox: Uid, service: Service) -> Self {
        Self { sandbox, service, window: Some(MIN_WINDOW), follower: None }
    }
}

/// One who has read the first `offset` bytes of a main command's output, and will ask for more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogFollower {
    pub id: sandfleet_events::ExecId,
    pub offset: u64,
}

/// The part of any request that the tunnel itself reads.
#[derive(Deserialize)]
struct Opening {
    #[serde(default)]
    window: Option<u64>,
}

/// The server's end.
pub struct Tunnel {
    pub stream: DuplexStream,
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
        let (down, up) =
            (bus.subjects.tunnel_to_agent(worker, instance, id), bus.subjects.tunnel_to_server(worker, id));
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
        let (stream, far) = tokio::io::duplex(SEGMENT_BYTES.min(meter.window() as usize));
        let outbound = Outbound { nats: bus.nats.clone(), subject: down.into() };
        let outcome = tokio::spawn(async move {
            let why = tokio::select! {
                outcome = pump_within(WINDOW, &meter, far, inbound, &outbound) => return outcome,
                why = cut => why,
            };
            let _ = outbound.send(Segment::Reset(why.clone())).await;
            Err(TunnelError::Broken(why))
        });
        Ok(Self { stream, outcome })
    }
}

struct Outbound {
    nats: async_nats::Client,
    subject: async_nats::Subject,
}

impl Peer for Outbound {
    async fn send(&self, segment: Segment) -> Result<(), TunnelError> {
        let sent = self.nats.publish(self.subject.clone(), segment.encode()).await;
        sent.map_err(|error| TunnelError::Broken(error.to_string()))
    }
}

/// The far end of all the tunnels to one agent or server.
pub struct Listener {
    bus: Bus,
    /// What each tunnel's id is appended to, for the way back.
    up: String,
    most: usize,
    messages: async_nats::Subscriber,
    open: HashMap<Uid, mpsc::Sender<Segment>>,
}

impl Listener {
    pub async fn bind(bus: &Bus, worker: WorkerId, instance: &InstanceId) -> Result<Self, BusError> {
        let down = bus.subjects.tunnel_to_agent(&worker, instance, "*");
        Self::listen(bus, down, bus.subjects.tunnel_to_server(&worker, ""), MAX_TUNNELS).await
    }

    pub async fn bind_as_server(bus: &Bus, server: &ServerId) -> Result<Self, BusError> {
        let (down, up) =
            (bus.subjects.forwarding(server, "down", "*"), bus.subjects.forwarding(server, "up", ""));
        Self::listen(bus, down, up, MAX_FORWARDED).await
    }

    async fn listen(bus: &Bus, down: String, up: String, most: usize) -> Result<Self, BusError> {
        let messages = bus.nats.subscribe(down).await.map_err(BusError::while_doing("listen for tunnels"))?;
        Ok(Self { bus: bus.clone(), up, most, messages, open: HashMap::new() })
    }

    /// Joins each new tunnel to what `connect` gives, or refuses it with `connect`'s error.
    pub async fn serve<Request: DeserializeOwned, Io, Connecting>(
        mut self,
        connect: impl Fn(Request) -> Connecting,
    ) where
        Io: AsyncRead + AsyncWrite + Send,
        Connecting: Future<Output = Result<Io, String>> + Send + 'static,
    {
        while let Some(message) = self.messages.next().await {
            let (Ok(id), Ok(segment)) =
                (last_token(&message.subject).parse(), Segment::decode(message.payload))
            else {
                self.bus.drops.note("tunnels", "it is not a tunnel's segment");
                continue;
            };
            match (self.open.get_mut(&id), segment) {
                // A segment that does not fit is a gap, which breaks its own tunnel alone.
                (Some(tunnel), segment) => drop(tunnel.try_send(segment)),
                (None, Segment::Open(request)) => match Encoding::MessagePack.decode(&request) {
                    Ok(asked) => {
                        let window =
                            Encoding::MessagePack.decode(&request).ok().and_then(|Opening { window }| window);
                        self.accept(id, window.unwrap_or(WINDOW), connect(asked));
                    }
                    Err(error) => drop(self.outbound(id).send(Segment::Reset(error.message)).await),
                },
                (None, Segment::Progress { .. }) => {
                    let _ =
                        self.outbound(id).send(Segment::Reset("its agent has restarted".to_owned())).await;
                }
                (None, _) => {}
            }
        }
    }

    fn outbound(&self, id: Uid) -> Outbound {
        Outbound { nats: self.bus.nats.clone(), subject: format!("{}{id}", self.up).into() }
    }

    fn accept<Io: AsyncRead + AsyncWrite + Send>(
        &mut self,
        id: Uid,
        first_credit: u64,
        connecting: impl Future<Output = Result<Io, String>> + Send + 'static,
    ) {
        if self.open.len() >= self.most {
            self.open.retain(|_, tunnel| !tunnel.is_closed());
        }
        let (tunnel, inbound) = mpsc::channel(MAX_UNREAD_SEGMENTS);
        let (has_room, most) = (self.open.len() < self.most, self.most);
        if has_room {
            self.open.insert(id, tunnel);
        }
        let outbound = self.outbound(id);
        tokio::spawn(async move {
            let connected = if has_room {
                connecting.await
            } else {
                Err(format!("the other end has {most} streams open"))
            };
            // The server hears of any failure through the tunnel itself.
            let _ = match connected {
                Ok(io) => pump_within(first_credit, &Unmetered, io, inbound.map(Ok), &outbound).await,
                Err(why) => outbound.send(Segment::Reset(why)).await,
            };
        });
    }
}
