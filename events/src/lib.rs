//! The vocabulary of sandfleet: ids, resources, events, wire messages and the frame codec. No I/O.
//!
//! Later releases add fields and variants. Build requests from [`Default`] or a constructor, and keep
//! a `..` in struct patterns and a `_` arm in matches.

pub mod agent;
mod autopilot;
mod claim;
mod digest;
mod egress;
mod encoding;
mod env;
mod error;
mod event;
mod exec;
pub mod executor;
mod feed;
mod fork;
pub mod frame;
mod id;
mod labels;
mod needs;
mod page;
mod plan;
mod pool;
mod regions;
mod request_id;
mod resources;
mod sandbox;
mod scheduler;
mod settings;
mod status;
mod template;
mod tenant;
mod time;
mod token;
mod upload;
mod warm;
mod worker;

pub use autopilot::{AutopilotSettings, Health, Peer, PeerKind, RaftConfiguration};
pub use claim::{Claim, LeaseRequest, Renewal, ValidClaim, Wait};
pub use digest::Digest;
pub use egress::{AddressRange, Egress};
pub use encoding::{Encoding, MAX_MESSAGE_BYTES};
pub use env::{Env, EnvFingerprint, SealedEnv};
pub use error::{ApiError, ErrorBody, ErrorCode, excerpt};
pub use event::{
    Ending, Event, OperatorChange, OperatorEvent, PoolChange, PoolEvent, RegionChange, SandboxChange,
    SandboxEvent, WorkerChange, WorkerEvent,
};
pub use exec::{Exec, ExecResult, Logs, SandboxUsage};
pub use feed::{FeedFilter, FeedItem};
pub use fork::{Fork, Forked, Forks, NewSnapshot};
pub use id::{
    Epoch, GroupId, InstanceId, PoolId, RegionId, SandboxId, ServerId, TemplateId, TenantId, TokenId, Uid,
    WorkerId,
};
pub use labels::Labels;
pub use needs::Ability;
pub use page::{MAX_PAGE_SIZE, Page, SandboxQuery};
pub use plan::{Creation, Deletion, Plan, PlannedMachine, Standing};
pub use pool::{ExpanderKind, Group, Pool, PoolSettings};
pub use regions::{Cursor, MAX_REGIONS, MergedPage, Region, RegionResult, RegionResults};
pub use request_id::RequestId;
pub use resources::Resources;
pub use sandbox::{
    Class, Network, OnDeadline, Reason, Sandbox, SandboxKey, SandboxSpec, SandboxState, SandboxStatus,
};
pub use scheduler::{Algorithm, Preemption, SchedulerSettings};
pub use settings::Versioned;
pub use status::{ReleasedCount, Restored, ServerStatus};
pub use template::{
    Driver, IMAGES_LABEL, Image, Layer, OUTBOUND_LABEL, Pin, Template, TemplateKey, TemplateSettings,
};
pub use tenant::{Tenant, TenantLimits, Usage};
pub use time::{Timestamp, backoff, duration_within};
pub use token::{IssuedToken, Join, NewToken, Role, Token, e2b_key_of, secret_in_e2b_key};
pub use upload::{StoredBlob, TemplateChanges};
pub use warm::{WarmPool, WarmShare, WarmStock};
pub use worker::{
    Binding, Drain, NewWorker, Owner, UidGuard, Worker, WorkerState, WorkerStatus, WorkerUpdate,
};
