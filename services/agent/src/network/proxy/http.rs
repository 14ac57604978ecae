//! Carries a sandbox's HTTP requests one by one, since each names a host of its own, and adds their headers.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::rc::Rc;

use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_LENGTH, HOST, HeaderName, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::uri::Authority;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::connection::{COPY_BUFFER_BYTES, Connection, Target};
use super::dns::host_name;
use super::mask::{Masker, WebSocketFrames};
use super::opening::MAX_OPENING_BYTES;
use super::response::{self, Body};
use super::tls::{self, Interceptor};
use crate::network::refusals::Reason;
use crate::runtime::Io;

pub(super) enum Scheme {
    Http,
    /// The name is that of the sandbox's handshake.
    Https {
        name: String,
        interceptor: Rc<Interceptor>,
    },
}

/// A connection to a server, which ends when this is dropped.
struct Upstream {
    sender: SendRequest<Incoming>,
    _driver: JoinSet<hyper::Result<()>>,
}

/// What follows a response that switches protocols.
struct Tunnel {
    client: OnUpgrade,
    server: OnUpgrade,
    masker: Option<Masker>,
    is_websocket: bool,
}

struct Session {
    connection: Rc<Connection>,
    scheme: Scheme,
    /// The connection that was made for the sandbox's handshake, until the first request takes it.
    first: Cell<Option<TcpStream>>,
    upstream: RefCell<Option<Upstream>>,
    tunnel: Cell<Option<Tunnel>>,
}

pub(super) async fn serve(
    connection: &Rc<Connection>,
    client: Box<dyn Io>,
    server: TcpStream,
    scheme: Scheme,
) -> io::Result<()> {
    let session = Rc::new(Session {
        connection: Rc::clone(connection),
        scheme,
        first: Cell::new(Some(server)),
        upstream: RefCell::default(),
        tunnel: Cell::default(),
    });
    let shared = Rc::clone(&session);
    let service = service_fn(move |request| Rc::clone(&shared).forward(request));
    server::Builder::new()
        .half_close(true)
        .auto_date_header(false)
        .preserve_header_case(true)
        .max_buf_size(MAX_OPENING_BYTES)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await
        .map_err(io::Error::other)?;
    match session.tunnel.take() {
        Some(tunnel) => tunnel.carry().await,
        None => Ok(()),
    }
}

/// The host that a request is for. None if it gives an address, or nothing.
fn host_of<B>(request: &Request<B>) -> Result<Option<String>, Reason> {
    let in_header = |value: &HeaderValue| {
        let authority = Authority::try_from(value.as_bytes()).ok().filter(|it| !it.as_str().contains('@'));
        authority.map(|it| host_name(it.host())).ok_or(Reason::Nameless)
    };
    let in_target = request.uri().host().map(|host| Ok(host_name(host)));
    let mut hosts = request.headers().get_all(HOST).iter().map(in_header).chain(in_target);
    let first = hosts.next().unwrap_or(Ok(None))?;
    // Servers differ in which of two they go by.
    if hosts.all(|other| other.as_ref() == Ok(&first)) { Ok(first) } else { Err(Reason::OtherHost) }
}

fn upgrades_to(headers: &HeaderMap, protocol: &str) -> bool {
    let holds = |value: &HeaderValue| {
        value.as_bytes().windows(protocol.len()).any(|part| part.eq_ignore_ascii_case(protocol.as_bytes()))
    };
    headers.get_all(UPGRADE).iter().any(holds)
}

impl Session {
    /// An error resets the sandbox's connection.
    async fn forward(self: Rc<Self>, mut request: Request<Incoming>) -> io::Result<Response<Body>> {
        let name = self.check_host(&request)?;
        if self.connection.aim(name.as_deref()).await? {
            self.first.take();
            self.upstream.take();
        }
        let is_connect = request.method() == Method::CONNECT;
        // Some servers answer 200 to any method, and would then get requests that are out of sight.
        if is_connect && self.connection.target().is_resolved {
            return Err(self.connection.refuse(name.as_deref(), Reason::Nameless));
        }
        let mut upstream = match self.ready_upstream().await {
            Ok(upstream) => upstream,
            Err(error) => return Ok(response::bad_gateway(&error)),
        };

        let headers = request.headers_mut();
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        // The requests that followed would be out of sight.
        if upgrades_to(headers, "h2") || upgrades_to(headers, "tls") {
            headers.remove(UPGRADE);
        }
        let masker = self.add_headers(headers)?;
        let client = upgrade::on(&mut request);
        let mut answer = upstream.sender.send_request(request).await.map_err(io::Error::other)?;
        self.upstream.replace(Some(upstream));

        let status = answer.status();
        if status == StatusCode::SWITCHING_PROTOCOLS || (is_connect && status.is_success()) {
            let is_websocket = upgrades_to(answer.headers(), "websocket");
            let server = upgrade::on(&mut answer);
            self.tunnel.set(Some(Tunnel { client, server, masker: masker.clone(), is_websocket }));
        }
        Ok(match masker {
            None => response::as_it_is(answer),
            Some(masker) => response::masked(answer, masker).unwrap_or_else(|| {
                response::bad_gateway(&self.connection.refuse(name.as_deref(), Reason::Encoding))
            }),
        })
    }

