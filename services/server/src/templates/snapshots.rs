//! Runs a snapshot's job, on any server: gets the sandbox's files from its agent, and stores them as a layer, or has
//! the agent store a `checkpoint`.

mod checkpoint;
mod for_build;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sandfleet_blobs::{SnapshotOffer, read_line, sign_for_agent};
use sandfleet_bus::internal::{Service, Tunnel, TunnelRequest, TunnelStream};
use sandfleet_events::{
    ApiError, Capture, Claim, Env, ErrorCode, Fields, Image, Layer, SandboxSpec, SnapshotJob,
    SnapshotPurpose, Template, TemplateKey, UploadJob,
};
use sandfleet_images::MAX_SNAPSHOT_DEPTH;
use sandfleet_model::SandboxRecord;
use tokio::io::{AsyncReadExt, BufReader};
use tokio_util::io::ReaderStream;
use tracing::Instrument;

use super::calls::{Call, Finished};
use super::manifests::{Manifest, missing};
use crate::data_plane::{NO_ANSWER, unreachable_sandbox, why_it_broke};
use crate::errors::try_again;
use crate::state::{Api, Freshness};

pub(super) use for_build::OpenCapture;

/// For the agent to wait its turn, and to copy and compress the files.
const CAPTURE_TIMEOUT: Duration = Duration::from_mins(30);
const CHUNK_BYTES: usize = 64 << 10;

pub(crate) struct Taken {
    pub template: Template,
    /// The refusal, if any, of each copy of a fork.
    pub refusals: Vec<Option<ApiError>>,
}

fn is_of_checkpoint(job: &SnapshotJob) -> bool {
    job.memory.is_some() || job.checkpoint.is_some()
}

fn snapshot_depth(image: &Image) -> usize {
    image.layers.iter().filter(|layer| layer.is_snapshot).count()
}

/// Once no more snapshots fit on `base`, the agent merges them all into the new `layer`.
fn with_layer(mut base: Image, layer: Layer) -> Image {
    if snapshot_depth(&base) >= MAX_SNAPSHOT_DEPTH {
        base.layers.retain(|layer| !layer.is_snapshot);
    }
    base.layers.push(layer);
    base
}

/// The template that a snapshot of `source` is.
fn describe(job: &SnapshotJob, source: &SandboxSpec, image: &Image) -> Result<Template, ApiError> {
    let name = match &job.purpose {
        SnapshotPurpose::Template { name } => name.clone(),
        SnapshotPurpose::Fork { .. } | SnapshotPurpose::Build { .. } => job.id.plain().into(),
    };
    let key = TemplateKey { name, tenant: Some(job.tenant.clone()) };
    let origin = format!("sandbox {}", job.sandbox);
    let mut template = Template::new(key, Manifest::of(image)?.digest, image, origin, crate::clock::now());
    template.snapshot_of = Some(job.sandbox.clone());
    template.settings.cpu_millis = source.cpu_millis;
    template.settings.cpu_max_millis = source.cpu_max_millis;
    template.settings.memory_mib = source.memory_mib;
    if let Some(pin) = &source.pin {
        template.settings.driver = pin.driver;
        template.settings.disk_mib = pin.disk_mib;
    }
    Ok(template)
}

impl Api {
    /// The job goes on if the caller hangs up.
    pub async fn take_snapshot(self: &Arc<Self>, job: SnapshotJob) -> Result<Taken, ApiError> {
        let api = Arc::clone(self);
        let taking = async move {
            let _running = api.blobs.run(job.id);
            api.ask_leader::<()>(&Call::StartSnapshot(job.clone())).await?;
            api.run_snapshot(&job, None).await
        };
        self.link()?.bulk.runtime.spawn(taking.in_current_span()).await.map_err(try_again)?
    }

    /// `earlier` is what the log has of an earlier server's work.
    pub(super) async fn run_snapshot(
        &self,
        job: &SnapshotJob,
        earlier: Option<Capture>,
    ) -> Result<Taken, ApiError> {
        let span = tracing::info_span!("snapshot", job = %job.id, sandbox = %job.sandbox);
        let outcome = Box::pin(self.capture_and_finish(job, earlier)).instrument(span).await;
        // For want of a leader, the job is left to the next one.
        if let Some(error) = outcome.as_ref().err().filter(|error| error.code != ErrorCode::NoLeader) {
            let failure =
                Call::FailSnapshot { job: job.id, server: job.server.clone(), error: error.clone() };
            let _ = self.ask_leader::<()>(&failure).await;
        }
        outcome
    }

