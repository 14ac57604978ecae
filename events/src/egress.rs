//! Where a sandbox with the network `outbound` may connect, and which headers its requests are given.

mod header;
mod host;
mod range;
mod refusal;
mod text;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::ApiError;
use header::RequestedHeader;
pub use header::{EgressHeader, HeaderName};
pub use host::{Destination, HostPattern};
pub use range::AddressRange;
pub use refusal::{EgressStatus, Refusal};

/// A worker has this label, as `true`, if it filters by host name, adds headers and takes new lists.
pub const EGRESS_LABEL: &str = "sandfleet/egress";

const MAX_ENTRIES: usize = 256;
const MAX_HEADERS: usize = 32;
/// What a log replays to depends on it.
const BYTES_PER_HEADER: usize = 256;
const MAX_VALUE_BYTES: usize = 16 << 10;

/// A sandbox's own lists. `allow` beats `deny`, and neither opens what the worker's operator has not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, from = "Requested", into = "Written")]
#[non_exhaustive]
pub struct Egress {
    /// Exceptions to `deny`. To allow nothing else, deny `0.0.0.0/0`, which is implied by a host name here that is
    /// under no name in `deny`. Of two names, the narrower decides.
    #[schema(value_type = Vec<Destination>)]
    pub allow: Vec<AddressRange>,
    #[schema(value_type = Vec<Destination>)]
    pub deny: Vec<AddressRange>,
    /// On the wire, these are in `allow`.
    #[serde(skip)]
    pub allow_hosts: Vec<HostPattern>,
    /// On the wire, these are in `deny`.
    #[serde(skip)]
    pub deny_hosts: Vec<HostPattern>,
    /// At most 32. The sandbox never sees their values.
    pub headers: Vec<EgressHeader>,
}

impl Egress {
    pub fn new(allow: Vec<AddressRange>, deny: Vec<AddressRange>) -> Self {
        Self { allow, deny, ..Self::default() }
    }

    /// From lists that mix addresses and host names.
    pub fn from_lists(allow: Vec<Destination>, deny: Vec<Destination>) -> Self {
        let ((allow, allow_hosts), (deny, deny_hosts)) = (split(allow), split(deny));
        Self { allow, deny, allow_hosts, deny_hosts, headers: Vec::new() }
    }

    /// `allow`, and then `allow_hosts`.
    pub fn allowed(&self) -> Vec<Destination> {
        joined(&self.allow, &self.allow_hosts)
    }

    /// `deny`, and then `deny_hosts`.
    pub fn denied(&self) -> Vec<Destination> {
        joined(&self.deny, &self.deny_hosts)
    }

    pub fn is_empty(&self) -> bool {
        self.allow.is_empty() && self.deny.is_empty() && !self.names_hosts()
    }

    /// Whether a list or a header names a host, which only a worker with [`EGRESS_LABEL`] understands.
    pub fn names_hosts(&self) -> bool {
        !(self.allow_hosts.is_empty() && self.deny_hosts.is_empty() && self.headers.is_empty())
    }

    /// About the memory that its headers take.
    #[doc(hidden)]
    pub fn header_bytes(&self) -> usize {
        let text = |header: &EgressHeader| {
            header.host.as_str().len() + header.header.as_str().len() + header.prefix.len()
        };
        self.headers.iter().map(|header| BYTES_PER_HEADER + text(header) + header.value_bytes()).sum()
    }

    /// As a spec has it: None if it narrows nothing.
    #[doc(hidden)]
    pub fn validate(mut self) -> Result<Option<Box<Self>>, ApiError> {
        // An exception to nothing would leave open all that its author meant to close.
        let is_exception =
            |host: &HostPattern| self.deny_hosts.iter().any(|denied| denied.matches(host.as_str()));
        let everything = "0.0.0.0/0".parse()?;
        if !self.allow_hosts.iter().all(is_exception) && !self.deny.contains(&everything) {
            self.deny.push(everything);
        }
        let entries = self.allow.len() + self.deny.len() + self.allow_hosts.len() + self.deny_hosts.len();
        let value_bytes = self.headers.iter().map(EgressHeader::value_bytes).sum();
        for (count, most, what) in [
            (entries, MAX_ENTRIES, "ranges and names"),
            (self.headers.len(), MAX_HEADERS, "headers"),
            (value_bytes, MAX_VALUE_BYTES, "bytes of header values"),
        ] {
            if count > most {
                return Err(ApiError::invalid(format!("egress: has {count} {what}: send at most {most}")));
            }
        }
        self.headers.iter_mut().try_for_each(EgressHeader::check)?;
        for (place, EgressHeader { host, header, .. }) in self.headers.iter().enumerate() {
            if self.headers[..place]
                .iter()
                .any(|other| other.host == *host && other.header.is(header.as_str()))
            {
                return Err(ApiError::invalid(format!(
                    "egress: has the header {header} twice for {host}: give it once"
                )));
            }
        }
        Ok((!self.is_empty()).then(|| Box::new(self)))
    }
}

fn split(list: Vec<Destination>) -> (Vec<AddressRange>, Vec<HostPattern>) {
    let (mut ranges, mut hosts) = (Vec::new(), Vec::new());
    for entry in list {
        match entry {
            Destination::Range(range) => ranges.push(range),
            Destination::Host(host) => hosts.push(host),
        }
    }
    (ranges, hosts)
}

fn joined(ranges: &[AddressRange], hosts: &[HostPattern]) -> Vec<Destination> {
    let hosts = hosts.iter().cloned().map(Destination::Host);
    ranges.iter().copied().map(Destination::Range).chain(hosts).collect()
}

