//! Where a sandbox's commands start, and whom they run as.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ApiError, Pin, excerpt};

/// A worker has this label, as `true`, if its agent knows a claim's `process`.
pub const PROCESS_LABEL: &str = "sandfleet/process";
const MAX_BYTES: usize = 255;
/// The ways to name the one user of a sandbox that has no image.
const HOST_USER: [&str; 3] = ["user", "1000", "1000:1000"];

/// Takes the place of the image's `WorkingDir` and `User`, for the claim's `command` and all others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Process {
    /// An absolute path. The folder is made if it is missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 255)]
    pub workdir: Option<String>,
    /// A name or a number, and perhaps a group after a colon. Any but `user` needs an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 255)]
    pub user: Option<String>,
}

impl Process {
    /// None if it changes nothing.
    pub(crate) fn checked(self) -> Result<Option<Box<Self>>, ApiError> {
        let is_usable =
            |text: &str| (1..=MAX_BYTES).contains(&text.len()) && !text.contains(char::is_control);
        if let Some(path) = self.workdir.as_deref().filter(|path| !is_usable(path) || !path.starts_with('/'))
        {
            return Err(ApiError::invalid(format!(
                "process: the workdir {} is not usable: send an absolute path of at most {MAX_BYTES} bytes",
                excerpt(path)
            )));
        }
        if let Some(user) = self.user.as_deref().filter(|user| !is_usable(user)) {
            return Err(ApiError::invalid(format!(
                "process: the user {} is not usable: send a name or a number",
                excerpt(user)
            )));
        }
        Ok((self != Self::default()).then(|| Box::new(self)))
    }

    /// Refuses a user that a sandbox with these files could not act as.
    #[doc(hidden)]
    pub fn check_user(&self, pin: Option<&Pin>) -> Result<(), ApiError> {
        match self.user.as_deref().filter(|_| pin.is_none_or(|pin| pin.is_on_host)) {
            Some(user) if !HOST_USER.contains(&user) => Err(ApiError::invalid(format!(
                "process: a sandbox with no image runs only as user 1000, and not as {}: start it from an image",
                excerpt(user)
            ))),
            _ => Ok(()),
        }
    }
}
