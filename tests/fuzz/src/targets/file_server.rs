//! The requests of FUSE that a virtual machine sends to its file server. No file is touched.

use sandfleet_agent::names_in_file_request;

use crate::bounded;

const HEADER_BYTES: usize = 40;

fn request(opcode: u32, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = (HEADER_BYTES + body.len()) as u32;
    [&length.to_le_bytes()[..], &opcode.to_le_bytes(), &[1; HEADER_BYTES - 8], &body].concat()
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let four = 4_u32.to_le_bytes();
    vec![
        request(1, &[b"...\0"]),
        request(4, &[&[0xff; 88]]),
        request(6, &[b"link\0../target\0"]),
        request(16, &[&[0; 16], &four, &[0; 20], b"data"]),
        request(21, &[&four, &[0; 4], b"user.a\0data"]),
        request(35, &[&[0; 16], b".a\0"]),
        request(42, &[&four, &[0; 4], &[2; 64]]),
        request(45, &[&[0; 16], b"old\0new\0"]),
    ]
}

/// No name leads out of its folder.
pub(super) fn run(input: &[u8]) -> bool {
    let Some(names) = bounded(input, || names_in_file_request(input)) else { return false };
    for name in names {
        assert!(
            !name.contains(&b'/') && !name.contains(&0) && !matches!(name, b"" | b"." | b".."),
            "{name:?}"
        );
    }
    true
}
