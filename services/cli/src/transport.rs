//! The way to one server. A token goes in the clear off loopback only if that is allowed.

use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, anyhow, ensure};
use hyper::Uri;
use hyper::body::Body;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use sandfleet_bus::Security;
use sandfleet_bus::internal::is_loopback;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub trait RequestBody: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static {}
impl<B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static> RequestBody for B {}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// Trying again cannot mend it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Untrusted(String);

pub struct Endpoint {
    /// Host and port.
    pub address: String,
    pub base_path: String,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

impl Endpoint {
    pub fn new(url: &str, security: &Security) -> anyhow::Result<Self> {
        const UNUSABLE: &str = "the server's URL is not usable: write https://HOST:PORT, or http://HOST:PORT";
        let uri =
            url.trim().parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.context(UNUSABLE)?;
        let (host, is_tls) = (uri.host().unwrap_or_default(), uri.scheme_str() == Some("https"));
        ensure!(
            is_tls || is_loopback(host) || security.allow_plaintext,
            "the token would cross the network to {host} in the clear: write https://, or pass --allow-plaintext"
        );
        let name = || ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).context(UNUSABLE);
        Ok(Self {
            address: format!("{host}:{}", uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 })),
            base_path: uri.path().trim_end_matches('/').to_owned(),
            tls: is_tls.then(|| anyhow::Ok((security.tls_connector()?, name()?))).transpose()?,
        })
    }

    pub async fn connect(&self) -> anyhow::Result<Box<dyn Socket>> {
        let connecting =
            async { anyhow::Ok(timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.address)).await??) };
        let socket = connecting.await.map_err(|error| {
            anyhow!(
                "cannot reach the server at {self} ({error}): check that it runs, or start `sandfleet dev`"
            )
        })?;
        socket.set_nodelay(true)?;
        let Some((connector, name)) = &self.tls else { return Ok(Box::new(socket)) };
        let securing =
            async { anyhow::Ok(timeout(CONNECT_TIMEOUT, connector.connect(name.clone(), socket)).await??) };
        let socket = securing.await.map_err(|error| {
            let message = format!(
                "cannot use TLS with the server at {self} ({error}): check its certificate, and --ca-file"
            );
            match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(io::ErrorKind::InvalidData) => Untrusted(message).into(),
                _ => anyhow!(message),
            }
        })?;
        Ok(Box::new(socket))
    }
}

pub async fn speak_http<B: RequestBody>(socket: Box<dyn Socket>) -> anyhow::Result<SendRequest<B>> {
    let (connection, driver) = handshake(TokioIo::new(socket)).await?;
    tokio::spawn(driver.with_upgrades());
    Ok(connection)
}
