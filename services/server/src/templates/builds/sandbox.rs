//! A sandbox that a build claims for one step, and the calls that it makes to its guest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::AUTHORIZATION;
use axum::http::{Method as Verb, Request, Response, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Full, Limited};
use sandfleet_events::{
    Ability, ApiError, Checkpoint, Claim, Digest, Image, JobId, KeySource, Network, SandboxId, SandboxKey,
    SnapshotJob, SnapshotPurpose, Template, TemplateKey, TemplateSettings, Wait, Worker, excerpt,
};
use sandfleet_guest_protocol::{
    ARCHIVE_PATH, DISK_PATH, Disk, Events, FileQuery, FilesystemMethod, Method, Output, ProcessEvent,
    Program, RpcCode, Start, handover, to_json,
};
use sandfleet_model::SandboxRecord;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::fault::Fault;
use super::run::{Run, labels_of};
use crate::data_plane::Guest;
use crate::templates::snapshots::OpenCapture;

/// The runner renews it. A build that nobody runs leaves its sandboxes for no longer.
pub(super) const LEASE: Duration = Duration::from_mins(2);
/// A wait for a sandbox is mentioned in the log after this long.
const QUIET_WAIT: Duration = Duration::from_secs(5);
/// What a step may use of a worker that has CPU to spare.
const SPARE_CPU_MILLIS: u32 = 8000;
const WORKERS_ASKED: u64 = 64;
/// For what the server reads of a guest into its memory.
const MAX_ANSWER_BYTES: usize = 8 << 20;

/// If it is dropped, it is released as the attempt ends.
pub(super) struct StepSandbox<'a> {
    pub run: &'a Run,
    pub record: Arc<SandboxRecord>,
    guest: Guest,
}

#[derive(Default)]
pub(super) struct Command {
    pub words: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Its output stays out of the log.
    pub is_quiet: bool,
}

impl Run {
    /// Whether a worker of the build's pool has this ability, or the pool has yet to get its first.
    pub fn pool_offers(&self, ability: Ability) -> bool {
        let pool = self.job.plan.pool.clone().unwrap_or_default();
        let page = self.api.view.list_workers(Some(&pool), Some(WORKERS_ASKED), None);
        let mut workers = page.map(|page| page.items).unwrap_or_default();
        workers.retain(|worker| !worker.status.lost && worker.status.instance.is_some());
        let offers = |worker: &Worker| ability.is_among(&worker.status.labels.overlaid_with(&worker.labels));
        workers.is_empty() || workers.iter().any(offers)
    }

    fn network(&self) -> Network {
        let plan = &self.job.plan;
        let is_outbound = || plan.egress.is_some() || self.pool_offers(Ability::Outbound);
        plan.network.unwrap_or_else(|| if is_outbound() { Network::Outbound } else { Network::None })
    }

    /// A template of `image` that is never saved, or not yet.
    pub fn template_of(&self, digest: Digest, image: &Image, settings: &TemplateSettings) -> Template {
        let name = self.build.templates().into_iter().next().unwrap_or_else(|| self.build.name.clone());
        let key = TemplateKey { name, tenant: (!self.build.shared).then(|| self.tenant().clone()) };
        let mut template =
            Template::new(key, digest, image, format!("build {}", self.build.id), crate::clock::now());
        template.settings = settings.clone();
        template.build = Some(self.build.id);
        template
    }

