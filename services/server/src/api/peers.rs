//! NATS's peers and the other servers, as an operator sees and changes them.

use std::sync::Arc;
use std::time::Duration;

use sandfleet_events::{ApiError, Peer, PeerKind, RaftConfiguration};
use sandfleet_model::{Caller, Changes, Control};
use tokio::time::{Instant, timeout};

use crate::autopilot;
use crate::errors::try_again;
use crate::state::{Api, Freshness, Survey};

const SURVEY_TIMEOUT: Duration = Duration::from_secs(8);
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(3);

impl Api {
    /// One that began after this call, or failing that the last.
    pub async fn new_survey(&self) -> Arc<Survey> {
        let asked_at = Some(Instant::now());
        let mut surveys = self.survey.subscribe();
        self.survey_wanted.notify_one();
        drop(timeout(SURVEY_TIMEOUT, surveys.wait_for(|survey| survey.began >= asked_at)).await);
        Arc::clone(&surveys.borrow())
    }

    pub async fn raft_configuration(&self, freshness: Freshness) -> Result<RaftConfiguration, ApiError> {
        let mut configuration = RaftConfiguration::default();
        configuration.index = self.read(freshness).await?.position().head.index;
        let last = Some(Arc::clone(&self.survey.borrow()));
        let survey = match last.filter(|last| freshness == Freshness::Stale && last.began.is_some()) {
            Some(last) => last,
            None => self.new_survey().await,
        };
        configuration.servers = survey.of_kind(PeerKind::Nats).cloned().collect();
        Ok(configuration)
    }

    pub async fn remove_peer(
        &self,
        caller: &Caller,
        id: Option<String>,
        address: Option<String>,
    ) -> Result<Peer, ApiError> {
        let _alone = self.changing_peers.lock().await;
        let fleet = self.fleet(caller).await?;
        let survey = self.new_survey().await;
        let is_meant = |peer: &&Peer| {
            id.as_ref().map_or(peer.address == address, |id| [&peer.id, &peer.name].contains(&id))
        };
        if let Some(server) = id.as_ref().filter(|_| !survey.peers.iter().any(|peer| is_meant(&peer))) {
            // A standby may remember a server that died before this one started.
            autopilot::announce_gone(&self.link()?.bus, server).await.map_err(try_again)?;
        }
        let mut meant = survey.peers.iter().filter(is_meant);
        let peer = meant.next().ok_or_else(|| {
            ApiError::not_found(
                "the leader knows no such peer: list the peers to see their ids and addresses",
            )
        })?;
        if meant.next().is_some() {
            return Err(ApiError::conflict("several peers have that name or address: name one by its id"));
        }
        self.check_removal(peer, Arc::clone(&survey)).await?;
        autopilot::remove(self.link()?, peer).await.map_err(try_again)?;
        // The peer is removed even if this cannot be logged, as when the peer was the one that this server used.
        let reason = "an operator asked".to_owned();
        let _ = fleet.control(Control::NotePeerRemoved { peer: peer.name.clone(), reason }).await;
        let give_up_at = Instant::now() + SURVEY_TIMEOUT;
        while Instant::now() < give_up_at
            && self.new_survey().await.peers.iter().any(|other| other.id == peer.id)
        {}
        Ok(peer.clone())
    }

    /// One late beat makes a voter unhealthy for a moment, which is no reason to refuse.
    async fn check_removal(&self, peer: &Peer, mut survey: Arc<Survey>) -> Result<(), ApiError> {
        let settings = self.view.autopilot().settings;
        let give_up_at = Instant::now() + RECOVERY_TIMEOUT;
        loop {
            let verdict = survey.check_removal(peer, &settings);
            if verdict.is_ok() || survey.health(&settings).healthy || Instant::now() >= give_up_at {
                return verdict;
            }
            survey = self.new_survey().await;
        }
    }

    /// What this NATS cannot do is refused.
    pub async fn configure_autopilot(
        &self,
        caller: &Caller,
        changes: Changes,
        cas: Option<u64>,
    ) -> Result<(), ApiError> {
        let fleet = self.fleet(caller).await?;
        let before = self.view.autopilot();
        self.new_survey().await.check_settings(&before.settings, &before.changed_by(changes.clone())?)?;
        fleet.control(Control::ConfigureAutopilot { changes, cas }).await
    }
}
