//! Turns a file's bytes into text, as editors save it: UTF-8, or UTF-16 with a byte order mark.

use std::borrow::Cow;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it is not text: save it as UTF-8")]
pub struct NotText;

/// The text has no byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(NotText) } else { Ok(text) }
}

/// As [`decode`], with U+FFFD for each malformed sequence. For a file of which only the ASCII matters.
pub fn decode_lossy(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// What follows the byte order mark, for bytes that may be no text at all.
pub(crate) fn without_mark(bytes: &[u8]) -> &[u8] {
    encoding_rs::Encoding::for_bom(bytes).map_or(bytes, |(_, length)| &bytes[length..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_chooses_the_encoding_and_is_dropped() {
        for bytes in [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"] {
            assert_eq!(decode(bytes).unwrap(), "é");
        }
        assert_eq!(decode(b"\xe9"), Err(NotText));
        assert_eq!(decode_lossy(b"a\xe9"), "a\u{fffd}");
    }
}
