//! What `/metrics` shows. `activity` counts what happens, and `state` looks at the view when it is asked.
//!
//! No label's value comes from a caller, except the names of at most 64 pools and 64 regions.

mod activity;
mod state;

use prometheus::{Registry, TextEncoder};

use crate::api::Api;
pub(crate) use activity::ACTIVITY;

impl Api {
    /// In Prometheus's text format.
    pub async fn metrics(&self) -> prometheus::Result<String> {
        let registry =
            Registry::new_custom(None, Some([("region".to_owned(), self.region.to_string())].into()))?;
        ACTIVITY.register(&registry)?;
        state::describe(self, &registry).await?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
