//! The memory allocator, and how soon it gives memory back.

use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_purge_delay};
use mimalloc::{MiMalloc, option_set};

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

const PURGE_DELAY_MILLIS: std::ffi::c_long = 10;
const SMALLEST_PURGE_KIB: std::ffi::c_long = 64;

/// By default only whole huge pages go back, after 4 s. A few sandboxes' records in each then keep all that a
/// flood once took, which is about a third of a server's peak.
pub fn give_memory_back_soon() {
    option_set(mi_option_purge_delay, PURGE_DELAY_MILLIS);
    option_set(mi_option_arena_purge_min_size, SMALLEST_PURGE_KIB);
}
