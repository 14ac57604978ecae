//! `sandfleet sandbox forward`

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper_util::rt::TokioIo;
use sandfleet_events::{Sandbox, SandboxId};
use sandfleet_guest_protocol::PORT_UPGRADE;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::accepting::accept;
use crate::arguments::Global;
use crate::client::{Call, Client, accepted, is_passing};
use crate::ending::describe_end;
use crate::output;
use crate::signals::Signals;

/// For each port.
const MAX_CONNECTIONS: usize = 128;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    id: SandboxId,
    /// Such as 8000, or 9000:8000 to listen on 9000. A local port of 0 picks a free one
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: Vec<(u16, NonZeroU16)>,
    /// Where to listen. Whoever can connect there needs no token
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
}

fn ports(text: &str) -> Result<(u16, NonZeroU16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let local = if local.is_empty() { Some(0) } else { local.parse().ok() };
    local.zip(remote.parse().ok()).ok_or("write a port from 1 to 65535, or LOCAL:PORT")
}

pub async fn run(
    global: &Global,
    client: &Client,
    Options { id, ports, address }: Options,
) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    refuse_if_over(client, &id).await?;
    for (local, port) in ports {
        let wanted = SocketAddr::new(address, local);
        let listener = TcpListener::bind(wanted).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {wanted}: choose another, as in 0:{port}"))?;
        let address = listener.local_addr()?;
        match global.json {
            true => output::json(&json!({"address": address, "port": port})),
            false => output::line(format_args!("{address} leads to port {port} of sandbox {id}")),
        }?;
        let client = client.clone();
        let call = Call::get(format_args!("sandboxes/{id}/ports/{port}"));
        tokio::spawn(accept(listener, MAX_CONNECTIONS, move |socket| {
            serve(socket, client.clone(), call.clone())
        }));
    }
    loop {
        let polling = async {
            tokio::time::sleep(POLL_INTERVAL).await;
            refuse_if_over(client, &id).await
        };
        tokio::select! {
            _ = signals.next() => return Ok(()),
            outcome = polling => match outcome {
                Err(error) if error.is::<Over>() || !is_passing(&error) => return Err(error),
                _ => {}
            },
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("sandbox {0} {1}")]
struct Over(SandboxId, String);

async fn refuse_if_over(client: &Client, id: &SandboxId) -> anyhow::Result<()> {
    let sandbox: Sandbox = client.call(&Call::get(format_args!("sandboxes/{id}"))).await?;
    describe_end(&sandbox).map_or(Ok(()), |end| Err(Over(sandbox.id, end).into()))
}

async fn serve(socket: TcpStream, client: Client, call: Call) {
    if let Err(error) = join(socket, &client, &call).await {
        output::note(format_args!("{error:#}"));
    }
}

async fn join(mut socket: TcpStream, client: &Client, call: &Call) -> anyhow::Result<()> {
    let answer = client.send(call, |mut request| {
        let headers = [(CONNECTION, "upgrade"), (UPGRADE, PORT_UPGRADE)];
        request.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        request
    });
    let answer = answer.await?;
    if answer.status() != StatusCode::SWITCHING_PROTOCOLS {
        drop(accepted(answer).await?);
        bail!("the connection was not upgraded: let any proxy on the way pass `Upgrade: tcp`");
    }
    socket.set_nodelay(true)?;
    // Either side may hang up.
    let _ = tokio::io::copy_bidirectional(&mut socket, &mut TokioIo::new(hyper::upgrade::on(answer).await?))
        .await;
    Ok(())
}
