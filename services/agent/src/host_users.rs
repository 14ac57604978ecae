//! Who sandboxes and uplinks are on the host of a root agent. systemd leaves these ranges unused.
//! An image's users come just before them, at `sandfleet_images::FIRST_HOST_ID`.

use std::fs;

use sandfleet_images::NOBODY;

const FIRST_SANDBOX_USER: u32 = 0x7100_0000;
const FIRST_UPLINK_USER: u32 = 0x7200_0000;

/// In a container most may not be mapped.
pub(crate) fn has_every_user_id() -> bool {
    fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// A user of its own for one sandbox.
pub(crate) fn sandbox_user() -> u32 {
    or_nobody(rand::random_range(FIRST_SANDBOX_USER..FIRST_UPLINK_USER))
}

/// Likewise for the uplink that this process is.
pub(crate) fn uplink_user() -> u32 {
    or_nobody(FIRST_UPLINK_USER + std::process::id())
}

fn or_nobody(user: u32) -> u32 {
    if has_every_user_id() { user } else { NOBODY }
}
