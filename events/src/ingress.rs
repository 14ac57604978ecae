//! How a sandbox's ports are reached from outside.

use std::num::NonZeroU16;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::{ApiError, excerpt};

const PORT_PLACEHOLDER: &str = "${PORT}";
/// The longest name, a colon and a port.
const MAX_HOST_BYTES: usize = 259;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Ingress {
    /// Whoever knows the sandbox's uid can use its ports with no token, at `PORT-UID.DOMAIN`. The default is false.
    pub public: bool,
    /// The `Host` of the requests that its ports get, in which `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 259)]
    pub host: Option<String>,
}

impl Ingress {
    pub fn new(public: bool, host: Option<String>) -> Self {
        Self { public, host }
    }

    pub(crate) fn host_for(&self, port: NonZeroU16) -> Option<String> {
        Some(self.host.as_ref()?.replace(PORT_PLACEHOLDER, &port.to_string()))
    }

    /// None if it asks for nothing.
    pub(crate) fn checked(self) -> Result<Option<Box<Self>>, ApiError> {
        if let Some(host) = self.host.as_deref().filter(|host| !is_host(host)) {
            return Err(ApiError::invalid(format!(
                "ingress: {} is not a host: write a name and perhaps a port, such as localhost:{PORT_PLACEHOLDER}",
                excerpt(host)
            )));
        }
        Ok((self != Self::default()).then(|| Box::new(self)))
    }
}

fn is_host(mask: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte);
    (1..=MAX_HOST_BYTES).contains(&mask.len()) && mask.replace(PORT_PLACEHOLDER, "1").bytes().all(is_plain)
}

/// A claim is told of an unknown field. The log, orders and replies may have one from a later release.
pub(crate) fn known_fields<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<Ingress>>, D::Error> {
    #[derive(Deserialize)]
    struct Known {
        #[serde(default)]
        public: bool,
        host: Option<String>,
    }
    let known = Option::<Known>::deserialize(deserializer)?;
    Ok(known.map(|Known { public, host }| Box::new(Ingress { public, host })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_can_carry_nothing_else_into_a_header() {
        for host in ["localhost", "a.example.com:${PORT}", "${PORT}-a.test", "[::1]:80"] {
            assert!(is_host(host), "{host}");
        }
        for host in ["", "a b", "a\r\nx: y", "http://a", "a:${port}", "é", &"a".repeat(260)] {
            assert!(!is_host(host), "{host}");
        }
    }
}
