//! One virtual machine: its shape, its few devices, and the command that runs it.
//!
//! A saved machine is restored only into the same devices. To change them, raise `DEVICES_VERSION`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::net::sockopt::{set_socket_send_buffer_size, set_socket_send_buffer_size_force};
use serde::{Deserialize, Serialize};

use super::accelerator::Accelerator;
use super::jail::Jail;
use super::program::{FIRMWARE_FOLDER, PROGRAM_PATH, Program};
use super::{files, kernel, monitor};
use crate::network::addresses::{MTU, SANDBOX_MAC};
use crate::runtime::BootSpec;
use crate::runtimes::process::{FROM_GUEST, Folder, Inside, TO_GUEST};

pub(super) const DEVICES_VERSION: u32 = 1;
/// Every later QEMU still has this version of the board.
const BOARD: &str = "pc-q35-8.2,memory-backend=ram,sata=off,usb=off,smbus=off,i8042=off,vmport=off,smm=off,hpet=off,\
                     dump-guest-core=off,mem-merge=off,suppress-vmdesc=on";
const SECCOMP: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// The card has no queue for commands, and no option ROM.
const NETWORK_CARD: &str = "virtio-net-pci,disable-legacy=on,netdev=link,romfile=,ctrl_vq=off,ctrl_rx=off,\
                            ctrl_rx_extra=off,ctrl_vlan=off,ctrl_mac_addr=off,ctrl_guest_offloads=off,guest_announce=off";
const MAX_CPUS: u32 = 128;
/// For QEMU, an emulator's translations, the file server and the uplink.
const HELPERS_MIB: u32 = 192;
/// The page tables of the host and of KVM, and the file server's table of the files that the machine has cached.
const MIB_PER_MIB_OF_TABLES: u32 = 24;
/// Frames that wait between a machine and its uplink, each way.
const LINK_BUFFER_BYTES: usize = 1 << 20;

/// In the sandbox's folder. It is all that QEMU sees of that, at `SHOWN_AT`.
const FOLDER: &str = "machine";
pub(super) const SHOWN_AT: &str = "/run";
const CHANNEL_PIPES: [(&str, &str); 2] = [("channel.in", TO_GUEST), ("channel.out", FROM_GUEST)];
/// In the sandbox's folder, and beside a dump.
const DESCRIPTION: &str = "qemu.json";
/// In the jail.
const RAM_PATH: &str = "/ram";
const KERNEL_PATH: &str = "/kernel";
const INITRAMFS_PATH: &str = "/initramfs";

/// QEMU has the monitor's pipes from its first instant, so that its end can be told from a slow start.
const MONITOR_FDS: [RawFd; 2] = [3, 4];
const FILES_FD: RawFd = 5;
const LINK_FD: RawFd = 6;
pub(super) const INCOMING_FD: RawFd = 7;
/// The same as standard error, which QEMU does not take for a device.
const CONSOLE_FD: RawFd = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Shape {
    pub ram_mib: u32,
    pub cpus: u32,
}

impl Shape {
    pub fn of(spec: &BootSpec) -> Self {
        Self { ram_mib: kernel::ram_mib(spec.limits.memory_mib), cpus: cpus_for(spec) }
    }

    pub fn ram_bytes(self) -> u64 {
        u64::from(self.ram_mib) << 20
    }
}

/// The cgroup holds them to the part of a CPU that is the limit.
pub(super) fn cpus_for(spec: &BootSpec) -> u32 {
    let of_host = rustix::thread::sched_getaffinity(None).map_or(MAX_CPUS, |cpus| cpus.count());
    spec.limits.cpu_millis.div_ceil(1000).min(of_host).clamp(1, MAX_CPUS)
}

pub(super) fn host_memory_mib(memory_mib: u32) -> u32 {
    let ram_mib = kernel::ram_mib(memory_mib);
    ram_mib.saturating_add(ram_mib / MIB_PER_MIB_OF_TABLES).saturating_add(HELPERS_MIB)
}

