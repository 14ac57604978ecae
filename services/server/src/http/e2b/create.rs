//! Creating a sandbox, which is a claim.

use axum::body::Body;
use axum::http::{Method, StatusCode};
use sandfleet_events::{ApiError, Claim, Env, Labels, OnDeadline, PoolId, TemplateId};
use sandfleet_model::SandboxRecord;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::call::Call;
use super::failure::{Outcome, refuse_if};
use super::lifecycle::RETENTION_ADVICE;
use super::network::NetworkConfig;
use super::shapes::{self, BASE_TEMPLATE};
use super::starting::{BRIEFLY, start_all};
use super::timeouts::ttl_of;
use crate::http::answer::json;
use crate::http::request::read_json;
use crate::state::Freshness;

/// How often one `Idempotency-Key` may find no room, before those claims are forgotten.
const MAX_ATTEMPTS: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template_id: Option<TemplateId>,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    metadata: Option<Labels>,
    env_vars: Option<Env>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkConfig>,
    paused_retention_seconds: Option<u64>,
    iam: Option<IgnoredAny>,
    volume_mounts: Option<Vec<super::volumes::Mount>>,
    /// Every sandbox has a token, which the SDKs use whatever they have asked for.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The SDK itself starts the template's `mcp-gateway`, and says so if there is none.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Switch {
    enabled: bool,
}

impl NewSandbox {
    async fn into_claim(self, call: &Call) -> Result<Claim, ApiError> {
        refuse_if(self.paused_retention_seconds.is_some(), "pausedRetentionSeconds", RETENTION_ADVICE)?;
        refuse_if(self.iam.is_some(), "iam", "pass credentials in envVars")?;

        let api = call.api();
        let view = api.read(if api.is_leader() { Freshness::Stale } else { Freshness::Fresh }).await?;
        let mut claim = Claim::default();
        let template = self.template_id.map_or_else(|| BASE_TEMPLATE.parse(), Ok)?;
        claim.template = match view.template(&call.tenant, &template) {
            Err(_) if template.as_str() == BASE_TEMPLATE => None,
            _ => Some(template),
        };
        claim.ttl_seconds = Some(ttl_of(call, &PoolId::default(), self.timeout)?);
        claim.cpu_millis = self.cpu_count.map(|count| count.saturating_mul(1000));
        claim.cpu_max_millis = super::bursting::whole_cpus(view, &call.tenant, &claim);
        claim.memory_mib = self.memory_mb;
        claim.labels = self.metadata;
        claim.env = self.env_vars;
        claim.volumes = super::volumes::for_claim(self.volume_mounts);
        claim.on_deadline = self.auto_pause.then_some(OnDeadline::Pause);
        claim.pause_memory = self.auto_pause_memory.filter(|_| self.auto_pause);
        claim.auto_resume = self.auto_resume.map(|switch| switch.enabled);

        let mut network = self.network.unwrap_or_default();
        let is_public = network.allow_public_traffic.unwrap_or(call.adapter().public_traffic);
        let host = network.mask_request_host.take().filter(|host| !host.is_empty());
        // A leader of an earlier release knows no such field.
        claim.ingress =
            (is_public || host.is_some()).then(|| sandfleet_events::Ingress::new(is_public, host));
        network.allow_internet_access = self.allow_internet_access.or(network.allow_internet_access);
        let (network, egress) = network.for_claim(view, call)?;
        claim.network = Some(network);
        claim.egress = egress;
        Ok(claim)
    }
}

pub(super) async fn create(call: Call, body: Body) -> Outcome {
    call.may(Method::POST, "sandboxes")?;
    let mut claim = read_json::<NewSandbox>(body).await?.into_claim(&call).await?;
    if let Some(name) = call.repeatable_name("create") {
        claim.id = Some(next_attempt(&call, &name).await?.parse()?);
    }
    let signer = call.signer().await?;
    let caller = call.clone();
    let claiming = async move {
        let claimed = caller.native(Method::POST, &format!("sandboxes?{BRIEFLY}"), &claim).await?;
        Ok(vec![Ok(claimed)])
    };
    let sandbox = start_all(&call, claiming).await?.pop().expect("there is an outcome for each claim")?;
    Ok(json(StatusCode::CREATED, &shapes::handle(&sandbox, &signer, &call.domain)))
}

fn was_placed(sandbox: &SandboxRecord) -> bool {
    sandbox.worker().is_some() || sandbox.has_left_a_worker()
}

/// A claim that was given up still holds its id, so the same key then goes on to the next.
async fn next_attempt(call: &Call, name: &str) -> Result<String, ApiError> {
    for id in (1..=MAX_ATTEMPTS).map(|attempt| format!("{name}-{attempt}")) {
        match call.find(&id).await? {
            Some(earlier) if earlier.ending().is_some() && !was_placed(&earlier) => {}
            Some(earlier) if earlier.ending().is_some() => break,
            _ => return Ok(id),
        }
    }
    Err(ApiError::conflict("Idempotency-Key: the sandbox that was made with it has ended: use a new key"))
}
