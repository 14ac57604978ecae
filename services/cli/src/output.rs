//! Tables for people and JSON for scripts. Text from outside never reaches a terminal as control codes.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use sandfleet_actors::{Clock, SystemClock};
use sandfleet_events::{Page, Timestamp};
use serde::Serialize;

use crate::arguments::Global;

/// Something that the API answers with.
pub trait Shown: Serialize {
    const COLUMNS: &[&str];

    fn row(&self) -> Vec<String>;

    /// Named lines, for when it is shown alone. Empty ones are left out.
    fn details(&self) -> Vec<(&'static str, String)> {
        Self::COLUMNS.iter().copied().zip(self.row()).collect()
    }
}

/// Escapes control characters, other than those in `kept`, and marks that reorder text.
pub fn escaped(text: &str, kept: &[char]) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) && !kept.contains(&c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// Unlike `println!`, a closed pipe is an error and not a panic.
pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// A remark on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "sandfleet: {}", escaped(&text.to_string(), &['\n']));
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    line(serde_json::to_string(value)?)
}

pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| escaped(&cell, &[]))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    line(table.trim_fmt())
}

pub fn one(global: &Global, item: &impl Shown) -> io::Result<()> {
    if global.json {
        return json(item);
    }
    let details = item.details().into_iter().filter(|(_, value)| !value.is_empty());
    table(details.map(|(name, value)| vec![name.to_owned(), value]))
}

pub fn rows<T: Shown>(items: &[T]) -> io::Result<()> {
    let header = T::COLUMNS.iter().map(|name| name.to_uppercase()).collect();
    table([header].into_iter().chain(items.iter().map(T::row)))
}

pub fn list<T: Shown>(global: &Global, page: &Page<T>) -> io::Result<()> {
    if global.json { json(page) } else { rows(&page.items) }
}

pub fn with_rows(global: &Global, item: &impl Shown, items: &[impl Shown]) -> io::Result<()> {
    one(global, item)?;
    if global.json || items.is_empty() {
        return Ok(());
    }
    line("")?;
    rows(items)
}

pub fn or_empty(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Such as `in 4m 58s` or `3s ago`.
pub fn relative(time: Timestamp) -> String {
    let now = SystemClock.now();
    let gap = time.since(now).max(now.since(time)) + Duration::from_millis(500);
    let words = humantime::format_duration(Duration::from_secs(gap.as_secs())).to_string();
    let words = words.split(' ').take(2).collect::<Vec<_>>().join(" ");
    if time > now { format!("in {words}") } else { format!("{words} ago") }
}

/// Drawn on standard error, and only if that is a terminal.
pub fn progress(message: impl Into<String>, length: Option<u64>) -> ProgressBar {
    let template =
        if length.is_some() { "{msg} {bar:30} {human_pos}/{human_len}" } else { "{spinner} {msg}" };
    let style = ProgressStyle::with_template(template).expect("the templates are well-formed");
    let bar = length
        .map_or_else(ProgressBar::new_spinner, ProgressBar::new)
        .with_style(style)
        .with_message(message.into());
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

/// As [`progress`], for a stream of unknown length.
pub fn byte_progress(message: impl Into<String>) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {bytes} ({bytes_per_sec})");
    progress(message, None).with_style(style.expect("the template is well-formed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_become_text() {
        assert_eq!(escaped("é\x1b[2J\u{9b}\u{202e}\n\t", &['\t']), "é\\u{1b}[2J\\u{9b}\\u{202e}\\n\t");
    }
}