    async fn capture_and_finish(
        &self,
        job: &SnapshotJob,
        earlier: Option<Capture>,
    ) -> Result<Taken, ApiError> {
        let claim = match job.purpose {
            SnapshotPurpose::Template { .. } | SnapshotPurpose::Build { .. } => None,
            SnapshotPurpose::Fork { ttl_seconds, .. } => {
                let source = self.source_of(job).await?;
                // A checkpoint has the values itself.
                let env = match is_of_checkpoint(job) {
                    true => source.spec().env.clone(),
                    false => self.env_of(&source).await?,
                };
                Some(Box::new(claim_like(source.spec(), env, ttl_seconds)))
            }
        };
        let base = self.base_of(job).await?;
        let capture = match earlier {
            Some(capture) if self.log_capture(job, &capture).await? => capture,
            _ if is_of_checkpoint(job) => self.capture_checkpoint(job, &base).await?,
            _ => self.capture_layer(job, &base).await?,
        };
        let image = capture.layer.into_iter().fold(base, with_layer);
        self.store_manifest(Manifest::of(&image)?, Some(&job.tenant)).await?;

        let template = capture.template;
        let finish = Call::FinishSnapshot { job: job.id, server: job.server.clone(), claim };
        if let Finished::Now(refusals) = self.ask_leader(&finish).await? {
            return Ok(Taken { template, refusals });
        }
        // The answer was lost with its leader, or the job was taken over. The view shows what has come of it.
        let unknown =
            ApiError::no_leader("the leader has taken the job over, so it may or may not take effect");
        let saved = self.read(Freshness::Fresh).await?.template_at(&template.key());
        let is_saved =
            saved.is_ok_and(|saved| saved.image == template.image && saved.checkpoint == template.checkpoint);
        match job.purpose {
            SnapshotPurpose::Fork { count, .. } => {
                Ok(Taken { template, refusals: vec![Some(unknown); count as usize] })
            }
            SnapshotPurpose::Template { .. } if is_saved => Ok(Taken { template, refusals: Vec::new() }),
            SnapshotPurpose::Template { .. } | SnapshotPurpose::Build { .. } => Err(unknown),
        }
    }

    async fn source_of(&self, job: &SnapshotJob) -> Result<Arc<SandboxRecord>, ApiError> {
        let key = job.source();
        let source = self.data_plane.once_started(&key).await?;
        if source.uid != job.uid {
            return Err(ApiError::not_found(format!("sandbox {key} has ended, and another has its id")));
        }
        Ok(source)
    }

    /// The image that the sandbox's files lie over.
    async fn base_of(&self, job: &SnapshotJob) -> Result<Image, ApiError> {
        let Some(base) = job.base else {
            let mut image = Image::default();
            image.is_on_host = true;
            return Ok(image);
        };
        let image = self.image(base).await?;
        let layers: Vec<_> = image.layers.iter().map(|layer| layer.digest).collect();
        let seals = self.seals_of(layers.clone()).await?;
        match layers.into_iter().find(|&layer| seals.iter().all(|seal| seal.upload.digest != layer)) {
            Some(lost) => Err(ApiError::conflict(missing(lost).message)),
            None => Ok(image),
        }
    }

    /// The log has only the names, once a sandbox has started.
    async fn env_of(&self, sandbox: &SandboxRecord) -> Result<Env, ApiError> {
        let names = sandbox.spec().env.expose().keys();
        if names.len() == 0 {
            return Ok(Env::default());
        }
        let request = TunnelRequest::new(sandbox.uid, Service::Env);
        let values = self.data_plane.ask_agent::<BTreeMap<String, String>>(sandbox, request).await?;
        let env = values.and_then(|mut values| {
            names
                .map(|name| values.remove_entry(name))
                .collect::<Option<_>>()
                .ok_or_else(|| NO_ANSWER.to_owned())
        });
        match env {
            Ok(env) => Ok(env),
            Err(why) => Err(self.data_plane.explain(&sandbox.receipt(false), &why).await),
        }
    }

    /// Says whether what was captured is stored. If so, it stays.
    async fn log_capture(&self, job: &SnapshotJob, capture: &Capture) -> Result<bool, ApiError> {
        let call = Call::CaptureSnapshot {
            job: job.id,
            server: job.server.clone(),
            capture: Box::new(capture.clone()),
        };
        self.ask_leader::<()>(&call).await?;
        let Some(layer) = capture.layer else { return Ok(true) };
        Ok(self.size_if_stored(self.seal_of(layer.digest).await?).await? == Some(layer.bytes))
    }

