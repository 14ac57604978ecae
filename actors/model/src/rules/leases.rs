//! How long a lease is.

use sandfleet_events::{ApiError, LeaseRequest, PoolId, Timestamp};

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
