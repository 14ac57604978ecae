//! Which stretches of the log may mention a sandbox: a Bloom filter for each, at two bytes an event.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use sandfleet_events::frame::Frame;
use sandfleet_events::{Event, SandboxKey, Timestamp};

/// With four bits for each sandbox, at most one stretch in 400 is read in vain.
const EVENTS_IN_STRETCH: usize = 4096;
const FILTER_WORDS: usize = (u16::MAX as usize + 1) / 64;
/// That is 32 million events, in 64 MiB. The oldest stretch is then forgotten.
const MAX_STRETCHES: usize = 8192;

#[derive(Default)]
pub(super) struct Mentions {
    /// Oldest first.
    stretches: VecDeque<Stretch>,
    /// Users choose ids, so they must not know the hash.
    hasher: RandomState,
    has_forgotten: bool,
}

struct Stretch {
    sequences: RangeInclusive<u64>,
    begins_at: Timestamp,
    events: usize,
    filter: Box<[u64; FILTER_WORDS]>,
}

/// Each as a word of the filter, and a mask.
fn bits(hash: u64) -> [(usize, u64); 4] {
    [0, 16, 32, 48].map(|shift| usize::from((hash >> shift) as u16)).map(|bit| (bit / 64, 1 << (bit % 64)))
}

impl Mentions {
    pub fn note(&mut self, sequence: u64, frame: &Frame) {
        let open = self.stretches.pop_back_if(|stretch| stretch.events < EVENTS_IN_STRETCH);
        let mut stretch = open.unwrap_or_else(|| Stretch {
            sequences: sequence..=sequence,
            begins_at: frame.at,
            events: 0,
            filter: Box::new([0; FILTER_WORDS]),
        });
        stretch.sequences = *stretch.sequences.start()..=sequence;
        stretch.events += frame.events.len();
        for sandbox in frame.events.iter().filter_map(Event::sandbox) {
            for (word, mask) in bits(self.hasher.hash_one(sandbox)) {
                stretch.filter[word] |= mask;
            }
        }
        self.stretches.push_back(stretch);
        if self.stretches.len() > MAX_STRETCHES {
            self.stretches.pop_front();
            self.has_forgotten = true;
        }
    }

    /// Newest first.
    pub fn of(&self, key: &SandboxKey) -> impl Iterator<Item = RangeInclusive<u64>> {
        let bits = bits(self.hasher.hash_one((&key.tenant, &key.id)));
        let may_mention =
            move |stretch: &&Stretch| bits.iter().all(|&(word, mask)| stretch.filter[word] & mask != 0);
        self.stretches.iter().rev().filter(may_mention).map(|stretch| stretch.sequences.clone())
    }

    pub fn forgotten_before(&self) -> Option<Timestamp> {
        self.stretches.front().filter(|_| self.has_forgotten).map(|stretch| stretch.begins_at)
    }
}
