//! Gives a log to a reader: from the archive and NATS, or from an export.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use sandfleet_bus::internal::{Bus, EventLog, LogEntry};
use sandfleet_events::Timestamp;
use sandfleet_events::frame::{FrameError, Head};
use sandfleet_replay::audit::{Entry, Importer, Moment, Reader};
use sandfleet_server::read_base;

use super::archive;
use super::chain::Chain;
use crate::arguments::Global;
use crate::output;

/// Later than any event.
pub const THE_END: Moment = Moment::Index(u64::MAX);

pub struct Source<'a> {
    pub global: &'a Global,
    pub file: Option<PathBuf>,
    /// The earliest moment that is asked about. The archive is read only if NATS has nothing that early.
    pub since: Moment,
}

impl Source<'_> {
    pub async fn feed<R: Reader>(&self, reader: R) -> anyhow::Result<R> {
        let mut chain = Chain::new(reader);
        let cannot_use = |path: &Path| format!("cannot use {}", path.display());
        match &self.file {
            Some(path) if path.is_dir() => {
                archive::read_folder(&mut chain, path).await.with_context(|| cannot_use(path))?
            }
            Some(path) => read_export(path, &mut chain).with_context(|| cannot_use(path))?,
            None => self.read_log(&mut chain).await?,
        }
        Ok(chain.reader)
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
        for sequence in log.sequence_range().await?.rev() {
            let frame = log.entry(sequence).await?.and_then(|entry| entry.frame.ok());
            if let Some((frame, stamp)) = frame.zip(bus.frame_stamp(sequence).await?) {
                return Ok(Some(frame.at + bus.log_leaders_clock().await?.time.since(stamp.stored_at)));
            }
        }
        Ok(None)
    }

    async fn read_log(&self, chain: &mut Chain<impl Reader>) -> anyhow::Result<()> {
        let (url, region) = self.global.bus_with_token()?;
        let bus = Bus::connect(&url, region.clone(), "sandfleet audit").await?;
        let log = EventLog::open(&bus).await?;
        let no_log = || {
            format!(
                "cannot read the log of region {region}: check --region, and that a token has role auditor in that region"
            )
        };
        let mut kept = log.sequence_range().await.with_context(no_log)?;
        let end = *kept.end();
        // A trim can overtake the audit, which then goes back to the archive for what it has missed.
        while !chain.reader.is_done() {
            let first = self.read_trimmed(chain, &bus, &log, *kept.start()).await?;
            let unread = read_frames(chain, &log, first, end).await?;
            kept = log.sequence_range().await?;
            if unread > end || *kept.start() <= unread {
                break;
            }
        }
        ensure!(chain.has_begun() || chain.reader.is_done(), "the log of region {region} is empty");
        Ok(())
    }

    /// Gives the chain what it lacks of the frames before sequence `first`. The result is the sequence to go on from.
    async fn read_trimmed(
        &self,
        chain: &mut Chain<impl Reader>,
        bus: &Bus,
        log: &EventLog,
        first: u64,
    ) -> anyhow::Result<u64> {
        let frame = log.entry(first).await?.and_then(|entry| entry.frame.ok());
        let Some(frame) = frame.filter(|frame| frame.first_index > chain.head.index + 1) else {
            return Ok(first);
        };
        let start = Head::of(&frame);
        let is_asked_about = match self.since {
            Moment::Index(index) => index < start.index,
            Moment::Time(time) => time < start.at,
        };
        if is_asked_about || chain.has_begun() {
            let read = archive::read_remote(chain, bus, log, frame.first_index).await;
            match read.context("cannot read the archive, which --no-archive leaves out")? {
                Some(last_read) => return Ok(first.max(last_read + 1)),
                None => output::note("no server offers an archive of what has been trimmed"),
            }
        }
        ensure!(!chain.has_begun(), "the log was trimmed while it was read: try again");
        let Some(base) = read_base(bus, log, first, output::note).await? else { return Ok(first) };
        let next = base.sequence() + 1;
        chain.begin(base).map(|()| next)
    }
}

/// Gives the first sequence that it has not read, as when a trim has overtaken it.
async fn read_frames(
    chain: &mut Chain<impl Reader>,
    log: &EventLog,
    first: u64,
    last: u64,
) -> anyhow::Result<u64> {
    let bar = output::progress("frames", Some((last + 1).saturating_sub(first)));
    let mut entries = log.read(first..=last).await?;
    let mut unread = first;
    let mut junk = 0;
    while !chain.reader.is_done()
        && let Some(LogEntry { sequence, frame, bytes, .. }) = entries.try_next().await?
    {
        if sequence > unread && *log.sequence_range().await?.start() > unread {
            break;
        }
        match frame {
            // Servers pass over these too.
            Err(FrameError::NotAFrame) => junk += 1,
            Ok(frame) if frame.first_index <= chain.head.index => junk += 1,
            frame => {
                let taken = frame.map_err(Into::into).and_then(|frame| chain.take(frame, &bytes));
                taken.with_context(|| chain.stopped(format_args!("which is frame {sequence} of the log")))?;
            }
        }
        unread = sequence + 1;
        bar.set_position(unread - first);
    }
    bar.finish_and_clear();
    if junk > 0 {
        output::note(format_args!("messages in the log that are no part of its chain: {junk}"));
    }
    Ok(unread)
}

fn read_export(path: &Path, chain: &mut Chain<impl Reader>) -> anyhow::Result<()> {
    let (source, length): (Box<dyn BufRead>, _) = match path.to_str() {
        Some("-") => (Box::new(std::io::stdin().lock()), None),
        _ => (Box::new(BufReader::new(File::open(path)?)), Some(path.metadata()?.len())),
    };
    let mut importer = Importer::new(source);
    let bar = output::progress("bytes", length);
    while !chain.reader.is_done() {
        let taken = importer.next_entry().and_then(|entry| match entry {
            Some(Entry::Base(base)) => chain.begin(*base).map(|()| true),
            Some(Entry::Frame(frame, bytes)) => chain.take(frame, &bytes).map(|()| true),
            None => Ok(false),
        });
        if !taken.with_context(|| chain.stopped(format_args!("by line {}", importer.line_number)))? {
            break;
        }
        bar.set_position(importer.bytes_read);
    }
    bar.finish_and_clear();
    Ok(())
}
