//! A caller's name for a request, by which logs can be searched.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::{ApiError, Uid, excerpt};

const MAX_BYTES: usize = 200;

/// It takes what proxies and tracers make, and nothing that could end a header or a log's field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[schema(value_type = String, pattern = "^[A-Za-z0-9._:/+=@;-]{1,200}$")]
pub struct RequestId(Arc<str>);

impl RequestId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for RequestId {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let id = text.trim();
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._:/+=@;-".contains(&byte));
        if is_plain && (1..=MAX_BYTES).contains(&id.len()) {
            return Ok(Self(id.into()));
        }
        Err(ApiError::invalid(format!(
            "{} is not a valid request id: use 1 to {MAX_BYTES} letters, digits or any of ._:/+=@;-",
            excerpt(text)
        )))
    }
}

impl From<Uid> for RequestId {
    fn from(uid: Uid) -> Self {
        Self(uid.to_string().into())
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl<'de> Deserialize<'de> for RequestId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "a request id")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_what_proxies_make_and_nothing_that_could_forge_a_log_line() {
        for good in ["3f2c1a9e-0b7d-4c55-9d1e-7a6b5c4d3e2f", "Root=1-67891233-abcdef;Parent=53", "a/b+c=="] {
            assert_eq!(good.parse::<RequestId>().unwrap().as_str(), good);
        }
        for bad in ["", "a b", "a\nb", "a\"b", "\u{1b}[2J", &"x".repeat(201)] {
            assert!(bad.parse::<RequestId>().is_err(), "{bad}");
        }
    }
}
