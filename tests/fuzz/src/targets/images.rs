//! Snapshots and backups. Every input is given a true checksum.

use std::sync::LazyLock;

use sandfleet_actors::Restore;
use sandfleet_events::{Digest, Encoding, frame};
use sandfleet_model::{Decoder, Snapshot, SnapshotError, View};
use serde_json::{Map, Value, json};

use super::{audit, messages};
use crate::history::{frame_after, now, present, sequels, typed};
use crate::{actors, bounded};

const FIRST_LINE: &[u8] = b"sandfleet snapshot 1\n";
const CHECKSUM_BYTES: usize = 32;

static PARTS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(parts);

fn encode(image: &Snapshot) -> Vec<u8> {
    image.pieces().collect::<Vec<_>>().concat()
}

fn decode(bytes: &[u8], piece_bytes: usize) -> Result<Snapshot, SnapshotError> {
    let mut decoder = Decoder::default();
    bytes.chunks(piece_bytes).for_each(|piece| decoder.push(piece));
    decoder.finish()
}

fn sealed(bytes: &[u8]) -> Vec<u8> {
    let digits = Digest::of(&[bytes]).to_string();
    let byte = |place: usize| u8::from_str_radix(&digits[2 * place..][..2], 16).expect("hexadecimal digits");
    bytes.iter().copied().chain((0..CHECKSUM_BYTES).map(byte)).collect()
}

/// An image without its checksum.
fn joined<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let with_length = |part: &[u8]| [&(part.len() as u32).to_be_bytes(), part].concat();
    [FIRST_LINE.to_vec()]
        .into_iter()
        .chain(parts.into_iter().chain([&[][..]]).map(with_length))
        .flatten()
        .collect()
}

pub(super) fn wholes() -> Vec<Vec<u8>> {
    vec![joined([]), joined([&PARTS[0][..]]), joined(PARTS.iter().map(Vec::as_slice))]
}

/// How the bytes arrive makes no difference.
pub(super) fn whole(input: &[u8]) -> bool {
    let bytes = sealed(input);
    let [at_once, in_pieces] = [bytes.len(), 1 + input.len() % 61]
        .map(|piece_bytes| bounded(&bytes, || decode(&bytes, piece_bytes)).map(|image| encode(&image)));
    assert_eq!(at_once, in_pieces);
    at_once.is_ok()
}

/// The present state, with one item to a part, and in an order that no hash table has a say in.
pub(super) fn parts() -> Vec<Vec<u8>> {
    let (bytes, mut parts) = (encode(&present().snapshot()), Vec::new());
    let mut rest = &bytes[FIRST_LINE.len()..];
    while let Some((length, after)) = rest.split_first_chunk().filter(|(length, _)| **length != [0; 4]) {
        let (part, after) = after.split_at(u32::from_be_bytes(*length) as usize);
        // Usage has numbers for keys, which JSON cannot hold. It is no list, and stays whole.
        match frame::read::<Map<String, Value>>(part).unwrap_or_default().into_iter().next() {
            Some((kind, Value::Array(items))) => {
                parts.extend(items.iter().map(|item| Encoding::MessagePack.encode(&json!({&kind: [item]}))));
            }
            _ => parts.push(part.to_vec()),
        }
        rest = after;
    }
    parts.sort();
    parts
}

/// The input replaces the part that starts most like it. A standby then goes on from that snapshot, and a
/// leader restores it.
pub(super) fn part(input: &[u8]) -> bool {
    let alone = sealed(&joined([input]));
    drop(bounded(&alone, || decode(&alone, alone.len())));

    let likeness = |part: &&Vec<u8>| part.iter().zip(input).take_while(|(one, other)| one == other).count();
    let replaced = PARTS.iter().max_by_key(likeness);
    let bytes = sealed(&joined(PARTS.iter().map(|part| if Some(part) == replaced { input } else { part })));
    let Ok(image) = decode(&bytes, bytes.len()) else { return false };
    let written = encode(&image);
    let backup = decode(&written, written.len()).expect("what was written can be read");
    assert_eq!(encode(&backup), written);
    Encoding::Json.encode(&image.show());

    let view = View::default();
    view.load(image);
    let (frame, bytes) =
        frame_after(&view.position().head, sequels().into_iter().filter(|event| event.kind() != "Restored"));
    audit::question(&view, &frame, &bytes);
    view.apply(2, frame).expect("the frame follows from the snapshot");

    let restore = Restore {
        backup,
        evidence: Default::default(),
        is_forced: true,
        asked_by: None,
        answer: tokio::sync::oneshot::channel().0,
    };
    actors::lead(present(), Some(restore), async |fleet| {
        let heartbeat = typed(messages::heartbeat());
        fleet.heartbeat(heartbeat, Encoding::Json, now()).await;
        fleet.reports(typed("w1".into()), typed(messages::reports())).await;
    });
    true
}
