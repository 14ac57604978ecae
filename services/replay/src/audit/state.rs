//! The fleet as it was.

use std::fmt;
use std::str::FromStr;

use anyhow::{bail, ensure};
use sandfleet_events::frame::Frame;
use sandfleet_events::{ApiError, Timestamp};
use sandfleet_model::{Snapshot, State, View};

use super::Reader;

#[derive(Clone, Copy)]
pub enum Moment {
    Index(u64),
    Time(Timestamp),
}

impl FromStr for Moment {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let time =
            || text.parse().map_err(|error| ApiError::invalid(format!("{error}, or give an event's index")));
        text.trim().parse().map(Self::Index).or_else(|_| time().map(Self::Time))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "event {index}"),
            Self::Time(time) => time.fmt(f),
        }
    }
}

/// With no moment, it goes to the end.
#[derive(Default)]
pub struct Rewinder {
    moment: Option<Moment>,
    view: View,
    is_done: bool,
}

impl Rewinder {
    pub fn new(moment: Option<Moment>) -> Self {
        Self { moment, ..Self::default() }
    }

    pub fn finish(self) -> anyhow::Result<State> {
        let last = self.view.position().head.index;
        match self.moment {
            Some(Moment::Index(index)) if index > last => {
                bail!("the log ends at event {last}: ask for that or less")
            }
            Some(moment) if last == 0 => bail!("the log begins after {moment}: ask for a later moment"),
            _ => Ok(self.view.snapshot().show()),
        }
    }
}

impl Reader for Rewinder {
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        let head = base.head();
        let is_kept = match self.moment {
            Some(Moment::Index(index)) => index >= head.index,
            Some(Moment::Time(time)) => time >= head.at,
            None => true,
        };
        ensure!(
            is_kept,
            "the log has been trimmed up to event {}, at {}: ask for that or later",
            head.index,
            head.at
        );
        self.view.load(base);
        Ok(())
    }

    fn take(&mut self, mut frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        let wanted = match self.moment {
            Some(Moment::Index(index)) => index.saturating_sub(frame.first_index - 1).try_into()?,
            Some(Moment::Time(time)) if frame.at > time => 0,
            _ => usize::MAX,
        };
        self.is_done = wanted <= frame.events.len();
        // Every prefix of the log is a valid state.
        frame.events.truncate(wanted);
        if !frame.events.is_empty() {
            self.view.apply(0, frame)?;
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.is_done
    }
}
