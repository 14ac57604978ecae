//! Joins a connection to a port on the sandbox's loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustix::net::{Shutdown, shutdown};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::answer::{Answer, empty};
use crate::descriptor::Descriptor;
use crate::protocol::{PORT_UPGRADE, RpcCode, RpcError};
use crate::request::{Request, header};

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// On loopback only a listener with a full backlog makes a client wait.
const CONNECT_PATIENCE: Duration = Duration::from_secs(4);

pub(crate) async fn connect(port: &str, request: Request) -> Result<Answer, RpcError> {
    let port: NonZeroU16 =
        port.parse().map_err(|_| RpcError::invalid(format!("a port is from 1 to 65535, not {port:?}")))?;
    if !header(request.headers(), UPGRADE).eq_ignore_ascii_case(PORT_UPGRADE) {
        return Err(RpcError::invalid(format!("ask for a port with `Upgrade: {PORT_UPGRADE}`")));
    }
    let inside = reach(port.get()).await?;
    let _ = inside.set_nodelay(true);
    tokio::task::spawn_local(splice(hyper::upgrade::on(request), inside));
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

/// Tokio's own reads stop at a short one. Under gVisor they then miss an end that came with it.
async fn splice(upgrade: OnUpgrade, inside: TcpStream) -> io::Result<()> {
    let upgraded = upgrade.await.map_err(io::Error::other)?;
    let parts = upgraded.downcast::<TokioIo<UnixStream>>().map_err(|_| io::ErrorKind::Unsupported)?;
    let outside = Descriptor::new(parts.io.into_inner().into_std()?)?;
    let inside = Descriptor::new(inside.into_std()?)?;
    // A server may answer and close before it has read everything, and its answer must still get out.
    let inward = async { pass_on(&parts.read_buf, &outside, &inside).await.or(Ok(())) };
    tokio::try_join!(inward, pass_on(&[], &inside, &outside)).map(drop)
}

async fn pass_on(read_already: &[u8], from: &Descriptor, to: &Descriptor) -> io::Result<()> {
    to.write_all(read_already).await?;
    while let Some(bytes) = from.read().await {
        to.write_all(&bytes).await?;
    }
    Ok(shutdown(to, Shutdown::Write)?)
}
