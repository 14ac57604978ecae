//! `/v1/operator/keys` and `/v1/operator/store`

use sandfleet_events::{KeyStatus, StoreStatus};

use super::answer::{Answer, ok};
use super::parameters::Stale;
use super::request::{Query, State};

/// List the data keys, and say which of them the server that answers can open
#[utoipa::path(get, path = "/v1/operator/keys", operation_id = "get_keys", tag = "operator",
    params(Stale), responses((status = 200, body = KeyStatus, description = "The keys' ids")))]
pub(super) async fn keys(api: State, query: Query) -> Answer {
    api.read(query.finish()?).await?;
    ok(&api.key_status()?)
}

/// Add a data key, and wrap them all with the servers' present region key
#[utoipa::path(post, path = "/v1/operator/keys/rotate", operation_id = "rotate_keys", tag = "operator",
    responses((status = 200, body = KeyStatus, description = "The keys' ids")))]
pub(super) async fn rotate(api: State, query: Query) -> Answer {
    query.finish()?;
    ok(&api.rotate_keys(&query.caller).await?)
}

/// Read how full NATS's store is
#[utoipa::path(get, path = "/v1/operator/store", operation_id = "get_store", tag = "operator",
    responses((status = 200, body = StoreStatus, description = "The store")))]
pub(super) async fn store(api: State, query: Query) -> Answer {
    query.finish()?;
    ok(&api.store_status().await?)
}

/// Delete all history behind a new snapshot, from NATS's files and the other regions' copies too. With S3, it is archived first
#[utoipa::path(post, path = "/v1/operator/store/trim", operation_id = "trim_log", tag = "operator",
    params(("archive" = Option<bool>, Query, description = "With false, what the archive lacks is given up, as when S3 is down.")),
    responses((status = 200, body = StoreStatus, description = "The store")))]
pub(super) async fn trim(api: State, mut query: Query) -> Answer {
    let skips_archive = query.flag("archive")? == Some(false);
    query.finish()?;
    ok(&api.trim_whole_log(&query.caller, skips_archive).await?)
}
