//! Running a command in a sandbox, and reading the main command's output.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::growing::growing;
use crate::resources::within;
use crate::{ApiError, ExecId};

const MAX_ARGUMENTS: usize = 4096;
const MAX_COMMAND_BYTES: usize = 64 << 10;
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
const MAX_TIMEOUT_SECONDS: u32 = 3600;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Exec {
    /// The program and its arguments. No shell reads them.
    #[schema(min_items = 1, max_items = 4096)]
    pub command: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<String>,
    /// The command is killed after this long. Default 60, at most 3,600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 3600)]
    pub timeout_seconds: Option<u32>,
    /// Makes the call safe to repeat: the same id again gives the first run's result, and runs nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<ExecId>,
}

impl Exec {
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: command.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Checks the request, and gives its timeout.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<Duration, ApiError> {
        check_command(&self.command)?;
        let seconds = self.timeout_seconds.filter(|&seconds| seconds != 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Ok(Duration::from_secs(within("timeout_seconds", seconds, 1, MAX_TIMEOUT_SECONDS)?.into()))
    }
}

pub(crate) fn check_command(command: &[String]) -> Result<(), ApiError> {
    if command.first().is_none_or(String::is_empty) {
        return Err(ApiError::invalid("command: names no program: send a list such as [\"ls\", \"-l\"]"));
    }
    let bytes: usize = command.iter().map(String::len).sum();
    if command.len() > MAX_ARGUMENTS || bytes > MAX_COMMAND_BYTES {
        return Err(ApiError::invalid(format!(
            "command: has {} arguments of {bytes} bytes: send at most {MAX_ARGUMENTS} and {MAX_COMMAND_BYTES}",
            command.len()
        )));
    }
    if command.iter().any(|argument| argument.contains('\0')) {
        return Err(ApiError::invalid("command: an argument cannot hold NUL"));
    }
    Ok(())
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ExecResult {
    /// 128 plus the signal's number if one ended it; 127 if the program was not found; 124 on a timeout.
    pub exit_code: i32,
    /// Bytes that are not UTF-8 become U+FFFD.
    pub stdout: String,
    pub stderr: String,
    /// Whether either output passed its limit and lost its end.
    pub truncated: bool,
    pub timed_out: bool,
}

growing! {
    /// The tail of the main command's output, both streams together.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
    pub struct Logs {
        pub output: String,
        /// Whether earlier output was dropped.
        pub truncated: bool,
        /// How many bytes the command has written in all, so that a reader can tell what is new.
        #[serde(default)]
        pub written: u64,
        /// Set if `output` has only what came after this many bytes.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub offset: Option<u64>,
    }
}

/// What a sandbox uses now, as its worker measures it. A figure that the worker cannot measure is 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct SandboxUsage {
    /// Thousandths of a CPU, lately.
    pub cpu_millis: u32,
    /// Without `cache_bytes`.
    pub memory_bytes: u64,
    /// Files in memory that can be dropped.
    pub cache_bytes: u64,
    pub memory_limit_bytes: u64,
    pub disk_bytes: u64,
    pub disk_limit_bytes: u64,
    pub tasks: u32,
}
