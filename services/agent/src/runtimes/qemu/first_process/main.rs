//! The first process of a virtual machine. `build.rs` compiles it by itself, and it is no module of the agent.
//!
//! It is small so that the initramfs is, which stays in every machine's memory. It mounts what the file server
//! exports, runs `sandfleet guest machine` from there, and relays the kernel's file requests until that ends.
//! The kernel also runs it as its `modprobe`.

mod module_lists;
mod modules;
mod relay;
mod system;
#[expect(dead_code, reason = "the file server has the other half")]
mod wire;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

/// In the initramfs: the modules that the machine's devices need, in the order of their names.
const BOOT_MODULES: &str = "/modules";
/// In the initramfs: what to run, a word on each line.
const COMMAND: &str = "/command";
const EXPORT: &str = "/host";
const PORTS: &str = "/sys/class/virtio-ports";
const PORT_TIMEOUT: Duration = Duration::from_secs(120);
const PORT_POLL_INTERVAL: Duration = Duration::from_millis(5);

fn main() -> ExitCode {
    if std::process::id() != 1 {
        let name = std::env::args().next_back().unwrap_or_default();
        let loaded = modules::load_by_name(&Path::new(EXPORT).join("modules"), &name);
        return if loaded.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let Err(error) = run();
    eprintln!("the machine's first process failed: {error}");
    system::end_machine()
}

fn run() -> io::Result<Infallible> {
    system::mount(c"devtmpfs", "/dev", "")?;
    system::mount(c"proc", "/proc", "")?;
    system::mount(c"sysfs", "/sys", "")?;
    let mut boot_modules: Vec<_> = fs::read_dir(BOOT_MODULES)?.flatten().map(|entry| entry.path()).collect();
    boot_modules.sort();
    for module in boot_modules {
        modules::load(&module)
            .map_err(|error| system::explain(&format!("load {}", module.display()), error))?;
    }
    let (channel, port) = (open_port("channel")?, open_port("files")?);
    let fuse = File::options().read(true).write(true).custom_flags(system::O_NONBLOCK).open("/dev/fuse");
    let fuse = fuse.map_err(|error| system::explain("open /dev/fuse", error))?;
    let options = "rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions";
    system::mount(c"fuse", EXPORT, &format!("fd={},{options}", fuse.as_raw_fd()))?;

    system::take_priority();
    let (resets_heard, resets) = io::pipe()?;
    let words = fs::read_to_string(COMMAND)?;
    let mut command = Command::new(words.lines().next().unwrap_or_default());
    command.args(words.lines().skip(1)).stdin(resets_heard).stdout(channel).env("MIMALLOC_PURGE_DELAY", "0");
    // The program can be read only once the relay runs.
    thread::Builder::new().spawn(move || {
        match command.status() {
            Ok(status) if status.code().is_some() => {}
            ended => eprintln!("the machine's supervisor failed: {ended:?}"),
        }
        system::end_machine()
    })?;
    relay::run(fuse, port, resets)
}

/// The host names a port, and then connects it, some time after its driver is loaded.
fn open_port(name: &str) -> io::Result<File> {
    let is_named = |port: &fs::DirEntry| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|found| found.trim_end() == name)
    };
    let give_up_at = Instant::now() + PORT_TIMEOUT;
    while Instant::now() < give_up_at {
        if let Some(port) = fs::read_dir(PORTS)?.flatten().find(is_named)
            && let Ok(file) =
                File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()))
            && system::is_connected(&file)
        {
            return Ok(file);
        }
        thread::sleep(PORT_POLL_INTERVAL);
    }
    Err(io::Error::other(format!("the machine has no port {name}")))
}
