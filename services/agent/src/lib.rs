//! The node agent: it makes a machine a worker. Private to the project.
//!
//! `node` takes the server's orders, and `ledger` decides what each means. `start` has a `runtime` start a sandbox,
//! and `supervisor` sees it through the rest of its life, which `save` may store as a checkpoint.
//! `tunnels` joins the servers' streams to its guest.
//! Sandboxes outlive the agent, which adopts them when it starts again.

mod allowed_calls;
mod apparmor;
mod calls;
mod capacity;
mod cgroups;
mod child;
mod chunks;
mod data_folder;
mod devices;
mod drain;
mod driver;
mod followers;
mod guest;
mod host_users;
mod identity;
mod idle;
mod images;
mod instances;
mod lease;
mod ledger;
mod link;
mod login;
mod machine;
mod metrics;
mod netlink;
mod network;
mod node;
mod options;
mod prefetch;
mod procfs;
mod reaper;
mod recorder;
mod resident;
mod run;
mod runtime;
mod runtimes;
mod save;
mod space;
mod spot_notice;
mod start;
mod status;
mod supervisor;
mod tunnels;
mod turns;
mod volumes;
mod warm;

pub use capacity::CapacityOverrides;
pub use cgroups::Cgroups;
pub use chunks::DEFAULT_CHUNK_CACHE_MIB;
pub use data_folder::{LOCK_FILE, cannot_use, create_private, take_folder};
pub use drain::{DrainOrder, DrainRequest, Drainer};
pub use driver::DRIVER_LABEL;
pub use driver::probe::{Probed, probe};
pub use images::DEFAULT_CACHE_MIB;
pub use metrics::register_metrics;
pub use network::{
    Options as NetworkOptions, Verdict as FrameVerdict, judge as judge_frame, parsers as proxy_parsers,
    run_uplink,
};
pub use options::{DriverKind, MAX_COUNT, Options};
pub use reaper::reap_if_first_process;
pub use run::run;
pub use runtimes::{machine_stream, names_in_file_request, run_file_server, run_tether};
pub use runtimes::{remove_prepared, remove_sandboxes, run_monitor};
pub use spot_notice::{read_spot_notice, watch_spot_notices};

/// One worker's logic, for the fault simulation to run on a link, a driver and a runtime of its own.
pub mod internal {
    pub use crate::chunks::Precopy;
    pub use crate::driver::{Driver, Loaded, SaveError, Survivors};
    pub use crate::lease::Lease;
    pub use crate::link::{Incoming, Link};
    pub use crate::node::{Node, Profile};
    pub use crate::resident::Resident;
    pub use crate::runtime::{
        Adopted, Allocation, BootSpec, Capabilities, Checkpoint, Ended, Exit, Instance, Io, Prepared,
        Purpose, Runtime, SaveLimits, Traffic,
    };
    pub use crate::status::Attempt;
}
