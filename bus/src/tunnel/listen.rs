//! The end that accepts tunnels.

use std::collections::HashMap;

use futures::StreamExt;
use futures::channel::mpsc;
use sandfleet_events::{Encoding, InstanceId, ServerId, Uid, WorkerId};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use super::open::Outbound;
use super::pump::{Peer, Unmetered, WINDOW, pump_within};
use super::segment::Segment;
use crate::connection::Bus;
use crate::error::BusError;
use crate::subjects::last_token;

/// Open tunnels on one agent. It is more than a server lets one tenant have.
const MAX_TUNNELS: usize = 8192;
/// Requests that a server has open from all others.
const MAX_FORWARDED: usize = 16_384;
/// Segments that have been received and not yet looked at, for each tunnel.
const MAX_UNREAD_SEGMENTS: usize = 1024;

/// The part of any request that the tunnel itself reads.
#[derive(Deserialize)]
struct Opening {
    #[serde(default)]
    window: Option<u64>,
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
        let down = bus.subjects.forwarding(server, "down", "*");
        let up = bus.subjects.forwarding(server, "up", "");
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
        let has_room = self.open.len() < self.most;
        let most = self.most;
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
