//! The leader takes snapshots, and a server that starts goes on from the newest sound one.

mod retention;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use sandfleet_actors::{Decoder, Image, Snapshots, View};
use sandfleet_bus::internal::{Bus, BusError, EventLog, Reminder, SnapshotName, pack, unpack};
use sandfleet_events::Timestamp;
use sandfleet_events::frame::Head;
use sha2::{Digest as _, Sha256};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

const CHECK_PAUSE: Duration = Duration::from_secs(1);
/// How far NATS and the thread that encodes or decodes may be apart.
const PIECES_AHEAD: usize = 16;

/// The inner error says why this one cannot be used: it is damaged, or is not of this log.
pub(crate) async fn read_snapshot(
    bus: &Bus,
    log: &EventLog,
    name: SnapshotName,
) -> Result<Result<Image, String>, BusError> {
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
    let image = match decoding.await.map_err(BusError::while_doing("read a snapshot"))? {
        Ok(image) => image,
        Err(error) => return Ok(Err(error.to_string())),
    };
    let logged = log.entry(name.sequence).await?.and_then(|entry| entry.frame.ok());
    let is_of_this_log =
        image.sequence() == name.sequence && logged.is_some_and(|frame| Head::of(&frame) == image.head());
    Ok(if is_of_this_log { Ok(image) } else { Err("the log does not have its last frame".to_owned()) })
}

/// What stands for the frames before sequence `first`: the oldest sound snapshot, or none if the log is whole.
pub async fn read_base(
    bus: &Bus,
    log: &EventLog,
    first: u64,
    warn: impl Fn(String),
) -> Result<Option<Image>, BusError> {
    let start = log.entry(first).await?.and_then(|entry| entry.frame.ok());
    if start.is_none_or(|frame| frame.first_index == 1) {
        return Ok(None);
    }
    for name in bus.snapshots().await?.into_iter().filter(|name| name.sequence >= first) {
        match read_snapshot(bus, log, name).await? {
            Ok(image) => return Ok(Some(image)),
            Err(why) => warn(format!("snapshot {name} is passed over: {why}")),
        }
    }
    Err(BusError::Unusable(format!(
        "the log starts at frame {first}, and no sound snapshot stands for what came before"
    )))
}

/// The newest sound snapshot that is ahead of the view.
pub(crate) async fn newest_after(bus: &Bus, log: &EventLog, view: &View) -> Result<Option<Image>, BusError> {
    let read = view.position().sequence;
    for name in bus.snapshots().await?.into_iter().rev().take_while(|name| name.sequence > read) {
        match read_snapshot(bus, log, name).await? {
            Ok(image) => {
                tracing::info!(region = %bus.subjects.0, index = image.head().index, "going on from snapshot {name}");
                return Ok(Some(image));
            }
            Err(why) => tracing::warn!("snapshot {name} is passed over: {why}"),
        }
    }
    Ok(None)
}

pub(crate) struct Keeper {
    pub bus: Bus,
    pub log: EventLog,
    pub view: Arc<View>,
    pub settings: Snapshots,
}

impl Keeper {
    /// Claims can be placed without snapshots, so no trouble here ends the term.
    pub async fn run(self) -> BusError {
        let (mut reminder, mut last) = (Reminder::default(), None);
        loop {
            tokio::time::sleep(CHECK_PAUSE.min(self.settings.interval)).await;
            if let Err(error) = self.take_if_due(&mut last).await
                && reminder.is_due(&error.to_string())
            {
                tracing::warn!("{error}");
            }
        }
    }

    /// `last` is the index and the time of the last snapshot, or of the last try.
    async fn take_if_due(&self, last: &mut Option<(u64, Timestamp)>) -> Result<(), BusError> {
        let (index, at) = match *last {
            Some(last) => last,
            None => *last.insert(self.newest_stored().await?),
        };
        let (now, head) = (crate::clock::now(), self.view.position().head);
        let new_events = head.index.saturating_sub(index);
        if now < at + self.settings.interval && new_events < self.settings.after_events.max(1) {
            return Ok(());
        }
        *last = Some((head.index, now));
        if new_events > 0 {
            self.take().await?;
        }
        self.prune().await
    }

    /// So that frequent elections put no snapshot off.
    async fn newest_stored(&self) -> Result<(u64, Timestamp), BusError> {
        let sequence = self.bus.snapshots().await?.last().map_or(1, |name| name.sequence);
        let frame = self.log.entry(sequence).await?.and_then(|entry| entry.frame.ok());
        Ok(frame.map_or((0, crate::clock::now()), |frame| (Head::of(&frame).index, frame.at)))
    }

    /// One that cannot be stored, or does not read back as it was written, is deleted.
    async fn take(&self) -> Result<(), BusError> {
        let view = Arc::clone(&self.view);
        let image = spawn_blocking(move || view.image().with_sandboxes_by_worker()).await;
        let image = image.map_err(BusError::while_doing("take a snapshot"))?;
        let (name, index) =
            (SnapshotName { sequence: image.sequence(), taken_at: crate::clock::now() }, image.head().index);
        let (encoder, mut pieces) = mpsc::channel(PIECES_AHEAD);
        spawn_blocking(move || {
            image.pieces().try_for_each(|piece| encoder.blocking_send(pack(piece.into())))
        });
        let storing = async {
            let (mut written, mut read) = (Sha256::new(), Sha256::new());
            while let Some(piece) = pieces.recv().await {
                written.update(&piece);
                self.bus.add_to_snapshot(name, piece.into()).await?;
            }
            let mut stored = pin!(self.bus.read_snapshot(name));
            while let Some(piece) = stored.try_next().await? {
                read.update(piece);
            }
            let is_same = written.finalize() == read.finalize();
            if is_same {
                Ok(())
            } else {
                Err(BusError::while_doing("store a snapshot")("it reads back changed"))
            }
        };
        if let Err(error) = storing.await {
            let _ = self.bus.delete_snapshot(name).await;
            return Err(error);
        }
        tracing::debug!(index, "took snapshot {name}");
        Ok(())
    }

    async fn prune(&self) -> Result<(), BusError> {
        // In this order, a leader that was frozen in between knows none of its successor's.
        let (mut names, mut extent) = (self.bus.snapshots().await?, self.log.extent().await?);
        while let Some(base) = retention::next_base(&names, &extent, &self.settings, crate::clock::now()) {
            match read_snapshot(&self.bus, &self.log, base).await? {
                Ok(image) => {
                    self.log.trim_to(base.sequence).await?;
                    tracing::info!("trimmed the log up to event {}", image.head().index);
                    extent = base.sequence..=*extent.end();
                }
                Err(why) => {
                    tracing::warn!("snapshot {base} is deleted: {why}");
                    self.bus.delete_snapshot(base).await?;
                    names.retain(|name| *name != base);
                }
            }
        }
        for name in retention::needless(&names, &extent, &self.settings) {
            self.bus.delete_snapshot(name).await?;
        }
        Ok(())
    }
}
