//! How a Planner sizes its pool. Each plan is one `round`, which follows from the state and the time.
//!
//! A round brings the machines' records up to date (`bookkeeping`), sees what each machine is (`survey`),
//! replaces those that must go (`replacement`), finds room for what is wanted (`allotment`, `growth`), empties
//! what it can do without (`consolidation`), and lets the rest go (`removal`). A `scale_in` waits for the word of the
//! machine's Worker, or else of the Region.

mod allotment;
mod bins;
mod bookkeeping;
mod bursts;
mod consolidation;
mod expanders;
pub(crate) mod facts;
mod forecast;
mod growth;
mod headroom;
mod machine;
mod memory;
mod packing;
pub(crate) mod payoff;
mod removal;
mod replacement;
mod report;
pub(crate) mod round;
pub(crate) mod scaler;
mod survey;
