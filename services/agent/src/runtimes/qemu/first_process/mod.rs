//! What the agent has of a machine's first process: its program, which begins in `main.rs`, and the files that both are
//! compiled with.

#[cfg_attr(not(test), expect(dead_code, reason = "only the first process looks for aliases"))]
pub(super) mod module_lists;
#[cfg_attr(not(test), expect(dead_code, reason = "the first process has the other half"))]
pub(super) mod wire;

pub(super) const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/first-process"));
