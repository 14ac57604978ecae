//! The log's unit: a batch of events, chained to the batch before it by a hash.
//!
//! A frame is the MessagePack map `{format, hash, body, env}`. `body` is binary, and holds the map
//! `{term, first_index, at, previous, events}`. `hash` is the SHA-256 of `body`. `env` holds the values of
//! environment variables, and can be emptied without changing any hash. If any are encrypted, they are all in
//! `encrypted_env` instead, which readers of revision 1 pass over.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::encoding::message_pack;
use crate::{Digest, Encoding, Event, StoredEnv, Timestamp};

/// The format that this release writes, and the newest that it reads.
pub const FORMAT: u32 = 1;
/// A frame is cut at this size. With its largest event it stays well under NATS's default 1 MiB.
const FULL_BYTES: usize = 512 << 10;
/// No log comes near it, and counting on from it cannot overflow.
const MAX_COUNT: u64 = 1 << 53;

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub term: u64,
    /// The index of `events[0]`. A log's first event has index 1.
    pub first_index: u64,
    pub at: Timestamp,
    pub previous: Digest,
    pub hash: Digest,
    pub events: Vec<Event>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    #[error("it is not a frame")]
    NotAFrame,
    #[error("it has format {0}, and this release reads up to {FORMAT}: upgrade sandfleet")]
    LaterFormat(u32),
    #[error("it holds something that this release does not know ({0}): upgrade sandfleet")]
    Unknown(String),
    #[error("it is damaged ({0}): restore the NATS data folder from a copy")]
    Damaged(String),
}

#[derive(Deserialize)]
struct Marker {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    hash: Digest,
    #[serde(with = "serde_bytes")]
    body: &'a [u8],
    env: Vec<Arc<StoredEnv>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    encrypted_env: Vec<Arc<StoredEnv>>,
}

#[derive(Serialize, Deserialize)]
struct Body {
    term: u64,
    first_index: u64,
    at: Timestamp,
    previous: Digest,
    /// Must stay last: see [`FrameBuilder::finish`].
    events: Vec<Event>,
}

/// Reads a stored MessagePack map. It is for sandfleet's own programs, and no part of the API.
#[doc(hidden)]
pub fn read<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, String> {
    T::deserialize(&mut message_pack::reader(bytes)?).map_err(|error| error.to_string())
}

/// The frame with no `env` value, clear or encrypted, and with the same hash. Like [`read`], it is no part of the API.
#[doc(hidden)]
pub fn without_env(frame: &[u8]) -> Result<Vec<u8>, String> {
    Ok(Encoding::MessagePack.encode(&Envelope { env: Vec::new(), encrypted_env: Vec::new(), ..read(frame)? }))
}

impl Frame {
    /// Reads a frame and checks its own hashes. [`Head::follow`] checks its place in the chain.
    pub fn decode(bytes: &[u8]) -> Result<Self, FrameError> {
        let Marker { format } = read(bytes).map_err(|_| FrameError::NotAFrame)?;
        if format > FORMAT {
            return Err(FrameError::LaterFormat(format));
        }
        let Envelope { hash, body, env, encrypted_env, .. } = read(bytes).map_err(FrameError::Damaged)?;
        if format != FORMAT || Digest::of(&[body]) != hash {
            return Err(FrameError::Damaged("its hash does not match".into()));
        }
        let Body { term, first_index, at, previous, mut events } = read(body).map_err(FrameError::Unknown)?;
        if !(1..=MAX_COUNT).contains(&first_index) || term > MAX_COUNT {
            return Err(FrameError::Damaged("its index or its term is out of range".into()));
        }
        attach_envs(&mut events, if env.is_empty() { encrypted_env } else { env })?;
        Ok(Self { term, first_index, at, previous, hash, events })
    }

    /// Each event with its index.
    pub fn indexed(&self) -> impl Iterator<Item = (u64, &Event)> {
        (self.first_index..).zip(&self.events)
    }
}

/// Gives each claim its values back. The section lists them in the order of the events, or is empty.
fn attach_envs(events: &mut [Event], section: Vec<Arc<StoredEnv>>) -> Result<(), FrameError> {
    if section.is_empty() {
        return Ok(());
    }
    let mut section = section.into_iter();
    for (digest, env) in events.iter_mut().filter_map(Event::env_slot) {
        let values = section.next().filter(|values| values.digest() == digest);
        *env = Some(values.ok_or_else(|| FrameError::Damaged("its env values do not match".into()))?);
    }
    Ok(())
}

