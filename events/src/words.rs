//! Enums that travel as one word, and what becomes of a word from a later release.

use std::cell::Cell;
use std::fmt;
use std::str::FromStr;

use serde::Deserializer;
use serde::de::{self, Visitor};
use strum::VariantNames;

thread_local! {
    static IS_TOLERANT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `read`, in which a state, reason or other word from a later release decodes as its enum's `Unknown`.
///
/// Decode replies in it, as the bus client does. Elsewhere such a word is an error, since a server must
/// refuse a request, and stop at a log, that it does not understand.
///
/// ```
/// use sandfleet_events::{Reason, tolerantly};
///
/// let read = || serde_json::from_str::<Reason>(r#""from_a_later_release""#);
/// assert_eq!(tolerantly(read).unwrap(), Reason::Unknown);
/// assert!(read().is_err());
/// ```
pub fn tolerantly<T>(read: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_TOLERANT.set(self.0);
        }
    }

    let _restore = Restore(IS_TOLERANT.replace(true));
    read()
}

pub(crate) fn deserialize_word<'de, T, D>(deserializer: D, unknown: T) -> Result<T, D::Error>
where
    T: FromStr + VariantNames,
    D: Deserializer<'de>,
{
    struct Word<T>(T);

    impl<T: FromStr + VariantNames> Visitor<'_> for Word<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "one of {}", T::VARIANTS.join(", "))
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            match text.parse() {
                Ok(word) => Ok(word),
                Err(_) if IS_TOLERANT.get() => Ok(self.0),
                Err(_) => Err(E::unknown_variant(text, T::VARIANTS)),
            }
        }
    }

    deserializer.deserialize_str(Word(unknown))
}

/// Each enum also gets `Unknown`, which no schema or list of choices has, and no text parses to.
macro_rules! words {
    ($($(#[$($meta:tt)*])* $name:ident { $($variants:tt)* })*) => {$(
        $crate::words::words!(in "snake_case" $(#[$($meta)*])* $name { $($variants)* });
    )*};
    (in $case:tt $(#[$($meta:tt)*])* $name:ident { $($(#[$($about:tt)*])* $variant:ident),* $(,)? }) => {
        $(#[$($meta)*])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
        #[derive(utoipa::ToSchema, strum::Display, strum::IntoStaticStr)]
        #[serde(rename_all = $case)]
        #[strum(serialize_all = $case)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$($about)*])* $variant,)*
            /// A word from a later release: see [`tolerantly`](crate::tolerantly).
            #[serde(skip_deserializing)]
            Unknown,
        }

        const _: () = {
            #[derive(strum::EnumString, strum::VariantNames)]
            #[strum(serialize_all = $case)]
            enum Known { $($variant,)* }

            impl strum::VariantNames for $name {
                const VARIANTS: &'static [&'static str] = <Known as strum::VariantNames>::VARIANTS;
            }

            impl std::str::FromStr for $name {
                type Err = strum::ParseError;

                fn from_str(text: &str) -> Result<Self, Self::Err> {
                    text.parse().map(|known| match known { $(Known::$variant => Self::$variant,)* })
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    $crate::words::deserialize_word(deserializer, Self::Unknown)
                }
            }
        };
    };
}
pub(crate) use words;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Claim, Encoding, ExpanderKind, Network};

    #[test]
    fn only_a_tolerant_reader_takes_a_later_word() {
        for encoding in [Encoding::Json, Encoding::MessagePack] {
            for word in ["inbound", "unknown"] {
                let message = encoding.encode(&serde_json::json!({"network": word}));
                let read = || encoding.decode::<Claim>(&message);
                assert_eq!(tolerantly(read).unwrap().network, Some(Network::Unknown));
                let refusal = read().unwrap_err().message;
                let place = if encoding == Encoding::Json { " at line 1 column 20" } else { "" };
                assert!(refusal.ends_with(&format!("expected `none` or `outbound`{place}")), "{refusal}");
            }
        }
    }

    #[test]
    fn unknown_is_no_choice() {
        assert!("unknown".parse::<Network>().is_err());
        assert_eq!("least-waste".parse(), Ok(ExpanderKind::LeastWaste));
        let schema = serde_json::to_value(<Network as utoipa::PartialSchema>::schema()).unwrap();
        assert_eq!(schema["enum"], serde_json::json!(Network::VARIANTS));
    }
}
