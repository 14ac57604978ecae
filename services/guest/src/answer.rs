//! The shapes of the guest's answers.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, LocalBoxStream, Stream, StreamExt, TryStreamExt};
use http_body_util::{Either, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use sandfleet_guest_protocol::{HttpError, RpcError, STREAM_TYPE, last_message, to_json};
use serde::Serialize;

pub(crate) type Body = Either<Full<Bytes>, StreamBody<LocalBoxStream<'static, io::Result<Frame<Bytes>>>>>;
pub(crate) type Answer = Response<Body>;

pub(crate) const JSON_TYPE: &str = "application/json";

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Either::Left(Full::new(bytes.into()))
}

/// An error breaks the connection, so that a part cannot pass for the whole.
pub(crate) fn streamed(parts: impl Stream<Item = io::Result<Bytes>> + 'static) -> Body {
    Either::Right(StreamBody::new(parts.map_ok(Frame::data).boxed_local()))
}

pub(crate) fn typed(content_type: &'static str, body: Body) -> Answer {
    let mut answer = Response::new(body);
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    answer
}

pub(crate) fn with_status(status: StatusCode, mut answer: Answer) -> Answer {
    *answer.status_mut() = status;
    answer
}

pub(crate) fn empty(status: StatusCode) -> Answer {
    with_status(status, Response::new(whole(Bytes::new())))
}

pub(crate) fn json(value: &impl Serialize) -> Answer {
    typed(JSON_TYPE, whole(to_json(value)))
}

/// Clients of a stream read a refusal's message only from its last envelope.
pub(crate) fn rpc_refusal(error: RpcError, is_stream: bool) -> Answer {
    match is_stream {
        true => typed(STREAM_TYPE, whole(last_message(Some(error)))),
        false => with_status(error.code.status(), json(&error)),
    }
}

pub(crate) fn http_refusal(error: RpcError) -> Answer {
    let status = error.code.status();
    with_status(status, json(&HttpError { code: status.as_u16(), message: error.message }))
}

/// Sends `messages` up to the first error or to `deadline`, and `keepalive` after each `idle` without one.
pub(crate) fn rpc_stream(
    messages: impl Stream<Item = Result<Bytes, RpcError>> + 'static,
    deadline: impl Future<Output = RpcError> + 'static,
    idle: Duration,
    keepalive: Bytes,
) -> Answer {
    let open = (Box::pin(messages), Box::pin(deadline), keepalive);
    let parts = stream::unfold(Some(open), move |open| async move {
        let (mut messages, mut deadline, keepalive) = open?;
        let next = tokio::select! {
            biased;
            error = &mut deadline => Some(Err(error)),
            next = messages.next() => next,
            () = tokio::time::sleep(idle) => Some(Ok(keepalive.clone())),
        };
        Some(match next {
            Some(Ok(message)) => (Ok(message), Some((messages, deadline, keepalive))),
            last => (Ok(last_message(last.and_then(Result::err))), None),
        })
    });
    typed(STREAM_TYPE, streamed(parts))
}
