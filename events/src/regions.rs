//! What is known of other regions, and answers that come from several.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::{ApiError, RegionId, ServerId, Timestamp, excerpt};

/// The most regions that know of each other.
pub const MAX_REGIONS: usize = 64;

/// A region, as the server that answers sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Region {
    pub name: RegionId,
    /// It is the answering server's own.
    pub local: bool,
    /// Calls can be forwarded to it.
    pub reachable: bool,
    pub leader: Option<ServerId>,
    pub last_heard_at: Option<Timestamp>,
    /// The last event that it is known to have.
    pub index: u64,
    /// The last event in this region's copy of its log.
    pub mirrored_index: u64,
    pub lag_events: u64,
    /// For how long the copy has lacked an event, or the region has been silent.
    pub lag_seconds: f64,
    /// The copy cannot be taken to be up to date. `message` says why.
    pub stale: bool,
    pub message: Option<String>,
}

/// An index in each region's log. It is written `eu:812,us:40`.
#[derive(Clone, Debug, Default, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
#[allow(clippy::exhaustive_structs, reason = "it is this one map")]
pub struct Cursor(pub BTreeMap<RegionId, u64>);

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("0");
        }
        let comma = |position: usize| if position == 0 { "" } else { "," };
        let mut places = self.0.iter().enumerate();
        places.try_for_each(|(position, (region, index))| write!(f, "{}{region}:{index}", comma(position)))
    }
}

impl FromStr for Cursor {
    type Err = ApiError;

    /// `0` stands for the start of every log.
    fn from_str(text: &str) -> Result<Self, ApiError> {
        if text.trim() == "0" {
            return Ok(Self::default());
        }
        let place = |place: &str| {
            let (region, index) = place.split_once(':')?;
            Some((region.parse().ok()?, index.trim().parse().ok()?))
        };
        let places: Option<BTreeMap<_, _>> = text.split(',').map(place).collect();
        places.filter(|places| places.len() <= MAX_REGIONS).map(Self).ok_or_else(|| {
            ApiError::invalid(format!(
                "{} is no place in several regions: send 0, or an index for each, as in eu:812,us:40",
                excerpt(text)
            ))
        })
    }
}

impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "an index for each region")
    }
}

/// One page of a list with `?region=*`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MergedPage {
    /// By region, and then in the list's own order. Each has a field `region`.
    pub items: Vec<Value>,
    pub next_page_token: Option<String>,
    /// Following the feed of all regions from here misses no change.
    pub index: Cursor,
    /// The regions whose items come from a copy, or are missing.
    pub stale: Vec<RegionId>,
    /// Why each of those is stale.
    pub warnings: BTreeMap<RegionId, String>,
}

/// What each region answered to one call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RegionResults {
    pub items: Vec<RegionResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RegionResult {
    pub region: RegionId,
    /// Its answer, if it did what was asked.
    pub result: Option<Value>,
    pub error: Option<ApiError>,
}

impl FromIterator<(RegionId, Result<Value, ApiError>)> for RegionResults {
    fn from_iter<I: IntoIterator<Item = (RegionId, Result<Value, ApiError>)>>(outcomes: I) -> Self {
        let item = |(region, outcome)| match outcome {
            Ok(result) => RegionResult { region, result: Some(result), error: None },
            Err(error) => RegionResult { region, result: None, error: Some(error) },
        };
        Self { items: outcomes.into_iter().map(item).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_reads_back_as_it_was_written_and_a_bare_index_is_refused() {
        for text in ["0", "eu:0", "eu:812,us:40"] {
            assert_eq!(text.parse::<Cursor>().unwrap().to_string(), text);
        }
        for text in ["", "812", "eu", "eu:", "eu:-1", ":1", "eu:1,"] {
            assert!(text.parse::<Cursor>().is_err(), "{text}");
        }
    }
}
