//! A tenant that asks for too much at once.

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use sandfleet_actors::Fleet;
use sandfleet_events::{SandboxKey, TenantId, Uid};
use serde_json::json;
use tokio::task::spawn_local;

use crate::state::plant::Plant;
use crate::world::{Shared, parsed};

/// More than a leader takes at once.
const FLOOD: u64 = 20_000;

/// Fills the leader's door with another tenant's releases.
pub fn flood(shared: &Shared, fleet: &Fleet, victim: &TenantId) {
    let tenant: TenantId = shared.with(|world| {
        world.allow_for_a_flood();
        if world.has(Plant::TenantsShareOneLane) { victim.clone() } else { parsed(json!("loud")) }
    });
    let release = |number| {
        let (fleet, key) = (fleet.clone(), SandboxKey { tenant: tenant.clone(), id: Uid(number).into() });
        let mut call = Box::pin(tokio::task::unconstrained(async move { fleet.release(key).await }));
        call.as_mut().now_or_never().is_none().then_some(call)
    };
    let calls: FuturesUnordered<_> = (0..FLOOD).filter_map(release).collect();
    spawn_local(calls.count());
}
