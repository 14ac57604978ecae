//! A target gives any bytes to one of sandfleet's parsers, and panics if a property fails. See docs/testing.md.

mod actors;
mod allocation;
mod history;
mod mutation;
mod targets;

pub use allocation::bounded;
pub use mutation::{mutate, tokens};
pub use targets::TARGETS;

pub struct Target {
    pub name: &'static str,
    /// Gives whether the parser accepted the input.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// How many mutations `cargo test` tries.
    pub mutations: usize,
}
