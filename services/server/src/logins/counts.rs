//! Holds tenants to their `max_connections` on NATS, so that none can take all that a node accepts.
//!
//! NATS tells a server of each login, and of no logout. So a server adds up the logins that it has granted, and
//! asks NATS for the true numbers while some tenant may be near its limit.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_bus::internal::Login;
use sandfleet_events::TenantId;
use tokio::time::{Instant, sleep};

use super::users::token_of_user;
use crate::state::Api;

const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);
/// A recount lists every connection, so the wait for the next is this many times as long as it took.
const REST_FACTOR: u32 = 5;
/// Other servers grant logins too, so a recount is due from this part of a limit on.
const NEAR_LIMIT_DIVISOR: u64 = 4;

#[derive(Default)]
pub(super) struct ConnectionCounts(Mutex<HashMap<TenantId, u64>>);

fn limit_of(api: &Api, tenant: &TenantId) -> Option<u64> {
    api.view.limits_of(tenant)?.max_connections
}

impl ConnectionCounts {
    fn counts(&self) -> MutexGuard<'_, HashMap<TenantId, u64>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub fn admit(&self, api: &Api, tenant: &TenantId) -> Result<(), String> {
        let limit = limit_of(api, tenant);
        let mut counts = self.counts();
        let count = counts.entry(tenant.clone()).or_default();
        if let Some(limit) = limit.filter(|&limit| *count >= limit) {
            return Err(format!(
                "tenant {tenant} is at its max_connections of {limit}: close one, or have it raised"
            ));
        }
        *count += 1;
        Ok(())
    }

    pub async fn keep_true(&self, api: &Api) {
        loop {
            sleep(RECOUNT_INTERVAL).await;
            let is_near = |(tenant, &count): (&TenantId, &u64)| {
                limit_of(api, tenant).is_some_and(|limit| count > limit / NEAR_LIMIT_DIVISOR)
            };
            let is_due = self.counts().iter().any(is_near);
            let Some(system) = api.link().ok().and_then(|link| link.system.as_ref()).filter(|_| is_due)
            else {
                continue;
            };
            let began = Instant::now();
            // If NATS does not say, logins that have long ended must not lock a tenant out.
            let logins =
                system.logins(|user| token_of_user(&api.region, user).is_some()).await.unwrap_or_default();
            let tenant_of = |login: &Login| {
                api.view.token(&token_of_user(&api.region, &login.user)?).ok()?.tenant.clone()
            };
            let mut counts = HashMap::new();
            for tenant in logins.iter().filter_map(tenant_of) {
                *counts.entry(tenant).or_default() += 1;
            }
            *self.counts() = counts;
            sleep(began.elapsed() * REST_FACTOR).await;
        }
    }
}
