//! Claims a sandbox from command-line options, and says why it waits.

use std::time::Duration;

use anyhow::Context;
use clap::Args;
use sandfleet_events::{
    Claim, Class, Labels, Network, OnDeadline, PoolId, RegionId, RequestId, Sandbox, SandboxId, SandboxState,
    TemplateId, Timestamp, Uid, Wait,
};

use crate::arguments::{seconds, word};
use crate::client::{Call, Client};
use crate::output;

/// A claim that takes longer than this is reported as waiting.
const FIRST_ANSWER_TIMEOUT: &str = "700ms";
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct ClaimOptions {
    /// The sandbox's id [default: generated]
    #[arg(long)]
    pub id: Option<SandboxId>,
    /// What its files start from [default: the worker's own /usr]
    #[arg(long, short, value_name = "NAME")]
    template: Option<TemplateId>,
    /// In place of --template, an image that the fleet pulls from a registry, with this machine's Docker login
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    image: Option<String>,
    /// [default: none]
    #[arg(long, value_parser = word::<Network>())]
    network: Option<Network>,
    #[command(flatten)]
    egress: crate::egress::EgressOptions,
    /// Let anyone who knows its uid use its ports, at PORT-UID.DOMAIN. `sandbox link` opens one port for a while
    #[arg(long)]
    public_ports: bool,
    /// The Host of the requests that its ports get, in which ${PORT} stands for the port
    #[arg(long, value_name = "HOST")]
    port_host: Option<String>,
    /// Mount a volume, such as data:/data. With :ro after the path it is read-only
    #[arg(long, value_name = "NAME:PATH[:ro]", value_parser = crate::volume::mount)]
    volume: Vec<sandfleet_events::VolumeMount>,
    /// What happens when its lease runs out [default: end]
    #[arg(long, value_parser = word::<OnDeadline>())]
    on_deadline: Option<OnDeadline>,
    /// With --on-deadline pause: a command, a file or a port resumes it
    #[arg(long)]
    auto_resume: bool,
    /// With --on-deadline pause and false: that pause saves only its files [default: true]
    #[arg(long, value_name = "BOOL")]
    pause_memory: Option<bool>,
    /// Pause it after this long with no use, such as 30s. A command, a file or a port resumes it
    #[arg(long, value_parser = seconds, value_name = "DURATION")]
    idle_pause: Option<u64>,
    /// With false it never moves while it runs, so a drain's deadline ends it [default: true]
    #[arg(long, value_name = "BOOL")]
    movable: Option<bool>,
    /// Where its commands start [default: the image's]
    #[arg(long, value_name = "PATH")]
    workdir: Option<String>,
    /// Whom its commands run as: a name or a number, and perhaps :GROUP [default: the image's]
    #[arg(long, value_name = "USER")]
    run_as: Option<String>,
    /// How long it may live, such as 10m
    #[arg(long, value_parser = seconds, value_name = "DURATION")]
    pub ttl: Option<u64>,
    /// When it must end, in RFC 3339. It beats --ttl
    #[arg(long, value_name = "TIME")]
    pub shutdown_time: Option<Timestamp>,
    /// Thousandths of a CPU [default: the template's, or 500]
    #[arg(long, value_name = "N")]
    cpu_millis: Option<u32>,
    /// What it may use while its worker has CPU to spare [default: the template's, or --cpu-millis]
    #[arg(long, value_name = "N")]
    cpu_max_millis: Option<u32>,
    /// Memory, and without an image its files too [default: the template's, or 512]
    #[arg(long, value_name = "N")]
    memory_mib: Option<u32>,
    /// The memory limit, where the scheduler oversubscribes memory
    #[arg(long, value_name = "N")]
    memory_max_mib: Option<u32>,
    /// Says which of the scheduler's preemption settings applies [default: service]
    #[arg(long, value_parser = word::<Class>())]
    class: Option<Class>,
    /// 1 to 100. Higher claims leave the queue first [default: 50]
    #[arg(long, value_name = "N")]
    priority: Option<u32>,
    /// [default: default]
    #[arg(long)]
    pool: Option<PoolId>,
    /// Regions in order of preference. The first that has room takes it
    #[arg(long, value_delimiter = ',', value_name = "REGION,…")]
    regions: Option<Vec<RegionId>>,
    /// Names the claim in the logs of server and agent [default: the sandbox's uid]
    #[arg(long, value_name = "TEXT")]
    request_id: Option<RequestId>,
    /// Only a worker with this label
    #[arg(long, value_name = "KEY=VALUE")]
    selector: Vec<String>,
    /// A label for the sandbox
    #[arg(long, short, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// A variable for its commands. With only NAME, the value is taken from here, which suits secrets
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
}

