//! TLS on both sides of the proxy, for the hosts that get headers.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use sandfleet_bus::internal::crypto_provider;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::network::authority::{Authority, Identity};
use crate::network::control::Interception;
use crate::runtime::Io;

const MAX_KEPT_CERTIFICATES: usize = 64;

pub(super) struct Interceptor {
    authority: Authority,
    connector: TlsConnector,
    acceptors: RefCell<HashMap<String, TlsAcceptor>>,
}

impl Interceptor {
    pub fn new(Interception { authority, roots }: &Interception) -> anyhow::Result<Self> {
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(CertificateDer::pem_slice_iter(roots.as_bytes()).flatten());
        let mut config = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trusted)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self {
            authority: authority.clone(),
            connector: Arc::new(config).into(),
            acceptors: RefCell::default(),
        })
    }

    /// Speaks to the sandbox as `host`.
    pub async fn accept(&self, host: &str, client: impl Io + 'static) -> io::Result<Box<dyn Io>> {
        let acceptor = self.acceptor_for(host).map_err(io::Error::other)?;
        Ok(with_plain_end(acceptor.accept(client).await?))
    }

    /// Fails unless the server proves to the worker's authorities that it is `host`.
    pub async fn connect(&self, host: &str, server: TcpStream) -> io::Result<Box<dyn Io>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(with_plain_end(self.connector.connect(name, server).await?))
    }

    fn acceptor_for(&self, host: &str) -> anyhow::Result<TlsAcceptor> {
        let mut acceptors = self.acceptors.borrow_mut();
        if let Some(acceptor) = acceptors.get(host) {
            return Ok(acceptor.clone());
        }
        let Identity { chain, key } = self.authority.certify(host)?;
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        if acceptors.len() >= MAX_KEPT_CERTIFICATES {
            acceptors.clear();
        }
        Ok(acceptors.entry(host.to_owned()).or_insert(Arc::new(config).into()).clone())
    }
}

pub(super) fn is_about_a_certificate(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}

/// Many programs close a connection with no word in TLS. HTTP itself shows if a message was cut short by that.
fn with_plain_end(stream: impl Io + 'static) -> Box<dyn Io> {
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(PlainEnd(reader), writer))
}

struct PlainEnd<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for PlainEnd<R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}
