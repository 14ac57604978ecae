//! The actors: mailboxes, timers and the Journal around the model's rules. No NATS, HTTP or gRPC. Private to the project.
//!
//! A claim enters through [`Fleet`], and passes from the Region to a Planner, a Worker and a Sandbox. The Journal
//! commits what each decides to the [`Log`], and folds it into the view.

mod alarm;
mod clock;
mod dormant;
mod expander;
mod fairness;
mod fleet;
mod journal;
mod mailboxes;
mod pacer;
mod term;

pub use clock::{Clock, SystemClock, VirtualClock};
pub use expander::RemoteExpander;
pub use fairness::{ConcurrencyLimit, FairShares, Party, Share};
pub use fleet::Fleet;
pub use journal::log::{Log, LogError, MemoryLog};
pub use journal::outlet::Outlet;
pub use term::{Candidate, Restore, Term};