impl ClaimOptions {
    pub fn into_claim(self) -> anyhow::Result<Claim> {
        let variable = |text: &String| match text.split_once('=') {
            Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
            None => std::env::var(text)
                .ok()
                .map(|value| (text.clone(), value))
                .with_context(|| format!("--env {text}: it is not set here: export it, or write NAME=VALUE")),
        };
        let mut claim = Claim::default();
        claim.env = Some(self.env.iter().map(variable).collect::<Result<_, _>>()?);
        claim.selector = Some(Labels::from_pairs(&self.selector).context("--selector")?);
        claim.labels = Some(Labels::from_pairs(&self.label).context("--label")?);
        claim.id = self.id;
        claim.pool = self.pool;
        claim.priority = self.priority;
        claim.ttl_seconds = self.ttl;
        claim.shutdown_time = self.shutdown_time;
        claim.cpu_millis = self.cpu_millis;
        claim.cpu_max_millis = self.cpu_max_millis;
        claim.memory_mib = self.memory_mib;
        claim.memory_max_mib = self.memory_max_mib;
        claim.class = self.class;
        claim.regions = self.regions;
        claim.request_id = self.request_id;
        claim.template = self.template;
        if let Some(image) = &self.image {
            claim.image_login =
                image.parse::<sandfleet_images::Reference>().context("--image")?.docker_login()?;
        }
        claim.image = self.image;
        claim.network = self.network;
        claim.egress = Some(self.egress.into_egress()?);
        // An older server knows no such field.
        claim.ingress = (self.public_ports || self.port_host.is_some())
            .then(|| sandfleet_events::Ingress::new(self.public_ports, self.port_host));
        claim.on_deadline = self.on_deadline;
        claim.auto_resume = self.auto_resume.then_some(true);
        claim.idle_pause_seconds = self.idle_pause.map(|seconds| seconds.try_into().unwrap_or(u32::MAX));
        claim.pause_memory = self.pause_memory;
        claim.movable = self.movable;
        let mut process = sandfleet_events::Process::default();
        process.workdir = self.workdir;
        process.user = self.run_as;
        claim.process = Some(process).filter(|process| *process != Default::default());
        claim.volumes = Some(self.volume).filter(|mounts| !mounts.is_empty());
        Ok(claim)
    }
}

/// Returns once the claim is committed, and soon. The client is for the region that took it.
pub async fn submit(client: &Client, claim: &Claim, wait: Wait) -> anyhow::Result<(Client, Sandbox)> {
    let mut claim = claim.clone();
    // An id makes it safe to repeat, but keeps it from skipping a region that cannot be reached.
    if claim.regions.is_none() {
        claim.id.get_or_insert_with(|| Uid(rand::random()).into());
    }
    let call = Call::post("sandboxes", &claim).with("wait", [wait]).with("timeout", [FIRST_ANSWER_TIMEOUT]);
    let call = if claim.id.is_some() { call.repeatable() } else { call };
    let mut said = String::new();
    let sandbox: Sandbox = loop {
        match client.call(&call).await {
            Err(error) if crate::client::has_code(&error, sandfleet_events::ErrorCode::Pulling) => {
                let message = error.to_string();
                let progress = message.split(". That goes on").next().unwrap_or_default();
                if said != progress {
                    output::note(progress);
                    progress.clone_into(&mut said);
                }
            }
            answer => break answer?,
        }
    };
    Ok((
        sandbox.region.as_ref().map_or_else(|| client.clone(), |region| client.in_region(Some(region))),
        sandbox,
    ))
}

/// The server bounds the wait: a claim ends after `max_wait`, and a start with its lease.
pub async fn wait_until(client: &Client, mut sandbox: Sandbox, wait: Wait) -> anyhow::Result<Sandbox> {
    let mut said = String::new();
    while !wait.is_met_by(sandbox.status.state) {
        let why = match sandbox.status.state {
            SandboxState::Pending => format!("waits: {}", output::or_empty(sandbox.status.message.as_ref())),
            _ => format!("is starting on worker {}", output::or_empty(sandbox.status.worker.as_ref())),
        };
        if why != said {
            output::note(format_args!("sandbox {} {why}", sandbox.id));
            said = why;
        }
        let mut latest: Sandbox =
            client.poll(&Call::get(format!("sandboxes/{}", sandbox.id)), POLL_INTERVAL).await?;
        latest.region = sandbox.region;
        sandbox = latest;
    }
    Ok(sandbox)
}
