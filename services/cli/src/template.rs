//! `sandfleet template`. It reads an image itself, so that no server fetches a URL or holds a registry's login.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use clap::{Args, Subcommand};
use futures::StreamExt;
use http_body_util::StreamBody;
use hyper::Method;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use sandfleet_bus::internal::crypto_provider;
use sandfleet_events::{
    ApiError, Driver, ErrorCode, Layer, PoolId, StoredBlob, Template, TemplateChanges, TemplateId,
    TemplateSettings,
};
use sandfleet_images::{Platform, Source};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::arguments::Global;
use crate::client::{Call, Client, accepted, is_passing};
use crate::everywhere;
use crate::output::{self, Shown};

const CHUNK_BYTES: usize = 256 << 10;
const ATTEMPTS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Add a template from an image, or give one a new image. Without --tenant, every tenant may use it
    #[command(after_help = "Example: sandfleet template add python --image python:3.12-slim --warm 4")]
    Add {
        name: TemplateId,
        /// A registry's reference, an archive of OCI or `docker save`, an OCI layout, or a root folder
        #[arg(long, value_name = "REF")]
        image: String,
        /// That of the workers
        #[arg(long, default_value_t)]
        platform: Platform,
        /// Also upload the layers that the region has, to mend a damaged one
        #[arg(long)]
        upload_all: bool,
        #[command(flatten)]
        settings: Settings,
    },
    /// List templates and snapshots
    #[command(visible_alias = "ls")]
    List,
    /// Show a template
    Get { name: TemplateId },
    /// Change some of a template's settings
    #[command(arg_required_else_help = true, after_help = "Example: sandfleet template set python --warm 8")]
    Set {
        name: TemplateId,
        #[command(flatten)]
        settings: Settings,
    },
    /// Delete a template. Its sandboxes run on
    #[command(visible_alias = "rm")]
    Delete { name: TemplateId },
}

/// What is left out keeps its value, or in a new template has its default.
#[derive(Args)]
pub struct Settings {
    /// runc or runsc, or `any` for a worker's first that runs images [default: any]
    #[arg(long, value_parser = driver)]
    driver: Option<Value>,
    /// How many sandboxes to keep started, for claims to take [default: 0]
    #[arg(long, value_name = "COUNT")]
    warm: Option<u32>,
    /// Where to keep them [default: default]
    #[arg(long)]
    pool: Option<PoolId>,
    /// For warm sandboxes, and claims that name no size [default: 500]
    #[arg(long, value_name = "N")]
    cpu_millis: Option<u32>,
    /// Likewise [default: 512]
    #[arg(long, value_name = "N")]
    memory_mib: Option<u32>,
    /// How much a sandbox may write over the image [default: 10240]
    #[arg(long, value_name = "N")]
    disk_mib: Option<u32>,
}

fn driver(word: &str) -> Result<Value, &'static str> {
    match word {
        "any" => Ok(Value::Null),
        _ => word.parse::<Driver>().map(|driver| json!(driver)).map_err(|_| "write runc, runsc or any"),
    }
}

impl Settings {
    fn changes(self) -> Result<TemplateChanges, ApiError> {
        let given = [
            ("driver", self.driver),
            ("warm", self.warm.map(Value::from)),
            ("warm_pool", self.pool.map(|pool| json!(pool))),
            ("cpu_millis", self.cpu_millis.map(Value::from)),
            ("memory_mib", self.memory_mib.map(Value::from)),
            ("disk_mib", self.disk_mib.map(Value::from)),
        ];
        let mut changes = TemplateChanges::default();
        changes
            .settings
            .extend(given.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
        changes.settings_over(&TemplateSettings::default()).map(|_| changes)
    }
}

pub async fn run(global: &Global, command: TemplateCommand) -> anyhow::Result<()> {
    let (client, path) = (global.client()?, |name: &TemplateId| format!("templates/{name}"));
    let put =
        |name, changes: TemplateChanges| Call::new(Method::PUT, path(&name)).json(&changes).repeatable();
    let call = match command {
        TemplateCommand::List => {
            return everywhere::list::<Template>(global, &client, Call::get("templates")).await;
        }
        _ if global.is_everywhere() => {
            anyhow::bail!("each region has its own templates: name one with --region")
        }
        TemplateCommand::Get { name } => Call::get(path(&name)),
        TemplateCommand::Set { name, settings } => put(name, settings.changes()?),
        TemplateCommand::Add { name, image, platform, upload_all, settings } => {
            let mut changes = settings.changes()?;
            let source = upload(&client, image, platform, upload_all).await?;
            (changes.image, changes.source) = (Some(source.image.clone()), Some(source.name.clone()));
            put(name, changes)
        }
        TemplateCommand::Delete { name } => {
            let template: Template = client.call(&Call::delete(path(&name))).await?;
            output::note(format_args!("template {} is deleted", template.key()));
            return Ok(if global.json { output::json(&template) } else { Ok(()) }?);
        }
    };
    Ok(output::one(global, &client.call::<Template>(&call).await?)?)
}

async fn is_stored(client: &Client, layer: Layer) -> anyhow::Result<bool> {
    match client.call::<StoredBlob>(&Call::get(format!("blobs/{}", layer.digest))).await {
        Err(error)
            if error.downcast_ref::<ApiError>().is_some_and(|error| error.code == ErrorCode::NotFound) =>
        {
            Ok(false)
        }
        stored => Ok(stored?.bytes == layer.bytes),
    }
}

async fn upload(
    client: &Client,
    image: String,
    platform: Platform,
    upload_all: bool,
) -> anyhow::Result<Arc<Source>> {
    // A wrong URL or token shows before the minutes that an image can take.
    is_stored(client, Layer { digest: Default::default(), bytes: 0, is_snapshot: false }).await?;
    let spinner = output::progress(format!("reading {}", output::escaped(&image, &[])), None);
    let source = spawn_blocking(move || Source::open(&image, &platform, crypto_provider())).await?;
    spinner.finish_and_clear();
    let source = Arc::new(source?);
    let (layers, mut sent) = (&source.image.layers, Vec::new());
    for (number, &layer) in (1..).zip(layers) {
        if !upload_all && is_stored(client, layer).await? {
            continue;
        }
        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes} {bytes_per_sec}")?;
        let bar = output::progress(format!("layer {number} of {}", layers.len()), Some(layer.bytes))
            .with_style(style);
        let outcome = send_patiently(client, &source, layer, &bar).await;
        bar.finish_and_clear();
        sent.push(outcome.map(|()| layer.bytes)?);
    }
    let (count, bytes) = (sent.len(), HumanBytes(sent.iter().sum()));
    output::note(format_args!("uploaded {count} of {} layers, {bytes}", layers.len()));
    Ok(source)
}

