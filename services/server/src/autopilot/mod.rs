//! Looks after NATS's peers and the other servers. JetStream's own Raft does the consensus.
//!
//! Every server hears the other `members`, asks `nats`, and so keeps a survey. Only the leader acts on it, by the `rules`.

mod members;
mod nats;
mod rules;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_bus::internal::{Bus, BusError};
use sandfleet_events::{Peer, PeerKind};
use sandfleet_model::{Caller, Control};
use tokio::time::{Instant, timeout};

use crate::state::{Api, Interruption, Link, Survey};
pub(crate) use members::{Identity, announce_gone, say_goodbye};
use members::{Members, SURVEY_INTERVAL};
use rules::Action;

/// However many callers ask, surveys are this far apart.
const MIN_SURVEY_INTERVAL: Duration = Duration::from_millis(100);
/// One action must show in the survey before the next is taken.
const SETTLE_TIME: Duration = Duration::from_secs(5);

pub(crate) async fn run(
    api: Arc<Api>,
    bus: Bus,
    identity: Identity,
    replicas: Option<usize>,
) -> Result<impl Future<Output = ()>, BusError> {
    let members = Arc::new(Members::default());
    let own_name = members::describe_server(&identity.name, identity.address);
    tokio::spawn(members::exchange(Arc::clone(&api), bus, identity, Arc::clone(&members)).await?);
    Ok(async move {
        let mut may_act_at = Instant::now();
        loop {
            let alone = api.changing_peers.try_lock().ok();
            let mut survey = look(&api, &members, replicas).await;
            survey.warnings.extend(api.peer_clocks.warnings(&own_name));
            let survey = Arc::new(survey);
            api.survey.send_replace(Arc::clone(&survey));
            if api.is_leader()
                && alone.is_some()
                && may_act_at <= Instant::now()
                && let Some(action) =
                    rules::decide(&survey, &api.view.autopilot().settings, crate::clock::now())
            {
                tracing::info!("autopilot: {action}");
                if let Err(error) = carry_out(&api, &survey, action).await {
                    tracing::warn!("autopilot: {error:#}");
                }
                may_act_at = Instant::now() + SETTLE_TIME;
            }
            drop(alone);
            tokio::time::sleep(MIN_SURVEY_INTERVAL).await;
            let _ = timeout(SURVEY_INTERVAL, api.survey_wanted.notified()).await;
        }
    })
}

async fn look(api: &Api, members: &Members, replicas: Option<usize>) -> Survey {
    let began = Instant::now();
    let last = Arc::clone(&api.survey.borrow());
    let settings = api.view.autopilot().settings;
    let mut survey = nats::look(api, replicas, &last, &settings).await;
    survey.peers.extend(members.peers(api, &settings));
    survey.warnings.extend(api.revision_warning());
    survey.warnings.extend(api.recent_key_warnings().into_iter().chain(api.store.warnings()));
    survey.warnings.extend(api.blobs.warnings());
    let before: HashMap<_, _> =
        last.peers.iter().map(|peer| ((&peer.id, peer.healthy), peer.stable_since)).collect();
    for peer in &mut survey.peers {
        peer.stable_since = before.get(&(&peer.id, peer.healthy)).copied().unwrap_or_else(crate::clock::now);
    }
    let is_silent =
        |peer: &&Peer| survey.answering.as_ref().is_some_and(|answering| !answering.contains(&peer.id));
    let since = |peer: &Peer| {
        (peer.id.clone(), last.silent_since.get(&peer.id).copied().unwrap_or_else(crate::clock::now))
    };
    survey.silent_since = survey.of_kind(PeerKind::Nats).filter(is_silent).map(since).collect();
    survey.peers.sort_by(|a, b| (a.kind, &a.name, &a.id).cmp(&(b.kind, &b.name, &b.id)));
    Survey { began: Some(began), ..survey }
}

async fn carry_out(api: &Api, survey: &Survey, action: Action<'_>) -> anyhow::Result<()> {
    let link = api.link()?;
    match action {
        Action::Remove(peer) => {
            remove(link, peer).await?;
            let note = Control::NotePeerRemoved {
                peer: peer.name.clone(),
                reason: "autopilot found it dead".to_owned(),
            };
            api.fleet(&Caller::default()).await?.control(note).await?;
        }
        Action::MoveReplica { from, zone } => {
            if let Some((system, account)) = link.system.as_ref().zip(survey.account.as_ref()) {
                system.move_log_replica(account, &from.name, &format!("{}{zone}", nats::ZONE_TAG)).await?;
            }
        }
        Action::HandOverTo(server) => api.interrupt(Interruption::HandOverTo(server.id.parse()?))?,
        Action::Refill => link.bus.refill_streams(survey.replicas).await?,
        Action::ChangeLogLeader => link.bus.change_log_leader().await?,
    }
    Ok(())
}

/// Without the system account, a NATS peer leaves only this region's streams.
pub(crate) async fn remove(link: &Link, peer: &Peer) -> Result<(), BusError> {
    if peer.kind != PeerKind::Nats {
        return announce_gone(&link.bus, &peer.id).await;
    }
    let is_replaced = link.bus.replace_in_streams(&peer.name).await?;
    match &link.system {
        Some(system) => system.remove_node(&peer.id).await,
        None if is_replaced => Ok(()),
        None => Err(BusError::Unusable(format!(
            "NATS has no node to put in the place of {}: add one first, or set SANDFLEET_NATS_SYSTEM on the servers",
            peer.name
        ))),
    }
}