    /// Has the agent pack the sandbox's files, and stores them unless the region has the same.
    async fn capture_layer(&self, job: &SnapshotJob, base: &Image) -> Result<Capture, ApiError> {
        let source = self.source_of(job).await?;
        let spec = source.spec();
        let disk_mib = spec.pin.as_ref().filter(|pin| !pin.is_on_host).map(|pin| pin.disk_mib);
        let most_bytes = u64::from(disk_mib.or(spec.memory_max_mib).unwrap_or(spec.memory_mib)) << 20;
        let offers_urls = self.bucket_for_uploads().is_some();
        let service = match snapshot_depth(base) {
            ..MAX_SNAPSHOT_DEPTH => Service::Snapshot { most_bytes, offers_urls },
            depth => Service::MergedSnapshot { most_bytes: most_bytes * (depth as u64 + 1), offers_urls },
        };
        let Tunnel { stream, outcome } =
            self.data_plane.open_tunnel(&source, TunnelRequest::new(source.uid, service)).await?;
        let mut agent = BufReader::new(stream);
        let SnapshotOffer { mut layer, wants_urls } =
            match read_line::<Result<SnapshotOffer, String>>(&mut agent, CAPTURE_TIMEOUT).await {
                Some(Ok(offer)) => offer,
                Some(Err(why)) => {
                    let message = format!("the files of sandbox {} cannot be copied: {why:.512}", source.key);
                    return Err(ApiError::conflict(message));
                }
                None => {
                    return Err(self
                        .data_plane
                        .explain(&source.receipt(false), &why_it_broke(outcome).await)
                        .await);
                }
            };
        layer.is_snapshot = true;
        let template = describe(job, spec, &with_layer(base.clone(), layer))?;
        let capture = Capture { layer: Some(layer), template };
        if !self.log_capture(job, &capture).await? {
            let upload = self.upload_job(layer.digest, layer.bytes, Some(&job.tenant));
            let stored = match wants_urls {
                true => self.upload_by_urls(upload, agent).await,
                false => {
                    self.upload(upload, ReaderStream::with_capacity(agent.take(layer.bytes), CHUNK_BYTES))
                        .await
                }
            };
            stored.map_err(|error| match error.code {
                ErrorCode::Invalid => unreachable_sandbox(&source.key, &error.message),
                _ => error,
            })?;
        }
        Ok(capture)
    }

    /// No agent's word is taken for a digest, so the server reads back what the agent has stored.
    async fn upload_by_urls(
        &self,
        job: UploadJob,
        mut agent: BufReader<TunnelStream>,
    ) -> Result<(), ApiError> {
        let upload = self.begin_upload(job).await?;
        let storing = async {
            let store = self.blobs.stores()?.s3_of(&upload.seal)?;
            let store =
                store.ok_or_else(|| ApiError::invalid("its agent wants URLs, and was offered none"))?;
            sign_for_agent(&mut agent, &store, &upload.seal).await?;
            drop(agent);
            self.verify(&upload.seal).await
        };
        let outcome = storing.await;
        self.end_upload(upload, outcome).await
    }
}

/// The claim of a fork's copy, but for its id and its pin.
pub(crate) fn claim_like(spec: &SandboxSpec, env: Env, ttl_seconds: Option<u64>) -> Claim {
    // Every field is named, so that a new one cannot be forgotten here.
    let Fields::<SandboxSpec> {
        template,
        image,
        pin: _,
        cpu_millis,
        cpu_max_millis,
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
        process,
        network,
        egress,
        ingress,
        on_deadline,
        auto_resume,
        idle_pause_seconds,
        movable,
        pause_memory,
        volumes,
    } = spec.clone().into();
    let mut claim = Claim::default();
    claim.template = template;
    claim.image = image;
    claim.env = Some(env);
    claim.command = Some(command);
    claim.process = process.map(|process| *process);
    claim.cpu_millis = Some(cpu_millis);
    claim.cpu_max_millis = cpu_max_millis;
    claim.memory_mib = Some(memory_mib);
    claim.memory_max_mib = memory_max_mib;
    claim.ttl_seconds = ttl_seconds.or(own_ttl);
    claim.priority = Some(priority);
    claim.class = Some(class);
    claim.pool = Some(pool);
    claim.selector = Some(selector);
    claim.labels = Some(labels);
    claim.network = Some(network);
    claim.egress = egress.map(|egress| *egress);
    claim.ingress = ingress.map(|ingress| *ingress);
    claim.on_deadline = Some(on_deadline);
    claim.auto_resume = Some(auto_resume);
    claim.idle_pause_seconds = idle_pause_seconds;
    claim.movable = Some(movable);
    claim.volumes = Some(volumes.into_iter().map(Into::into).collect());
    claim.pause_memory = Some(pause_memory);
    claim
}
