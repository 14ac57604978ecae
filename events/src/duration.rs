//! Durations as text, such as `90s` or `1h 30m`. With `#[serde(with = …)]` it serves a `Duration` or an optional one.

use std::fmt;
use std::time::Duration;

use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// `humantime` panics on a sum that overflows by its nanoseconds, so it is given one term at a time.
#[expect(clippy::disallowed_methods, reason = "one term cannot overflow so")]
pub fn parse(text: &str) -> Option<Duration> {
    let (mut rest, mut sum) = (text.trim(), Duration::ZERO);
    loop {
        let from_unit = rest.trim_start_matches(|c: char| !c.is_alphabetic());
        let (term, after) =
            rest.split_at(rest.len() - from_unit.trim_start_matches(char::is_alphabetic).len());
        sum = sum.checked_add(humantime::parse_duration(term).ok()?)?;
        if after.is_empty() {
            return Some(sum);
        }
        rest = after;
    }
}

pub fn serialize<T: Field, S: Serializer>(field: &T, serializer: S) -> Result<S::Ok, S::Error> {
    field.to_text().serialize(serializer)
}

pub fn deserialize<'de, T: Field, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Text::deserialize(deserializer).map(T::from_text)
}

pub trait Field {
    type Text: Serialize + de::DeserializeOwned;

    fn to_text(&self) -> Self::Text;
    fn from_text(text: Self::Text) -> Self;
}

impl Field for Duration {
    type Text = Text;

    fn to_text(&self) -> Text {
        Text(*self)
    }

    fn from_text(text: Text) -> Self {
        text.0
    }
}

impl Field for Option<Duration> {
    type Text = Option<Text>;

    fn to_text(&self) -> Option<Text> {
        self.map(Text)
    }

    fn from_text(text: Option<Text>) -> Self {
        text.map(Duration::from_text)
    }
}

pub struct Text(Duration);

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Self(Duration::ZERO))
    }
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a duration")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        parse(text).map(Self).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_add_up_and_a_sum_that_overflows_is_refused() {
        for (text, millis) in [("0", 0), (" 1h 30m ", 5_400_000), ("1.5s250ms", 1750), ("2000µs", 2)] {
            assert_eq!(parse(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "s", "1h 5", "-1s", "18446744073709551615s 1000ms"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
