//! Connect's framing of streams: a flag byte, the length in 4 big-endian bytes, then JSON.

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{RpcCode, RpcError};

const COMPRESSED_FLAG: u8 = 1;
pub const LAST_FLAG: u8 = 2;
pub const PREFIX_BYTES: usize = 5;

#[derive(Serialize, Deserialize)]
struct LastMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<RpcError>,
}

pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("the protocol's types have string keys").into()
}

fn flagged(flag: u8, value: &impl Serialize) -> Bytes {
    let json = to_json(value);
    [&[flag][..], &u32::try_from(json.len()).unwrap_or(u32::MAX).to_be_bytes(), &json].concat().into()
}

/// One message of a stream, in either direction.
pub fn envelope(value: &impl Serialize) -> Bytes {
    flagged(0, value)
}

pub fn last_message(error: Option<RpcError>) -> Bytes {
    flagged(LAST_FLAG, &LastMessage { error })
}

pub(crate) fn broken(message: &str) -> RpcError {
    RpcError::new(RpcCode::Unavailable, message)
}

/// Reads a stream.
pub struct Messages<B> {
    body: B,
    buffer: BytesMut,
    most_bytes: usize,
}

impl<B: Body<Data = Bytes> + Unpin> Messages<B> {
    /// A message over `most_bytes` is an error.
    pub fn new(body: B, most_bytes: usize) -> Self {
        Self { body, buffer: BytesMut::new(), most_bytes }
    }

    /// None at the end. An error that the stream ends with is returned as one. Safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, RpcError> {
        let Some(envelope) = self.next_envelope().await? else { return Ok(None) };
        let json = &envelope[PREFIX_BYTES..];
        if envelope[0] == LAST_FLAG {
            let last: LastMessage = serde_json::from_slice(json).map_err(RpcError::invalid)?;
            return last.error.map_or(Ok(None), Err);
        }
        serde_json::from_slice(json).map(Some).map_err(RpcError::invalid)
    }

    /// A whole message with its prefix, the last one too. None at the end of the body. Safe to cancel.
    pub async fn next_envelope(&mut self) -> Result<Option<Bytes>, RpcError> {
        loop {
            if let Some(envelope) = self.take()? {
                return Ok(Some(envelope));
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(RpcError::invalid("a message of the stream is cut short")),
                Some(Err(_)) => return Err(broken("the stream broke before its end")),
            }
        }
    }

    fn take(&mut self) -> Result<Option<Bytes>, RpcError> {
        if self.buffer.starts_with(b"{") {
            return Err(RpcError::invalid(
                "a stream takes envelopes: put a 0 byte and the length, in 4 big-endian bytes, first",
            ));
        }
        let Some(&[flag, length @ ..]) = self.buffer.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
        if flag & COMPRESSED_FLAG != 0 {
            return Err(RpcError::invalid("a message of the stream is compressed: send plain JSON"));
        }
        let length = u32::from_be_bytes(length) as usize;
        if length > self.most_bytes {
            let most = self.most_bytes >> 20;
            return Err(RpcError::invalid(format!("a message of the stream is over {most} MiB")));
        }
        let end = PREFIX_BYTES + length;
        if self.buffer.len() == end {
            // An idle stream then holds no buffer.
            return Ok(Some(std::mem::take(&mut self.buffer).freeze()));
        }
        Ok((self.buffer.len() > end).then(|| self.buffer.split_to(end).freeze()))
    }
}
