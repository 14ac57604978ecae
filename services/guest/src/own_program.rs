//! Lets a command run the guest's own program, whatever the driver and the image's libc.

use std::path::Path;
use std::process::Command;

use sandfleet_guest_protocol::OWN_PROGRAM;

/// What the guest itself was started by: its program, or the loader that came with that.
const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// Any other name than [`OWN_PROGRAM`] is run as it is.
pub(crate) fn command_for(name: &str) -> Command {
    let program = Path::new(OWN_PROGRAM);
    let Some(folder) = program.parent().filter(|_| name == OWN_PROGRAM) else { return Command::new(name) };
    let loader = folder.join("ld.so");
    if !loader.exists() {
        return Command::new(if program.exists() { OWN_PROGRAM } else { OWN_EXECUTABLE });
    }
    let mut command = Command::new(loader);
    command.args(["--inhibit-cache", "--library-path"]).args([folder, program]);
    command
}
