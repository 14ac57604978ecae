//! What an agent is told when it starts.

use std::path::PathBuf;

use sandfleet_bus::internal::NatsUrl;
use sandfleet_events::{GroupId, Labels, PoolId, RegionId, WorkerId, for_each_driver};
use secrecy::SecretString;

use crate::capacity::CapacityOverrides;
use crate::drain::DrainRequest;
use crate::network::Options as NetworkOptions;

/// The most simulated workers in one agent.
pub const MAX_COUNT: u32 = 50_000;

macro_rules! driver_kind {
    ($($driver:ident $folder:ident),*) => {
        /// What `--driver` can name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
        #[strum(serialize_all = "snake_case")]
        pub enum DriverKind {
            $($driver,)*
            Simulated,
        }
    };
}

for_each_driver!(driver_kind);

impl DriverKind {
    pub(crate) fn real(self) -> Option<sandfleet_events::Driver> {
        self.to_string().parse().ok()
    }
}

#[derive(Debug)]
pub struct Options {
    pub nats: NatsUrl,
    pub join_token: Option<SecretString>,
    pub region: RegionId,
    /// With none, the id in the data folder, or else the host's name.
    pub id: Option<WorkerId>,
    pub pool: PoolId,
    pub group: Option<GroupId>,
    pub labels: Labels,
    pub data: PathBuf,
    /// In order of preference. With none, every real one that works here.
    pub drivers: Vec<DriverKind>,
    /// Simulates this many workers, named `<id>-1` and so on.
    pub count: Option<u32>,
    pub capacity: CapacityOverrides,
    pub image_cache_mib: u64,
    pub checkpoint_cache_mib: u64,
    pub network: NetworkOptions,
    /// Where the shared file system is mounted.
    pub volumes: Option<PathBuf>,
    /// Where the sandboxes' cgroups are made, as `/proc/PID/cgroup` would name it. With none, in the agent's own.
    pub cgroup: Option<PathBuf>,
    pub drain: DrainRequest,
}
