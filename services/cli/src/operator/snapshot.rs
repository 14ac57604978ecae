//! `sandfleet operator snapshot`

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use clap::Subcommand;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::Method;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use sandfleet_events::{KeyStatus, Restored, Timestamp};
use sandfleet_model::{Decoder, Snapshot, State};
use sandfleet_server::{BackupContents, BackupReader};
use serde::Serialize;
use serde_json::json;

use crate::arguments::Global;
use crate::client::{Call, accepted, read_json};
use crate::private_file::draft_for;
use crate::{changes, output};

const PATH: &str = "operator/snapshot";
const PIECE_BYTES: usize = 256 << 10;
const NO_LAYERS: &str = "this backup has no layers, so its templates, snapshots and paused sandboxes start only where the blob store still has them";

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save the state and the layers of its templates and snapshots to a file, with mode 0600. With no leader, add --stale
    Save {
        file: PathBuf,
        /// Leave the layers and checkpoints out, and have the blob store keep them for images.keep_pinned
        #[arg(long)]
        no_blobs: bool,
        /// Save the rest if a layer is damaged or missing, even in place of an earlier file, which may have that layer
        #[arg(long)]
        allow_missing: bool,
    },
    /// Store a backup's layers, and replace the state with that of the backup
    Restore {
        file: PathBuf,
        /// Even while sandboxes live. They all run on
        #[arg(long)]
        force: bool,
        /// Do not store the backup's layers, as when the blob store is down or has no room
        #[arg(long)]
        no_blobs: bool,
    },
    /// Check a backup, and show what it holds. This needs no server
    Inspect { file: PathBuf },
}

pub async fn run(global: &Global, command: SnapshotCommand) -> anyhow::Result<()> {
    let without = |call: Call, no_blobs: bool| call.with("blobs", no_blobs.then_some(false));
    match command {
        SnapshotCommand::Save { file, no_blobs, allow_missing } => {
            let call = Call::get(PATH).with("allow_missing", allow_missing.then_some(true));
            save(global, &file, without(call, no_blobs), allow_missing).await
        }
        SnapshotCommand::Restore { file, force, no_blobs } => {
            let call = Call::new(Method::PUT, PATH).with("force", force.then_some(true));
            restore(global, &file, without(call, no_blobs)).await
        }
        SnapshotCommand::Inspect { file } => inspect(global, &file).await,
    }
}

fn digest_header(contents: &BackupContents) -> String {
    format!("sha-256={}", BASE64_STANDARD.encode(contents.sha256))
}

/// An earlier file of that name is replaced only by a whole one.
async fn save(global: &Global, path: &Path, call: Call, allows_missing: bool) -> anyhow::Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    ensure!(!path.exists() || path.is_file(), "{} is not a file: name one", path.display());
    let mut draft = draft_for(path).with_context(cannot_write)?;
    let client = global.client()?;
    let answer = client.send(&call, |mut request| {
        // The file's own checksum is checked as it arrives, which spares the server a pass over every layer.
        request.headers_mut().insert("want-digest", HeaderValue::from_static("sha-256;q=0"));
        request
    });
    let answer = answer.await?;
    let promised = answer.headers().get("digest").cloned();
    let lacks_all_blobs =
        answer.headers().get("sandfleet-missing-blobs").is_some_and(|missing| missing == "all");
    let pinned_until = answer.headers().get("sandfleet-pinned-until");
    let pinned_until = pinned_until.and_then(|time| time.to_str().ok()?.parse::<Timestamp>().ok());
    let bar = output::byte_progress("saving");
    let chunks = accepted(answer).await?.into_data_stream().map(|chunk| {
        let chunk = chunk.context("it broke off")?;
        draft.write_all(&chunk).map_err(|error| anyhow!("{}: {error}", cannot_write()))?;
        bar.inc(chunk.len() as u64);
        anyhow::Ok(chunk)
    });
    let mut reader = BackupReader::new(chunks);
    reader.read_state(|_| {}).await.context("the backup was not saved")?;
    let has_checksum = reader.has_blobs();
    let contents = reader.finish().await.context("the backup was not saved")?;
    bar.finish_and_clear();
    let digest = digest_header(&contents);
    ensure!(
        promised.map_or(has_checksum, |promised| promised == digest),
        "the backup does not match its digest: save it again"
    );
    draft.as_file().sync_all().with_context(cannot_write)?;
    let BackupContents { blobs, blob_bytes, missing_blobs, .. } = contents;
    missing_blobs.iter().for_each(output::note);
    if !missing_blobs.is_empty() && !allows_missing && path.exists() {
        let beside = path.with_added_extension("incomplete");
        draft.persist(&beside).with_context(cannot_write)?;
        bail!(
            "the backup lacks blobs that {} may have, so it was saved to {}: \
             restore or delete those templates, or add --allow-missing",
            path.display(),
            beside.display()
        );
    }
    let bytes = draft.persist(path).with_context(cannot_write)?.metadata()?.len();
    if lacks_all_blobs {
        let pinned =
            pinned_until.map_or("are not pinned".to_owned(), |time| format!("are pinned until {time}"));
        output::note(format_args!(
            "{NO_LAYERS}. They {pinned}. Either --no-blobs left them out, or the log is still at revision 1"
        ));
    }
    Ok(match global.json {
        true => output::json(&json!({
            "file": path, "bytes": bytes, "digest": digest,
            "blobs": blobs, "blob_bytes": blob_bytes, "missing_blobs": missing_blobs,
            "pinned_until": pinned_until,
        })),
        false => output::line(format_args!(
            "saved {bytes} bytes to {}, with {blobs} blobs and {digest}",
            path.display()
        )),
    }?)
}

