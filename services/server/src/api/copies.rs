//! Snapshots and forks: copies of a sandbox's files.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use sandfleet_actors::Fleet;
use sandfleet_bus::internal::{DEFAULT_CLAIM_TIMEOUT, Service, Tunnel, TunnelRequest};
use sandfleet_events::{
    ApiError, Claim, Encoding, Env, ErrorCode, Fields, Fork, Image, Layer, Pin, Sandbox, SandboxId,
    SandboxKey, SandboxSpec, Template, TemplateId, TemplateKey, TemplateSettings, Uid, Wait,
};
use sandfleet_images::MAX_SNAPSHOT_DEPTH;
use sandfleet_model::{Caller, Control, Receipt, SandboxRecord};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::{sleep, timeout};
use tokio_util::io::ReaderStream;

use super::sandboxes::patience;
use super::tunnels::{NO_ANSWER, unreachable_sandbox, why_it_broke};
use super::{Api, Freshness};
use crate::templates::{Hold, Incoming};

/// For the agent to wait its turn, and to copy and compress the files.
const CAPTURE_PATIENCE: Duration = Duration::from_mins(30);
const MAX_PREFACE_BYTES: u64 = 4096;
const CHUNK_BYTES: usize = 64 << 10;

/// A sandbox's files, stored. They are kept for as long as this is.
struct Captured {
    template: Template,
    _holds: Vec<Hold>,
}

impl Api {
    /// It replaces the tenant's template of that name.
    pub async fn snapshot(
        &self,
        caller: &Caller,
        key: &SandboxKey,
        name: Option<TemplateId>,
    ) -> Result<Template, ApiError> {
        let (fleet, sandbox) = (self.fleet(caller).await?, self.once_started(key).await?);
        let captured = self.capture(&sandbox, name).await?;
        let _alone = self.blobs.editing.lock().await;
        fleet.control(Control::SaveTemplate(captured.template.clone())).await?;
        Ok(captured.template)
    }

    /// The copies pin the files themselves, so there is no template to clear away.
    pub async fn fork(
        &self,
        caller: &Caller,
        key: &SandboxKey,
        fork: Fork,
        timeout: Option<Duration>,
    ) -> Result<Vec<Result<Sandbox, ApiError>>, ApiError> {
        let patience = patience(timeout, DEFAULT_CLAIM_TIMEOUT)?;
        let name =
            |number| fork.id.as_ref().map(|id| format!("{id}-{number}").parse::<SandboxId>()).transpose();
        let ids = (1..=fork.checked_count()?).map(name).collect::<Result<Vec<_>, _>>();
        let ids = ids.map_err(|error| ApiError::invalid(format!("id: with a copy's number, {error}")))?;
        let (fleet, source) = (self.fleet(caller).await?, self.read(Freshness::Fresh).await?.sandbox(key)?);
        let earlier = |id: &Option<SandboxId>| {
            let copy = self.view.sandbox(&SandboxKey { tenant: key.tenant.clone(), id: id.clone()? }).ok()?;
            Some(copy).filter(|copy| copy.holds_its_id())
        };
        let mut fresh = None;
        if ids.iter().any(|id| earlier(id).is_none()) {
            let source = self.once_started(key).await?;
            let claim = claim_like(source.spec(), self.env_of(&source).await?, fork.ttl_seconds);
            fresh = Some((claim, self.capture(&source, None).await?));
        }
        let copy = async |id: Option<SandboxId>| match (earlier(&id), &fresh) {
            (None, Some((claim, captured))) => {
                let mut claim = claim.clone();
                claim.id = id;
                self.claim_copy(&fleet, key, claim, captured.template.pin(), patience).await
            }
            (Some(copy), _) if could_be_copy(&copy, &source) => {
                self.once_running(&copy.receipt(false), patience).await
            }
            _ => Err(ApiError::new(
                ErrorCode::AlreadyExists,
                "id: names a sandbox that is no copy: use another",
            )),
        };
        Ok(join_all(ids.into_iter().map(copy)).await)
    }

    async fn claim_copy(
        &self,
        fleet: &Fleet,
        of: &SandboxKey,
        claim: Claim,
        pin: Pin,
        patience: Duration,
    ) -> Result<Sandbox, ApiError> {
        let mut claim = claim.validate()?;
        claim.pin_to(pin);
        let room = self.admit_claim(&of.tenant, &claim).await?;
        let receipt = fleet.claim(of.tenant.clone(), claim).await?;
        drop(room);
        self.once_running(&receipt, patience).await
    }

    /// Or as it stands after `patience`.
    async fn once_running(&self, copy: &Receipt, patience: Duration) -> Result<Sandbox, ApiError> {
        let is_done = |copy: &SandboxRecord| Wait::Running.is_met_by(copy.state());
        Ok(self.view.wait_for(copy, sleep(patience), is_done).await?.show())
    }

    /// The log has only the names, once a sandbox has started.
    async fn env_of(&self, sandbox: &SandboxRecord) -> Result<Env, ApiError> {
        let names = sandbox.spec().env.expose().keys();
        if names.len() == 0 {
            return Ok(Env::default());
        }
        let values = self
            .ask_agent::<BTreeMap<String, String>>(
                sandbox,
                TunnelRequest::new(sandbox.uid.plain(), Service::Env),
            )
            .await?;
        let env = values.and_then(|mut values| {
            names
                .map(|name| values.remove_entry(name))
                .collect::<Option<_>>()
                .ok_or_else(|| NO_ANSWER.to_owned())
        });
        match env {
            Ok(env) => Ok(env),
            Err(why) => Err(self.explain(&sandbox.receipt(false), &why).await),
        }
    }

