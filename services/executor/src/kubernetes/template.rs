//! The operator's Pod, and each machine's copy of it. Fields that are not named here pass through as they are, for the
//! API server to judge, so those of a later Kubernetes work too.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use kube::api::ObjectMeta;
use sandfleet_events::agent::MAX_ROSTER;
use sandfleet_events::{Creation, Resources, duration, text};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::names::Owner;
use crate::joining::JOIN_TOKEN_VARIABLE;

pub(super) const TOKEN_KEY: &str = "token";
const MAX_FILE_BYTES: u64 = 1 << 20;
const AGENT_CONTAINER: &str = "agent";
const TIMEOUT_ANNOTATION: &str = "sandfleet/unschedulable-timeout";
/// Time for a cluster autoscaler to add a node, and less than the default `boot_timeout`.
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(3);
const DEFAULT_GRACE_SECONDS: u32 = 930;
/// The end of the grace period, in which the agent ends what it could not drain.
const CLEAN_UP_SECONDS: u32 = 30;
const DRAIN_FLAG: &str = "--drain-on-stop";
const OWN_FLAGS: [&str; 6] = ["--id", "--pool", "--group", "--cpu-millis", "--memory-mib", "--slots"];
/// A Pod has a tenth more memory than its group, within these bounds, for the agent and its helpers.
const MIN_RESERVED_MIB: u32 = 256;
const MAX_RESERVED_MIB: u32 = 1024;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Manifest {
    api_version: String,
    kind: String,
    #[serde(default)]
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    containers: Vec<Container>,
    termination_grace_period_seconds: Option<u32>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Container {
    name: String,
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<Map<String, Value>>,
    #[serde(default)]
    resources: Sizes,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Sizes {
    requests: Map<String, Value>,
    limits: Map<String, Value>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl Container {
    /// Also within a shell's script.
    fn has_flag(&self, flag: &str) -> bool {
        let mut words = self.command.iter().chain(&self.args).flat_map(|text| text.split([' ', '\n', '=']));
        words.any(|word| word == flag)
    }
}

fn is_join_token(variable: &Map<String, Value>) -> bool {
    variable.get("name").is_some_and(|name| name == JOIN_TOKEN_VARIABLE)
}

/// To Kubernetes, a key with nothing after it is absent.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    } else if let Value::Array(items) = value {
        items.iter_mut().for_each(drop_nulls);
    }
}

pub(super) struct Template {
    manifest: Manifest,
    /// The position of the agent's container.
    agent: usize,
    /// How long a Pod may be unable to start.
    pub timeout: Duration,
}

impl Template {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 1 MiB: check the path");
        let text = text::decode(&bytes).map_err(|_| anyhow!("it is not UTF-8: save it as UTF-8"))?;
        let mut options = serde_saphyr::Options::default();
        // As kubectl reads `defaultMode: 0440`.
        options.legacy_octal_numbers = true;
        let mut value: Value =
            serde_saphyr::from_str_with_options(&text, options).map_err(|error| anyhow!("{error}"))?;
        ensure!(
            value.get("kind").is_some_and(|kind| kind == "Pod"),
            "it is not the manifest of a Pod: write one in YAML or JSON, with `kind: Pod`"
        );
        drop_nulls(&mut value);
        Self::new(serde_path_to_error::deserialize(value).map_err(|error| anyhow!("{error}"))?)
    }

    fn new(mut manifest: Manifest) -> anyhow::Result<Self> {
        // The rest would belong to one Pod, as in the output of `kubectl get`.
        let ObjectMeta { namespace, labels, annotations, .. } = manifest.metadata;
        let timeout = match annotations.as_ref().and_then(|annotations| annotations.get(TIMEOUT_ANNOTATION)) {
            Some(text) => duration::parse(text)
                .with_context(|| format!("{TIMEOUT_ANNOTATION} is {text:?}: write a duration, such as 5m"))?,
            None => DEFAULT_TIMEOUT,
        };
        manifest.metadata = ObjectMeta { namespace, labels, annotations, ..ObjectMeta::default() };

        let spec = &mut manifest.spec;
        // Sandboxes end with their container. A Pod that has stopped must show that, for the planner to replace it.
        spec.other.insert("restartPolicy".to_owned(), "Never".into());
        spec.other.entry("automountServiceAccountToken").or_insert(false.into());
        let grace = *spec.termination_grace_period_seconds.get_or_insert(DEFAULT_GRACE_SECONDS);
        let agent = match spec.containers.iter().position(|container| container.name == AGENT_CONTAINER) {
            Some(position) => position,
            None if spec.containers.len() == 1 => 0,
            None => bail!("spec.containers: name the one that runs the agent `{AGENT_CONTAINER}`"),
        };
        let container = &mut spec.containers[agent];
        if let Some(flag) = OWN_FLAGS.into_iter().find(|flag| container.has_flag(flag)) {
            bail!("the executor gives each agent its {flag}: leave that out");
        }
        ensure!(
            !container.env.iter().any(|variable| is_join_token(variable) && variable.contains_key("value")),
            "whoever may read Pods would see {JOIN_TOKEN_VARIABLE}: leave it out, and pass --join-token-file"
        );
        if container.command.is_empty() && container.args.is_empty() {
            container.args.push("agent".to_owned());
        }
        if !container.has_flag(DRAIN_FLAG) {
            let seconds = grace - CLEAN_UP_SECONDS.min(grace / 2);
            container.args.push(format!("{DRAIN_FLAG}={}s", seconds.max(1)));
        }
        container.other.entry("terminationMessagePolicy").or_insert("FallbackToLogsOnError".into());
        Ok(Self { manifest, agent, timeout })
    }

    pub fn namespace(&self) -> Option<&str> {
        self.manifest.metadata.namespace.as_deref()
    }

    pub fn agent_name(&self) -> &str {
        &self.manifest.spec.containers[self.agent].name
    }

    /// Pods then take their join token from that Secret.
    pub fn join_with(&mut self, secret: &str) {
        let variables = &mut self.manifest.spec.containers[self.agent].env;
        variables.retain(|variable| !is_join_token(variable));
        variables.push(Map::from_iter([
            ("name".to_owned(), JOIN_TOKEN_VARIABLE.into()),
            ("valueFrom".to_owned(), json!({"secretKeyRef": {"name": secret, "key": TOKEN_KEY}})),
        ]));
    }

    pub fn pod_for(&self, owner: &Owner, machine: &Creation) -> Manifest {
        let mut pod = self.manifest.clone();
        owner.mark(&mut pod.metadata, &machine.id, &machine.group);
        let Container { args, resources, .. } = &mut pod.spec.containers[self.agent];
        args.push(format!("--id={}", machine.id));
        args.push(format!("--pool={}", owner.pool));
        args.push(format!("--group={}", machine.group));
        let Resources { cpu_millis, memory_mib, slots, .. } = machine.capacity;
        let sizes =
            [("cpu-millis", cpu_millis), ("memory-mib", memory_mib), ("slots", slots.min(MAX_ROSTER as u32))];
        args.extend(
            sizes.into_iter().filter(|&(_, size)| size > 0).map(|(name, size)| format!("--{name}={size}")),
        );
        // A kubelet would put a variable's value in place of `$(NAME)`.
        args.extend(
            machine.labels.iter().map(|(key, value)| format!("--label={key}={value}").replace('$', "$$")),
        );

        let reserved_mib = (memory_mib / 10).clamp(MIN_RESERVED_MIB, MAX_RESERVED_MIB);
        // With limits that equal its requests, a Pod is the last that a full node evicts.
        for amounts in [&mut resources.requests, &mut resources.limits] {
            amounts.insert("cpu".to_owned(), format!("{cpu_millis}m").into());
            amounts
                .insert("memory".to_owned(), format!("{}Mi", memory_mib.saturating_add(reserved_mib)).into());
        }
        pod
    }
}
