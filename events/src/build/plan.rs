//! What a build does: stages, each a base and steps.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::exec::check_command;
use crate::resources::within;
use crate::{ApiError, Digest, Egress, Encoding, Network, PoolId, RegistryLogin, Startup, TemplateId};

const MAX_STAGES: usize = 64;
const MAX_STEPS: usize = 1000;
/// A plan is one event, and a frame holds 512 KiB.
const MAX_PLAN_BYTES: usize = 256 << 10;
const DEFAULT_TIMEOUT_SECONDS: u32 = 3600;
const MAX_TIMEOUT_SECONDS: u32 = 86_400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BuildPlan {
    /// The last becomes the template. Any other is built only if that one needs it.
    pub stages: Vec<BuildStage>,
    /// The default is that of the last stage's base. One with an empty `command` removes that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup: Option<Startup>,
    /// Take nothing from the cache.
    pub force: bool,
    /// Ask the registry what each tag stands for, even if it was asked a moment ago.
    pub pull: bool,
    /// What steps can reach. The default is `outbound`, unless no worker offers that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Narrows the network `outbound`, for steps and for pulls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
    /// Where the steps run. The default is `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolId>,
    /// For the whole build. Default 3,600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 86400)]
    pub timeout_seconds: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BuildStage {
    pub from: BuildBase,
    #[serde(default)]
    pub steps: Vec<BuildStep>,
    /// While the stage has no workdir, a step starts in its user's home, and not in `/`.
    #[serde(default)]
    pub starts_in_home: bool,
}

impl BuildStage {
    pub fn new(from: BuildBase, steps: Vec<BuildStep>) -> Self {
        Self { from, steps, starts_in_home: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum BuildBase {
    /// No files.
    Scratch,
    /// The worker's own `/usr`, as for a claim with no template. It has one user, who is not root.
    Host,
    Template(TemplateId),
    /// An image in a registry, unless the reference has no host and the tenant sees a template of that name.
    Image {
        reference: String,
        /// The log has it only encrypted, and no route gives it back.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        login: Option<RegistryLogin>,
    },
    /// An earlier stage, counted from 0.
    Stage(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BuildStep {
    pub action: BuildAction,
    /// What the log and a failure call it. The default is its number among all the steps, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What it does, for people to read, such as its line of a Dockerfile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Take neither it nor the rest of its stage from the cache.
    #[serde(default)]
    pub force: bool,
}

impl BuildStep {
    pub fn new(action: BuildAction) -> Self {
        Self { action, name: None, label: None, force: false }
    }
}

/// A text that is *expanded* is read as a word of a Dockerfile: it loses its quotes and backslashes, and `$NAME`,
/// `${NAME:-word}` and the like stand for the stage's variables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum BuildAction {
    Run {
        /// A program and its arguments.
        command: Vec<String>,
        /// For this step alone.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
    },
    Copy(BuildCopy),
    /// Sets variables for later steps, and for the template. The values are expanded, all before any is set.
    Env(BTreeMap<String, String>),
    /// As `env`, but only for the rest of the stage. An `env` of the same name beats it.
    Arg(BTreeMap<String, String>),
    /// Expanded. A missing folder is made.
    Workdir(String),
    /// Expanded. A name or number, and perhaps `:` and a group.
    User(String),
}

/// As Docker's `COPY`: of a folder the content is copied, and a file goes into `to` if that is a folder or ends with `/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BuildCopy {
    pub from: CopySource,
    /// From the root of the source. They may have `*`, `?` and `[…]`. Those in a stage are expanded.
    pub paths: Vec<String>,
    /// Expanded. A relative one starts from the workdir.
    pub to: String,
    /// Expanded, and written as a user is. By default uploaded files are root's, and a stage's keep their owners.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// For every file and folder. By default each keeps its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 4095)]
    pub mode: Option<u32>,
}

impl BuildCopy {
    pub fn new(from: CopySource, paths: Vec<String>, to: String) -> Self {
        Self { from, paths, to, owner: None, mode: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CopySource {
    /// The tar that the tenant has uploaded under this hash.
    Files(Digest),
    /// An earlier stage, counted from 0.
    Stage(u32),
}

fn about(place: impl fmt::Display) -> impl FnOnce(ApiError) -> ApiError {
    move |error| ApiError::invalid(format!("{place}: {error}"))
}

fn check_is_earlier(stage: u32, own: usize) -> Result<(), ApiError> {
    match (stage as usize) < own {
        true => Ok(()),
        false => Err(ApiError::invalid(format!("stage {stage} is not an earlier one: count them from 0"))),
    }
}

impl BuildAction {
    fn check(&self, stage: usize) -> Result<(), ApiError> {
        let refuse = |why: &str| Err(ApiError::invalid(why));
        let is_unfit = |text: &String| text.is_empty() || text.contains('\0');
        match self {
            Self::Run { user: Some(user), .. } | Self::User(user) if is_unfit(user) => {
                refuse("user: is empty, or holds NUL: name one")
            }
            Self::Run { command, .. } => check_command(command),
            Self::Copy(copy)
                if copy.paths.is_empty() || copy.paths.iter().chain([&copy.to]).any(is_unfit) =>
            {
                refuse("copy: a path is missing or empty, or holds NUL: name what to copy, and where to")
            }
            Self::Copy(copy) if copy.mode > Some(0o7777) => refuse("mode: is too large: use at most 4095"),
            Self::Copy(BuildCopy { from: CopySource::Stage(other), .. }) => check_is_earlier(*other, stage),
            Self::Env(variables) | Self::Arg(variables) => variables.iter().collect::<crate::Env>().check(),
            Self::Workdir(path) if is_unfit(path) => refuse("workdir: is empty, or holds NUL: name a folder"),
            Self::Copy(_) | Self::Workdir(_) | Self::User(_) => Ok(()),
        }
    }
}

impl BuildPlan {
    pub fn new(stages: Vec<BuildStage>) -> Self {
        Self { stages, ..Self::default() }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into())
    }

    /// The hashes of the uploads that it copies from.
    pub fn files(&self) -> impl Iterator<Item = Digest> {
        self.stages.iter().flat_map(|stage| &stage.steps).filter_map(|step| match &step.action {
            BuildAction::Copy(BuildCopy { from: CopySource::Files(hash), .. }) => Some(*hash),
            _ => None,
        })
    }

    /// Takes out the logins, by the number of their stage.
    #[doc(hidden)]
    pub fn take_logins(&mut self) -> BTreeMap<usize, RegistryLogin> {
        let take = |(number, stage): (usize, &mut BuildStage)| match &mut stage.from {
            BuildBase::Image { login, .. } => Some((number, login.take()?)),
            _ => None,
        };
        self.stages.iter_mut().enumerate().filter_map(take).collect()
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), ApiError> {
        let steps: usize = self.stages.iter().map(|stage| stage.steps.len()).sum();
        if self.stages.is_empty() || self.stages.len() > MAX_STAGES || steps > MAX_STEPS {
            return Err(ApiError::invalid(format!(
                "stages: there are {} with {steps} steps: send 1 to {MAX_STAGES}, with at most {MAX_STEPS} steps",
                self.stages.len()
            )));
        }
        if Encoding::MessagePack.encode(self).len() > MAX_PLAN_BYTES {
            return Err(ApiError::invalid(
                "the plan is over 256 KiB: put long scripts in files, and copy those",
            ));
        }
        for (number, stage) in self.stages.iter().enumerate() {
            let checked = match &stage.from {
                BuildBase::Stage(other) => check_is_earlier(*other, number),
                BuildBase::Image { login: Some(login), .. } => login.check(),
                _ => Ok(()),
            };
            checked.map_err(about(format!("stages[{number}].from")))?;
            for (place, step) in stage.steps.iter().enumerate() {
                step.action.check(number).map_err(about(format!("stages[{number}].steps[{place}]")))?;
            }
        }
        self.startup.iter().try_for_each(Startup::check)?;
        let egress = self.egress.clone().map(Egress::validate).transpose()?.flatten();
        if egress.is_some_and(|egress| egress.headers.iter().any(|header| header.value.is_some())) {
            return Err(ApiError::invalid(
                "egress: a build's header cannot have a value: name a stored secret",
            ));
        }
        within("timeout_seconds", self.timeout_seconds.unwrap_or(1), 1, MAX_TIMEOUT_SECONDS).map(drop)
    }
}
