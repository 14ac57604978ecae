//! The migration stream that a QEMU writes, which its guest may have taken over.

use sandfleet_agent::machine_stream::{join, split};

use crate::bounded;

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let header = |header: u64| header.to_be_bytes();
    let page = [7; 4096];
    let first = [&b"QEVM\0\0\0\x03"[..], &header(0x08), b"\x03ram", &page].concat();
    let rest =
        [&header(0x1028)[..], &page, &header(0x2022), &[0], &header(0x3022), &[0], &header(0x10)].concat();
    vec![[&first[..], &rest[..]].concat(), first, rest]
}

/// Any bytes come back as they were, and what is taken out of them is whole pages.
pub(super) fn run(input: &[u8]) -> bool {
    let (mut steps, mut pages, mut joined) = (Vec::new(), Vec::new(), Vec::new());
    bounded(input, || split(input, 1 << 30, &mut steps, &mut pages)).expect("memory takes any write");
    join(&steps[..], &pages[..], &mut joined).expect("the steps are whole");
    assert!(joined == input && pages.len().is_multiple_of(4096));
    !pages.is_empty()
}
