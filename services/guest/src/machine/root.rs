//! The mounts, devices and settings that a sandbox finds in its machine.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_move, mount_remount};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use sandfleet_guest_protocol::handover::HOST_NAME;
use sandfleet_guest_protocol::machine::{
    GUEST_FOLDER, MODULES_FOLDER, MachineSetup, ROOT_FOLDER, SLOTS_FOLDER,
};

use super::cgroup;
use super::paths::exported;

const NEW_ROOT: &str = "/sandbox";
const GUEST_MOUNT_POINT: &str = "/dev/.sandfleet";
/// For `modprobe -d /dev/.sandfleet-kernel`. What is under `/dev` is in no snapshot.
const MODULES_MOUNT_POINT: &str = "/dev/.sandfleet-kernel/lib/modules";
const LINKS: [(&str, &str); 4] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];
/// To open one of these loads its module. Each has its minor number and its mode.
const MISC_DEVICES: [(&str, u32, u32); 3] =
    [("fuse", 229, 0o666), ("net/tun", 200, 0o666), ("loop-control", 237, 0o600)];
const MISC_MAJOR: u32 = 10;
const SETTINGS: [(&str, &str); 4] = [
    // A program then meets the sandbox's limit as on any driver, and not the machine's size.
    ("vm/overcommit_memory", "1"),
    // A save of files alone has what was written through a mapping only once the kernel has passed it on.
    ("vm/dirty_expire_centisecs", "50"),
    ("vm/dirty_writeback_centisecs", "50"),
    // The first process loads modules, and some kernels would look for it elsewhere.
    ("kernel/modprobe", "/sbin/modprobe"),
];
const MAX_DESCRIPTORS: u64 = 1 << 19;
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Does what is the same for every sandbox.
#[expect(unsafe_code, reason = "there is no safe unshare")]
pub(super) fn prepare() -> io::Result<()> {
    for (name, value) in SETTINGS {
        fs::write(Path::new("/proc/sys").join(name), value)?;
    }
    rustix::system::sethostname(HOST_NAME.as_bytes())?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(MAX_DESCRIPTORS), maximum: Some(MAX_DESCRIPTORS) })?;
    // SAFETY: this flag leaves descriptors as they are.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;

    let slots = Path::new("/").join(SLOTS_FOLDER);
    for folder in [NEW_ROOT, "/dev/net", "/dev/pts", "/dev/shm", "/dev/mqueue"] {
        fs::create_dir_all(folder)?;
    }
    for (name, target) in LINKS {
        symlink(target, Path::new("/dev").join(name))?;
    }
    for (name, minor, mode) in MISC_DEVICES {
        let path = Path::new("/dev").join(name);
        // It is there already if its module is.
        let _ = mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(MISC_MAJOR, minor));
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    let options = c"newinstance,ptmxmode=0666,mode=0620,gid=5,max=256";
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
    let _ = mount("mqueue", "/dev/mqueue", "mqueue", PLAIN | MountFlags::NOEXEC, None);
    for (folder, mount_point, access) in [
        (GUEST_FOLDER, Path::new(GUEST_MOUNT_POINT), MountFlags::RDONLY),
        (MODULES_FOLDER, Path::new(MODULES_MOUNT_POINT), MountFlags::RDONLY),
        (SLOTS_FOLDER, slots.as_path(), MountFlags::empty()),
    ] {
        fs::create_dir_all(mount_point)?;
        mount_bind(exported(folder), mount_point)?;
        mount_remount(mount_point, MountFlags::BIND | PLAIN | access, "")?;
    }
    Ok(())
}

/// The root is moved over the initramfs, and not only entered, since containers need to `pivot_root` away from it.
pub(super) fn enter(setup: &MachineSetup) -> io::Result<()> {
    let shared_memory = CString::new(format!("mode=1777,size={}", setup.shared_memory_bytes))?;
    mount("tmpfs", "/dev/shm", "tmpfs", PLAIN, shared_memory.as_c_str())?;
    mount_bind(exported(ROOT_FOLDER), NEW_ROOT)?;
    chdir(NEW_ROOT)?;
    for folder in ["dev", "proc", "sys"] {
        // Only a root with no image can lack them.
        let _ = fs::create_dir(folder);
    }
    mount_bind_recursive("/dev", "dev")?;
    mount_bind("/sys", "sys")?;
    mount_move(".", "/")?;
    chroot(".")?;
    // As mounts, they are left out of archives, as under any driver. A saved root may have done away with one.
    for path in &setup.host_paths {
        let _ = mount_bind(path, path);
    }
    Ok(chdir("/")?)
}

/// For the guest, once it has the sandbox's namespaces.
pub(super) fn mount_own_views() -> io::Result<()> {
    mount("proc", "/proc", "proc", PLAIN | MountFlags::NOEXEC, None)?;
    Ok(mount("cgroup2", cgroup::MOUNT_POINT, "cgroup2", PLAIN | MountFlags::NOEXEC, None)?)
}