/// The end of a chain of frames. The default is that of an empty log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub term: u64,
    /// The index of the last event.
    pub index: u64,
    pub at: Timestamp,
    pub hash: Digest,
}

impl Head {
    /// The head after `frame`, if it is the very next one.
    pub fn follow(&self, frame: &Frame) -> Result<Self, FrameError> {
        let fault = if frame.first_index != self.index + 1 {
            format!("it starts at event {}, and event {} is due", frame.first_index, self.index + 1)
        } else if frame.previous != self.hash {
            "it does not follow from the frame before it".to_owned()
        } else if frame.term < self.term {
            format!("it has term {}, after term {}", frame.term, self.term)
        } else {
            return Ok(Self::of(frame));
        };
        Err(FrameError::Damaged(fault))
    }

    /// The head of a chain that ends with `frame`.
    pub fn of(frame: &Frame) -> Self {
        let index = frame.first_index.saturating_add(frame.events.len() as u64).saturating_sub(1);
        Self { term: frame.term, index, at: frame.at, hash: frame.hash }
    }
}

/// Encodes events as they come, so that a frame can be cut by its true size.
#[derive(Default)]
pub struct FrameBuilder {
    events: Vec<Event>,
    encoded: Vec<u8>,
    env: Vec<Arc<StoredEnv>>,
    env_bytes: usize,
}

impl FrameBuilder {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.encoded.len() + self.env_bytes >= FULL_BYTES
    }

    pub fn push(&mut self, mut event: Event) {
        rmp_serde::encode::write_named(&mut self.encoded, &event).expect("events have known lengths");
        if let Some((_, Some(env))) = event.env_slot() {
            self.env_bytes += Encoding::MessagePack.encode(env).len();
            self.env.push(Arc::clone(env));
        }
        self.events.push(event);
    }

    /// The frame that follows `head`, and its bytes. It is dated no earlier than `head`.
    pub fn finish(self, head: &Head, term: u64, now: Timestamp) -> (Frame, Vec<u8>) {
        let (first_index, at, previous) = (head.index + 1, now.max(head.at), head.hash);
        let mut body =
            Encoding::MessagePack.encode(&Body { term, first_index, at, previous, events: Vec::new() });
        // The last byte is the empty list of events. Put the real list in its place.
        body.pop();
        let count = u32::try_from(self.events.len()).expect("a frame is cut long before 2^32 events");
        rmp::encode::write_array_len(&mut body, count).expect("a Vec takes any write");
        body.extend_from_slice(&self.encoded);

        let hash = Digest::of(&[&body]);
        let is_clear = self.env.iter().all(|env| matches!(**env, StoredEnv::Clear { .. }));
        let (env, encrypted_env) = if is_clear { (self.env, Vec::new()) } else { (Vec::new(), self.env) };
        let bytes =
            Encoding::MessagePack.encode(&Envelope { format: FORMAT, hash, body: &body, env, encrypted_env });
        (Frame { term, first_index, at, previous, hash, events: self.events }, bytes)
    }
}

#[cfg(test)]
mod tests {
    use crate::{SandboxChange, SandboxEvent};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::{Claim, MAX_MESSAGE_BYTES, SandboxUid, Uid};

    fn claimed(body: serde_json::Value) -> Event {
        let claim = serde_json::from_value::<Claim>(body).unwrap().validate().unwrap();
        let env = Arc::new(StoredEnv::Clear { salt: [7; 16], values: claim.env });
        Event::Sandbox(SandboxEvent {
            asked_by: None,
            sandbox: "a".parse().unwrap(),
            tenant: Default::default(),
            uid: SandboxUid::new(1),
            pool: Default::default(),
            worker: None,
            version: 1,
            change: SandboxChange::Claimed {
                request_id: None,
                created_at: Timestamp::from_millis(5),
                spec: claim.spec.into(),
                env_digest: Some(env.digest()),
                env: Some(env),
                checkpoint: None,
            },
        })
    }

    fn frame_after(head: &Head) -> (Frame, Vec<u8>) {
        let mut builder = FrameBuilder::default();
        builder.push(claimed(json!({"env": {"KEY": "hunter2"}})));
        builder.finish(head, 1, Timestamp::from_millis(9))
    }

    fn with_body(body: &serde_json::Value) -> Vec<u8> {
        let body = &Encoding::MessagePack.encode(body);
        Encoding::MessagePack.encode(&Envelope {
            format: FORMAT,
            hash: Digest::of(&[body]),
            body,
            env: vec![],
            encrypted_env: vec![],
        })
    }

    #[test]
    fn a_frame_reads_back_as_written() {
        let (frame, bytes) = frame_after(&Head::default());
        assert_eq!(Frame::decode(&bytes), Ok(frame));
    }

