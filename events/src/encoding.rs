//! MessagePack and JSON, and errors that name the field at fault.

pub(crate) mod message_pack;

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_path_to_error::{Path, Segment};
use utoipa::ToSchema;

use crate::error::shortened;
use crate::{ApiError, ErrorCode};

/// The limit on a request body and on a bus message.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// serde_json takes a map whose first key starts so for one of its own, and could not read it back.
pub(crate) const RESERVED_KEY: &str = "$serde_json::";
const MAX_ERROR_CHARS: usize = 600;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Encoding {
    #[default]
    MessagePack,
    Json,
}

impl Encoding {
    /// A message is JSON if it starts with `{`, and otherwise MessagePack.
    pub fn of(message: &[u8]) -> Self {
        if json_text(message).starts_with(b"{") { Self::Json } else { Self::MessagePack }
    }

    /// # Panics
    /// If `T` cannot be written in this encoding, which holds for no type of this crate.
    pub fn encode<T: Serialize + ?Sized>(self, value: &T) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(512);
        match self {
            Self::Json => serde_json::to_writer(&mut bytes, value).expect("the type has string keys"),
            Self::MessagePack => {
                rmp_serde::encode::write_named(&mut bytes, value).expect("the type has known lengths");
            }
        }
        bytes
    }

    /// Reads one object, and nothing after it.
    pub fn decode<T: DeserializeOwned>(self, message: &[u8]) -> Result<T, ApiError> {
        if message.len() > MAX_MESSAGE_BYTES {
            return Err(ApiError::new(ErrorCode::TooLarge, "the message is over 1 MiB: send less"));
        }
        match self {
            Self::Json => decode_json(json_text(message)),
            Self::MessagePack => decode_message_pack(message),
        }
    }
}

fn json_text(message: &[u8]) -> &[u8] {
    crate::text::without_mark(message).trim_ascii_start()
}

// Tracking the path costs time, so both decoders do it only on a second pass over a bad message.
fn decode_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, ApiError> {
    if !text.starts_with(b"{") {
        return Err(ApiError::invalid("the body must be a JSON object in UTF-8, such as {}"));
    }
    serde_json::from_slice(text).map_err(|error| match error.is_data() {
        true => explain::<T, _>(&mut serde_json::Deserializer::from_slice(text), &error),
        false => ApiError::invalid(format!("the body is not valid JSON: {error}")),
    })
}

fn decode_message_pack<T: DeserializeOwned>(message: &[u8]) -> Result<T, ApiError> {
    let reader = || message_pack::reader(message).map_err(ApiError::invalid);
    T::deserialize(&mut reader()?).or_else(|error| Err(explain::<T, _>(&mut reader()?, &error)))
}

pub(crate) fn explain<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    again: D,
    error: &dyn fmt::Display,
) -> ApiError {
    let path = serde_path_to_error::deserialize::<_, T>(again).err().map(|error| error.path().clone());
    let message = match path {
        // The parser's own message would quote the value, which is a secret.
        Some(path) if is_within_env(&path) => "env: must be a map of names to strings".to_owned(),
        Some(path) if path.iter().any(|segment| matches!(segment, Segment::Map { .. })) => {
            format!("{path}: {error}")
        }
        _ => error.to_string(),
    };
    let message = message.replace("expected u64", "expected a whole number, 0 or more");
    let message = message.replace("expected u32", "expected a whole number from 0 to 4294967295");
    let message = message.replace("expected struct Preemption", "expected the keys service and batch");
    let message = message.replace("expected a duration", "expected a duration with a unit, such as 90s");
    ApiError::invalid(shortened(&message, MAX_ERROR_CHARS))
}

fn is_within_env(path: &Path) -> bool {
    matches!(path.iter().next(), Some(Segment::Map { key }) if key == "env")
}

pub(crate) fn deserialize_from_str<'de, T, D>(deserializer: D, expected: &'static str) -> Result<T, D::Error>
where
    T: FromStr<Err: fmt::Display>,
    D: Deserializer<'de>,
{
    struct Text<T>(&'static str, PhantomData<T>);

    impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Text(expected, PhantomData))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Claim;
    use crate::agent::Reports;

    fn refusal(body: &serde_json::Value) -> [String; 2] {
        [Encoding::Json, Encoding::MessagePack]
            .map(|encoding| encoding.decode::<Claim>(&encoding.encode(body)).unwrap_err().message)
    }

    #[test]
    fn an_error_names_the_field() {
        for message in refusal(&json!({"ttl_seconds": -1})) {
            assert!(message.starts_with("ttl_seconds: "), "{message}");
        }
        for message in refusal(&json!({"ttl": 1})) {
            assert!(message.contains("unknown field `ttl`"), "{message}");
        }
    }

    #[test]
    fn an_error_never_quotes_an_env_value() {
        for body in [json!({"env": "KEY=hunter2"}), json!({"env": {"KEY": 73_110_042}})] {
            assert_eq!(refusal(&body), ["env: must be a map of names to strings"; 2]);
        }
    }

    #[test]
    fn only_one_object_is_a_message() {
        for message in [&b""[..], b"[]", b"null", b"{} {}", b"\x90", b"\x80\x80", b"\xdf\xff\xff\xff\xff"] {
            assert!(Encoding::of(message).decode::<Claim>(message).is_err(), "{message:?}");
        }
    }

    #[test]
    fn json_may_start_with_a_byte_order_mark_and_space() {
        let message = "\u{feff}\r\n {\"priority\": 7}\r\n".as_bytes();
        assert_eq!(Encoding::of(message).decode::<Claim>(message).unwrap().priority, Some(7));
    }

    #[test]
    fn deep_nesting_in_an_ignored_field_is_an_error() {
        let message = [&b"\x81\xa1x"[..], &[0x91; 100_000], b"\x00"].concat();
        let error = Encoding::MessagePack.decode::<Reports>(&message).unwrap_err();
        assert!(error.message.contains("depth"), "{error}");
    }
}
