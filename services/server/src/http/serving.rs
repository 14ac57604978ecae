//! Serves one connection's requests. hyper takes about 25 KiB for a connection, so it gets one only once a request's
//! head is there, and a crowded server takes it back after each answer.

use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use futures::FutureExt;
use futures::future::Either;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use sandfleet_actors::Party;
use sandfleet_bus::internal::{Bus, BusError, Listener};
use sandfleet_events::ServerId;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};

use super::connections::Connection;
use super::forwarding::{NOT_LEADING, Sender};
use super::gate::Gate;
use super::idle::{Fingerprint, Progress, Refused, Stream};
use super::peer::{Origin, Peer};
use super::permit::RefusedParty;
use crate::data_plane::until_closed;
use crate::lane::Lane;

/// A connection that sends no whole request head for this long is closed.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_mins(2);
/// For each connection and each way. A request's head must fit.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// A retry that has been let in, and waits for something, gives up its turn after this long.
const RETRY_TURN: Duration = Duration::from_secs(1);

impl Gate {
    pub(super) async fn serve<Io>(self, io: Io, peer: Peer)
    where
        Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let serving = async {
            let mut stream = Stream::new(io);
            // A client that breaks off is no fault of the server's.
            while let Ok(Ok(())) = timeout(IDLE_TIMEOUT, stream.read_head()).await {
                let refused = stream
                    .progress
                    .take_refusal()
                    .filter(|last| stream.next_request().as_ref() == Some(&last.request));
                let turn = match refused {
                    Some(Refused { party, lane, .. }) => {
                        Some(Box::pin(self.wait_for_retry(&peer, party, lane)).await)
                    }
                    None => None,
                };
                match Box::pin(self.serve_until_idle(stream, &peer, turn)).await {
                    Some(idle) => stream = idle,
                    None => return,
                }
            }
        };
        until_closed(std::pin::pin!(serving)).await;
    }

    /// A flood's connections wait here, with no buffers.
    async fn wait_for_retry(&self, peer: &Peer, party: Party, lane: Lane) -> OwnedSemaphorePermit {
        let _busy = peer.connection.as_deref().map(Connection::begin_request);
        self.api.admission.wait_for_retry(&party, lane).await
    }

    /// None once the connection has ended, or speaks another protocol.
    async fn serve_until_idle<Io>(
        &self,
        stream: Stream<Io>,
        peer: &Peer,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Option<Stream<Io>>
    where
        Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let progress = Arc::clone(&stream.progress);
        progress.stop_watching();
        let service = service_fn(|request| self.answer_watched(peer, &progress, request));
        let mut serving = http1::Builder::new()
            .writev(false)
            .max_buf_size(MAX_BUFFER_BYTES)
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        let until_idle = poll_fn(|context| match Pin::new(&mut serving).poll(context) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending if progress.is_idle() => Poll::Ready(Some(())),
            Poll::Pending => Poll::Pending,
        });
        let holding_turn = async {
            if let Some(_turn) = turn {
                sleep(RETRY_TURN).await;
            }
            pending::<Infallible>().await
        };
        tokio::select! {
            biased;
            idle = until_idle => idle?,
            never = holding_turn => match never {},
        }
        let parts = serving.into_parts()?;
        Some(parts.io.into_inner().with_unread(&parts.read_buf))
    }

    fn answer_watched(
        &self,
        peer: &Peer,
        progress: &Arc<Progress>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<axum::response::Response, Infallible>> + use<> {
        if !peer.connection.as_ref().is_some_and(|connection| connection.is_crowded()) {
            progress.stop_watching();
            return Either::Left(self.answer_request(peer, request.map(Body::new)).map(Ok));
        }
        let progress = Arc::clone(progress);
        let exchange = progress.watch_exchange();
        let fingerprint = Fingerprint::of(&request);
        let answering = self.answer_request(peer, request.map(|body| progress.watch_request(exchange, body)));
        Either::Right(answering.map(move |mut response| {
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(response);
            }
            if let Some(RefusedParty(party @ Party::Tenant(_), lane)) = response.extensions_mut().remove() {
                progress.note_refusal(Refused { party, lane, request: fingerprint });
            }
            Ok(response.map(|body| progress.watch_answer(exchange, body)))
        }))
    }
}

/// Serves the requests that other servers pass on. This outlasts each term, since a restore ends one in the middle of its request.
pub(crate) async fn serve_servers(
    bus: &Bus,
    server: &ServerId,
    gate: Gate,
) -> Result<impl Future<Output = ()> + use<>, BusError> {
    Ok(Listener::bind_as_server(bus, server).await?.serve(move |Sender { is_from_another_region }| {
        let origin = if is_from_another_region { Origin::Region } else { Origin::Standby };
        let connecting = (is_from_another_region || gate.api.is_leader()).then(|| {
            let (near, far) = tokio::io::duplex(MAX_BUFFER_BYTES);
            tokio::spawn(gate.clone().serve(far, Peer { origin, connection: None }));
            near
        });
        std::future::ready(connecting.ok_or_else(|| NOT_LEADING.to_owned()))
    }))
}
