//! Keeps volumes out of a dump, and lets their files change before its restore.
//!
//! CRIU refuses to restore an open file whose size, mode or build id differs from what it noted. Other sandboxes write
//! in a volume too, so those notes are taken out. The fields' numbers are those of CRIU's `fdinfo.proto` and
//! `regfile.proto`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use prost::Message;

use super::images::{FILES, entries_in, write};
use crate::runtimes::oci::stage;
use crate::runtimes::process::{SavedMount, Slot, slot_of};

#[derive(Message)]
struct OpenFile {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(uint32, required, tag = "2")]
    id: u32,
    #[prost(message, optional, tag = "3")]
    regular: Option<RegularFile>,
}

/// This has all the fields but those that CRIU checks.
#[derive(Message)]
struct RegularFile {
    #[prost(uint32, required, tag = "1")]
    id: u32,
    #[prost(uint32, required, tag = "2")]
    flags: u32,
    #[prost(uint64, required, tag = "3")]
    position: u64,
    #[prost(bytes = "vec", required, tag = "5")]
    owner: Vec<u8>,
    #[prost(bytes = "vec", required, tag = "6")]
    path: Vec<u8>,
    #[prost(sint32, optional, tag = "7")]
    mount: Option<i32>,
    #[prost(bool, optional, tag = "9")]
    is_external: Option<bool>,
}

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
