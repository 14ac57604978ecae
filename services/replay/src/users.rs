//! Simulated users. Each claims a sandbox, renews it for as long as its work lasts, and releases it.

use std::rc::Rc;
use std::time::Duration;

use sandfleet_actors::Clock;
use sandfleet_events::{ApiError, ErrorCode, LeaseRequest, SandboxState, TenantId, Timestamp};
use sandfleet_model::{LeaseChange, Receipt, move_stall};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::sleep;

use crate::region::Region;
use crate::trace::{Row, Trace};

/// Longer than `max_wait` can be.
const PLACEMENT_TIMEOUT: Duration = Duration::from_hours(400 * 24);

/// How one claim fared.
pub(crate) struct Wait {
    pub duration: Duration,
    /// False if it was refused, or ran out of waiting time.
    pub is_served: bool,
}

/// Returns once every claim is placed or given up. One that is refused counts as having waited for `max_wait`.
pub(crate) async fn play(
    region: &Rc<Region>,
    trace: &Trace,
    max_wait: Duration,
) -> anyhow::Result<Vec<Wait>> {
    let (mut waiting, mut waits) = (JoinSet::new(), Vec::with_capacity(trace.rows.len()));
    for &row in &trace.rows {
        region.sleep_until(row.arrival).await;
        let mut claim = row.claim();
        claim.pool = Some(region.pool.clone());
        match region.fleet.claim(TenantId::default(), claim.validate()?).await {
            Ok(receipt) => drop(waiting.spawn_local(wait_for_room(Rc::clone(region), row, receipt))),
            Err(error) if error.code == ErrorCode::NoLeader => return Err(error.into()),
            Err(_) => waits.push(Wait { duration: max_wait, is_served: false }),
        }
        while let Some(wait) = waiting.try_join_next() {
            waits.push(wait??);
        }
    }
    while let Some(wait) = waiting.join_next().await {
        waits.push(wait??);
    }
    Ok(waits)
}

async fn wait_for_room(region: Rc<Region>, row: Row, receipt: Receipt) -> Result<Wait, ApiError> {
    let sandbox = region
        .view
        .wait_for(&receipt, sleep(PLACEMENT_TIMEOUT), |sandbox| sandbox.state() != SandboxState::Pending)
        .await?;
    let (now, is_served) = (region.clock.now(), sandbox.worker().is_some());
    if is_served {
        spawn_local(work(region, receipt, row, now));
    }
    Ok(Wait { duration: now.since(row.arrival), is_served })
}

/// A lease is renewed when a third of it is left. The work stands still for the stall of each move, and so ends later.
async fn work(
    region: Rc<Region>,
    Receipt { key, .. }: Receipt,
    row: Row,
    began: Timestamp,
) -> Result<(), ApiError> {
    loop {
        let (sandbox, now) = (region.view.sandbox(&key)?, region.clock.now());
        let moves = sandbox.moves() + u32::from(sandbox.is_moving());
        let done_at = began + row.lifetime + move_stall(row.size.memory_mib) * moves;
        if done_at <= now {
            return region.fleet.release(key).await.map(drop);
        }
        match sandbox.show().status.deadline.filter(|&deadline| deadline < done_at) {
            Some(deadline) => {
                region.sleep_until(deadline - deadline.since(now) / 3).await;
                let lease = LeaseRequest::new(Some(row.ttl_seconds), None);
                region.fleet.change_lease(key.clone(), LeaseChange::Renew(lease)).await?;
            }
            None => region.sleep_until(done_at).await,
        }
    }
}
