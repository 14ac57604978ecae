//! Folders that a machine is reading. A name's offset is its hash, so a reader goes on at the right name whatever has
//! been added or removed, and after a restore too.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::fs::Dir;

use super::protocol::Outcome;

const MOST_KEPT: usize = 8;

/// Each name with its offset, in the order of those.
pub(super) type Listing = Vec<(u64, Vec<u8>)>;

/// By node, the latest first. One that is not here is read again.
#[derive(Default)]
pub(super) struct Listings(VecDeque<(u64, Listing)>);

impl Listings {
    pub fn take(&mut self, node: u64) -> Option<Listing> {
        let place = self.0.iter().position(|(id, _)| *id == node)?;
        self.0.remove(place).map(|(_, listing)| listing)
    }

    pub fn keep(&mut self, node: u64, listing: Listing) {
        self.0.push_front((node, listing));
        self.0.truncate(MOST_KEPT);
    }
}

pub(super) fn read(folder: OwnedFd) -> Outcome<Listing> {
    let mut listing = Listing::new();
    for entry in Dir::new(folder)? {
        let name = entry?.file_name().to_bytes().to_vec();
        let offset =
            if name == b"." || name == b".." { name.len() as u64 } else { (hash(&name) >> 1).max(3) };
        listing.push((offset, name));
    }
    listing.sort_unstable();
    Ok(listing)
}

/// FNV-1a, which is the same in every release.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
