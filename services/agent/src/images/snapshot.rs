//! Captures a sandbox's files as a layer, on this worker's disk, so that the sandbox never waits for the network.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::sync::Arc;

use anyhow::Context;
use sandfleet_blobs::{SnapshotOffer, send_by_urls, write_line};
use sandfleet_events::{Layer, Uid};
use sandfleet_images::{compress, pack_bare, pack_upper};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::task::spawn_blocking;

use super::Images;
use super::restore::read_piece;
use crate::driver::{Files, Guests};

/// Each takes a core, and room on the disk.
pub(super) const AT_ONCE: usize = 2;
const BUFFER_BYTES: usize = 128 << 10;
const MAX_REASON_CHARS: usize = 512;

/// Answers `Service::Snapshot`. The stream is there at once, since a tunnel that is silent for long breaks.
pub(crate) fn serve(
    driver: Arc<impl Guests>,
    sandbox: Uid,
    most_bytes: u64,
    offers_urls: bool,
) -> DuplexStream {
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    tokio::spawn(async move { answer(&*driver, sandbox, most_bytes, offers_urls, far).await });
    near
}

async fn answer(
    driver: &impl Guests,
    sandbox: Uid,
    most_bytes: u64,
    offers_urls: bool,
    mut server: DuplexStream,
) -> anyhow::Result<()> {
    let images = driver.images().context("its driver has no files")?;
    let turn = tokio::select! {
        turn = images.snapshots.acquire() => turn?,
        _ = server.read_u8() => return Ok(()),
    };
    let captured = capture(images, driver, sandbox, most_bytes).await;
    let offer = match &captured {
        Ok((layer, _)) => Ok(SnapshotOffer { layer: *layer, wants_urls: offers_urls }),
        Err(error) => Err(format!("{error:#}").chars().take(MAX_REASON_CHARS).collect::<String>()),
    };
    write_line(&mut server, &offer).await?;
    let mut file = captured?.1;
    if offers_urls {
        send_by_urls(&mut BufReader::new(server), file, &images.s3).await?;
    } else {
        while let Some((piece, rest)) = read_piece(file).await? {
            server.write_all(&piece).await?;
            file = rest;
        }
    }
    drop(turn);
    Ok(())
}

async fn capture(
    images: &Images,
    driver: &impl Guests,
    sandbox: Uid,
    most_bytes: u64,
) -> anyhow::Result<(Layer, File)> {
    // It is on the disk twice.
    let room = images.make_room(0).await? / 2;
    let (mut tar, gzip) = (images.cache.spool()?, images.cache.spool()?);
    let out = BufWriter::with_capacity(BUFFER_BYTES, tar.try_clone()?);
    let pack = move |files: Files<'_>| match files {
        Files::Upper(upper) => pack_upper(upper, out, most_bytes.min(room)),
        // The limit is the sandbox's memory, and files with holes can be larger.
        Files::Bare(root) => pack_bare(root, out, most_bytes.saturating_mul(2).min(room)),
    };
    driver.with_files(sandbox, pack).await??;
    let compressing = spawn_blocking(move || {
        tar.rewind()?;
        let layer = compress(&gzip, |out| Ok(io::copy(Read::by_ref(&mut tar), out).map(drop)?))?;
        Ok((layer, gzip))
    });
    compressing.await?
}
