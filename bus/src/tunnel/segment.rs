//! One message of a tunnel: a byte for its kind, then its fields. Numbers are 8 bytes, big-endian.

use bytes::{Buf, Bytes};

const MAX_REASON_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TunnelError {
    #[error("its agent is not connected, or runs no commands")]
    NoAgent,
    #[error("{0}")]
    Broken(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Open(Bytes),
    Data {
        offset: u64,
        bytes: Bytes,
    },
    /// Grants credit, shows that the peer lives, and reveals a lost last segment.
    Progress {
        sent: u64,
        consumed: u64,
        /// The offset up to which the peer may send. Release 0.1.0 has none, and always grants the widest window.
        limit: Option<u64>,
    },
    End {
        offset: u64,
        /// The source failed here, so more may have been meant to come. Release 0.1.0 ignores this.
        is_cut_short: bool,
    },
    Reset(String),
}

impl Segment {
    pub fn encode(&self) -> Bytes {
        let parts: &[&[u8]] = match self {
            Self::Open(request) => &[b"O", request],
            Self::Data { offset, bytes } => &[b"D", &offset.to_be_bytes(), bytes],
            Self::Progress { sent, consumed, limit: None } => {
                &[b"P", &sent.to_be_bytes(), &consumed.to_be_bytes()]
            }
            Self::Progress { sent, consumed, limit: Some(limit) } => {
                &[b"P", &sent.to_be_bytes(), &consumed.to_be_bytes(), &limit.to_be_bytes()]
            }
            Self::End { offset, is_cut_short } => &[b"E", &offset.to_be_bytes(), &[u8::from(*is_cut_short)]],
            Self::Reset(why) => &[b"R", why.as_bytes()],
        };
        parts.concat().into()
    }

    pub fn decode(message: Bytes) -> Result<Self, TunnelError> {
        Self::read(message).ok_or_else(|| TunnelError::Broken("a malformed segment arrived".into()))
    }

    fn read(mut rest: Bytes) -> Option<Self> {
        Some(match rest.try_get_u8().ok()? {
            b'O' => Self::Open(rest),
            b'D' => Self::Data { offset: rest.try_get_u64().ok()?, bytes: rest },
            b'P' => Self::Progress {
                sent: rest.try_get_u64().ok()?,
                consumed: rest.try_get_u64().ok()?,
                limit: rest.try_get_u64().ok(),
            },
            b'E' => Self::End { offset: rest.try_get_u64().ok()?, is_cut_short: rest.first() == Some(&1) },
            b'R' => {
                rest.truncate(MAX_REASON_BYTES);
                // A byte that is not UTF-8 becomes three.
                let why = String::from_utf8_lossy(&rest);
                Self::Reset(why[..why.floor_char_boundary(MAX_REASON_BYTES)].to_owned())
            }
            _ => return None,
        })
    }
}
