//! A region's JetStream streams.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType};
use sandfleet_events::RegionId;

use crate::connection::Bus;
use crate::error::BusError;
use crate::subjects::Subjects;

pub(crate) const CLUSTER_REPLICAS: usize = 3;
/// A stream has one set of `Nats-Msg-Id`s, so one sender's could hide another's message. It cannot be turned off.
const SHORTEST_DUPLICATE_WINDOW: Duration = Duration::from_millis(100);
/// Past this, JetStream refuses a publish to a work queue.
pub(crate) const MAX_QUEUED: i64 = 100_000;
/// Of one tenant or worker, so that none takes the whole queue.
const MAX_QUEUED_EACH: i64 = 20_000;
const MAX_QUEUED_MESSAGE_BYTES: i32 = 512 << 10;
const MAX_HEARTBEAT_BYTES: i64 = 128 << 20;
const KEEP_HEARTBEATS: Duration = Duration::from_mins(10);
/// A count, since NATS would reserve a limit in bytes on its disk.
const MAX_INVENTORIES: i64 = 2048;
const KEEP_INVENTORIES: Duration = Duration::from_hours(1);
const KEEP_DECISIONS: Duration = Duration::from_hours(7 * 24);
/// One for each server.
const MAX_RESTORE_EVIDENCE: i64 = 64;
pub(crate) const MAX_DECISIONS: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    Log,
    Heartbeats,
    Claims,
    Epochs,
    Machines,
    Decisions,
    Snapshots,
    Blobs,
    /// Only a log of revision 1 has it.
    Keys,
    /// Made only by a server that has outlived its log.
    Testimonies,
}

impl StreamKind {
    pub(crate) const ALL: [Self; 8] = [
        Self::Log,
        Self::Snapshots,
        Self::Heartbeats,
        Self::Claims,
        Self::Epochs,
        Self::Machines,
        Self::Decisions,
        Self::Blobs,
    ];

    /// The region whose log this stream is.
    pub(crate) fn region_of_log(stream: &str) -> Option<RegionId> {
        stream.strip_prefix("SANDFLEET_")?.strip_suffix("_LOG")?.parse().ok()
    }

    pub fn name(self, subjects: &Subjects) -> String {
        format!("SANDFLEET_{}_{}", subjects.0, format!("{self:?}").to_uppercase())
    }

    pub(crate) fn config(self, subjects: &Subjects) -> Config {
        let base = |subject| Config {
            name: self.name(subjects),
            subjects: vec![subject],
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        let queue = |subject| Config {
            retention: RetentionPolicy::WorkQueue,
            max_messages: MAX_QUEUED,
            max_messages_per_subject: MAX_QUEUED_EACH,
            discard_new_per_subject: true,
            max_message_size: MAX_QUEUED_MESSAGE_BYTES,
            duplicate_window: SHORTEST_DUPLICATE_WINDOW,
            ..base(subject)
        };
        let latest = |subject, max_age| Config {
            discard: DiscardPolicy::Old,
            max_messages_per_subject: 1,
            duplicate_window: SHORTEST_DUPLICATE_WINDOW,
            max_age,
            ..base(subject)
        };
        match self {
            Self::Log => base(subjects.log()),
            Self::Snapshots => base(subjects.snapshots("*")),
            // The leader bounds it, since NATS would not start a stream whose reserved bytes no longer fit.
            Self::Blobs => Config { allow_direct: true, ..base(subjects.blobs()) },
            Self::Keys => Config { max_messages: 1, ..base(subjects.keys()) },
            Self::Testimonies => Config {
                max_messages: MAX_RESTORE_EVIDENCE,
                ..latest(subjects.testimonies("*"), Duration::ZERO)
            },
            Self::Claims => queue(subjects.claims("*")),
            Self::Epochs => queue(subjects.epochs("*")),
            Self::Heartbeats => Config {
                storage: StorageType::Memory,
                max_bytes: MAX_HEARTBEAT_BYTES,
                ..latest(subjects.heartbeats("*"), KEEP_HEARTBEATS)
            },
            Self::Machines => {
                Config { max_messages: MAX_INVENTORIES, ..latest(subjects.machines("*"), KEEP_INVENTORIES) }
            }
            Self::Decisions => Config {
                discard: DiscardPolicy::Old,
                max_messages: MAX_DECISIONS,
                max_age: KEEP_DECISIONS,
                ..base(subjects.decisions("*", "*"))
            },
        }
    }
}

impl Bus {
    pub(crate) fn is_cluster(&self) -> bool {
        let info = self.nats.server_info();
        // A lone node that is joined to a hub calls itself a cluster, of its own name.
        info.cluster.is_some_and(|cluster| cluster != info.server_name)
    }

