//! `sandfleet template build`: reads a Dockerfile here, uploads what it copies, and follows the build in the fleet.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use backon::Retryable;
use clap::Args;
use futures::TryStreamExt;
use http_body_util::StreamBody;
use hyper::Method;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use sandfleet_events::{
    Build, BuildBase, BuildFiles, BuildId, BuildLog, BuildLogKind, BuildPlan, BuildState, ErrorCode, Network,
    NewBuild, Role, Template, TemplateId, Token,
};
use sandfleet_images::dockerfile::{self, Upload};
use sandfleet_images::{Platform, Reference};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use super::settings::{Service, Settings};
use super::upload::{CHUNK_BYTES, is_worth_retrying, upload_retries};
use crate::arguments::{Global, seconds, word};
use crate::client::{Call, Client, accepted, has_code, is_passing};
use crate::egress::EgressOptions;
use crate::output;
use crate::signals::Signals;

/// Under the time after which the client tries another server.
const LOG_WAIT: &str = "8s";
const LOG_RETRY_DELAY: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Options {
    /// The template, perhaps as NAME:TAG
    name: TemplateId,
    /// The folder that the Dockerfile copies from
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// [default: DIR/Dockerfile]
    #[arg(long, short, value_name = "DOCKERFILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    service: Service,
    /// A value for an ARG. With only NAME, it is taken from here
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// The stage that becomes the template [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// A tag for the template. With none here or in NAME, it gets the tag `default`
    #[arg(long, short, value_delimiter = ',')]
    tag: Vec<String>,
    /// Run every step, and pull again
    #[arg(long)]
    no_cache: bool,
    /// Ask the registry what each image's tag stands for now
    #[arg(long)]
    pull: bool,
    /// The workers' platform, for TARGETARCH and the like
    #[arg(long, default_value_t)]
    platform: Platform,
    /// What the steps can reach [default: outbound]
    #[arg(long, value_parser = word::<Network>())]
    network: Option<Network>,
    #[command(flatten)]
    egress: EgressOptions,
    /// How long the build may take [default: 1h]
    #[arg(long, value_parser = seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    /// Show the build once it has begun, and do not wait for it
    #[arg(long, short)]
    detach: bool,
    #[command(flatten)]
    settings: Settings,
}

fn build_args(pairs: &[String]) -> anyhow::Result<BTreeMap<String, String>> {
    let read = |pair: &String| match pair.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => std::env::var(pair)
            .map(|value| (pair.clone(), value))
            .with_context(|| format!("--build-arg {pair}: export it, or write NAME=VALUE")),
    };
    pairs.iter().map(read).collect()
}

/// As with `template add`, what an admin makes is shared unless it names a tenant.
pub async fn is_shared(global: &Global, client: &Client) -> anyhow::Result<bool> {
    let token: Token = client.call(&Call::get("whoami")).await?;
    Ok(token.role == Role::Admin && global.tenant.is_none())
}

/// Gives the template, unless the build is left to itself.
pub async fn run(global: &Global, client: &Client, options: Options) -> anyhow::Result<Option<Template>> {
    let Options { name, folder, file, target, platform, .. } = options;
    anyhow::ensure!(
        folder.is_dir(),
        "{} is not a folder: name the folder to copy from, and the Dockerfile with --file",
        folder.display()
    );
    // As in Docker, --file starts from here. One that is only in DIR is found too.
    let file = file.unwrap_or_else(|| folder.join("Dockerfile"));
    let file = if file.exists() || !folder.join(&file).exists() { file } else { folder.join(file) };
    let mut wanted = NewBuild::new(name, None);
    wanted.tags = options.tag;
    let pool = options.settings.pool.clone();
    wanted.settings = options.settings.changes()?.settings;
    wanted.shared = is_shared(global, client).await?;

    let reading = dockerfile::Options { build_args: build_args(&options.build_arg)?, target, platform };
    let translation = spawn_blocking(move || dockerfile::translate(&file, &folder, &reading)).await??;
    translation.notes.iter().for_each(output::note);
    let mut plan = BuildPlan::new(translation.stages);
    for stage in &mut plan.stages {
        // What is no reference may still be a template's name.
        if let BuildBase::Image { reference, login } = &mut stage.from
            && let Ok(reference) = reference.parse::<Reference>()
        {
            *login = reference.docker_login()?;
        }
    }
    plan.startup = options.service.startup();
    plan.force = options.no_cache;
    plan.pull = options.pull;
    plan.network = options.network;
    plan.egress = Some(options.egress.into_egress()?).filter(|egress| !egress.is_empty());
    plan.pool = pool;
    plan.timeout_seconds = options.timeout.map(|seconds| seconds.try_into().unwrap_or(u32::MAX));
    plan.check()?;

    let mut seen = BTreeSet::new();
    for upload in translation.uploads.into_iter().filter(|upload| seen.insert(upload.hash)) {
        send_if_missing(client, Arc::new(upload), wanted.shared).await?;
    }
    wanted.plan = Some(plan);
    if options.detach {
        output::one(global, &client.call::<Build>(&Call::post("builds", &wanted)).await?)?;
        return Ok(None);
    }
    build(client, &wanted).await.map(Some)
}

