//! A sandbox, as E2B's replies show it.

use sandfleet_events::{Network, OnDeadline, Sandbox, SandboxState};
use serde_json::{Value, json};

use super::access::{Access, Issuer};

/// The SDKs turn features on by this number, and the guest has them all.
pub(super) const ENVD_VERSION: &str = "0.6.4";
/// The SDKs' default. Until a template has this name, it stands for a claim with none.
pub(super) const BASE_TEMPLATE: &str = "base";

pub(super) fn template_of(sandbox: &Sandbox) -> &str {
    sandbox.spec.template.as_ref().map_or(BASE_TEMPLATE, |template| template.as_str())
}

pub(super) fn cpu_count(sandbox: &Sandbox) -> u32 {
    sandbox.spec.cpu_millis.div_ceil(1000)
}

/// E2B has no word for a sandbox on its way back from a checkpoint.
pub(super) fn is_paused(sandbox: &Sandbox) -> bool {
    sandbox.status.state == SandboxState::Paused || sandbox.status.saved.is_some()
}

fn named(sandbox: &Sandbox) -> Value {
    json!({
        "sandboxID": sandbox.uid,
        "templateID": template_of(sandbox),
        "alias": template_of(sandbox),
        "clientID": "sandfleet",
        "envdVersion": ENVD_VERSION,
    })
}

fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

/// What an SDK needs in order to use it.
pub(super) fn handle(sandbox: &Sandbox, signer: &Issuer, domain: &str) -> Value {
    let more = json!({
        "domain": domain,
        "envdAccessToken": signer.token(Access::Envd, sandbox),
        "trafficAccessToken": signer.token(Access::Traffic, sandbox),
    });
    joined(named(sandbox), more)
}

pub(super) fn listed(sandbox: &Sandbox) -> Value {
    let is_paused = is_paused(sandbox);
    let deadline = sandbox.status.deadline;
    let more = json!({
        "state": if is_paused { "paused" } else { "running" },
        "startedAt": sandbox.created_at,
        "endAt": deadline.unwrap_or(sandbox.created_at),
        "expiresAt": deadline.filter(|_| is_paused),
        "pausedRetentionSeconds": null,
        "cpuCount": cpu_count(sandbox),
        "memoryMB": sandbox.spec.memory_mib,
        "diskSizeMB": sandbox.spec.pin.as_ref().map_or(0, |pin| pin.disk_mib),
        "metadata": sandbox.spec.labels,
        "volumeMounts": Vec::from_iter(sandbox.spec.volumes.iter().map(|it| json!({"name": it.name, "path": it.path}))),
    });
    joined(named(sandbox), more)
}

/// With no `signer`, the access token is left out.
pub(super) fn detail(sandbox: &Sandbox, signer: Option<&Issuer>, domain: &str) -> Value {
    let spec = &sandbox.spec;
    let on_timeout = if spec.on_deadline == OnDeadline::Pause { "pause" } else { "kill" };
    let mut more = json!({
        "domain": domain,
        "allowInternetAccess": spec.network == Network::Outbound,
        "network": {"allowPublicTraffic": spec.has_public_ports()},
        "lifecycle": {"onTimeout": on_timeout, "autoResume": spec.auto_resume},
    });
    if let Some(egress) = &spec.egress {
        more["network"]["allowOut"] = json!(egress.allowed());
        more["network"]["rules"] = super::network::shown_rules(egress);
        more["network"]["denyOut"] = json!(egress.denied());
    }
    if let Some(host) = spec.ingress.as_ref().and_then(|ingress| ingress.host.as_deref()) {
        more["network"]["maskRequestHost"] = host.into();
    }
    if let Some(signer) = signer {
        more["envdAccessToken"] = signer.token(Access::Envd, sandbox).into();
    }
    joined(listed(sandbox), more)
}
