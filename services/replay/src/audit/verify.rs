//! Is this log sound, and is it the one that was seen before?

use std::collections::BTreeMap;

use anyhow::bail;
use sandfleet_events::frame::Frame;
use sandfleet_events::{Digest, Timestamp};
use sandfleet_model::{Checker, Snapshot};
use serde::Serialize;

use super::Reader;

#[derive(Default)]
pub struct Verifier {
    checker: Checker,
    /// A head from an earlier audit, which the chain must pass through.
    earlier_head: Option<Digest>,
    earlier_head_index: Option<u64>,
    trimmed_through: u64,
    frames: u64,
}

#[derive(Serialize)]
pub struct Verdict {
    pub frames: u64,
    pub events: u64,
    pub index: u64,
    pub at: Timestamp,
    pub head: Digest,
    /// Events up to this one are gone, and their snapshot was taken on trust.
    pub trimmed_through: u64,
    pub earlier_head_index: Option<u64>,
}

impl Verifier {
    pub fn new(earlier_head: Option<Digest>) -> Self {
        Self { earlier_head, ..Self::default() }
    }

    fn look_for_earlier_head(&mut self) {
        let head = self.checker.head();
        if self.earlier_head == Some(head.hash) {
            self.earlier_head_index = Some(head.index);
        }
    }

    pub fn finish(self) -> anyhow::Result<Verdict> {
        let Self { checker, earlier_head, earlier_head_index, trimmed_through, frames } = self;
        if let Some(hash) = earlier_head.filter(|_| earlier_head_index.is_none()) {
            let trimmed = if trimmed_through > 0 { ", has been trimmed past it," } else { "" };
            bail!(
                "no frame has the hash {hash}: the log was rewritten or cut short{trimmed} or is another log"
            );
        }
        let head = checker.head();
        let events = head.index - trimmed_through;
        Ok(Verdict {
            frames,
            events,
            index: head.index,
            at: head.at,
            head: head.hash,
            trimmed_through,
            earlier_head_index,
        })
    }
}

impl Reader for Verifier {
    fn begin(&mut self, base: Snapshot) -> anyhow::Result<()> {
        self.checker = Checker::after(&base);
        self.trimmed_through = base.head().index;
        self.look_for_earlier_head();
        Ok(())
    }

    fn take(&mut self, frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        self.checker.check(&frame)?;
        self.frames += 1;
        self.look_for_earlier_head();
        Ok(())
    }
}

/// How many events there are of each type. It only reads and decodes.
#[derive(Default, Serialize)]
pub struct Counter(pub BTreeMap<&'static str, u64>);

impl Reader for Counter {
    fn begin(&mut self, _: Snapshot) -> anyhow::Result<()> {
        Ok(())
    }

    fn take(&mut self, frame: Frame, _: &[u8]) -> anyhow::Result<()> {
        frame.events.iter().for_each(|event| *self.0.entry(event.kind()).or_default() += 1);
        Ok(())
    }
}
