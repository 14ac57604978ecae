//! A typed client for sandfleet over NATS.
//!
//! ```no_run
//! use sandfleet_bus::Client;
//! use sandfleet_events::{Claim, Exec, RegionId};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect("nats://127.0.0.1:4222", RegionId::default()).await?;
//! let sandbox = client.claim(Claim::default()).await?;
//! let result = client.exec(&sandbox.id, Exec::new(["python3", "-c", "print(6*7)"])).await?;
//! assert_eq!(result.stdout, "42\n");
//! client.release(&sandbox.id).await?;
//! # Ok(())
//! # }
//! ```

mod access_key;
mod addresses;
mod blobs;
mod build_logs;
mod build_verbs;
mod checkpoints;
mod client;
mod clocks;
mod connection;
mod consumers;
mod contents;
mod data_connection;
mod drops;
mod error;
mod headers;
mod log;
mod mirrors;
mod packing;
mod peers;
mod pins;
mod raw;
mod reminder;
mod restore_evidence;
mod retry;
mod scaling;
mod secret_file;
mod secret_verbs;
mod snapshots;
mod store;
mod stored;
mod streams;
mod subjects;
mod system;
mod tunnel;
mod url;
mod verbs;
mod version;
mod webhook_verbs;
mod work_queue;

pub use client::{Client, ClientError};
pub use url::Security;

/// What sandfleet's own programs use. It is no part of the API, and changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::addresses::{
        ADDRESS_INTERVAL, AddressFinder, AddressList, AddressReport, MAX_REPORTED_ADDRESSES,
    };
    pub use crate::blobs::{PIECE_BYTES, Piece, PieceRequest, Seal, SignedObject, Upload, encode_piece};
    pub use crate::build_verbs::{
        AssignTagsRequest, BuildLogRequest, ListBuildsRequest, NamedBuild, NamedTemplate, StartBuildRequest,
    };
    pub use crate::checkpoints::{
        Begun, ChunkCall, ChunkReader, Found, Frame as ChunkFrame, MAX_FORWARDED_CHUNKS, PartsOwner,
    };
    pub use crate::connection::Bus;
    pub use crate::consumers::{QUEUE_CONSUMER, executor_consumer};
    pub use crate::data_connection::data_threads;
    pub use crate::drops::Drops;
    pub use crate::error::BusError;
    pub use crate::log::{AppendError, EventLog, LogEntry};
    pub use crate::packing::{pack, unpack};
    pub use crate::peers::{Follower, LogReplicas, RaftGroup, peer_id};
    pub use crate::raw::{Delivery, Outgoing, RawConnection};
    pub use crate::reminder::Reminder;
    pub use crate::retry::{Backoff, retry_policy};
    pub use crate::secret_file::read_secret;
    pub use crate::secret_verbs::{ListSecretsRequest, NamedSecret, SetEgressRequest, SetSecretRequest};
    pub use crate::snapshots::SnapshotName;
    pub use crate::store::{AccountUse, FILE_BYTES, Fill};
    pub use crate::streams::{StreamKind, ensure_streams};
    pub use crate::subjects::{EVERY_PRESENCE, HUB, SHARED_API, Subjects, inbox_of, is_inbox, last_token};
    pub use crate::system::{Login, Node, Replica, System};
    pub use crate::tunnel::volume::{
        MAX_VOLUME_FRAME_BYTES, VolumeAction, VolumeCall, VolumeListing, read_volume_answer,
        read_volume_frame, write_volume_answer, write_volume_frame,
    };
    pub use crate::tunnel::{
        Listener, Load, LogFollower, MIN_WINDOW, Meter, Peer, SANDBOX_AWAY, Segment, Service, Tunnel,
        TunnelError, TunnelRequest, TunnelStream, pump,
    };
    pub use crate::url::{NatsUrl, crypto_provider, is_loopback};
    pub use crate::verbs::{CreateLinkRequest, MetricsRequest, RevokeLinkRequest};
    pub use crate::verbs::{
        DEFAULT_CLAIM_TIMEOUT, DEFAULT_RENEW_TIMEOUT, DEFAULT_SAVE_TIMEOUT, ExecAnswer, ExecRequest,
        ForkRequest, MoveRequest, Named, PauseRequest, RenewRequest, ResumeRequest, SnapshotRequest,
    };
    pub use crate::verbs::{NamedVolume, VolumePage};
    pub use crate::version::{MAINTAINED_NATS_VERSION, is_maintained_version, is_supported_version};
    pub use crate::webhook_verbs::{ListWebhooksRequest, NamedWebhook, UpdateWebhookRequest};
    pub use crate::work_queue::{Ack, Queued, WorkQueue};
}
