//! Joins a connection to a port on the sandbox's loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::answer::{Answer, empty};
use crate::protocol::{PORT_UPGRADE, RpcCode, RpcError};
use crate::request::{Request, header};

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// On loopback only a listener with a full backlog makes a client wait.
const CONNECT_PATIENCE: Duration = Duration::from_secs(4);
const BUFFER_BYTES: usize = 32 << 10;

pub(crate) async fn connect(port: &str, request: Request) -> Result<Answer, RpcError> {
    let port: NonZeroU16 =
        port.parse().map_err(|_| RpcError::invalid(format!("a port is from 1 to 65535, not {port:?}")))?;
    if !header(request.headers(), UPGRADE).eq_ignore_ascii_case(PORT_UPGRADE) {
        return Err(RpcError::invalid(format!("ask for a port with `Upgrade: {PORT_UPGRADE}`")));
    }
    let mut inside = reach(port.get()).await?;
    let _ = inside.set_nodelay(true);
    tokio::task::spawn_local(async move {
        if let Ok(outside) = hyper::upgrade::on(request).await {
            let mut outside = TokioIo::new(outside);
            let _ =
                copy_bidirectional_with_sizes(&mut outside, &mut inside, BUFFER_BYTES, BUFFER_BYTES).await;
        }
    });
    let mut answer = empty(StatusCode::SWITCHING_PROTOCOLS);
    answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    answer.headers_mut().insert(UPGRADE, HeaderValue::from_static(PORT_UPGRADE));
    Ok(answer)
}

async fn reach(port: u16) -> Result<TcpStream, RpcError> {
    for address in LOOPBACKS {
        if let Ok(Ok(stream)) = timeout(CONNECT_PATIENCE, TcpStream::connect((address, port))).await {
            return Ok(stream);
        }
    }
    // E2B's SDKs look for the first four words.
    let message = format!("port is not open: nothing in the sandbox accepts connections on localhost:{port}");
    Err(RpcError::new(RpcCode::Unavailable, message))
}
