//! Claims over HTTP. The clients may share their cores with the fleet, so a claim costs them one write, one read and no allocation.
//! The pooled client would cost several times that, and would not keep one connection for each client.

use std::rc::Rc;

use anyhow::{Context, anyhow, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::header::{CONTENT_LENGTH, HOST};
use rustls::pki_types::ServerName;
use sandfleet_events::{Claim, ErrorBody, MAX_MESSAGE_BYTES, Wait};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::round::{Load, Outcome, Round, Tally};
use crate::client::{CONNECT_TIMEOUT, Call, Client};

/// More could overflow the server's backlog.
const CONNECTS_AT_ONCE: usize = 64;
const USUAL_ANSWER_BYTES: usize = 2048;
const MAX_HEADERS: usize = 32;

trait Socket: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

pub async fn run(client: &Client, claim: &Claim, load: Load) -> anyhow::Result<Tally> {
    let request = request_bytes(client, claim).await?;
    let connecting = stream::iter(0..load.clients).map(|_| connect(client));
    let sockets: Vec<_> = connecting.buffer_unordered(CONNECTS_AT_ONCE).try_collect().await?;
    let round = Round::begin(load)?;
    let mut clients = JoinSet::new();
    for socket in sockets {
        clients.spawn_local(keep_claiming(socket, Rc::clone(&request), Rc::clone(&round)));
    }
    round.finish(clients).await
}

async fn connect(client: &Client) -> anyhow::Result<Box<dyn Socket>> {
    let server = client.server();
    let connecting = async {
        let socket = TcpStream::connect(server.to_string()).await?;
        socket.set_nodelay(true)?;
        if !server.is_tls {
            return anyhow::Ok(Box::new(socket) as Box<dyn Socket>);
        }
        let name = ServerName::try_from(server.host.trim_matches(['[', ']']).to_owned())?;
        Ok(Box::new(TlsConnector::from(client.tls()).connect(name, socket).await?))
    };
    let connected = async { timeout(CONNECT_TIMEOUT, connecting).await? }.await;
    connected
        .with_context(|| format!("cannot open another connection to the server at {server}: lower --clients"))
}

async fn request_bytes(client: &Client, claim: &Claim) -> anyhow::Result<Rc<[u8]>> {
    let (mut head, body) =
        client.request(&Call::post("sandboxes", claim).with("wait", [Wait::Placed]))?.into_parts();
    let body = body.collect().await?.to_bytes();
    head.headers.insert(CONTENT_LENGTH, body.len().into());
    let server = client.server();
    head.headers.insert(HOST, server.to_string().parse()?);
    let mut bytes = format!("{} {}{} HTTP/1.1\r\n", head.method, server.base_path, head.uri).into_bytes();
    for (name, value) in &head.headers {
        bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    Ok([&bytes[..], b"\r\n", &body].concat().into())
}

async fn keep_claiming(
    mut socket: Box<dyn Socket>,
    request: Rc<[u8]>,
    round: Rc<Round>,
) -> anyhow::Result<()> {
    let mut answer = Vec::with_capacity(USUAL_ANSWER_BYTES);
    while let Some(sent) = round.turn().await {
        socket.write_all(&request).await.context("the server hung up")?;
        socket.flush().await?;
        answer.clear();
        let outcome = loop {
            ensure!(socket.read_buf(&mut answer).await? > 0, "the server hung up");
            ensure!(answer.len() <= MAX_MESSAGE_BYTES, "an answer is over 1 MiB: check the URL");
            if let Some(outcome) = outcome_of(&answer)? {
                break outcome;
            }
        };
        round.note(sent, outcome)?;
    }
    Ok(())
}

/// None while a part of the answer is missing.
fn outcome_of(answer: &[u8]) -> anyhow::Result<Option<Outcome>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(start) = head.parse(answer).context("an answer is not HTTP")? else {
        return Ok(None);
    };
    let length = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(CONTENT_LENGTH.as_str()));
    let length: usize = length
        .and_then(|header| str::from_utf8(header.value).ok()?.parse().ok())
        .context("an answer has no Content-Length: name a server, and not a proxy")?;
    let Some(body) = answer[start..].get(..length) else { return Ok(None) };
    let status = head.code.unwrap_or_default();
    if status == 201 {
        return Ok(Some(Outcome::Placed));
    }
    Ok(Some(match serde_json::from_slice(body) {
        Ok(ErrorBody { error, .. }) => error.into(),
        Err(_) => Outcome::Failed(anyhow!("a claim was answered with {status}, and not placed")),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(status: u16, body: &str) -> Vec<u8> {
        format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into_bytes()
    }

    #[test]
    fn only_a_whole_201_counts_as_placed() {
        let placed = answer(201, "{}");
        assert!((0..placed.len()).all(|end| outcome_of(&placed[..end]).unwrap().is_none()));
        assert!(matches!(outcome_of(&placed), Ok(Some(Outcome::Placed))));
        assert!(matches!(outcome_of(&answer(202, "{}")), Ok(Some(Outcome::Failed(_)))));
        let busy = answer(429, r#"{"error": {"code": "overloaded", "message": ""}}"#);
        assert!(matches!(outcome_of(&busy), Ok(Some(Outcome::Refused(_)))));
    }
}
