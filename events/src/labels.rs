//! Labels, and selectors, which have the same form.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use utoipa::ToSchema;

use crate::encoding::RESERVED_KEY;
use crate::{ApiError, excerpt};

const MAX_LABELS: usize = 64;
const MAX_KEY_BYTES: usize = 128;
const MAX_BYTES: usize = 8 << 10;

/// At most 64 pairs of text, and 8 KiB in all. A key has 1 to 128 bytes, with no `=` or control character.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "BTreeMap<SmolStr, SmolStr>")]
#[schema(value_type = BTreeMap<String, String>)]
pub struct Labels(BTreeMap<SmolStr, SmolStr>);

impl Labels {
    pub fn new<K: AsRef<str>, V: AsRef<str>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, ApiError> {
        let pairs = pairs.into_iter().map(|(key, value)| (SmolStr::new(key), SmolStr::new(value)));
        pairs.collect::<BTreeMap<_, _>>().try_into()
    }

    /// Reads `key=value` pairs. One key with two values is refused.
    pub fn from_pairs(pairs: &[impl AsRef<str>]) -> Result<Self, ApiError> {
        let mut labels = BTreeMap::new();
        for text in pairs.iter().map(AsRef::as_ref) {
            let refusal = |fix| ApiError::invalid(format!("{} is not a usable label: {fix}", excerpt(text)));
            let (key, value) = text.split_once('=').ok_or_else(|| refusal("write key=value"))?;
            if labels.insert(key, value).is_some_and(|earlier| earlier != value) {
                return Err(refusal("give each key once"));
            }
        }
        Self::new(labels)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(SmolStr::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Whether every pair of `selector` is among these labels.
    pub fn satisfy(&self, selector: &Self) -> bool {
        selector.iter().all(|(key, value)| self.get(key) == Some(value))
    }

    /// Both sets together. It may pass the limits of one set.
    #[must_use]
    #[doc(hidden)]
    pub fn overlaid_with(&self, winners: &Self) -> Self {
        Self(self.0.iter().chain(&winners.0).map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}

#[doc(hidden)]
impl TryFrom<BTreeMap<SmolStr, SmolStr>> for Labels {
    type Error = ApiError;

    fn try_from(pairs: BTreeMap<SmolStr, SmolStr>) -> Result<Self, ApiError> {
        let bytes: usize = pairs.iter().map(|(key, value)| key.len() + value.len()).sum();
        if pairs.len() > MAX_LABELS || bytes > MAX_BYTES {
            return Err(ApiError::invalid(format!(
                "{} pairs of {bytes} bytes are too many: send at most {MAX_LABELS} and {MAX_BYTES}",
                pairs.len()
            )));
        }
        let is_bad = |key: &&SmolStr| {
            key.is_empty()
                || key.starts_with(RESERVED_KEY)
                || key.len() > MAX_KEY_BYTES
                || key.contains(|c: char| c == '=' || c.is_control())
        };
        match pairs.keys().find(is_bad) {
            Some(key) => Err(ApiError::invalid(format!(
                "{} is not a valid key: use 1 to {MAX_KEY_BYTES} bytes, with no '=' or control character, \
                 and not starting with {RESERVED_KEY}",
                excerpt(key)
            ))),
            None => Ok(Self(pairs)),
        }
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (key, value)) in self.iter().enumerate() {
            write!(f, "{}{key}={value}", if position == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}
