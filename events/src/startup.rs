//! The service that an image starts.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ApiError;
use crate::exec::check_command;
use crate::resources::within;

const DEFAULT_TIMEOUT_SECONDS: u32 = 600;
const MAX_TIMEOUT_SECONDS: u32 = 86_400;

/// A service that is up in every sandbox of an image. It runs with the image's `env`, in its workdir.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Startup {
    /// A program and its arguments. The sandbox goes on if it exits.
    pub command: Vec<String>,
    /// Is run until it exits with 0, which says that the service is up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ready: Vec<String>,
    /// Whom both run as. The default is the image's user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// How long `ready` may fail. Default 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 86400)]
    pub timeout_seconds: Option<u32>,
}

impl Startup {
    pub fn new(command: Vec<String>, ready: Vec<String>) -> Self {
        Self { command, ready, ..Self::default() }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into())
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        if self.command.is_empty() && !self.ready.is_empty() {
            return Err(ApiError::invalid("startup: has a ready check and no command: give it a command"));
        }
        let mut commands = [&self.command, &self.ready].into_iter().filter(|words| !words.is_empty());
        let checked = commands.try_for_each(|words| check_command(words));
        checked.map_err(|error| ApiError::invalid(format!("startup: {error}")))?;
        within("startup.timeout_seconds", self.timeout_seconds.unwrap_or(1), 1, MAX_TIMEOUT_SECONDS).map(drop)
    }
}
