//! A build's log. Its runner stores it in pages, and any server reads those.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use sandfleet_events::{
    ApiError, BuildId, BuildLog, BuildLogEntry, BuildLogKind, Encoding, Fields, TenantId,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::fault::Fault;
use crate::errors::try_again;
use crate::state::{Api, Freshness};

const MAX_LOG_BYTES: u64 = 8 << 20;
/// A longer line is broken.
const MAX_LINE_BYTES: usize = 8 << 10;
/// What an entry takes beside its texts.
const ENTRY_BYTES: usize = 64;
/// A page and an answer are full from here on. With every byte escaped, either still fits a message of NATS.
const PAGE_BYTES: usize = 64 << 10;
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// Each page makes the next wait this much longer, so that a day's trickle has few.
const FLUSH_SLOWDOWN: Duration = Duration::from_millis(4);
const POLL_INTERVAL: Duration = Duration::from_millis(150);
const MAX_WAIT: Duration = Duration::from_mins(1);
const MAX_PAGES_READ: usize = 32;

#[derive(Serialize, Deserialize)]
struct Page {
    entries: Vec<BuildLogEntry>,
}

fn size_of_entry(entry: &BuildLogEntry) -> usize {
    ENTRY_BYTES + entry.step.len() + entry.message.len()
}

pub(super) struct Log {
    build: BuildId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    step: String,
    label: String,
    unstored: VecDeque<BuildLogEntry>,
    /// That of the first unstored entry.
    offset: u64,
    pages: u32,
    bytes: u64,
    /// Of standard output, and of standard error.
    unfinished_lines: [Vec<u8>; 2],
}

impl State {
    fn push(&mut self, kind: BuildLogKind, message: String) {
        let entry =
            Fields::<BuildLogEntry> { at: crate::clock::now(), kind, step: self.step.clone(), message }
                .into();
        self.bytes += size_of_entry(&entry) as u64;
        self.unstored.push_back(entry);
    }

    /// Of a progress bar, only what a terminal would show in the end is kept.
    fn finish_line(&mut self, is_stderr: bool) {
        let line = std::mem::take(&mut self.unfinished_lines[usize::from(is_stderr)]);
        let line = String::from_utf8_lossy(&line);
        let shown = line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default();
        self.push(if is_stderr { BuildLogKind::Stderr } else { BuildLogKind::Stdout }, shown.to_owned());
    }

    fn finish_lines(&mut self) {
        for is_stderr in [false, true] {
            if !self.unfinished_lines[usize::from(is_stderr)].is_empty() {
                self.finish_line(is_stderr);
            }
        }
    }
}

