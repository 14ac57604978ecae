//! E2B's `timeout`, as a lease. A native answer shows a lease that was cut short and E2B's do not, so here that is an error.

use sandfleet_events::{ApiError, PoolId, Sandbox};

use super::call::Call;

/// The SDKs send it when the program names none, so it only stands for as much of that as can be had.
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;

/// Refuses more than a lease in `pool` may last.
pub(super) fn ttl_of(call: &Call, pool: &PoolId, timeout: Option<u64>) -> Result<u64, ApiError> {
    // A ttl of 0 would mean the native default.
    let ttl = timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS).max(1);
    let of_pool = call.api().view.pool(pool).ok().and_then(|pool| pool.settings.max_ttl);
    let most = of_pool.into_iter().fold(call.adapter().max_ttl, Ord::min).as_secs();
    if ttl > most && ttl != DEFAULT_TIMEOUT_SECONDS {
        return Err(ApiError::invalid(format!(
            "timeout: is {ttl} seconds, and may be at most {most}: ask for less and set it again later, \
             or have max_ttl raised"
        )));
    }
    Ok(ttl)
}

/// An error if a drain has cut the lease of `ttl` short. The sandbox then has all the time that is left.
pub(super) fn check_granted(call: &Call, renewed: &Sandbox, ttl: u64) -> Result<(), ApiError> {
    let worker = renewed.status.worker.as_ref().and_then(|id| call.api().view.worker(id).ok());
    match worker.and_then(|worker| worker.status.drain_deadline) {
        Some(end) if renewed.status.deadline == Some(end) && ttl != DEFAULT_TIMEOUT_SECONDS => {
            Err(ApiError::conflict(format!(
                "timeout: sandbox {} ends at {end}, since its worker is being drained: ask for less, \
                 or create a sandbox from a snapshot of it",
                renewed.uid
            )))
        }
        _ => Ok(()),
    }
}
