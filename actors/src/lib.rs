//! Every decision that sandfleet makes, with no NATS, HTTP or gRPC. Private to the project.
//!
//! A claim enters through [`Fleet`] and passes from `region` to `planner` to `worker` to `sandbox`. Each
//! records what it decides with the `journal`, which commits it to the [`Log`] and folds it into the [`View`].

mod alarm;
mod checker;
mod clock;
mod fleet;
mod journal;
mod planner;
mod region;
mod sandbox;
mod scaling;
mod settings;
mod term;
#[cfg(test)]
mod testing;
mod view;
mod worker;

pub use checker::{Checker, Violation};
pub use clock::{Clock, SystemClock, VirtualClock};
pub use fleet::{Fleet, Receipt};
pub use journal::{Addressee, Log, LogError, MemoryLog, Outlet};
pub use region::PoolChanges;
pub use sandbox::{LeaseChange, SandboxRecord};
pub use scaling::{Expansion, RemoteExpander, Reported, Want};
pub use settings::{Algorithm, GrpcSettings, Heartbeats, Leases, Scheduler, Settings};
pub use term::{Candidate, Term};
pub use view::{Position, SandboxFilter, View};
pub use worker::{Operation, WorkerRecord};

/// The server draws uids itself, so a fixed hash is safe, and it makes a seeded run repeat exactly.
type UidMap<V> = std::collections::HashMap<sandfleet_events::Uid, V, foldhash::fast::FixedState>;
