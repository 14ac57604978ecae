//! Maps by uid. The server draws uids itself, so a fixed hash is safe, and it makes a seeded run repeat exactly.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use sandfleet_events::{SandboxUid, WorkerUid};

pub type SandboxMap<V> = HashMap<SandboxUid, V, FixedState>;
pub type WorkerMap<V> = HashMap<WorkerUid, V, FixedState>;
