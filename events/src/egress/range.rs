//! Ranges of addresses.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use utoipa::ToSchema;

use super::text::as_text;
use crate::{ApiError, excerpt};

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
                "{} is not an address range: write one such as 203.0.113.0/24",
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

as_text!(AddressRange, "an address range");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_loses_its_host_bits_and_a_name_is_refused() {
        let read = |text: &str| text.parse::<AddressRange>().map(|range| range.to_string()).ok();
        let shown = [" 10.1.2.3/8", "1.1.1.1", "2001:db8::1/32"].map(read);
        assert_eq!(shown.map(Option::unwrap), ["10.0.0.0/8", "1.1.1.1", "2001:db8::/32"]);
        assert_eq!(["example.com", "1.1.1.1/33", "1.1.1.1 }", ""].map(read), [const { None }; 4]);
    }
}
