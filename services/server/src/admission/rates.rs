//! Tenants' rates. Each is a bucket that holds one second's worth, and fills steadily.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use sandfleet_events::{TenantId, TenantLimits};

use crate::lane::Lane;

/// Only deleted tenants can bring the table to this size. It then starts again.
const MAX_METERS: usize = 100_000;
const MIB: f64 = (1 << 20) as f64;

/// Each lane is counted apart, so that a tenant's own claims cannot crowd out its renewals.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Meter {
    Lane(Lane),
    WorkQueue,
}

#[derive(Clone, Copy)]
pub(super) struct Spending {
    pub requests: u32,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Rates(Mutex<HashMap<(TenantId, Meter), Spent>>);

/// How much of each bucket is empty, in seconds of its rate.
#[derive(Default)]
struct Spent {
    at: Duration,
    seconds: [f64; 2],
}

impl Rates {
    /// A refusal spends nothing. `now` may be on any clock, if it is the same for each call with this meter.
    pub fn spend(
        &self,
        tenant: &TenantId,
        meter: Meter,
        limits: &TenantLimits,
        spending: Spending,
        now: Duration,
    ) -> Result<(), String> {
        let wanted = [
            ("max_requests_per_second", limits.max_requests_per_second, f64::from(spending.requests)),
            ("max_mib_per_second", limits.max_mib_per_second, spending.bytes as f64 / MIB),
        ];
        let mut meters = self.0.lock().expect("nothing panics under this lock");
        if meters.len() >= MAX_METERS {
            meters.clear();
        }
        let spent = meters.entry((tenant.clone(), meter)).or_default();
        let refill = now.saturating_sub(std::mem::replace(&mut spent.at, now)).as_secs_f64();
        spent.seconds = spent.seconds.map(|seconds| (seconds - refill).max(0.0));
        let mut after = spent.seconds;
        for (seconds, (key, limit, amount)) in after.iter_mut().zip(wanted) {
            let Some(limit) = limit else { continue };
            *seconds += amount / limit as f64;
            // The margin is for rounding.
            if *seconds > 1.0 + 1e-9 {
                return Err(format!(
                    "tenant {tenant} is over its {key} of {limit}: slow down, or have it raised"
                ));
            }
        }
        spent.seconds = after;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_gives_one_seconds_worth_at_once_and_then_its_rate_even_if_the_clock_goes_back() {
        let rates = Rates::default();
        let mut limits = TenantLimits::default();
        limits.max_requests_per_second = Some(10);
        limits.max_mib_per_second = Some(2);
        let granted = |lane, bytes, millis| {
            let spending = Spending { requests: 1, bytes };
            let now = Duration::from_millis(millis);
            let spend = || rates.spend(&TenantId::default(), Meter::Lane(lane), &limits, spending, now).ok();
            std::iter::from_fn(spend).count()
        };
        let claims = [9000, 9300, 60_000, 1000, 1500].map(|millis| granted(Lane::Claims, 100, millis));
        assert_eq!(claims, [10, 3, 10, 0, 5]);
        assert_eq!([granted(Lane::Leases, 100, 1500), granted(Lane::Calls, 1 << 20, 1500)], [10, 2]);
    }
}
