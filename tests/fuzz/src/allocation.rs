//! Holds a parser's memory to the length of its input.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

const FIXED_BYTES: usize = 192 << 10;
/// One byte of MessagePack can be a list that holds another, which takes about 300 as a `serde_json::Value`.
const BYTES_PER_BYTE: usize = 512;

thread_local! {
    /// What this thread holds, and the most that it has held.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (held, most) = BYTES.get();
    BYTES.set((held + change, most.max(held + change)));
}

// SAFETY: every call is passed on to the system's allocator as it came, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Panics if `parse` ever holds more than `input` can account for, even if it never touches that memory.
pub fn bounded<T>(input: &[u8], parse: impl FnOnce() -> T) -> T {
    BYTES.take();
    let parsed = parse();
    let (most, length) = (BYTES.get().1.cast_unsigned(), input.len());
    assert!(most <= FIXED_BYTES + BYTES_PER_BYTE * length, "{length} bytes made the parser hold {most}");
    parsed
}