/// What the agent must know of a machine to save and restore it.
#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub shape: Shape,
    /// The name of its `Format`.
    pub format: String,
    /// The machine's kernel had counted these by its last save, and goes on from there.
    pub refused_forks: u64,
    pub kills_for_memory: u64,
}

impl Description {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(folder.join(DESCRIPTION))?)?);
        read().context("cannot read what kind of machine it is")
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(DESCRIPTION), serde_json::to_vec(self)?)
    }
}

pub(super) fn look_inside(folder: &Folder) -> Inside {
    let report = files::report(folder);
    let earlier = Description::read(folder.path()).ok();
    Inside {
        memory_bytes: report.memory_bytes,
        cache_bytes: report.cache_bytes,
        tasks: report.tasks,
        cpu_time: Duration::from_micros(report.cpu_micros),
        refused_forks: report.refused_forks.saturating_sub(earlier.as_ref().map_or(0, |it| it.refused_forks)),
        kills_for_memory: report.kills_for_memory.saturating_sub(earlier.map_or(0, |it| it.kills_for_memory)),
    }
}

/// It has the machine's pipes.
pub(super) fn folder_in(sandbox: &Folder) -> PathBuf {
    sandbox.path().join(FOLDER)
}

/// Only QEMU can reach such a file, since the sandbox's folder is closed.
pub(super) fn open_to_qemu(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o666))
}

pub(super) enum Memory<'a> {
    /// The machine boots, and leaves its memory in the file `ram`.
    Boot { ram: &'a Path, kernel: &'a Path, initramfs: &'a [u8] },
    /// The machine has a private copy of each page of that file that it writes.
    Booted { ram: &'a Path },
    /// All of the memory comes with the machine's state.
    Empty,
}

pub(super) struct Machine<'a> {
    pub program: &'a Program,
    pub accelerator: Accelerator,
    pub shape: Shape,
    pub memory: Memory<'a>,
    pub folder: &'a Folder,
    /// To the file server.
    pub files: UnixStream,
}

/// The agent's ends.
pub(super) struct Sockets {
    /// Each datagram is an Ethernet frame.
    pub link: UnixDatagram,
    /// Takes the state of a machine that does not boot.
    pub incoming: UnixStream,
}

impl Machine<'_> {
    /// Gives the command, which must be the next and last that this thread runs. `detach` gives it the files under their
    /// numbers. The thread has the stage, and has left the host's network.
    #[expect(unsafe_code, reason = "only code between fork and exec can copy the child's standard error")]
    pub fn prepare(
        self,
        detach: impl FnOnce(&mut Command, Vec<(RawFd, File)>) -> io::Result<()>,
    ) -> anyhow::Result<(Command, Sockets)> {
        let jail = Jail::build(self.program, self.accelerator.device()?)?;
        let mut own_files = make_pipes(self.folder).context("cannot make the pipes of its machine")?;
        jail.show(&folder_in(self.folder), SHOWN_AT)?;
        let mut command = Command::new(PROGRAM_PATH);
        command.args(self.accelerator.arguments()).args(devices(self.shape));
        self.add_memory(&jail, &mut command).context("cannot give its machine memory")?;

        let ((link, own_link), (incoming, own_incoming)) = (make_link()?, UnixStream::pair()?);
        let sockets: [(RawFd, OwnedFd); 3] =
            [(FILES_FD, self.files.into()), (LINK_FD, own_link.into()), (INCOMING_FD, own_incoming.into())];
        own_files.extend(sockets.map(|(number, socket)| (number, File::from(socket))));
        detach(&mut command, own_files)?;
        let copy_stderr = || {
            // SAFETY: nothing in the child uses what had that number before.
            let result = unsafe { libc::dup2(libc::STDERR_FILENO, CONSOLE_FD) };
            if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: `copy_stderr` makes one system call.
        unsafe { command.pre_exec(copy_stderr) };
        jail.lock(&mut command)?;
        Ok((command, Sockets { link, incoming }))
    }

    fn add_memory(&self, jail: &Jail, command: &mut Command) -> io::Result<()> {
        let backend = match self.memory {
            Memory::Boot { ram, kernel, initramfs } => {
                jail.show_writable(ram, RAM_PATH)?;
                // Some hosts let only root read their kernels.
                jail.write(KERNEL_PATH, &fs::read(kernel)?)?;
                jail.write(INITRAMFS_PATH, initramfs)?;
                command.args(["-kernel", KERNEL_PATH, "-initrd", INITRAMFS_PATH, "-append"]);
                command.arg(format!("{} {}", kernel::COMMAND_LINE, self.accelerator.kernel_options()));
                format!("memory-backend-file,mem-path={RAM_PATH},share=on")
            }
            Memory::Booted { ram } => {
                jail.show(ram, RAM_PATH)?;
                format!("memory-backend-file,mem-path={RAM_PATH},share=off,readonly=on,rom=off")
            }
            Memory::Empty => "memory-backend-ram".to_owned(),
        };
        if !matches!(self.memory, Memory::Boot { .. }) {
            command.args(["-incoming", "defer"]);
        }
        command.arg("-object").arg(format!("{backend},id=ram,size={}M", self.shape.ram_mib));
        Ok(())
    }
}

