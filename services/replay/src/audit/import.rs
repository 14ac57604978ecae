//! Reads an export back into the very frames that it was made from.

use std::io::{BufRead, Read};

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandfleet_events::frame::{Frame, FrameError};
use sandfleet_events::{Digest, excerpt};
use sandfleet_model::{Decoder, Snapshot};
use serde_json::{Value, json};

use super::shape::{Envelope, Fields, SNAPSHOT, nest};

/// For one line, and for the lines of one frame. No frame is over 1 MiB, and JSON makes it at most 6 times that.
const MAX_BYTES: u64 = 16 << 20;

pub enum Entry {
    Base(Box<Snapshot>),
    Frame(Frame, Vec<u8>),
}

pub struct Importer<R> {
    source: R,
    /// That of the line which was read last.
    pub line_number: u64,
    pub bytes_read: u64,
    unread: Option<Line>,
    has_ended: bool,
}

struct Line {
    index: Value,
    at: Value,
    kind: String,
    seal: Option<Value>,
    fields: Fields,
}

impl<R: BufRead> Importer<R> {
    pub fn new(source: R) -> Self {
        Self { source, line_number: 0, bytes_read: 0, unread: None, has_ended: false }
    }

    /// None after the last.
    pub fn next_entry(&mut self) -> anyhow::Result<Option<Entry>> {
        let Some(first) = self.next_line()? else { return Ok(None) };
        if first.kind == SNAPSHOT { self.read_base(first) } else { self.read_frame(first) }.map(Some)
    }

    fn next_line(&mut self) -> anyhow::Result<Option<Line>> {
        if let Some(line) = self.unread.take() {
            return Ok(Some(line));
        }
        let mut bytes = Vec::new();
        while bytes.trim_ascii().is_empty() {
            bytes.clear();
            let length = self.source.by_ref().take(MAX_BYTES).read_until(b'\n', &mut bytes)?;
            if length == 0 {
                ensure!(
                    self.has_ended,
                    "the export is cut short, since no line has \"end\": export it again"
                );
                return Ok(None);
            }
            self.line_number += 1;
            self.bytes_read += length as u64;
        }
        ensure!(!self.has_ended, "more follows the export's end: keep each export in a file of its own");
        let text = sandfleet_events::text::decode(&bytes).ok().filter(|_| !bytes.contains(&0));
        let text =
            text.ok_or_else(|| anyhow!("it is not text in UTF-8: give the file as `audit export` wrote it"))?;
        let mut fields: Fields = serde_json::from_str(&text).map_err(|error| {
            anyhow!(
                "the line is not a JSON object, at column {}: it is altered, or no export",
                error.column()
            )
        })?;
        let [index, at, kind, seal, end] =
            ["index", "at", "type", "frame", "end"].map(|name| fields.shift_remove(name));
        let (Some(index), Some(at), Some(Value::String(kind)), None | Some(Value::Bool(true))) =
            (index, at, kind, &end)
        else {
            bail!("the line lacks index, at or type: it is altered, or no export");
        };
        self.has_ended = end.is_some();
        Ok(Some(Line { index, at, kind, seal, fields }))
    }

    fn read_base(&mut self, first: Line) -> anyhow::Result<Entry> {
        let (mut decoder, place) = (Decoder::default(), (first.index.clone(), first.at.clone()));
        self.unread = Some(first);
        while let Some(line) = self.next_line()? {
            if line.kind != SNAPSHOT {
                self.unread = Some(line);
                break;
            }
            let piece = line.fields.get("data").and_then(|data| BASE64_STANDARD.decode(data.as_str()?).ok());
            decoder
                .push(&piece.filter(|_| (line.index, line.at) == place).context("its snapshot is altered")?);
        }
        let base = decoder.finish().context("its snapshot cannot be used")?;
        ensure!(place == (json!(base.head().index), json!(base.head().at)), "its snapshot is altered");
        Ok(Entry::Base(Box::new(base)))
    }

    fn read_frame(&mut self, mut line: Line) -> anyhow::Result<Entry> {
        let (mut events, mut places, began_at) = (Vec::new(), Vec::new(), self.bytes_read);
        let mut body = loop {
            let Line { index, at, kind, seal, fields } = line;
            let unknown =
                || format!("{} is no type of event: it is altered, or from a later release", excerpt(&kind));
            events.push(nest(&kind, fields).with_context(unknown)?);
            places.push((index, at));
            if let Some(Value::Object(seal)) = seal {
                break seal;
            }
            let next = self.next_line()?.filter(|_| self.bytes_read - began_at < MAX_BYTES);
            line = next.context(
                "its lines have no \"frame\": it is altered, or was not written by `audit export`",
            )?;
        };
        let (format, hash) = (body.shift_remove("format"), body.shift_remove("hash"));
        body.insert("events".to_owned(), events.into());
        let body = rmp_serde::to_vec_named(&body)?;
        let (format, real_hash) =
            (format.and_then(|format| format.as_u64()?.try_into().ok()), Digest::of(&[&body]).to_string());
        ensure!(hash.is_some_and(|hash| hash == real_hash), "it is altered, since its hash does not match");
        let bytes = rmp_serde::to_vec_named(&Envelope {
            format: format.unwrap_or(0),
            hash: real_hash,
            body,
            env: [],
        })?;
        let frame = Frame::decode(&bytes).map_err(|error| match error {
            FrameError::Damaged(_) => anyhow!("it is altered"),
            error => error.into(),
        })?;
        let at = json!(frame.at);
        let is_in_place =
            (frame.first_index..).zip(places).all(|(index, place)| place.0 == index && place.1 == at);
        ensure!(is_in_place, "it is altered, since a line's index or time is not the frame's");
        Ok(Entry::Frame(frame, bytes))
    }
}
