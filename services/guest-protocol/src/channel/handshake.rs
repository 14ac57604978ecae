//! How a session begins. The agent says [`HELLO`] and a nonce, and the guest answers [`WELCOME`], that nonce and its
//! own. Each end passes over whatever comes first.
//!
//! What is passed over may be a user's bytes from a frame that was cut. They cannot pose as a session, because its
//! checksums start from both nonces.

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::frame::{Codec, MAX_FRAME_BYTES};
use super::input::{Break, Input};

/// The last byte is the version of the channel.
pub(super) const HELLO: &[u8] = b"sandfleet agent\x01";
const WELCOME: &[u8] = b"sandfleet guest\x01";
/// Completes any frame that the peer is still waiting for, and is no frame itself.
static PADDING: [u8; MAX_FRAME_BYTES] = [0; _];

pub(super) type Nonce = [u8; 8];

pub(super) struct Codecs {
    pub sending: Codec,
    pub receiving: Codec,
}

impl Codecs {
    fn new(own: Nonce, peer: Nonce) -> Self {
        Self { sending: Codec::new(&[own, peer].concat()), receiving: Codec::new(&[peer, own].concat()) }
    }
}

pub(super) async fn send(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<(), Break> {
    writer.write_all(bytes).await.map_err(|_| Break::Closed)?;
    writer.flush().await.map_err(|_| Break::Closed)
}

/// Makes the peer leave the session that it is in, if any.
pub(super) async fn end_session(writer: &mut (impl AsyncWrite + Unpin)) -> Result<(), Break> {
    send(writer, &PADDING).await
}

/// The agent's half. Only a transport that has carried nothing yet is `is_unused`.
pub(super) async fn greet(
    input: &mut Input,
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    is_unused: bool,
) -> Result<Codecs, Break> {
    let own: Nonce = rand::random();
    let greeting = async {
        if !is_unused {
            end_session(writer).await?;
        }
        send(writer, &[HELLO, &own[..]].concat()).await
    };
    let welcome = [WELCOME, &own[..]].concat();
    let ((), peer) = tokio::try_join!(greeting, nonce_after(&welcome, input, reader))?;
    Ok(Codecs::new(own, peer))
}

/// The guest's half, once it has found [`HELLO`].
pub(super) async fn welcome(peer: Nonce, writer: &mut (impl AsyncWrite + Unpin)) -> Result<Codecs, Break> {
    let own: Nonce = rand::random();
    send(writer, &[WELCOME, &peer[..], &own[..]].concat()).await?;
    Ok(Codecs::new(own, peer))
}

/// Reads up to the next `marker`, and gives the nonce that follows it. Safe to cancel.
pub(super) async fn nonce_after(
    marker: &[u8],
    input: &mut Input,
    reader: &mut (impl AsyncRead + Unpin),
) -> Result<Nonce, Break> {
    loop {
        let unread = input.unread();
        let found = unread.windows(marker.len()).position(|part| part == marker);
        input.consume(found.unwrap_or(unread.len().saturating_sub(marker.len() - 1)));
        if let Some(&nonce) = input.unread().strip_prefix(marker).and_then(<[u8]>::first_chunk) {
            input.consume(marker.len() + size_of::<Nonce>());
            return Ok(nonce);
        }
        input.fill(reader).await?;
    }
}
