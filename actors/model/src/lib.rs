//! What sandfleet knows and decides, with no actors, clock or I/O. Private to the project.
//!
//! Imports run one way: `records`, then `state`, `snapshot` and `view`, and on top of those the `rules`.

mod checker;
mod errors;
mod hints;
mod keys;
mod limits;
mod maps;
mod parallel;
mod records;
mod rules;
mod settings;
mod snapshot;
mod state;
#[cfg(test)]
mod testing;
mod timekeeping;
mod usage;
mod view;

pub use checker::{Checker, Violation};
pub use keys::cipher::Key;
pub use keys::ring::{KeyChange, Keys, RegionKeys};
pub use limits::MAX_REQUESTS;
pub use maps::{SandboxMap, WorkerMap, remove_and_shrink};
pub use records::sandbox::{Receipt, SandboxRecord};
pub use records::worker::WorkerRecord;
pub use rules::commands::batch::Addressee;
pub use rules::commands::manifests::{ManifestAction, ManifestRequest, ManifestSave};
pub use rules::commands::requests::VolumeControl;
pub use rules::commands::requests::{Caller, Changes, Control, LeaseChange, Operation, Reported};
pub use rules::expansion::{Expansion, Want};
pub use rules::outages::RENEWAL_WINDOW;
pub use rules::scaling::payoff::{move_stall, move_time};
pub use settings::{BlobSettings, E2b, GrpcSettings, Heartbeats, Images, Leases, Settings, Snapshots};
pub use snapshot::codec::{Decoder, SnapshotError};
pub use snapshot::evidence::{LastKnownState, RestoreEvidence};
pub use snapshot::staging::StagedRestore;
pub use snapshot::{Snapshot, State};
pub use state::backlogs::{Message, Payload};
pub use state::builds::{BuildCommand, BuildEnd, BuildRecord, Builds, PLAN_TIMEOUT, Surplus, upload_key};
pub use state::ended::text_bytes;
pub use state::jobs::{JOBS_REVISION, JobStep, Jobs, SnapshotRecord, UploadPhase, UploadRecord};
pub use state::links::LinkRecord;
pub use state::manifest_updates::{ListedManifest, ManifestFollower, ManifestUpdate};
pub use state::region::Position;
pub use state::tokens::seeded_token;
pub use state::webhooks::{WebhookAction, WebhookRecord, WebhookRequest, Webhooks};
pub use timekeeping::{CLOCK_TOLERANCE, TimeEvidence, agreed_time};
pub use usage::ledger::UsageReport;
pub use usage::span::Sum;
pub use usage::tally::{Gap, Tally, UsageScope, only_total_is_known};
pub use view::occupancy::Occupancy;
pub use view::paging::{foreign_page_token, page_size};
pub use view::sandboxes::SandboxFilter;
pub use view::templates::ImageUser;
pub use view::volumes::VolumeWorker;
pub use view::{OrderHeader, View};

/// What the actors need to run the rules.
pub mod deciders {
    pub use crate::rules::commands::actors::{PlannerCommand, RegionCommand, SandboxCommand, WorkerCommand};
    pub use crate::rules::commands::batch::{Batch, Effect};
    pub use crate::rules::commands::output::{NewWorkerActor, Output, PlannerTell, RegionTell, WorkerTell};
    pub use crate::rules::commands::requests::{Action, Reply, Request, Signal};
    pub use crate::rules::election::{Election, PreparedRestore};
    pub use crate::rules::outages::Outages;
    pub use crate::rules::planner::PlannerDecider;
    pub use crate::rules::region::state::RegionDecider;
    pub use crate::rules::sandbox::decider::{Dormant, SandboxDecider};
    pub use crate::rules::shared::Shared;
    pub use crate::rules::worker::decider::WorkerDecider;
}