    #[test]
    fn env_values_can_be_left_out_and_the_hash_stands() {
        let (frame, bytes) = frame_after(&Head::default());
        let bare = without_env(&bytes).unwrap();
        assert!(String::from_utf8_lossy(&bytes).contains("hunter2"));
        assert!(!String::from_utf8_lossy(&bare).contains("hunter2"));
        assert_eq!(Frame::decode(&bare).unwrap().hash, frame.hash);
    }

    #[test]
    fn encrypted_values_read_back_and_are_out_of_the_way_of_revision_1() {
        let mut event = claimed(json!({"env": {"KEY": "a"}}));
        let stored =
            StoredEnv::Encrypted { key: Uid(1), salt: [1; 16], mac: Digest::default(), data: vec![200; 9] };
        if let Event::Sandbox(SandboxEvent {
            change: SandboxChange::Claimed { env_digest, env, .. }, ..
        }) = &mut event
        {
            *env_digest = Some(stored.digest());
            *env = Some(stored.into());
        }
        let mut builder = FrameBuilder::default();
        [claimed(json!({"env": {"KEY": "b"}})), event].into_iter().for_each(|event| builder.push(event));
        let (frame, bytes) = builder.finish(&Head::default(), 1, Timestamp::default());
        assert_eq!(Frame::decode(&bytes), Ok(frame));
        assert_eq!(read::<Envelope<'_>>(&bytes).unwrap().env, []);
        assert_eq!(read::<Envelope<'_>>(&without_env(&bytes).unwrap()).unwrap().encrypted_env, []);
    }

    #[test]
    fn any_flipped_byte_is_caught() {
        let (_, bytes) = frame_after(&Head::default());
        for position in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[position] ^= 1;
            assert!(Frame::decode(&damaged).is_err(), "byte {position}");
        }
    }

    #[test]
    fn a_gap_or_a_fork_breaks_the_chain() {
        let (first, _) = frame_after(&Head::default());
        let head = Head::default().follow(&first).unwrap();
        let (second, _) = frame_after(&head);
        assert_eq!(head.follow(&second).unwrap().index, 2);
        assert!(Head::default().follow(&second).is_err());
        assert!(Head { hash: Digest::default(), ..head }.follow(&second).is_err());
        assert!(Head { term: 2, ..head }.follow(&second).is_err());
    }

    #[test]
    fn an_unknown_field_is_read_past_and_an_unknown_event_is_not() {
        let body = |event| {
            with_body(&json!({"term": 1, "first_index": 1, "at": "2030-01-01T00:00:00Z", "later": 1,
                              "previous": Digest::default(), "events": [{"region": event}]}))
        };
        let known = json!({"EndedSandboxesDropped": {"ended_before": "2030-01-01T00:00:00Z", "later": 1}});
        assert_eq!(Frame::decode(&body(known)).unwrap().events.len(), 1);
        assert!(matches!(Frame::decode(&body(json!({"Later": {}}))), Err(FrameError::Unknown(_))));
        let later = Encoding::MessagePack.encode(&json!({"format": 2}));
        assert_eq!(Frame::decode(&later), Err(FrameError::LaterFormat(2)));
    }

    #[test]
    fn a_count_that_could_overflow_is_damage() {
        for (term, first_index) in [(1, 0), (1, u64::MAX), (u64::MAX, 1)] {
            let bytes = with_body(&json!({"term": term, "first_index": first_index, "at": Timestamp::MIN,
                                          "previous": Digest::default(), "events": []}));
            assert!(matches!(Frame::decode(&bytes), Err(FrameError::Damaged(_))), "{term} {first_index}");
        }
    }

    #[test]
    fn a_frame_of_the_largest_claims_fits_a_message() {
        let text = |kib: usize| "x".repeat((kib << 10) - 1);
        let largest = json!({"env": {"A": text(64)}, "command": [text(64)],
                             "labels": {"a": text(8)}, "selector": {"a": text(8)}});
        let mut builder = FrameBuilder::default();
        while !builder.is_full() {
            builder.push(claimed(largest.clone()));
        }
        let (_, bytes) = builder.finish(&Head::default(), 1, Timestamp::default());
        assert!(bytes.len() < MAX_MESSAGE_BYTES - 4096);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_cut_or_random_message_is_an_error(cut in 0usize..400, tail: Vec<u8>) {
            let (_, bytes) = frame_after(&Head::default());
            prop_assert!(Frame::decode(&[&bytes[..cut], &tail[..]].concat()).is_err());
        }
    }
}
