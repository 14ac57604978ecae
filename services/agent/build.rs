//! Compiles what the agent carries for others to run: the library that it preloads into CRIU, and the first process of
//! a virtual machine.

use std::env;
use std::error::Error;
use std::process::Command;

const PRELOAD: &str = "src/runtimes/runc/criu/preload.rs";
/// It takes libc from the program that loads it, also where the agent itself is linked statically.
const PRELOAD_OPTIONS: &str =
    "--crate-type=cdylib -Copt-level=s -Clink-arg=-nostdlib -Ctarget-feature=-crt-static";
const FIRST_PROCESS: &str = "src/runtimes/qemu/first_process";
/// The initramfs has the agent's own loader and libraries there.
const DYNAMIC_OPTIONS: &str = "-Clink-arg=-Wl,--dynamic-linker=/lib/ld.so,-rpath,/lib";
const STATIC_OPTIONS: &str = "-Ctarget-feature=+crt-static";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PRELOAD}");
    println!("cargo::rerun-if-changed={FIRST_PROCESS}");
    compile(PRELOAD, PRELOAD_OPTIONS, "criu-preload.so")?;
    let is_static =
        env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    let linking = if is_static { STATIC_OPTIONS } else { DYNAMIC_OPTIONS };
    compile(&format!("{FIRST_PROCESS}/main.rs"), &format!("-Copt-level=2 {linking}"), "first-process")
}

fn compile(source: &str, options: &str, name: &str) -> Result<(), Box<dyn Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["--edition=2024", "-Cpanic=abort", "-Cstrip=symbols"]).args(options.split_whitespace());
    rustc.args(["--target", &env::var("TARGET")?, source]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.arg("-o").arg(format!("{}/{name}", env::var("OUT_DIR")?)).status()?;
    if status.success() { Ok(()) } else { Err(format!("cannot compile {source}").into()) }
}