    /// With no `setting`, a stream keeps what it has, and has at least 3 if NATS is a cluster.
    pub(crate) fn wanted_replicas(&self, setting: Option<usize>, present: usize) -> usize {
        setting.unwrap_or(present.max(if self.is_cluster() { CLUSTER_REPLICAS } else { 1 }))
    }
}

/// Creates the streams that are missing, and reads back the settings that safety rests on.
pub async fn ensure_streams(bus: &Bus, replicas: Option<usize>) -> Result<(), BusError> {
    for kind in StreamKind::ALL {
        let wanted = Config { num_replicas: bus.wanted_replicas(replicas, 1), ..kind.config(&bus.subjects) };
        let stream = bus.jetstream().get_or_create_stream(wanted.clone()).await.map_err(|error| {
            BusError::Unavailable(format!(
                "could not open stream {} ({error}): check that JetStream is on, that its disk has room, \
                 and that its nodes are up. The stream needs {} (cluster.replicas)",
                wanted.name, wanted.num_replicas
            ))
        })?;
        if let Some(setting) = first_difference(kind, &wanted, &stream.cached_info().config) {
            let name = wanted.name;
            return Err(BusError::Unusable(format!(
                "stream {name} has another `{setting}` than sandfleet needs: set it back"
            )));
        }
        let found = &stream.cached_info().config;
        let num_replicas = bus.wanted_replicas(replicas, found.num_replicas);
        if num_replicas != found.num_replicas
            && let Err(error) = bus.jetstream().update_stream(Config { num_replicas, ..found.clone() }).await
        {
            tracing::warn!(
                "stream {} has {} replicas, and cannot get {num_replicas}: {error}",
                found.name,
                found.num_replicas
            );
        }
        // NATS would drop what one sender has queued beyond the new limit, so it is set only on a short queue.
        if wanted.discard_new_per_subject
            && !found.discard_new_per_subject
            && stream.cached_info().state.messages < MAX_QUEUED_EACH as u64 / 2
        {
            let limits = serde_json::json!({"max_msgs_per_subject": MAX_QUEUED_EACH, "discard_new_per_subject": true,
                                            "max_msg_size": MAX_QUEUED_MESSAGE_BYTES});
            if let Err(error) = bus.reconfigure(kind, limits).await {
                tracing::warn!("stream {} has no limit for each sender: {error}", found.name);
            }
        }
    }
    Ok(())
}

fn first_difference(kind: StreamKind, wanted: &Config, found: &Config) -> Option<&'static str> {
    let is_log = kind == StreamKind::Log;
    let differences = [
        ("subjects", found.subjects != wanted.subjects),
        ("storage", found.storage != wanted.storage),
        ("retention", found.retention != wanted.retention),
        // Each of these would let JetStream drop old frames.
        ("discard", is_log && found.discard != wanted.discard),
        ("max_age", is_log && !found.max_age.is_zero()),
        ("max_msgs_per_subject", is_log && found.max_messages_per_subject > 0),
    ];
    differences.into_iter().find(|&(_, differs)| differs).map(|(setting, _)| setting)
}
