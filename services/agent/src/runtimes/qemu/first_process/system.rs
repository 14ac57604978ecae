//! The system calls that the standard library lacks.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_short, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

pub const O_NONBLOCK: c_int = 0o4000;
const POLLIN: c_short = 1;
const POLLHUP: c_short = 16;
#[cfg(target_arch = "x86_64")]
const FINIT_MODULE: c_long = 313;
#[cfg(not(target_arch = "x86_64"))]
const FINIT_MODULE: c_long = 273;
const MODULE_INIT_COMPRESSED_FILE: c_long = 4;
const PR_SET_IO_FLUSHER: c_int = 57;
const RB_AUTOBOOT: c_int = 0x0123_4567;
const RNDADDENTROPY: c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: c_ulong = 0x5207;
const CLOCK_REALTIME: c_int = 0;
const HIGHEST_PRIORITY: c_int = -20;
const SEED_BITS: i32 = 256;

#[repr(C)]
struct PollFd {
    fd: c_int,
    events: c_short,
    revents: c_short,
}

mod libc {
    use std::ffi::{c_char, c_int, c_long, c_ulong};

    unsafe extern "C" {
        pub fn clock_settime(clock: c_int, time: *const [i64; 2]) -> c_int;
        pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
        pub fn mount(
            source: *const c_char,
            target: *const c_char,
            kind: *const c_char,
            flags: c_ulong,
            options: *const c_char,
        ) -> c_int;
        pub safe fn nice(change: c_int) -> c_int;
        pub fn poll(fds: *mut [u8; 8], count: c_ulong, timeout: c_int) -> c_int;
        pub fn prctl(option: c_int, ...) -> c_int;
        pub safe fn reboot(how: c_int) -> c_int;
        pub fn syscall(number: c_long, ...) -> c_long;
        pub safe fn tcdrain(fd: c_int) -> c_int;
    }
}

fn checked(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn explain(deed: &str, error: io::Error) -> io::Error {
    io::Error::other(format!("cannot {deed}: {error}"))
}

pub fn mount(kind: &CStr, target: &str, options: &str) -> io::Result<()> {
    let (path, options) = (CString::new(target)?, CString::new(options)?);
    // SAFETY: each pointer is to a string that outlives the call.
    let result = unsafe { libc::mount(kind.as_ptr(), path.as_ptr(), kind.as_ptr(), 0, options.as_ptr()) };
    checked(result).map_err(|error| explain(&format!("mount {target}"), error))
}

pub fn insert_module(file: &File, is_compressed: bool) -> io::Result<()> {
    let flags = if is_compressed { MODULE_INIT_COMPRESSED_FILE } else { 0 };
    let options: *const c_char = c"".as_ptr();
    // SAFETY: the kernel reads only the empty options.
    checked(unsafe { libc::syscall(FINIT_MODULE, c_long::from(file.as_raw_fd()), options, flags) })
}

fn poll<const COUNT: usize>(files: [&File; COUNT], timeout_millis: c_int) -> [c_short; COUNT] {
    let mut fds = files.map(|file| PollFd { fd: file.as_raw_fd(), events: POLLIN, revents: 0 });
    // SAFETY: the kernel writes only to these `COUNT` entries. After an error none is ready.
    unsafe { libc::poll(fds.as_mut_ptr().cast(), COUNT as c_ulong, timeout_millis) };
    fds.map(|fd| fd.revents)
}

pub fn is_connected(port: &File) -> bool {
    poll([port], 0)[0] & POLLHUP == 0
}

/// Gives which of them can be read.
pub fn until_readable<const COUNT: usize>(files: [&File; COUNT]) -> [bool; COUNT] {
    poll(files, -1).map(|events| events != 0)
}

/// Every program waits for the relay and the supervisor, so those must not wait for them.
pub fn take_priority() {
    libc::nice(HIGHEST_PRIORITY);
}

/// Only for the relay's thread, since children inherit it.
pub fn never_wait_for_writeback() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(PR_SET_IO_FLUSHER, 1 as c_ulong, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong) };
}

/// Once this returns, no copy of this machine gives the same random bytes.
pub fn reseed(random: &File, seed: &[u8]) -> io::Result<()> {
    let request = [&SEED_BITS.to_ne_bytes()[..], &(seed.len() as i32).to_ne_bytes(), seed].concat();
    // SAFETY: the kernel reads the two numbers, and as many bytes as the second says.
    checked(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, request.as_ptr()) })?;
    // SAFETY: the call takes no argument.
    checked(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0 as c_ulong) })
}

pub fn set_clock(time: std::time::Duration) {
    // SAFETY: the kernel reads one `timespec`, which is these two numbers.
    unsafe {
        libc::clock_settime(CLOCK_REALTIME, &[time.as_secs().cast_signed(), time.subsec_nanos().into()])
    };
}

/// QEMU exits in place of a reboot.
pub fn end_machine() -> ! {
    // The console may not have sent the reason yet.
    libc::tcdrain(io::stderr().as_raw_fd());
    // The agent logs what the console says, and the kernel would announce each end there.
    let _ = std::fs::write("/proc/sys/kernel/printk", "0");
    libc::reboot(RB_AUTOBOOT);
    std::process::exit(1)
}
