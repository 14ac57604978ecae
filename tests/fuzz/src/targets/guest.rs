//! Connect's framing, both ways. A guest runs beside the user's code, so its answers are outside input too.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{FutureExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use sandfleet_guest_protocol::filesystem::WatchEvent;
use sandfleet_guest_protocol::{
    MAX_REQUEST_BYTES, Messages, ProcessEvent, RpcError, Start, StreamInput, envelope, last_message,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::bounded;

#[derive(Serialize, Deserialize)]
struct EventMessage {
    event: ProcessEvent,
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let streams = [
        vec![
            json!({"process": {"cmd": "ls", "args": ["-l"], "envs": {"A": "b"}}, "pty": {"size": {"cols": 80}}}),
        ],
        vec![json!({"start": {"process": {"pid": 7}}}), json!({"data": {"input": {"stdin": "/wA="}}})],
        vec![json!({"event": {"data": {"stdout": "/wA="}}}), json!({"event": {"end": {"exitCode": 1}}})],
        vec![json!({"start": {}}), json!({"keepalive": {}})],
    ];
    streams
        .map(|messages| messages.iter().map(envelope).chain([last_message(None)]).flatten().collect())
        .into()
}

/// Each message as it would be written, and how the stream ends.
fn read<T: Serialize + DeserializeOwned>(bytes: &[u8], piece_bytes: usize) -> (Vec<u8>, Option<RpcError>) {
    let pieces = bytes
        .chunks(piece_bytes)
        .map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(piece))));
    let (mut messages, mut written) =
        (Messages::new(StreamBody::new(stream::iter(pieces)), MAX_REQUEST_BYTES), Vec::new());
    loop {
        match bounded(bytes, || messages.next::<T>().now_or_never()).expect("every piece is there") {
            Ok(Some(message)) => written.extend(envelope(&message)),
            end => return (written, end.err()),
        }
    }
}

fn reads<T: Serialize + DeserializeOwned>(input: &[u8]) -> bool {
    let (written, error) = read::<T>(input, usize::MAX);
    assert_eq!(read::<T>(input, 1 + input.len() % 13), (written.clone(), error.clone()));
    assert_eq!(read::<T>(&written, usize::MAX), (written, None));
    error.is_none()
}

pub(super) fn run(input: &[u8]) -> bool {
    reads::<Start>(input)
        | reads::<StreamInput>(input)
        | reads::<EventMessage>(input)
        | reads::<WatchEvent>(input)
}
