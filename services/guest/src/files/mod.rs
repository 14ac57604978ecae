//! The sandbox's files.
//!
//! Calls run with the guest's own rights. Their user sets only who owns what they make, and where relative
//! paths start.

mod attributes;
mod download;
mod entry;
mod multipart;
mod new_file;
mod pack;
mod rpc;
mod staging;
mod threads;
mod unpack;
mod upload;
mod walk;
mod watch;
mod watchers;

use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::Path;

use sandfleet_guest_protocol::{Disk, FileQuery, RpcCode, RpcError};

pub(crate) use self::download::download;
pub(crate) use self::pack::send_archive;
pub(crate) use self::rpc::call;
pub(crate) use self::unpack::receive_archive;
pub(crate) use self::upload::upload;
pub(crate) use self::watchers::Watchers;
use crate::users::{User, is_root};

/// As much as is read or written at a time.
const CHUNK_BYTES: usize = 64 << 10;

/// Whom a plain HTTP call is for, and what it names.
type Target = (User, FileQuery);

pub(crate) fn disk() -> Result<Disk, RpcError> {
    let root = Path::new("/");
    let figures = rustix::fs::statvfs(root).map_err(io::Error::from).map_err(cannot("measure", root))?;
    let bytes = |blocks: u64| blocks.saturating_mul(figures.f_frsize);
    Ok(Disk { used: bytes(figures.f_blocks.saturating_sub(figures.f_bfree)), total: bytes(figures.f_blocks) })
}

/// Makes what is missing of `path`, for `user`.
fn make_folders(path: &Path, user: &User) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(folder) {
            Ok(()) if is_root() => lchown(folder, Some(user.uid), Some(user.gid))?,
            // Another call has just made it.
            Err(_) if folder.is_dir() => {}
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(io::Error::other(format!("{folder:?} exists, and is not a folder")));
            }
            made => made?,
        }
    }
    Ok(())
}

fn make_parents(path: &Path, user: &User) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_folders(parent, user))
}

/// Whether the error means that nothing is at the path.
fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn cannot(verb: &str, path: &Path) -> impl Fn(io::Error) -> RpcError {
    move |error| {
        let (code, advice) = match (error.kind(), error.raw_os_error()) {
            _ if is_missing(&error) => (RpcCode::NotFound, ""),
            (ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem, _) => {
                (RpcCode::PermissionDenied, "")
            }
            (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => {
                (RpcCode::DiskFull, ": remove files, or use a larger sandbox")
            }
            (_, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => (RpcCode::ResourceExhausted, ""),
            (_, Some(libc::EIO)) => (RpcCode::Internal, ""),
            _ => (RpcCode::InvalidArgument, ""),
        };
        RpcError::new(code, format!("cannot {verb} {path:?}: {error}{advice}"))
    }
}
