//! Tells from the first bytes that a sandbox sends on a connection which protocol it speaks, and to which host.

use rustls::server::Acceptor;

use super::dns::host_name;

/// A handshake or a request line that is longer cannot be checked.
pub(super) const MAX_OPENING_BYTES: usize = 64 << 10;
/// A first word that is longer is no usual method of HTTP.
const MAX_METHOD_BYTES: usize = 64;
/// A first word that is longer may be data, and is not held back.
const MAX_HELD_WORD_BYTES: usize = MAX_OPENING_BYTES / 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Opening {
    /// It has the name of its SNI.
    Tls(String),
    /// Of version 1, where each request names its host.
    Http,
    /// A server could take it for TLS or HTTP, and so for a call to any of its sites, but it has no name to check.
    Nameless,
    /// Such as SSH, or the protocol of a database.
    Other,
    /// TLS, of which more must come.
    Unfinished,
    /// This may be all that the client says before it waits for an answer.
    Undecided,
    /// One word of letters, too long to hold back. It may still end as a method does, which [`LongLine`] tells.
    LongWord,
}

/// Follows a connection that has begun with [`Opening::LongWord`].
pub(super) struct LongLine {
    /// A short word in the place of that one, and whatever has come after it.
    said: Vec<u8>,
    has_word_ended: bool,
}

impl LongLine {
    pub fn new() -> Self {
        Self { said: vec![b'A'; MAX_METHOD_BYTES + 1], has_word_ended: false }
    }

    /// What the connection is, with these bytes too.
    pub fn extend(&mut self, mut bytes: &[u8]) -> Opening {
        if !self.has_word_ended {
            let Some(end) = bytes.iter().position(|byte| !is_of_token(byte)) else {
                return Opening::LongWord;
            };
            bytes = &bytes[end..];
            self.has_word_ended = true;
        }
        self.said.extend_from_slice(bytes);
        Opening::of(&self.said)
    }
}

impl Opening {
    pub fn of(bytes: &[u8]) -> Self {
        let opening = match bytes {
            // Some servers take a handshake whatever the version of its record, or after a record of another kind.
            [0x14..=0x17, 3, ..] | [0x16, 0..0x10, _, _, _, 1, ..] => Self::of_tls(bytes),
            // The form of SSL 2.
            [0x80..=0xff, _, 1, 3, ..] => Self::Nameless,
            [0x14..=0x17] => Self::Undecided,
            [0x16, ..] if bytes.len() < 6 => Self::Undecided,
            _ => Self::of_text(bytes.trim_ascii_start()),
        };
        let is_open = matches!(opening, Self::Unfinished | Self::Undecided);
        if is_open && bytes.len() >= MAX_OPENING_BYTES { Self::Nameless } else { opening }
    }

    fn of_tls(mut bytes: &[u8]) -> Self {
        let mut acceptor = Acceptor::default();
        while !bytes.is_empty() {
            match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
                Ok(Ok(Some(hello))) => {
                    return hello
                        .client_hello()
                        .server_name()
                        .and_then(host_name)
                        .map_or(Self::Nameless, Self::Tls);
                }
                Ok(Ok(None)) => {}
                Ok(Err(_)) | Err(_) => return Self::Nameless,
            }
        }
        Self::Unfinished
    }

    fn of_text(bytes: &[u8]) -> Self {
        let end = bytes.iter().position(|&byte| byte == b'\n');
        let line = &bytes[..end.unwrap_or(bytes.len())];
        let method_bytes = line.iter().take_while(|byte| byte.is_ascii_graphic()).count();
        let has_method = line.first().is_none_or(u8::is_ascii_alphabetic) && method_bytes <= MAX_METHOD_BYTES;
        let has_method = has_method || starts_with_odd_method(line.split_at(method_bytes));
        if !has_method
            || line.get(method_bytes).is_some_and(|byte| !byte.is_ascii_whitespace() && *byte != 0x0b)
        {
            return Self::Other;
        }
        if end.is_none() {
            let is_long_word = method_bytes == line.len() && method_bytes > MAX_HELD_WORD_BYTES;
            return if is_long_word { Self::LongWord } else { Self::Undecided };
        }
        let rest = line[method_bytes..].trim_ascii();
        let holds = |word: &[u8]| rest.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word));
        if rest.ends_with(b" HTTP/1.1") || rest.ends_with(b" HTTP/1.0") {
            Self::Http
        } else if rest.starts_with(b"/") || holds(b"HTTP/") || holds(b"http://") {
            Self::Nameless
        } else {
            Self::Other
        }
    }
}

