//! The memory allocator, and how soon it gives memory back.

use mimalloc::sys::mi_option_purge_delay;
use mimalloc::{MiMalloc, option_set};

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

const PURGE_DELAY_MILLIS: std::ffi::c_long = 10;

/// By default freed memory is kept for 4 s, which under floods is about a quarter of a server's peak.
pub fn give_memory_back_soon() {
    option_set(mi_option_purge_delay, PURGE_DELAY_MILLIS);
}
