//! What follows from this server's role: the way to the actors, its readiness and its status.

use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_events::{ApiError, Fields, PeerKind, ServerId, ServerStatus};
use sandfleet_model::Caller;
use tokio::sync::watch;
use tokio::time::timeout;

use super::api::Api;
use super::role::{Duty, Interruption};
use crate::data_plane::ViewStatus;

const ELECTION_TIMEOUT: Duration = Duration::from_millis(500);

impl Api {
    pub fn set_duty(&self, duty: Duty) {
        match duty {
            Duty::Leader(..) => self.data_plane.set_view_status(ViewStatus::Complete),
            Duty::Standby(_) => self.data_plane.set_view_status(ViewStatus::Following),
            Duty::Waiting(_) => self.data_plane.set_view_status(ViewStatus::Unknown),
        }
        self.duty.send_if_modified(|was| {
            match (&*was, &duty) {
                (Duty::Standby(before), Duty::Standby(leader)) if before == leader => return false,
                (_, Duty::Standby(leader)) => {
                    tracing::info!(server = %self.server, "standing by: server {leader} leads")
                }
                _ => {}
            }
            *was = duty;
            true
        });
    }

    pub fn duty(&self) -> watch::Receiver<Duty> {
        self.duty.subscribe()
    }

    pub fn is_leader(&self) -> bool {
        matches!(*self.duty.borrow(), Duty::Leader(..))
    }

    /// The actors, if this server leads. While NATS is there, a write waits a moment for an election.
    pub async fn fleet(&self, caller: &Caller) -> Result<Fleet, ApiError> {
        if self.readiness().is_err() && self.link().is_ok() {
            drop(
                timeout(ELECTION_TIMEOUT, self.duty().wait_for(|duty| !matches!(duty, Duty::Waiting(_))))
                    .await,
            );
        }
        match &*self.duty.borrow() {
            Duty::Leader(fleet, _) => Ok(fleet.on_behalf_of(caller.clone())),
            other => Err(refusal(other)),
        }
    }

    pub fn interrupt(&self, interruption: Interruption) -> Result<(), ApiError> {
        match &*self.duty.borrow() {
            Duty::Leader(_, term) => {
                term.try_send(interruption).map_err(|_| ApiError::no_leader("the term is ending: try again"))
            }
            other => Err(refusal(other)),
        }
    }

    /// Whether a leader is known.
    pub fn readiness(&self) -> Result<(), ApiError> {
        match &*self.duty.borrow() {
            duty @ Duty::Waiting(_) => Err(refusal(duty)),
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
        let leader = match &*self.duty.borrow() {
            Duty::Leader(..) => Some(self.server.clone()),
            Duty::Standby(leader) => Some(leader.clone()),
            Duty::Waiting(_) => None,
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

fn refusal(duty: &Duty) -> ApiError {
    ApiError::no_leader(match duty {
        Duty::Waiting(why) => format!("no server leads, because {why}. Try again in a moment"),
        _ => "the leader has just changed: try again".to_owned(),
    })
}
