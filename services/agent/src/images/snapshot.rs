//! Captures a sandbox's files as a layer, on this worker's disk, so that the sandbox never waits for the network.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use sandfleet_blobs::{SnapshotOffer, send_by_urls, write_line};
use sandfleet_events::Layer;
use sandfleet_images::{Limits, MAX_ENTRIES, Unpacker, compress, pack_merged};
use tokio::io::{AsyncReadExt, BufReader, DuplexStream};
use tokio::task::spawn_blocking;

use super::Images;
use crate::resident::Resident;
use crate::runtime::{Checkpoint, SaveLimits};

const BUFFER_BYTES: usize = 128 << 10;
const MAX_REASON_CHARS: usize = 512;

#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub most_bytes: u64,
    pub offers_urls: bool,
    /// The layer is to take the place of all the snapshots in the sandbox's image.
    pub is_merged: bool,
}

/// Answers `Service::Snapshot`. The stream is there at once, since a tunnel that is silent for long breaks.
pub(crate) fn serve(images: Arc<Images>, sandbox: Arc<Resident>, wanted: Wanted) -> DuplexStream {
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    tokio::spawn(async move { answer(&images, &sandbox, wanted, far).await });
    near
}

async fn answer(
    images: &Arc<Images>,
    sandbox: &Resident,
    wanted: Wanted,
    mut server: DuplexStream,
) -> anyhow::Result<()> {
    let offers_urls = wanted.offers_urls;
    let turn = tokio::select! {
        turn = images.snapshots.acquire() => turn?,
        _ = server.read_u8() => return Ok(()),
    };
    let captured = capture(images, sandbox, wanted).await;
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

async fn capture(images: &Arc<Images>, sandbox: &Resident, wanted: Wanted) -> anyhow::Result<(Layer, File)> {
    // The files are on the disk as a tar and compressed, and for a merge also unpacked.
    let room = images.make_room(0).await? / if wanted.is_merged { 3 } else { 2 };
    let mut tar = images.cache.spool()?;
    let gzip = images.cache.spool()?;
    let limits = SaveLimits { files_bytes: wanted.most_bytes, room_bytes: room };
    sandbox.instance.save(Checkpoint { files: tar.try_clone()?, memory: None }, limits).await?;
    tar.rewind()?;
    if !wanted.is_merged {
        let compressing = move || {
            let layer = compress(&gzip, |out| Ok(io::copy(Read::by_ref(&mut tar), out).map(drop)?))?;
            Ok((layer, gzip))
        };
        return spawn_blocking(compressing).await?;
    }
    let pin = sandbox.allocation.origin.as_ref().and_then(|origin| origin.spec.pin.as_deref());
    let image = images.get(pin.context("its agent does not know its image")?.image).await?;
    let own = images.cache.scratch_folder();
    let merging = move || {
        Unpacker::create(own.path(), Limits { bytes: room, entries: MAX_ENTRIES })?.add_snapshot(tar)?;
        let layers: Vec<PathBuf> =
            [own.path().to_owned()].into_iter().chain(image.snapshots().iter().cloned()).collect();
        let layer = compress(&gzip, |out| pack_merged(&layers, out, wanted.most_bytes.min(room)))?;
        Ok((layer, gzip))
    };
    spawn_blocking(merging).await?
}