    fn check_host(&self, request: &Request<Incoming>) -> io::Result<Option<String>> {
        let refuse = |reason| self.connection.refuse(self.connection.target().name.as_deref(), reason);
        let host = host_of(request).map_err(refuse)?;
        match &self.scheme {
            Scheme::Https { name, .. } if host.as_ref() != Some(name) => {
                Err(self.connection.refuse(host.as_deref(), Reason::OtherHost))
            }
            Scheme::Https { .. } | Scheme::Http => Ok(host),
        }
    }

    async fn ready_upstream(&self) -> io::Result<Upstream> {
        if let Some(mut upstream) = self.upstream.take()
            && upstream.sender.ready().await.is_ok()
        {
            return Ok(upstream);
        }
        // A server closes a connection that has been idle for long.
        let is_idle = |server: &TcpStream| {
            server.try_read(&mut [0]).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
        };
        let server = match self.first.take().filter(is_idle) {
            Some(server) => server,
            None => self.connection.dial().await?,
        };
        let server: Box<dyn Io> = match &self.scheme {
            Scheme::Http => Box::new(server),
            Scheme::Https { name, interceptor } => {
                interceptor.connect(name, server).await.inspect_err(|error| {
                    if tls::is_about_a_certificate(error) {
                        self.connection.refuse(Some(name), Reason::Certificate);
                    }
                })?
            }
        };
        let (sender, driver) = client::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .max_buf_size(MAX_OPENING_BYTES)
            .handshake(TokioIo::new(server))
            .await
            .map_err(io::Error::other)?;
        let mut tasks = JoinSet::new();
        tasks.spawn_local(driver.with_upgrades());
        Ok(Upstream { sender, _driver: tasks })
    }

    /// Gives what must mask the response, if the host may know a secret.
    fn add_headers(&self, headers: &mut HeaderMap) -> io::Result<Option<Masker>> {
        let Target { name: Some(name), is_resolved: true, .. } = self.connection.target() else {
            return Ok(None);
        };
        let policy = self.connection.proxy.policy.borrow();
        let added = policy.order.headers_for(&name);
        for (header, value) in &added {
            let header = HeaderName::try_from(header.as_str()).map_err(io::Error::other)?;
            headers.insert(header, HeaderValue::try_from(value.expose()).map_err(io::Error::other)?);
        }
        if added.is_empty() || policy.secrets.is_empty() {
            return Ok(None);
        }
        // A secret could not be found in what is compressed.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(TE);
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        Ok(Some(Masker::new(policy.secrets.clone())))
    }
}

impl Tunnel {
    async fn carry(self) -> io::Result<()> {
        let (client, server) = tokio::try_join!(self.client, self.server).map_err(io::Error::other)?;
        let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
        let Some(mut masker) = self.masker else {
            return copy_bidirectional(&mut client, &mut server).await.map(drop);
        };
        let (mut from_client, mut to_client) = tokio::io::split(client);
        let (mut from_server, mut to_server) = tokio::io::split(server);
        let out = async {
            tokio::io::copy(&mut from_client, &mut to_server).await?;
            to_server.shutdown().await
        };
        let back = async {
            let (mut buffer, mut frames) = (vec![0; COPY_BUFFER_BYTES], WebSocketFrames::default());
            loop {
                let length = from_server.read(&mut buffer).await?;
                // Nothing is held back at the end of a message, for which the sandbox may be waiting.
                let is_whole = length == 0 || !self.is_websocket || frames.end_with(&buffer[..length]);
                to_client.write_all(&masker.mask(&buffer[..length], is_whole)).await?;
                to_client.flush().await?;
                if length == 0 {
                    return to_client.shutdown().await;
                }
            }
        };
        tokio::try_join!(out, back).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_one_host_or_is_refused() {
        let host = |target: &str, hosts: &[&str]| {
            let request =
                hosts.iter().fold(Request::get(target), |request, &host| request.header(HOST, host));
            host_of(&request.body(()).unwrap())
        };
        assert_eq!(host("http://a.test/", &["A.test.:8080"]), Ok(Some("a.test".to_owned())));
        assert_eq!([host("/", &[]), host("/", &["203.0.113.9"])], [Ok(None), Ok(None)]);
        assert_eq!(host("http://b.test/", &["a.test"]), Err(Reason::OtherHost));
        assert_eq!(host("/", &["a.test", "b.test"]), Err(Reason::OtherHost));
        for odd in ["b.test@a.test", "a.test b.test", "a.test/b"] {
            assert_eq!(host("/", &[odd]), Err(Reason::Nameless), "{odd}");
        }
    }
}
