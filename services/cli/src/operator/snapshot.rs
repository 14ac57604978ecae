//! `sandfleet operator snapshot`

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use clap::Subcommand;
use http_body_util::{BodyExt, StreamBody};
use hyper::Method;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use sandfleet_events::{KeyStatus, Restored};
use sandfleet_model::{Decoder, Snapshot, State};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::arguments::Global;
use crate::client::{Call, accepted, read_json};
use crate::private_file::draft_for;
use crate::{changes, output};

const PATH: &str = "operator/snapshot";
const PIECE_BYTES: usize = 256 << 10;
const STALL: Duration = Duration::from_mins(1);

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save the whole state to a file, with mode 0600. With no leader, add --stale
    Save { file: PathBuf },
    /// Replace the state with that of a file
    Restore {
        file: PathBuf,
        /// Even while sandboxes live. They all run on
        #[arg(long)]
        force: bool,
    },
    /// Check a file, and show what it holds. It needs no server
    Inspect { file: PathBuf },
}

pub async fn run(global: &Global, command: SnapshotCommand) -> anyhow::Result<()> {
    match command {
        SnapshotCommand::Save { file } => save(global, &file).await,
        SnapshotCommand::Restore { file, force } => restore(global, &file, force).await,
        SnapshotCommand::Inspect { file } => show_state(global, &inspect(&file)?.0.show(), false),
    }
}

fn digest_header(sum: Sha256) -> String {
    format!("sha-256={}", BASE64_STANDARD.encode(sum.finalize()))
}

/// An earlier file of that name is replaced only by a whole one.
async fn save(global: &Global, path: &Path) -> anyhow::Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    ensure!(!path.exists() || path.is_file(), "{} is not a file: name one", path.display());
    let mut draft = draft_for(path).with_context(cannot_write)?;
    let answer = global.client()?.send(&Call::get(PATH), |request| request).await?;
    let promised = answer.headers().get("digest").cloned();
    let (mut body, mut sum, mut bytes) = (accepted(answer).await?, Sha256::new(), 0);
    while let Some(frame) =
        tokio::time::timeout(STALL, body.frame()).await.context("the backup stopped arriving")?
    {
        let piece = frame.context("the backup broke off")?.into_data().unwrap_or_default();
        sum.update(&piece);
        draft.write_all(&piece).with_context(cannot_write)?;
        bytes += piece.len();
    }
    let digest = digest_header(sum);
    ensure!(
        promised.is_some_and(|promised| promised == digest),
        "the backup does not match its digest: save it again"
    );
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist(path).with_context(cannot_write)?;
    Ok(match global.json {
        true => output::json(&json!({"file": path, "bytes": bytes, "digest": digest})),
        false => output::line(format_args!("saved {bytes} bytes to {}, with {digest}", path.display())),
    }?)
}

fn pieces(mut file: File) -> impl Iterator<Item = std::io::Result<Bytes>> {
    std::iter::from_fn(move || {
        let mut piece = vec![0; PIECE_BYTES];
        let length = file.read(&mut piece).map(|length| (length > 0).then_some(length)).transpose()?;
        Some(length.map(|length| Bytes::from(piece).slice(..length)))
    })
}

/// The image, and its `Digest` header.
fn inspect(path: &Path) -> anyhow::Result<(Snapshot, String)> {
    let read = || {
        let (mut decoder, mut sum) = (Decoder::default(), Sha256::new());
        ensure!(path.metadata()?.is_file(), "it is not a file");
        for piece in pieces(File::open(path)?) {
            let piece = piece?;
            sum.update(&piece);
            decoder.push(&piece);
        }
        anyhow::Ok((decoder.finish()?, digest_header(sum)))
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

async fn restore(global: &Global, path: &Path, is_forced: bool) -> anyhow::Result<()> {
    let (client, digest) = (global.client()?, HeaderValue::try_from(inspect(path)?.1)?);
    let body =
        StreamBody::new(futures::stream::iter(pieces(File::open(path)?).map(|piece| piece.map(Frame::data))));
    let call = Call::new(Method::PUT, PATH).with("force", is_forced.then_some(true));
    let answer = client.send(&call, |mut request| {
        request.headers_mut().insert("digest", digest);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        request.map(|_| body)
    });
    let restored: Restored = read_json(accepted(answer.await?).await?).await?;
    let Restored {
        index,
        workers,
        sandboxes,
        newer_sandboxes,
        held_tokens,
        held_claims,
        is_caller_revoked,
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
            "restored {workers} workers and {sandboxes} live sandboxes, and kept {newer_sandboxes} newer ones, at event {index}"
        )),
    }?)
}

/// JSON always has everything.
pub fn show_state(global: &Global, state: &State, in_full: bool) -> anyhow::Result<()> {
    if global.json {
        return Ok(output::json(state)?);
    }
    let summary = json!({
        "log": state.log, "index": state.index, "at": state.at, "term": state.term, "workers": state.workers.len(),
        "live sandboxes": state.sandboxes.len(), "pools": state.pools.len(), "tenants": state.tenants.len(),
        "tokens": state.tokens.len(), "scheduler": state.scheduler.settings,
    });
    output::table(summary.as_object().map(|fields| changes::rows("", fields)).unwrap_or_default())?;
    if in_full {
        output::line("")?;
        output::rows(&state.workers)?;
        output::line("")?;
        output::rows(&state.sandboxes)?;
    }
    Ok(())
}
