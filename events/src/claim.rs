//! Requests for a sandbox and for more time.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::exec::check_command;
use crate::resources::{DEFAULT_CPU_MILLIS, DEFAULT_MEMORY_MIB, within};
use crate::words::words;
use crate::{
    ApiError, Checkpoint, Class, Egress, Env, Labels, LeaseRequest, Network, OnDeadline, Pin, PoolId,
    RegionId, RequestId, Resources, SandboxId, SandboxSpec, SandboxState, TemplateId, Timestamp,
};

const MAX_IMAGE_BYTES: usize = 512;
const DEFAULT_PRIORITY: u32 = 50;
pub(crate) const MAX_PRIORITY: u32 = 100;
const MAX_IDLE_SECONDS: u32 = 365 * 86_400;

/// A request for a sandbox. Every field is optional.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Claim {
    /// Makes the claim safe to repeat. Generated if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<SandboxId>,
    /// What its files start from. The default is the worker's own `/usr`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<TemplateId>,
    /// In place of `template`, an image in a registry, such as `python:3.12-slim`. It is pulled first.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 512)]
    pub image: Option<String>,
    /// For the registry of `image`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_login: Option<crate::RegistryLogin>,
    /// Default 500, or the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1000000000)]
    pub cpu_millis: Option<u32>,
    /// What it may use while its worker has CPU to spare. At least `cpu_millis`. The default is the template's, or that.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1000000000)]
    pub cpu_max_millis: Option<u32>,
    /// Default 512, or the template's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1000000000)]
    pub memory_mib: Option<u32>,
    /// The memory limit where memory is oversubscribed. At least `memory_mib`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1000000000)]
    pub memory_max_mib: Option<u32>,
    /// The lease's length, from binding. 0 means the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u64>,
    /// The lease's end, rounded up to a whole second. It beats `ttl_seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown_time: Option<Timestamp>,
    /// Higher claims leave the queue first. The default is 50.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 100)]
    pub priority: Option<u32>,
    /// Which of the scheduler's preemption settings applies. The default is `service`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<Class>,
    /// The pool to run in. The default is `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolId>,
    /// Labels that the worker must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<Labels>,
    /// Labels for filters: at most 64 pairs, and 8 KiB in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<Env>,
    /// The main program and its arguments, in at most 64 KiB. The sandbox ends when it exits.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_items = 4096)]
    pub command: Option<Vec<String>>,
    /// Where its commands start and whom they run as, in place of what its image says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<crate::Process>,
    /// What the sandbox can reach. The default is `none`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// What happens when the lease runs out. The default is `end`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_deadline: Option<OnDeadline>,
    /// Narrows the network `outbound`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
    /// Opens its ports to everyone, or sets the `Host` that they see.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingress: Option<crate::Ingress>,
    /// Whether a command, a file or a port resumes it when it is paused. It needs `on_deadline: pause`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_resume: Option<bool>,
    /// Pause after this long with no call, no traffic and next to no CPU. A command, a file or a port resumes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 31536000)]
    pub idle_pause_seconds: Option<u32>,
    /// By default true. With false, the pause at its deadline saves only its files. It needs `on_deadline: pause`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_memory: Option<bool>,
    /// By default true. With false it never moves while it runs, so a drain's deadline or a preemption ends it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub movable: Option<bool>,
    /// The tenant's volumes that it mounts. It runs only on a worker that has the shared file system.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_items = 16)]
    pub volumes: Option<Vec<crate::VolumeMount>>,
    /// Regions in order of preference. The first that has room takes it, and if none has, it waits in the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub regions: Option<Vec<RegionId>>,
    /// Names the claim in the logs of server and agent. HTTP also takes it as the header `X-Request-Id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<RequestId>,
    /// For request and reply on the bus. HTTP takes it in the query string.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(ignore)]
    pub wait: Option<Wait>,
    /// How long to `wait`, likewise.
    #[serde(default, with = "crate::duration", skip_serializing_if = "Option::is_none")]
    #[schema(ignore, value_type = Option<String>)]
    pub timeout: Option<Duration>,
}

/// A claim that passed every check that needs no clock or state.
#[derive(Clone, Debug)]
#[allow(clippy::exhaustive_structs)]
pub struct ValidClaim {
    pub id: Option<SandboxId>,
    /// Its `env` is redacted.
    pub spec: SandboxSpec,
    pub env: Env,
    pub image_login: Option<crate::RegistryLogin>,
    /// If not, a tenant's `max_priority` may lower the default.
    pub names_priority: bool,
    /// If not, its template's applies.
    pub names_cpu: bool,
    pub names_memory: bool,
    pub request_id: Option<RequestId>,
    /// It is taken only if there is room now.
    pub spills: bool,
    /// It starts as a copy of this. If `env` lacks the values that the spec names, they are the checkpoint's.
    pub checkpoint: Option<Arc<Checkpoint>>,
}

