//! Whose a volume's files are on the shared file system.
//!
//! NFS has no mounts that map ids. So every sandbox with volumes has the same users on the host, whatever its driver.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, Gid, Uid, chownat};
use rustix::process::geteuid;
use sandfleet_guest_protocol::handover::USER_ID;
use sandfleet_images::{FIRST_HOST_ID, ID_COUNT, NOBODY};

use crate::host_users::has_every_user_id;

#[derive(Clone, Copy)]
pub(super) enum Owners {
    /// Those of an image.
    Mapped,
    /// The agent is root in a container, and all its sandboxes are that one user.
    Nobody,
    /// The agent is no root, and its sandboxes are its own user.
    Agent,
}

impl Owners {
    pub fn of_this_agent() -> Self {
        match (geteuid().is_root(), has_every_user_id()) {
            (true, true) => Self::Mapped,
            (true, false) => Self::Nobody,
            (false, _) => Self::Agent,
        }
    }

    pub fn in_sandbox(self, host_id: u32) -> u32 {
        match self {
            Self::Mapped => host_id.checked_sub(FIRST_HOST_ID).filter(|&id| id < ID_COUNT).unwrap_or(NOBODY),
            Self::Nobody | Self::Agent => USER_ID,
        }
    }

    /// The ids are as a sandbox sees them. `file` may have been opened for its path alone.
    pub fn give(self, file: impl AsFd, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let on_host = |id: u32| match self {
            Self::Mapped if id < ID_COUNT => Ok(Some(FIRST_HOST_ID + id)),
            Self::Nobody if id == USER_ID => Ok(Some(NOBODY)),
            Self::Agent if id == USER_ID => Ok(None),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!(
                    "the worker's agent is not root, so every file belongs to {USER_ID}: leave uid and gid out"
                ),
            )),
        };
        let (uid, gid) = (uid.map(on_host).transpose()?.flatten(), gid.map(on_host).transpose()?.flatten());
        if uid.is_some() || gid.is_some() {
            chownat(file, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
        }
        Ok(())
    }
}
