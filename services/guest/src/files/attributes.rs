//! Extended attributes, and the metadata of uploads, which is kept in them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use hyper::HeaderMap;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, flistxattr, flistxattr_query, fremovexattr, fsetxattr};
use rustix::fs::{lgetxattr, lgetxattr_query, llistxattr, llistxattr_query};
use rustix::io::Errno;
use sandfleet_guest_protocol::{METADATA_PREFIX, RpcError};

pub(super) type Metadata = BTreeMap<String, String>;

/// The attributes that need no privilege.
pub(super) const USER_SPACE: &str = "user.";
/// How a tar names an attribute.
pub(super) const PAX_PREFIX: &str = "SCHILY.xattr.";
const METADATA_SPACE: &str = "user.e2b.";
const MAX_KEY_BYTES: usize = 255 - METADATA_SPACE.len();
const MAX_METADATA_BYTES: usize = 4096;

/// None if the file system keeps no attributes, or this one has just changed.
fn sized(
    size: Result<usize, Errno>,
    fill: impl FnOnce(&mut Vec<u8>) -> Result<usize, Errno>,
) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size.ok()?);
    (bytes.capacity() == 0 || fill(&mut bytes).is_ok()).then_some(bytes)
}

fn names(list: Option<Vec<u8>>, space: &str) -> Vec<String> {
    let list = list.unwrap_or_default();
    let names = list.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with(space)).map(str::to_owned).collect()
}

/// The attributes whose names start with `space`.
pub(super) fn read(path: &Path, space: &str) -> Vec<(String, Vec<u8>)> {
    let list = sized(llistxattr_query(path), |list| llistxattr(path, spare_capacity(list)));
    let with_value = |name: String| {
        let value =
            sized(lgetxattr_query(path, &name), |value| lgetxattr(path, &name, spare_capacity(value)))?;
        Some((name, value))
    };
    names(list, space).into_iter().filter_map(with_value).collect()
}

pub(super) fn metadata_of(path: &Path) -> Metadata {
    let pair = |(name, value): (String, Vec<u8>)| {
        (name[METADATA_SPACE.len()..].to_owned(), String::from_utf8_lossy(&value).into_owned())
    };
    read(path, METADATA_SPACE).into_iter().map(pair).collect()
}

pub(super) fn replace_metadata(file: &File, metadata: &Metadata) -> io::Result<()> {
    let list = sized(flistxattr_query(file), |list| flistxattr(file, spare_capacity(list)));
    for name in names(list, METADATA_SPACE) {
        fremovexattr(file, name)?;
    }
    for (key, value) in metadata {
        match fsetxattr(file, format!("{METADATA_SPACE}{key}"), value.as_bytes(), XattrFlags::empty()) {
            Err(Errno::NOTSUP) => {
                return Err(io::Error::other(
                    "its file system keeps no metadata (a tmpfs does from Linux 6.6): send none",
                ));
            }
            set => set?,
        }
    }
    Ok(())
}

pub(super) fn metadata_in(headers: &HeaderMap) -> Result<Metadata, RpcError> {
    let (mut metadata, mut bytes) = (Metadata::new(), 0);
    for name in headers.keys() {
        let Some(key) = name.as_str().strip_prefix(METADATA_PREFIX) else { continue };
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            return Err(RpcError::invalid(format!("{name}: a key must be 1 to {MAX_KEY_BYTES} bytes long")));
        }
        let value = headers[name].to_str().ok().filter(|value| !value.contains('\t'));
        let value = value.ok_or_else(|| RpcError::invalid(format!("{name}: must be printable ASCII")))?;
        bytes += METADATA_SPACE.len() + key.len() + value.len();
        metadata.insert(key.to_owned(), value.to_owned());
    }
    match bytes {
        ..=MAX_METADATA_BYTES => Ok(metadata),
        _ => Err(RpcError::invalid(format!(
            "the metadata takes {bytes} bytes: keep it to {MAX_METADATA_BYTES}"
        ))),
    }
}
