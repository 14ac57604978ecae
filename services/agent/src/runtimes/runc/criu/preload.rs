//! A library that is preloaded into CRIU. `build.rs` compiles it by itself, and it is no module of the agent.
//!
//! A sandbox's user namespace belongs to a host user of its own, so that the sandbox cannot use up what the kernel
//! allows root. CRIU has no option for that, and runs only as root. So this makes CRIU that user for two system calls:
//! the one that makes the namespace, and the one that reads the limits of a process in it, which a root without
//! `CAP_SYS_RESOURCE` may not.

#![no_std]

use core::ffi::{c_char, c_int, c_long, c_void};

#[cfg(target_arch = "x86_64")]
const PRLIMIT: c_long = 302;
#[cfg(not(target_arch = "x86_64"))]
const PRLIMIT: c_long = 261;
#[cfg(target_arch = "x86_64")]
const SETNS: c_long = 308;
#[cfg(not(target_arch = "x86_64"))]
const SETNS: c_long = 268;
const CLONE3: c_long = 435;
const CLONE_NEWUSER: u64 = 0x1000_0000;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_SECUREBITS: c_int = 28;
const NO_SETUID_FIXUP: c_long = 4;
const RTLD_NEXT: *mut c_void = usize::MAX as _;

unsafe extern "C" {
    fn atol(text: *const c_char) -> c_long;
    fn dlsym(handle: *mut c_void, name: *const c_char)
    -> Option<unsafe extern "C" fn(c_long, ...) -> c_long>;
    fn getenv(name: *const c_char) -> *const c_char;
    fn getuid() -> u32;
    fn prctl(option: c_int, ...) -> c_int;
    fn seteuid(user: u32) -> c_int;
}

/// Stands in for libc's function, whose variable arguments Linux passes as it does fixed ones.
///
/// # Safety
/// The arguments must suit the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn syscall(
    call: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    // SAFETY: the names end with a zero, `clone3` takes a struct that begins with its flags, and the caller vouches
    // for the rest.
    unsafe {
        let Some(real) = dlsym(RTLD_NEXT, c"syscall".as_ptr()) else { return -1 };
        let owner = getenv(c"SANDFLEET_NAMESPACE_OWNER".as_ptr());
        let is_for_owner = match call {
            CLONE3 => a != 0 && *(a as *const u64) & CLONE_NEWUSER != 0,
            PRLIMIT => c == 0,
            _ => false,
        };
        if !is_for_owner || owner.is_null() {
            return real(call, a, b, c, d, e, f);
        }
        if prctl(PR_SET_SECUREBITS, NO_SETUID_FIXUP) < 0 || seteuid(atol(owner) as u32) < 0 {
            return -1;
        }
        let result = real(call, a, b, c, d, e, f);
        let is_child = call == CLONE3 && result == 0;
        if !is_child {
            seteuid(0);
            prctl(PR_SET_SECUREBITS, 0 as c_long);
        }
        // A change of user takes a process's files in `/proc` from it.
        prctl(PR_SET_DUMPABLE, 1 as c_long);
        result
    }
}

/// Before a dump CRIU checks, as the sandbox's root, that the sandbox's namespaces belong to its user namespace. They
/// always do. But a restored guest can be inspected only from outside that namespace, so the check stays outside.
///
/// # Safety
/// As for libc's function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn setns(namespace: c_int, kind: c_int) -> c_int {
    // SAFETY: neither call takes a pointer.
    unsafe {
        if kind as u64 == CLONE_NEWUSER && getuid() != 0 {
            return 0;
        }
        syscall(SETNS, namespace.into(), kind.into(), 0, 0, 0, 0) as c_int
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
