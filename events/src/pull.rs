//! How a tenant names an image in a registry, and logs in there.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ApiError;

/// A service account's key, which is the longest password in use, has about 2,400.
const MAX_LOGIN_BYTES: usize = 16 << 10;

/// A login to a registry. It is used for one pull, and is never logged or shown.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RegistryLogin {
    pub username: String,
    /// Or an access token.
    pub password: String,
}

impl RegistryLogin {
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: username.into(), password: password.into() }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        if self.username.contains(':') || self.username.len() + self.password.len() > MAX_LOGIN_BYTES {
            return Err(ApiError::invalid(
                "a registry's login has at most 16 KiB, and no ':' in its username: check it",
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for RegistryLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryLogin").finish_non_exhaustive()
    }
}
