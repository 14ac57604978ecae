//! Blind mutation, for `cargo test`.

use std::ops::Range;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

/// Lengths, numbers and texts at the edge of what can be written.
const EXTREMES: [&[u8]; 20] = [
    b"\x00",
    b"\xc0",
    b"\xff\xff\xff\xff",
    b"\xce\xff\xff\xff\xff",
    b"\xcf\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xcf\x00\x1f\xff\xff\xff\xff\xff\xff",
    b"\xcb\x7f\xf8\x00\x00\x00\x00\x00\x00",
    b"\xdb\xff\xff\xff\xff",
    b"\xdc\xff\xff",
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xb49999-12-31T23:59:59Z",
    b"\xb41970-01-01T00:00:00Z",
    b"\xbb18446744073709551615s1000ms",
    b"\"18446744073709551615s1000ms\"",
    b"18446744073709551615",
    b"4294967295",
    b"1e308",
    b"null",
    "\u{feff}".as_bytes(),
];
/// Each opens one more level of MessagePack or JSON.
const OPENERS: [&[u8]; 4] = [b"\x91", b"\x81\xa0", b"[", b"{\"\":"];
/// Enough to overflow a test's stack, if nothing bounds the recursion.
const LEVELS: usize = 20_000;

/// They are also libFuzzer's dictionary.
pub fn tokens() -> impl Iterator<Item = &'static [u8]> {
    EXTREMES.into_iter().chain(OPENERS)
}

/// One of `seeds`, changed in one place or a few.
pub fn mutate(seeds: &[Vec<u8>], random: &mut StdRng) -> Vec<u8> {
    let mut input = pick(seeds, random).clone();
    loop {
        let mut start = random.random_range(0..=input.len());
        let (removed, added) = match random.random_range(0..100) {
            0..15 => (1, vec![input.get(start).unwrap_or(&0) ^ 1 << random.random_range(0..8)]),
            15..25 => (1, vec![random.random()]),
            25..35 => (1, pick(&EXTREMES, random).to_vec()),
            35..75 => {
                let value = values(&input).choose(random).cloned().unwrap_or(0..0);
                start = value.start;
                (value.len(), pick(&EXTREMES, random).to_vec())
            }
            75..83 => (random.random_range(1..32), Vec::new()),
            83..88 => (input.len(), Vec::new()),
            88..99 => {
                let other = pick(seeds, random);
                let piece = other.iter().skip(random.random_range(0..=other.len()));
                (random.random_range(0..32), piece.take(random.random_range(1..64)).copied().collect())
            }
            // Nothing is changed after it, since that would take long.
            _ => return [&input[..start], &pick(&OPENERS, random).repeat(LEVELS), &input[start..]].concat(),
        };
        input.splice(start..input.len().min(start + removed), added);
        if random.random_ratio(3, 4) {
            return input;
        }
    }
}

fn pick<'a, T>(choices: &'a [T], random: &mut StdRng) -> &'a T {
    choices.choose(random).expect("there is a choice")
}

/// Where a field's value seems to be, in MessagePack or JSON. If just that changes, the rest can still be read.
fn values(input: &[u8]) -> Vec<Range<usize>> {
    let after_key = |place: usize| match &input[place..] {
        [b'"', b':', rest @ ..] => Some((place + 2, rest.iter().position(|byte| b",}".contains(byte))?)),
        [marker @ 0xa1..=0xbf, rest @ ..] => {
            let key_bytes = usize::from(marker - 0xa0);
            let value_bytes = match *rest.get(key_bytes)? {
                marker @ 0xa0..=0xbf => usize::from(marker - 0xa0),
                marker @ 0xcc..=0xcf => 1 << (marker - 0xcc),
                _ => 0,
            };
            Some((place + 1 + key_bytes, 1 + value_bytes))
        }
        _ => None,
    };
    (0..input.len()).filter_map(after_key).map(|(start, length)| start..start + length).collect()
}
