//! `/v1/templates`, `/v1/blobs`, and a sandbox's `…/snapshot` and `…/fork`

use std::sync::Arc;

use utoipa_axum::router::OpenApiRouter;

use crate::api::Api;

pub(super) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
}
