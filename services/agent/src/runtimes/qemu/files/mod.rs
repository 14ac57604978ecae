//! A machine's files. It has no disk: a confined process of the host's serves it its root, its volumes, the guest's
//! program and the files of the handover, by FUSE over a serial port.
//!
//! So the host parses no file system that a sandbox has written, a sandbox's files are saved and limited as under any
//! driver, and a machine moves with its volumes open, which 9p forbids and virtiofs allows only in its latest versions.
//! This file is the agent's side, and `server` is where the process begins.

mod confinement;
mod export;
mod extended;
mod listings;
mod nodes;
mod operations;
mod protocol;
mod server;
mod state;
mod tree;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt, fchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, absolute};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use sandfleet_guest_protocol::machine::{
    Link, MAX_REPORT_BYTES, MOUNTS_FILE, MachineSetup, REPORT_FILE, Report, SLOTS_FOLDER,
};
use sandfleet_guest_protocol::mounts::MountPlan;
use sandfleet_images::FIRST_HOST_ID;

use self::export::Plan;
pub use self::protocol::names_in_file_request;
pub use self::server::run_file_server;
use self::server::{CONTROL_FD, PORT_FD, RESET, SAVE, STATE_FD};
use super::kernel::Kernel;
use super::timed::Timed;
use crate::cgroups::{Cgroup, MAX_TASKS};
use crate::child::{self, OWN_PROGRAM, complaint_in};
use crate::guest::STEP_TIMEOUT;
use crate::network::addresses::{GATEWAY, LINK_PREFIX, SANDBOX};
use crate::runtime::BootSpec;
use crate::runtimes::process::{Binder, DUMP_TIMEOUT, Folder, SLOTS_MOUNT_POINT, check_room, system_paths};

const WORD: &str = "file-server";
/// In the sandbox's folder.
const CONTROL_SOCKET: &str = "files.sock";
const COMPLAINT_FILE: &str = "files.log";
/// In a dump of memory.
const STATE_FILE: &str = "file-server";
/// For a server that waits for a shared file system.
const ANSWER_TIMEOUT: Duration = Duration::from_mins(1);
const REPORT_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A report can be read while it is written.
const REPORT_ATTEMPTS: usize = 3;

pub(super) struct Export<'a> {
    pub folder: &'a Folder,
    pub kernel: &'a Kernel,
    /// A folder of the `GuestPrograms`.
    pub guest: &'a Path,
    /// With none the machine boots for an image. Otherwise the stage has its root and its slots.
    pub sandbox: Option<Sandbox>,
    /// The folder that [`save`] wrote in, for a machine that is restored.
    pub saved: Option<&'a Path>,
    pub cgroup_join_files: Vec<File>,
}

pub(super) struct Sandbox {
    pub spec: BootSpec,
    pub has_network: bool,
}

/// The server touches no file and sends nothing until this is dropped.
pub(super) struct Hold {
    _connection: Timed<UnixStream>,
    pub saved_bytes: u64,
}

/// A socket's path may have 107 bytes, so it is reached through a descriptor of its folder.
fn at_control_socket<T>(folder: &Folder, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder.path())?;
    open(format!("/proc/self/fd/{}/{CONTROL_SOCKET}", folder.as_raw_fd()))
}

fn send_order(folder: &Folder, order: u8) -> anyhow::Result<UnixStream> {
    let mut server = at_control_socket(folder, UnixStream::connect).context("its file server has ended")?;
    server.write_all(&[order])?;
    Ok(server)
}

/// Gives QEMU's end of the port, with which the server ends. This blocks, and needs tokio's context.
pub(super) fn spawn(export: Export<'_>) -> anyhow::Result<UnixStream> {
    let Export { folder, kernel, guest, sandbox, saved, cgroup_join_files } = export;
    for name in [REPORT_FILE, MOUNTS_FILE] {
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(folder.path().join(name))?;
        // A full disk then loses no report.
        file.write_all(&[b' '; MAX_REPORT_BYTES])?;
        fchown(&file, Some(FIRST_HOST_ID), Some(FIRST_HOST_ID))?;
    }
    let plan = Plan {
        folder: absolute(folder.path())?,
        guest: absolute(guest)?,
        modules: kernel.modules.clone(),
        release: kernel.release.clone(),
        is_bare: sandbox.as_ref().is_some_and(|sandbox| !sandbox.spec.needs_image()),
        setup: sandbox.map(|Sandbox { spec, has_network }| MachineSetup {
            memory_bytes: spec.memory_bytes(),
            shared_memory_bytes: spec.shared_memory_bytes(),
            max_tasks: MAX_TASKS,
            network: has_network.then_some(Link { address: SANDBOX, prefix: LINK_PREFIX, gateway: GATEWAY }),
            host_paths: system_paths()
                .filter(|(_, target)| !spec.needs_image() && target.is_none())
                .map(|(path, _)| path.to_owned())
                .collect(),
        }),
        is_restored: saved.is_some(),
    };
    let (port, for_qemu) = UnixStream::pair()?;
    let control = at_control_socket(folder, UnixListener::bind)?;
    let state = saved.map(|saved| File::open(saved.join(STATE_FILE))).transpose()?;
    let inherited = [(PORT_FD, OwnedFd::from(port)), (CONTROL_FD, control.into())];
    let inherited = inherited.into_iter().chain(state.map(|state| (STATE_FD, state.into())));

    let (complaint, (mut ready, for_ready)) = (folder.path().join(COMPLAINT_FILE), io::pipe()?);
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0("sandfleet").args([WORD, &serde_json::to_string(&plan)?]);
    command.stdin(Stdio::null()).stdout(for_ready).stderr(File::create(&complaint)?);
    child::detach(&mut command, cgroup_join_files, inherited)?;
    // tokio reaps a child that was dropped.
    drop(tokio::process::Command::from(command).spawn().context("cannot start its file server")?);
    if ready.read_exact(&mut [0]).is_err() {
        bail!(complaint_in(&fs::read(complaint)?).unwrap_or_else(|| "its file server was killed".to_owned()));
    }
    Ok(for_qemu)
}

