//! Extended attributes and devices. Root in a machine may make any, as containers need, and none of them may mean
//! anything to the host. So they are kept as plain attributes of the user's, and a device as an empty file with one.

use std::os::fd::AsFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, Mode, OFlags, XattrFlags, fgetxattr, flistxattr, fsetxattr, openat, unlinkat};
use rustix::io::Errno;

use super::protocol::{Outcome, numbers};

const OWN_PREFIX: &[u8] = b"user.sandfleet.machine.";
/// Its value is the device's type and number. No name of a machine's leads to it.
const DEVICE: &[u8] = b"user.sandfleet.machine.device";
/// The host's kernel ties it to the sandbox's user namespace, and clears it at a write.
const CAPABILITIES: &[u8] = b"security.capability";
/// Linux's bound on a value, and on the list of names.
const MAX_BYTES: usize = 64 << 10;

fn is_kept_as_it_is(name: &[u8]) -> bool {
    name == CAPABILITIES
        || (name.starts_with(b"user.")
            && !name.starts_with(b"user.overlay.")
            && !name.starts_with(OWN_PREFIX))
}

pub(super) fn name_on_host(name: &[u8]) -> Outcome<Vec<u8>> {
    if is_kept_as_it_is(name) {
        Ok(name.to_vec())
    } else if [&b"user."[..], b"trusted.", b"security."].iter().any(|space| name.starts_with(space)) {
        Ok([OWN_PREFIX, name].concat())
    } else {
        Err(Errno::OPNOTSUPP)
    }
}

pub(super) fn get(file: impl AsFd, name: &[u8]) -> Outcome<Vec<u8>> {
    let mut value = Vec::with_capacity(MAX_BYTES);
    fgetxattr(file, &name_on_host(name)?[..], spare_capacity(&mut value))?;
    Ok(value)
}

pub(super) fn list(file: impl AsFd) -> Outcome<Vec<u8>> {
    let (mut on_host, mut names) = (Vec::<u8>::with_capacity(MAX_BYTES), Vec::new());
    flistxattr(file, spare_capacity(&mut on_host))?;
    for name in on_host.split(|&byte| byte == 0).filter(|&name| name != DEVICE) {
        if let Some(name) = name.strip_prefix(OWN_PREFIX).or(is_kept_as_it_is(name).then_some(name)) {
            names.extend_from_slice(name);
            names.push(0);
        }
    }
    Ok(names)
}

/// A machine asks with no `room` to learn the size.
pub(super) fn reply(bytes: Vec<u8>, room: usize) -> Outcome<Vec<u8>> {
    match room {
        0 => Ok(numbers(&[], &[bytes.len() as u32, 0])),
        _ if bytes.len() > room => Err(Errno::RANGE),
        _ => Ok(bytes),
    }
}

pub(super) fn is_device(mode: u32) -> bool {
    matches!(mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK)
}

pub(super) fn make_device(folder: impl AsFd, name: &[u8], mode: u32, device: u32) -> Outcome<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = openat(&folder, name, flags, Mode::from_raw_mode(mode))?;
    let marked = fsetxattr(file, DEVICE, &numbers(&[], &[mode & libc::S_IFMT, device]), XattrFlags::empty());
    marked.or_else(|error| unlinkat(&folder, name, AtFlags::empty()).and(Err(error)))
}

/// The type and the number of the device that an empty file stands for.
pub(super) fn device_at(folder: impl AsFd, name: &[u8]) -> Option<(u32, u32)> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut value = [0_u8; 8];
    fgetxattr(openat(folder, name, flags, Mode::empty()).ok()?, DEVICE, &mut value[..]).ok()?;
    let (kind, device) =
        (u32::from_le_bytes(*value.first_chunk()?), u32::from_le_bytes(*value.last_chunk()?));
    is_device(kind).then_some((kind & libc::S_IFMT, device))
}