    /// It has the files of `image`, and over them those of `checkpoint`.
    pub async fn claim(
        &self,
        image: &Image,
        checkpoint: Option<Arc<Checkpoint>>,
        settings: &TemplateSettings,
    ) -> Result<StepSandbox<'_>, Fault> {
        let (api, plan) = (&self.api, &self.job.plan);
        let pin = self.template_of(self.store_image(image).await?, image, settings).pin();
        let id = format!("build-{}-{}-{}", self.build.id, self.attempt, self.taken().claims + 1);
        let key = SandboxKey { tenant: self.tenant().clone(), id: id.parse::<SandboxId>()? };
        let network = self.network();
        let limits = api.view.limits_of(self.tenant()).unwrap_or_default();
        let mut claim = Claim::default();
        claim.id = Some(key.id.clone());
        claim.cpu_millis = Some(settings.cpu_millis);
        let spare = settings.cpu_max_millis.unwrap_or(SPARE_CPU_MILLIS).max(settings.cpu_millis);
        claim.cpu_max_millis = Some(spare.min(limits.most_cpu_max(settings.cpu_millis)));
        claim.memory_mib = Some(settings.memory_mib);
        claim.ttl_seconds = Some(LEASE.as_secs());
        claim.labels = Some(labels_of(self.build.id));
        claim.pool.clone_from(&plan.pool);
        claim.network = Some(network);
        claim.egress = plan.egress.clone().filter(|_| network == Network::Outbound);
        let mut claim = claim.validate()?;
        claim.pin_to(pin);
        claim.checkpoint = checkpoint;

        {
            let mut taken = self.taken();
            taken.claims += 1;
            taken.sandboxes.push(key.clone());
        }
        let room = api.admit_claim(self.tenant(), &claim).await?;
        let receipt = api.fleet(&self.caller).await?.claim(key.tenant.clone(), claim).await?;
        drop(room);
        let is_done = |sandbox: &SandboxRecord| Wait::Running.is_met_by(sandbox.state());
        let mut said = None;
        let record = loop {
            let record = api.view.wait_for(&receipt, sleep(QUIET_WAIT), is_done).await?;
            if is_done(&record) {
                break record;
            }
            let why = record.show().status.message.unwrap_or_else(|| format!("it is {}", record.state()));
            if said.as_ref() != Some(&why) {
                self.log.say(&format!("Waiting for a sandbox: {why}"));
            }
            said = Some(why);
        };
        record.refusal_if_over().map_or(Ok(()), Err)?;
        Ok(StepSandbox { run: self, guest: api.data_plane.guest(Arc::clone(&record), None), record })
    }

    /// In the build's own name, since its token may be revoked by now.
    pub async fn release(&self, key: &SandboxKey) {
        let Ok(fleet) = self.api.fleet(&Default::default()).await else { return };
        if fleet.release(key.clone()).await.is_ok() {
            self.taken().sandboxes.retain(|other| other != key);
        }
    }
}

