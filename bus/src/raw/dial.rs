//! Opens a socket to NATS and logs in, under the same rules for TLS as the NATS client.

use std::io;
use std::time::Duration;

use async_nats::ServerInfo;
use async_nats::rustls::pki_types::ServerName;
use futures::FutureExt;
use futures::future::select_ok;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::connection::Bus;
use crate::error::BusError;
use crate::url::NodeAddress;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A node that has not answered within this long no longer holds up the try of the next.
const NEXT_NODE_DELAY: Duration = Duration::from_millis(150);
const MAX_INFO_BYTES: u64 = 1 << 20;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

/// NATS has not answered the login yet.
pub(super) async fn dial(bus: &Bus, name: &str) -> Result<Box<dyn Socket>, BusError> {
    let attempts = (0..).zip(bus.url.nodes(&bus.nats.server_info())).map(|(position, node)| {
        async move {
            if position > 0 {
                sleep(NEXT_NODE_DELAY * position).await;
            }
            timeout(CONNECT_TIMEOUT, log_in(bus, node, name)).await?
        }
        .boxed()
    });
    let connected = select_ok(attempts).await;
    Ok(connected.map_err(BusError::while_doing("connect to NATS"))?.0)
}

async fn log_in(bus: &Bus, node: NodeAddress, name: &str) -> io::Result<Box<dyn Socket>> {
    let mut plain = TcpStream::connect((node.host.as_str(), node.port)).await?;
    plain.set_nodelay(true)?;
    // NATS sends nothing more until it is answered, so the reader cannot take too much.
    let mut line = String::new();
    BufReader::new((&mut plain).take(MAX_INFO_BYTES)).read_line(&mut line).await?;
    let info: ServerInfo = serde_json::from_str(line.strip_prefix("INFO ").unwrap_or_default())?;
    let is_secured = info.tls_required || bus.url.asks_for_tls();
    let mut socket: Box<dyn Socket> = if is_secured {
        let connector = bus.url.security().tls_connector().map_err(io::Error::other)?;
        let name = ServerName::try_from(node.certified_as).map_err(io::Error::other)?;
        Box::new(connector.connect(name, plain).await?)
    } else {
        Box::new(plain)
    };
    let mut login = json!({
        "name": name, "lang": "rust", "protocol": 1, "verbose": false, "pedantic": false,
        "tls_required": is_secured, "headers": true, "no_responders": true,
    });
    for (field, secret) in bus.url.credentials() {
        login[field] = secret.into();
    }
    socket.write_all(format!("CONNECT {login}\r\n").as_bytes()).await?;
    Ok(socket)
}