impl ValidClaim {
    /// Makes it start from these files. The Region then looks up no template, even if the claim names one.
    pub fn pin_to(&mut self, pin: Pin) {
        self.spec.pin = Some(Box::new(pin));
    }

    /// Takes a template's files, and its `size` where the claim names none.
    pub fn start_from(&mut self, pin: Pin, size: Resources) -> Result<(), ApiError> {
        self.pin_to(pin);
        if !self.names_cpu {
            self.spec.cpu_millis = size.cpu_millis;
        }
        if !self.names_memory {
            self.spec.memory_mib = size.memory_mib;
        }
        check_cpu_max(self.spec.cpu_max_millis, self.spec.cpu_millis)?;
        check_memory_max(self.spec.memory_max_mib, self.spec.memory_mib)
    }
}

fn check_cpu_max(limit: Option<u32>, least: u32) -> Result<(), ApiError> {
    within("cpu_max_millis", limit.unwrap_or(least), least, Resources::MAX.cpu_millis).map(drop)
}

fn check_memory_max(limit: Option<u32>, least: u32) -> Result<(), ApiError> {
    within("memory_max_mib", limit.unwrap_or(least), least, Resources::MAX.memory_mib).map(drop)
}

#[doc(hidden)]
impl Claim {
    pub fn validate(self) -> Result<ValidClaim, ApiError> {
        if self.regions.is_some() {
            return Err(ApiError::invalid(
                "regions: a claim on the bus stays in its region: send it over HTTP",
            ));
        }
        if self.image.is_some() && self.template.is_some() {
            return Err(ApiError::invalid("image: takes the place of template: send one of the two"));
        }
        if self.image.as_ref().is_some_and(|image| image.len() > MAX_IMAGE_BYTES) {
            return Err(ApiError::invalid(format!(
                "image: is too long: use at most {MAX_IMAGE_BYTES} bytes"
            )));
        }
        if self.image_login.is_some() && self.image.is_none() {
            return Err(ApiError::invalid("image_login: is for the registry of image: name one"));
        }
        let most = Resources::MAX;
        let cpu_millis =
            within("cpu_millis", self.cpu_millis.unwrap_or(DEFAULT_CPU_MILLIS), 1, most.cpu_millis)?;
        let memory_mib =
            within("memory_mib", self.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB), 1, most.memory_mib)?;
        let is_cpu_known = self.cpu_millis.is_some() || self.template.is_none();
        check_cpu_max(self.cpu_max_millis, if is_cpu_known { cpu_millis } else { 1 })?;
        let is_memory_known = self.memory_mib.is_some() || self.template.is_none();
        check_memory_max(self.memory_max_mib, if is_memory_known { memory_mib } else { 1 })?;
        let pauses_itself = self.on_deadline == Some(OnDeadline::Pause) || self.idle_pause_seconds.is_some();
        if self.auto_resume == Some(true) && !pauses_itself {
            return Err(ApiError::invalid(
                "auto_resume: is for a sandbox that pauses at its deadline: set on_deadline to \"pause\"",
            ));
        }
        let is_woken = self.auto_resume == Some(true) || self.idle_pause_seconds.is_some();
        if self.pause_memory == Some(false) && (self.on_deadline != Some(OnDeadline::Pause) || is_woken) {
            return Err(ApiError::invalid(
                "pause_memory: false is for a sandbox that pauses at its deadline, and that no call wakes: \
                 set on_deadline to \"pause\", and neither auto_resume nor idle_pause_seconds",
            ));
        }
        let command = self.command.unwrap_or_default();
        if !command.is_empty() {
            check_command(&command)?;
        }
        let env = self.env.unwrap_or_default();
        env.check()?;
        let egress = self.egress.unwrap_or_default().validate()?;
        if egress.is_some() && self.network != Some(Network::Outbound) {
            return Err(ApiError::invalid(
                "egress: narrows the network \"outbound\": set network to that, as with --network outbound",
            ));
        }
        let spec = SandboxSpec {
            template: self.template,
            image: self.image,
            pin: None,
            egress,
            ingress: self.ingress.unwrap_or_default().checked()?,
            auto_resume: self.auto_resume.unwrap_or_default(),
            idle_pause_seconds: self
                .idle_pause_seconds
                .map(|seconds| within("idle_pause_seconds", seconds, 1, MAX_IDLE_SECONDS))
                .transpose()?,
            pause_memory: self.pause_memory.unwrap_or(true),
            movable: self.movable.unwrap_or(true),
            volumes: crate::volume::validate_mounts(self.volumes.unwrap_or_default())?,
            cpu_millis,
            memory_mib,
            cpu_max_millis: self.cpu_max_millis,
            memory_max_mib: self.memory_max_mib,
            ttl_seconds: self.ttl_seconds,
            shutdown_time: self.shutdown_time,
            priority: within("priority", self.priority.unwrap_or(DEFAULT_PRIORITY), 1, MAX_PRIORITY)?,
            class: self.class.unwrap_or_default(),
            pool: self.pool.unwrap_or_default(),
            selector: self.selector.unwrap_or_default(),
            labels: self.labels.unwrap_or_default(),
            env: env.redacted(),
            command,
            process: self.process.unwrap_or_default().checked()?,
            network: self.network.unwrap_or_default(),
            on_deadline: self.on_deadline.unwrap_or_default(),
        };
        Ok(ValidClaim {
            id: self.id,
            spec,
            env,
            image_login: self.image_login,
            names_priority: self.priority.is_some(),
            names_cpu: self.cpu_millis.is_some(),
            names_memory: self.memory_mib.is_some(),
            request_id: self.request_id,
            spills: false,
            checkpoint: None,
        })
    }
}

