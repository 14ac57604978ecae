//! The two functions that libFuzzer calls. run.sh links it, and names the target in `FUZZ_TARGET`.

#![no_main]
#![expect(unsafe_code, reason = "libFuzzer is a C library")]

use std::sync::LazyLock;
use std::{env, fs, process, slice};

use sandfleet_fuzz::{TARGETS, Target, tokens};

/// With no target named, it lists them.
static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    };
    TARGETS.into_iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("there is no target {name}: use one of {}", TARGETS.map(|target| target.name).join(", "));
        process::exit(2)
    })
});

/// Writes the seeds and the dictionary into the working folder, before libFuzzer reads them.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize(_: *mut i32, _: *mut *mut *mut u8) -> i32 {
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(format!("corpus/seed-{number}"), seed).expect("run.sh has made the folder");
    }
    let escaped = |token: &[u8]| token.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    let dictionary: String = tokens().map(|token| format!("\"{}\"\n", escaped(token))).collect();
    fs::write("dictionary", dictionary).expect("run.sh has made the folder");
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(start: *const u8, length: usize) -> i32 {
    // SAFETY: libFuzzer passes a buffer of its own, which is not null even if it is empty.
    (TARGET.run)(unsafe { slice::from_raw_parts(start, length) });
    0
}
