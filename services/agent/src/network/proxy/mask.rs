//! Overwrites secrets in what a host sends back, as one does that echoes a request or quotes a key in an error.
//!
//! Each byte becomes a `*`, so every length that the host has stated stays right.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sandfleet_events::agent::EgressOrder;

const MASK: u8 = b'*';
/// A shorter secret would be found by chance in any large download.
const MIN_SECRET_BYTES: usize = 5;
/// Likewise for a part of one, which may be a common word.
const MIN_PART_BYTES: usize = 12;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A sandbox's secrets, in each form that a host is likely to give them.
pub struct Secrets {
    forms: Vec<Vec<u8>>,
    /// For each byte: whether a form starts with it.
    is_first: [bool; 256],
}

/// The secret, its token if it has a scheme such as `Bearer`, and what that token holds if it is Basic's.
fn parts_of(secret: &str) -> Vec<String> {
    let token = secret.rsplit(' ').next().unwrap_or(secret);
    let decoded = BASE64_STANDARD.decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let (user, password) = decoded.as_deref().and_then(|pair| pair.split_once(':')).unwrap_or_default();
    // Some hosts take the key as the user, with a password of one letter or none.
    let key = if password.len() > 1 { password } else { user };
    let parts = [token, key].into_iter().filter(|part| part.len() >= MIN_PART_BYTES);
    parts.chain([secret]).map(str::to_owned).collect()
}

/// As it is, in JSON, and in a URL.
fn forms_of(part: String) -> [String; 4] {
    let quoted = serde_json::Value::from(part.as_str()).to_string();
    let json = quoted[1..quoted.len() - 1].to_owned();
    [json.replace('/', "\\/"), json, utf8_percent_encode(&part, RESERVED).to_string(), part]
}

impl Secrets {
    /// Only stored secrets. E2B's clients expect to see a header's own `value` echoed.
    pub(super) fn of(order: &EgressOrder) -> Self {
        let stored =
            order.policy.egress.headers.iter().zip(&order.values).filter(|(it, _)| it.secret.is_some());
        let stored = stored.filter_map(|(header, value)| {
            let value = value.as_ref()?.expose();
            Some(value.strip_prefix(&header.prefix).unwrap_or(value))
        });
        Self::new(stored.chain(order.embedded.iter().map(|secret| secret.expose())))
    }

    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let secrets = secrets.into_iter().filter(|secret| secret.len() >= MIN_SECRET_BYTES);
        let mut forms: Vec<_> =
            secrets.flat_map(parts_of).flat_map(forms_of).map(String::into_bytes).collect();
        forms.sort_unstable();
        forms.dedup();
        let mut is_first = [false; 256];
        forms.iter().for_each(|form| is_first[usize::from(form[0])] = true);
        Self { forms, is_first }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.forms.is_empty()
    }
}

/// Masks one stream, however it is cut into pieces.
#[derive(Clone)]
pub struct Masker {
    secrets: Arc<Secrets>,
    /// The end of the last piece, which could be the start of a secret.
    held: Vec<u8>,
    /// How many of those bytes belong to a secret that began before them.
    masked_bytes: usize,
}

impl Masker {
    pub fn new(secrets: Arc<Secrets>) -> Self {
        Self { secrets, held: Vec::new(), masked_bytes: 0 }
    }

    /// Gives what can be passed on now. If the piece `is_last` of its message, that is everything.
    pub fn mask(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(piece);
        let Secrets { forms, is_first } = &*self.secrets;
        let mut masked_until = std::mem::take(&mut self.masked_bytes);
        for place in 0..bytes.len() {
            if is_first[usize::from(bytes[place])] {
                let rest = &bytes[place..];
                if !is_last && forms.iter().any(|form| form.len() > rest.len() && form.starts_with(rest)) {
                    self.held = bytes.split_off(place);
                    self.masked_bytes = masked_until.saturating_sub(place);
                    break;
                }
                let found = forms.iter().filter(|form| rest.starts_with(form));
                masked_until = found.map(|form| place + form.len()).fold(masked_until, usize::max);
            }
            if place < masked_until {
                bytes[place] = MASK;
            }
        }
        bytes
    }