async fn send_if_missing(client: &Client, upload: Arc<Upload>, is_shared: bool) -> anyhow::Result<()> {
    let tenant = is_shared.then(Build::shared_tenant);
    let path = format!("build-files/{}", upload.hash);
    match client.call::<BuildFiles>(&Call::get(&path).with("tenant", &tenant)).await {
        Err(error) if has_code(&error, ErrorCode::NotFound) => {}
        found => return found.map(drop),
    }
    let bar = output::byte_progress("uploading files");
    let packed = spawn_blocking(move || upload.pack()).await??;
    let call = Call::new(Method::PUT, &path).with("tenant", &tenant);
    let send = || async {
        let mut file = packed.try_clone()?;
        io::Seek::rewind(&mut file)?;
        let bar = bar.clone();
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES);
        let frames = chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)).map_ok(Frame::data);
        let answer = client.send(&call, |mut request| {
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-tar"));
            request.map(|_| StreamBody::new(frames))
        });
        accepted(answer.await?).await.map(drop)
    };
    let sent = send.retry(upload_retries()).when(is_worth_retrying).notify(|_, _| client.move_on()).await;
    bar.finish_and_clear();
    sent
}

/// Shows the build's log, and gives its first template. A signal cancels it.
pub async fn build(client: &Client, wanted: &NewBuild) -> anyhow::Result<Template> {
    let mut signals = Signals::catch()?;
    let id = client.call::<Build>(&Call::post("builds", wanted)).await?.id;
    let build = tokio::select! {
        build = follow(client, id, io::stderr(), false) => build?,
        _ = signals.next() => {
            let _: Build = client.call(&Call::delete(format!("builds/{id}")).repeatable()).await?;
            bail!("build {id} is cancelled");
        }
    };
    check_is_ready(&build)?;
    let name = build.templates().into_iter().next().context("the build names no template")?;
    client.call(&Call::get(format!("templates/{name}"))).await
}

pub fn check_is_ready(build: &Build) -> anyhow::Result<()> {
    match &build.failure {
        Some(failure) => bail!("build {}: {failure}", build.id),
        None if build.state == BuildState::Ready => Ok(()),
        None => bail!("build {} is {}", build.id, build.state),
    }
}

/// Writes the log until the build has ended, through a change of leader too. With `as_json`, an entry a line.
pub async fn follow(
    client: &Client,
    id: BuildId,
    mut out: impl Write,
    as_json: bool,
) -> anyhow::Result<Build> {
    let mut offset = 0;
    loop {
        let call = Call::get(format!("builds/{id}/logs")).with("offset", [offset]).with("wait", [LOG_WAIT]);
        let log: BuildLog = match client.call(&call).await {
            Err(error) if is_passing(&error) => client.poll(&call, LOG_RETRY_DELAY).await?,
            answer => answer?,
        };
        for entry in &log.entries {
            let indent =
                if matches!(entry.kind, BuildLogKind::Stdout | BuildLogKind::Stderr) { "  " } else { "" };
            match as_json {
                true => writeln!(out, "{}", serde_json::to_string(entry)?)?,
                false => writeln!(out, "{indent}{}", as_text(&entry.message))?,
            }
        }
        if log.entries.is_empty() && log.build.state.has_ended() {
            return Ok(log.build);
        }
        offset = log.next_offset;
    }
}

/// A progress bar redraws its line, of which only the last state is shown. Colours are dropped.
fn as_text(message: &str) -> String {
    let mut parts = message.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default().split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let rest = parts.map(|part| {
        let after = part.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';' || c == '?');
        after.strip_prefix(|c: char| c.is_ascii_alphabetic()).unwrap_or(after)
    });
    output::escaped(&std::iter::once(first).chain(rest).collect::<String>(), &['\t'])
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_of_the_log_cannot_drive_the_terminal() {
        assert_eq!(super::as_text("1%\r\x1b[1;32mdone\x1b[0m\t\x1b]0;x\r"), "done\t\\u{1b}]0;x");
    }
}
