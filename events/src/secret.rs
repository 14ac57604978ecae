//! Secrets that tenants store. A value goes in, and no reply gives it back.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::{ApiError, Labels, SecretName, TenantId, Timestamp, Uid};

/// Web servers take no longer header by default.
pub const MAX_SECRET_BYTES: usize = 8 << 10;

/// Text that must stay out of logs, arguments and replies. `Debug` hides it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, ToSchema)]
#[schema(value_type = String, format = Password)]
pub struct SecretValue(String);

impl SecretValue {
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Without the space around it, which HTTP drops. It is refused if it could end its header, and is never quoted.
    #[doc(hidden)]
    pub fn for_header(&self, field: &str) -> Result<Self, ApiError> {
        let text = self.0.trim();
        if !(1..=MAX_SECRET_BYTES).contains(&text.len()) {
            let bytes = text.len();
            return Err(ApiError::invalid(format!(
                "{field}: has {bytes} bytes: send 1 to {MAX_SECRET_BYTES}"
            )));
        }
        if text.contains(char::is_control) {
            return Err(ApiError::invalid(format!(
                "{field}: has a line break or another control character, which no header can hold: send one line"
            )));
        }
        Ok(text.into())
    }
}

impl From<String> for SecretValue {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<&str> for SecretValue {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<redacted>")
    }
}

impl<'de> Deserialize<'de> for SecretValue {
    /// serde's own error would quote a number that was sent in place of the text.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a string")]
        enum Unquoted {
            Text(String),
        }
        Unquoted::deserialize(deserializer).map(|Unquoted::Text(text)| Self(text))
    }
}

/// A [`SecretValue`] under one of the region's data keys, as events and snapshots keep it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[allow(clippy::exhaustive_structs)]
pub struct EncryptedSecret {
    /// The id of the data key.
    pub key: Uid,
    #[serde(with = "hex")]
    #[schema(value_type = String)]
    pub nonce: [u8; 16],
    #[serde(with = "hex")]
    #[schema(value_type = String)]
    pub bytes: Vec<u8>,
}

impl fmt::Debug for EncryptedSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "encrypted by key {}", self.key)
    }
}

/// What a secret is to hold from now on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewSecret {
    /// One line of at most 8 KiB. Space around it is dropped.
    pub value: SecretValue,
    /// Notes on the secret, which are not encrypted. If absent, it keeps those that it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
}

impl NewSecret {
    pub fn new(value: impl Into<SecretValue>) -> Self {
        Self { value: value.into(), labels: None }
    }
}

growing! {
    /// A stored secret, without its value.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Secret {
        pub name: SecretName,
        pub uid: Uid,
        pub tenant: TenantId,
        /// Starts at 1, and rises with each new value.
        pub version: u64,
        pub created_at: Timestamp,
        pub updated_at: Timestamp,
        #[serde(default, skip_serializing_if = "Labels::is_empty")]
        pub labels: Labels,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_one_line_and_no_refusal_quotes_it() {
        let checked = |text: &str| SecretValue::from(text).for_header("value");
        assert_eq!(checked(" hunter2 é\r\n").unwrap().expose(), "hunter2 é");
        for text in ["", " \n", "hunter2\r\nHost: b", "hunter2\nb", "hunter2\0", &"hunter2".repeat(2000)] {
            assert!(!checked(text).unwrap_err().message.contains("hunter2"));
        }
        let refusal = serde_json::from_str::<NewSecret>(r#"{"value": 4711}"#).unwrap_err();
        assert!(!refusal.to_string().contains("4711"), "{refusal}");
        assert!(!format!("{:?}", NewSecret::new("hunter2")).contains("hunter2"));
    }
}