/// For a machine that has been stopped. A file with holes can be of any size, hence `most_bytes`. This blocks.
pub(super) fn save(folder: &Folder, into: &Path, most_bytes: u64, room_bytes: u64) -> anyhow::Result<Hold> {
    let (mut server, mut length) = (Timed::new(send_order(folder, SAVE)?, ANSWER_TIMEOUT)?, [0; 8]);
    server.read_exact(&mut length).context("its file server does not answer")?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= most_bytes, "the deleted files that it has open are larger than its disk: close them");
    check_room(length, room_bytes)?;
    server.restart(DUMP_TIMEOUT);
    let copied = io::copy(&mut (&mut server).take(length), &mut File::create(into.join(STATE_FILE))?)?;
    ensure!(copied == length, "a deleted file that it has open cannot be read");
    Ok(Hold { _connection: server, saved_bytes: length })
}

/// What the machine last said of its sandbox, which is not to be trusted.
pub(crate) fn report(folder: &Folder) -> Report {
    let read = || -> Option<Report> {
        let mut bytes = [0; MAX_REPORT_BYTES];
        let length = File::open(folder.path().join(REPORT_FILE)).ok()?.read_at(&mut bytes, 0).ok()?;
        match bytes[0] {
            b' ' => Some(Report::default()),
            _ => serde_json::Deserializer::from_slice(&bytes[..length]).into_iter().next()?.ok(),
        }
    };
    (0..REPORT_ATTEMPTS).find_map(|_| read()).unwrap_or_default()
}

/// The file server has the mounts on the host, and the machine's supervisor those inside.
pub(super) struct Volumes;

impl Binder for Volumes {
    fn file_server(&self, cgroup: &Cgroup) -> Option<i32> {
        let start = format!("sandfleet\0{WORD}\0");
        let is_server = |pid: &i32| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|words| words.starts_with(start.as_bytes()))
        };
        cgroup.members().into_iter().find(is_server)
    }

    fn run(&self, folder: &Folder, _: &Path, plan: &MountPlan) -> anyhow::Result<()> {
        debug_assert_eq!(SLOTS_MOUNT_POINT.strip_prefix('/'), Some(SLOTS_FOLDER));
        let id = rand::random::<u64>().max(1);
        let order = serde_json::to_vec(&serde_json::json!({"id": id, "plan": plan}))?;
        File::options().write(true).open(folder.path().join(MOUNTS_FILE))?.write_all(&order)?;
        send_order(folder, RESET)?;
        let give_up_at = Instant::now() + STEP_TIMEOUT;
        loop {
            match report(folder) {
                Report { mount_order, mount_error: None, .. } if mount_order == id => return Ok(()),
                Report { mount_order, mount_error: Some(error), .. } if mount_order == id => {
                    bail!("its machine says: {error:?}")
                }
                _ => ensure!(Instant::now() < give_up_at, "its machine does not answer"),
            }
            std::thread::sleep(REPORT_POLL_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::Uid;

    use super::*;

    #[test]
    fn a_state_larger_than_its_sandbox_is_refused_before_any_is_written() {
        let home = tempfile::tempdir().unwrap();
        let folder = Folder::new(home.path(), Uid(0));
        fs::create_dir(folder.path()).unwrap();
        let control = at_control_socket(&folder, UnixListener::bind).unwrap();
        std::thread::spawn(move || {
            for mut agent in control.incoming().take(2).map(Result::unwrap) {
                agent.write_all(&[&5_u64.to_le_bytes()[..], b"state"].concat()).unwrap();
                let _ = io::copy(&mut agent, &mut io::sink());
            }
        });
        let saved =
            |most_bytes| save(&folder, home.path(), most_bytes, u64::MAX).map(|held| held.saved_bytes);
        assert!(saved(4).unwrap_err().to_string().contains("larger than its disk"));
        assert!(!home.path().join(STATE_FILE).exists());
        assert_eq!(saved(5).unwrap(), 5);
        assert_eq!(fs::read(home.path().join(STATE_FILE)).unwrap(), b"state");
    }
}