impl Log {
    pub fn new(build: BuildId) -> Self {
        Self { build, state: Mutex::new(State { step: "base".to_owned(), ..State::default() }) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    /// Goes on after what an earlier attempt has stored.
    pub async fn skip_stored(&self, api: &Api) -> Result<(), ApiError> {
        let pages = api.link()?.bulk.log_pages(self.build).await.map_err(try_again)?;
        let Some(&last) = pages.last() else { return Ok(()) };
        let entries = api.log_page(self.build, last).await?;
        self.state().offset = last + entries.len() as u64;
        Ok(())
    }

    /// Later lines, and a failure, are this step's.
    pub fn enter(&self, step: &str, label: &str) {
        let mut state = self.state();
        state.finish_lines();
        state.step = format!("{step:.64}");
        state.label = format!("{label:.256}").replace(['\r', '\n'], " ");
    }

    /// The step, and its label.
    pub fn place(&self) -> (String, String) {
        let state = self.state();
        (state.step.clone(), state.label.clone())
    }

    pub fn bytes(&self) -> u64 {
        self.state().bytes
    }

    pub fn say(&self, message: &str) {
        self.write(BuildLogKind::Info, message);
    }

    pub fn write(&self, kind: BuildLogKind, message: &str) {
        let mut state = self.state();
        state.finish_lines();
        for line in message.lines() {
            state.push(kind, format!("{line:.2048}"));
        }
    }

    /// Takes a piece of a command's output.
    pub fn output(&self, is_stderr: bool, bytes: &[u8]) -> Result<(), Fault> {
        let mut state = self.state();
        for &byte in bytes {
            let line = &mut state.unfinished_lines[usize::from(is_stderr)];
            let continues_character = byte & 0xc0 == 0x80 && line.len() < MAX_LINE_BYTES + 3;
            if byte != b'\n' && (line.len() < MAX_LINE_BYTES || continues_character) {
                line.push(byte);
                continue;
            }
            // What a progress bar has overwritten is not kept, but a bar that never ends is a flood too.
            let (length, before) = (line.len() as u64, state.bytes);
            state.finish_line(is_stderr);
            state.bytes = state.bytes.max(before + length / 8);
            state.unfinished_lines[usize::from(is_stderr)].extend((byte != b'\n').then_some(byte));
            if state.bytes > MAX_LOG_BYTES {
                return Err(Fault::new(
                    "the log is over 8 MiB: make the command quieter, or send its output to a file",
                ));
            }
        }
        Ok(())
    }

    /// Safe to cancel: the next call stores that page again.
    pub async fn flush(&self, api: &Api) -> Result<(), ApiError> {
        while let Some((offset, entries)) = self.next_page() {
            let count = entries.len();
            let bytes = Encoding::MessagePack.encode(&Page { entries });
            let _room = api.store.admit(bytes.len()).await?;
            api.store.note_written(bytes.len());
            api.data_plane.pace(bytes.len()).await;
            api.link()?.bulk.add_log_page(self.build, offset, bytes.into()).await.map_err(try_again)?;
            let mut state = self.state();
            state.unstored.drain(..count);
            state.offset += count as u64;
            state.pages += 1;
        }
        Ok(())
    }

    fn next_page(&self) -> Option<(u64, Vec<BuildLogEntry>)> {
        let state = self.state();
        let mut bytes = 0;
        let fits = |entry: &&BuildLogEntry| {
            bytes += size_of_entry(entry);
            bytes - size_of_entry(entry) < PAGE_BYTES
        };
        let page: Vec<_> = state.unstored.iter().take_while(fits).cloned().collect();
        (!page.is_empty()).then_some((state.offset, page))
    }

    pub async fn keep_flushing(&self, api: &Api) -> Infallible {
        loop {
            let pages = self.state().pages;
            sleep(FLUSH_INTERVAL + FLUSH_SLOWDOWN * pages).await;
            if let Err(error) = self.flush(api).await {
                tracing::debug!("could not store a build's log: {error}");
            }
        }
    }
}

impl Api {
    /// While the build goes on, it waits that long for an entry.
    pub async fn build_log(
        &self,
        tenant: &TenantId,
        id: BuildId,
        offset: u64,
        wait: Duration,
    ) -> Result<BuildLog, ApiError> {
        if wait > MAX_WAIT {
            return Err(ApiError::invalid("wait: is too long: use at most 1m"));
        }
        let follower = self.builds.log_followers.try_acquire();
        let give_up_at = Instant::now() + if follower.is_ok() { wait } else { wait.min(POLL_INTERVAL) };
        self.read(Freshness::Fresh).await?;
        loop {
            // The log is stored whole before the end, so the build is read first.
            let build = self.view.build(tenant, id)?;
            let entries = self.log_entries(id, offset).await?;
            if !entries.is_empty() || build.state.has_ended() || Instant::now() >= give_up_at {
                let next_offset = offset.saturating_add(entries.len() as u64);
                return Ok(Fields::<BuildLog> { build, entries, next_offset }.into());
            }
            let _ = timeout(POLL_INTERVAL, self.until_build_ends(tenant, id)).await;
        }
    }

    async fn log_page(&self, build: BuildId, offset: u64) -> Result<Vec<BuildLogEntry>, ApiError> {
        let page = self.link()?.bulk.read_log_page(build, offset).await.map_err(try_again)?;
        page.map_or(Ok(Vec::new()), |page| Ok(Encoding::MessagePack.decode::<Page>(&page)?.entries))
    }

    async fn log_entries(&self, build: BuildId, offset: u64) -> Result<Vec<BuildLogEntry>, ApiError> {
        let pages = self.link()?.bulk.log_pages(build).await.map_err(try_again)?;
        let Some(&first) = pages.range(..=offset).next_back() else { return Ok(Vec::new()) };
        let mut entries = Vec::new();
        for &start in pages.range(first..).take(MAX_PAGES_READ) {
            let known = offset.saturating_add(entries.len() as u64).saturating_sub(start);
            let page = self.log_page(build, start).await?;
            entries.extend(page.into_iter().skip(usize::try_from(known).unwrap_or(usize::MAX)));
            if entries.iter().map(size_of_entry).sum::<usize>() >= PAGE_BYTES {
                break;
            }
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(pieces: &[&[u8]]) -> Vec<String> {
        let log = Log::new(BuildId::new(1));
        assert!(pieces.iter().all(|piece| log.output(false, piece).is_ok()));
        log.enter("2", "");
        log.state().unstored.iter().map(|entry| entry.message.clone()).collect()
    }

    #[test]
    fn output_becomes_lines_however_it_is_cut() {
        assert_eq!(lines_of(&[b"a\r\n\n1%\r", b"99%\nb\xc3", b"\xa9"]), ["a", "", "99%", "bé"]);
        let long = format!("x{}", "é".repeat(MAX_LINE_BYTES));
        assert_eq!(lines_of(&[long.as_bytes()]).concat(), long);
    }

    #[test]
    fn every_kind_of_flood_ends() {
        for flood in [&b"\n"[..], b"x", b"x\r"] {
            let (log, piece) = (Log::new(BuildId::new(1)), flood.repeat(1 << 20));
            assert!((0..64).any(|_| log.output(true, &piece).is_err()));
        }
    }
}
