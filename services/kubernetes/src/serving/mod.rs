//! Accepts connections, and speaks HTTP/1.1 or HTTP/2 on them.

mod tls;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use axum::body::Body;
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

pub use tls::{Certificate, Identity};

use crate::access::Peer;
use crate::api::{self, Api};
use crate::status::Status;

/// A connection whose caller is still unknown is closed once so many later ones have come.
const MAX_STRANGERS: usize = 4096;
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the 90 s after which Go's clients drop an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// Within the 30 s that a Pod has by default.
const STOP_TIMEOUT: Duration = Duration::from_secs(25);
/// A front proxy sends a header for each of a user's groups.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// What waits to be sent on one connection of HTTP/1.1, or one stream of HTTP/2.
const BUFFER_BYTES: usize = 32 << 10;
/// The kernel would let each stalled watch take megabytes.
const SOCKET_BUFFER_BYTES: u32 = 256 << 10;
const MAX_STREAMS: u32 = 1000;
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

pub struct Listener {
    socket: TcpListener,
    tls: TlsAcceptor,
    allows_plaintext: bool,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: TlsAcceptor, allows_plaintext: bool) -> anyhow::Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let socket =
            listen().with_context(|| format!("cannot listen on {address}: choose another --listen"))?;
        Ok(Self { socket, tls, allows_plaintext })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Returns once the API is stopping, and the requests under way have been answered.
    pub async fn serve(self, api: Arc<Api>) {
        let mut connections = JoinSet::new();
        let mut latest = VecDeque::<(Weak<Peer>, AbortHandle)>::new();
        loop {
            let accepted = tokio::select! {
                accepted = self.socket.accept() => accepted,
                Some(_) = connections.join_next() => continue,
                () = api.until_stopping() => break,
            };
            let Ok((stream, address)) =
                accepted.inspect_err(|error| tracing::warn!("cannot accept: {error}"))
            else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // `kubectl port-forward`, by which the Python client reaches a router, comes from loopback with no TLS.
            let may_be_plain = self.allows_plaintext || address.ip().to_canonical().is_loopback();
            let connection = Connection { api: Arc::clone(&api), peer: Arc::default() };
            let peer = Arc::downgrade(&connection.peer);
            latest.push_back((
                peer,
                connections.spawn(connection.serve(stream, self.tls.clone(), may_be_plain)),
            ));
            if latest.len() > MAX_STRANGERS
                && let Some((peer, task)) = latest.pop_front()
                && peer.upgrade().is_some_and(|peer| peer.share.get().is_none())
            {
                task.abort();
            }
        }
        drop(self.socket);
        let _ = timeout(STOP_TIMEOUT, async { while connections.join_next().await.is_some() {} }).await;
    }
}

struct Connection {
    api: Arc<Api>,
    peer: Arc<Peer>,
}

impl Connection {
    async fn serve(self, stream: TcpStream, tls: TlsAcceptor, may_be_plain: bool) {
        let _ = stream.set_nodelay(true);
        let mut first = [0];
        let has_spoken = tokio::select! {
            peeked = timeout(IDLE_TIMEOUT, stream.peek(&mut first)) => matches!(peeked, Ok(Ok(1))),
            () = self.api.until_stopping() => false,
        };
        if !has_spoken {
            return;
        }
        if first[0] != TLS_HANDSHAKE_RECORD {
            return Box::pin(self.speak(stream, may_be_plain)).await;
        }
        let Ok(Ok(stream)) = Box::pin(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream))).await else { return };
        if let Some(chain) = stream.get_ref().1.peer_certificates() {
            let _ = self.peer.certificates.set(chain.to_vec());
        }
        Box::pin(self.speak(stream, true)).await;
    }

    async fn speak(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, is_private: bool) {
        let Self { api, peer } = self;
        let stopping = Arc::clone(&api);
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let api = Arc::clone(&api);
            let peer = Arc::clone(&peer);
            async move {
                Ok::<_, Infallible>(match is_private {
                    true => api::answer(&api, &peer, request.map(Body::new)).await,
                    false => {
                        Status::bad_request("a token would cross the network in the clear: write https://")
                            .into_response()
                    }
                })
            }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        builder.http1().max_buf_size(2 * BUFFER_BYTES);
        builder.http2().timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL);
        builder.http2().max_header_list_size(MAX_HEADER_BYTES).max_concurrent_streams(MAX_STREAMS);
        builder.http2().max_send_buf_size(BUFFER_BYTES);
        let mut serving =
            std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
        tokio::select! {
            _ = serving.as_mut() => return,
            () = stopping.until_stopping() => serving.as_mut().graceful_shutdown(),
        }
        let _ = serving.await;
    }
}
