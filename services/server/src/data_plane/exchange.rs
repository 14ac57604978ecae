//! An HTTP request over a stream of its own, which may go on as another protocol.

use axum::body::Body;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, select};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{CONNECTION, HeaderName, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

const OF_ONE_HOP: [&str; 7] =
    ["connection", "expect", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// For each direction of a connection. It also bounds the head of an answer.
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// If a client's request is answered with 101, its connection is joined to `io` once it has had that answer.
pub(crate) async fn exchange(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> hyper::Result<Response<Incoming>> {
    exchange_until(io, request, std::future::pending()).await
}

/// As [`exchange`], but the connection and its buffers are dropped once `cut` returns, even if nobody reads them.
pub(super) async fn exchange_until(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
    cut: impl Future<Output = ()> + Send + 'static,
) -> hyper::Result<Response<Incoming>> {
    Connection::open(io, cut).await?.send(request).await
}

/// The two steps of [`exchange_until`], for a caller with more than one request.
pub(super) struct Connection {
    peer: SendRequest<Body>,
    cut: Shared<BoxFuture<'static, ()>>,
}

impl Connection {
    pub async fn open(
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        cut: impl Future<Output = ()> + Send + 'static,
    ) -> hyper::Result<Self> {
        let cut = cut.boxed().shared();
        // Some programs on ports know a header only as browsers spell it.
        let (peer, connection) = Builder::new()
            .max_buf_size(MAX_BUFFER_BYTES)
            .title_case_headers(true)
            .handshake(TokioIo::new(io))
            .await?;
        tokio::spawn(select(Box::pin(connection.with_upgrades()), cut.clone()).map(drop));
        Ok(Self { peer, cut })
    }

    /// For a request whose answer has no body. Returns once the connection can take another.
    pub async fn probe(&mut self, request: Request<Body>) -> hyper::Result<()> {
        drop(self.peer.send_request(request).await?);
        self.peer.ready().await
    }

    pub async fn send(mut self, mut request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        let client = request.extensions_mut().remove::<OnUpgrade>();
        let mut answer = self.peer.send_request(request).await?;
        if let Some(client) = client.filter(|_| answer.status() == StatusCode::SWITCHING_PROTOCOLS) {
            let upgrades = futures::future::try_join(client, hyper::upgrade::on(&mut answer));
            let joined = async move {
                if let Ok((client, peer)) = upgrades.await {
                    // Either side may hang up.
                    let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(peer))
                        .await;
                }
            };
            tokio::spawn(select(Box::pin(joined), self.cut).map(drop));
        }
        Ok(answer)
    }
}

/// Takes out the headers that are about the connection that they came on, and keeps any upgrade.
pub(crate) fn for_next_hop(headers: &mut HeaderMap) {
    let words =
        headers.get_all(CONNECTION).iter().flat_map(HeaderValue::to_str).flat_map(|text| text.split(','));
    let named: Vec<HeaderName> = words.flat_map(|word| word.trim().parse()).collect();
    let protocol = headers.get(UPGRADE).filter(|_| named.contains(&UPGRADE)).cloned();
    for name in named.iter().map(HeaderName::as_str).chain(OF_ONE_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed_on(headers: &[(&'static str, &'static str)]) -> Vec<String> {
        let pair = |&(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value));
        let mut headers = headers.iter().map(pair).collect();
        for_next_hop(&mut headers);
        let mut lines: Vec<_> = headers.iter().map(|(name, value)| format!("{name} {value:?}")).collect();
        lines.sort();
        lines
    }

    #[test]
    fn only_an_upgrade_that_the_connection_header_names_crosses_a_hop() {
        let asked =
            [("connection", "keep-alive, Upgrade, x-a"), ("upgrade", "ws"), ("x-a", "1"), ("x-b", "2")];
        assert_eq!(passed_on(&asked), [r#"connection "upgrade""#, r#"upgrade "ws""#, r#"x-b "2""#]);
        assert_eq!(passed_on(&[("connection", "close"), ("upgrade", "ws")]), [""; 0]);
    }
}
