//! The `process.Process` service.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::envelope::envelope;

const SERVICE: &str = "/process.Process/";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Method {
    Start,
    Connect,
    List,
    SendInput,
    StreamInput,
    CloseStdin,
    Update,
    SendSignal,
}

impl Method {
    pub fn path(self) -> String {
        format!("{SERVICE}{self:?}")
    }

    pub fn at(path: &str) -> Option<Self> {
        serde_json::from_value(path.strip_prefix(SERVICE)?.into()).ok()
    }

    /// Whether the request and the answer come in [envelopes](envelope).
    pub fn is_stream(self) -> bool {
        matches!(self, Self::Start | Self::Connect | Self::StreamInput)
    }
}

/// Bytes, as base64.
#[derive(Clone, Debug, Default, PartialEq)]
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

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    pub process: Program,
    /// With one, the process leads a session on a new terminal, and `stdin` does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
    /// A name to select the process by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// False means `/dev/null`. Absent means a pipe.
    pub stdin: Option<bool>,
    /// The same id again starts nothing, and gives the first command's stream from its beginning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader: Option<Reader>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<Capture>,
}

/// A client that connects again if its stream breaks. Until then the command waits rather than lose output.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reader {
    pub id: String,
    /// Output then stays until [`Update`] acknowledges it, however much the way to the reader can hold and lose.
    #[serde(default)]
    pub acknowledges: bool,
}

/// As for `exec`: the guest keeps the start of each output, and sends it once the command has ended.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Capture {
    /// All of the command's input.
    pub stdin: Blob,
    /// For each output, up to [`CAPTURED_BYTES`](crate::CAPTURED_BYTES). One byte more is kept, to show that there was more.
    pub most_bytes: usize,
}

impl Start {
    pub fn encode(&self) -> Bytes {
        envelope(self)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Program {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

impl Program {
    pub fn of(command: &[String]) -> Self {
        let mut words = command.iter().cloned();
        Self { cmd: words.next().unwrap_or_default(), args: words.collect(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
    Id(String),
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pid(pid) => write!(formatter, "pid {pid}"),
            Self::Tag(tag) => write!(formatter, "tag {tag:?}"),
            Self::Id(id) => write!(formatter, "id {id:?}"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Connect {
    pub process: Selector,
    /// How many bytes of output to pass over, of all outputs together. With one, the command may have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader: Option<Reader>,
}

/// The answer to `List`.
#[derive(Serialize, Deserialize)]
pub struct ProcessList {
    pub processes: Vec<ProcessInfo>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    pub config: Program,
}

#[derive(Serialize, Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
    /// Where this piece lies in all of the input. What the command has had already is passed over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(Blob),
    Pty(Blob),
}

/// One message of the request. The first is `Start`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

#[derive(Serialize, Deserialize)]
pub struct CloseStdin {
    pub process: Selector,
}

#[derive(Serialize, Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub acknowledge: Option<Acknowledgement>,
    /// The id of a [`Reader`] that will not return.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detach: Option<String>,
}

impl Update {
    /// An update that changes nothing yet.
    pub fn of(process: Selector) -> Self {
        Self { process, pty: None, acknowledge: None, detach: None }
    }
}

/// The [`Reader`] of this id has all output before `offset`.
#[derive(Serialize, Deserialize)]
pub struct Acknowledgement {
    pub reader: String,
    pub offset: u64,
}

/// A request that does its work once, however often it is sent.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WithCallId<T> {
    #[serde(flatten)]
    pub request: T,
    pub call_id: String,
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
    Keepalive {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(Blob),
    Stderr(Blob),
    Pty(Blob),
}

impl Output {
    pub fn bytes(&self) -> &[u8] {
        let (Self::Stdout(blob) | Self::Stderr(blob) | Self::Pty(blob)) = self;
        &blob.0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// 128 plus the signal's number if one ended it.
    pub exit_code: i32,
    /// False if a signal ended it.
    pub exited: bool,
    pub status: String,
    /// The status again, unless the exit code is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
