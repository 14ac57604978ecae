//! Orders and reports about a sandbox's egress. They have stamps of their own, since a secret can change with no event
//! about the sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Digest, Egress, HeaderName, SecretValue, Uid};

/// Of two policies for one sandbox, that with the higher stamp is the later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct EgressStamp {
    /// The log's time in milliseconds when the lists were changed, or 0 for the claim's. A count would begin again
    /// after a restore.
    pub lists: u64,
    /// Likewise, when the values were looked up.
    pub values: u64,
}

/// What a sandbox's uplink enforces. It has no secret, so an agent keeps it on its disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EgressPolicy {
    pub stamp: EgressStamp,
    #[serde(deserialize_with = "crate::egress::written")]
    pub egress: Egress,
    /// Shows a restored region that a leader gave this sandbox these headers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proof: Option<Digest>,
}

/// Put this policy in force unless a later one is, and then send an [`EgressReport`], also for a repeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EgressOrder {
    pub policy: EgressPolicy,
    /// The whole value of each of the policy's headers, in their order. None if its secret is gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Option<SecretValue>>,
    /// The stored secrets that were filled into headers' own values, so that a host's echo of one can be masked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub embedded: Vec<SecretValue>,
}

impl EgressOrder {
    /// For a `start` or `restore` that has no order of its own.
    pub fn of_lists(egress: Egress) -> Self {
        Self { policy: EgressPolicy { egress, ..EgressPolicy::default() }, ..Self::default() }
    }

    /// The headers for a request to `host`, which are those of the narrowest pattern that matches it.
    pub fn headers_for(&self, host: &str) -> Vec<(&HeaderName, &SecretValue)> {
        let headers = &self.policy.egress.headers;
        let matching = headers.iter().map(|header| &header.host).filter(|pattern| pattern.matches(host));
        let narrowest = matching.max_by_key(|pattern| pattern.narrowness());
        let meant = headers.iter().zip(&self.values).filter(|(header, _)| Some(&header.host) == narrowest);
        meant.filter_map(|(header, value)| Some((&header.header, value.as_ref()?))).collect()
    }
}

/// The answer to an `egress` order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EgressReport {
    pub uid: Uid,
    /// That of the policy in force.
    pub stamp: EgressStamp,
    /// That policy, if its lists are later than the order's, as they can be after a restore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub later: Option<Box<EgressPolicy>>,
}

impl EgressReport {
    pub fn new(uid: Uid, ordered: EgressStamp, in_force: &EgressPolicy) -> Self {
        let later = (in_force.stamp.lists > ordered.lists).then(|| Box::new(in_force.clone()));
        Self { uid, stamp: in_force.stamp, later }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_gets_the_headers_of_the_narrowest_host_that_have_a_value() {
        let headers =
            [("*.a.com", "Wide"), ("*.b.a.com", "Narrow"), ("x.a.com", "Exact"), ("x.a.com", "Gone")];
        let headers = headers.map(|(host, header)| json!({"host": host, "header": header, "secret": "k"}));
        let mut order = EgressOrder::of_lists(serde_json::from_value(json!({"headers": headers})).unwrap());
        order.values = vec![Some("1".into()), Some("2".into()), Some("3".into()), None];
        let given = |host| {
            let headers = order.headers_for(host).into_iter();
            headers.map(|(name, value)| format!("{name}: {}", value.expose())).collect::<String>()
        };
        assert_eq!(
            ["y.a.com", "y.b.a.com", "X.a.com", "a.com"].map(given),
            ["Wide: 1", "Narrow: 2", "Exact: 3", ""]
        );
    }
}
