//! A client that can stop in the middle of a request.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::soon;

pub const SNAPSHOT: &str = "operator/snapshot";

/// Sends some of a request, and gives the first of what comes back.
pub async fn exchange(stream: &mut TcpStream, bytes: impl AsRef<[u8]>) -> String {
    stream.write_all(bytes.as_ref()).await.unwrap();
    let mut answer = Vec::with_capacity(4096);
    soon("the server answers", stream.read_buf(&mut answer)).await.unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}
