//! What a sandbox has used over time.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::{SandboxUsage, Timestamp};

growing! {
    /// A sandbox's metrics. There are none of the times when it was paused.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Metrics {
        /// Oldest first. While the sandbox runs, the last is of the present.
        pub items: Vec<MetricsSample>,
    }
}

growing! {
    /// The mean CPU since the sample before, and the rest as it was then. Where samples are joined, the rest is the peak.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct MetricsSample {
        pub at: Timestamp,
        #[serde(flatten)]
        pub usage: SandboxUsage,
    }
}
