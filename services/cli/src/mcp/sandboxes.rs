//! The tools for a sandbox's life.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use rmcp::schemars::{self, JsonSchema};
use sandfleet_events::{
    Claim, ErrorCode, Fork, Forked, Forks, Page, PauseOptions, Renewal, ResumeOptions, Sandbox, SandboxId,
    SandboxState, Template, Wait,
};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::claiming;
use crate::client::{Call, Client, has_code, read_json};
use crate::ending::{describe_end, why};
use crate::run::time_left;

const MAX_LISTED: usize = 100;
const SHORTEST_RENEWAL_DELAY: Duration = Duration::from_millis(200);
const LONGEST_RENEWAL_DELAY: Duration = Duration::from_mins(1);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateArguments {
    /// What its files start from. `list` names the templates.
    template: Option<String>,
    /// Variables for its commands.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Thousandths of a CPU.
    cpu_millis: Option<u32>,
    /// Its memory, in MiB.
    memory_mib: Option<u32>,
    /// It ends after this long. Without this, it lasts as long as this session.
    ttl_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxArgument {
    /// The sandbox's id.
    sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeArguments {
    /// The sandbox's id.
    sandbox: String,
    /// With false it starts afresh from its files, which is the only way if its processes could not be saved.
    memory: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkArguments {
    /// The id of the sandbox to copy.
    sandbox: String,
    /// From 1 to 100. The default is 1.
    count: Option<u32>,
    /// With true, the copies also have its running processes. The default is to copy only its files.
    memory: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Summary {
    id: String,
    /// `pending`, `starting`, `running`, `paused`, `ended` or `crashed`.
    state: String,
    /// Why it waits or has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ForkResult {
    sandboxes: Vec<Summary>,
    /// Why some of the copies were refused.
    errors: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ListResult {
    sandboxes: Vec<Summary>,
    templates: Vec<String>,
    /// Whether there are more than these.
    truncated: bool,
}

impl From<Sandbox> for Summary {
    fn from(sandbox: Sandbox) -> Self {
        let message = Some(why(&sandbox)).filter(|text| !text.is_empty());
        Self { id: sandbox.id.to_string(), state: sandbox.status.state.to_string(), message }
    }
}

/// The sandboxes for which this session has decided whether to renew them.
#[derive(Default)]
pub struct Leases(Mutex<HashSet<SandboxId>>);

impl Leases {
    /// Only the first call for a sandbox counts.
    fn take_up(&self, client: &Client, sandbox: &Sandbox, claim: &Claim) {
        let is_new = self.0.lock().expect("nothing panics under this lock").insert(sandbox.id.clone());
        if is_new && claim.ttl_seconds.is_none() && claim.shutdown_time.is_none() {
            tokio::spawn(keep_renewing(client.clone(), sandbox.clone()));
        }
    }
}

/// The model's text becomes part of a path, so it must be an id.
pub fn id_in(text: &str) -> anyhow::Result<SandboxId> {
    text.parse().map_err(|error| anyhow!("sandbox: {error}"))
}

pub async fn create(
    client: &Client,
    leases: &Leases,
    mut claim: Claim,
    arguments: CreateArguments,
    cancelled: CancellationToken,
) -> anyhow::Result<Summary> {
    if let Some(template) = arguments.template {
        claim.template = Some(template.parse().map_err(|error| anyhow!("template: {error}"))?);
    }
    let given = claim.env.take().unwrap_or_default().expose().clone();
    claim.env = Some(given.into_iter().chain(arguments.env).collect());
    claim.cpu_millis = arguments.cpu_millis.or(claim.cpu_millis);
    claim.memory_mib = arguments.memory_mib.or(claim.memory_mib);
    claim.ttl_seconds = arguments.ttl_seconds.or(claim.ttl_seconds);
    let (_, claimed) = claiming::submit(client, &claim, Wait::Running).await?;
    let release = Call::delete(format!("sandboxes/{}", claimed.id));
    let waiting = claiming::wait_until(client, claimed, Wait::Running);
    let Some(started) = cancelled.run_until_cancelled(waiting).await else {
        // The model will never learn its id.
        return Ok(client.call::<Sandbox>(&release).await?.into());
    };
    let sandbox = started?;
    if let Some(end) = describe_end(&sandbox) {
        bail!("sandbox {} {end}", sandbox.id);
    }
    leases.take_up(client, &sandbox, &claim);
    Ok(sandbox.into())
}

pub async fn fork(
    client: &Client,
    leases: &Leases,
    defaults: &Claim,
    arguments: ForkArguments,
) -> anyhow::Result<ForkResult> {
    let mut wanted = Fork::new(arguments.count, defaults.ttl_seconds);
    wanted.memory = arguments.memory;
    let call = Call::post(format!("sandboxes/{}/fork", id_in(&arguments.sandbox)?), &wanted);
    let forks: Forks = read_json(client.open(&call).await?).await?;
    let mut result = ForkResult { sandboxes: Vec::new(), errors: Vec::new() };
    for item in forks.items {
        match item {
            Forked::Sandbox(copy) => {
                leases.take_up(client, &copy, defaults);
                result.sandboxes.push(Summary::from(*copy));
            }
            Forked::Error(error) => result.errors.push(error.message),
            _ => result.errors.push("a copy cannot be shown: upgrade sandfleet".to_owned()),
        }
    }
    result.errors.dedup();
    ensure!(!result.sandboxes.is_empty(), "no copy was made: {}", result.errors.join(". "));
    Ok(result)
}

pub async fn pause(client: &Client, arguments: SandboxArgument) -> anyhow::Result<Summary> {
    let call =
        Call::post(format!("sandboxes/{}/pause", id_in(&arguments.sandbox)?), &PauseOptions::default());
    Ok(client.call::<Sandbox>(&call.repeatable()).await?.into())
}

/// One that an earlier session has paused becomes this session's, or it would end with its first lease.
pub async fn resume(
    client: &Client,
    leases: &Leases,
    defaults: &Claim,
    arguments: ResumeArguments,
) -> anyhow::Result<Summary> {
    let mut options = ResumeOptions::default();
    options.memory = arguments.memory;
    let path = format!("sandboxes/{}", id_in(&arguments.sandbox)?);
    let before: Sandbox = client.call(&Call::get(&path)).await?;
    let sandbox: Sandbox = client.call(&Call::post(format!("{path}/resume"), &options)).await?;
    if before.status.state == SandboxState::Paused {
        leases.take_up(client, &sandbox, defaults);
    }
    Ok(sandbox.into())
}

pub async fn release(client: &Client, arguments: SandboxArgument) -> anyhow::Result<Summary> {
    let call = Call::delete(format!("sandboxes/{}", id_in(&arguments.sandbox)?));
    Ok(client.call::<Sandbox>(&call.repeatable()).await?.into())
}

pub async fn list(client: &Client) -> anyhow::Result<ListResult> {
    let first_page = |path: &str| Call::get(path).with("page_size", [MAX_LISTED]);
    let sandboxes: Page<Sandbox> = client.call(&first_page("sandboxes")).await?;
    let templates: Page<Template> = client.call(&first_page("templates")).await?;
    Ok(ListResult {
        truncated: sandboxes.next_page_token.is_some() || templates.next_page_token.is_some(),
        sandboxes: sandboxes.items.into_iter().map(Summary::from).collect(),
        templates: templates.items.into_iter().map(|template| template.name.to_string()).collect(),
    })
}

/// Until the sandbox or the session ends. A model may think for longer than a lease lasts.
async fn keep_renewing(client: Client, mut sandbox: Sandbox) -> anyhow::Result<()> {
    let look = Call::get(format!("sandboxes/{}", sandbox.id));
    let renewal = Call::post(format!("sandboxes/{}/renew", sandbox.id), &Renewal::default());
    while sandbox.status.state.is_live() {
        let left = time_left(&client, &sandbox).await.unwrap_or(Duration::from_secs(3));
        tokio::time::sleep((left / 3).clamp(SHORTEST_RENEWAL_DELAY, LONGEST_RENEWAL_DELAY)).await;
        sandbox = match client.call_through_outage(&renewal).await {
            // It waits, is paused, or has ended.
            Err(error) if has_code(&error, ErrorCode::Conflict) => client.call_through_outage(&look).await?,
            renewed => renewed?,
        };
    }
    Ok(())
}