fn request(verb: Verb, uri: &str, user: Option<&str>, body: Body) -> Result<Request<Body>, Fault> {
    let mut request = Request::builder().method(verb).uri(uri);
    if let Some(user) = user {
        request =
            request.header(AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:"))));
    }
    request.body(body).map_err(|_| Fault::new("a path is too long"))
}

async fn read_body(answer: Response<Body>) -> Result<Bytes, Fault> {
    let body = Limited::new(answer.into_body(), MAX_ANSWER_BYTES).collect().await;
    body.map(|body| body.to_bytes())
        .map_err(|_| Fault::new("the sandbox's answer broke off, or is over 8 MiB"))
}

/// None if nothing is at the path that was asked for.
async fn if_found(answer: Response<Body>) -> Result<Option<Response<Body>>, Fault> {
    #[derive(Deserialize)]
    struct Refusal {
        message: String,
    }
    match answer.status() {
        status if status.is_success() => Ok(Some(answer)),
        StatusCode::NOT_FOUND => Ok(None),
        status => {
            let refusal = serde_json::from_slice::<Refusal>(&read_body(answer).await?);
            Err(Fault::new(
                refusal.map_or_else(|_| format!("its guest answered {status}"), |why| why.message),
            ))
        }
    }
}

impl StepSandbox<'_> {
    pub async fn release(self) {
        self.run.release(&self.record.key).await;
    }

    /// Its files, or with a key also its memory.
    pub async fn capture(&self, memory: Option<KeySource>) -> Result<OpenCapture, ApiError> {
        let (run, source) = (self.run, &self.record);
        let pin = source.spec().pin.as_ref().filter(|pin| memory.is_some() || !pin.is_on_host);
        let job = SnapshotJob {
            id: JobId::new(rand::random()),
            server: run.api.server.clone(),
            tenant: source.key.tenant.clone(),
            sandbox: source.key.id.clone(),
            uid: source.uid,
            base: pin.map(|pin| pin.image),
            checkpoint: None,
            memory,
            purpose: SnapshotPurpose::Build { build: run.build.id },
            asked_by: run.caller.token.clone(),
            is_admin: run.caller.is_admin,
        };
        Box::pin(run.api.capture_for_build(job)).await
    }

    /// Gives its exit code. If this is dropped, the command runs on.
    pub async fn exec(&self, command: &Command) -> Result<i32, Fault> {
        let process = Program {
            envs: command.env.clone(),
            cwd: command.workdir.clone(),
            ..Program::of(&command.words)
        };
        let start = Start { process, stdin: Some(false), ..Start::default() };
        let request =
            request(Verb::POST, &Method::Start.path(), command.user.as_deref(), start.encode().into())?;
        let mut messages = self.guest.open_stream(request).await?.into_messages();
        while let Some(message) = messages.try_next().await? {
            match Events::new(Full::new(message)).next().await {
                Ok(ProcessEvent::Data(output)) if !command.is_quiet => {
                    self.run.log.output(matches!(output, Output::Stderr(_)), output.bytes())?;
                }
                Ok(ProcessEvent::Data(_) | ProcessEvent::Start { .. } | ProcessEvent::Keepalive {}) => {}
                Ok(ProcessEvent::End(end)) => return Ok(end.exit_code),
                Err(error) => {
                    let unknown_user =
                        command.user.clone().filter(|_| error.code == RpcCode::Unauthenticated);
                    return Err(Fault {
                        unknown_user,
                        exit_code: error.exit_code(),
                        ..Fault::new(error.message)
                    });
                }
            }
        }
        Err(Fault::new("the command's output ended before its exit"))
    }

    /// For a command that has exited with an error. It says so if a limit is the likely cause.
    pub async fn explain_exit(&self, what: &str, exit_code: i32) -> Fault {
        let disk = self.get(DISK_PATH).await.ok().flatten();
        let disk = disk.and_then(|json| serde_json::from_slice::<Disk>(&json).ok());
        let advice = match disk {
            Some(Disk { used, total }) if total > 0 && used >= total / 10 * 9 => {
                format!(", and its disk is full, at {} MiB: write less, or raise disk_mib", used >> 20)
            }
            _ if exit_code == handover::KILLED => {
                format!(
                    ", as when its {} MiB of memory run out: raise memory_mib",
                    self.record.spec().memory_mib
                )
            }
            _ => String::new(),
        };
        Fault { exit_code: Some(exit_code), ..Fault::new(format!("{what} exited with {exit_code}{advice}")) }
    }

    pub async fn open(&self, uri: &str) -> Result<Option<Response<Body>>, Fault> {
        let request = request(Verb::GET, uri, None, Body::empty())?;
        if_found(self.guest.relay(request).await?).await
    }

    pub async fn get(&self, uri: &str) -> Result<Option<Bytes>, Fault> {
        let Some(answer) = self.open(uri).await? else { return Ok(None) };
        read_body(answer).await.map(Some)
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: FilesystemMethod,
        user: Option<&str>,
        path: &str,
    ) -> Result<Option<T>, Fault> {
        let body = to_json(&serde_json::json!({"path": path}));
        let request = request(Verb::POST, &method.path(), user, body.into())?;
        let Some(answer) = if_found(self.guest.relay(request).await?).await? else { return Ok(None) };
        let unreadable =
            |_| Fault::new(format!("the sandbox's answer about {} cannot be read", excerpt(path)));
        serde_json::from_slice(&read_body(answer).await?).map(Some).map_err(unreadable)
    }

    /// The folder is made if it is missing, also for an empty `tar`.
    pub async fn unpack(&self, query: &FileQuery, tar: Body) -> Result<(), Fault> {
        let request = request(Verb::PUT, &query.at(ARCHIVE_PATH), None, tar)?;
        let answer = if_found(self.guest.relay(request).await?).await?;
        answer.map(drop).ok_or_else(|| Fault::new("a file is where a folder is needed"))
    }
}
