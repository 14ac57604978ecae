//! The settings that decisions follow, with their defaults.

mod previews;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sandfleet_events::agent::{DEFAULT_HEARTBEAT_INTERVAL, DEFAULT_MAX_OUTAGE};
use sandfleet_events::{
    ApiError, Encoding, PoolId, PoolSettings, SchedulerSettings, Timestamp, duration_within, excerpt,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::hints::Hints;
use crate::keys::ring::Keys;
use crate::state::region::Milestones;

const SECOND: Duration = Duration::from_secs(1);
const YEAR: Duration = Duration::from_hours(365 * 24);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const MOST_SNAPSHOTS: usize = 100;
const MOST_WAITING: usize = 1_000_000;
const MOST_IMAGE_MIB: u64 = 1 << 30;
const MAX_HOST_BYTES: usize = 253;
/// Only a worker can bring a pool into being once there are this many.
pub(crate) const MAX_POOLS: usize = 1024;
/// The file's pools are logged in the first frame.
const MAX_SEED_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// How long sandboxes live, and how long claims wait.
    pub leases: Leases,
    /// When a silent worker is given up.
    pub heartbeats: Heartbeats,
    /// Snapshots of the state, and how much of the log is kept.
    pub snapshots: Snapshots,
    /// How NATS stores the region's streams.
    pub cluster: Cluster,
    /// These only seed an empty log. After that, change them with `sandfleet operator scheduler set`.
    pub scheduler: SchedulerSettings,
    /// These only seed an empty log. After that, change them with `sandfleet pool set`. A pool needs no
    /// entry, since a worker or a claim may name any.
    pub pools: BTreeMap<PoolId, Arc<PoolSettings>>,
    /// Expanders that need settings.
    pub expander: Expanders,
    /// How much room the layers of templates and snapshots may take.
    pub images: Images,
    /// Keep blobs, and an archive of the log, in an S3 bucket. Without this table, blobs are kept in
    /// JetStream.
    pub blobs: Option<BlobSettings>,
    /// The routes for E2B's SDKs.
    pub e2b: E2b,
    /// Where tenants' webhooks may lead.
    pub webhooks: WebhookSettings,
    /// Links, which open a sandbox's port in a browser.
    pub previews: previews::Previews,
    #[serde(skip)]
    pub milestones: Milestones,
    #[serde(skip)]
    pub hints: Hints,
    /// Like `milestones`, they come from the log.
    #[serde(skip)]
    pub keys: Keys,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Leases {
    /// The lease of a claim or renewal that names none.
    #[serde(with = "sandfleet_events::duration")]
    pub default_ttl: Duration,
    /// A longer lease is shortened to this.
    #[serde(with = "sandfleet_events::duration")]
    pub max_ttl: Duration,
    /// A claim that has waited this long ends as `no_capacity`.
    #[serde(with = "sandfleet_events::duration")]
    pub max_wait: Duration,
    /// The lease of a paused sandbox.
    #[serde(with = "sandfleet_events::duration")]
    pub max_paused: Duration,
    /// How long a paused sandbox keeps its room, if its memory is saved and no claim waits for the room.
    #[serde(with = "sandfleet_events::duration")]
    pub hibernate_after: Duration,
    /// How long a paused sandbox keeps its room if its memory cannot be saved. Then only its files are kept.
    #[serde(with = "sandfleet_events::duration")]
    pub max_resident: Duration,
    /// How long an agent keeps a sandbox frozen past its deadline, while no server tells it what to do.
    #[serde(with = "sandfleet_events::duration")]
    pub max_outage: Duration,
    /// How many claims may wait in the region. Further claims that find no room get 429.
    pub max_waiting: usize,
    /// How long an ended sandbox can be read, and keeps its id.
    #[serde(with = "sandfleet_events::duration")]
    pub keep_ended: Duration,
}

impl Leases {
    /// The lease of a paused sandbox of which nothing can be saved.
    pub fn max_paused_unsaved(&self) -> Duration {
        self.max_paused.min(self.max_resident)
    }
}

impl Default for Leases {
    fn default() -> Self {
        Self {
            default_ttl: Duration::from_mins(5),
            max_ttl: Duration::from_hours(24),
            max_wait: Duration::from_mins(15),
            max_paused: Duration::from_hours(30 * 24),
            hibernate_after: Duration::from_secs(30),
            max_resident: Duration::from_hours(24),
            max_outage: DEFAULT_MAX_OUTAGE,
            max_waiting: 10_000,
            keep_ended: Duration::from_mins(10),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Heartbeats {
    /// How often agents send a heartbeat. If a third of `not_ready_after` is shorter, that is used.
    #[serde(with = "sandfleet_events::duration")]
    pub interval: Duration,
    /// A worker that is silent this long gets no new sandboxes.
    #[serde(with = "sandfleet_events::duration")]
    pub not_ready_after: Duration,
    /// A worker that is silent this long is lost, and its sandboxes crash.
    #[serde(with = "sandfleet_events::duration")]
    pub lost_after: Duration,
}

impl Default for Heartbeats {
    fn default() -> Self {
        Self {
            interval: DEFAULT_HEARTBEAT_INTERVAL,
            not_ready_after: Duration::from_secs(15),
            lost_after: Duration::from_mins(5),
        }
    }
}

impl Heartbeats {
    /// The interval that agents are asked for: short enough that one lost heartbeat changes nothing.
    pub fn pace(&self) -> Duration {
        self.interval.min(self.not_ready_after / 3)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Snapshots {
    /// How often the leader takes a snapshot, if anything has changed and the store has room.
    #[serde(with = "sandfleet_events::duration")]
    pub interval: Duration,
    /// A snapshot is taken early once the log has grown by this many events.
    pub after_events: u64,
    /// How many snapshots are kept, from 2 to 100.
    pub keep: usize,
    /// History older than this is trimmed, though it can stay a quarter longer. With none, the log is trimmed
    /// only when the store needs the room.
    #[serde(with = "sandfleet_events::duration")]
    pub log_retention: Option<Duration>,
    /// Never trim the log to make room, and refuse claims instead.
    pub keep_all_history: bool,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            interval: Duration::from_mins(5),
            after_events: 1_000_000,
            keep: 3,
            log_retention: None,
            keep_all_history: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    /// How many copies NATS keeps of each stream: 1, 3 or 5. With none, 3 if NATS is a cluster, and otherwise
    /// 1.
    pub replicas: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Images {
    /// The most that all of the region's layers and checkpoints may take. By default 256 GiB, or 64 TiB in S3.
    pub max_mib: Option<u64>,
    /// The most that one tenant's snapshots, forks and checkpoints may take. By default 64 GiB, or 1 TiB in S3.
    pub max_tenant_mib: Option<u64>,
    /// How long a layer is kept once no template or sandbox uses it.
    #[serde(with = "sandfleet_events::duration")]
    pub keep_unused: Duration,
    /// How long a backup with no blobs keeps the layers and checkpoints that it names from being deleted.
    #[serde(with = "sandfleet_events::duration")]
    pub keep_pinned: Duration,
    /// For a registry's host, such as `docker.io`, the URL that tenants' pulls ask in its place. It may be plain HTTP.
    pub mirrors: BTreeMap<String, String>,
}

impl Default for Images {
    fn default() -> Self {
        Self {
            max_mib: None,
            max_tenant_mib: None,
            keep_unused: Duration::from_mins(5),
            keep_pinned: Duration::from_hours(24),
            mirrors: BTreeMap::new(),
        }
    }
}

impl Images {
    pub fn max_mib(&self, is_in_s3: bool) -> u64 {
        self.max_mib.unwrap_or(if is_in_s3 { 64 << 20 } else { 256 << 10 })
    }

    pub fn max_tenant_mib(&self, is_in_s3: bool) -> u64 {
        self.max_tenant_mib.unwrap_or(if is_in_s3 { 1 << 20 } else { 64 << 10 })
    }

    fn check(&self) -> Result<(), ApiError> {
        for (key, mib) in [("max_mib", self.max_mib), ("max_tenant_mib", self.max_tenant_mib)] {
            if let Some(mib) = mib.filter(|mib| !(1..=MOST_IMAGE_MIB).contains(mib)) {
                return Err(ApiError::invalid(format!("images.{key} is {mib}: use 1 to {MOST_IMAGE_MIB}")));
            }
        }
        for (host, url) in &self.mirrors {
            let is_url = ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme));
            if !is_url || url.contains('@') || host.contains('/') {
                return Err(ApiError::invalid(format!(
                    "images.mirrors: {} is wrong: write \"docker.io\" = \"https://HOST[:PORT][/PREFIX]\", with no login",
                    excerpt(host)
                )));
            }
        }
        duration_within("images.keep_pinned", self.keep_pinned, Duration::ZERO, YEAR)?;
        duration_within("images.keep_unused", self.keep_unused, SHORTEST_INTERVAL, YEAR)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BlobSettings {
    /// The bucket, as `s3://BUCKET/PREFIX`. Its keys come from the usual AWS variables.
    pub url: String,
    /// The S3 service's URL. With none, AWS's own.
    pub endpoint: Option<String>,
    /// Store new blobs in JetStream, and still read those in the bucket, so as to leave S3.
    #[serde(default)]
    pub drain: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct E2b {
    /// What `get_host` of the E2B SDKs ends in. With none, it is the host and port by which the SDK reached
    /// the server, with `localhost` in place of an address.
    pub domain: Option<String>,
    /// Start a sandbox that asks for the internet without it, if none of the pool's first 32 workers offers
    /// `outbound`. `get_info` then shows `allow_internet_access` as false.
    pub allow_offline: bool,
    /// Make a sandbox's ports public unless its create says `allowPublicTraffic: false`, as E2B's cloud does.
    pub public_traffic: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WebhookSettings {
    /// Ranges that tenants' webhooks may reach beside public IPv4 addresses, such as `10.20.0.0/16`. A machine of the
    /// fleet is opened only by its own address.
    pub allow: Vec<sandfleet_events::AddressRange>,
}

impl E2b {
    fn check(&self) -> Result<(), ApiError> {
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b':' | b'-');
        let is_host =
            |domain: &str| (1..=MAX_HOST_BYTES).contains(&domain.len()) && domain.bytes().all(is_plain);
        match self.domain.as_deref().filter(|domain| !is_host(domain)) {
            Some(domain) => Err(ApiError::invalid(format!(
                "e2b.domain is {}: write a host name such as sandboxes.example.com, with a port if it needs one",
                excerpt(domain)
            ))),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Expanders {
    /// The server that the `grpc` expander asks.
    pub grpc: Option<GrpcSettings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GrpcSettings {
    /// The server, as `https://HOST:PORT`. Its certificate must name that host.
    pub url: String,
    /// The certificate that the server must have, or be signed by.
    #[schema(value_type = String)]
    pub ca_file: PathBuf,
    /// How long to wait for an answer, before the next expander decides.
    #[serde(default = "grpc_timeout", with = "sandfleet_events::duration")]
    pub timeout: Duration,
    /// A client certificate, for mutual TLS.
    #[schema(value_type = Option<String>)]
    pub cert_file: Option<PathBuf>,
    /// The private key of `cert_file`.
    #[schema(value_type = Option<String>)]
    pub key_file: Option<PathBuf>,
}

fn grpc_timeout() -> Duration {
    Duration::from_secs(5)
}

impl GrpcSettings {
    fn check(&self) -> Result<(), ApiError> {
        if self.url.split_once("://").is_some_and(|(scheme, _)| scheme != "https") {
            return Err(ApiError::invalid("expander.grpc.url: TLS is required: write https://HOST:PORT"));
        }
        if self.cert_file.is_some() != self.key_file.is_some() {
            return Err(ApiError::invalid("expander.grpc: mutual TLS needs both cert_file and key_file"));
        }
        duration_within("expander.grpc.timeout", self.timeout, SHORTEST_INTERVAL, Duration::from_mins(1))
    }
}

impl Settings {
    /// The defaults, for a pool that has no settings.
    pub fn pool(&self, pool: &PoolId) -> &PoolSettings {
        static DEFAULTS: LazyLock<PoolSettings> = LazyLock::new(PoolSettings::default);
        self.pools.get(pool).map_or(&DEFAULTS, |settings| settings)
    }

    pub(crate) fn max_ttl(&self, pool: &PoolId) -> Duration {
        self.pool(pool).max_ttl.unwrap_or(Duration::MAX).min(self.leases.max_ttl)
    }

    /// Whether a sandbox that the last restore knew nothing of may still be within its lease.
    pub(crate) fn is_after_restore(&self, now: Timestamp) -> bool {
        let longest = self.leases.max_ttl.max(self.leases.max_paused_unsaved());
        self.milestones.restored_at.is_some_and(|restored_at| now < restored_at + longest)
    }

    /// Refuses values that could not work, by their key.
    pub fn check(&self) -> Result<(), ApiError> {
        let Self { leases, heartbeats, snapshots, .. } = self;
        duration_within("leases.default_ttl", leases.default_ttl, SECOND, YEAR)?;
        duration_within("leases.max_ttl", leases.max_ttl, SECOND, YEAR)?;
        duration_within("leases.max_wait", leases.max_wait, Duration::ZERO, YEAR)?;
        duration_within("leases.max_paused", leases.max_paused, SECOND, YEAR)?;
        duration_within("leases.hibernate_after", leases.hibernate_after, Duration::ZERO, YEAR)?;
        duration_within("leases.max_resident", leases.max_resident, SECOND, YEAR)?;
        duration_within("leases.max_outage", leases.max_outage, Duration::ZERO, YEAR)?;
        duration_within("leases.keep_ended", leases.keep_ended, SECOND, YEAR)?;
        duration_within(
            "heartbeats.interval",
            heartbeats.interval,
            SHORTEST_INTERVAL,
            Duration::from_hours(1),
        )?;
        duration_within("heartbeats.lost_after", heartbeats.lost_after, SHORTEST_INTERVAL * 3, YEAR)?;
        duration_within(
            "heartbeats.not_ready_after",
            heartbeats.not_ready_after,
            SHORTEST_INTERVAL * 3,
            heartbeats.lost_after,
        )
        .map_err(|error| ApiError::invalid(format!("{error}, which is heartbeats.lost_after")))?;
        if leases.max_waiting > MOST_WAITING {
            let waiting = leases.max_waiting;
            return Err(ApiError::invalid(format!(
                "leases.max_waiting is {waiting}: use at most {MOST_WAITING}"
            )));
        }
        duration_within("snapshots.interval", snapshots.interval, SHORTEST_INTERVAL, YEAR)?;
        duration_within(
            "snapshots.log_retention",
            snapshots.log_retention.unwrap_or(SECOND),
            SECOND,
            100 * YEAR,
        )?;
        if !(2..=MOST_SNAPSHOTS).contains(&snapshots.keep) {
            return Err(ApiError::invalid(format!(
                "snapshots.keep is {}: use 2 to {MOST_SNAPSHOTS}, so that a damaged one has another behind it",
                snapshots.keep
            )));
        }
        if let Some(replicas) = self.cluster.replicas.filter(|replicas| ![1, 3, 5].contains(replicas)) {
            return Err(ApiError::invalid(format!("cluster.replicas is {replicas}: use 1, 3 or 5")));
        }
        if self.pools.len() > MAX_POOLS || Encoding::MessagePack.encode(&self.pools).len() > MAX_SEED_BYTES {
            return Err(ApiError::invalid(format!(
                "pools: are too many for one file: keep to {MAX_POOLS} and {MAX_SEED_BYTES} bytes"
            )));
        }
        for (name, pool) in &self.pools {
            self.check_pool(pool).map_err(|error| ApiError::invalid(format!("pools.{name}.{error}")))?;
        }
        self.images.check()?;
        self.e2b.check()?;
        self.previews.check()?;
        self.expander.grpc.iter().try_for_each(GrpcSettings::check)
    }

    pub(crate) fn check_pool(&self, pool: &PoolSettings) -> Result<(), ApiError> {
        pool.check()?;
        duration_within("max_ttl", pool.max_ttl.unwrap_or(SECOND), SECOND, self.leases.max_ttl)
            .map_err(|error| ApiError::invalid(format!("{error}, which is leases.max_ttl")))
    }
}
