//! What follows from this server's role: the way to the actors, its readiness and its status.

use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_events::{ApiError, Fields, PeerKind, ServerId, ServerStatus};
use sandfleet_model::Caller;
use tokio::sync::watch;
use tokio::time::timeout;

use super::api::Api;
use super::role::{Interruption, ServerRole};
use crate::data_plane::ViewStatus;

const ELECTION_TIMEOUT: Duration = Duration::from_millis(500);

impl Api {
    pub fn set_role(&self, role: ServerRole) {
        match role {
            ServerRole::Leader(..) => self.data_plane.set_view_status(ViewStatus::Complete),
            ServerRole::Standby(_) => self.data_plane.set_view_status(ViewStatus::Following),
            ServerRole::Waiting(_) => self.data_plane.set_view_status(ViewStatus::Unknown),
        }
        self.role.send_if_modified(|was| {
            match (&*was, &role) {
                (ServerRole::Standby(before), ServerRole::Standby(leader)) if before == leader => {
                    return false;
                }
                (_, ServerRole::Standby(leader)) => {
                    tracing::info!(server = %self.server, "standing by: server {leader} leads")
                }
                _ => {}
            }
            *was = role;
            true
        });
    }

    pub fn role(&self) -> watch::Receiver<ServerRole> {
        self.role.subscribe()
    }

    pub fn is_leader(&self) -> bool {
        matches!(*self.role.borrow(), ServerRole::Leader(..))
    }

    /// The actors, if this server leads. While NATS is there, a write waits a moment for an election.
    pub async fn fleet(&self, caller: &Caller) -> Result<Fleet, ApiError> {
        if self.readiness().is_err() && self.link().is_ok() {
            drop(
                timeout(
                    ELECTION_TIMEOUT,
                    self.role().wait_for(|role| !matches!(role, ServerRole::Waiting(_))),
                )
                .await,
            );
        }
        match &*self.role.borrow() {
            ServerRole::Leader(fleet, _) => Ok(fleet.on_behalf_of(caller.clone())),
            other => Err(refusal(other)),
        }
    }

    pub fn interrupt(&self, interruption: Interruption) -> Result<(), ApiError> {
        match &*self.role.borrow() {
            ServerRole::Leader(_, term) => {
                term.try_send(interruption).map_err(|_| ApiError::no_leader("the term is ending: try again"))
            }
            other => Err(refusal(other)),
        }
    }

    /// Whether a leader is known.
    pub fn readiness(&self) -> Result<(), ApiError> {
        match &*self.role.borrow() {
            role @ ServerRole::Waiting(_) => Err(refusal(role)),
            _ => Ok(()),
        }
    }

    /// From now on this server never leads. Returns once its term has ended.
    pub async fn leave(&self) {
        self.is_leaving.send_replace(true);
        drop(self.term_lock.lock().await);
    }

    pub fn is_leaving(&self) -> watch::Receiver<bool> {
        self.is_leaving.subscribe()
    }

    pub fn has_other_servers(&self) -> bool {
        self.has_other_servers_besides(None)
    }

    pub fn has_other_servers_besides(&self, left_out: Option<ServerId>) -> bool {
        let is_other =
            |id: &str| id != self.server.as_str() && left_out.as_ref().is_none_or(|out| id != out.as_str());
        self.survey.borrow().peers.iter().any(|peer| peer.kind == PeerKind::Sandfleet && is_other(&peer.id))
    }

    pub fn status(&self) -> ServerStatus {
        let leader = match &*self.role.borrow() {
            ServerRole::Leader(..) => Some(self.server.clone()),
            ServerRole::Standby(leader) => Some(leader.clone()),
            ServerRole::Waiting(_) => None,
        };
        Fields::<ServerStatus> {
            region: self.region.clone(),
            server: self.server.clone(),
            is_leader: leader.as_ref() == Some(&self.server),
            leader,
            index: self.view.position().head.index,
            revision: self.view.revision(),
            time: crate::clock::known(),
        }
        .into()
    }
}

fn refusal(role: &ServerRole) -> ApiError {
    ApiError::no_leader(match role {
        ServerRole::Waiting(why) => format!("no server leads, because {why}. Try again in a moment"),
        _ => "the leader has just changed: try again".to_owned(),
    })
}
