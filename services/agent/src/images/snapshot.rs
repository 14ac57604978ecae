//! Captures a sandbox's files as a layer, on this worker's disk, so that the sandbox never waits for the network.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::Request;
use sandfleet_events::{Encoding, Layer, Uid};
use sandfleet_guest::protocol::{ARCHIVE_PATH, FileQuery};
use sandfleet_images::{compress, pack_upper};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Images;
use super::restore::read_piece;
use crate::driver::Guests;
use crate::guest::send;

/// Each takes a core, and room on the disk.
pub(super) const AT_ONCE: usize = 2;
const BUFFER_BYTES: usize = 128 << 10;
/// A guest reads its files within its sandbox's share of the CPU.
const GUEST_PATIENCE: Duration = Duration::from_mins(10);
/// A sandbox that is paused half way would otherwise keep other tenants' snapshots waiting.
const STALL: Duration = Duration::from_secs(15);
const MAX_REASON_CHARS: usize = 512;

/// Answers `Service::Snapshot`. The stream is there at once, since a tunnel that is silent for long breaks.
pub(crate) fn serve(driver: Arc<impl Guests>, sandbox: Uid, most_bytes: u64) -> DuplexStream {
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    tokio::spawn(async move { answer(&*driver, sandbox, most_bytes, far).await });
    near
}

async fn answer(
    driver: &impl Guests,
    sandbox: Uid,
    most_bytes: u64,
    mut server: DuplexStream,
) -> anyhow::Result<()> {
    let images = driver.images().context("its driver has no files")?;
    let turn = tokio::select! {
        turn = images.snapshots.acquire() => turn?,
        _ = server.read_u8() => return Ok(()),
    };
    let captured = capture(images, driver, sandbox, most_bytes, &mut server).await;
    let preface = match &captured {
        Ok((layer, _)) => Ok(layer),
        Err(error) => Err(format!("{error:#}").chars().take(MAX_REASON_CHARS).collect::<String>()),
    };
    server.write_all(&[Encoding::Json.encode(&preface), b"\n".into()].concat()).await?;
    let mut file = captured?.1;
    while let Some((piece, rest)) = read_piece(file).await? {
        server.write_all(&piece).await?;
        file = rest;
    }
    drop(turn);
    Ok(())
}

async fn capture(
    images: &Images,
    driver: &impl Guests,
    sandbox: Uid,
    most_bytes: u64,
    server: &mut DuplexStream,
) -> anyhow::Result<(Layer, File)> {
    // It is on the disk twice.
    let room = images.make_room(0).await? / 2;
    let (mut tar, gzip) = (images.cache.spool()?, images.cache.spool()?);
    let out = BufWriter::with_capacity(BUFFER_BYTES, tar.try_clone()?);
    match driver.with_layer(sandbox, move |upper| pack_upper(upper, out, most_bytes.min(room))).await? {
        Some(packed) => packed?,
        None => {
            // Headers count too, and can be larger than small files.
            let copying =
                copy_from_guest(driver, sandbox, tar.try_clone()?, most_bytes.saturating_mul(2).min(room));
            // Only this step can be given up. The others block a thread, which must keep its turn.
            tokio::select! {
                copied = timeout(GUEST_PATIENCE, copying) => copied.context("its guest took too long")??,
                _ = server.read_u8() => bail!("the server has hung up"),
            }
        }
    }
    let compressing = spawn_blocking(move || {
        tar.rewind()?;
        let layer = compress(&gzip, |out| Ok(io::copy(Read::by_ref(&mut tar), out).map(drop)?))?;
        Ok((layer, gzip))
    });
    compressing.await?
}

async fn copy_from_guest(
    driver: &impl Guests,
    sandbox: Uid,
    mut tar: File,
    most_bytes: u64,
) -> anyhow::Result<()> {
    const STALLED: &str = "its guest stopped sending them, as when it is paused meanwhile: try again";
    let _awake = driver.wake_guest(sandbox).await?;
    let query = FileQuery { path: Some("/".to_owned()), ..FileQuery::default() };
    let request = Request::get(query.at(ARCHIVE_PATH)).body(Empty::new())?;
    let asking = send(driver.connect(sandbox).await?, request);
    let (mut body, mut bytes) = (timeout(STALL, asking).await.context(STALLED)??, 0);
    while let Some(frame) = timeout(STALL, body.frame()).await.context(STALLED)? {
        let piece = frame.context("its guest broke off")?.into_data().unwrap_or_default();
        bytes += piece.len() as u64;
        ensure!(
            bytes <= most_bytes,
            "the files are over {} MiB, with their holes: remove some",
            most_bytes >> 20
        );
        tar = spawn_blocking(move || tar.write_all(&piece).map(|()| tar)).await??;
    }
    Ok(())
}
