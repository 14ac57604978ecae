//! What the far end of a tunnel sends. An input is segments, each after a byte for its length.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use sandfleet_bus::internal::{Peer, Segment, TunnelError, pump};

use crate::actors::paused_runtime;
use crate::bounded;

struct Deaf;

impl Peer for Deaf {
    async fn send(&self, _: Segment) -> Result<(), TunnelError> {
        Ok(())
    }
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let data = |offset, text: &'static str| Segment::Data { offset, bytes: text.into() };
    let end = |offset| Segment::End { offset, is_cut_short: false };
    let (open, progress) =
        (Segment::Open("request".into()), Segment::Progress { sent: 2, consumed: 1, limit: Some(9) });
    let talks = [
        vec![open, data(0, "ab"), data(0, "ab"), progress, data(2, "cde"), end(5)],
        vec![end(0), Segment::Reset("why".into())],
    ];
    let with_length = |segment: &Segment| [&[segment.encode().len() as u8][..], &segment.encode()].concat();
    talks.map(|talk| talk.iter().flat_map(with_length).collect()).into()
}

fn decode(message: &[u8]) -> Result<Segment, TunnelError> {
    let segment = bounded(message, || Segment::decode(Bytes::copy_from_slice(message)))?;
    assert_eq!(Segment::decode(segment.encode()).as_ref(), Ok(&segment));
    Ok(segment)
}

/// The pump ends, delivers only what was sent for each offset, and succeeds only if it has it all.
pub(super) fn run(input: &[u8]) -> bool {
    // One segment can be longer than a byte can say.
    let _ = decode(input);
    let (mut rest, mut segments) = (input, Vec::new());
    while let Some(message) = rest.split_off_first().and_then(|&length| rest.split_off(..usize::from(length)))
    {
        segments.push(decode(message));
    }
    let (runtime, mut delivered) = (paused_runtime(), Vec::new());
    let inbound = stream::iter(segments.clone()).chain(stream::pending());
    let pumping = pump(tokio::io::join(&b"answer"[..], &mut delivered), inbound, &Deaf);
    let bounded_in_time = async { tokio::time::timeout(Duration::from_mins(1), pumping).await };
    let outcome = bounded(input, || runtime.block_on(bounded_in_time)).expect("the pump ends");

    let (mut sent, mut has_ended) = (Vec::new(), false);
    for segment in segments.into_iter().flatten() {
        match segment {
            Segment::Data { offset, bytes } if offset == sent.len() as u64 => sent.extend(bytes),
            Segment::End { offset, is_cut_short } => {
                has_ended |= !is_cut_short && offset <= delivered.len() as u64
            }
            _ => {}
        }
    }
    assert!(sent.starts_with(&delivered) && (has_ended || outcome.is_err()));
    outcome.is_ok()
}
