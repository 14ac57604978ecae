//! What callers can do, whichever way they come. Writes go to the actors, and reads to the view.

mod backups;
mod budget;
mod commands;
mod copies;
mod duty;
mod exchange;
mod exec;
mod feed;
mod freshness;
mod guest;
mod history;
mod meter;
mod peers;
mod pools;
mod relay;
mod sandboxes;
mod streams;
mod templates;
mod tenants;
mod tokens;
mod tunnels;
mod unread;

use std::sync::{Arc, OnceLock};

use sandfleet_actors::View;
use sandfleet_bus::internal::{Bus, BusError, EventLog, System};
use sandfleet_events::{ApiError, RegionId, ServerId, Uid};
use tokio::sync::{Mutex, Notify, Semaphore, watch};

pub(crate) use duty::{Duty, Interruption};
pub(crate) use exchange::{exchange, for_next_hop};
pub(crate) use exec::Finished;
use feed::Feeds;
pub(crate) use freshness::Freshness;
use freshness::LogEnd;
pub(crate) use relay::Guest;
pub(crate) use sandboxes::{IfFull, Progress};
pub(crate) use streams::GuestStream;
pub(crate) use templates::key_of;
pub(crate) use tokens::{caller_with, new_secret};

pub(crate) use tunnels::END_PATIENCE;
use tunnels::Tunnels;
pub(crate) use unread::until_closed;

use crate::admission::Admission;
use crate::autopilot::Survey;
use crate::clock::Witnesses;
use crate::history::History;
use crate::regions::Regions;
use crate::revision::OlderServers;
use crate::templates::Blobs;

/// Lists that may look at every sandbox run this many at a time.
const MAX_SCANS: usize = 4;
/// Backups and restores together. Each holds a copy of the state.
const MAX_TRANSFERS: usize = 4;

pub(crate) struct Api {
    pub region: RegionId,
    pub server: ServerId,
    pub view: Arc<View>,
    pub admission: Admission,
    pub regions: Regions,
    pub older_servers: OlderServers,
    pub witnesses: Witnesses,
    pub history: History,
    pub blobs: Blobs,
    pub store: crate::store::Store,
    pub server_keys: OnceLock<crate::keys::ServerKeys>,
    /// Autopilot's last look at the peers and servers.
    pub survey: watch::Sender<Arc<Survey>>,
    pub survey_wanted: Notify,
    /// Held from a survey until what was decided by it shows in the next.
    pub changing_peers: Mutex<()>,
    /// Held for as long as this server may write.
    pub in_office: Mutex<()>,
    duty: watch::Sender<Duty>,
    is_leaving: watch::Sender<bool>,
    link: OnceLock<Link>,
    feeds: Feeds,
    pub tunnels: Tunnels,
    scans: Arc<Semaphore>,
    transfers: Arc<Semaphore>,
}

pub(crate) struct Link {
    pub bus: Bus,
    /// Requests between servers have a connection of their own, so that they are never ahead of an append.
    pub forwarding: Bus,
    /// For layers, snapshots and backups. It runs on the data threads.
    pub bulk: Bus,
    pub system: Option<System>,
    log: EventLog,
    end: LogEnd,
}

impl Api {
    pub fn new(region: RegionId) -> Self {
        let [scans, transfers] = [MAX_SCANS, MAX_TRANSFERS].map(|most| Arc::new(Semaphore::new(most)));
        let (view, survey, survey_wanted, changing_peers, in_office, is_leaving, link) = Default::default();
        let why = "this server has not yet reached NATS and read the log";
        let (server, duty) = (Uid(rand::random()).into(), watch::Sender::new(Duty::Waiting(why.to_owned())));
        Self {
            region,
            server,
            view,
            admission: Admission::default(),
            regions: Regions::default(),
            older_servers: OlderServers::default(),
            witnesses: Witnesses::default(),
            history: History::default(),
            blobs: Blobs::default(),
            store: Default::default(),
            server_keys: OnceLock::new(),
            survey,
            survey_wanted,
            changing_peers,
            in_office,
            duty,
            is_leaving,
            link,
            feeds: Feeds::default(),
            tunnels: Tunnels::default(),
            scans,
            transfers,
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

pub(crate) fn try_again(error: impl std::fmt::Display) -> ApiError {
    ApiError::unavailable(format!("{error}: try again"))
}
