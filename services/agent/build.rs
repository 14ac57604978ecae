//! Compiles the small library that the agent preloads into CRIU.

use std::env;
use std::error::Error;
use std::process::Command;

const SOURCE: &str = "src/runtimes/runc/criu/preload.rs";
/// It takes libc from the program that loads it, also where the agent itself is linked statically.
const OPTIONS: &str = "--edition=2024 --crate-type=cdylib -Cpanic=abort -Copt-level=s -Cstrip=symbols \
                       -Clink-arg=-nostdlib -Ctarget-feature=-crt-static";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(OPTIONS.split_whitespace()).args(["--target", &env::var("TARGET")?, SOURCE]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.arg("-o").arg(env::var("OUT_DIR")? + "/criu-preload.so").status()?;
    if status.success() { Ok(()) } else { Err(format!("cannot compile {SOURCE}").into()) }
}
