//! A pool's present plan, as replies show it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::words::words;
use crate::{GroupId, Labels, PoolId, Resources, Timestamp, Uid, WarmPool, WorkerId};

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Plan {
        pub pool: PoolId,
        /// When the planner last looked.
        pub at: Timestamp,
        /// How many machines it wants in service, those on their way included.
        pub desired: u32,
        /// What makes up that number.
        pub reason: String,
        /// What holds the planner back, or needs an operator.
        pub warnings: Vec<String>,
        /// Claims that wait for room.
        pub waiting: u32,
        /// The room that it keeps free for claims to come.
        pub headroom: Resources,
        /// The templates that are kept warm in this pool.
        #[serde(default)]
        pub warm: Vec<WarmPool>,
        /// When the executor last reported its machines.
        pub inventory_at: Option<Timestamp>,
        /// Machines that were asked for, and that the inventory lacks.
        pub create: Vec<Creation>,
        /// Machines that were scaled in, and that the inventory still has.
        pub delete: Vec<Deletion>,
        pub machines: Vec<PlannedMachine>,
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Creation {
        pub id: WorkerId,
        pub group: GroupId,
        /// The group's.
        pub capacity: Resources,
        pub labels: Labels,
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Deletion {
        pub id: WorkerId,
        /// Its worker's, if it had one.
        pub uid: Option<Uid>,
    }
}

growing! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct PlannedMachine {
        pub id: WorkerId,
        pub group: GroupId,
        pub standing: Standing,
        pub sandboxes: u32,
        /// Why it is kept, or why it goes.
        pub reason: String,
    }
}

words! {
    /// What a machine is to the planner.
    Standing {
        /// It was asked for, and its worker is not ready yet.
        Booting,
        Serving,
        /// Its worker has stopped beating, and may come back.
        Silent,
        /// An operator has cordoned or drained it.
        Held,
        /// The planner has cordoned it as not needed, and would take it back.
        Resting,
        /// It goes once it is empty, and is not taken back.
        Leaving,
        /// It has had its `scale_in`.
        Removed,
    }
}
