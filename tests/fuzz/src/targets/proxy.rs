//! What an uplink's proxy reads from sandboxes, name servers and hosts. Nothing is sent anywhere.

use std::net::Ipv4Addr;
use std::sync::Arc;

use sandfleet_agent::proxy_parsers::{Addresses, Masker, Opening, Query, Secrets, WebSocketFrames};

use crate::bounded;

const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
const SECRETS: [&str; 2] = ["hunter2hunter", "Bearer ter2-and/a-token"];

fn found() -> Addresses {
    Addresses { exists: true, addresses: vec![Ipv4Addr::new(203, 0, 113, 9)], ttl_seconds: 5 }
}

pub(super) fn dns_messages() -> Vec<Vec<u8>> {
    let reply = Query::parse(QUERY).and_then(|query| query.reply(Some(&found())));
    vec![QUERY.into(), reply.expect("a reply")]
}

/// A query's name is harmless text, and its reply says what was meant.
pub(super) fn dns(input: &[u8]) -> bool {
    let query = bounded(input, || Query::parse(input));
    if let Some(query) = &query {
        assert!(query.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.?".contains(&byte)));
        let reply = query.reply(Some(&found())).expect("a reply");
        assert!(reply.len() <= 512);
        assert_eq!(Addresses::parse(&reply), Some(found()));
    }
    bounded(input, || Addresses::parse(input)).is_some() || query.is_some()
}

pub(super) fn openings() -> Vec<Vec<u8>> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes()[..], bytes].concat();
    let name = [&[0, 0][..], &sized(&sized(&[&[0][..], &sized(b"a.test")].concat()))].concat();
    let signatures = [&[0, 13][..], &sized(&sized(&[4, 3]))].concat();
    let extensions = sized(&[name, signatures].concat());
    let hello = [&[3, 3][..], &[7; 32], &[0], &sized(&[0xc0, 0x2b]), &[1, 0], &extensions].concat();
    let record = [&[0x16, 3, 1][..], &sized(&[&[1, 0][..], &sized(&hello)].concat())].concat();
    vec![record, b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n".into()]
}

/// No start of a handshake or a request is let through as another protocol.
pub(super) fn opening(input: &[u8]) -> bool {
    let is_named = matches!(bounded(input, || Opening::of(input)), Opening::Tls(_) | Opening::Http);
    if is_named {
        assert!((0..input.len().min(256)).all(|length| Opening::of(&input[..length]) != Opening::Other));
    }
    is_named
}

pub(super) fn responses() -> Vec<Vec<u8>> {
    vec![format!("\x05{{\"key\": \"{}\", \"other\": \"hun{}\"}}", SECRETS[0], SECRETS[1]).into()]
}

/// The first byte says how the rest is cut, which changes nothing.
pub(super) fn mask(input: &[u8]) -> bool {
    let Some((&size, body)) = input.split_first() else { return false };
    let mut masker = Masker::new(Arc::new(Secrets::new(SECRETS)));
    let whole = bounded(input, || masker.mask(body, true));
    let (mut pieces, mut frames, mut is_at_end) = (Vec::new(), WebSocketFrames::default(), true);
    for piece in body.chunks(usize::from(size) + 1) {
        pieces.extend(masker.mask(piece, false));
        is_at_end = frames.end_with(piece);
    }
    pieces.extend(masker.mask(&[], true));
    assert_eq!((pieces.len(), &pieces), (body.len(), &whole));
    assert_eq!(is_at_end, WebSocketFrames::default().end_with(body));
    assert!(!SECRETS.iter().any(|secret| whole.windows(secret.len()).any(|part| part == secret.as_bytes())));
    whole != body
}