    async fn capture(&self, sandbox: &SandboxRecord, name: Option<TemplateId>) -> Result<Captured, ApiError> {
        let (key, spec, mut settings) = (&sandbox.key, sandbox.spec(), TemplateSettings::default());
        (settings.cpu_millis, settings.memory_mib) = (spec.cpu_millis, spec.memory_mib);
        if let Some(pin) = &spec.pin {
            (settings.driver, settings.disk_mib) = (pin.driver, pin.disk_mib);
        }
        let (mut image, most_mib) = match spec.pin.as_ref().filter(|pin| !pin.is_on_host) {
            Some(pin) => (self.image(pin.image).await?, pin.disk_mib),
            None => {
                let mut image = Image::default();
                image.is_on_host = true;
                (image, spec.memory_max_mib.unwrap_or(spec.memory_mib))
            }
        };
        if image.layers.iter().filter(|layer| layer.is_snapshot).count() >= MAX_SNAPSHOT_DEPTH {
            return Err(ApiError::conflict(format!(
                "sandbox {key} lies on {MAX_SNAPSHOT_DEPTH} snapshots and forks, which is the most: \
                 copy its files to a sandbox of the first template"
            )));
        }
        let (layer, _hold) = self.store_layer(sandbox, u64::from(most_mib) << 20).await?;
        image.layers.push(layer);
        let holds = self.store_image(&image, Some(&key.tenant)).await?;
        let name = name.unwrap_or_else(|| Uid(rand::random()).into());
        let (name, source) =
            (TemplateKey { name, tenant: Some(key.tenant.clone()) }, format!("sandbox {}", key.id));
        let mut template = Template::new(name, holds[0].digest, &image, source, crate::clock::now());
        (template.snapshot_of, template.settings) = (Some(key.id.clone()), settings);
        Ok(Captured { template, _holds: holds })
    }

    async fn store_layer(&self, sandbox: &SandboxRecord, most_bytes: u64) -> Result<(Layer, Hold), ApiError> {
        let Tunnel { stream, outcome } = self
            .open_tunnel(sandbox, TunnelRequest::new(sandbox.uid.plain(), Service::Snapshot { most_bytes }))
            .await?;
        let (mut stream, mut preface) = (BufReader::new(stream), Vec::new());
        let mut start = (&mut stream).take(MAX_PREFACE_BYTES);
        let _ = timeout(CAPTURE_PATIENCE, start.read_until(b'\n', &mut preface)).await;
        let mut layer = match Encoding::Json.decode::<Result<Layer, String>>(&preface) {
            Ok(Ok(layer)) => layer,
            Ok(Err(why)) => {
                return Err(ApiError::conflict(format!(
                    "the files of sandbox {} cannot be copied: {why}",
                    sandbox.key
                )));
            }
            Err(_) => return Err(self.explain(&sandbox.receipt(false), &why_it_broke(outcome).await).await),
        };
        layer.is_snapshot = true;
        let hold = self.blobs.hold(layer.digest).await;
        if self.blob_size(&hold).await?.is_none() {
            let body = ReaderStream::with_capacity(stream.take(layer.bytes), CHUNK_BYTES);
            let incoming = Incoming { bytes: layer.bytes, tenant: Some(&sandbox.key.tenant), body };
            self.store_blob(&hold, incoming).await.map_err(|error| match error.code {
                ErrorCode::Invalid => unreachable_sandbox(&sandbox.key, &error.message),
                _ => error,
            })?;
        }
        Ok((layer, hold))
    }
}

fn claim_like(spec: &SandboxSpec, env: Env, ttl_seconds: Option<u64>) -> Claim {
    // Every field is named, so that a new one cannot be forgotten here.
    let Fields::<SandboxSpec> {
        template,
        pin: _,
        cpu_millis,
        memory_mib,
        memory_max_mib,
        ttl_seconds: own_ttl,
        shutdown_time: _,
        priority,
        class,
        pool,
        selector,
        labels,
        env: _,
        command,
        network,
        egress,
        on_deadline,
        auto_resume,
    } = spec.clone().into();
    let mut claim = Claim::default();
    (claim.template, claim.env, claim.command) = (template, Some(env), Some(command));
    (claim.cpu_millis, claim.memory_mib) = (Some(cpu_millis), Some(memory_mib));
    (claim.memory_max_mib, claim.ttl_seconds) = (memory_max_mib, ttl_seconds.or(own_ttl));
    (claim.priority, claim.class, claim.pool) = (Some(priority), Some(class), Some(pool));
    (claim.selector, claim.labels) = (Some(selector), Some(labels));
    (claim.network, claim.egress) = (Some(network), egress.map(|egress| *egress));
    (claim.on_deadline, claim.auto_resume) = (Some(on_deadline), Some(auto_resume));
    claim
}

fn could_be_copy(copy: &SandboxRecord, source: &SandboxRecord) -> bool {
    let claim = |sandbox: &SandboxRecord| claim_like(sandbox.spec(), sandbox.spec().env.clone(), Some(0));
    let pins = [copy, source].map(|sandbox| &sandbox.spec().pin);
    pins[0].is_some() && pins[0] != pins[1] && claim(copy) == claim(source)
}
