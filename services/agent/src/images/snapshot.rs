//! Captures a sandbox's files as a layer, on this worker's disk, so that the sandbox never waits for the network.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;

use sandfleet_blobs::{SnapshotOffer, send_by_urls, write_line};
use sandfleet_events::Layer;
use sandfleet_images::compress;
use tokio::io::{AsyncReadExt, BufReader, DuplexStream};
use tokio::task::spawn_blocking;

use super::Images;
use crate::runtime::{Checkpoint, Instance, SaveLimits};

const BUFFER_BYTES: usize = 128 << 10;
const MAX_REASON_CHARS: usize = 512;

/// Answers `Service::Snapshot`. The stream is there at once, since a tunnel that is silent for long breaks.
pub(crate) fn serve(
    images: Arc<Images>,
    instance: Arc<dyn Instance>,
    most_bytes: u64,
    offers_urls: bool,
) -> DuplexStream {
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    tokio::spawn(async move { answer(&images, &*instance, most_bytes, offers_urls, far).await });
    near
}

async fn answer(
    images: &Images,
    instance: &dyn Instance,
    most_bytes: u64,
    offers_urls: bool,
    mut server: DuplexStream,
) -> anyhow::Result<()> {
    let turn = tokio::select! {
        turn = images.snapshots.acquire() => turn?,
        _ = server.read_u8() => return Ok(()),
    };
    let captured = capture(images, instance, most_bytes).await;
    let offer = match &captured {
        Ok((layer, _)) => Ok(SnapshotOffer { layer: *layer, wants_urls: offers_urls }),
        Err(error) => Err(format!("{error:#}").chars().take(MAX_REASON_CHARS).collect::<String>()),
    };
    write_line(&mut server, &offer).await?;
    let file = captured?.1;
    if offers_urls {
        send_by_urls(&mut BufReader::new(server), file, &images.s3).await?;
    } else {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, tokio::fs::File::from_std(file));
        tokio::io::copy_buf(&mut file, &mut server).await?;
    }
    drop(turn);
    Ok(())
}

async fn capture(images: &Images, instance: &dyn Instance, most_bytes: u64) -> anyhow::Result<(Layer, File)> {
    // The files are on the disk twice: as a tar, and compressed.
    let room = images.make_room(0).await? / 2;
    let mut tar = images.cache.spool()?;
    let gzip = images.cache.spool()?;
    let limits = SaveLimits { files_bytes: most_bytes, room_bytes: room };
    instance.save(Checkpoint { files: tar.try_clone()?, memory: None }, limits).await?;
    let compressing = spawn_blocking(move || {
        tar.rewind()?;
        let layer = compress(&gzip, |out| Ok(io::copy(Read::by_ref(&mut tar), out).map(drop)?))?;
        Ok((layer, gzip))
    });
    compressing.await?
}
