//! Accepts connections, with TLS if there is a certificate.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Resource, getrlimit};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sandfleet_bus::internal::{Backoff, crypto_provider};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::connections::{Connection, Connections, Stage};
use super::gate::Gate;
use super::peer::{Origin, Peer};
use super::serving::IDLE_TIMEOUT;
use super::socket::Socket;

/// A further one takes the place of another.
const MAX_CONNECTIONS: usize = 16_384;
/// Connections that have been evicted, and whose tasks have yet to close them.
const MAX_CLOSING: usize = 64;
/// What the limit on open files must leave for NATS and the rest.
const OTHER_DESCRIPTORS: usize = 256;
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<&(PathBuf, PathBuf)>) -> anyhow::Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let tls = tls.map(acceptor).transpose()?;
        Ok(Self {
            socket: listen()
                .with_context(|| format!("cannot listen on {address}: choose another --listen"))?,
            tls,
        })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub async fn serve(self, gate: Gate) {
        // Within tokio's budget, a busy server would take a few connections a round, and keep the rest waiting.
        tokio::task::unconstrained(self.accept_all(gate)).await;
    }

    async fn accept_all(self, gate: Gate) {
        let descriptors =
            usize::try_from(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)).unwrap_or(usize::MAX);
        let capacity =
            MAX_CONNECTIONS.min(descriptors.saturating_sub(OTHER_DESCRIPTORS).max(descriptors / 2));
        let connections = Connections::new(capacity);
        let descriptors = Arc::new(Semaphore::new(capacity + MAX_CLOSING));
        let mut backoff = Backoff::new(ACCEPT_RETRY_DELAY, ACCEPT_RETRY_DELAY);
        while let Ok(descriptor) = Arc::clone(&descriptors).acquire_owned().await {
            let (stream, address) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    backoff.wait().await;
                    continue;
                }
            };
            let connection = connections.add(address.ip());
            let gate = gate.clone();
            let tls = self.tls.clone();
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    () = serve_one(gate, tls, stream, Arc::clone(&connection), descriptor) => {}
                    () = poll_fn(|context| connection.poll_evicted(context)) => {}
                }
            });
        }
    }
}

async fn serve_one(
    gate: Gate,
    tls: Option<TlsAcceptor>,
    stream: TcpStream,
    connection: Arc<Connection>,
    descriptor: OwnedSemaphorePermit,
) {
    // Until it speaks it gets no buffers, which is why what follows is boxed.
    // Readiness would not show that, since tokio takes a new socket to be readable.
    if !matches!(timeout(IDLE_TIMEOUT, stream.peek(&mut [0])).await, Ok(Ok(1))) {
        return;
    }
    connection.advance(Stage::Unverified);
    let _ = stream.set_nodelay(true);
    let socket = Socket::new(stream, Arc::clone(&connection), descriptor);
    let peer = Peer { origin: Origin::Client, connection: Some(connection) };
    let Some(tls) = tls else { return Box::pin(gate.serve(socket, peer)).await };
    let secured = async move {
        if let Ok(Ok(socket)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await {
            gate.serve(socket, peer).await;
        }
    };
    Box::pin(secured).await;
}

fn acceptor((certificate, key): &(PathBuf, PathBuf)) -> anyhow::Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| format!("cannot read --tls-cert {}", certificate.display()))?;
    ensure!(!chain.is_empty(), "--tls-cert {} holds no certificate in PEM form", certificate.display());
    let key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a private key in PEM form from --tls-key {}", key.display()))?;
    let config = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key);
    Ok(Arc::new(config.context("--tls-key is not the key of --tls-cert, or cannot be used")?).into())
}
