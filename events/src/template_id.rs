//! A template's name, which may end in a tag.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};
use smol_str::{SmolStr, format_smolstr};
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::id::parse_id;
use crate::{ApiError, Uid, excerpt};

const DEFAULT_TAG: &str = "default";
const MAX_TAG_BYTES: usize = 128;

/// What a sandbox's files start from: `name`, or `name:tag`. `name:default` is `name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, ToSchema)]
#[schema(value_type = String, pattern = "^[A-Za-z0-9][A-Za-z0-9_-]{0,127}(:[A-Za-z0-9][A-Za-z0-9_.-]{0,127})?$")]
pub struct TemplateId(SmolStr);

impl TemplateId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it has another tag than `default`.
    pub fn has_tag(&self) -> bool {
        self.0.contains(':')
    }

    pub fn tag(&self) -> &str {
        self.0.split_once(':').map_or(DEFAULT_TAG, |(_, tag)| tag)
    }

    #[must_use]
    pub fn untagged(&self) -> Self {
        Self(self.0.split(':').next().unwrap_or_default().into())
    }

    /// The same name with this tag, in place of its own.
    pub fn with_tag(&self, tag: &str) -> Result<Self, ApiError> {
        let starts_well = tag.starts_with(|first: char| first.is_ascii_alphanumeric());
        let is_plain = tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        match tag {
            DEFAULT_TAG => Ok(self.untagged()),
            _ if starts_well && is_plain && tag.len() <= MAX_TAG_BYTES => {
                Ok(Self(format_smolstr!("{}:{tag}", self.untagged())))
            }
            _ => Err(ApiError::invalid(format!(
                "{} is not a valid tag: use 1 to {MAX_TAG_BYTES} letters, digits, '_', '.' or '-', \
                 starting with a letter or digit",
                excerpt(tag)
            ))),
        }
    }
}

impl FromStr for TemplateId {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let name = |text| parse_id("template name", text).map(Self);
        match text.trim().split_once(':') {
            Some((untagged, tag)) => name(untagged)?.with_tag(tag),
            None => name(text),
        }
    }
}

impl From<Uid> for TemplateId {
    fn from(uid: Uid) -> Self {
        Self(format_smolstr!("{uid}"))
    }
}

impl fmt::Display for TemplateId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl<'de> Deserialize<'de> for TemplateId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "a template name")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_at_most_one_tag_and_the_default_is_none() {
        let read = |text: &str| text.parse::<TemplateId>().map(|name| name.to_string()).ok();
        assert_eq!([" a:v1.0 ", "a:default", "a"].map(|text| read(text).unwrap()), ["a:v1.0", "a", "a"]);
        assert_eq!(["a:", ":a", "a:b:c", "a.b", "a:..", "a:b/c", "a:*"].map(read), [const { None }; 7]);
    }
}
