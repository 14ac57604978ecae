//! The log: how a frame is stored, its envelope, and the events behind its hash.

use bytes::Bytes;
use sandfleet_bus::internal::{pack, unpack};
use sandfleet_events::frame::{self, FORMAT, Frame, FrameBuilder, Head};
use sandfleet_events::{Digest, Encoding, FeedFilter};
use serde::{Deserialize, Serialize};

use super::audit;
use crate::bounded;
use crate::history::{every_event, frame_after, present};

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    hash: Digest,
    #[serde(with = "serde_bytes")]
    body: &'a [u8],
    #[serde(skip_deserializing)]
    env: [(); 0],
}

pub(super) fn frames() -> Vec<Vec<u8>> {
    every_event().into_iter().map(|event| frame_after(&Head::default(), [event]).1).collect()
}

pub(super) fn frame(input: &[u8]) -> bool {
    decode(input).is_some()
}

fn decode(bytes: &[u8]) -> Option<Frame> {
    let frame = bounded(bytes, || Frame::decode(bytes)).ok()?;
    let mut builder = FrameBuilder::default();
    frame.events.iter().for_each(|event| builder.push(event.clone()));
    let before = Head { index: frame.first_index - 1, hash: frame.previous, ..Head::default() };
    let again = Frame::decode(&builder.finish(&before, frame.term, frame.at).1);
    assert_eq!(again.map(|again| Frame { hash: frame.hash, ..again }).as_ref(), Ok(&frame));
    Some(frame)
}

pub(super) fn packed_frames() -> Vec<Vec<u8>> {
    let frames = [frame_after(&Head::default(), every_event()).1, vec![0x80; 5000]];
    frames.map(|frame| pack(frame.into()).into()).into()
}

pub(super) fn packing(input: &[u8]) -> bool {
    let stored = Bytes::copy_from_slice(input);
    let frame = bounded(input, || unpack(stored.clone()));
    assert_eq!(unpack(pack(frame.clone())), frame);
    frame != stored
}

pub(super) fn bodies() -> Vec<Vec<u8>> {
    let body = |bytes: &Vec<u8>| frame::read::<Envelope<'_>>(bytes).expect("a frame").body.to_vec();
    frames().iter().map(body).collect()
}

/// Seals the input with a true hash. Its events then come next in a log, for every reader of logs.
pub(super) fn body(input: &[u8]) -> bool {
    let envelope = Envelope { format: FORMAT, hash: Digest::of(&[input]), body: input, env: [] };
    let sealed = Encoding::MessagePack.encode(&envelope);
    drop(bounded(&sealed, || FeedFilter::default().select_later(&sealed, &mut 0)));
    let Some(Frame { events, .. }) = decode(&sealed) else { return false };
    let view = present();
    let (frame, bytes) = frame_after(&view.position().head, events);
    FeedFilter::default().select(&frame, &mut 0);
    audit::survives_export(&frame, &bytes);
    audit::question(&view, &frame, &bytes);
    if view.apply(2, frame).is_ok() {
        Encoding::Json.encode(&view.snapshot().show());
    }
    true
}
