//! A guest's stream of messages, which ends in an error of its own if the sandbox stops under it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use sandfleet_actors::SandboxRecord;
use sandfleet_events::{SandboxState, Uid};
use sandfleet_guest::protocol::{
    LAST_FLAG, MAX_MESSAGE_BYTES, PREFIX_BYTES, RpcCode, RpcError, last_message,
};
use tokio::time::timeout;

use crate::api::{Api, END_PATIENCE};

/// No lease is longer.
const LONGEST_WAIT: Duration = Duration::from_hours(365 * 24);

/// The SDKs go by the words "was not found" and "sandbox was killed or reached its end of life".
pub(super) fn why_not_running(uid: Uid, sandbox: Option<&SandboxRecord>) -> String {
    let why = match sandbox.map(|sandbox| (sandbox.state(), sandbox.ending())) {
        Some((_, Some(ending))) => {
            let more = ending.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
            format!("the sandbox was killed or reached its end of life ({}{more})", ending.reason)
        }
        Some((SandboxState::Paused, _)) => "it is paused, so connect to it first".to_owned(),
        Some((state, None)) => format!("it is {state}"),
        None => "it is paused or unknown, or the sandbox was killed or reached its end of life".to_owned(),
    };
    format!("sandbox {uid} was not found running: {why}")
}

/// Gives the reason. A frozen guest or a dead worker closes nothing, so only the log can tell.
pub(super) async fn until_it_stops(api: Arc<Api>, sandbox: Arc<SandboxRecord>) -> String {
    let has_stopped = |latest: &SandboxRecord| latest.state() != SandboxState::Running;
    let latest = api.view.wait_for(&sandbox.receipt(false), LONGEST_WAIT, has_stopped).await;
    why_not_running(sandbox.uid, latest.as_deref().ok())
}

#[derive(Debug, PartialEq)]
enum Piece {
    Messages(Bytes),
    /// They include the one that ends the stream.
    Last(Bytes),
}

fn failing_with(message: String) -> Piece {
    Piece::Last(last_message(Some(RpcError::new(RpcCode::Unavailable, message))))
}

/// Takes the whole messages off the front.
fn take_whole(buffer: &mut BytesMut) -> Option<Piece> {
    let mut end = 0;
    while let Some(&[flag, length @ ..]) = buffer[end..].first_chunk::<PREFIX_BYTES>() {
        let length = u32::from_be_bytes(length) as usize;
        if end == 0 && length > MAX_MESSAGE_BYTES {
            return Some(failing_with("the sandbox's guest sent a message of over 1 MiB".to_owned()));
        }
        if buffer.len() - end < PREFIX_BYTES + length {
            break;
        }
        end += PREFIX_BYTES + length;
        if flag & LAST_FLAG != 0 {
            return Some(Piece::Last(buffer.split_to(end).freeze()));
        }
    }
    (end > 0).then(|| Piece::Messages(buffer.split_to(end).freeze()))
}

struct Relay {
    body: Incoming,
    buffer: BytesMut,
    stopped: BoxFuture<'static, String>,
}

impl Relay {
    async fn next(&mut self) -> Piece {
        loop {
            if let Some(piece) = take_whole(&mut self.buffer) {
                return piece;
            }
            let frame = tokio::select! {
                biased;
                frame = self.body.frame() => frame,
                why = &mut self.stopped => return failing_with(why),
            };
            let Some(Ok(frame)) = frame else {
                let why = timeout(END_PATIENCE, &mut self.stopped).await;
                return failing_with(
                    why.unwrap_or_else(|_| "the connection to the sandbox broke: connect again".to_owned()),
                );
            };
            self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        }
    }
}

/// It reads on only as the caller does, and holds back at most one message.
pub(super) fn whole_messages(api: Arc<Api>, sandbox: Arc<SandboxRecord>, body: Incoming) -> Body {
    let relay = Relay { body, buffer: BytesMut::new(), stopped: until_it_stops(api, sandbox).boxed() };
    Body::from_stream(futures::stream::unfold(Some(relay), |relay| async {
        let mut relay = relay?;
        Some(match relay.next().await {
            Piece::Messages(bytes) => (Ok::<_, Infallible>(bytes), Some(relay)),
            Piece::Last(bytes) => (Ok(bytes), None),
        })
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_messages_are_passed_on_and_nothing_after_the_last() {
        let mut buffer = BytesMut::from(&b"\0\0\0\0\x01a\0\0\0\0\x01b\x02\0\0\0\x02{"[..]);
        assert_eq!(take_whole(&mut buffer), Some(Piece::Messages(Bytes::from("\0\0\0\0\x01a\0\0\0\0\x01b"))));
        assert_eq!(take_whole(&mut buffer), None);
        buffer.extend_from_slice(b"}more");
        assert_eq!(take_whole(&mut buffer), Some(Piece::Last(Bytes::from("\x02\0\0\0\x02{}"))));
    }

    #[test]
    fn a_huge_length_ends_the_stream_before_it_is_waited_for() {
        let Some(Piece::Last(last)) = take_whole(&mut BytesMut::from(&[0, 255, 255, 255, 255][..])) else {
            panic!("the stream goes on")
        };
        assert!(last[PREFIX_BYTES..].starts_with(br#"{"error":{"code":"unavailable""#));
    }
}