fn pieces(mut file: File) -> impl Iterator<Item = std::io::Result<Bytes>> {
    std::iter::from_fn(move || {
        let mut piece = vec![0; PIECE_BYTES];
        let length = file.read(&mut piece).map(|length| (length > 0).then_some(length)).transpose()?;
        Some(length.map(|length| Bytes::from(piece).slice(..length)))
    })
}

struct Checked {
    state: Snapshot,
    contents: BackupContents,
    has_blobs: bool,
}

async fn check(path: &Path) -> anyhow::Result<Checked> {
    let checking = async {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let bar = output::byte_progress("checking");
        let mut reader = BackupReader::new(stream::iter(pieces(File::open(path)?)).inspect(|piece| {
            bar.inc(piece.as_ref().map_or(0, |piece| piece.len() as u64));
        }));
        let mut decoder = Decoder::default();
        reader.read_state(|piece| decoder.push(piece)).await?;
        let has_blobs = reader.has_blobs();
        let checked = Checked { state: decoder.finish()?, contents: reader.finish().await?, has_blobs };
        bar.finish_and_clear();
        anyhow::Ok(checked)
    };
    checking.await.with_context(|| format!("cannot use {}", path.display()))
}

async fn inspect(global: &Global, path: &Path) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Inspected {
        #[serde(flatten)]
        state: State,
        #[serde(flatten)]
        contents: BackupContents,
    }
    let Checked { state, contents, has_blobs } = check(path).await?;
    contents.missing_blobs.iter().for_each(output::note);
    if !has_blobs && (!state.images_in_use().is_empty() || state.checkpoints().next().is_some()) {
        output::note(NO_LAYERS);
    }
    let state = state.show();
    if global.json {
        return Ok(output::json(&Inspected { state, contents })?);
    }
    let blobs = format!("{}, of {}", contents.blobs, indicatif::HumanBytes(contents.blob_bytes));
    let rows =
        [vec!["templates".to_owned(), state.templates.len().to_string()], vec!["blobs".to_owned(), blobs]];
    Ok(output::table(summary(&state).into_iter().chain(rows))?)
}

/// The file is checked here first, so that a damaged one does not even reach the blob store.
async fn restore(global: &Global, path: &Path, call: Call) -> anyhow::Result<()> {
    let client = global.client()?;
    let digest = HeaderValue::try_from(digest_header(&check(path).await?.contents))?;
    let bar = output::byte_progress("restoring");
    let sent = bar.clone();
    let frames = pieces(File::open(path)?)
        .map(move |piece| piece.inspect(|piece| sent.inc(piece.len() as u64)).map(Frame::data));
    let answer = client.send(&call, |mut request| {
        request.headers_mut().insert("digest", digest);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        request.map(|_| StreamBody::new(stream::iter(frames)))
    });
    let answer = answer.await;
    bar.finish_and_clear();
    let restored: Restored = read_json(accepted(answer?).await?).await?;
    restored.missing_blobs.iter().for_each(output::note);
    let Restored {
        index,
        workers,
        sandboxes,
        newer_sandboxes,
        held_tokens,
        held_claims,
        is_caller_revoked,
        blobs,
        ..
    } = restored;
    // The backup may have come from servers with another region key.
    if let Ok(keys) = client.call::<KeyStatus>(&Call::get(super::store::KEYS)).await {
        keys.warnings.iter().for_each(output::note);
    }
    if is_caller_revoked {
        output::note(
            "your token was revoked before this backup, and so is again: go on with another admin token",
        );
    }
    if held_tokens + held_claims > 0 {
        output::note(format_args!(
            "{held_tokens} tokens and {held_claims} waiting claims are held back, since they may have been revoked \
             or have run after the backup: see `sandfleet operator held list`, and then `held approve`"
        ));
    }
    Ok(match global.json {
        true => output::json(&restored),
        false => output::line(format_args!(
            "restored {blobs} blobs, {workers} workers and {sandboxes} live sandboxes, and kept {newer_sandboxes} newer ones, at event {index}"
        )),
    }?)
}

fn summary(state: &State) -> Vec<Vec<String>> {
    let summary = json!({
        "log": state.log, "index": state.index, "at": state.at, "term": state.term, "workers": state.workers.len(),
        "live sandboxes": state.sandboxes.len(), "pools": state.pools.len(), "tenants": state.tenants.len(),
        "tokens": state.tokens.len(), "scheduler": state.scheduler.settings,
    });
    summary.as_object().map(|fields| changes::rows("", fields)).unwrap_or_default()
}

/// JSON has more than the tables.
pub fn show_state(global: &Global, state: &State) -> anyhow::Result<()> {
    if global.json {
        return Ok(output::json(state)?);
    }
    output::table(summary(state))?;
    output::line("")?;
    output::rows(&state.workers)?;
    output::line("")?;
    Ok(output::rows(&state.sandboxes)?)
}