/// What a request may say. It is told of an unknown field.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Requested {
    allow: Vec<Destination>,
    deny: Vec<Destination>,
    headers: Vec<RequestedHeader>,
}

impl From<Requested> for Egress {
    fn from(Requested { allow, deny, headers }: Requested) -> Self {
        Self { headers: headers.into_iter().map(Into::into).collect(), ..Self::from_lists(allow, deny) }
    }
}

/// What the log, replies and orders have, perhaps with a field from a later release.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Written {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    allow: Vec<Destination>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deny: Vec<Destination>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    headers: Vec<EgressHeader>,
}

impl From<Egress> for Written {
    fn from(egress: Egress) -> Self {
        Self { allow: egress.allowed(), deny: egress.denied(), headers: egress.headers }
    }
}

impl From<Written> for Egress {
    fn from(Written { allow, deny, headers }: Written) -> Self {
        Self { headers, ..Self::from_lists(allow, deny) }
    }
}

/// Reads what sandfleet has written, as opposed to a request.
pub(crate) fn written<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Egress, D::Error> {
    Written::deserialize(deserializer).map(Egress::from)
}

/// Likewise, for a field that may be absent.
pub fn known_lists<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<Egress>>, D::Error> {
    Ok(Option::<Written>::deserialize(deserializer)?.map(|lists| Box::new(lists.into())))
}

/// Takes the encrypted values of headers out of an event's fields.
pub(crate) fn hide_values(fields: &mut Map<String, Value>) {
    for (field, pointer) in [("spec", "/egress/headers"), ("egress", "/headers")] {
        let headers = fields.get_mut(field).and_then(|value| value.pointer_mut(pointer)?.as_array_mut());
        for header in headers.into_iter().flatten().filter_map(Value::as_object_mut) {
            header.shift_remove("encrypted");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Claim, Encoding, SandboxSpec};

    fn spec_with(egress: &Value) -> Result<SandboxSpec, ApiError> {
        let body = json!({"network": "outbound", "egress": egress}).to_string();
        Ok(Encoding::Json.decode::<Claim>(body.as_bytes())?.validate()?.spec)
    }

    #[test]
    fn only_a_claim_is_told_of_a_later_field() {
        let mut egress = json!({"deny": ["1.1.1.1"]});
        let spec = spec_with(&egress).unwrap();
        egress["later"] = true.into();
        assert!(spec_with(&egress).is_err());
        let mut later = json!(spec);
        later["egress"] = egress;
        assert_eq!(serde_json::from_value::<SandboxSpec>(later).unwrap().egress, spec.egress);
    }

    #[test]
    fn names_and_addresses_share_one_list_on_the_wire() {
        let header =
            json!({"host": "pypi.org", "header": "Authorization", "secret": "k", "prefix": "Bearer "});
        let egress =
            json!({"allow": ["1.1.1.1", "pypi.org"], "deny": ["0.0.0.0/0", "*.a.com"], "headers": [header]});
        let spec = spec_with(&egress).unwrap();
        assert_eq!(json!(spec)["egress"], egress);
        assert_eq!(spec.egress.unwrap().allow, ["1.1.1.1".parse().unwrap()]);
    }

    #[test]
    fn an_allowed_name_with_nothing_denied_closes_the_rest() {
        let denied = |allow| json!(spec_with(&json!({"allow": [allow]})).unwrap())["egress"]["deny"].take();
        assert_eq!([denied("pypi.org"), denied("1.1.1.1")], [json!(["0.0.0.0/0"]), Value::Null]);
    }

    #[test]
    fn only_an_exception_to_a_denied_name_leaves_the_rest_open() {
        for (allow, deny, is_closed) in [
            ("a.com", "10.0.0.0/8", true),
            ("*.a.com", "x.a.com", true),
            ("x.a.com", "*.a.com", false),
            ("*.x.a.com", "*.a.com", false),
        ] {
            let egress = spec_with(&json!({"allow": [allow], "deny": [deny]})).unwrap().egress.unwrap();
            assert_eq!(egress.deny.contains(&"0.0.0.0/0".parse().unwrap()), is_closed, "{allow} {deny}");
        }
    }

    #[test]
    fn no_header_can_split_or_redirect_a_request() {
        let good = json!({"host": "a.com", "header": "X-Key", "secret": "k"});
        for (field, value) in [
            ("header", json!("X-Key\r\nHost")),
            ("header", json!("X-Key:")),
            ("header", json!("")),
            ("header", json!("HOST")),
            ("header", json!("transfer-encoding")),
            ("prefix", json!("a\r\nHost: b.com\r\nX: ")),
            ("host", json!("*")),
            ("secret", Value::Null),
            ("value", json!("and a secret")),
            ("encrypted", json!({"key": "0000000000000001", "nonce": "00".repeat(16), "bytes": "00"})),
        ] {
            let mut header = good.clone();
            header[field] = value;
            assert!(spec_with(&json!({"headers": [header]})).is_err(), "{header} was accepted");
        }
        let split = json!({"host": "a.com", "header": "X-Key", "value": "a\r\nHost: b.com"});
        assert!(spec_with(&json!({"headers": [split]})).unwrap_err().message.contains("line break"));
        let twice = json!({"headers": [good, {"host": "A.com", "header": "x-key", "secret": "j"}]});
        assert!(spec_with(&twice).unwrap_err().message.contains("twice"));
    }
}
