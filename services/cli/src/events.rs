//! `sandfleet events`

use std::time::Duration;

use anyhow::{Context, ensure};
use backon::BackoffBuilder;
use clap::Args;
use http_body_util::BodyExt;
use sandfleet_bus::internal::retry_policy;
use sandfleet_events::{Cursor, FeedItem, PoolId, Region, SandboxId, ServerStatus, WorkerId};
use serde_json::Value;

use crate::arguments::Global;
use crate::client::{Call, Client, is_passing};
use crate::output;

const FIRST_RECONNECT_DELAY: Duration = Duration::from_millis(250);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// The delays after failures in a row add up to at most this.
const RECONNECT_TIMEOUT: Duration = Duration::from_mins(1);
/// A stream that has lasted this long ends a row of failures.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: usize = 4 << 20;
/// The server sends a comment every 15 s, so a stream this quiet is dead.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(45);
/// Lines for people leave these fields out. `--json` has everything.
const HIDDEN_FIELDS: [&str; 14] = [
    "region",
    "uid",
    "uids",
    "version",
    "log",
    "spec",
    "env_digest",
    "created_at",
    "bound_at",
    "ended_at",
    "confirmed",
    "needs_stop",
    "size",
    "saves",
];
/// Of these objects, lines for people show only some parts, each under a name and by its JSON pointer.
const PARTS_SHOWN: [(&str, &[(&str, &str)]); 5] = [
    ("pause", &[("cause", "/cause")]),
    ("save", &[("keeps", "/keeps"), ("move", "/move/reason"), ("to", "/move/to")]),
    ("checkpoint", &[("checkpoint", "/id")]),
    ("failure", &[("cause", "/cause"), ("message", "/message")]),
    ("resumption", &[("keeps", "/keeps")]),
];

#[derive(Args)]
pub struct Options {
    /// Start after this index. 0 gives the whole log. For all regions it is as in eu:812,us:40 [default: now, or 0 with --no-follow]
    #[arg(long, value_name = "INDEX")]
    from: Option<String>,
    /// Stop at the present end of the log
    #[arg(long)]
    no_follow: bool,
    /// Only these types, such as SandboxBound
    #[arg(long = "type", value_name = "TYPE")]
    kinds: Vec<String>,
    /// Only events about this sandbox
    #[arg(long)]
    sandbox: Option<SandboxId>,
    /// Only events about this worker and its sandboxes
    #[arg(long)]
    worker: Option<WorkerId>,
    /// Only events in this pool
    #[arg(long)]
    pool: Option<PoolId>,
}

pub async fn run(global: &Global, options: Options) -> anyhow::Result<()> {
    let is_of_several = options.from.as_ref().is_some_and(|from| from.contains(':'));
    ensure!(global.is_everywhere() || !is_of_several, "--from names regions: add --region '*'");
    let client = global.client()?;
    let call = Call::get("events").with("type", options.kinds).with("sandbox", options.sandbox);
    let call = call.with("worker", options.worker).with("pool", options.pool);
    if options.no_follow {
        return print(
            global,
            &client,
            call.with("follow", [false]),
            &mut options.from.unwrap_or("0".to_owned()),
        )
        .await;
    }
    follow(global, &client, call, options.from).await
}

/// Goes on across a restart of the server, and misses nothing.
pub async fn follow(
    global: &Global,
    client: &Client,
    call: Call,
    from: Option<String>,
) -> anyhow::Result<()> {
    let now = match global.is_everywhere() {
        true => present_ends(client).await?.to_string(),
        false => client.call::<ServerStatus>(&Call::get("status")).await?.index.to_string(),
    };
    let mut cursor = from.unwrap_or(now);
    let policy =
        retry_policy(FIRST_RECONNECT_DELAY, MAX_RECONNECT_DELAY).with_total_delay(Some(RECONNECT_TIMEOUT));
    let mut delays = None;
    loop {
        let began = tokio::time::Instant::now();
        let error = print(global, client, call.clone(), &mut cursor)
            .await
            .err()
            .unwrap_or_else(|| anyhow::anyhow!("the feed ended"));
        if !is_passing(&error) || error.is::<std::io::Error>() {
            return Err(error);
        }
        if delays.is_none() || began.elapsed() > HEALTHY_AFTER {
            output::note(format_args!("{error}. Reconnecting"));
            delays = Some(policy.build());
        }
        client.move_on();
        tokio::time::sleep(delays.as_mut().and_then(Iterator::next).ok_or(error)?).await;
    }
}

async fn present_ends(client: &Client) -> anyhow::Result<Cursor> {
    let regions = client.in_region(None).all::<Region>(&Call::get("regions")).await?.items;
    Ok(Cursor(regions.into_iter().map(|region| (region.name, region.index)).collect()))
}

async fn print(global: &Global, client: &Client, call: Call, cursor: &mut String) -> anyhow::Result<()> {
    let mut body = client.open(&call.with("from", [&cursor])).await?;
    let mut unread = Vec::new();
    let mut id = cursor.clone();
    while let Some(frame) =
        tokio::time::timeout(SILENCE_TIMEOUT, body.frame()).await.context("the feed fell silent")?
    {
        unread.extend_from_slice(&frame.context("the feed broke off")?.into_data().unwrap_or_default());
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |position| position + 1);
        for line in unread[..whole].split(|&byte| byte == b'\n') {
            if let Some(next) = line.strip_prefix(b"id: ") {
                id = String::from_utf8_lossy(next).into_owned();
            }
            let Some(json) = line.strip_prefix(b"data: ") else { continue };
            let item: FeedItem = serde_json::from_slice(json).context("an event cannot be read")?;
            if global.json { output::json(&item) } else { output::line(describe(&item)) }?;
            cursor.clone_from(&id);
        }
        unread.drain(..whole);
        ensure!(unread.len() <= MAX_LINE_BYTES, "the feed has an overlong line");
    }
    Ok(())
}

pub fn details(item: &FeedItem) -> String {
    let is_shown = |(name, value): &(&String, &Value)| {
        let is_empty = value.is_null() || **value == serde_json::json!({});
        let is_default = ["tenant", "pool"].contains(&name.as_str()) && **value == "default";
        !(is_empty || is_default || HIDDEN_FIELDS.contains(&name.as_str()))
    };
    let fields = item.fields.iter().filter(is_shown).flat_map(|(name, value)| parts_shown(name, value));
    let fields = fields.map(|(name, value)| match value.as_str() {
        Some(word) if !word.contains(' ') => format!("{name}={word}"),
        _ => format!("{name}={value}"),
    });
    output::escaped(&fields.collect::<Vec<_>>().join(" "), &[])
}

fn parts_shown<'a>(name: &'a str, value: &'a Value) -> Vec<(&'a str, &'a Value)> {
    match PARTS_SHOWN.iter().find(|(object, _)| *object == name && value.is_object()) {
        Some((_, parts)) => {
            parts.iter().filter_map(|&(name, pointer)| Some((name, value.pointer(pointer)?))).collect()
        }
        None => vec![(name, value)],
    }
}

fn describe(item: &FeedItem) -> String {
    let region = item.fields.get("region").and_then(Value::as_str).map(|region| output::escaped(region, &[]));
    let region = output::or_empty(region.map(|region| format!("{region:<8} ")));
    format!("{region}{:>6}  {:?}  {:<21}  {}", item.index, item.at, item.kind, details(item))
        .trim_end()
        .to_owned()
}
