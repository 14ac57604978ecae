//! Every decision that sandfleet makes, with no NATS, HTTP or gRPC. Private to the project.
//!
//! A claim enters through [`Fleet`] and passes from `region` to `planner` to `worker` to `sandbox`. Each
//! records what it decides with the `journal`, which commits it to the [`Log`] and folds it into the [`View`].

mod alarm;
mod checker;
mod clock;
mod cores;
mod fairness;
mod fleet;
mod image;
mod journal;
mod keys;
mod outages;
mod planner;
mod region;
mod sandbox;
mod scaling;
mod settings;
mod spills;
mod term;
#[cfg(test)]
mod testing;
mod timekeeping;
mod tombstones;
mod usage;
mod view;
mod worker;

pub use checker::{Checker, Violation};
pub use clock::{Clock, SystemClock, VirtualClock};
pub use fairness::{ConcurrencyLimit, FairShares, Party, Share};
pub use fleet::{Caller, Fleet, Receipt};
pub use image::{Decoder, Image, ImageError, Staged, State, Testimony, Witnesses};
pub use journal::{Addressee, Log, LogError, MemoryLog, Outlet};
pub use keys::{Key, KeyChange, Keys, RegionKeys};
pub use outages::RENEWAL_WINDOW;
pub use region::{Changes, Control};
pub use sandbox::{LeaseChange, SandboxRecord};
pub use scaling::{Expansion, RemoteExpander, Reported, Want};
pub use settings::{E2b, GrpcSettings, Heartbeats, Images, Leases, Settings, Snapshots};
pub use term::{Candidate, Restore, Term};
pub use timekeeping::{CLOCK_TOLERANCE, TimeEvidence, agreed_time};
pub use usage::{Gap, Sum, UsageReport};
pub use view::{
    Occupancy, Position, SandboxFilter, View, foreign_page_token, page_size, seeded_token, text_bytes,
};
pub use worker::{Operation, WorkerRecord};

/// The server draws uids itself, so a fixed hash is safe, and it makes a seeded run repeat exactly.
type UidMap<V> = std::collections::HashMap<sandfleet_events::Uid, V, foldhash::fast::FixedState>;
