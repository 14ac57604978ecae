//! Servers tell each other that they live.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_bus::internal::{Bus, BusError};
use sandfleet_events::{AutopilotSettings, Encoding, Peer, PeerKind, REVISION, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::BEAT;
use crate::api::Api;

const MAX_SERVERS: usize = 256;

pub(crate) struct Identity {
    pub name: String,
    pub address: SocketAddr,
    pub upgrade_version: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Beacon {
    id: String,
    is_gone: bool,
    name: String,
    address: String,
    version: String,
    upgrade_version: Option<String>,
    /// A leader may write nothing of a later revision while this server lives.
    reads_revision: u32,
    region_key: Option<sandfleet_events::Uid>,
    term: u64,
    sequence: u64,
    /// How many frames it lacked when it last looked.
    lag: u64,
    knows_leader: bool,
    /// Its machine's wall clock.
    clock: Option<Timestamp>,
    /// Set by the leader: the workers whose clocks are wrong, with what those show.
    wrong_workers: Option<Vec<(String, Timestamp)>>,
}

/// Unlike its id, this outlasts a restart.
pub(super) fn describe_server(name: &str, address: impl Display) -> String {
    format!("server {name} at {address}")
}

/// What another server's beacon says of revisions and of time.
fn take_note(api: &Api, beacon: &Beacon) {
    let sender = describe_server(&beacon.name, &beacon.address);
    api.older_servers.hear(sender.clone(), beacon.reads_revision);
    if let Some(time) = beacon.clock {
        api.witnesses.hear_server(sender, time);
    }
    if let Some(workers) = beacon.wrong_workers.clone() {
        api.witnesses.take_wrong_workers(workers);
    }
}

/// This server among them.
#[derive(Default)]
pub(super) struct Colleagues(Mutex<HashMap<String, (Beacon, Instant)>>);

impl Colleagues {
    fn all(&self) -> MutexGuard<'_, HashMap<String, (Beacon, Instant)>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Says whether it is new.
    fn hear(&self, beacon: Beacon) -> bool {
        let mut all = self.all();
        let is_new = all.remove(&beacon.id).is_none();
        // A server has a new id each time that it starts.
        all.retain(|_, (old, _)| (&old.name, &old.address) != (&beacon.name, &beacon.address));
        let is_kept = !beacon.is_gone && all.len() < MAX_SERVERS;
        all.extend(is_kept.then(|| (beacon.id.clone(), (beacon, Instant::now()))));
        is_new && is_kept
    }

    pub fn peers(&self, api: &Api, settings: &AutopilotSettings) -> Vec<Peer> {
        // Each forgets for itself, since the leader may never have heard of one that is dead.
        if settings.cleanup_dead_servers {
            let patience = BEAT + settings.last_contact_threshold + settings.server_stabilization_time;
            self.all().retain(|_, (_, heard_at)| heard_at.elapsed() <= patience);
        }
        let leader = api.status().leader;
        let describe = |(beacon, heard_at): &(Beacon, Instant)| {
            let (mut peer, beacon, silence) = (Peer::default(), beacon.clone(), heard_at.elapsed());
            peer.healthy = beacon.knows_leader
                && silence <= BEAT + settings.last_contact_threshold
                && beacon.lag <= settings.max_trailing_logs;
            peer.leader = leader.as_ref().is_some_and(|leader| leader.as_str() == beacon.id);
            (peer.kind, peer.id, peer.name, peer.address) =
                (PeerKind::Sandfleet, beacon.id, beacon.name, Some(beacon.address));
            (peer.version, peer.upgrade_version) = (Some(beacon.version), beacon.upgrade_version);
            peer.region_key = beacon.region_key;
            peer.reads_revision = Some(beacon.reads_revision);
            (peer.term, peer.index) = (Some(beacon.term), Some(beacon.sequence));
            peer.last_contact = Some(Duration::from_millis(silence.as_millis() as u64));
            peer
        };
        self.all().values().map(describe).collect()
    }
}

fn own_beacon(api: &Api, identity: &Identity) -> Beacon {
    let position = api.view.position();
    Beacon {
        id: api.server.to_string(),
        is_gone: false,
        name: identity.name.clone(),
        address: identity.address.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        upgrade_version: identity.upgrade_version.clone(),
        reads_revision: REVISION,
        region_key: api.region_key(),
        term: position.head.term,
        sequence: position.sequence,
        lag: api.survey.borrow().own_lag,
        knows_leader: api.readiness().is_ok() && !*api.is_leaving().borrow(),
        clock: Some(SystemClock.now()),
        wrong_workers: api.is_leader().then(|| api.witnesses.wrong_workers()),
    }
}

async fn send(bus: &Bus, beacon: &Beacon) -> Result<(), BusError> {
    let sent = bus.nats.publish(bus.subjects.beacons(), Encoding::MessagePack.encode(beacon).into()).await;
    sent.map_err(BusError::while_doing("tell the other servers"))
}

/// A beacon goes out twice a beat, when the duty changes, and to greet a newcomer.
pub(super) async fn exchange(
    api: Arc<Api>,
    bus: Bus,
    identity: Identity,
    colleagues: Arc<Colleagues>,
) -> Result<impl Future<Output = ()>, BusError> {
    let heard = bus.nats.subscribe(bus.subjects.beacons()).await;
    let (mut heard, mut duty) =
        (heard.map_err(BusError::while_doing("listen for other servers"))?, api.duty());
    Ok(async move {
        let mut next = Instant::now();
        loop {
            tokio::select! {
                () = sleep_until(next) => {
                    next = Instant::now() + BEAT / 2;
                    let beacon = own_beacon(&api, &identity);
                    if *bus.is_connected.borrow() {
                        let _ = send(&bus, &beacon).await;
                    }
                    colleagues.hear(beacon);
                }
                Ok(()) = duty.changed() => next = Instant::now(),
                Some(message) = heard.next() => {
                    let Ok(beacon) = Encoding::MessagePack.decode::<Beacon>(&message.payload) else { continue };
                    if !beacon.is_gone && beacon.id != api.server.as_str() {
                        take_note(&api, &beacon);
                    }
                    if colleagues.hear(beacon) {
                        next = Instant::now();
                        api.survey_wanted.notify_one();
                    }
                }
            }
        }
    })
}

pub(crate) async fn announce_gone(bus: &Bus, server: &str) -> Result<(), BusError> {
    send(bus, &Beacon { id: server.to_owned(), is_gone: true, ..Beacon::default() }).await
}

/// A server that stops on purpose does not count as dead.
pub(crate) async fn say_goodbye(api: &Api) {
    if let Ok(link) = api.link()
        && announce_gone(&link.bus, api.server.as_str()).await.is_ok()
    {
        let _ = link.bus.nats.flush().await;
    }
}
