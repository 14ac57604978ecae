//! Keeps volumes out of a dump, and lets their files change before its restore.
//!
//! CRIU refuses to restore an open file whose size, mode or build id differs from what it noted. Other sandboxes write
//! in a volume too, so those notes are taken out.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use prost::Message;

use super::images::{FILES, OpenFile, RegularFile, entries_in, write};
use crate::runtimes::oci::stage;
use crate::runtimes::process::{SavedMount, Slot, slot_of};

pub(super) fn key_for_dump(volume: &SavedMount) -> String {
    format!("mnt[{}]:{}", volume.mount_point.display(), slot_of(&volume.path))
}

pub(super) fn key_for_restore(slot: &Slot) -> String {
    format!("mnt[{}]:{}", slot.name, stage::path(stage::SLOTS).join(&slot.name).display())
}

pub(super) fn drop_checks(images: &Path, volumes: &[SavedMount]) -> anyhow::Result<()> {
    if volumes.is_empty() {
        return Ok(());
    }
    let is_in_volume = |file: &RegularFile| {
        volumes.iter().any(|volume| Path::new(OsStr::from_bytes(&file.path)).starts_with(&volume.mount_point))
    };
    let image = fs::read(images.join(FILES))?;
    let mut rewritten = Vec::new();
    for entry in entries_in(&image)? {
        let file = OpenFile::decode(entry)?;
        rewritten.push(if file.regular.as_ref().is_some_and(is_in_volume) {
            file.encode_to_vec()
        } else {
            entry.to_vec()
        });
    }
    write(&images.join(FILES), &image, rewritten)
}
