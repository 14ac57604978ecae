//! Replays: `audit` of a log, and the simulator, which runs the real actors on a trace in virtual time. Private to the project.
//!
//! `trace` reads the claims, `users` makes them, and `cloud` plays the executor, with an `agent` on each machine.
//! The actors see only what they would see in a real fleet, so never a sandbox's true lifetime.

mod agent;
pub mod audit;
mod cloud;
mod log;
mod outcome;
mod plot;
mod region;
mod simulation;
mod trace;
mod users;

pub use outcome::Outcome;
pub use plot::plot;
pub use simulation::Simulation;
pub use trace::Trace;
