//! The log and the snapshots, as history reads them.

use std::ops::RangeInclusive;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use sandfleet_bus::internal::{Bus, EventLog, LogEntry, NatsUrl, SnapshotName};
use sandfleet_events::frame::{Frame, FrameError};
use sandfleet_events::{ApiError, ErrorCode, RegionId};
use sandfleet_model::{Snapshot, View};

use crate::store::{read_base, read_snapshot};

/// So few frames are fetched one by one, which spares NATS a consumer at every poll.
const FEW_FRAMES: u64 = 32;

pub(super) struct Source {
    bus: Bus,
    log: EventLog,
}

impl Source {
    pub async fn open(nats: &NatsUrl, region: &RegionId) -> Result<Self, ApiError> {
        let bus = Bus::connect(nats, region.clone(), "sandfleet history").await.map_err(unavailable)?;
        Ok(Self { log: EventLog::open(&bus).await.map_err(unavailable)?, bus })
    }

    pub async fn first_sequence(&self) -> Result<u64, ApiError> {
        Ok(*self.log.sequence_range().await.map_err(unavailable)?.start())
    }

    /// Each with its sequence. What no server wrote is left out.
    pub async fn frames(
        &self,
        sequences: RangeInclusive<u64>,
    ) -> Result<BoxStream<'_, Result<(u64, Frame), ApiError>>, ApiError> {
        let entries = if sequences.end().saturating_sub(*sequences.start()) < FEW_FRAMES {
            let entries = stream::iter(sequences).then(|sequence| self.log.entry(sequence));
            entries.try_filter_map(future::ok).boxed()
        } else {
            self.log.read(sequences).await.map_err(unavailable)?
        };
        let frames = entries.map_err(unavailable).try_filter_map(|LogEntry { sequence, frame, .. }| {
            future::ready(match frame {
                Ok(frame) => Ok(Some((sequence, frame))),
                Err(FrameError::NotAFrame) => Ok(None),
                Err(error) => Err(unreadable(sequence, &error)),
            })
        });
        Ok(frames.boxed())
    }

    /// The earliest state that can be had of a log that starts at sequence `first`.
    pub async fn base(&self, first: u64) -> Result<View, ApiError> {
        let base = read_base(&self.bus, &self.log, first, |warning| tracing::debug!("{warning}")).await;
        Ok(base.map_err(unavailable)?.map(view_of).unwrap_or_default())
    }

    /// Oldest first.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotName>, ApiError> {
        self.bus.snapshots().await.map_err(unavailable)
    }

    /// None if the snapshot is not sound.
    pub async fn snapshot(&self, name: SnapshotName) -> Result<Option<View>, ApiError> {
        let image = read_snapshot(&self.bus, &self.log, name).await.map_err(unavailable)?;
        Ok(image.ok().map(view_of))
    }
}

fn view_of(image: Snapshot) -> View {
    let view = View::default();
    view.load(image);
    view.forget_ended();
    view.forget_backlogs();
    view
}

/// A message that repeats an earlier frame is passed over, as every reader of the log does.
pub(super) fn is_new(view: &View, frame: &Frame) -> bool {
    frame.first_index > view.position().head.index
}

/// A gap is no damage, and the next question starts from a later snapshot.
pub(super) fn check_no_gap(view: &View, frame: &Frame) -> Result<(), ApiError> {
    if frame.first_index > view.position().head.index + 1 {
        return Err(unavailable("it was trimmed meanwhile"));
    }
    Ok(())
}

/// Ended sandboxes are let go at once, so that a view of the past is as small as its live work.
pub(super) fn fold(view: &View, sequence: u64, frame: Frame) -> Result<(), ApiError> {
    check_no_gap(view, &frame)?;
    view.apply(sequence, frame).map_err(|error| unreadable(sequence, &error))?;
    view.forget_ended();
    view.forget_backlogs();
    Ok(())
}

pub(super) fn unreadable(sequence: u64, error: &FrameError) -> ApiError {
    ApiError::new(ErrorCode::Internal, format!("frame {sequence} of the log cannot be read: {error}"))
}

pub(super) fn unavailable(why: impl std::fmt::Display) -> ApiError {
    ApiError::unavailable(format!("the log cannot be read ({why}): try again"))
}
