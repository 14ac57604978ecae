//! How a Planner sizes its pool. Each plan is one `round`, which follows from the state and the time.
//!
//! A round brings the machines' records up to date (`bookkeeping`), sees what each machine is (`survey`),
//! replaces those that must go (`replacement`), finds room for what is wanted (`allotment`, `growth`), and
//! lets the rest go (`removal`). A `scale_in` waits for the word of the machine's Worker, or else of the Region.

mod allotment;
mod bookkeeping;
mod expanders;
mod growth;
mod headroom;
mod machine;
mod memory;
mod packing;
mod removal;
mod replacement;
mod report;
pub(crate) mod round;
pub(crate) mod scaler;
mod survey;
