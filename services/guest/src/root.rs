//! Writes what programs expect of a machine, so that none of the host's own files need be shown.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use sandfleet_guest_protocol::handover::{HOST_NAME, PLACEHOLDER, Setup, USER_ID};

use crate::users::{act_as, is_root};

const HOME: &str = "/home/user";
const HOSTS: &str = "/etc/hosts";
const MAX_HOSTS_BYTES: u64 = 1 << 20;
const NOBODY: u32 = 65_534;

static IS_BARE: AtomicBool = AtomicBool::new(false);

/// For a root that has only the host's `/usr`. Its files are the user's, also in a machine, where the guest is root.
pub(crate) fn make_bare() -> io::Result<()> {
    IS_BARE.store(true, Ordering::Relaxed);
    let root = if is_root() { ["root:x:0:0::/:/bin/sh\n", "root:x:0:\n"] } else { ["", ""] };
    act_as(USER_ID, USER_ID, || write_bare(root))?
}

/// bubblewrap's user is nobody in the snapshots that its worker makes.
pub(crate) fn owner_in_snapshot(id: u32) -> u32 {
    if id == NOBODY && IS_BARE.load(Ordering::Relaxed) { USER_ID } else { id }
}

fn write_bare([root_user, root_group]: [&str; 2]) -> io::Result<()> {
    for folder in [HOME, "/etc", "/var/tmp", "/tmp"] {
        fs::create_dir_all(folder)?;
    }
    let users = format!("user:x:{USER_ID}:{USER_ID}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n");
    fs::write("/etc/passwd", users + root_user)?;
    fs::write("/etc/group", format!("user:x:{USER_ID}:\nnogroup:x:65534:\n{root_group}"))
}

/// For any root, once its files are there. An odd image, or a snapshot of a full disk, must still start.
pub(crate) fn finish(setup: &Setup) {
    if setup.has_image {
        write_missing(setup);
    } else {
        let _ = act_as(USER_ID, USER_ID, || write_missing(setup));
    }
}

fn write_missing(setup: &Setup) {
    let _ = fs::remove_dir(PLACEHOLDER);
    if fs::create_dir("/tmp").is_ok() {
        let _ = fs::set_permissions("/tmp", Permissions::from_mode(0o1777));
    }
    for folder in ["/etc"].into_iter().chain(setup.workdir.as_deref()) {
        let _ = fs::create_dir_all(folder);
    }
    let _ = name_this_host();
    name_resolver(setup.resolv_conf.as_deref());
}

pub(crate) fn name_resolver(resolv_conf: Option<&str>) {
    if let Some(resolv_conf) = resolv_conf {
        let _ = replace("/etc/resolv.conf", resolv_conf);
    }
}

/// The image's own lines stay.
fn name_this_host() -> io::Result<()> {
    let mut hosts = String::new();
    if fs::symlink_metadata(HOSTS).is_ok_and(|file| file.is_file()) {
        File::open(HOSTS)?.take(MAX_HOSTS_BYTES).read_to_string(&mut hosts)?;
    }
    let own = format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n");
    if hosts.contains(&own) { Ok(()) } else { replace(HOSTS, &(own + &hosts)) }
}

/// An image may have a link or a pipe there.
fn replace(path: &str, text: &str) -> io::Result<()> {
    let _ = fs::remove_file(path);
    File::create_new(path)?.write_all(text.as_bytes())
}
