//! Gives a log to a reader, from NATS or from an export, and stops at the first frame that breaks the chain.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use sandfleet_bus::internal::{Bus, EventLog, LogEntry};
use sandfleet_events::frame::{Frame, FrameError, Head};
use sandfleet_events::{Event, OperatorChange, Timestamp};
use sandfleet_model::Snapshot;
use sandfleet_replay::audit::{Entry, Importer, Reader};
use sandfleet_server::read_base;

use crate::arguments::Global;
use crate::output;

pub struct Source<'a> {
    pub global: &'a Global,
    pub file: Option<PathBuf>,
}

impl Source<'_> {
    pub async fn feed<R: Reader>(&self, mut reader: R) -> anyhow::Result<R> {
        match &self.file {
            Some(path) => {
                read_export(path, &mut reader).with_context(|| format!("cannot use {}", path.display()))?
            }
            None => read_log(self.global, &mut reader).await?,
        }
        Ok(reader)
    }

    /// The log's time, whatever this machine's clock shows: its last frame's, and that frame's age by NATS's clock.
    /// An export has none.
    pub async fn present(&self) -> anyhow::Result<Option<Timestamp>> {
        if self.file.is_some() {
            return Ok(None);
        }
        let (url, region) = self.global.bus_with_token()?;
        let bus = Bus::connect(&url, region, "sandfleet audit").await?;
        let log = EventLog::open(&bus).await?;
        for sequence in log.extent().await?.rev() {
            let frame = log.entry(sequence).await?.and_then(|entry| entry.frame.ok());
            if let Some((frame, stamp)) = frame.zip(bus.frame_stamp(sequence).await?) {
                return Ok(Some(frame.at + bus.log_leaders_clock().await?.time.since(stamp.stored_at)));
            }
        }
        Ok(None)
    }
}

fn bad_frame(place: std::fmt::Arguments<'_>, head: Head) -> String {
    format!("stopped at the frame after event {}, {place}", head.index)
}

fn begin(reader: &mut impl Reader, base: Snapshot) -> anyhow::Result<()> {
    let Head { index, at, .. } = base.head();
    output::note(format_args!(
        "the log has been trimmed up to event {index}, at {at}: it now begins with event {}",
        index + 1
    ));
    reader.begin(base)
}

fn take(reader: &mut impl Reader, frame: Frame, bytes: &[u8]) -> anyhow::Result<()> {
    for (index, event) in frame.indexed() {
        if let Event::Operator(event) = event
            && let OperatorChange::Restored { backup_at, .. } = event.change
        {
            output::note(format_args!(
                "event {index} restored a backup of {backup_at}: if that came from another log, its events are not in this one"
            ));
        }
    }
    reader.take(frame, bytes)
}

fn read_export(path: &Path, reader: &mut impl Reader) -> anyhow::Result<()> {
    let (source, length): (Box<dyn BufRead>, _) = match path.to_str() {
        Some("-") => (Box::new(std::io::stdin().lock()), None),
        _ => (Box::new(BufReader::new(File::open(path)?)), Some(path.metadata()?.len())),
    };
    let (mut importer, mut head, bar) =
        (Importer::new(source), Head::default(), output::progress("bytes", length));
    while !reader.is_done() {
        let taken = importer.next_entry().and_then(|entry| match entry {
            Some(Entry::Base(base)) => {
                ensure!(head == Head::default(), "a snapshot stands in the middle of the log");
                let next = base.head();
                begin(reader, *base).map(|()| Some(next))
            }
            Some(Entry::Frame(frame, bytes)) => {
                let next = head.follow(&frame)?;
                take(reader, frame, &bytes).map(|()| Some(next))
            }
            None => Ok(None),
        });
        match taken.with_context(|| bad_frame(format_args!("by line {}", importer.line_number), head))? {
            Some(next) => head = next,
            None => break,
        }
        bar.set_position(importer.bytes_read);
    }
    bar.finish_and_clear();
    Ok(())
}

async fn read_log(global: &Global, reader: &mut impl Reader) -> anyhow::Result<()> {
    let (url, region) = global.bus_with_token()?;
    let bus = Bus::connect(&url, region.clone(), "sandfleet audit").await?;
    let log = EventLog::open(&bus).await?;
    let no_log = || {
        format!(
            "cannot read the log of region {region}: check --region, and that a token has role auditor in that region"
        )
    };
    let (mut first, last) = log.extent().await.with_context(no_log)?.into_inner();
    let mut head = Head::default();
    if let Some(base) = read_base(&bus, &log, first, output::note).await? {
        (first, head) = (base.sequence() + 1, base.head());
        begin(reader, base)?;
    }
    let (bar, mut junk) = (output::progress("frames", Some((last + 1).saturating_sub(first))), 0);
    let mut entries = log.read(first..=last).await?;
    while !reader.is_done()
        && let Some(LogEntry { sequence, frame, bytes, .. }) = entries.try_next().await?
    {
        let taken = match frame {
            // Servers pass over these too.
            Err(FrameError::NotAFrame) => None,
            Ok(frame) if frame.first_index <= head.index => None,
            frame => Some(frame.map_err(Into::into).and_then(|frame| {
                let next = head.follow(&frame)?;
                take(reader, frame, &bytes).map(|()| next)
            })),
        };
        match taken
            .transpose()
            .with_context(|| bad_frame(format_args!("which is frame {sequence} of the log"), head))?
        {
            Some(next) => head = next,
            None => junk += 1,
        }
        bar.set_position(sequence + 1 - first);
    }
    bar.finish_and_clear();
    ensure!(head.index > 0, "the log of region {region} is empty");
    if junk > 0 {
        output::note(format_args!("messages in the log that are no part of its chain: {junk}"));
    }
    Ok(())
}
