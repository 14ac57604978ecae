//! The part of NATS's client protocol that a subscriber needs. Only the lengths, which NATS writes itself, must be sound.

use std::any::Any;
use std::borrow::Cow;
use std::io::Write;

use async_nats::{Message, Subject};
use bytes::Bytes;

use crate::headers;

/// A message to publish.
pub struct Outgoing {
    pub subject: Subject,
    pub reply: Option<Subject>,
    pub header: Option<(&'static str, String)>,
    pub payload: Bytes,
    /// Dropped once the message has left the queue.
    pub guard: Option<Box<dyn Any + Send>>,
}

impl Outgoing {
    pub fn new(subject: Subject, payload: Bytes) -> Self {
        Self { subject, reply: None, header: None, payload, guard: None }
    }
}

/// What NATS sends.
pub(super) enum Operation<'a> {
    Message(Delivery<'a>),
    Ping,
    Pong,
    Error(Cow<'a, str>),
    Other,
}

/// A message, still in the connection's buffer.
pub struct Delivery<'a> {
    /// Bytes that are not UTF-8 are replaced.
    pub subject: Cow<'a, str>,
    pub reply: Option<&'a str>,
    headers: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Delivery<'a> {
    pub fn is_well_formed(&self) -> bool {
        self.subject.is_ascii() && headers::are_well_formed(self.headers)
    }

    pub fn header(&self, name: &str) -> Option<&'a str> {
        headers::value(self.headers, name)
    }

    /// The code and words with which NATS ends or refuses a request. A publisher can forge them, except on a
    /// private inbox.
    pub fn status(&self) -> Option<(u16, &'a str)> {
        let line = str::from_utf8(self.headers).ok()?.lines().next()?.strip_prefix("NATS/1.0 ")?;
        let (code, words) = line.split_once(' ').unwrap_or((line, ""));
        Some((code.parse().ok()?, words))
    }

    /// A copy, with no headers.
    pub fn to_message(&self) -> Message {
        Message {
            subject: Subject::from(&*self.subject),
            reply: self.reply.map(Subject::from),
            payload: Bytes::copy_from_slice(self.payload),
            headers: None,
            status: None,
            description: None,
            length: self.payload.len(),
        }
    }
}

/// The first operation and its length, or None if more bytes are needed.
pub(super) fn parse(bytes: &[u8]) -> std::io::Result<Option<(Operation<'_>, usize)>> {
    let Some(end) = bytes.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
    let (line, rest) = bytes.split_at(end + 1);
    let mut words = line.split(|byte| b" \t\r\n".contains(byte)).filter(|word| !word.is_empty());
    let operation = match words.next().unwrap_or_default() {
        verb @ (b"MSG" | b"HMSG") => {
            let unreadable = || std::io::Error::other("NATS sent a message with no length");
            let mut length = || str::from_utf8(words.next_back()?).ok()?.parse::<u32>().ok();
            let total = length().ok_or_else(unreadable)? as usize;
            let header_length = if verb == b"HMSG" { length().ok_or_else(unreadable)? as usize } else { 0 };
            if rest.len() < total + 2 {
                return Ok(None);
            }
            let (headers, payload) = rest[..total].split_at(header_length.min(total));
            let subject = String::from_utf8_lossy(words.next().unwrap_or_default());
            // The subscription's id comes between the two.
            let reply = words.nth(1).and_then(|reply| str::from_utf8(reply).ok());
            let delivery = Delivery { subject, reply, headers, payload };
            return Ok(Some((Operation::Message(delivery), line.len() + total + 2)));
        }
        b"PING" => Operation::Ping,
        b"PONG" => Operation::Pong,
        b"-ERR" => Operation::Error(String::from_utf8_lossy(line[4..].trim_ascii())),
        _ => Operation::Other,
    };
    Ok(Some((operation, line.len())))
}

pub(super) fn publish(buffer: &mut Vec<u8>, message: &Outgoing) {
    let Outgoing { subject, reply, header, payload, .. } = message;
    let reply = reply.as_deref().unwrap_or_default();
    let written = match header {
        None => write!(buffer, "PUB {subject} {reply} {}\r\n", payload.len()),
        Some((name, value)) => {
            let headers = format!("NATS/1.0\r\n{name}: {value}\r\n\r\n");
            write!(
                buffer,
                "HPUB {subject} {reply} {} {}\r\n{headers}",
                headers.len(),
                headers.len() + payload.len()
            )
        }
    };
    written.expect("a Vec takes every write");
    buffer.extend_from_slice(payload);
    buffer.extend_from_slice(b"\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(subject: &[u8], headers: &[u8]) -> Vec<u8> {
        let lengths = format!(" 7 _INBOX.a {} {}\r\n", headers.len(), headers.len() + 2);
        [b"HMSG ", subject, lengths.as_bytes(), headers, b"{}\r\n"].concat()
    }

    fn delivery(bytes: &[u8]) -> Delivery<'_> {
        match parse(bytes).unwrap() {
            Some((Operation::Message(delivery), length)) if length == bytes.len() => delivery,
            _ => panic!("{bytes:?} is not one message"),
        }
    }

    #[test]
    fn a_message_is_given_only_once_it_is_whole_and_the_last_header_wins() {
        let bytes = message(b"a.b", b"NATS/1.0\r\nWho: me\r\nWho: NATS\r\n\r\n");
        assert!((0..bytes.len()).all(|end| parse(&bytes[..end]).unwrap().is_none()));
        let whole = delivery(&bytes);
        assert!(whole.is_well_formed());
        assert_eq!(
            (whole.reply, whole.header("Who"), whole.payload),
            (Some("_INBOX.a"), Some("NATS"), &b"{}"[..])
        );
        let plain = delivery(b"MSG a.b 7 1\r\n\n\r\n");
        assert!(plain.is_well_formed() && plain.reply.is_none() && plain.payload == b"\n");
    }

    #[test]
    fn a_status_has_its_code_and_its_words() {
        let with_words = message(b"a", b"NATS/1.0 409 Batch Completed\r\nNats-Pending-Bytes: 9\r\n\r\n");
        assert_eq!(delivery(&with_words).status(), Some((409, "Batch Completed")));
        assert_eq!(delivery(&message(b"a", b"NATS/1.0 503\r\n\r\n")).status(), Some((503, "")));
    }

    #[test]
    fn a_bad_subject_or_header_spoils_only_its_own_message() {
        for (subject, headers) in [
            (&b"caf\xe9"[..], &b""[..]),
            ("a\u{2003}b".as_bytes(), b""),
            (b"a", b"junk"),
            (b"a", b"NATS/1.0 abc\r\n\r\n"),
            (b"a", b"NATS/1.0 404\r\n\r\n"),
            (b"a", b"NATS/1.0\r\nX: \xff\r\n\r\n"),
            (b"a", b"NATS/1.0\r\nno colon\r\n\r\n"),
            (b"a", b"NATS/1.0\r\nX: unended\r\n"),
        ] {
            let bytes = message(subject, headers);
            let bad = delivery(&bytes);
            assert!(!bad.is_well_formed() && bad.reply == Some("_INBOX.a"), "{bytes:?}");
        }
    }
}
