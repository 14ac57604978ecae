//! What a machine's kernel starts with: the first process, its libraries, and the drivers with which it reaches the
//! file server. The same inputs give the same bytes.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use sandfleet_guest_protocol::machine::{EXPORT, GUEST_FOLDER, MACHINE_WORD};

use super::first_process::{self, module_lists};
use super::kernel::Kernel;
use crate::runtimes::process::GuestPrograms;

/// Every other module is loaded when a program needs it.
const MODULES: [&str; 4] = ["virtio_pci", "virtio_console", "virtio_net", "fuse"];
const FOLDERS: [&str; 7] = ["dev", "host", "lib", "modules", "proc", "sbin", "sys"];
const CONSOLE: [u32; 2] = [5, 1];

/// `guest` is a folder of the `GuestPrograms`.
pub(super) fn build(kernel: &Kernel, guest: &Path) -> anyhow::Result<Vec<u8>> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let mut archive = Archive::default();
    for folder in FOLDERS {
        archive.add(folder, libc::S_IFDIR, &[]);
    }
    archive.add_entry("dev/console", libc::S_IFCHR | 0o600, CONSOLE, &[]);
    archive.add("init", libc::S_IFREG, first_process::PROGRAM);
    archive.add("sbin/modprobe", libc::S_IFLNK, b"/init");

    let mut command = GuestPrograms::command(guest, &format!("{EXPORT}/{GUEST_FOLDER}"));
    command.push(MACHINE_WORD.to_owned());
    archive.add("command", libc::S_IFREG, command.join("\n").as_bytes());

    let names = fs::read_dir(guest)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut libraries: Vec<_> = names.filter(|name| name.contains(".so")).collect();
    libraries.sort();
    for name in libraries {
        archive.add(&format!("lib/{name}"), libc::S_IFREG, &read(&guest.join(&name))?);
    }
    for (place, path) in modules_of(kernel)?.iter().enumerate() {
        let name = path.rsplit('/').next().unwrap_or_default();
        archive.add(&format!("modules/{place:02}-{name}"), libc::S_IFREG, &read(&kernel.modules.join(path))?);
    }
    archive.add_entry("TRAILER!!!", 0, [0; 2], &[]);
    Ok(archive.0)
}

/// In the order in which they are loaded.
fn modules_of(kernel: &Kernel) -> anyhow::Result<Vec<String>> {
    let [dependencies, built_in] = ["modules.dep", "modules.builtin"]
        .map(|list| fs::read_to_string(kernel.modules.join(list)).unwrap_or_default());
    let mut paths = Vec::new();
    for name in MODULES {
        let files = module_lists::files_of(&dependencies, name);
        ensure!(
            files.is_some() || built_in.lines().any(|path| module_lists::is_file_of(path, name)),
            "the kernel {} lacks the module {name}: name another in SANDFLEET_QEMU_KERNEL",
            kernel.release
        );
        for file in files.into_iter().flatten().map(str::to_owned) {
            if !paths.contains(&file) {
                paths.push(file);
            }
        }
    }
    Ok(paths)
}

/// In the format `newc` of cpio. See the kernel's "initramfs buffer format".
#[derive(Default)]
struct Archive(Vec<u8>);

impl Archive {
    fn add(&mut self, path: &str, kind: u32, content: &[u8]) {
        self.add_entry(path, kind | 0o755, [0; 2], content);
    }

    fn add_entry(&mut self, path: &str, mode: u32, [major, minor]: [u32; 2], content: &[u8]) {
        let (size, name_size) = (content.len() as u32, path.len() as u32 + 1);
        let fields = [0, mode, 0, 0, 1, 0, size, 0, 0, major, minor, name_size, 0];
        let header = format!("070701{}{path}\0", fields.map(|field| format!("{field:08x}")).concat());
        for part in [header.as_bytes(), content] {
            self.0.extend_from_slice(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }
}