words! {
    /// How far a claim must get before it is answered.
    #[derive(Default)]
    Wait { None, Placed, #[default] Running }
}

impl Wait {
    /// Whether there is nothing more to wait for in `state`.
    pub fn is_met_by(self, state: SandboxState) -> bool {
        match self {
            Self::None => true,
            Self::Placed => state != SandboxState::Pending,
            Self::Running | Self::Unknown => !matches!(state, SandboxState::Pending | SandboxState::Starting),
        }
    }
}

/// A new end for a lease. It may be earlier than the present one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Renewal {
    /// From now. 0 means the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u64>,
    /// Rounded up to a whole second. It beats `ttl_seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown_time: Option<Timestamp>,
}

impl Renewal {
    pub fn new(ttl_seconds: Option<u64>, shutdown_time: Option<Timestamp>) -> Self {
        Self { ttl_seconds, shutdown_time }
    }

    #[doc(hidden)]
    pub fn lease(&self) -> LeaseRequest {
        LeaseRequest::new(self.ttl_seconds, self.shutdown_time)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn validate(body: Value) -> Result<ValidClaim, ApiError> {
        serde_json::from_value::<Claim>(body).unwrap().validate()
    }

    #[test]
    fn an_empty_claim_gets_the_documented_defaults() {
        assert_eq!(
            serde_json::to_value(validate(json!({})).unwrap().spec).unwrap(),
            json!({"cpu_millis": 500, "memory_mib": 512, "priority": 50, "class": "service",
                   "pool": "default", "network": "none", "on_deadline": "end"})
        );
    }

    #[test]
    fn a_refusal_starts_with_the_field_at_fault() {
        for (field, value) in [
            ("cpu_millis", json!(0)),
            ("cpu_millis", json!(u32::MAX)),
            ("cpu_max_millis", json!(499)),
            ("ingress", json!({"host": "a b"})),
            ("memory_mib", json!(0)),
            ("memory_max_mib", json!(511)),
            ("priority", json!(0)),
            ("priority", json!(101)),
            ("command", json!([""])),
            ("command", json!(["a\0b"])),
            ("command", json!(["x".repeat(70_000)])),
            ("env", json!({"A=B": "c"})),
            ("env", json!({"A": "x".repeat(70_000)})),
            ("process", json!({"workdir": "app"})),
            ("process", json!({"user": ""})),
            ("auto_resume", json!(true)),
            ("idle_pause_seconds", json!(0)),
            ("pause_memory", json!(false)),
            ("regions", json!(["eu"])),
            ("egress", json!({"deny": ["1.1.1.1"]})),
        ] {
            let error = validate(json!({field: value})).unwrap_err();
            assert!(error.message.starts_with(&format!("{field}: ")), "{error}");
        }
    }

    #[test]
    fn env_values_are_in_neither_the_spec_nor_debug_output() {
        let claim = validate(json!({"env": {"KEY": "hunter2"}})).unwrap();
        assert_eq!(claim.env.expose()["KEY"], "hunter2");
        assert_eq!(claim.spec.env.expose()["KEY"], "<redacted>");
        assert!(!format!("{claim:?}").contains("hunter2"));
    }

    #[test]
    fn shutdown_time_beats_the_ttl_and_a_ttl_of_zero_is_the_default() {
        let time = Timestamp::from_millis(1_001);
        assert_eq!(LeaseRequest::new(Some(9), Some(time)), LeaseRequest::Until(time));
        assert_eq!(LeaseRequest::new(Some(0), None), LeaseRequest::Default);
    }

    #[test]
    fn no_map_of_the_users_takes_a_key_that_json_readers_could_not_read_back() {
        for field in ["labels", "selector", "env"] {
            let body = format!(r#"{{"{field}": {{"$serde_json::private::RawValue": "x"}}}}"#);
            let refusal =
                crate::Encoding::Json.decode::<Claim>(body.as_bytes()).and_then(Claim::validate).unwrap_err();
            assert!(refusal.message.contains("$serde_json::"), "{refusal}");
        }
    }
}
