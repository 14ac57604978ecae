//! Where a sandbox with the network `outbound` may connect.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::{ApiError, excerpt};

const MAX_RANGES: usize = 256;

/// A sandbox's own lists. `allow` beats `deny`, and neither opens what the worker's operator has not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Egress {
    /// Exceptions to `deny`. To allow nothing else, deny `0.0.0.0/0`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<AddressRange>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<AddressRange>,
}

impl Egress {
    pub fn new(allow: Vec<AddressRange>, deny: Vec<AddressRange>) -> Self {
        Self { allow, deny }
    }

    pub fn is_empty(&self) -> bool {
        self.allow.is_empty() && self.deny.is_empty()
    }

    pub(crate) fn check(&self) -> Result<(), ApiError> {
        match self.allow.len() + self.deny.len() {
            ..=MAX_RANGES => Ok(()),
            count => Err(ApiError::invalid(format!("egress: has {count} ranges: send at most {MAX_RANGES}"))),
        }
    }
}

/// A claim is told of an unknown field. The log, replies and orders may have one from a later release.
pub(crate) fn known_lists<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<Egress>>, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Lists {
        allow: Vec<AddressRange>,
        deny: Vec<AddressRange>,
    }
    Ok(Option::deserialize(deserializer)?.map(|Lists { allow, deny }| Box::new(Egress { allow, deny })))
}

/// Such as `203.0.113.0/24`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ToSchema)]
#[schema(value_type = String, format = "cidr")]
pub struct AddressRange(IpNet);

impl AddressRange {
    pub fn first(self) -> IpAddr {
        self.0.network()
    }

    pub fn prefix_length(self) -> u8 {
        self.0.prefix_len()
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }
}

impl FromStr for AddressRange {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let text = text.trim();
        let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        range.map(|range| Self(range.trunc())).ok_or_else(|| {
            ApiError::invalid(format!(
                "{} is not an address range: write one such as 203.0.113.0/24. Host names are not supported",
                excerpt(text)
            ))
        })
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.prefix_len() == self.0.max_prefix_len() {
            true => self.0.addr().fmt(f),
            false => self.0.fmt(f),
        }
    }
}

impl Serialize for AddressRange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for AddressRange {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "an address range")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_claim_is_told_of_a_later_field() {
        let mut egress = serde_json::json!({"deny": ["1.1.1.1"]});
        let claim = |egress| {
            serde_json::from_value::<crate::Claim>(
                serde_json::json!({"network": "outbound", "egress": egress}),
            )
        };
        let spec = claim(egress.clone()).unwrap().validate().unwrap().spec;
        egress["later"] = true.into();
        assert!(claim(egress.clone()).is_err());
        let mut later = serde_json::json!(spec);
        later["egress"] = egress;
        assert_eq!(serde_json::from_value::<crate::SandboxSpec>(later).unwrap().egress, spec.egress);
    }

    #[test]
    fn a_range_loses_its_host_bits_and_a_name_is_refused() {
        let read = |text: &str| text.parse::<AddressRange>().map(|range| range.to_string()).ok();
        let shown = [" 10.1.2.3/8", "1.1.1.1", "2001:db8::1/32"].map(read);
        assert_eq!(shown.map(Option::unwrap), ["10.0.0.0/8", "1.1.1.1", "2001:db8::/32"]);
        assert_eq!(["example.com", "1.1.1.1/33", "1.1.1.1 }", ""].map(read), [const { None }; 4]);
    }
}
