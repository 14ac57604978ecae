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
use sandfleet_guest_protocol::{PORT_UPGRADE, RpcCode, RpcError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::answer::{Answer, empty};
use crate::descriptor::Descriptor;
use crate::request::{Request, header};

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// On loopback only a listener with a full backlog makes a client wait.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A read that fills its buffer gets a larger one next, so an idle connection holds little.
const FIRST_READ_BYTES: usize = 2 << 10;
const LONGEST_READ_BYTES: usize = 64 << 10;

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
        if let Ok(Ok(stream)) = timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port))).await {
            return Ok(stream);
        }
    }
    // E2B's SDKs look for the first four words.
    let message = format!("port is not open: nothing in the sandbox accepts connections on localhost:{port}");
    Err(RpcError::new(RpcCode::Unavailable, message))
}

async fn splice(upgrade: OnUpgrade, inside: TcpStream) -> io::Result<()> {
    let outside = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
    let (mut from_outside, mut to_outside) = tokio::io::split(outside);
    let inside = Descriptor::new(inside.into_std()?)?;
    // A server may answer and close before it has read everything, and its answer must still get out.
    let inward = async {
        let mut bytes = Vec::with_capacity(FIRST_READ_BYTES);
        while let Ok(length @ 1..) = from_outside.read_buf(&mut bytes).await
            && inside.write_all(&bytes).await.is_ok()
        {
            bytes.clear();
            bytes.reserve_exact((2 * length).min(LONGEST_READ_BYTES));
        }
        let _ = shutdown(&inside, Shutdown::Write);
        Ok(())
    };
    let outward = async {
        while let Some(bytes) = inside.read().await {
            to_outside.write_all(&bytes).await?;
        }
        to_outside.shutdown().await
    };
    tokio::try_join!(inward, outward).map(drop)
}
