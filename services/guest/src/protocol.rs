//! The guest's `process.Process` service: Connect RPC with JSON, in the shape of E2B's envd.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const SERVICE: &str = "/process.Process/";
pub const STREAM_TYPE: &str = "application/connect+json";
/// On `Start`, the process is killed after this many milliseconds.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";
/// The limit on a request, and on one message of a stream.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// As much input as one `SendInput` should carry.
pub const INPUT_BYTES: usize = 256 << 10;
const LAST_FLAG: u8 = 2;
const PREFIX_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Method {
    Start,
    SendInput,
    CloseStdin,
    SendSignal,
}

impl Method {
    pub fn path(self) -> String {
        format!("{SERVICE}{self:?}")
    }

    pub(crate) fn at(path: &str) -> Option<Self> {
        serde_json::from_value(path.strip_prefix(SERVICE)?.into()).ok()
    }
}

/// Bytes, as base64.
#[derive(Clone, Debug, PartialEq)]
pub struct Blob(pub Vec<u8>);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    pub process: Program,
    /// False means `/dev/null`. Absent means a pipe.
    pub stdin: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Program {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

impl Program {
    pub fn of(command: &[String]) -> Self {
        let mut words = command.iter().cloned();
        Self { cmd: words.next().unwrap_or_default(), args: words.collect(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Selector {
    pub pid: u32,
}

#[derive(Serialize, Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

#[derive(Serialize, Deserialize)]
pub struct Input {
    pub stdin: Blob,
}

#[derive(Serialize, Deserialize)]
pub struct CloseStdin {
    pub process: Selector,
}

#[derive(Serialize, Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    pub signal: Signal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    #[serde(rename = "SIGNAL_SIGHUP")]
    Hangup = 1,
    #[serde(rename = "SIGNAL_SIGINT")]
    Interrupt = 2,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = 9,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate = 15,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ProcessEvent {
    Start { pid: u32 },
    Data(Output),
    End(End),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(Blob),
    Stderr(Blob),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// 128 plus the signal's number if one ended it.
    pub exit_code: i32,
    /// False if a signal ended it.
    pub exited: bool,
    pub status: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RpcError {
    pub code: RpcCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RpcCode {
    InvalidArgument,
    NotFound,
    PermissionDenied,
    FailedPrecondition,
    ResourceExhausted,
    DeadlineExceeded,
    Unimplemented,
    #[serde(other)]
    Unavailable,
}

impl RpcError {
    pub fn new(code: RpcCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// The status that a shell would give for a `Start` that ended so.
    pub fn exit_code(&self) -> Option<i32> {
        match self.code {
            RpcCode::DeadlineExceeded => Some(124),
            RpcCode::PermissionDenied => Some(126),
            RpcCode::NotFound => Some(127),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<ProcessEvent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<RpcError>,
}

pub fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("the protocol's types have string keys").into()
}

/// A flag byte, the length in 4 big-endian bytes, then JSON.
fn envelope(flag: u8, value: &impl Serialize) -> Bytes {
    let json = to_json(value);
    [&[flag][..], &u32::try_from(json.len()).unwrap_or(u32::MAX).to_be_bytes(), &json].concat().into()
}

impl Start {
    pub fn encode(&self) -> Bytes {
        envelope(0, self)
    }

    pub(crate) fn decode(body: &[u8]) -> Result<Self, RpcError> {
        let invalid = |message: String| RpcError::new(RpcCode::InvalidArgument, message);
        if body.starts_with(b"{") {
            return Err(invalid(
                "Start takes an envelope: put a 0 byte and the length, in 4 big-endian bytes, first".into(),
            ));
        }
        let json = take_message(&mut BytesMut::from(body))?
            .ok_or_else(|| invalid("the request is cut short".into()))?;
        serde_json::from_slice(&json).map_err(|error| invalid(error.to_string()))
    }
}

pub(crate) fn event_message(event: ProcessEvent) -> Bytes {
    envelope(0, &Message { event: Some(event), error: None })
}

pub(crate) fn last_message(error: Option<RpcError>) -> Bytes {
    envelope(LAST_FLAG, &Message { event: None, error })
}

fn take_message(buffer: &mut BytesMut) -> Result<Option<BytesMut>, RpcError> {
    let Some(&[_, length @ ..]) = buffer.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(RpcError::new(RpcCode::InvalidArgument, "a message of the stream is over 1 MiB"));
    }
    Ok((buffer.len() >= PREFIX_BYTES + length).then(|| {
        buffer.advance(PREFIX_BYTES);
        buffer.split_to(length)
    }))
}

/// Reads the answer to `Start`.
pub struct Events<B> {
    body: B,
    buffer: BytesMut,
}

impl<B: Body<Data = Bytes> + Unpin> Events<B> {
    pub fn new(body: B) -> Self {
        Self { body, buffer: BytesMut::new() }
    }

    /// Stop at [`ProcessEvent::End`]: a stream that ends before it is an error. Safe to cancel.
    pub async fn next(&mut self) -> Result<ProcessEvent, RpcError> {
        let broken = |message: &str| RpcError::new(RpcCode::Unavailable, message);
        loop {
            if let Some(json) = take_message(&mut self.buffer)? {
                let message: Message =
                    serde_json::from_slice(&json).map_err(|_| broken("the guest's answer cannot be read"))?;
                return message
                    .event
                    .ok_or_else(|| message.error.unwrap_or_else(|| broken("the stream ended early")));
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                _ => return Err(broken("the stream broke before the command ended")),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    fn byte_by_byte(bytes: Vec<u8>) -> Events<impl Body<Data = Bytes> + Unpin> {
        let frames = bytes.into_iter().map(|byte| Ok::<_, ()>(Frame::data(Bytes::from(vec![byte]))));
        Events::new(StreamBody::new(futures::stream::iter(frames)))
    }

    #[tokio::test]
    async fn events_survive_any_split_and_have_envds_shape() {
        let event = ProcessEvent::Data(Output::Stdout(Blob(vec![0xff, 0])));
        let error = RpcError::new(RpcCode::DeadlineExceeded, "too slow");
        let message = event_message(event.clone());
        assert_eq!(&message[..], b"\0\0\0\0\x24{\"event\":{\"data\":{\"stdout\":\"/wA=\"}}}");
        let mut events = byte_by_byte([message, last_message(Some(error.clone()))].concat());
        assert_eq!((events.next().await, events.next().await), (Ok(event), Err(error)));
    }

    #[tokio::test]
    async fn a_huge_length_is_refused_before_anything_is_allocated() {
        assert_eq!(
            byte_by_byte(vec![0, 255, 255, 255, 255]).next().await.unwrap_err().code,
            RpcCode::InvalidArgument
        );
    }
}
