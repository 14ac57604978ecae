//! Device nodes, which the agent makes where they are missing. A container's `/dev` has at most a copy of the nodes
//! that its host had when it started, and so none for a loop device that the kernel adds later.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dev, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

/// Both drivers have a fixed number under this one, and the kernel loads them when their node is opened.
const MISC_MAJOR: u32 = 10;

pub(crate) fn tun() -> io::Result<&'static Path> {
    let path = Path::new("/dev/net/tun");
    ensure(path, FileType::CharacterDevice, 0o666, || Ok(makedev(MISC_MAJOR, 200)))?;
    Ok(path)
}

pub(crate) fn loop_control() -> io::Result<&'static Path> {
    let path = Path::new("/dev/loop-control");
    ensure(path, FileType::CharacterDevice, 0o600, || Ok(makedev(MISC_MAJOR, 237)))?;
    Ok(path)
}

pub(crate) fn loop_device(index: i32) -> io::Result<PathBuf> {
    let path = PathBuf::from(format!("/dev/loop{index}"));
    // The minor number is not the index where loop devices may have partitions.
    let number = || {
        let text = fs::read_to_string(format!("/sys/block/loop{index}/dev"))?;
        let parts = text.trim().split_once(':');
        let number = parts.and_then(|(major, minor)| Some(makedev(major.parse().ok()?, minor.parse().ok()?)));
        number.ok_or(ErrorKind::InvalidData.into())
    };
    ensure(&path, FileType::BlockDevice, 0o600, number)?;
    Ok(path)
}

fn ensure(
    path: &Path,
    kind: FileType,
    mode: u32,
    number: impl FnOnce() -> io::Result<Dev>,
) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let make = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        match mknodat(CWD, path, kind, Mode::from_raw_mode(mode), number()?) {
            // Another start was quicker.
            Err(Errno::EXIST) => Ok(()),
            made => made.map_err(io::Error::from).and_then(|()| {
                // The umask may have taken some away.
                fs::set_permissions(path, Permissions::from_mode(mode))
            }),
        }
    };
    make().map_err(|error: io::Error| {
        let why = format!(
            "there is no {}, and it cannot be made ({error}): load its driver, or make the agent's container privileged",
            path.display()
        );
        io::Error::new(error.kind(), why)
    })
}
