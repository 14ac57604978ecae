//! What saved memory needs of the worker that restores it.

use std::fs;
use std::sync::LazyLock;

use sandfleet_events::{Digest, Driver, Platform, Uid};

use super::checkpointer::Checkpointer;
use super::launcher::system_paths;

/// It rises when the agent can no longer restore what an earlier release has put in a sandbox or beside a dump.
const LAYOUT: u32 = 1;
/// Nearly every process of a sandbox with no image has one of these in its memory. CRIU checks the other programs
/// when it restores them.
const HOST_FILES: [&str; 4] =
    ["/bin/sh", "/lib64/libc.so.6", "/lib/x86_64-linux-gnu/libc.so.6", "/lib/aarch64-linux-gnu/libc.so.6"];

static HOST: LazyLock<Uid> = LazyLock::new(|| {
    let paths = format!("{:?}", system_paths().collect::<Vec<_>>());
    let files = HOST_FILES.map(|path| fs::read(path).unwrap_or_default()).concat();
    let digest = Digest::of(&[paths.as_bytes(), &files]);
    format!("{digest:.16}").parse().unwrap_or(Uid(0))
});

/// This worker's, for one driver. It blocks.
pub(super) fn describe(driver: Driver, checkpointer: &dyn Checkpointer) -> anyhow::Result<Platform> {
    let format = checkpointer.format()?;
    Ok(Platform {
        driver: Some(driver),
        format: format!("{LAYOUT}-{}-{}", std::env::consts::ARCH, format.name),
        version: format.version,
        cpu_features: cpu_features(),
        host: Some(*HOST),
        guest: None,
    })
}

/// Only the features that a program may have chosen its instructions by. Those for kernels and against side channels
/// differ between machines that run the same programs.
#[cfg(target_arch = "x86_64")]
fn cpu_features() -> Vec<u32> {
    use std::arch::x86_64::__cpuid_count;

    let leaf = |leaf: u32, subleaf| {
        let is_there = __cpuid_count(leaf & 0x8000_0000, 0).eax >= leaf;
        let words = is_there.then(|| __cpuid_count(leaf, subleaf));
        words.map_or([0; 4], |words| [words.eax, words.ebx, words.ecx, words.edx])
    };
    let [_, _, basic, _] = leaf(1, 0);
    let [_, extended_b, extended_c, extended_d] = leaf(7, 0);
    let [more, ..] = leaf(7, 1);
    let [saved_registers, ..] = leaf(0xd, 0);
    let [save_instructions, ..] = leaf(0xd, 1);
    let [_, _, amd, _] = leaf(0x8000_0001, 0);
    vec![
        // SSE3 to AVX, FMA, AES, XSAVE and RDRAND.
        basic & 0x7ed8_3203,
        // BMI, AVX2, transactions, AVX-512, RDSEED, ADX and SHA.
        extended_b & 0xf1af_0939,
        // Later parts of AVX-512, protection keys, GFNI, VAES and RDPID.
        extended_c & 0x1a40_5f7a,
        // More of AVX-512, SERIALIZE and AMX.
        extended_d & 0x03c0_410c,
        more & 0x00a0_00bf,
        saved_registers,
        save_instructions & 0x7,
        // LAHF, LZCNT, SSE4a, PREFETCHW, XOP, FMA4 and TBM.
        amd & 0x0021_0961,
    ]
}

/// The kernel's `AT_HWCAP` and `AT_HWCAP2`.
#[cfg(not(target_arch = "x86_64"))]
fn cpu_features() -> Vec<u32> {
    let vector = fs::read("/proc/self/auxv").unwrap_or_default();
    let numbers: Vec<_> = vector.as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes)).collect();
    let find = |key| numbers.chunks_exact(2).find(|entry| entry[0] == key).map_or(0, |entry| entry[1]);
    [libc::AT_HWCAP, libc::AT_HWCAP2]
        .map(find)
        .iter()
        .flat_map(|&bits| [bits as u32, (bits >> 32) as u32])
        .collect()
}