async fn send_patiently(
    client: &Client,
    source: &Arc<Source>,
    layer: Layer,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let is_lasting = |error: &anyhow::Error| {
        !is_passing(error)
            || error.downcast_ref::<ApiError>().is_some_and(|error| error.code == ErrorCode::Quota)
            || error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::InvalidData)
    };
    for _ in 1..ATTEMPTS {
        match send(client, source, layer, bar).await {
            Err(error) if !is_lasting(&error) => {
                bar.suspend(|| output::note(format_args!("{error:#}. Trying again")))
            }
            outcome => return outcome,
        }
        client.move_on();
        bar.reset();
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    send(client, source, layer, bar).await
}

async fn send(client: &Client, source: &Arc<Source>, layer: Layer, bar: &ProgressBar) -> anyhow::Result<()> {
    let ((chunks, mut unsent), source, bar) = (mpsc::channel::<Bytes>(2), Arc::clone(source), bar.clone());
    let reading = spawn_blocking(move || {
        let mut content = bar.wrap_read(source.read(layer)?);
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            content
                .by_ref()
                .take(CHUNK_BYTES as u64)
                .read_to_end(&mut chunk)
                .context("cannot read the image")?;
            if chunk.is_empty() || chunks.blocking_send(chunk.into()).is_err() {
                return anyhow::Ok(());
            }
        }
    });
    let frames = futures::stream::poll_fn(move |context| unsent.poll_recv(context));
    let frames = frames.map(|chunk| io::Result::Ok(Frame::data(chunk)));
    let call = Call::new(Method::PUT, format!("blobs/{}", layer.digest));
    let sending = client.send(&call, |mut request| {
        request.headers_mut().insert(CONTENT_LENGTH, layer.bytes.into());
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        request.map(|_| StreamBody::new(frames))
    });
    match sending.await {
        Ok(answer) => accepted(answer).await.map(drop),
        // A source that fails also breaks the request, and is the better reason.
        Err(broken) => reading.await?.and(Err(broken)),
    }
}

impl Shown for Template {
    const COLUMNS: &[&str] = &["name", "tenant", "image", "size", "driver", "warm", "created", "source"];

    fn row(&self) -> Vec<String> {
        vec![
            self.name.to_string(),
            self.tenant.as_ref().map_or_else(|| "(shared)".to_owned(), ToString::to_string),
            format!("{:.12}", self.image),
            HumanBytes(self.bytes).to_string(),
            self.settings.driver.map_or_else(|| "any".to_owned(), |driver| driver.to_string()),
            self.settings.warm.to_string(),
            output::relative(self.created_at),
            self.source.split("@sha256:").next().unwrap_or_default().to_owned(),
        ]
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let TemplateSettings { cpu_millis, memory_mib, disk_mib, warm_pool, .. } = &self.settings;
        let brief = Self::COLUMNS.iter().copied().zip(self.row());
        let full = [
            ("warm_pool", warm_pool.to_string()),
            ("cpu_millis", cpu_millis.to_string()),
            ("memory_mib", memory_mib.to_string()),
            ("disk_mib", disk_mib.to_string()),
            ("source", self.source.clone()),
            ("image", self.image.to_string()),
        ];
        brief.filter(|(name, _)| !["source", "image"].contains(name)).chain(full).collect()
    }
}