    /// For the name of a header, whose letter case is not known here.
    pub(super) fn is_in_name(&self, name: &str) -> bool {
        let holds =
            |form: &Vec<u8>| name.as_bytes().windows(form.len()).any(|it| it.eq_ignore_ascii_case(form));
        self.secrets.forms.iter().any(holds)
    }
}

/// Follows the lengths of the frames that a WebSocket's server sends. See RFC 6455, 5.2.
#[derive(Default)]
pub struct WebSocketFrames {
    /// As much of the next header as has come.
    header: Vec<u8>,
    payload_left: u64,
}

impl WebSocketFrames {
    /// Whether a frame ends with the last of these bytes.
    pub fn end_with(&mut self, mut bytes: &[u8]) -> bool {
        while let Some((&first, rest)) = bytes.split_first() {
            if self.payload_left > 0 {
                let skipped = self.payload_left.min(bytes.len() as u64);
                self.payload_left -= skipped;
                bytes = &bytes[skipped as usize..];
                continue;
            }
            self.header.push(first);
            bytes = rest;
            self.payload_left = match self.header[..] {
                [_, length @ 0..126] => length.into(),
                [_, 126, high, low] => u16::from_be_bytes([high, low]).into(),
                [_, _, a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
                _ => continue,
            };
            self.header.clear();
        }
        self.payload_left == 0 && self.header.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masker(secrets: &[&str]) -> Masker {
        Masker::new(Arc::new(Secrets::new(secrets.iter().copied())))
    }

    #[test]
    fn secrets_that_overlap_are_masked_wherever_the_stream_is_cut() {
        let (text, expected) = (b"ab ababab-xyz12 abab", b"ab ************ abab");
        for (first, second) in
            (0..text.len()).flat_map(|first| (first..text.len()).map(move |it| (first, it)))
        {
            let mut masker = masker(&["ababab", "abab-xyz", "-xyz12"]);
            let pieces = [(&text[..first], false), (&text[first..second], false), (&text[second..], true)];
            let masked = pieces.map(|(piece, is_last)| masker.mask(piece, is_last)).concat();
            assert_eq!(masked, expected, "cut at {first} and {second}");
        }
    }

    #[test]
    fn only_what_could_start_a_secret_is_held_back() {
        assert_eq!(masker(&["hunter2"]).mask(b"data: h\n\ndata: hun", false), b"data: h\n\ndata: ");
    }

    #[test]
    fn a_token_is_masked_without_its_scheme_and_as_json_or_a_url_has_it() {
        let basic = format!("Basic {}", BASE64_STANDARD.encode("x-access-token:a-long-password"));
        let mut masker = masker(&["Bearer key/with+\"signs", &basic]);
        for form in ["key/with+\"signs", r#"key\/with+\"signs"#, "key%2Fwith%2B%22signs", "a-long-password"] {
            assert_eq!(masker.mask(form.as_bytes(), true), "*".repeat(form.len()).as_bytes());
        }
        assert_eq!(masker.mask(b"Bearer x-access-token", true), b"Bearer x-access-token");
    }

    #[test]
    fn a_websocket_frame_of_each_size_ends_only_at_its_end() {
        let mut frames = WebSocketFrames::default();
        let headers: [(&[u8], _); 4] = [
            (&[1, 0], 0),
            (&[1, 125], 125),
            (&[1, 126, 1, 0], 256),
            (&[1, 127, 0, 0, 0, 0, 0, 1, 0, 0], 65_536),
        ];
        for (header, length) in headers {
            let frame = [header, &vec![0; length]].concat();
            let (last, start) = frame.split_last().unwrap();
            assert!(start.chunks(3).all(|piece| !frames.end_with(piece)) && frames.end_with(&[*last]));
        }
    }
}
