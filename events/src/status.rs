//! Small replies that describe no single sandbox or worker.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{RegionId, ServerId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ServerStatus {
    pub region: RegionId,
    /// The server that answered.
    pub server: ServerId,
    /// Null while no server is known to lead.
    pub leader: Option<ServerId>,
    pub is_leader: bool,
    /// The last event that this server has applied.
    pub index: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ReleasedCount {
    pub released: u64,
}
