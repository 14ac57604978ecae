//! How long a lease is.

use sandfleet_events::{ApiError, LeaseRequest, OnDeadline, PoolId, Resumption, SandboxChange, Timestamp};

use crate::records::sandbox::SandboxRecord;
use crate::rules::commands::requests::LeaseChange;
use crate::settings::Settings;

/// The deadline of a lease that begins now.
pub(crate) fn grant(request: LeaseRequest, pool: &PoolId, settings: &Settings, now: Timestamp) -> Timestamp {
    let wanted = match request {
        LeaseRequest::Default => now + settings.leases.default_ttl,
        LeaseRequest::For(ttl) => now + ttl,
        LeaseRequest::Until(time) => time.rounded_up_to_second(),
    };
    wanted.min(now + settings.max_ttl(pool))
}

impl SandboxRecord {
    /// The deadline that a waiting or restored sandbox would run on, from now.
    pub(crate) fn next_deadline(&self, settings: &Settings, now: Timestamp) -> Timestamp {
        let request = match self.resumption() {
            Some(&Resumption { deadline: Some(deadline), .. }) => return deadline,
            Some(resumption) => LeaseRequest::new(resumption.ttl_seconds, None),
            None => self.spec.lease(),
        };
        grant(request, &self.spec.pool, settings, now)
    }

    /// The lease that this resume asks for a paused sandbox.
    pub(crate) fn lease_to_resume(
        &self,
        change: LeaseChange,
        settings: &Settings,
        now: Timestamp,
    ) -> LeaseRequest {
        let is_default = change.lease() == LeaseRequest::Default;
        let asked = if is_default { LeaseRequest::new(self.spec.ttl_seconds, None) } else { change.lease() };
        let promised = self.lease_until().filter(|_| is_default || matches!(change, LeaseChange::Wake(_)));
        // A call is not to carry a sandbox past the time that its claim has set for its end.
        let has_fixed_end = self.spec.shutdown_time.is_some() && self.spec.on_deadline == OnDeadline::End;
        let is_bound_by_it = has_fixed_end && matches!(change, LeaseChange::Wake(_));
        promised
            .filter(|&until| is_bound_by_it || until > grant(asked, &self.spec.pool, settings, now))
            .map_or(asked, LeaseRequest::Until)
    }

    /// Gives up the sandbox's way back to a worker. Its checkpoint stands, so nothing is lost.
    pub(crate) fn back_to_hibernation(
        &self,
        message: Option<String>,
        settings: &Settings,
        now: Timestamp,
    ) -> SandboxChange {
        let keeps_lease = self.is_moving() || self.spec.idle_pause_seconds.is_some();
        let lease_until =
            self.resumption().filter(|_| keeps_lease).and_then(|resumption| resumption.deadline);
        SandboxChange::Hibernated { deadline: now + settings.leases.max_paused, lease_until, message }
    }
}

pub(crate) fn refuse_past(request: LeaseRequest, now: Timestamp) -> Result<(), ApiError> {
    match request {
        LeaseRequest::Until(time) if time <= now => Err(ApiError::invalid(format!(
            "shutdown_time: {time} has passed, since it is {now}: send a later time, or ttl_seconds"
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::testing::at;

    #[test]
    fn a_shutdown_time_is_judged_as_sent_and_granted_rounded_up() {
        let millis = |count| at(10) + Duration::from_millis(count);
        assert!(refuse_past(LeaseRequest::Until(millis(100)), millis(500)).is_err());
        assert_eq!(
            grant(LeaseRequest::Until(millis(600)), &PoolId::default(), &Settings::default(), millis(500)),
            at(11)
        );
    }

    #[test]
    fn every_grant_is_clamped_to_the_pools_limit() {
        let mut settings = Settings::default();
        let short: PoolId = "short".parse().unwrap();
        settings.pools.insert(short.clone(), serde_json::from_str(r#"{"max_ttl": "60s"}"#).unwrap());
        for request in [LeaseRequest::Default, LeaseRequest::For(Duration::MAX), LeaseRequest::Until(at(999))]
        {
            assert_eq!(grant(request, &short, &settings, at(10)), at(70));
        }
        assert_eq!(grant(LeaseRequest::Default, &PoolId::default(), &settings, at(10)), at(310));
        assert_eq!(grant(LeaseRequest::For(Duration::MAX), &PoolId::default(), &settings, at(0)), at(86_400));
    }
}
