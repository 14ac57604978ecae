//! All that a server's requests and tasks share.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use sandfleet_bus::internal::{Bus, BusError, EventLog, System};
use sandfleet_events::{ApiError, RegionId, ServerId, Uid};
use sandfleet_model::View;
use sandfleet_telemetry::ClaimTraces;
use tokio::sync::{Mutex, Notify, Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::blobs::Blobs;
use super::feeds::Feeds;
use super::link::Link;
use super::older_servers::OlderServers;
use super::peer_clocks::PeerClocks;
use super::regions::Regions;
use super::role::ServerRole;
use super::server_keys::ServerKeys;
use super::survey::Survey;
use crate::admission::Admission;
use crate::data_plane::DataPlane;
use crate::history::History;
use crate::log_end::LogEnd;

/// Lists that may look at every sandbox run this many at a time.
const MAX_SCANS: usize = 4;
/// Backups and restores together. Each holds a copy of the state.
pub(crate) const MAX_TRANSFERS: usize = 4;

pub(crate) struct Api {
    pub region: RegionId,
    pub server: ServerId,
    pub view: Arc<View>,
    pub admission: Admission,
    pub data_plane: DataPlane,
    pub regions: Regions,
    pub replicas: Replicas,
    pub older_servers: OlderServers,
    pub peer_clocks: PeerClocks,
    pub history: History,
    pub blobs: Blobs,
    pub builds: super::builds::BuildTurns,
    pub pulls: super::pulls::Pulls,
    pub store: crate::store::Store,
    pub server_keys: OnceLock<ServerKeys>,
    pub link_hosts: OnceLock<super::link_hosts::LinkHosts>,
    /// Autopilot's last look at the peers and servers.
    pub survey: watch::Sender<Arc<Survey>>,
    pub survey_wanted: Notify,
    /// Held from a survey until what was decided by it shows in the next.
    pub changing_peers: Mutex<()>,
    /// Held for as long as this server may write.
    pub term_lock: Mutex<()>,
    pub feeds: Feeds,
    pub webhook_rules: super::webhooks::WebhookRules,
    pub claim_traces: Arc<ClaimTraces>,
    pub transfers: Arc<Semaphore>,
    pub(super) role: watch::Sender<ServerRole>,
    pub(super) is_leaving: watch::Sender<bool>,
    pub(super) scans: Arc<Semaphore>,
    link: OnceLock<Link>,
}

/// Another region's state, folded from the copy of its log.
pub(crate) struct Replica {
    /// Serves reads, by that region's tokens, and never leads.
    pub api: Arc<Api>,
    pub folding: JoinHandle<()>,
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.folding.abort();
    }
}

/// Each with the time of its last use.
#[derive(Default)]
pub(crate) struct Replicas(pub std::sync::Mutex<HashMap<RegionId, (Arc<Replica>, Instant)>>);

impl Api {
    pub fn new(region: RegionId) -> Self {
        let view = Arc::<View>::default();
        let why = "this server has not yet reached NATS and read the log";
        Self {
            region,
            server: Uid(rand::random()).into(),
            admission: Admission::new(Arc::clone(&view)),
            data_plane: DataPlane::new(Arc::clone(&view)),
            view,
            regions: Regions::default(),
            replicas: Replicas::default(),
            older_servers: OlderServers::default(),
            peer_clocks: PeerClocks::default(),
            history: History::default(),
            blobs: Blobs::default(),
            builds: Default::default(),
            pulls: Default::default(),
            store: Default::default(),
            server_keys: OnceLock::new(),
            link_hosts: OnceLock::new(),
            survey: watch::Sender::default(),
            survey_wanted: Notify::new(),
            changing_peers: Mutex::default(),
            term_lock: Mutex::default(),
            feeds: Feeds::default(),
            webhook_rules: Default::default(),
            claim_traces: Arc::default(),
            transfers: Arc::new(Semaphore::new(MAX_TRANSFERS)),
            role: watch::Sender::new(ServerRole::Waiting(why.to_owned())),
            is_leaving: watch::Sender::new(false),
            scans: Arc::new(Semaphore::new(MAX_SCANS)),
            link: OnceLock::new(),
        }
    }

    pub async fn attach(
        &self,
        bus: Bus,
        forwarding: Bus,
        bulk: Bus,
        system: Option<System>,
    ) -> Result<(), BusError> {
        let log = EventLog::open(&bus).await?;
        let end = LogEnd::new(log.clone(), system.clone());
        self.link.get_or_init(|| Link { bus, forwarding, bulk, system, end, log });
        Ok(())
    }

    pub fn link(&self) -> Result<&Link, ApiError> {
        let link = self.link.get().filter(|link| *link.bus.is_connected.borrow());
        link.ok_or_else(|| {
            ApiError::no_leader("this server cannot reach NATS: try again, or read with ?stale")
        })
    }
}
