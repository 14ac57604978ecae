//! Names and numbers that identify things. Each is checked once, when it is parsed.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;
use utoipa::ToSchema;

use crate::encoding::deserialize_from_str;
use crate::{ApiError, excerpt};

const MAX_ID_BYTES: usize = 128;

pub(crate) fn parse_id(what: &str, text: &str) -> Result<SmolStr, ApiError> {
    let id = text.trim();
    let starts_well = id.bytes().next().is_some_and(|first| first.is_ascii_alphanumeric());
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-');
    if starts_well && is_plain && id.len() <= MAX_ID_BYTES {
        return Ok(id.into());
    }
    Err(ApiError::invalid(format!(
        "{} is not a valid {what}: use 1 to {MAX_ID_BYTES} letters, digits, '_' or '-', \
         starting with a letter or digit",
        excerpt(text)
    )))
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $what:literal $(, default = $default:literal)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, ToSchema)]
        #[schema(value_type = String, pattern = "^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$")]
        pub struct $name(SmolStr);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = ApiError;

            fn from_str(text: &str) -> Result<Self, ApiError> {
                parse_id($what, text).map(Self)
            }
        }

        impl From<Uid> for $name {
            fn from(uid: Uid) -> Self {
                Self(uid.with_text(SmolStr::new_inline))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_from_str(deserializer, concat!("a ", $what))
            }
        }

        $(impl Default for $name {
            fn default() -> Self {
                Self(SmolStr::new_static($default))
            }
        })?
    };
}

id!(
    /// A sandbox's name, unique within its tenant.
    SandboxId, "sandbox id"
);
id!(
    /// A worker's name, unique within its region.
    WorkerId, "worker id"
);
id!(
    /// One placement domain.
    PoolId, "pool name", default = "default"
);
id!(
    /// A shape of machine within a pool.
    GroupId, "group name"
);
id!(
    /// The owner of a set of sandbox ids.
    TenantId, "tenant name", default = "default"
);
id!(
    /// One log and the fleet that it describes.
    RegionId, "region name", default = "local"
);
id!(
    /// One run of a server.
    ServerId, "server id"
);
id!(
    /// An agent's identity, kept in its data folder.
    InstanceId, "instance id"
);
id!(
    /// Names a token, and is no secret.
    TokenId, "token id"
);
id!(
    /// Names one run of a command, within its sandbox.
    ExecId, "exec id"
);
id!(
    /// A secret's name, unique within its tenant.
    SecretName, "secret name"
);

id!(
    /// A volume's name, unique within its tenant.
    VolumeName, "volume name"
);

id!(
    /// Names a link to a port, and is no secret.
    LinkId, "link id"
);
id!(
    /// Names a webhook, within its region.
    WebhookId, "webhook id"
);

/// Tells apart records that have had the same id. Written as 16 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String, pattern = "^[0-9a-f]{16}$")]
#[allow(clippy::exhaustive_structs, reason = "it is this one number")]
pub struct Uid(pub u64);

impl Uid {
    fn with_text<T>(self, read: impl FnOnce(&str) -> T) -> T {
        let mut digits = [0; 16];
        hex::encode_to_slice(self.0.to_be_bytes(), &mut digits).expect("8 bytes make 16 digits");
        read(str::from_utf8(&digits).expect("hexadecimal digits are ASCII"))
    }
}

impl FromStr for Uid {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(|_| {
            ApiError::invalid(format!("{} is not a uid: copy all 16 digits from the record", excerpt(text)))
        })?;
        Ok(Self(u64::from_be_bytes(bytes)))
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|text| f.pad(text))
    }
}

impl fmt::Debug for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Uid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.with_text(|text| serializer.serialize_str(text))
    }
}

impl<'de> Deserialize<'de> for Uid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "a uid")
    }
}

/// Counts a worker's restarts. Sandboxes bound in an earlier epoch are dead.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
#[serde(try_from = "u64")]
#[schema(maximum = 9007199254740991u64)]
pub struct Epoch(u64);

impl Epoch {
    /// The largest integer that every JSON reader keeps exact.
    pub const MAX: Self = Self((1 << 53) - 1);

    pub fn get(self) -> u64 {
        self.0
    }

    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1).min(Self::MAX)
    }
}

impl TryFrom<u64> for Epoch {
    type Error = ApiError;

    fn try_from(number: u64) -> Result<Self, ApiError> {
        if number > Self::MAX.0 {
            return Err(ApiError::invalid(format!("epoch {number} is too large: use at most {}", Self::MAX)));
        }
        Ok(Self(number))
    }
}

impl From<u32> for Epoch {
    fn from(number: u32) -> Self {
        Self(number.into())
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_around_an_id_is_trimmed() {
        assert_eq!(" w-1\t".parse::<WorkerId>().unwrap().as_str(), "w-1");
    }

    #[test]
    fn an_id_cannot_carry_subject_or_path_syntax() {
        for text in ["", " ", "a.b", "*", ">", "a b", "../x", "-a", "_a", "é", "a\nb", &"x".repeat(129)] {
            assert!(text.parse::<SandboxId>().is_err(), "{text:?} was accepted");
        }
        assert!("x".repeat(128).parse::<SandboxId>().is_ok());
    }

    #[test]
    fn a_uid_keeps_its_leading_zeros() {
        assert_eq!(Uid(0xab).to_string(), "00000000000000ab");
        assert_eq!("00000000000000ab".parse::<Uid>().unwrap(), Uid(0xab));
        assert!("ab".parse::<Uid>().is_err());
    }

    #[test]
    fn an_epoch_never_wraps() {
        assert_eq!(Epoch::MAX.next(), Epoch::MAX);
        assert!(Epoch::try_from(u64::MAX).is_err());
    }
}
