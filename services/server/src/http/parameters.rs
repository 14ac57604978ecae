//! Describes the parameters that several routes share. Nothing builds these: `request` reads the values.

#![expect(dead_code, reason = "only the derive reads the fields")]

use sandfleet_events::{PoolId, SandboxState, TenantId, WorkerId};
use utoipa::IntoParams;

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct InPath {
    #[param(pattern = "^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$")]
    id: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct TemplateInPath {
    id: sandfleet_events::TemplateId,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct BuildInPath {
    #[param(pattern = "^[0-9a-fA-F]{16}$")]
    id: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct DigestInPath {
    #[param(pattern = "^[0-9a-fA-F]{64}$")]
    id: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct PoolInPath {
    pool: PoolId,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct AsTenant {
    /// Act as this tenant, and not as `default`. A list without it covers every tenant.
    tenant: Option<TenantId>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Stale {
    /// Answer from what this server has, even with no leader.
    stale: Option<bool>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Paged {
    /// The default and the cap are 1,000.
    page_size: Option<u64>,
    /// The `next_page_token` of the page before.
    page_token: Option<String>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filtered {
    /// Any of these states. Without it, the live ones.
    state: Option<Vec<SandboxState>>,
    worker: Option<WorkerId>,
    pool: Option<PoolId>,
    /// `key=value`. A sandbox must have all that are given.
    label: Option<Vec<String>>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Confirmation {
    /// How long to wait for the worker. The default is `5s`.
    #[param(format = "humantime")]
    timeout: Option<String>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct OfUid {
    /// Act only if the sandbox has this `uid`, and is not a later one with the same id.
    #[param(pattern = "^[0-9a-fA-F]{16}$")]
    uid: Option<String>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Cas {
    /// Act only if this is the present `modify_index`.
    cas: Option<u64>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct InRegion {
    /// Forward to this region. With `*` a list answers with a `MergedPage`, the feed merges all regions, and other
    /// reads and changes to settings, pools, tenants and tokens answer with `RegionResults`.
    #[param(pattern = "^([*]|[A-Za-z0-9][A-Za-z0-9_-]{0,127})$")]
    region: Option<String>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct InSandbox {
    /// Absolute, or from the user's home.
    path: String,
    /// Who owns what is written. The default is the sandbox's own user.
    user: Option<String>,
}
