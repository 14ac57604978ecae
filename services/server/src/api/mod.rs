//! What callers can do, whichever way they come. Writes go to the actors, and reads to the view.

mod commands;
mod feed;
mod freshness;
mod pools;
mod sandboxes;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sandfleet_actors::{Fleet, View};
use sandfleet_bus::internal::{Bus, EventLog};
use sandfleet_events::{ApiError, RegionId, ServerId, ServerStatus, Uid};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

pub(crate) use freshness::Freshness;
use freshness::LogEnd;
pub(crate) use sandboxes::Progress;

const ELECTION_PATIENCE: Duration = Duration::from_millis(500);
const MAX_FEEDS: usize = 1024;
const MAX_TUNNELS: usize = 4096;
/// Lists that may look at every sandbox run this many at a time.
const MAX_SCANS: usize = 4;

#[derive(Clone)]
pub(crate) enum Role {
    Leader(Fleet),
    Standby,
    /// It knows of no leader, for this reason.
    Waiting(String),
}

pub(crate) struct Api {
    pub region: RegionId,
    pub server: ServerId,
    pub view: Arc<View>,
    role: watch::Sender<Role>,
    link: OnceLock<Link>,
    feeds: Arc<Semaphore>,
    tunnels: Arc<Semaphore>,
    scans: Arc<Semaphore>,
}

struct Link {
    bus: Bus,
    log: EventLog,
    end: LogEnd,
}

impl Api {
    pub fn new(region: RegionId) -> Self {
        let [feeds, tunnels, scans] =
            [MAX_FEEDS, MAX_TUNNELS, MAX_SCANS].map(|most| Arc::new(Semaphore::new(most)));
        Self {
            region,
            server: Uid(rand::random()).into(),
            view: Arc::default(),
            role: watch::Sender::new(Role::Waiting(
                "this server has not yet reached NATS and read the log".to_owned(),
            )),
            link: OnceLock::new(),
            feeds,
            tunnels,
            scans,
        }
    }

    pub fn attach(&self, bus: Bus, log: EventLog) {
        self.link.get_or_init(|| Link { bus, end: LogEnd::new(log.clone()), log });
    }

    pub fn set_role(&self, role: Role) {
        let was = self.role.send_replace(role);
        if !matches!(was, Role::Standby) && matches!(*self.role.borrow(), Role::Standby) {
            tracing::info!(server = %self.server, "standing by: another server leads");
        }
    }

    /// The actors, if this server leads. While NATS is there, a write waits a moment for an election.
    pub async fn fleet(&self) -> Result<Fleet, ApiError> {
        if self.readiness().is_err() && self.link().is_ok() {
            let mut role = self.role.subscribe();
            drop(timeout(ELECTION_PATIENCE, role.wait_for(|role| !matches!(role, Role::Waiting(_)))).await);
        }
        match &*self.role.borrow() {
            Role::Leader(fleet) => Ok(fleet.clone()),
            Role::Standby => {
                let leader =
                    self.view.leader().map(|leader| format!(" server {leader},")).unwrap_or_default();
                Err(ApiError::no_leader(format!(
                    "this server is a standby: send writes to{leader} the leader"
                )))
            }
            Role::Waiting(why) => Err(no_leader(why)),
        }
    }

    /// Whether a leader is known.
    pub fn readiness(&self) -> Result<(), ApiError> {
        match &*self.role.borrow() {
            Role::Waiting(why) => Err(no_leader(why)),
            _ => Ok(()),
        }
    }

    pub fn status(&self) -> ServerStatus {
        ServerStatus {
            region: self.region.clone(),
            server: self.server.clone(),
            leader: self.readiness().ok().and_then(|()| self.view.leader()),
            is_leader: matches!(*self.role.borrow(), Role::Leader(_)),
            index: self.view.position().head.index,
        }
    }

    fn link(&self) -> Result<&Link, ApiError> {
        let link = self.link.get().filter(|link| *link.bus.is_connected.borrow());
        link.ok_or_else(|| {
            ApiError::no_leader("this server cannot reach NATS: try again, or read with ?stale")
        })
    }
}

fn no_leader(why: &str) -> ApiError {
    ApiError::no_leader(format!("no server leads, because {why}. Try again in a moment"))
}
