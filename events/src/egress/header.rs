//! Headers that a sandbox's uplink adds to its requests.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use utoipa::ToSchema;

use super::host::HostPattern;
use super::text::as_text;
use crate::{ApiError, EncryptedSecret, SecretName, SecretValue, excerpt};

const MAX_NAME_BYTES: usize = 128;
const MAX_PREFIX_BYTES: usize = 256;
/// What encryption adds to a value.
const TAG_BYTES: usize = 16;
/// These say where a request goes, or where it ends.
const FRAMING: [&str; 10] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// A header that is added to requests for a host, outside the sandbox. It replaces the sandbox's own of that name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct EgressHeader {
    /// If several match a request, only the headers of the narrowest apply. The lists must allow it too.
    pub host: HostPattern,
    pub header: HeaderName,
    /// The tenant's secret that is its value. Give this or `value`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretName>,
    /// Goes before the secret, as `Bearer ` does with its space.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// A value for this sandbox and its copies alone, in which `${e2b.secrets.NAME}` stands for a secret. It is
    /// stored encrypted, and no reply has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<SecretValue>,
    /// What the Region has made of `value`.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore)]
    pub encrypted: Option<EncryptedSecret>,
}

impl EgressHeader {
    pub fn new(host: HostPattern, header: HeaderName, secret: SecretName) -> Self {
        Self { host, header, secret: Some(secret), prefix: String::new(), value: None, encrypted: None }
    }

    pub fn with_value(host: HostPattern, header: HeaderName, value: SecretValue) -> Self {
        Self { host, header, secret: None, prefix: String::new(), value: Some(value), encrypted: None }
    }

    pub(super) fn check(&mut self) -> Result<(), ApiError> {
        let field = format!("egress: the header {} for {}", self.header, self.host);
        if self.prefix.len() > MAX_PREFIX_BYTES || self.prefix.contains(char::is_control) {
            return Err(ApiError::invalid(format!(
                "{field} has an unusable prefix: send one line of at most {MAX_PREFIX_BYTES} bytes"
            )));
        }
        if self.secret.is_some() == (self.value.is_some() || self.encrypted.is_some()) {
            return Err(ApiError::invalid(format!("{field} needs either a `secret` or a `value`: give one")));
        }
        self.value = self.value.as_ref().map(|value| value.for_header(&field)).transpose()?;
        Ok(())
    }

    /// The length of its own value, encrypted or not.
    pub(super) fn value_bytes(&self) -> usize {
        let encrypted =
            self.encrypted.as_ref().map_or(0, |encrypted| encrypted.bytes.len().saturating_sub(TAG_BYTES));
        encrypted + self.value.as_ref().map_or(0, |value| value.expose().len())
    }
}

/// A header as a request has it, which is never encrypted.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RequestedHeader {
    host: HostPattern,
    header: HeaderName,
    secret: Option<SecretName>,
    value: Option<SecretValue>,
    #[serde(default)]
    prefix: String,
}

impl From<RequestedHeader> for EgressHeader {
    fn from(RequestedHeader { host, header, secret, value, prefix }: RequestedHeader) -> Self {
        Self { host, header, secret, prefix, value, encrypted: None }
    }
}

/// Such as `Authorization`. `Host`, `Content-Length` and the others that frame a request are refused.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct HeaderName(SmolStr);

impl HeaderName {
    /// In the letter case that it was given in.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is(&self, name: &str) -> bool {
        self.0.eq_ignore_ascii_case(name)
    }
}

impl FromStr for HeaderName {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let name = text.trim();
        // A token of RFC 9110.
        let is_token =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte));
        if !is_token || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(ApiError::invalid(format!(
                "{} is not a header's name: use 1 to {MAX_NAME_BYTES} letters, digits or '-', as in Authorization",
                excerpt(text)
            )));
        }
        if FRAMING.iter().any(|framing| framing.eq_ignore_ascii_case(name)) {
            return Err(ApiError::invalid(format!(
                "the header {name} says where a request goes or ends, and cannot be set: use another"
            )));
        }
        Ok(Self(name.into()))
    }
}

impl fmt::Display for HeaderName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

as_text!(HeaderName, "a header's name");
