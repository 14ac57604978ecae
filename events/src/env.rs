//! A sandbox's environment variables. Their values are secrets.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::encoding::RESERVED_KEY;
use crate::{ApiError, Digest, Encoding, Uid};

const MAX_VARIABLES: usize = 1024;
const MAX_BYTES: usize = 64 << 10;
const REDACTED: &str = "<redacted>";

/// Environment variables: at most 1,024, and 64 KiB in all. Replies show each value as `<redacted>`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names with their values. Keep the values out of logs and arguments.
    pub fn expose(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    #[doc(hidden)]
    pub fn salted_digest(&self, salt: [u8; 16]) -> Digest {
        Digest::of(&[&salt, &Encoding::MessagePack.encode(self)])
    }

    pub(crate) fn redacted(&self) -> Self {
        self.0.keys().map(|name| (name.as_str(), REDACTED)).collect()
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        let bytes: usize = self.0.iter().map(|(name, value)| name.len() + value.len()).sum();
        if self.0.len() > MAX_VARIABLES || bytes > MAX_BYTES {
            return Err(ApiError::invalid(format!(
                "env: has {} variables of {bytes} bytes: send at most {MAX_VARIABLES} and {MAX_BYTES}",
                self.0.len()
            )));
        }
        if self.0.keys().any(|name| name.starts_with(RESERVED_KEY)) {
            return Err(ApiError::invalid(format!(
                "env: a name cannot start with {RESERVED_KEY}: use another"
            )));
        }
        // A bad name is not quoted, since it is most likely NAME=value.
        if self
            .0
            .iter()
            .any(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
        {
            return Err(ApiError::invalid(
                "env: a name cannot be empty or hold '=', and nothing can hold NUL",
            ));
        }
        Ok(())
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Values as frames and snapshots keep them. The hash chain covers only their digest.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(clippy::exhaustive_enums)]
pub enum StoredEnv {
    Encrypted {
        /// The id of the data key.
        key: Uid,
        #[serde(with = "hex")]
        salt: [u8; 16],
        /// The values' salted digest, signed with that key.
        mac: Digest,
        #[serde(with = "serde_bytes")]
        data: Vec<u8>,
    },
    /// As revision 1 has them.
    Clear {
        #[serde(with = "hex")]
        salt: [u8; 16],
        values: Env,
    },
}

impl StoredEnv {
    pub fn digest(&self) -> Digest {
        match self {
            Self::Encrypted { .. } => Digest::of(&[&Encoding::MessagePack.encode(self)]),
            Self::Clear { salt, values } => values.salted_digest(*salt),
        }
    }

    pub fn fingerprint(&self) -> EnvFingerprint {
        match *self {
            Self::Encrypted { key, salt, mac, .. } => EnvFingerprint { salt, digest: mac, key: Some(key) },
            Self::Clear { salt, .. } => EnvFingerprint { salt, digest: self.digest(), key: None },
        }
    }
}

impl fmt::Debug for StoredEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Encrypted { key, .. } => write!(f, "encrypted by key {key}"),
            Self::Clear { values, .. } => values.fmt(f),
        }
    }
}

/// Recognises a set of values without holding them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(clippy::exhaustive_structs)]
pub struct EnvFingerprint {
    #[serde(with = "hex")]
    pub salt: [u8; 16],
    pub digest: Digest,
    /// The data key that has signed the digest. Revision 1 had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Uid>,
}
