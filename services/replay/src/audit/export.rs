//! Writes a log as JSON Lines: one event a line, as in the feed, and no `env` value.
//!
//! A frame's last line also has `frame`, with its hashes. The file's last line also has `"end": true`.

use std::io::Write;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::Timestamp;
use sandfleet_events::frame::Frame;
use sandfleet_model::Snapshot;
use serde_json::{Value, json};

use super::Reader;
use super::shape::{Envelope, Fields, SNAPSHOT, flatten};

pub struct Exporter<W> {
    sink: W,
    /// Held back, since it may be the last.
    latest: Option<Fields>,
}

impl<W: Write> Exporter<W> {
    pub fn new(sink: W) -> Self {
        Self { sink, latest: None }
    }

    fn add(&mut self, index: u64, at: Timestamp, kind: &str, fields: Fields) -> std::io::Result<()> {
        self.write_latest()?;
        let first = [("index", json!(index)), ("at", json!(at)), ("type", json!(kind))];
        self.latest =
            Some(first.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(fields).collect());
        Ok(())
    }

    fn write_latest(&mut self) -> std::io::Result<()> {
        let Some(line) = self.latest.take() else { return Ok(()) };
        serde_json::to_writer(&mut self.sink, &line)?;
        self.sink.write_all(b"\n")
    }

    fn mark_latest(&mut self, name: &str, value: Value) {
        self.latest.as_mut().map(|line| line.insert(name.to_owned(), value));
    }

    pub fn finish(mut self) -> std::io::Result<()> {
        self.mark_latest("end", true.into());
        self.write_latest()?;
        self.sink.flush()
    }
}

impl<W: Write> Reader for Exporter<W> {
    fn begin(&mut self, mut base: Snapshot) -> anyhow::Result<()> {
        base.take_envs();
        for piece in base.pieces() {
            let data = ("data".to_owned(), BASE64_STANDARD.encode(piece).into());
            self.add(base.head().index, base.head().at, SNAPSHOT, Fields::from_iter([data]))?;
        }
        Ok(())
    }

    /// It goes by the bytes, so that a field which this release does not know is kept too.
    fn take(&mut self, frame: Frame, bytes: &[u8]) -> anyhow::Result<()> {
        let envelope: Envelope = rmp_serde::from_slice(bytes)?;
        let mut seal: Fields = rmp_serde::from_slice(&envelope.body)?;
        let events: Vec<Value> = match seal.shift_remove("events") {
            Some(Value::Array(events)) => events,
            _ => Vec::new(),
        };
        for ((index, event), nested) in frame.indexed().zip(events) {
            self.add(index, frame.at, event.kind(), flatten(nested).context("an event is not a map")?)?;
        }
        seal.extend([
            ("format".to_owned(), envelope.format.into()),
            ("hash".to_owned(), envelope.hash.into()),
        ]);
        self.mark_latest("frame", seal.into());
        Ok(())
    }
}
