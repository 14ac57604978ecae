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

use crate::state::{Api, GUEST_CALLS, connection_name};

/// The servers are heard from, and a survey is taken, this often.
pub(super) const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const ANNOUNCE_INTERVAL: Duration = Duration::from_millis(500);
/// A server from which nothing has come in so many rounds of announcements is taken to be frozen, or cut off.
const MAX_MISSED_ROUNDS: u32 = 5;
const MAX_SERVERS: usize = 256;

pub(crate) struct Identity {
    pub name: String,
    pub address: SocketAddr,
    pub upgrade_version: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Announcement {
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
    /// How many frames the server lacked when it last looked.
    lag: u64,
    knows_leader: bool,
    /// The wall clock of the server's machine.
    clock: Option<Timestamp>,
    /// Set by the leader: the workers whose clocks are wrong, with what those show.
    wrong_workers: Option<Vec<(String, Timestamp)>>,
}

/// Unlike its id, this outlasts a restart.
pub(super) fn describe_server(name: &str, address: impl Display) -> String {
    format!("server {name} at {address}")
}

/// What another server's announcement says of revisions and of time.
fn take_note(api: &Api, announcement: &Announcement) {
    let sender = describe_server(&announcement.name, &announcement.address);
    api.older_servers.hear(sender.clone(), announcement.reads_revision);
    if let Some(time) = announcement.clock {
        api.peer_clocks.hear_voter(sender, time, Instant::now());
    }
    if let Some(workers) = announcement.wrong_workers.clone() {
        api.peer_clocks.take_wrong_workers(workers);
    }
}

struct Member {
    announcement: Announcement,
    heard_at: Instant,
    missed_rounds: u32,
}

/// The region's servers, this one among them.
#[derive(Default)]
pub(super) struct Members(Mutex<HashMap<String, Member>>);

impl Members {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Member>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Says whether the server is new.
    fn hear(&self, announcement: Announcement) -> bool {
        let mut all = self.all();
        let is_new = all.remove(&announcement.id).is_none();
        // A server has a new id each time that it starts.
        all.retain(|_, old| {
            (&old.announcement.name, &old.announcement.address) != (&announcement.name, &announcement.address)
        });
        let is_kept = !announcement.is_gone && all.len() < MAX_SERVERS;
        all.extend(is_kept.then(|| {
            (announcement.id.clone(), Member { announcement, heard_at: Instant::now(), missed_rounds: 0 })
        }));
        is_new && is_kept
    }

    /// Gives the ids of the servers that have just missed too many rounds.
    fn count_round(&self) -> Vec<String> {
        let mut silent = Vec::new();
        for (id, member) in self.all().iter_mut() {
            member.missed_rounds = member.missed_rounds.saturating_add(1);
            silent.extend((member.missed_rounds == MAX_MISSED_ROUNDS).then(|| id.clone()));
        }
        silent
    }

    pub fn peers(&self, api: &Api, settings: &AutopilotSettings) -> Vec<Peer> {
        // Each forgets for itself, since the leader may never have heard of one that is dead.
        if settings.cleanup_dead_servers {
            let max_silence =
                SURVEY_INTERVAL + settings.last_contact_threshold + settings.server_stabilization_time;
            self.all().retain(|_, member| member.heard_at.elapsed() <= max_silence);
        }
        let leader = api.status().leader;
        let describe = |Member { announcement, heard_at, .. }: &Member| {
            let mut peer = Peer::default();
            let announcement = announcement.clone();
            let silence = heard_at.elapsed();
            peer.healthy = announcement.knows_leader
                && silence <= SURVEY_INTERVAL + settings.last_contact_threshold
                && announcement.lag <= settings.max_trailing_logs;
            peer.leader = leader.as_ref().is_some_and(|leader| leader.as_str() == announcement.id);
            peer.kind = PeerKind::Sandfleet;
            peer.id = announcement.id;
            peer.name = announcement.name;
            peer.address = Some(announcement.address);
            peer.version = Some(announcement.version);
            peer.upgrade_version = announcement.upgrade_version;
            peer.region_key = announcement.region_key;
            peer.reads_revision = Some(announcement.reads_revision);
            peer.term = Some(announcement.term);
            peer.index = Some(announcement.sequence);
            peer.last_contact = Some(Duration::from_millis(silence.as_millis() as u64));
            peer
        };
        self.all().values().map(describe).collect()
    }
}

fn own_announcement(api: &Api, identity: &Identity) -> Announcement {
    let position = api.view.position();
    Announcement {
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
        wrong_workers: api.is_leader().then(|| api.peer_clocks.wrong_workers()),
    }
}

async fn send(bus: &Bus, announcement: &Announcement) -> Result<(), BusError> {
    let sent =
        bus.nats.publish(bus.subjects.beacons(), Encoding::MessagePack.encode(announcement).into()).await;
    sent.map_err(BusError::while_doing("tell the other servers"))
}

/// An announcement goes out at each interval, when the role changes, and to greet a newcomer.
pub(super) async fn exchange(
    api: Arc<Api>,
    bus: Bus,
    identity: Identity,
    members: Arc<Members>,
) -> Result<impl Future<Output = ()>, BusError> {
    let heard = bus.nats.subscribe(bus.subjects.beacons()).await;
    let mut heard = heard.map_err(BusError::while_doing("listen for other servers"))?;
    let mut role = api.role();
    Ok(async move {
        let mut next = Instant::now();
        let mut next_round = Instant::now();
        loop {
            tokio::select! {
                () = sleep_until(next) => {
                    next = Instant::now() + ANNOUNCE_INTERVAL;
                    let announcement = own_announcement(&api, &identity);
                    if *bus.is_connected.borrow() {
                        let _ = send(&bus, &announcement).await;
                    }
                    members.hear(announcement);
                }
                Ok(()) = role.changed() => next = Instant::now(),
                Some(message) = heard.next() => {
                    let Ok(announcement) = Encoding::MessagePack.decode::<Announcement>(&message.payload) else { continue };
                    if !announcement.is_gone && announcement.id != api.server.as_str() {
                        take_note(&api, &announcement);
                    }
                    // Rounds are counted by this server's own announcements as NATS returns them, so no fault of NATS counts.
                    if announcement.id == api.server.as_str() && next_round <= Instant::now() {
                        next_round = Instant::now() + ANNOUNCE_INTERVAL * 4 / 5;
                        for server in members.count_round() {
                            tokio::spawn(stop_calls_to(Arc::clone(&api), server));
                        }
                    }
                    if members.hear(announcement) {
                        next = Instant::now();
                        api.survey_wanted.notify_one();
                    }
                }
            }
        }
    })
}

/// NATS would hand a silent server its share of `exec` and `logs` for minutes. If it wakes, it connects again.
async fn stop_calls_to(api: Arc<Api>, server: String) {
    let Some(system) = api.link().ok().and_then(|link| link.system.as_ref()) else { return };
    if let Err(error) = system.close_named(&format!("{} {GUEST_CALLS}", connection_name(&server))).await {
        tracing::warn!("server {server} is silent, and may still be sent calls to sandboxes: {error}");
    }
}

pub(crate) async fn announce_gone(bus: &Bus, server: &str) -> Result<(), BusError> {
    send(bus, &Announcement { id: server.to_owned(), is_gone: true, ..Announcement::default() }).await
}

/// A server that stops on purpose does not count as dead.
pub(crate) async fn say_goodbye(api: &Api) {
    if let Ok(link) = api.link()
        && announce_gone(&link.bus, api.server.as_str()).await.is_ok()
    {
        let _ = link.bus.nats.flush().await;
    }
}
