//! The memory allocator, its huge pages, and how soon it gives memory back.

use mimalloc::sys::mi_option_purge_delay;
use mimalloc::{MiMalloc, option_set};
use rustix::thread::disable_transparent_huge_pages;

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

const PURGE_DELAY_MILLIS: std::ffi::c_long = 10;

/// The allocator turns huge pages off for its process, and every child and sandbox would inherit that.
pub fn allow_huge_pages() {
    // gVisor lacks the call.
    let _ = disable_transparent_huge_pages(false);
}

/// A huge page is given back only whole. By default freed memory is also kept for 4 s, which under floods is about
/// a quarter of a server's peak.
pub fn give_memory_back_soon() {
    let _ = disable_transparent_huge_pages(true);
    option_set(mi_option_purge_delay, PURGE_DELAY_MILLIS);
}