fn is_of_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte)
}

/// Some servers take any token of RFC 9110 for a method, and then more requests on the same connection.
fn starts_with_odd_method((word, rest): (&[u8], &[u8])) -> bool {
    let starts_target = |byte: &u8| byte.is_ascii_alphabetic() || b"/*".contains(byte);
    word.iter().all(is_of_token) && rest.trim_ascii_start().first().is_none_or(starts_target)
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};
    use sandfleet_bus::internal::crypto_provider;

    use super::*;

    fn hello(host: &'static str, most_record_bytes: Option<usize>) -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(crypto_provider());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let mut config = config.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        config.max_fragment_size = most_record_bytes;
        let mut client = ClientConnection::new(config.into(), host.try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    #[test]
    fn no_start_of_a_handshake_or_a_request_passes_for_another_protocol() {
        let named = Opening::Tls("a.test".to_owned());
        for (bytes, whole) in [
            (hello("A.test", None), named.clone()),
            (hello("a.test", Some(32)), named),
            (hello("203.0.113.9", None), Opening::Nameless),
            (b"\r\nGET /a HTTP/1.1\r\n".into(), Opening::Http),
            (b"get\t/a\thttp/1.1\n".into(), Opening::Nameless),
            (b"GET /a\r\n".into(), Opening::Nameless),
            (b"1 /a HTTP/1.1\r\n".into(), Opening::Http),
            ([&[b'A'; 100][..], b" /a HTTP/1.1\r\n"].concat(), Opening::Http),
            (b"PRI * HTTP/2.0\r\n".into(), Opening::Nameless),
        ] {
            assert_eq!(Opening::of(&bytes), whole, "{bytes:?}");
            for start in (0..bytes.len()).map(|length| &bytes[..length]) {
                assert!(matches!(Opening::of(start), Opening::Unfinished | Opening::Undecided), "{start:?}");
            }
        }
        assert_eq!(Opening::of(&[&b"GET /"[..], &[b'a'; MAX_OPENING_BYTES]].concat()), Opening::Nameless);
    }

    #[test]
    fn a_method_of_any_length_is_no_other_protocol() {
        let word = vec![b'A'; 2 * MAX_OPENING_BYTES];
        assert_eq!(Opening::of(&word), Opening::LongWord);
        assert_eq!(Opening::of(&[&word[..], b" / HTTP/1.1\r\n"].concat()), Opening::Http);
        for (end, whole) in [(&b"/1.1\r\n"[..], Opening::Http), (b"\r\n", Opening::Nameless)] {
            let mut line = LongLine::new();
            assert_eq!(
                [line.extend(&word), line.extend(b"A / HTTP")],
                [Opening::LongWord, Opening::Undecided]
            );
            assert_eq!(line.extend(end), whole);
        }
        assert_eq!(LongLine::new().extend(b"AA==\n"), Opening::Other);
    }

    #[test]
    fn other_protocols_are_known_at_once() {
        let ssh = b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n";
        let (postgres, mongo) = (b"\0\0\0\x08\x04\xd2\x16\x2f", b"\x16\x01\0\0\x01\0\0\0");
        for bytes in
            [&ssh[..], postgres, mongo, b"A\x01\0\0", b"*1\r\n", b"EHLO a.test\r\n", b"12 <34>1", b"{\"a\""]
        {
            assert_eq!(Opening::of(bytes), Opening::Other, "{bytes:?}");
        }
    }
}
