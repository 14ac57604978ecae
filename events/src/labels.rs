//! Labels, and selectors, which have the same form.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;
use utoipa::ToSchema;

use crate::encoding::RESERVED_KEY;
use crate::{ApiError, excerpt};

const MAX_LABELS: usize = 64;
const MAX_KEY_BYTES: usize = 128;
const MAX_BYTES: usize = 8 << 10;

/// At most 64 pairs of text, and 8 KiB in all. A key has 1 to 128 bytes, with no `=` or control character.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, ToSchema)]
#[schema(value_type = BTreeMap<String, String>)]
pub struct Labels(Arc<[Pair]>);

/// Kept in a slice, in the order of the keys, since a map takes ten times the memory for one label.
type Pair = (SmolStr, SmolStr);

/// Of two pairs with one key, the later stays.
fn in_order(mut pairs: Vec<Pair>) -> Labels {
    if !pairs.is_sorted_by(|earlier, later| earlier.0 < later.0) {
        pairs = BTreeMap::from_iter(pairs).into_iter().collect();
    }
    Labels(pairs.into())
}

impl Labels {
    pub fn new<K: AsRef<str>, V: AsRef<str>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, ApiError> {
        let pairs = pairs.into_iter().map(|(key, value)| (SmolStr::new(key), SmolStr::new(value)));
        in_order(pairs.collect()).checked()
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
        self.iter().find_map(|(own, value)| (own == key).then_some(value))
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
        in_order([&self.0[..], &winners.0].concat())
    }

    fn checked(self) -> Result<Self, ApiError> {
        let pairs = &self.0;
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
        match pairs.iter().map(|(key, _)| key).find(is_bad) {
            Some(key) => Err(ApiError::invalid(format!(
                "{} is not a valid key: use 1 to {MAX_KEY_BYTES} bytes, with no '=' or control character, \
                 and not starting with {RESERVED_KEY}",
                excerpt(key)
            ))),
            None => Ok(self),
        }
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pairs;

        impl<'de> Visitor<'de> for Pairs {
            type Value = Labels;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Labels, A::Error> {
                let pairs = std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>()?;
                in_order(pairs).checked().map_err(A::Error::custom)
            }
        }

        deserializer.deserialize_map(Pairs)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_the_pairs_does_not_matter_and_a_later_value_wins() {
        let read: Labels = serde_json::from_str(r#"{"b": "1", "a": "2", "b": "3"}"#).unwrap();
        assert_eq!(read, Labels::new([("a", "2"), ("b", "3")]).unwrap());
        assert_eq!(read.overlaid_with(&Labels::new([("a", "4")]).unwrap()).to_string(), "a=4,b=3");
    }
}