fn devices(Shape { ram_mib, cpus }: Shape) -> Vec<String> {
    let mac = SANDBOX_MAC.map(|byte| format!("{byte:02x}")).join(":");
    let words = format!(
        "-nodefaults -no-user-config -display none -no-reboot -sandbox {SECCOMP} -L {FIRMWARE_FOLDER}
         -machine {BOARD} -m {ram_mib}M -smp {cpus} -device vmgenid
         -chardev pipe,id=monitor,path={SHOWN_AT}/monitor -mon monitor,mode=control
         -add-fd fd={CONSOLE_FD},set=1 -chardev file,id=console,path=/dev/fdset/1,append=on
         -device isa-serial,chardev=console
         -device virtio-serial-pci,disable-legacy=on,max_ports=3
         -chardev pipe,id=channel,path={SHOWN_AT}/channel -device virtserialport,chardev=channel,name=channel,nr=1
         -chardev socket,id=files,fd={FILES_FD} -device virtserialport,chardev=files,name=files,nr=2
         -netdev dgram,id=link,local.type=fd,local.str={LINK_FD} -device {NETWORK_CARD},mac={mac},host_mtu={MTU}"
    );
    words.split_whitespace().map(str::to_owned).collect()
}

/// Gives those of the monitor, for QEMU. It opens all four for both reading and writing, so none ends with the agent.
fn make_pipes(sandbox: &Folder) -> io::Result<Vec<(RawFd, File)>> {
    let folder = folder_in(sandbox);
    fs::create_dir(&folder)?;
    for (name, original) in CHANNEL_PIPES {
        match fs::hard_link(sandbox.path().join(original), folder.join(name)) {
            // A machine that only boots has no guest.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                mkfifoat(CWD, folder.join(name), Mode::empty())?
            }
            linked => linked?,
        }
        open_to_qemu(&folder.join(name))?;
    }
    let make = |(number, name)| {
        let path = folder.join(name);
        mkfifoat(CWD, &path, Mode::empty())?;
        open_to_qemu(&path)?;
        io::Result::Ok((number, File::options().read(true).write(true).open(path)?))
    };
    MONITOR_FDS.into_iter().zip(monitor::PIPES).map(make).collect()
}

fn make_link() -> io::Result<(UnixDatagram, UnixDatagram)> {
    let ends = UnixDatagram::pair()?;
    for end in [&ends.0, &ends.1] {
        end.set_nonblocking(true)?;
        set_socket_send_buffer_size_force(end, LINK_BUFFER_BYTES)
            .or_else(|_| set_socket_send_buffer_size(end, LINK_BUFFER_BYTES))?;
    }
    Ok(ends)
}
