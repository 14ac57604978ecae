//! Has CRIU restore a sandbox on the stage that runc would have started it from.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, anyhow};
use rustix::fs::{Mode, OFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::rpc::{Inherited, Options, RESTORE};
use super::volumes;
use super::worker::{FILE_KEYS, FIRST_FREE_FD, Worker};
use crate::cgroups::Cgroup;
use crate::host_users::sandbox_user;
use crate::netlink;
use crate::runtimes::oci::stage;
use crate::runtimes::process::{GUEST_FILES, Launch, Launched, Restorer};
use crate::runtimes::runc::mounts;

struct Restore {
    worker: Worker,
    criu_pid: u32,
    cgroup: Cgroup,
}

pub(in crate::runtimes::runc) fn restore(launch: Launch) -> anyhow::Result<Launched> {
    let (images, cgroup) =
        launch.memory.clone().zip(launch.cgroup.clone()).context("it has no memory or no cgroup")?;
    make_readable(&images)?;
    mounts::mount_empty()?;
    let (mut worker, descriptors) = Worker::new(&launch.folder, &images, sandbox_user())?;
    let mut descriptors = Vec::from(descriptors);
    let keys: BTreeMap<String, String> = serde_json::from_slice(&fs::read(images.join(FILE_KEYS))?)?;
    let mut inherited = Vec::new();
    for (descriptor, name) in (FIRST_FREE_FD..).zip(GUEST_FILES) {
        // CRIU opens each anew, as the guest had it.
        let file =
            rustix::fs::open(launch.folder.path().join(name), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        descriptors.push((descriptor, file));
        let own_keys = keys.iter().filter(|(_, file)| *file == name);
        inherited.extend(own_keys.map(|(key, _)| Inherited { key: key.clone(), descriptor }));
    }
    let mounts = mounts::external(&launch.spec).into_iter();
    let mounts =
        mounts.map(|mount| format!("mnt[{}]:{}", mount.mount_point.display(), mount.source.display()));
    let options = Options {
        root: Some(stage::path(stage::ROOT).display().to_string()),
        external: mounts.chain(launch.slots.iter().map(volumes::key_for_restore)).collect(),
        inherited,
        notify: true,
        ..Options::common()
    };

    let mut command = Worker::command()?;
    launch.prepare_restorer(&mut command, descriptors)?;
    worker.configure(&mut command);
    enter_cgroup_namespace(&mut command);
    let child = tokio::process::Command::from(command).spawn().context("cannot run criu")?;
    worker.begin(RESTORE, options)?;
    let restore = Restore { worker, criu_pid: child.id().context("criu has ended")?, cgroup };
    Ok(Launched { child, disk: None, restorer: Some(Box::new(restore)), machine: None })
}

/// The processes read their own images, as the sandbox's root. They can reach the folder only by its descriptor.
fn make_readable(images: &Path) -> io::Result<()> {
    fs::set_permissions(images, PermissionsExt::from_mode(0o755))?;
    fs::read_dir(images)?
        .try_for_each(|image| fs::set_permissions(image?.path(), PermissionsExt::from_mode(0o644)))
}

/// The sandbox inherits this namespace. CRIU makes none where it leaves cgroups alone.
#[expect(unsafe_code, reason = "only code between fork and exec can do it once the cgroups are joined")]
fn enter_cgroup_namespace(command: &mut Command) {
    // SAFETY: the closure makes one system call, whose flag leaves descriptors as they are.
    unsafe { command.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWCGROUP)?)) };
}

impl Restorer for Restore {
    fn until_network(&mut self) -> anyhow::Result<i32> {
        let pid = self.worker.until("setup-namespaces")?.pid;
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        let bringing_up = std::thread::Builder::new().spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            bring_loopback_up()
        });
        let outcome =
            bringing_up?.join().map_err(|_| anyhow!("the thread that sets its network has panicked"))?;
        outcome.context("cannot bring its loopback up").map(|()| pid)
    }

    fn finish(self: Box<Self>) -> anyhow::Result<()> {
        let Self { mut worker, criu_pid, cgroup } = *self;
        // The guest is in the sandbox's cgroups by now, and CRIU must not be frozen with it.
        std::thread::scope(|scope| {
            let releasing = std::thread::Builder::new().spawn_scoped(scope, || cgroup.release(criu_pid))?;
            worker.go_on()?;
            worker.until("pre-resume")?;
            anyhow::Ok(releasing.join().map_err(|_| anyhow!("the thread that moves criu has panicked"))??)
        })?;
        cgroup.set_frozen(true)?;
        worker.go_on()?;
        worker.until_done()
    }
}

#[expect(unsafe_code, reason = "there is no safe form of this ioctl")]
fn bring_loopback_up() -> io::Result<()> {
    let socket = netlink::open(None)?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    let flags = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let request = libc::ifreq { ifr_name: name, ifr_ifru: flags };
    // SAFETY: the kernel reads one `ifreq`.
    let result =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as libc::Ioctl, &raw const request) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
