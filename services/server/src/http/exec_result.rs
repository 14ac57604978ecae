//! The JSON of a large `exec` result, written as the client reads it. Escaping can make it six times its size.

use std::io;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use futures::stream;
use sandfleet_events::ExecResult;
use tokio::sync::mpsc;

use super::answer::{json, typed};
use crate::data_plane::Finished;

const PIECE_BYTES: usize = 8 << 10;

pub(super) fn answer(mut finished: Finished) -> Response {
    let Some(allocation) = finished.allocation.take() else {
        return json(StatusCode::OK, &finished.into_result());
    };
    let (sender, receiver) = mpsc::channel(1);
    // Nothing polls the body of a client that does not read, so only a task can let go of the result.
    tokio::spawn(async move {
        // The whole of it moves here, and with it the call that a stopping server waits for.
        let finished = finished;
        let sending = async {
            for piece in pieces(&finished.result, &finished.stdout, &finished.stderr).map(Some).chain([None])
            {
                if sender.send(piece).await.is_err() {
                    return;
                }
                allocation.note_progress();
            }
        };
        tokio::select! {
            () = sending => {}
            _ = allocation.until_cut() => {}
        }
    });
    let body = stream::try_unfold(receiver, |mut receiver| async move {
        let piece =
            receiver.recv().await.ok_or_else(|| io::Error::other("the answer was not read in time"))?;
        io::Result::Ok(piece.map(|piece: Bytes| (piece, receiver)))
    });
    typed(StatusCode::OK, "application/json", Body::from_stream(body))
}

fn pieces<'a>(
    result: &ExecResult,
    stdout: &'a [u8],
    stderr: &'a [u8],
) -> impl Iterator<Item = Bytes> + use<'a> {
    let ExecResult { exit_code, truncated, timed_out, .. } = *result;
    let text = |text: String| std::iter::once(Bytes::from(text));
    text(format!(r#"{{"exit_code":{exit_code},"stdout":""#))
        .chain(escaped(stdout))
        .chain(text(r#"","stderr":""#.to_owned()))
        .chain(escaped(stderr))
        .chain(text(format!(r#"","truncated":{truncated},"timed_out":{timed_out}}}"#)))
}

/// The inside of a JSON string. No piece ends within a character.
fn escaped(mut rest: &[u8]) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        let is_boundary = |&end: &usize| rest.get(end).is_none_or(|byte| byte & 0xc0 != 0x80);
        let end = (PIECE_BYTES..PIECE_BYTES + 3).find(is_boundary).unwrap_or(PIECE_BYTES + 3);
        let piece = rest.split_off(..end.min(rest.len())).filter(|piece| !piece.is_empty())?;
        let quoted =
            Bytes::from(serde_json::to_vec(&String::from_utf8_lossy(piece)).expect("it is a string"));
        Some(quoted.slice(1..quoted.len() - 1))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_make_the_same_json_as_the_whole() {
        for shift in 0..12 {
            let stdout =
                [&vec![b'"'; shift][..], &b"\xf0\x9f\x98\x80\0\xff\x80\x80\x80\x80\xe2\x82\n".repeat(2000)]
                    .concat();
            let mut result = ExecResult::default();
            result.exit_code = 3;
            result.truncated = true;
            let written = pieces(&result, &stdout, b"").collect::<Vec<_>>().concat();
            result.stdout = String::from_utf8_lossy(&stdout).into_owned();
            assert!(written == serde_json::to_vec(&result).unwrap(), "at {shift}");
        }
    }
}
