//! Whose an image's files are on the host, and which of their extended attributes are kept.

/// On the host, the user and the group 0 of every sandbox that has an image. The rest follow it.
pub const FIRST_HOST_ID: u32 = 0x7000_0000;
/// How many users and groups an image has.
pub const ID_COUNT: u32 = 65_536;
/// The user, and the group, that stands for one which is not mapped.
pub const NOBODY: u32 = 65_534;

/// In a pax header, it stands before an attribute's name.
pub(crate) const PAX_XATTR: &str = "SCHILY.xattr.";
/// In a pax header, the time of the last change, with a fraction.
pub(crate) const PAX_MODIFIED: &str = "mtime";
/// With the value `y`, a folder of an overlay hides those below it.
pub(crate) const OPAQUE: &str = "trusted.overlay.opaque";
const CAPABILITIES: &str = "security.capability";
const CAPABILITY_SETS: std::ops::Range<usize> = 4..20;

/// None if a sandbox has no such id.
pub(crate) fn host_id(id: u64) -> Option<u32> {
    u32::try_from(id).ok().filter(|&id| id < ID_COUNT).map(|id| FIRST_HOST_ID + id)
}

pub(crate) fn sandbox_id(host_id: u32) -> u32 {
    host_id.checked_sub(FIRST_HOST_ID).filter(|&id| id < ID_COUNT).unwrap_or(NOBODY)
}

/// The value to keep, if the attribute is one that cannot instruct the host's kernel.
/// A file's capabilities are rewritten to hold only under `root`, or with none to name no root.
pub(crate) fn kept_xattr(name: &str, value: &[u8], root: Option<u32>) -> Option<Vec<u8>> {
    if name != CAPABILITIES {
        return (name.starts_with("user.") && !name.starts_with("user.overlay.")).then(|| value.to_vec());
    }
    let is_effective = value.first()? & 1;
    let revision = if root.is_some() { 3 } else { 2 };
    let mut kept = vec![is_effective, 0, 0, revision];
    kept.extend(value.get(CAPABILITY_SETS)?);
    kept.extend(root.into_iter().flat_map(u32::to_le_bytes));
    Some(kept)
}
