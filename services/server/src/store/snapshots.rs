//! Reads snapshots, so that a server or an audit can start from one.

use std::pin::pin;

use futures::TryStreamExt;
use sandfleet_bus::internal::{Bus, BusError, EventLog, SnapshotName, unpack};
use sandfleet_events::frame::Head;
use sandfleet_model::{Decoder, Snapshot, View};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

/// How far NATS and the thread that encodes or decodes may be apart.
pub(crate) const PIECES_AHEAD: usize = 16;

/// The inner error says why the snapshot cannot be used: it is damaged, or is not of this log.
pub(crate) async fn read_snapshot(
    bus: &Bus,
    log: &EventLog,
    name: SnapshotName,
) -> Result<Result<Snapshot, String>, BusError> {
    if bus.last_piece_of(name).await?.is_some_and(|piece| !Decoder::may_end_with(&unpack(piece.into()))) {
        return Ok(Err("it was never finished".to_owned()));
    }
    let (fetched, mut pieces) = mpsc::channel::<Vec<u8>>(PIECES_AHEAD);
    let decoding = spawn_blocking(move || {
        let mut decoder = Decoder::default();
        while let Some(piece) = pieces.blocking_recv() {
            decoder.push(&unpack(piece.into()));
        }
        decoder.finish()
    });
    let mut stored = pin!(bus.read_snapshot(name));
    while let Some(piece) = stored.try_next().await? {
        fetched.send(piece).await.map_err(BusError::while_doing("read a snapshot"))?;
    }
    drop(fetched);
    let snapshot = match decoding.await.map_err(BusError::while_doing("read a snapshot"))? {
        Ok(snapshot) => snapshot,
        Err(error) => return Ok(Err(error.to_string())),
    };
    let logged = log.entry(name.sequence).await?.and_then(|entry| entry.frame.ok());
    let is_of_this_log = snapshot.sequence() == name.sequence
        && logged.is_some_and(|frame| Head::of(&frame) == snapshot.head());
    Ok(if is_of_this_log { Ok(snapshot) } else { Err("the log does not have its last frame".to_owned()) })
}

/// What stands for the frames before sequence `first`: the oldest sound snapshot, or none if the log is whole.
pub async fn read_base(
    bus: &Bus,
    log: &EventLog,
    first: u64,
    warn: impl Fn(String),
) -> Result<Option<Snapshot>, BusError> {
    let start = log.entry(first).await?.and_then(|entry| entry.frame.ok());
    if start.is_none_or(|frame| frame.first_index == 1) {
        return Ok(None);
    }
    for name in bus.snapshots().await?.into_iter().filter(|name| name.sequence >= first) {
        match read_snapshot(bus, log, name).await? {
            Ok(snapshot) => return Ok(Some(snapshot)),
            Err(why) => warn(format!("snapshot {name} is passed over: {why}")),
        }
    }
    Err(BusError::Unusable(format!(
        "the log starts at frame {first}, and no sound snapshot stands for what came before"
    )))
}

/// The newest sound snapshot that is ahead of the view. One that a release of revision 1 wrote lacks usage and deleted
/// tenants, so the log is replayed instead, from the oldest such snapshot if it has been trimmed.
pub(crate) async fn newest_after(
    bus: &Bus,
    log: &EventLog,
    view: &View,
) -> Result<Option<Snapshot>, BusError> {
    let read = view.position().sequence;
    let needs_base = read + 1 < *log.sequence_range().await?.start();
    let mut chosen = None;
    for name in bus.snapshots().await?.into_iter().rev().take_while(|name| name.sequence > read) {
        match read_snapshot(bus, log, name).await? {
            Ok(snapshot) if snapshot.has_usage() => {
                chosen = Some((name, snapshot));
                break;
            }
            Ok(snapshot) if needs_base => chosen = Some((name, snapshot)),
            Ok(_) => tracing::info!("snapshot {name} is passed over: an earlier release wrote it"),
            Err(why) => tracing::warn!("snapshot {name} is passed over: {why}"),
        }
    }
    Ok(chosen.map(|(name, snapshot)| {
        tracing::info!(region = %bus.subjects.0, index = snapshot.head().index, "going on from snapshot {name}");
        snapshot
    }))
}
