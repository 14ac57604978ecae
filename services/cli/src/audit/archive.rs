//! Reads the archive: through a server, or from a folder to which its pieces have been copied.

use std::cmp::Reverse;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use sandfleet_bus::internal::{Bus, EventLog};
use sandfleet_events::frame::Frame;
use sandfleet_model::Decoder;
use sandfleet_replay::audit::Reader;
use sandfleet_server::archive::{MissingPiece, Piece, PieceKind, RemoteArchive, chain_to, first_in_log};

use super::chain::Chain;
use crate::output;

/// Gives the chain what comes before the event `until`, with which the log in NATS begins. If the archive begins
/// there too, the chain may get a little further. The result is the last sequence read, or None with no archive.
pub async fn read_remote(
    chain: &mut Chain<impl Reader>,
    bus: &Bus,
    log: &EventLog,
    until: u64,
) -> anyhow::Result<Option<u64>> {
    let archive = RemoteArchive(bus);
    let Some(all) = archive.list().await? else { return Ok(None) };
    // Best is the piece that spans the seam. Of two tries at that piece, the later is the longer.
    let mut ends = all.clone();
    ends.sort_by_key(|piece| {
        (piece.kind == PieceKind::Snapshot, piece.first_index, Reverse(piece.last_index))
    });
    let last = first_in_log(log, ends).await?.ok_or_else(|| MissingPiece::before(until, &all))?.0;
    let pieces = chain_to(last, &all, chain.head.index + 1)?;
    read(chain, &pieces, until, async |piece| Ok(archive.read(piece).await?)).await?;
    let base = pieces.first().filter(|piece| piece.kind == PieceKind::Snapshot);
    Ok(Some(base.map_or(0, |base| base.last_sequence)))
}

pub async fn read_folder(chain: &mut Chain<impl Reader>, folder: &Path) -> anyhow::Result<()> {
    let mut all = Vec::new();
    for entry in folder.read_dir()? {
        all.extend(entry?.file_name().to_str().and_then(Piece::named));
    }
    all.sort();
    let last = *all
        .last()
        .context("it has no piece of an archive: name the folder `log` of one log, or an export")?;
    let pieces = chain_to(last, &all, 1)?;
    let fetch = async |piece: Piece| Ok(std::fs::read(folder.join(piece.to_string()))?.into());
    read(chain, &pieces, u64::MAX, fetch).await
}

async fn read(
    chain: &mut Chain<impl Reader>,
    pieces: &[Piece],
    until: u64,
    fetch: impl AsyncFn(Piece) -> anyhow::Result<Bytes>,
) -> anyhow::Result<()> {
    let bar = output::progress("archived pieces", Some(pieces.len() as u64));
    for &piece in pieces {
        if chain.reader.is_done() || piece.kind == PieceKind::Frames && piece.first_index >= until {
            break;
        }
        let taken = fetch(piece).await.and_then(|bytes| take(chain, piece, bytes, until));
        taken.with_context(|| chain.stopped(format_args!("in piece {piece} of the archive")))?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(())
}

fn take(chain: &mut Chain<impl Reader>, piece: Piece, bytes: Bytes, until: u64) -> anyhow::Result<()> {
    let records = piece.decode(bytes).map_err(|why| anyhow!(why))?;
    if piece.kind == PieceKind::Snapshot {
        let mut decoder = Decoder::default();
        records.for_each(|part| decoder.push(&part));
        output::note(format_args!(
            "the archive lacks events up to {}, and begins with a snapshot",
            piece.last_index
        ));
        return chain.begin(decoder.finish()?);
    }
    for bytes in records {
        let frame = Frame::decode(&bytes)?;
        if chain.reader.is_done() || frame.first_index >= until {
            return Ok(());
        }
        if frame.first_index > chain.head.index {
            chain.take(frame, &bytes)?;
        }
    }
    ensure!(chain.head.index >= piece.last_index, "it ends before event {}", piece.last_index);
    Ok(())
}
