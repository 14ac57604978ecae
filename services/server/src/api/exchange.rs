//! One HTTP request over a stream of its own, which may go on as another protocol.

use axum::body::Body;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderName, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

const OF_ONE_HOP: [&str; 7] =
    ["connection", "expect", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// If a client's request is answered with 101, its connection is joined to `io` once it has had that answer.
pub(crate) async fn exchange(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut request: Request<Body>,
) -> hyper::Result<Response<Incoming>> {
    let client = request.extensions_mut().remove::<OnUpgrade>();
    let (mut peer, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection.with_upgrades());
    let mut answer = peer.send_request(request).await?;
    if let Some(client) = client.filter(|_| answer.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let upgrades = futures::future::try_join(client, hyper::upgrade::on(&mut answer));
        tokio::spawn(async move {
            if let Ok((client, peer)) = upgrades.await {
                // Either side may hang up.
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(peer)).await;
            }
        });
    }
    Ok(answer)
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
