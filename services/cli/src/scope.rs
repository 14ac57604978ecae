//! The value of `--region`: one region, or all.

use std::fmt;
use std::str::FromStr;

use sandfleet_events::{ApiError, RegionId};

#[derive(Clone, PartialEq)]
pub enum Scope {
    One(RegionId),
    All,
}

impl FromStr for Scope {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        match text.trim() {
            "*" => Ok(Self::All),
            text if text.contains(',') => {
                Err(ApiError::invalid("name one region, or * for all. A claim names several with --regions"))
            }
            text => text.parse().map(Self::One),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(region) => region.fmt(f),
            Self::All => f.write_str("*"),
        }
    }
}
