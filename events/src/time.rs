//! Wall-clock instants. Arithmetic saturates, so no outside number can overflow it.

use std::fmt;
use std::io::Write;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use chrono::{DateTime, Utc};
use humantime::{format_rfc3339_millis, format_rfc3339_seconds};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::{ApiError, excerpt};

/// An instant to the millisecond, written in RFC 3339 and UTC.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Timestamp(u64);

impl Timestamp {
    pub const MIN: Self = Self(0);
    /// The last instant that RFC 3339 can spell.
    pub const MAX: Self = Self(253_402_300_799_999);

    pub fn from_millis(millis: u64) -> Self {
        Self(millis).min(Self::MAX)
    }

    /// Milliseconds since the start of 1970.
    pub fn as_millis(self) -> u64 {
        self.0
    }

    /// The time from `earlier` to this instant, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// The time between the two, whichever is earlier.
    pub fn distance(self, other: Self) -> Duration {
        Duration::from_millis(self.0.abs_diff(other.0))
    }

    #[must_use]
    #[doc(hidden)]
    pub fn rounded_up_to_second(self) -> Self {
        Self::from_millis(self.0.next_multiple_of(1000))
    }

    /// It allocates nothing, since each claim has several times written.
    fn with_text<T>(self, read: impl FnOnce(&str) -> T) -> T {
        let (time, mut text) = (UNIX_EPOCH + Duration::from_millis(self.0), [0; 24]);
        let (shown, length) = match self.0 % 1000 {
            0 => (format_rfc3339_seconds(time), 20),
            _ => (format_rfc3339_millis(time), 24),
        };
        write!(&mut text[..], "{shown}").expect("a Timestamp has a year of four digits");
        read(str::from_utf8(&text[..length]).expect("RFC 3339 is ASCII"))
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::from_millis(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl From<DateTime<Utc>> for Timestamp {
    fn from(time: DateTime<Utc>) -> Self {
        Self::from_millis(time.timestamp_millis().try_into().unwrap_or(0))
    }
}

impl From<Timestamp> for DateTime<Utc> {
    fn from(time: Timestamp) -> Self {
        Self::from_timestamp_millis(time.0.cast_signed()).expect("a Timestamp is within chrono's range")
    }
}

impl FromStr for Timestamp {
    type Err = ApiError;

    /// A part of a millisecond rounds up, so that a deadline is never earlier than it was written.
    fn from_str(text: &str) -> Result<Self, ApiError> {
        let time = DateTime::parse_from_rfc3339(text.trim()).map_err(|_| {
            ApiError::invalid(format!(
                "{} is not an RFC 3339 time: write it like 2030-01-31T12:00:00Z",
                excerpt(text)
            ))
        })?;
        let part = u64::from(time.timestamp_subsec_nanos() % 1_000_000 != 0);
        Ok(Self::from(time.to_utc()) + Duration::from_millis(part))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|text| f.pad(text))
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&DateTime::from(*self).to_rfc3339_opts(chrono::SecondsFormat::Millis, true))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.with_text(|text| serializer.serialize_str(text))
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "an RFC 3339 time")
    }
}

/// The pause after `failures` earlier ones.
pub fn backoff(first: Duration, failures: u32, longest: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(failures)).min(longest)
}

/// Refuses a setting that is out of range, by its key.
pub fn duration_within(key: &str, value: Duration, least: Duration, most: Duration) -> Result<(), ApiError> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    let [value, least, most] = [value, least, most].map(in_one_unit);
    Err(ApiError::invalid(format!("{key} is {value}: use {least} to {most}")))
}

/// As a settings file would have it, such as `25h` and not `1day 1h`.
fn in_one_unit(duration: Duration) -> String {
    let millis = duration.as_millis();
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let (size, unit) = units
        .into_iter()
        .find(|&(size, _)| millis >= size && millis.is_multiple_of(size))
        .unwrap_or((1, "ms"));
    format!("{}{unit}", millis / size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    #[test]
    fn any_offset_is_answered_in_utc() {
        assert_eq!(time("2030-01-31T14:00:00.25+02:00").to_string(), "2030-01-31T12:00:00.250Z");
    }

    #[test]
    fn the_smallest_fraction_rounds_up_to_the_next_second() {
        assert_eq!(time("2030-01-31T12:00:00.000001Z").rounded_up_to_second(), time("2030-01-31T12:00:01Z"));
        assert_eq!(time("2030-01-31T12:00:00Z").rounded_up_to_second(), time("2030-01-31T12:00:00Z"));
    }

    #[test]
    fn arithmetic_saturates_at_times_that_can_still_be_written() {
        let last = time("2030-01-31T12:00:00Z") + Duration::MAX;
        assert_eq!(time(&last.rounded_up_to_second().to_string()), Timestamp::MAX);
        assert_eq!((last - Duration::MAX).to_string(), "1970-01-01T00:00:00Z");
    }
}
